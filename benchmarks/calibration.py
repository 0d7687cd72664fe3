"""What quantization costs in accuracy, on data that calibration has not seen.

uv run --group models python benchmarks/calibration.py errors MODEL CALIBRATION.npz TEST.npz
uv run --group models python benchmarks/calibration.py time RESNET50.onnx
uv run --extra torch python benchmarks/calibration.py folder FOLDER CALIBRATION.npz TEST.npz
"""

import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from measuring import in_a_new_process
from onnxruntime import quantization
from run import session
from token_loop import peak_megabytes

import lite_mlu
from lite_mlu.data.feeds import random_feeds
from lite_mlu.data.files import read_feeds
from lite_mlu.quantization.comparison import distance
from lite_mlu.quantization.histogram import METHODS


class _Once(quantization.CalibrationDataReader):
    def __init__(self, feeds: dict[str, Any]) -> None:
        self._batches = iter([feeds])

    def get_next(self) -> Any:
        return next(self._batches, None)


def _by_onnxruntime(path: Path, feeds: dict[str, Any], folder: Path) -> Iterator[Path]:
    """Per channel, with each method: only the products, and then all that it can quantize.

    The codes are unsigned, since its sums of signed weights saturate on processors without VNNI.
    """
    prepared = folder / "prepared.onnx"
    model = onnx.load(path)
    old = model.opset_import[0].version < 13  # which has no scales by channel
    onnx.save(onnx.version_converter.convert_version(model, 13) if old else model, prepared)
    quantization.quant_pre_process(prepared, prepared, skip_symbolic_shape=True)
    for kinds in (["Conv", "ConvTranspose", "MatMul", "Gemm"], None):
        for method in (
            quantization.CalibrationMethod.MinMax,
            quantization.CalibrationMethod.Percentile,
        ):
            settings = {"op_types_to_quantize": kinds, "calibrate_method": method}
            settings |= dict.fromkeys(
                ("weight_type", "activation_type"), quantization.QuantType.QUInt8
            )
            quantization.quantize_static(
                prepared, folder / "theirs.onnx", _Once(feeds), per_channel=True, **settings
            )
            yield folder / "theirs.onnx"


def errors(path: Path, calibration: Path, test: Path) -> None:
    inputs = lite_mlu.load(path).inputs
    seen, feeds = (read_feeds(file, inputs) for file in (calibration, test))
    wanted = session(path, 1).run(None, feeds)[0]

    def error(got: Any) -> float:
        return distance(got, wanted).relative_error

    with tempfile.TemporaryDirectory() as folder:
        for method in METHODS:
            model = lite_mlu.load(
                path, precision="int8", calibration=seen, calibration_method=method
            )
            ours = next(iter(model.run(feeds).outputs.values()))
            print(f"{method}: {error(ours):.2%}")
        model.save(exported := Path(folder, "ours.onnx"), {n: x.shape for n, x in feeds.items()})
        print(f"exported, on onnxruntime: {error(session(exported, 1).run(None, feeds)[0]):.2%}")
        theirs = (
            session(file, 1).run(None, feeds)[0]
            for file in _by_onnxruntime(path, seen, Path(folder))
        )
        print(f"onnxruntime's quantizer, the best of four ways: {min(map(error, theirs)):.2%}")


def of_a_folder(path: Path, calibration: Path, test: Path) -> None:
    """Both quantizers get the graph that PyTorch exports."""
    exact = lite_mlu.load(path)
    seen, feeds = (read_feeds(file, exact.inputs) for file in (calibration, test))
    wanted = next(iter(exact.run(feeds).outputs.values()))

    def show(who: str, got: Any, seconds: float) -> None:
        error = distance(got, wanted).relative_error
        agreement = (got.argmax(-1) == wanted.argmax(-1)).mean()
        print(f"{who}: {error:.1%} off, {agreement:.0%} agree, {seconds:.0f} s", flush=True)

    start = time.perf_counter()
    model = lite_mlu.load(path, precision="int8", calibration=seen)
    seconds = time.perf_counter() - start
    result = model.run(feeds)
    show("lite-mlu", next(iter(result.outputs.values())), seconds)
    print(f"MACs: {result.report.macs}; held back: {model.options.held_back_error}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for name, content in exact.original.files().items():
            Path(folder, name).write_bytes(content)
        start = time.perf_counter()
        for file in _by_onnxruntime(Path(folder, "model.onnx"), seen, Path(folder)):
            seconds = time.perf_counter() - start
            try:
                show("onnxruntime", session(file, 1).run(None, feeds)[0], seconds)
            except Exception as fault:  # it also rounds the floats from which indices are computed
                print(f"onnxruntime cannot run what it wrote: {fault}")
            start = time.perf_counter()


def _calibrate(path: Path, images: int) -> tuple[float, float]:
    inputs = lite_mlu.load(path).inputs
    batches = (random_feeds(inputs, {inputs[0].name: (1, 3, 224, 224)}) for _ in range(images))
    start = time.perf_counter()
    lite_mlu.load(path, precision="int8", calibration=batches)
    return time.perf_counter() - start, peak_megabytes()


def times(path: Path) -> None:
    for images in (32, 96):
        seconds, megabytes = in_a_new_process(_calibrate, path, images)
        print(f"{images} images: {seconds:.0f} s, {megabytes:,.0f} MB", flush=True)


if __name__ == "__main__":
    sections = {"errors": errors, "folder": of_a_folder, "time": times}
    sections[sys.argv[1]](*map(Path, sys.argv[2:]))
