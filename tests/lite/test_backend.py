"""ONNX's own test runner drives the backend, on a sample of its cases."""

import warnings

import numpy as np
import onnx.backend.test
from onnx import helper

from lite_mlu import backend
from support.graphs import assert_close, floats

SAMPLE = "gemm|basic_conv|convtranspose|averagepool|qlinear|"
SAMPLE += "resize_down.*corners|negative_pad|not|top_k|cumsum"

with warnings.catch_warnings(), np.errstate(all="ignore"):
    warnings.simplefilter("ignore")
    runner = onnx.backend.test.BackendTest(backend, __name__)
runner.include(f"^test_({SAMPLE})(?!.*(expanded|float16|uint64)).*_cpu$")
OnnxCases = runner.test_cases["OnnxBackendNodeModelTest"]
for name in [
    name for name, test in vars(OnnxCases).items() if getattr(test, "__unittest_skip__", False)
]:
    delattr(OnnxCases, name)


def test_the_sample_is_not_empty():
    assert sum(name.startswith("test_") for name in vars(OnnxCases)) > 50


def test_run_node():
    (got,) = backend.run_node(helper.make_node("Sub", ["a", "b"], ["c"]), [floats(2, 3), floats(3)])
    assert_close(got, floats(2, 3) - floats(3))
