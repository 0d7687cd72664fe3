"""Calls of native routines, with arguments for every instance of an instruction at once."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from mlu_sim.dtypes import Array, DType
from mlu_sim.execution.native.code import LANES
from mlu_sim.execution.native.jit import address_of
from mlu_sim.execution.native.loop_nest import LaneAccess, LoopNest
from mlu_sim.formula import Formula, Ref, literal_register
from mlu_sim.isa import Reduction
from mlu_sim.isa.index import Ints, greatest, round_up

# Host memories by number. The program's own come after these.
LOCAL, WORKSPACE, STAGE, FLAGS = range(4)
_MOST_UNROLLED = 25


class Pointer(NamedTuple):
    memory: int
    offset: Ints


@dataclass(frozen=True, eq=False)
class Strided:
    """An operand in the host's memory. Its strides count bytes."""

    memory: int
    offset: Ints
    dtype: DType
    shape: tuple[Ints, ...]
    strides: tuple[int, ...]

    @property
    def pointer(self) -> Pointer:
        return Pointer(self.memory, self.offset)

    def at(self, instances: Array) -> Strided:
        """At some of its instances only."""
        shape = tuple(values_at(extent, instances) for extent in self.shape)
        return Strided(
            self.memory, values_at(self.offset, instances), self.dtype, shape, self.strides
        )

    def step(self, axis: int) -> int:
        """The stride, or 0 along an axis that broadcasts."""
        return 0 if is_one(self.shape[axis]) else self.strides[axis]

    def part(self, axis: int, start: Ints, extent: Ints, every: int = 1) -> Strided:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis] = extent
        strides[axis] = strides[axis] * every
        offset = self.offset + start * self.strides[axis]
        return Strided(self.memory, offset, self.dtype, tuple(shape), tuple(strides))

    def arranged(self, axes: Sequence[int | None]) -> Strided:
        """With its axes in another order. None stands for a new axis."""
        shape = tuple(1 if axis is None else self.shape[axis] for axis in axes)
        strides = tuple(0 if axis is None else self.strides[axis] for axis in axes)
        return Strided(self.memory, self.offset, self.dtype, shape, strides)


class HostLoop(NamedTuple):
    extent: Ints
    strides: tuple[int, ...]  # one for each operand


class NativeCall(NamedTuple):
    row: list[Ints]  # the routine's address and its arguments
    wanted: Array | bool = True  # which instances make the call
    # It only prepares an operand in the workspace, where the next core may find it ready.
    prepares: bool = False
    # Where a pointer starts. The last two columns get that of the next such call, to fetch early.
    streamed: int | None = None


def is_one(extent: Ints) -> bool:
    return isinstance(extent, int) and extent == 1


def values_at(values: Ints, instances: Array) -> Ints:
    return values if isinstance(values, int) else values[instances]


def side_by_side(columns: Sequence[Ints]) -> Array:
    """One row for each instance, or just one if all agree."""
    counts = (len(column) for column in columns if np.ndim(column))
    rows = np.empty((next(counts, 1), len(columns)), np.int64)
    for position, column in enumerate(columns):
        rows[:, position] = column
    return rows


def axes_of(operands: Sequence[Strided], positions: Sequence[int]) -> list[HostLoop]:
    """The loops over some axes of operands that broadcast together, as few as possible."""
    axes = []
    for position in positions:
        extents = [o.shape[position] for o in operands if not is_one(o.shape[position])]
        if extents:
            axes.append(HostLoop(extents[0], tuple(operand.step(position) for operand in operands)))
    merged: list[HostLoop] = []
    for inner in sorted(axes, key=lambda axis: [-abs(stride) for stride in axis.strides]):
        if merged and isinstance(inner.extent, int):
            outer = merged[-1]
            if outer.strides == tuple(stride * inner.extent for stride in inner.strides):
                merged[-1] = HostLoop(outer.extent * inner.extent, inner.strides)
                continue
        merged.append(inner)
    return merged


