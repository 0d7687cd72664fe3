"""Operators that make tensors from shapes and numbers. They are folded at build time."""

import numpy as np

from lite_mlu.expansions.emitter import Emitter, Value
from lite_mlu.expansions.paddle.importer import PaddleCall, imports
from mlu_sim.dtypes import INT32, INT64, Array, DType, Shape


def _filled(g: Emitter, op: PaddleCall, shape: Shape | list[int], dtype: DType) -> Value:
    given = op.optional("ValueTensor") or op.optional("value")
    if given:
        return g("Expand", g("Reshape", g("Cast", given, to=dtype), []), shape)
    text = op.get("str_value", "")  # it has the digits that a float32 attribute loses
    value = int(text) if text.lstrip("-").isdecimal() else float(text or op.get("value", 0))
    return g("Expand", np.array(value).astype(dtype), shape)


@imports("shape", "shape64")
def shape(g: Emitter, op: PaddleCall) -> Value:
    return g.const(np.array(op["Input"].shape, INT32 if op.type == "shape" else INT64))


@imports("fill_constant")
def fill_constant(g: Emitter, op: PaddleCall) -> Value:
    return _filled(g, op, op.numbers("shape", "ShapeTensor", "ShapeTensorList"), op.dtype("dtype"))


@imports("fill_constant_batch_size_like")
def fill_batch(g: Emitter, op: PaddleCall) -> Value:
    sizes = list(op.get("shape"))
    sizes[op.get("output_dim_idx", 0)] = op["Input"].shape[op.get("input_dim_idx", 0)]
    return _filled(g, op, sizes, op.dtype("dtype"))


@imports("fill_any_like", "fill_zeros_like")
def fill_like(g: Emitter, op: PaddleCall) -> Value:
    return _filled(g, op, op["X"].shape, op.dtype("dtype", op["X"].dtype))


def listed_values(op: PaddleCall, dtype: DType) -> Array:
    """A tensor that is written out in an attribute, whose name depends on Paddle's version."""
    names = ("values", *(f"{kind}_values" for kind in ("fp32", "fp64", "int32", "int64", "bool")))
    values: list[float] = next(filter(None, map(op.get, names)), [])
    return np.array(values, dtype).reshape(op.get("shape", [len(values)]))


@imports("assign_value")
def assign_value(g: Emitter, op: PaddleCall) -> Value:
    return g.const(listed_values(op, op.dtype("dtype")))


@imports("range")
def arange(g: Emitter, op: PaddleCall) -> Value:
    dtype = op.dtype("dtype", op["Start"].dtype)
    bounds = (g("Reshape", g("Cast", op[slot], to=dtype), []) for slot in ("Start", "End", "Step"))
    return g("Range", *bounds)


@imports("linspace")
def linspace(g: Emitter, op: PaddleCall) -> Value:
    start, stop, count = (op.number("", 0, slot) for slot in ("Start", "Stop", "Num"))
    steps = g("Range", *(np.array(n, np.float64) for n in (0, count, 1)))
    return g(
        "Cast",
        g("Add", g("Mul", steps, (stop - start) / max(count - 1, 1)), start),
        to=op.dtype("dtype"),
    )
