"""A quantized model without its rounding, as the reference that shows what each quantizer loses.

Codes become floats that are neither rounded nor clipped. Weights stay as they are stored.
"""

from lite_mlu.expansions.chip_ops import scaled
from lite_mlu.expansions.emitter import Call, Emitter, Expansion, Value
from mlu_sim.dtypes import FLOAT32, UINT8, is_float, value_range

SATURATED = "saturated"


def _real(g: Emitter, value: Value) -> Value:
    return g("Cast", value, to=FLOAT32)


def _lined_up(g: Emitter, op: Call, position: int) -> Value | float:
    """A scale or a zero point, ready to broadcast to the operator's input."""
    x = op[0]
    given = op.optional(position)
    axis = op.get("axis", 1)
    if given is None:
        return 0
    if given.tensor.size == 1:
        return g("Reshape", _real(g, given), [])
    if block := op.get("block_size"):
        return g("Gather", _real(g, given), [i // block for i in range(x.shape[axis])], axis=axis)
    return g("Reshape", _real(g, given), [-1] + [1] * (x.rank - 1 - axis % x.rank))


def _unclipped(g: Emitter, codes: Value, low: float, high: float) -> Value:
    g.watch(SATURATED, g("Or", g("Less", codes, low - 0.5), g("Greater", codes, high + 0.5)))
    return codes


def _quantize(g: Emitter, op: Call) -> Value:
    codes = g("Add", g("Div", _real(g, op[0]), _lined_up(g, op, 1)), _lined_up(g, op, 2))
    dtype = op[2].dtype if op.optional(2) else UINT8
    if dtype.kind not in "iu":
        return codes
    low, high = value_range(dtype)
    zero = op.optional(2)
    if low == 0 if zero is None else zero.constant and (g.read(zero) == low).all():
        codes = g("Max", codes, low)  # quantizers drop a relu that this clipping performs
    return _unclipped(g, codes, low, high)


def _dequantize(g: Emitter, op: Call) -> Value:
    real = g("Mul", g("Sub", _real(g, op[0]), _lined_up(g, op, 2)), _lined_up(g, op, 1))
    return g("Cast", real, to=op[1].dtype)


def _convert(g: Emitter, op: Call) -> Value:
    if is_float(op.get("to")):
        return scaled(g, op)
    low, high = value_range(op.get("to"))
    codes = g("Add", scaled(g, op), op.get("out_zero", 0))
    return _unclipped(g, codes, op.get("low", low), op.get("high", high))


def _dynamic_quantize(g: Emitter, op: Call) -> list[Value]:
    low, high = (g(kind, g(f"Reduce{kind}", op[0], keepdims=0), 0) for kind in ("Min", "Max"))
    width = g("Sub", high, low)
    scale = g("Where", g("Equal", width, 0), g("Add", width, 1), g("Div", width, 255))
    zero = g("Round", g("Div", g("Neg", low), scale))
    return [g("Add", g("Div", op[0], scale), zero), scale, zero]


def _integer_product(g: Emitter, op: Call) -> Value:
    is_conv = op.kind == "ConvInteger"
    operands = []
    for position, axes_after in ((0, 0 if is_conv else 1), (1, op[1].rank - 1 if is_conv else 0)):
        operand = _real(g, op[position])
        zero = op.optional(position + 2)
        if zero:
            shape = [-1] + [1] * axes_after if zero.tensor.size > 1 else []
            operand = g("Sub", operand, g("Reshape", _real(g, zero), shape))
        operands.append(operand)
    return g(op.kind.removesuffix("Integer"), *operands, **op.attributes)


UNROUNDED: dict[str, Expansion] = {
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "MatMulInteger": _integer_product,
    "ConvInteger": _integer_product,
    "lite.Convert": _convert,
}
