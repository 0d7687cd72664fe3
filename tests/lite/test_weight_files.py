"""Weights that lie in files of their own: where they may be, and what if those files change."""

import os
import shutil

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.external_data_helper import set_external_data

import lite_mlu
from lite_mlu.frontends import onnx_writing
from support.graphs import (
    ROOT,
    Net,
    assert_close,
    floats,
    integers,
    only,
    onnxruntime_outputs,
    save_with_external_data,
)

X = floats(1, 600)
LLAMA = ROOT / "tests" / "data" / "decoders" / "llama"


def product(seed=0):
    net = Net()
    net.Add(net.MatMul(net.input(X), floats(600, 600, seed=seed)), floats(600, seed=seed))
    return net


def assert_runs_as(model, net):
    assert_close(only(model.run(net.feeds).outputs), onnxruntime_outputs(net.model(), net.feeds)[0])


@pytest.mark.parametrize("change", [shutil.copyfile, lambda _, path: os.truncate(path, 100)])
def test_external_data_that_is_written_over_is_refused_by_name(tmp_path, change):
    for seed in (0, 1):
        save_with_external_data(product(seed), tmp_path / str(seed))
    unread, read = (lite_mlu.load(tmp_path / "0") for _ in range(2))
    read.run({"x": X})
    change(tmp_path / "1" / "m.data", tmp_path / "0" / "m.data")
    assert_runs_as(read, product())
    with pytest.raises(lite_mlu.Error, match=r"m\.data has changed"):
        unread.run({"x": X})


@pytest.mark.parametrize("change", [os.replace, lambda _, path: path.unlink()])
def test_external_data_that_is_replaced_or_deleted_is_kept(tmp_path, change):
    for seed in (0, 1):
        save_with_external_data(product(seed), tmp_path / str(seed))
    model = lite_mlu.load(tmp_path / "0")
    change(tmp_path / "1" / "m.data", tmp_path / "0" / "m.data")
    assert_runs_as(model, product())


def test_a_checkpoint_that_changes_is_kept_or_refused(tmp_path):
    weights = shutil.copytree(LLAMA, tmp_path / "m") / "model.safetensors"
    expected = np.load(LLAMA / "expected.npz")
    kept = lite_mlu.load(weights.parent, precision="float32")
    shutil.copy(weights, tmp_path / "new").replace(weights)
    refused = lite_mlu.load(weights.parent)
    weights.write_bytes(weights.read_bytes()[:-64] + bytes(64))
    tokens = lite_mlu.generate(kept, expected["prompt"], 3).tokens
    np.testing.assert_array_equal(tokens, expected["tokens"][:, :3])
    with pytest.raises(lite_mlu.Error, match=r"model\.safetensors has changed"):
        lite_mlu.generate(refused, expected["prompt"], 3)


@pytest.mark.parametrize(("home", "is_allowed"), [("blobs/cd", True), ("elsewhere", False)])
def test_a_download_cache_links_files_to_blobs_in_many_folders(tmp_path, home, is_allowed):
    path = save_with_external_data(product(), tmp_path / "snapshot")
    for name, folder in (("m.onnx", "blobs/ab"), ("m.data", home)):
        (tmp_path / folder).mkdir(parents=True)
        path.with_name(name).symlink_to(path.with_name(name).rename(tmp_path / folder / "blob"))
    if is_allowed:
        assert_runs_as(lite_mlu.load(path), product())
    else:
        with pytest.raises(lite_mlu.Error, match="outside its folder"):
            lite_mlu.load(path)


def stored_apart(tensor, path):
    """Without a length, which ONNX allows."""
    path.write_bytes(tensor.raw_data)
    set_external_data(tensor, path.name)
    tensor.ClearField("raw_data")


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8])
def test_external_data_without_a_length(tmp_path, dtype):
    net = Net()
    codes = integers(np.int8, 5, 3).astype(dtype)
    net.MatMul(net.input(floats(2, 5)), net.DequantizeLinear(codes, 0.5))
    proto = net.model()
    stored_apart(proto.graph.initializer[0], tmp_path / "codes.bin")
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    assert_runs_as(lite_mlu.load(tmp_path / "m.onnx"), net)


def test_an_external_constant_in_a_local_function(tmp_path):
    value = numpy_helper.from_array(floats(600), "c")
    stored_apart(value, tmp_path / "c.bin")
    steps = [helper.make_node("Constant", [], ["c"], value=value)]
    steps += [helper.make_node("Add", ["a", "c"], ["b"])]
    net = Net()
    net.Shift(net.input(X), domain="local")
    proto = net.model()
    shift = helper.make_function("local", "Shift", ["a"], ["b"], steps, proto.opset_import[:1])
    proto.functions.append(shift)
    proto.opset_import.append(helper.make_opsetid("local", 1))
    (tmp_path / "m.onnx").write_bytes(proto.SerializeToString())
    assert_close(only(lite_mlu.load(tmp_path / "m.onnx").run(net.feeds).outputs), X + floats(600))


def test_an_export_that_one_file_cannot_hold_has_external_data(tmp_path, monkeypatch):
    model = lite_mlu.load(product().model(), precision="int8", calibration=[{"x": X}])
    model.save(tmp_path / "small.onnx", {"x": X.shape})
    monkeypatch.setattr(onnx_writing, "MOST_INLINE_BYTES", 10_000)
    for _ in range(2):
        model.save(tmp_path / "large.onnx", {"x": X.shape})
    assert (tmp_path / "large.onnx").stat().st_size < 10_000
    small, large = (onnx.load(tmp_path / f"{name}.onnx") for name in ("small", "large"))
    np.testing.assert_array_equal(*(onnxruntime_outputs(own, {"x": X}) for own in (small, large)))
    (tmp_path / "other.onnx.data").write_text("mine")
    with pytest.raises(lite_mlu.Error, match=r"would replace .*other\.onnx\.data"):
        model.save(tmp_path / "other.onnx", {"x": X.shape})
    assert not (tmp_path / "other.onnx").exists()
