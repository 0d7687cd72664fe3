"""What an operator needs of its operands, to compute only a part of its result."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from mlu_bridges import graph as ops
from mlu_bridges.graph import Node, Operator
from mlu_bridges.sharding.split import Split
from mlu_sim.isa.notation import Name

Nodes: TypeAlias = Mapping[Name, Node]
Needs: TypeAlias = dict[Name, Split]
# For the last axes of an operand: the axis of the result that each follows, if any.
Axes: TypeAlias = Sequence[int | None]


class Ties(NamedTuple):
    free: Collection[int]  # the axes along which the result can be split
    operands: list[tuple[Name, Axes]]  # others are needed whole


def needs(op: Operator, split: Split, nodes: Nodes) -> Needs | None:
    """None if its result cannot be split so. What it only waits for is left out."""
    whole = {name: Split(nodes[name].shape) for name in _read(op)}
    if not split:
        return whole
    if isinstance(op, ops.Reshape):
        before = split.reshaped(nodes[op.x].shape)
        return None if before is None else {op.x: before}
    if isinstance(op, ops.Slice):
        if any(op.steps[axis] < 0 for axis in split.picks):
            return None
        picks = {axis: op.starts[axis] + op.steps[axis] * own for axis, own in split.picks.items()}
        return {op.x: Split(nodes[op.x].shape, picks)}
    free, operands = ties(op, nodes)
    found = {(name, along(nodes[name], axes, split)) for name, axes in operands}
    is_agreed = len(dict(found)) == len(found)  # an operand may be read twice
    return whole | dict(found) if is_agreed and split.picks.keys() <= set(free) else None


def following(op: Operator, name: Name, split: Split, nodes: Nodes) -> Split | None:
    """The split of its result that needs exactly this one of an operand."""
    shape = nodes[op.out].shape
    if isinstance(op, ops.Reshape):
        return split.reshaped(shape)
    axes = dict(ties(op, nodes).operands).get(name, ())
    targets = dict(zip(range(len(split.shape))[::-1], axes[::-1], strict=False))
    picks = {to: own for a, own in split.picks.items() if (to := targets.get(a)) is not None}
    result = Split(shape, picks)
    return result if (needs(op, result, nodes) or {}).get(name) == split else None


def along(operand: Node, axes: Axes, split: Split) -> Split:
    """The operand's split, where it does not broadcast."""
    pairs = zip(range(operand.rank)[::-1], axes[::-1], strict=False)
    picks = {own: split.picks[axis] for own, axis in pairs if axis in split.picks}
    return Split(operand.shape, picks)


def _read(op: Operator) -> Sequence[Name]:
    match op:
        case ops.Enter(initial=x) | ops.Turn(x=x):
            return [x]
    return op.reads


def ties(op: Operator, nodes: Nodes) -> Ties:
    out = nodes[op.out]
    every = range(out.rank)

    def alike(names: Iterable[Name], but: Collection[int] = ()) -> Ties:
        free = [axis for axis in every if axis not in but]
        return Ties(free, [(name, [a if a in free else None for a in every]) for name in names])

    match op:
        case ops.Map() | ops.Reduce() | ops.Broadcast():
            return alike(op.reads)
        case ops.Enter() | ops.Turn() | ops.Collect():
            return alike(_read(op), but=[0])
        case ops.Concat(axis=axis) | ops.Append(axis=axis):
            return alike(op.reads, but=[axis])
        case ops.Within():
            return alike(op.reads, but=every[-1:])
        case ops.Attention():
            return alike(op.reads, but=every[-2:])
        case ops.Pool():
            return alike(op.reads, but=every[2:])
        case ops.Pad(x=x, before=starts) | ops.Slice(x=x, starts=starts):
            return alike([x], [a for a in every if starts[a] or nodes[x].shape[a] != out.shape[a]])
        case ops.Transpose(x=x, order=order):
            return Ties(every, [(x, [order.index(axis) for axis in every])])
        case ops.Gather():
            return _of_a_gather(op, nodes)
        case ops.Conv():
            return _of_a_conv(op, nodes)
        case ops.Product():
            return _of_a_matmul(op, nodes)
    return Ties((), [])


def _of_a_gather(op: ops.Gather, nodes: Nodes) -> Ties:
    x, out = nodes[op.x], nodes[op.out]
    every = range(out.rank)
    if op.along:
        same = [axis for axis in every if axis != op.axis and x.shape[axis] == out.shape[axis]]
        x_axes = [axis if axis in same else None for axis in every]
        return Ties([*same, op.axis], [(op.x, x_axes), (op.indices, every)])
    end = op.axis + nodes[op.indices].rank
    x_axes = [*every[: op.axis], None, *every[end:]]
    return Ties(every, [(op.x, x_axes), (op.indices, every[op.axis : end])])


def _of_a_matmul(op: ops.Product, nodes: Nodes) -> Ties:
    """Between two activations only the batch is split, so that a head of attention stays whole."""
    every = range(nodes[op.out].rank)
    *batch, rows, columns = every
    free: Collection[int] = every if nodes[op.w].constant else batch
    if isinstance(op, ops.ExpertMatMul):
        free = [columns]
    w_axes = [*batch, columns, *[None] * op.depth_axes]
    return Ties(free, of_factors(op, [*batch, rows, None], w_axes, every))


def _of_a_conv(op: ops.Conv, nodes: Nodes) -> Ties:
    x, w, out = (nodes[name] for name in (op.x, op.w, op.out))
    is_dense = op.depth_axes == 1 and w.shape[1] == x.shape[1]
    is_depthwise = op.depth_axes == 1 == w.shape[1] and x.shape[1] == out.shape[1]
    x_axes = [0, 1 if is_depthwise else None, *[None] * (x.rank - 2)]
    operands = of_factors(op, x_axes, [1, *[None] * (w.rank - 1)], range(out.rank))
    return Ties([0, 1] if is_dense or is_depthwise else [0], operands)


def of_factors(op: ops.Product, x: Axes, w: Axes, out: Axes) -> list[tuple[Name, Axes]]:
    """With all that is shaped like each of the three."""
    sides = (
        ((op.x, op.x_zero, op.x_scales), x),
        ((*op.w_parts, op.w_zero), w),
        (op.extras, out),
    )
    return [(name, axes) for names, axes in sides for name in names if isinstance(name, Name)]
