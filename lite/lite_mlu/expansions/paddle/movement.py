"""Operators that move elements without changing them."""

import math

import numpy as np

from lite_mlu.expansions.emitter import Emitter, Value
from lite_mlu.expansions.paddle.creation import listed_values
from lite_mlu.expansions.paddle.importer import PaddleCall, imports
from mlu_bridges.builder import along
from mlu_sim.dtypes import INT64


def _reshape(g: Emitter, x: Value, shape: list[int]) -> Value:
    return g("Reshape", x, shape, allowzero=1)


@imports("assign", "share_data")
def identity(g: Emitter, op: PaddleCall) -> Value:
    return op["X"]


@imports("layout", "layout_once", "io_copy", "io_copy_once")
def relocate(g: Emitter, op: PaddleCall) -> Value:
    """Paddle-Lite's changes of layout and device. The schedule makes its own."""
    return op["Input"]


@imports("reshape", "reshape2")
def reshape(g: Emitter, op: PaddleCall) -> Value:
    return g("Reshape", op["X"], op.numbers("shape", "ShapeTensor", "Shape"))


@imports("flatten", "flatten2")
def flatten(g: Emitter, op: PaddleCall) -> Value:
    return g("Flatten", op["X"], axis=op.get("axis", 1))


@imports("flatten_contiguous_range")
def flatten_range(g: Emitter, op: PaddleCall) -> Value:
    shape = op["X"].shape or (1,)
    start, stop = (op.get(name, 1) % len(shape) for name in ("start_axis", "stop_axis"))
    return _reshape(
        g, op["X"], [*shape[:start], math.prod(shape[start : stop + 1]), *shape[stop + 1 :]]
    )


@imports("squeeze", "squeeze2")
def squeeze(g: Emitter, op: PaddleCall) -> Value:
    """An axis whose size is not 1 stays."""
    x = op["X"]
    axes = [axis % x.rank for axis in op.numbers("axes")] or range(x.rank)
    return _reshape(g, x, [n for axis, n in enumerate(x.shape) if n != 1 or axis not in axes])


@imports("unsqueeze", "unsqueeze2")
def unsqueeze(g: Emitter, op: PaddleCall) -> Value:
    shape = list(op["X"].shape)
    for axis in op.numbers("axes", "AxesTensorList", "AxesTensor"):
        shape.insert(axis % (len(shape) + 1), 1)
    return _reshape(g, op["X"], shape)


@imports("transpose", "transpose2")
def transpose(g: Emitter, op: PaddleCall) -> Value:
    return g("Transpose", op["X"], perm=[axis % op["X"].rank for axis in op.get("axis")])


@imports("concat")
def concat(g: Emitter, op: PaddleCall) -> Value:
    return g("Concat", *op.all("X"), axis=int(op.number("axis", 0, "AxisTensor")))


@imports("stack")
def stack(g: Emitter, op: PaddleCall) -> Value:
    axis = op.get("axis", 0)
    return g("Concat", *(g("Unsqueeze", x, [axis]) for x in op.all("X")), axis=axis)


