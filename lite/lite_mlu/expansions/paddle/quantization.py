"""Paddle's, Paddle-Lite's and oneDNN's quantizers, each with its own rounding and range."""

import numpy as np

from lite_mlu.expansions.emitter import Emitter, Value
from lite_mlu.expansions.paddle.call import dequantize
from lite_mlu.expansions.paddle.importer import PaddleCall, imports
from mlu_bridges.builder import along
from mlu_sim.dtypes import BFLOAT16, FLOAT32, INT8, INT16, UINT8, Array
from mlu_sim.errors import Error

KERNEL = "__@kernel_type_attr@__"


def _top_code(op: PaddleCall) -> int:
    return int(2 ** (op.get("bit_length", 8) - 1) - 1)


def _quantize(
    g: Emitter, op: PaddleCall, x: Value, peaks: Array, axis: int, default_rounding: int
) -> Value:
    """Codes for magnitudes up to `peaks`: one for all, or one for each position along `axis`."""
    top = _top_code(op)
    away = op.choice("round_type", default_rounding, 0, 1) == 1
    peaks = peaks.astype(FLOAT32)
    gains = top * (1 / np.where(peaks <= 1e-30, peaks + 1e-6, peaks))
    if gains.size > 1:
        x = g("Mul", x, along(gains, axis % x.rank, x.rank))
    alpha = 1.0 if gains.size > 1 else gains.item()
    dtype = INT8 if top < 128 else INT16
    return g("lite.Convert", x, to=dtype, alpha=alpha, away=away, low=-top - (not away), high=top)


@imports("fake_quantize_range_abs_max", "fake_quantize_moving_average_abs_max")
def fake_quantize(g: Emitter, op: PaddleCall) -> dict[str, Value]:
    codes = _quantize(g, op, op["X"], g.read(op["InScale"]), 0, default_rounding=1)
    return {"Out": dequantize(g, codes, 1.0), "OutScale": op["InScale"]}


@imports("fake_quantize_dequantize_moving_average_abs_max")
def fake_quantize_dequantize(g: Emitter, op: PaddleCall) -> dict[str, Value]:
    peak = g.read(op["InScale"])
    codes = _quantize(g, op, op["X"], peak, 0, default_rounding=1)
    return {"Out": dequantize(g, codes, peak / _top_code(op)), "OutScale": op["InScale"]}


@imports("fake_quantize_dequantize_abs_max", "fake_channel_wise_quantize_dequantize_abs_max")
def fake_quantize_by_peak(g: Emitter, op: PaddleCall) -> dict[str, Value]:
    x = op["X"]
    axis = op.get("quant_axis", 0)
    others = [i for i in range(x.rank) if i != axis or "channel" not in op.type]
    if x.constant is None:  # an activation, whose peak the chip finds on each run
        peak = g("ReduceMax", g("Abs", x), others)
        top = _top_code(op)
        gain = g("Mul", g("Reciprocal", g("Max", peak, 1e-30)), top)
        codes = _quantize(g, op, g("Mul", x, gain), np.array(top), 0, default_rounding=1)
        out = g("Div", g("Mul", g("Cast", codes, to=x.dtype), peak), top)
        return {"Out": out, "OutScale": g("Reshape", peak, [-1])}
    peaks = np.abs(g.read(x)).max(tuple(others))
    codes = _quantize(g, op, x, peaks, axis, default_rounding=1)
    return {
        "Out": dequantize(g, codes, peaks / _top_code(op), axis),
        "OutScale": g.const(np.ravel(peaks)),
    }


@imports("fake_dequantize_max_abs")
def fake_dequantize(g: Emitter, op: PaddleCall) -> Value:
    return g("Div", g("Mul", op["X"], g("Reshape", op["Scale"], [])), op.required("max_range"))


@imports("fake_channel_wise_dequantize_max_abs")
def fake_dequantize_channels(g: Emitter, op: PaddleCall) -> Value:
    x = op["X"]
    (peaks, *rest) = map(g.read, op.all("Scales"))
    # With a second scale, x is a product's result, whose channels follow its leading axes.
    split, own_axis = op.get("x_num_col_dims", 1), op.get("quant_axis", 0)
    axis = split if rest else own_axis
    tops = [2 ** (bits - 1) - 1 for bits in (op.ints("quant_bits") or [8, 8])[: 1 + len(rest)]]
    steps = (peaks * np.prod(rest) / np.prod(tops)).astype(FLOAT32)
    axis = x.rank - 1 if rest and x.rank == 3 and x.shape[-1] == steps.size else axis
    return g("Mul", x, along(steps, axis, x.rank))


