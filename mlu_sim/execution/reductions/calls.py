"""A `reduce` as host calls."""

from collections.abc import Sequence
from typing import NamedTuple

from mlu_sim import isa
from mlu_sim.dtypes import BOOL, FLOAT32
from mlu_sim.execution.native.code import LANES
from mlu_sim.execution.native.processor import processor
from mlu_sim.execution.products.packing import (
    Factor,
    is_packed_ahead,
    packed_once,
    with_lanes_along,
)
from mlu_sim.execution.tables.calls import NativeCall, Strided, is_one
from mlu_sim.execution.tables.loops import NO_BLOCK, Block
from mlu_sim.execution.tables.memories import Memories, Workspace
from mlu_sim.execution.tables.nests import Ending, Padding, loop_call
from mlu_sim.formula import IDENTITY
from mlu_sim.isa.index import greatest

_MOST_ABREAST = 4  # rows or columns; with more, their addresses outgrow the registers


class Operands(NamedTuple):
    out: Strided
    inputs: Sequence[Strided]
    ending: Ending
    padding: Padding

    @property
    def all(self) -> list[Strided]:
        return [self.out, *self.inputs, *self.ending.extras, *self.padding.positions]

    def replaced(self, operands: Sequence[Strided]) -> "Operands":
        """By others, in the order of `all`."""
        rest = iter(operands)
        return Operands(
            next(rest),
            [next(rest) for _ in self.inputs],
            self.ending._replace(extras=[next(rest) for _ in self.ending.extras]),
            self.padding._replace(positions=list(rest)),
        )


def reduce_calls(
    work: isa.Reduce, operands: Operands, memories: Memories, workspace: Workspace
) -> list[NativeCall]:
    out, (first, *others), ending, padding = operands
    calls: list[NativeCall] = []
    axis = _axis_of_channels(first, out)
    for number, own in enumerate(others):
        if axis is not None and _is_a_filter_across(own, axis, out):
            others[number] = _laid_along(own, axis, memories, workspace, calls)
    terms = [first, *others]
    block = _block_for(work, out, others) if axis is None and not padding.sizes else NO_BLOCK
    call = loop_call(
        out, terms, work.formula, work.kind, ending=ending, padding=padding, block=block
    )
    return [*calls, call]


def _axis_of_channels(x: Strided, out: Strided) -> int | None:
    """One of the result's, along which the first input is dense."""
    return next((axis for axis in _kept_axes(out) if x.step(axis) == x.dtype.itemsize), None)


def _kept_axes(out: Strided) -> list[int]:
    return [axis for axis, extent in enumerate(out.shape) if not is_one(extent)]


def _is_a_filter_across(w: Strided, axis: int, out: Strided) -> bool:
    """Whether many results share it, and it could not be read in whole vectors along the axis."""
    is_shared = any(is_one(w.shape[own]) for own in _kept_axes(out))
    return is_shared and w.step(axis) not in (0, w.dtype.itemsize)


def _laid_along(
    w: Strided, axis: int, memories: Memories, workspace: Workspace, calls: list[NativeCall]
) -> Strided:
    """A copy. Unless it can be made once, the call that makes it is added."""
    if is_packed_ahead(Factor(w, 0), memories) and w.dtype != BOOL:
        return packed_once(Factor(w, 0), with_lanes_along(w, axis), memories).layout
    order = [*(own for own in range(len(w.shape)) if own != axis), axis]
    room = workspace.take(w.dtype, tuple(w.shape[own] for own in order))
    copy = room.arranged([order.index(own) for own in range(len(order))])
    calls.append(loop_call(copy, [w], IDENTITY))
    return copy


def _block_for(work: isa.Reduce, out: Strided, filters: Sequence[Strided]) -> Block:
    """For a product of floats, as many sums as the host's registers hold."""
    if not (filters and work.kind == "add" and work.sum_type == FLOAT32):
        return NO_BLOCK
    w = filters[0]
    shared = (out.shape[axis] for axis in _kept_axes(out) if is_one(w.shape[axis]))
    rows = max(map(greatest, shared), default=1)
    sums = processor().sums_in_registers // LANES
    columns_are_dense = any(w.step(axis) == w.dtype.itemsize for axis in _kept_axes(out))
    if rows == 1 and not columns_are_dense:
        # Memory gives most as one stream. Narrow terms come faster than one total can take them.
        return NO_BLOCK if w.dtype == FLOAT32 else Block(pieces=_MOST_ABREAST)
    # Where vectors run along the columns, all rows share the work of widening each.
    sharing = min(rows, _MOST_ABREAST if columns_are_dense else 2)
    columns = min(sums // sharing, _MOST_ABREAST)
    return Block(min(sums // columns, _MOST_ABREAST), columns)