@imports("split")
def split(g: Emitter, op: PaddleCall) -> dict[str, list[Value]]:
    x, axis, count = op["X"], int(op.number("axis", 0, "AxisTensor")), op.result_count("Out")
    sizes = op.numbers("sections", "SectionsTensorList") or [x.shape[axis] // count] * count
    sizes = [x.shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes]
    return {"Out": g.many(count, "Split", x, sizes, axis=axis)}


@imports("unstack", "unbind")
def unstack(g: Emitter, op: PaddleCall) -> dict[str, list[Value]]:
    x, axis = op["X"], op.get("axis", 0)
    parts = [g("Gather", x, np.array(i), axis=axis) for i in range(x.shape[axis])]
    return {"Y": parts, "Out": parts}


@imports("slice", "strided_slice")
def slice_(g: Emitter, op: PaddleCall) -> Value:
    x, axes = op["Input"], op.get("axes")
    starts, ends, steps = (
        op.numbers(name, f"{name.capitalize()}Tensor", f"{name.capitalize()}TensorList")
        for name in ("starts", "ends", "strides")
    )
    dropped = [axis % x.rank for axis in op.get("decrease_axis", [])]
    # x[-1] is written as the range from -1 to 0.
    ends = [
        x.shape[a] if (s, e) == (-1, 0) and a % x.rank in dropped else e
        for a, s, e in zip(axes, starts, ends, strict=True)
    ]
    out = g("Slice", x, starts, ends, axes, steps or None)
    return g("Squeeze", out, dropped) if dropped else out


@imports("set_value", "set_value_with_tensor")
def set_value(g: Emitter, op: PaddleCall) -> Value:
    """x[slices] = value: the value is spread over x's positions, and chosen in the slices."""
    x, axes = op["Input"], [axis % op["Input"].rank for axis in op.get("axes", [])]
    bounds = (op.numbers(n, f"{n.capitalize()}TensorList") for n in ("starts", "ends", "steps"))
    picks = {a: np.arange(x.shape[a])[slice(*cut)] for a, *cut in zip(axes, *bounds, strict=True)}
    shape = [len(picks[axis]) if axis in picks else n for axis, n in enumerate(x.shape)]
    if 0 in shape:
        return x
    value = op.optional("ValueTensor") or g.const(listed_values(op, x.dtype))
    kept = [n for axis, n in enumerate(shape) if axis not in op.get("decrease_axes", [])]
    value, chosen = (
        _reshape(g, g("Expand", g("Cast", value, to=x.dtype), kept), shape),
        np.array(True),
    )
    for axis, positions in picks.items():
        sources = np.full(x.shape[axis], -1)
        sources[positions] = np.arange(len(positions))
        value, chosen = (
            g("Gather", value, sources, axis=axis),
            chosen & along(sources >= 0, axis, x.rank),
        )
    return g("Where", chosen, value, x)


@imports("take_along_axis")
def take_along_axis(g: Emitter, op: PaddleCall) -> Value:
    return g("GatherElements", op["Input"], op["Index"], axis=op.get("Axis", 0))


@imports("flip")
def flip(g: Emitter, op: PaddleCall) -> Value:
    axes = op.numbers("axis")
    return g(
        "Slice",
        op["X"],
        [-1] * len(axes),
        [np.iinfo(INT64).min] * len(axes),
        axes,
        [-1] * len(axes),
    )


@imports("roll")
def roll(g: Emitter, op: PaddleCall) -> Value:
    axes = op.numbers("axis")
    x = op["X"] if axes else g("Reshape", op["X"], [-1])
    for axis, shift in zip(axes or [0], op.numbers("shifts", "ShiftsTensor"), strict=True):
        cut, length = -shift % x.shape[axis], x.shape[axis]
        x = g(
            "Concat",
            g("Slice", x, [cut], [length], [axis]),
            g("Slice", x, [0], [cut], [axis]),
            axis=axis,
        )
    return _reshape(g, x, list(op["X"].shape))


@imports("expand_v2")
def expand(g: Emitter, op: PaddleCall) -> Value:
    return g(
        "Expand", op["X"], [abs(n) for n in op.numbers("shape", "Shape", "expand_shapes_tensor")]
    )


@imports("expand_as_v2")
def expand_as(g: Emitter, op: PaddleCall) -> Value:
    return g("Expand", op["X"], op["Y"].shape if op.optional("Y") else op.get("target_shape"))


@imports("tile", "expand")
def tile(g: Emitter, op: PaddleCall) -> Value:
    x = op["X"]
    repeats = op.numbers("repeat_times", "RepeatTimes", "repeat_times_tensor")
    repeats = repeats or op.numbers("expand_times", "ExpandTimes", "expand_times_tensor")
    x = _reshape(g, x, [1] * (len(repeats) - x.rank) + list(x.shape))
    return g("Tile", x, [1] * (x.rank - len(repeats)) + repeats)


@imports("meshgrid")
def meshgrid(g: Emitter, op: PaddleCall) -> dict[str, list[Value]]:
    sizes = [math.prod(x.shape) for x in op.all("X")]
    lined = (g("Reshape", x, [-1] + [1] * (len(sizes) - i)) for i, x in enumerate(op.all("X"), 1))
    return {"Out": [g("Expand", x, sizes) for x in lined]}


@imports("gather", "index_select")
def gather(g: Emitter, op: PaddleCall) -> Value:
    index = op["Index"]
    axis = op.get("dim", 0) if op.type == "index_select" else int(op.number("axis", 0, "Axis"))
    return g("Gather", op["X"], g("Reshape", index, [-1]) if index.rank else index, axis=axis)


@imports("gather_nd")
def gather_nd(g: Emitter, op: PaddleCall) -> Value:
    return g("GatherND", op["X"], g("Cast", op["Index"], to=INT64))


@imports("lookup_table", "lookup_table_v2")
def embedding(g: Emitter, op: PaddleCall) -> Value:
    ids = g("Squeeze", op["Ids"], [-1]) if op.type == "lookup_table" else op["Ids"]
    rows, blank = g("Gather", op.weight("W", -1), ids), op.get("padding_idx", -1)
    if blank == -1:
        return rows
    return g("Where", g("Unsqueeze", g("Equal", ids, blank), [-1]), np.zeros((), rows.dtype), rows)


@imports("where_index")
def nonzero(g: Emitter, op: PaddleCall) -> Value:
    return g("Transpose", g("NonZero", op["Condition"]), perm=[1, 0])


@imports("tril_triu", "tril", "triu")
def triangle(g: Emitter, op: PaddleCall) -> Value:
    upper = op.type == "triu" or not op.get("lower", True)
    return g("Trilu", op["X"], np.array(op.get("diagonal", 0)), upper=int(upper))
