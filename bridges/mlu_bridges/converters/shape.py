"""Operators that only index their input in another way."""

import math

from mlu_bridges.builder import Builder, broadcast_shapes
from mlu_bridges.graph import Node
from mlu_bridges.registry import Op, axis_of, bridge, constant, constraint, only_first_output, valid
from mlu_sim import limits
from mlu_sim.isa.index import ceil_div


@bridge("Identity")
def identity(graph: Builder, op: Op) -> Node:
    return op[0]


@constraint("Training mode must be off.")
def _not_training(op: Op) -> str | None:
    training = op.optional(2)
    if training and not training.constant:
        return "an input decides that at run time"
    return "it is on" if training and op.constant(2) else None


@bridge("Dropout", needs=[_not_training, only_first_output("the mask")])
def dropout(graph: Builder, op: Op) -> list[Node]:
    op.ignore(1, "ratio", "seed")  # they are for training
    return [op[0]]


@bridge("Reshape", needs=[constant("The shape", 1)])
def reshape(graph: Builder, op: Op) -> Node:
    x = op[0]
    shape = op.ints("shape", 1)
    if not op.get("allowzero"):
        shape = [x.shape[axis_of(i, x.rank)] if size == 0 else size for i, size in enumerate(shape)]
    # With an empty batch on both sides, the other axes settle the free one.
    total = math.prod(filter(None, x.shape)) if 0 in shape else x.size
    if shape.count(-1) == 1 and total % (known := -math.prod(filter(None, shape))) == 0:
        shape[shape.index(-1)] = total // known
    valid(min(shape, default=0) >= 0, f"Cannot reshape {list(x.shape)} to {shape}.")
    return graph.reshape(x, shape)


@bridge("Flatten")
def flatten(graph: Builder, op: Op) -> Node:
    shape = op[0].shape
    axis = op.get("axis", 1)
    return graph.reshape(op[0], (math.prod(shape[:axis]), math.prod(shape[axis:])))


@bridge("Squeeze", needs=[constant("The axes", 1)])
def squeeze(graph: Builder, op: Op) -> Node:
    x = op[0]
    axes = op.ints("axes", 1)
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = [axis_of(axis, x.rank) for axis in axes or ones]
    return graph.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@bridge("Unsqueeze", needs=[constant("The axes", 1)])
def unsqueeze(graph: Builder, op: Op) -> Node:
    shape = list(op[0].shape)
    axes = op.ints("axes", 1)
    for axis in sorted(axis_of(axis, op[0].rank + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return graph.reshape(op[0], shape)


@bridge("Transpose")
def transpose(graph: Builder, op: Op) -> Node:
    return graph.transpose(op[0], op.get("perm") or range(op[0].rank)[::-1])


@bridge("Expand", needs=[constant("The shape", 1)])
def expand(graph: Builder, op: Op) -> Node:
    shape = op.ints("shape", 1)
    return graph.broadcast(op[0], broadcast_shapes(op[0].shape, tuple(shape)))


@bridge("Tile", needs=[constant("The repeats", 1)])
def tile(graph: Builder, op: Op) -> Node:
    x = op[0]
    repeats = op.ints("repeats", 1)
    valid(len(repeats) == x.rank, f"There are {len(repeats)} repeats for {x.rank} axes.")
    pairs = list(zip(repeats, x.shape, strict=True))
    spaced = graph.reshape(x, [n for size in x.shape for n in (1, size)])
    repeated = graph.broadcast(spaced, [n for pair in pairs for n in pair])
    return graph.reshape(repeated, [count * size for count, size in pairs])


@bridge("Slice", needs=[constant("The starts, ends, axes and steps", 1, 2, 3, 4)])
def slice_(graph: Builder, op: Op) -> Node:
    x = op[0]
    names = ("starts", "ends", "axes", "steps")
    starts, ends, axes, steps = (op.ints(name, i) for i, name in enumerate(names, 1))
    ranges = {}
    for i, (start, end) in enumerate(zip(starts, ends, strict=True)):
        axis = axis_of(axes[i] if axes else i, x.rank)
        step = steps[i] if steps else 1
        valid(step, "A step is 0.")
        # Unlike Python, ONNX moves a start that lies before the axis onto its first element.
        ranges[axis] = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
    return graph.slice(x, ranges)


@bridge("Split", needs=[constant("The sizes", 1)])
def split(graph: Builder, op: Op) -> list[Node]:
    x = op[0]
    axis = axis_of(op.get("axis", 0), op[0].rank)
    length = x.shape[axis]
    sizes = op.ints("split", 1)
    if not sizes:
        count = op.get("num_outputs", op.outputs)
        valid(
            op.outputs <= count <= limits.NODES, f"It has {op.outputs} outputs for {count} parts."
        )
        share = ceil_div(length, count)
        sizes = [max(min(share, length - i * share), 0) for i in range(count)]
    valid(sum(sizes) == length, f"The sizes {sizes} do not add up to {length}.")
    starts = [sum(sizes[:i]) for i in range(len(sizes))]
    return [graph.slice(x, {axis: range(i, i + n)}) for i, n in zip(starts, sizes, strict=True)]


@bridge("DepthToSpace")
def depth_to_space(graph: Builder, op: Op) -> Node:
    n, c, h, w = op[0].shape
    b = op.get("blocksize")
    if op.get("mode") == "CRD":
        shape = (n, c // b**2, b, b, h, w)
        order = (0, 1, 4, 2, 5, 3)
    else:
        shape = (n, b, b, c // b**2, h, w)
        order = (0, 3, 4, 1, 5, 2)
    blocks = graph.transpose(graph.reshape(op[0], shape), order)
    return graph.reshape(blocks, (n, c // b**2, h * b, w * b))


@bridge("SpaceToDepth")
def space_to_depth(graph: Builder, op: Op) -> Node:
    n, c, h, w = op[0].shape
    b = op.get("blocksize")
    order = (0, 1, 3, 5, 2, 4) if op.get("mode") == "CRD" else (0, 3, 5, 1, 2, 4)
    blocks = graph.transpose(graph.reshape(op[0], (n, c, h // b, b, w // b, b)), order)
    return graph.reshape(blocks, (n, c * b**2, h // b, w // b))
