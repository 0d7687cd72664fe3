"""Calls of the loop nest."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mlu_sim.execution.native.jit import address_of
from mlu_sim.execution.native.loop_nest import LoopNest
from mlu_sim.execution.native.nest_operands import VECTOR_AXIS, LaneAccess
from mlu_sim.execution.tables.calls import (
    FLAGS,
    NativeCall,
    Pointer,
    Strided,
)
from mlu_sim.execution.tables.literals import bits_of, without_literals
from mlu_sim.execution.tables.loops import (
    NO_BLOCK,
    Block,
    loops_over,
    pace_of,
    paces_ahead,
    schedule_for,
    to_the_next_columns,
)
from mlu_sim.formula import IDENTITY, Formula, literal_register
from mlu_sim.isa import Reduction
from mlu_sim.isa.index import Ints, greatest

_SHORT = 4  # steps of a formula


class Ending(NamedTuple):
    """out = epilogue(result, *extras)."""

    epilogue: Formula = IDENTITY
    extras: Sequence[Strided] = ()


class Padding(NamedTuple):
    """Of an input that reaches out of its tensor, along some axes of that."""

    positions: Sequence[Strided] = ()  # along each; their offsets and strides count those
    sizes: Sequence[int] = ()
    blanks: Callable[[int], Pointer] | None = None  # makes a row of so many of the fill


NO_ENDING, NO_PADDING = Ending(), Padding()


def loop_call(
    out: Strided,
    inputs: Sequence[Strided],
    formula: Formula,
    reduction: Reduction | None = None,
    *,
    ending: Ending = NO_ENDING,
    padding: Padding = NO_PADDING,
    block: Block = NO_BLOCK,
    gather: tuple[int, int] | None = None,
    ahead: Mapping[int, Ints] = {},
) -> NativeCall:
    """out = formula(*inputs), reduced along the axes on which only `out` has size 1.

    The `padding` is the first input's. `gather` is the count and the stride for the indices in
    the second. `ahead` says, by the position of an input, how many bytes ahead it is fetched.
    """
    operands = [out, *inputs, *ending.extras]
    loops = loops_over(operands, padding.positions)
    is_short = len(formula.steps) <= _SHORT and gather is None
    schedule = schedule_for(loops, operands, block, is_short)
    if block != NO_BLOCK:
        ahead = to_the_next_columns(loops, block, len(inputs))
    axes = [*schedule.outer, *loops.reduced, loops.lanes]
    # Only a product gains by knowing where an operand stands still, and each pattern is a routine.
    known = [number for number, count in enumerate(schedule.abreast) if count > 1]
    known += range(len(schedule.outer), len(axes) - 1) if block != NO_BLOCK else ()

    def access(position: int, operand: Strided) -> LaneAccess:
        still = tuple(number for number in known if not axes[number].strides[position])
        still += (VECTOR_AXIS,) if padding.sizes and position == 1 else ()  # the blanks move
        return LaneAccess(operand.dtype, pace_of(operand, loops.lanes.strides[position]), still)

    def moves_of(position: int) -> tuple[int, ...]:
        return tuple(number for number, axis in enumerate(axes) if axis.strides[position])

    formula, literals = without_literals(formula)
    epilogue, more_literals = without_literals(ending.epilogue)
    literals += more_literals
    nest = LoopNest(
        formula,
        tuple(access(*own) for own in enumerate(operands)),
        tuple(map(literal_register, literals)),
        outer_loops=schedule.abreast,
        vectors=block.pieces if loops.across_lanes else block.columns,
        reduction=reduction if loops.reduced or loops.across_lanes else None,
        reduced_loops=schedule.unrolled,
        across_lanes=loops.across_lanes,
        epilogue=None if epilogue == IDENTITY else epilogue,
        extras=len(ending.extras),
        coordinates=tuple(map(moves_of, range(len(operands), len(loops.lanes.strides)))),
        slides=schedule.slides,
        transposes=schedule.transposes,
        gathers=gather is not None,
        streamed=tuple(position + 1 for position in ahead),
    )
    strides = zip(*(axis.strides for axis in axes), strict=True)
    row = [address_of(nest), *(axis.extent for axis in axes)]
    for operand in operands:
        row += [*operand.pointer, *next(strides)]
    for position, size in zip(padding.positions, padding.sizes, strict=True):
        row += [position.offset, *next(strides), size]
    if padding.blanks:
        row += padding.blanks(greatest(loops.lanes.extent))
    for number, distance in ahead.items():
        memory, offset = inputs[number].pointer
        row += [memory, offset + distance, *paces_ahead(number + 1, schedule, loops)]
    row += [*map(bits_of, literals), FLAGS, 0, *(gather or ())]
    wanted = functools.reduce(np.logical_and, [axis.extent > 0 for axis in axes])
    return NativeCall(row, wanted)


def fill_call(out: Strided, value: float) -> NativeCall:
    return loop_call(out, [], Formula.of(lambda: value, 0))