def loop_call(
    out: Strided,
    inputs: Sequence[Strided],
    formula: Formula,
    reduction: Reduction | None = None,
    gather: tuple[int, int] | None = None,
    streams: bool = False,
) -> NativeCall:
    """out = formula(*inputs), reduced along the axes on which only `out` has size 1.

    `gather` is the count and the stride for the indices in the second input. A call that
    `streams` its inputs from main memory fetches those of the next instance as it goes.
    """
    operands = [out, *inputs]
    positions = range(len(out.shape))
    outer = axes_of(operands, [p for p in positions if not is_one(out.shape[p])])
    reduced = axes_of(operands, [p for p in positions if is_one(out.shape[p])])
    single = HostLoop(1, (0,) * len(operands))
    lanes = min([*reversed(outer), *reduced, single], key=lambda axis: _slowness(axis, operands))
    across = any(axis is lanes for axis in reduced)
    outer, reduced = ([axis for axis in group if axis is not lanes] for group in (outer, reduced))
    formula, literals = _without_literals(formula)
    onward = {
        position: np.diff(operand.offset, append=operand.offset[-1])
        for position, operand in enumerate(inputs, 1)
        if streams and np.ndim(operand.offset)
    }
    nest = LoopNest(
        formula,
        tuple(map(LaneAccess, (o.dtype for o in operands), map(_pace, operands, lanes.strides))),
        tuple(map(literal_register, literals)),
        len(outer),
        reduction if reduced or across else None,
        _unrolled(reduced) if not across else (None,) * len(reduced),
        across,
        gather is not None,
        tuple(onward),
    )
    axes = [*outer, *reduced, lanes]
    row = [address_of(nest), *(axis.extent for axis in axes)]
    for position, operand in enumerate(operands):
        row += [*operand.pointer, *(axis.strides[position] for axis in axes)]
    row += [*map(_bits, literals), FLAGS, 0, *(gather or ()), *onward.values()]
    wanted = functools.reduce(np.logical_and, [axis.extent > 0 for axis in axes])
    return NativeCall(row, wanted)


def _pace(operand: Strided, stride: int) -> Literal["dense", "same", "strided"]:
    return "same" if stride == 0 else "dense" if stride == operand.dtype.itemsize else "strided"


def _slowness(axis: HostLoop, operands: Sequence[Strided]) -> float:
    """Roughly the time for an element if this is the vector axis."""
    extent = max(greatest(axis.extent), 1)
    scattered = sum(pace == "strided" for pace in map(_pace, operands, axis.strides))
    overhead = LANES * (2 if axis.strides[0] == 0 else 0.5)
    return float((round_up(extent, LANES) * (1 + 4 * scattered) + overhead) / extent)


def _unrolled(reduced: Sequence[HostLoop]) -> tuple[int | None, ...]:
    extents = [axis.extent for axis in reduced]
    if all(isinstance(extent, int) for extent in extents) and math.prod(extents) <= _MOST_UNROLLED:
        return tuple(extents)
    return (None,) * len(reduced)


@functools.lru_cache(maxsize=1024)
def _without_literals(formula: Formula) -> tuple[Formula, tuple[float, ...]]:
    """Literals become arguments, so one routine serves every scale."""
    literals = [arg for step in formula.steps for arg in step.args if not isinstance(arg, Ref)]
    arity = formula.arity
    places = iter(range(formula.arity, formula.arity + len(literals)))

    def renumbered(arg: Ref | float) -> Ref:
        if not isinstance(arg, Ref):
            return Ref(next(places))
        return arg if arg.position < arity else Ref(arg.position + len(literals))

    steps = [replace(step, args=tuple(map(renumbered, step.args))) for step in formula.steps]
    return Formula(arity + len(literals), tuple(steps)), tuple(literals)


def _bits(literal: float) -> int:
    if isinstance(literal, int):
        return int(literal)
    with np.errstate(over="ignore"):
        return int(np.float32(literal).view(np.int32))


def fill_call(out: Strided, value: float) -> NativeCall:
    return loop_call(out, [], Formula.of(lambda: value, 0))


def tabulate(call: NativeCall, instances: int) -> tuple[Array, Array]:
    """The call's rows, and the instance to which each belongs."""
    if not np.any(call.wanted):  # a box wholly in the padding can have any address
        return np.empty((0, len(call.row)), np.int64), np.empty(0, np.int64)
    rows = np.empty((instances, len(call.row)), np.int64)
    rows[:] = [value if isinstance(value, int) else 0 for value in call.row]
    for column, value in enumerate(call.row):
        if not isinstance(value, int):
            rows[:, column] = value
    chosen = np.flatnonzero(np.broadcast_to(call.wanted, instances))
    return (rows if len(chosen) == instances else rows[chosen]), chosen
