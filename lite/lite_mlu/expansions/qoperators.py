"""ONNX's and onnxruntime's QOperator forms: dequantize, compute, quantize.

The bridges see through the first step, so the products run on the integers.
"""

from collections.abc import Mapping
from typing import Any

from lite_mlu.expansions.emitter import Call, Emitter, Value, expands
from lite_mlu.expansions.idioms import to_channels_first, to_channels_last
from mlu_sim.dtypes import FLOAT32, Shape
from mlu_sim.isa.operands import window_span


def _real(g: Emitter, op: Call, first: int, axis: int = 1) -> Value:
    """From three inputs in a row: the codes, the scale and the zero point."""
    scale = g("Cast", op[first + 1], to=FLOAT32)
    return g("DequantizeLinear", op[first], scale, op.optional(first + 2), axis=axis)


def _codes(g: Emitter, op: Call, x: Value, first: int, like: Value) -> Value:
    zero = op.optional(first + 1) or g("Cast", g("Mul", op[first], 0), to=like.dtype)
    return g("QuantizeLinear", x, g("Cast", op[first], to=FLOAT32), zero)


def _bias(g: Emitter, op: Call, position: int) -> Value | None:
    """It is in steps of the two operands' scales."""
    codes = op.optional(position)
    return codes and g("Mul", g("Cast", codes, to=FLOAT32), g("Mul", op[1], op[4]))


@expands("QLinearConv")
def conv(g: Emitter, op: Call) -> Value:
    out = g("Conv", _real(g, op, 0), _real(g, op, 3, axis=0), _bias(g, op, 8), **op.attributes)
    return _codes(g, op, out, 6, op[0])


@expands("QLinearMatMul")
def matmul(g: Emitter, op: Call) -> Value:
    out = g("MatMul", _real(g, op, 0, axis=-2), _real(g, op, 3, axis=-1))
    return _codes(g, op, out, 6, op[0])


@expands("com.microsoft.QGemm")
def gemm(g: Emitter, op: Call) -> Value:
    w = _real(g, op, 3, axis=0 if op.get("transB") else 1)
    out = g("Gemm", _real(g, op, 0), w, _bias(g, op, 6), **op.attributes, beta=op.get("alpha", 1.0))
    return _codes(g, op, out, 7, op[0]) if op.optional(7) else out


@expands("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def binary(g: Emitter, op: Call) -> Value:
    out = g(op.kind.partition("QLinear")[2], _real(g, op, 0), _real(g, op, 3))
    return _codes(g, op, out, 6, op[0])


@expands(*(f"com.microsoft.QLinear{name}" for name in ("Sigmoid", "LeakyRelu")))
def unary(g: Emitter, op: Call) -> Value:
    out = g(op.kind.partition("QLinear")[2], _real(g, op, 0), **op.attributes)
    return _codes(g, op, out, 3, op[0])


@expands("com.microsoft.QLinearSoftmax")
def softmax(g: Emitter, op: Call) -> Value:
    x = _real(g, op, 0)
    axis = op.get("axis", -1)
    if op.get("opset", 13) < 13:
        out = g("Reshape", g("Softmax", g("Flatten", x, axis=axis)), x.shape)
    else:
        out = g("Softmax", x, axis=axis)
    return _codes(g, op, out, 3, op[0])


def _over_whole_windows(
    g: Emitter, x: Value, outputs: Shape, attributes: Mapping[str, Any]
) -> Value:
    """Unlike AveragePool, the quantized one counts what overhangs the padding too."""
    rank = len(outputs)
    taps = attributes["kernel_shape"]
    strides, before = attributes.get("strides", [1] * rank), attributes.get("pads", [0] * rank)
    after = [
        max(window_span(outputs[i], taps[i], strides[i], 1) - before[i] - x.shape[2 + i], 0)
        for i in range(rank)
    ]
    pads = [*before[:rank], *after]
    return g("AveragePool", x, kernel_shape=taps, strides=strides, pads=pads, count_include_pad=1)


@expands(*(f"com.microsoft.QLinear{name}" for name in ("AveragePool", "GlobalAveragePool")))
def pool(g: Emitter, op: Call) -> Value:
    x = _real(g, op, 0)
    attributes = dict(op.attributes)
    last = attributes.pop("channels_last", 0)
    x = to_channels_first(g, x) if last else x
    means = g(op.kind.partition("QLinear")[2], x, **attributes)
    if attributes.get("count_include_pad") and "SAME" not in attributes.get("auto_pad", ""):
        means = _over_whole_windows(g, x, means.shape[2:], attributes)
    out = _codes(g, op, means, 3, op[0])
    return to_channels_last(g, out) if last else out


@expands("com.microsoft.QLinearConcat")
def concat(g: Emitter, op: Call) -> Value:
    parts = [_codes(g, op, _real(g, op, i), 0, op[2]) for i in range(2, len(op.inputs), 3)]
    return g("Concat", *parts, axis=op.get("axis"))


@expands("com.microsoft.QLinearWhere")
def where(g: Emitter, op: Call) -> Value:
    return _codes(g, op, g("Where", op[0], _real(g, op, 1), _real(g, op, 4)), 7, op[1])


@expands("com.microsoft.QuantizeLinear", "com.microsoft.DequantizeLinear")
def renamed(g: Emitter, op: Call) -> Value:
    return g(op.kind.rpartition(".")[2], *op.inputs, **op.attributes)


def _integer_product(
    g: Emitter, op: Call, x: Value, scale: Value, zero: Value | None, places: tuple[int, ...]
) -> Value:
    w, w_scale, w_zero, bias = map(op.optional, places)
    sums = g("Cast", g("MatMulInteger", x, w, zero, w_zero), to=scale.dtype)
    out = g("Mul", sums, g("Mul", scale, w_scale))
    return g("Add", out, bias) if bias else out


@expands("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(g: Emitter, op: Call) -> Value:
    codes, scale, zero = g.many(3, "DynamicQuantizeLinear", op[0])
    return _integer_product(g, op, codes, scale, zero, (1, 2, 3, 4))


@expands("com.microsoft.MatMulIntegerToFloat")
def matmul_to_float(g: Emitter, op: Call) -> Value:
    return _integer_product(g, op, op[0], op[2], op.optional(4), (1, 3, 5, 6))
