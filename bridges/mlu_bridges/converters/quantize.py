"""Conversions between real values and integer codes."""

import math
from collections.abc import Sequence

import numpy as np

from mlu_bridges import activations
from mlu_bridges.builder import Builder, scalar
from mlu_bridges.graph import Node
from mlu_bridges.graph.constants import Narrow
from mlu_bridges.registry import Op, axis_of, bridge, constraint, require, valid
from mlu_bridges.weights.packing import SUB_BYTE
from mlu_sim.conversion import Conversion
from mlu_sim.dtypes import FLOAT32, FLOAT_CODES, FLOATS, INT32, INTEGERS, UINT8, DType, is_float
from mlu_sim.formula import Operand, Term, apply
from mlu_sim.isa.index import ceil_div


def _parameters(graph: Builder, op: Op, codes: DType) -> list[Node]:
    """The scale and the zero point, with the rank of the input and ready to broadcast to it."""
    x = op[0]
    block = op.get("block_size", 0)
    op.ignore("axis")  # one scale has none
    lined = []
    for node in (op[1], op.optional(2) or graph.const(np.zeros((), codes))):
        if node.size == 1:
            lined.append(graph.reshape(node, (1,) * x.rank))
            continue
        axis = axis_of(op.get("axis", 1), x.rank)
        if not block:
            valid(node.size == x.shape[axis], f"There are {node.size} scales for axis {axis}.")
            node = graph.reshape(node, [node.size if i == axis else 1 for i in range(x.rank)])
        else:
            blocks = np.arange(x.shape[axis], dtype=INT32) // block
            node = graph.gather(node, graph.const(blocks), axis)
        lined.append(node)
    return lined


def _encoded(
    graph: Builder, x: Node, scale: Node, zero: Node, precision: DType, saturates: bool = True
) -> Node:
    """The operands and the result of the division are rounded to `precision`."""

    def encode(x: Term, scale: Operand, offset: Operand) -> Term:
        steps = x.cast(precision) / scale
        steps = steps if precision == FLOAT32 else steps.cast(precision)
        if is_float(zero.dtype):  # ONNX allows no other zero point than 0 there
            return steps.saturate(zero.dtype) if saturates else steps.cast(zero.dtype)
        return (apply("round", steps) + offset).saturate(zero.dtype)

    scale = scale if precision == FLOAT32 else graph.cast(scale, precision)

    return graph.map(encode, x, scale, zero, dtype=zero.dtype)


def _type_of_codes(op: Op) -> DType:
    if op.type == "DequantizeLinear":
        return op[0].dtype
    declared: DType = op.get("output_dtype", UINT8)
    return op[2].dtype if op.optional(2) else declared


def _type_of_division(op: Op) -> DType:
    """Before opset 23, ONNX leaves it open, and onnxruntime takes float32."""
    usual = op[1].dtype if op.version >= 23 and op[1].dtype in FLOATS else FLOAT32
    precision: DType = op.get("precision", usual)
    return precision


@constraint("The division must be in float32, float16 or bfloat16.")
def _divides_on_the_chip(op: Op) -> str | None:
    return None if _type_of_division(op) in FLOATS else f"it is in {_type_of_division(op)}"


def _is_weight(op: Op) -> bool:
    return op.type == "DequantizeLinear" and all(node.constant for node in op.given)


@constraint(
    "The codes must be integers of 8 bits or more, e4m3fn, e5m2 or e2m1, or else be weights."
)
def _stored_codes(op: Op) -> str | None:
    allowed = (*INTEGERS, *FLOAT_CODES, *(SUB_BYTE if _is_weight(op) else ()))
    return None if _type_of_codes(op) in allowed else f"they are {_type_of_codes(op)}"


def _narrow_weight(op: Op) -> Narrow:
    x, block = op[0], op.get("block_size", 0)
    declared_axis = op.get("axis", 1)
    axis = axis_of(declared_axis, x.rank) if op[1].size > 1 else None
    shape = [1 if i != axis else size for i, size in enumerate(x.shape)]
    if block and axis is not None:
        shape = [size if i != axis else ceil_div(size, block) for i, size in enumerate(x.shape)]
    parameters = []
    for node in op.given[1:]:
        assert node.constant
        valid(node.size == math.prod(shape), f"There are {node.size} scales for axis {axis}.")
        parameters.append(node.constant.reshaped(tuple(shape)))
    assert x.constant
    scale, *zero = parameters
    zero = [] if is_float(x.dtype) else zero  # ONNX allows only 0 there
    return Narrow(
        x.constant,
        scale,
        zero[0] if zero else 0,
        block_axis=axis if block else None,
        block=block or 1,
    )