@imports("moving_average_abs_max_scale")
def observer(g: Emitter, op: PaddleCall) -> dict[str, Value]:
    return {"Out": op["X"]}


def _only_observes(g: Emitter, op: PaddleCall) -> bool:
    """Whether a linear quantizer changes nothing. If it does, its codes must be plain ones."""
    op.ignore("Scale", "ZeroPoint", "quant_axis", "round_type", "qmin", "qmax")
    if op.get("only_observer", False):
        return True
    top = _top_code(op)
    op.choice("qmax", top)
    op.choice("qmin", -top - 1, -top)
    if op.has("ZeroPoint") and g.read(op["ZeroPoint"]).any():
        raise Error("lite-mlu does not implement a ZeroPoint other than 0.")
    return False


@imports("quantize_linear")
def quantize_linear(g: Emitter, op: PaddleCall) -> Value:
    if _only_observes(g, op):
        return op["X"]
    codes = _quantize(
        g, op, op["X"], g.read(op["Scale"]), op.get("quant_axis", -1), default_rounding=0
    )
    return dequantize(g, codes, 1.0)


@imports("dequantize_linear")
def dequantize_linear(g: Emitter, op: PaddleCall) -> Value:
    if _only_observes(g, op):
        return op["X"]
    steps = g.read(op["Scale"]).astype(FLOAT32) / _top_code(op)
    return dequantize(g, op["X"], steps, op.get("quant_axis", -1))


def lite_quantize(g: Emitter, x: Value, step: float) -> Value:
    return g("lite.Convert", x, to=INT8, alpha=step, divide=True, away=True, low=-127)


@imports("calib", "calib_once")
def calib(g: Emitter, op: PaddleCall) -> Value:
    x = op["Input"]
    kernel = op.get(KERNEL, "")
    if x.dtype == INT8 or "int8_to" in kernel:
        return dequantize(g, x, op.required("scale"))
    if "to_int8" in kernel or not kernel:
        return lite_quantize(g, x, op.required("scale"))
    op.ignore("scale")
    for name, dtype in (
        ("fp32", FLOAT32),
        ("fp16", np.float16),
        ("int32", np.int32),
        ("int64", np.int64),
    ):
        if f"to_{name}" in kernel:
            return g("Cast", x, to=np.dtype(dtype))
    raise Error(f"Its kernel, {kernel}, is not a known conversion.")


@imports("quantize")
def onednn_quantize(g: Emitter, op: PaddleCall) -> Value:
    scale = _onednn_scale(op, "Scale")
    shift = _onednn_shift(op, "Shift")
    op.ignore("output_format")  # of oneDNN's memory, not of the tensor
    signed = op.get("is_negative_input", False)
    if op.get("bfloat16", False):
        return g("lite.Convert", op["Input"], to=BFLOAT16, alpha=scale)
    dtype = INT8 if signed and not shift else UINT8
    return g("lite.Convert", op["Input"], to=dtype, alpha=scale, shift=shift)


@imports("dequantize")
def onednn_dequantize(g: Emitter, op: PaddleCall) -> Value:
    scale = _onednn_scale(op, "Scale")
    shift = _onednn_shift(op, "Shift")
    return g("lite.Convert", op["Input"], to=FLOAT32, alpha=scale, divide=True, in_zero=int(shift))


@imports("requantize")
def onednn_requantize(g: Emitter, op: PaddleCall) -> Value:
    x = op["Input"]
    gain = np.float32(_onednn_scale(op, "Scale_out")) / np.float32(_onednn_scale(op, "Scale_in"))
    zero = int(_onednn_shift(op, "Shift_in"))
    shift = _onednn_shift(op, "Shift_out")
    return g("lite.Convert", x, to=x.dtype, alpha=float(gain), in_zero=zero, shift=shift)


def _onednn_scale(op: PaddleCall, name: str) -> float:
    if not op.get(name, 1.0):
        raise Error(f"{name} must not be 0.")
    return float(op.get(name, 1.0))


def _onednn_shift(op: PaddleCall, name: str) -> float:
    if not 0 <= op.get(name, 0.0) <= 255:
        raise Error(f"{name} is {op.get(name, 0.0)}, outside 0 to 255.")
    return float(op.get(name, 0.0))