@bridge("QuantizeLinear", needs=[_stored_codes, _divides_on_the_chip])
def quantize(graph: Builder, op: Op) -> Node:
    saturates = bool(op.get("saturate", 1))  # it is for float8
    precision = _type_of_division(op)
    dtype = _type_of_codes(op)
    scale, zero = _parameters(graph, op, dtype)
    step, offset = scalar(scale), scalar(zero)
    is_plain = op[0].dtype == precision == FLOAT32 and (saturates or not is_float(dtype))
    if step is None or offset is None or not is_plain:
        return _encoded(graph, op[0], scale, zero, precision, saturates)
    return graph.apply(Conversion(step, out_zero=int(offset), divide=True), [op[0]], dtype)


@bridge("DequantizeLinear", needs=[_stored_codes])
def dequantize(graph: Builder, op: Op) -> Node:
    x = op[0]
    dtype = op.get("output_dtype", op[1].dtype)
    require(
        dtype in FLOATS, "The result must be float32, float16 or bfloat16.", f"Here it is {dtype}."
    )
    if _is_weight(op) and (op.get("block_size") or x.dtype not in INTEGERS):
        return graph.const(_narrow_weight(op).widened(dtype))
    scale, zero = _parameters(graph, op, x.dtype)
    if x.constant and scale.constant and zero.constant:
        return graph.const(
            x.constant.dequantized(scale.constant.array(), zero.constant.array(), dtype)
        )
    step, offset = scalar(scale), scalar(zero)
    if step is None or offset is None:
        return graph.map(lambda x, scale, zero: (x - zero) * scale, x, scale, zero, dtype=dtype)
    return graph.dequantize(x, step, int(offset), dtype)


def quantized_by_its_range(graph: Builder, x: Node, axes: Sequence[int]) -> tuple[Node, Node, Node]:
    """The uint8 codes, the scale and the zero point, for the range of x along the axes."""
    least, greatest = (graph.reduce(kind, x, axes) for kind in ("min", "max"))

    def step(low: Term, high: Term) -> Term:
        width = high.max(0.0) - low.min(0.0)
        return apply("select", width.equals(0), 1.0, width / 255.0)

    scale = graph.map(step, least, greatest)
    zero = graph.map(lambda low, s: (-low.min(0.0) / s).saturate(UINT8), least, scale, dtype=UINT8)
    return _encoded(graph, x, scale, zero, FLOAT32), scale, zero


@bridge("DynamicQuantizeLinear")
def dynamic_quantize(graph: Builder, op: Op) -> list[Node]:
    codes, scale, zero = quantized_by_its_range(graph, op[0], range(op[0].rank))
    return [codes, graph.reshape(scale, ()), graph.reshape(zero, ())]


@bridge("lite.Convert")
def convert(graph: Builder, op: Op) -> Node:
    """The chip's own conversion, for the formats of Paddle, Paddle-Lite and oneDNN."""
    settings = {name: value for name, value in op.attributes.items() if name != "to"}
    return graph.apply(Conversion(**settings), [op[0]], op.get("to"))


@bridge("lite.Store")
def store(graph: Builder, op: Op) -> Node:
    """The same value, held in a narrower float format."""
    return graph.dequantize(graph.apply(Conversion(), [op[0]], op.get("to")), 1.0, 0, op[0].dtype)


@bridge("lite.RoundRows")
def round_rows(graph: Builder, op: Op) -> Sequence[Node]:
    """The codes of a cache, and a scale for each row."""
    element = op.get("to")
    return activations.by_rows(
        graph, op[0], [op[0].rank - 1], element, element, op.get("scale_type")
    )


@bridge("lite.WidenRows")
def widen_rows(graph: Builder, op: Op) -> Node:
    return graph.map(Term.__mul__, op[0], op[1], dtype=op.get("to"))
