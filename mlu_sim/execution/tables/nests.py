"""Calls of the loop nest: which axis its vectors run along, and in which order its loops go."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from mlu_sim.execution.native.code import LANES
from mlu_sim.execution.native.jit import address_of
from mlu_sim.execution.native.loop_nest import LoopNest
from mlu_sim.execution.native.nest_operands import TRANSPOSED_AT_ONCE, VECTOR_AXIS, LaneAccess
from mlu_sim.execution.tables.calls import (
    FLAGS,
    HostLoop,
    NativeCall,
    Pointer,
    Strided,
    axes_of,
    is_one,
)
from mlu_sim.execution.tables.literals import bits_of, without_literals
from mlu_sim.formula import IDENTITY, Formula, literal_register
from mlu_sim.isa import Reduction
from mlu_sim.isa.index import Ints, ceil_div, greatest, least, round_up

_MOST_UNROLLED = 25
_WINDOWS_ABREAST = 4
_SHORT = 4  # steps of a formula
_X, _W = 1, 2  # among the operands of a product


class Ending(NamedTuple):
    """out = epilogue(result, *extras)."""

    epilogue: Formula = IDENTITY
    extras: Sequence[Strided] = ()


class Padding(NamedTuple):
    """Of an input that reaches out of its tensor, along some axes of that."""

    positions: Sequence[Strided] = ()  # along each; their offsets and strides count those
    sizes: Sequence[int] = ()
    blanks: Callable[[int], Pointer] | None = None  # makes a row of so many of the fill


class Block(NamedTuple):
    """The most results of a product that are summed side by side."""

    rows: int = 1
    columns: int = 1  # or vectors of them
    pieces: int = 1  # of each sum, if vectors run along that


class _Loops(NamedTuple):
    outer: list[HostLoop]
    reduced: list[HostLoop]
    lanes: HostLoop
    across_lanes: bool


NO_ENDING, NO_PADDING, NO_BLOCK = Ending(), Padding(), Block()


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
    loops = _loops(operands, padding)
    outer, abreast = _in_blocks(loops, block)
    unrolled = _unrolled(loops, block)
    if slide := _slide(loops, len(operands), unrolled) if block == NO_BLOCK else 0:
        abreast = (*abreast[:-1], _WINDOWS_ABREAST)
    if transposes := not gather and _transposes(loops, operands, formula):
        abreast = (*abreast[:-1], TRANSPOSED_AT_ONCE)
    if block != NO_BLOCK:
        ahead = _to_the_next_columns(loops, block, len(inputs))
    axes = [*outer, *loops.reduced, loops.lanes]
    # Only a product gains by knowing where an operand stands still, and each pattern is a routine.
    known = [number for number, count in enumerate(abreast) if count > 1]
    known += range(len(outer), len(axes) - 1) if block != NO_BLOCK else ()

    def access(position: int, operand: Strided) -> LaneAccess:
        still = tuple(number for number in known if not axes[number].strides[position])
        still += (VECTOR_AXIS,) if padding.sizes and position == _X else ()  # the blanks move
        return LaneAccess(operand.dtype, pace_of(operand, loops.lanes.strides[position]), still)

    formula, literals = without_literals(formula)
    epilogue, more_literals = without_literals(ending.epilogue)
    literals += more_literals
    nest = LoopNest(
        formula,
        tuple(access(*own) for own in enumerate(operands)),
        tuple(map(literal_register, literals)),
        outer_loops=abreast,
        vectors=block.pieces if loops.across_lanes else block.columns,
        reduction=reduction if loops.reduced or loops.across_lanes else None,
        reduced_loops=unrolled,
        across_lanes=loops.across_lanes,
        epilogue=None if epilogue == IDENTITY else epilogue,
        extras=len(ending.extras),
        coordinates=len(padding.sizes),
        slide=slide,
        transposes=transposes,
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
        row += [memory, offset + distance, *_paces_ahead(number + 1, outer, abreast, loops)]
    row += [*map(bits_of, literals), FLAGS, 0, *(gather or ())]
    wanted = functools.reduce(np.logical_and, [axis.extent > 0 for axis in axes])
    return NativeCall(row, wanted)


def _loops(operands: Sequence[Strided], padding: Padding) -> _Loops:
    out, moving = operands[0], [*operands, *padding.positions]
    positions = range(len(out.shape))
    outer = axes_of(moving, [p for p in positions if not is_one(out.shape[p])])
    reduced = axes_of(moving, [p for p in positions if is_one(out.shape[p])])
    candidates = [*reversed(outer), *reduced, HostLoop(1, (0,) * len(moving))]
    if padding.sizes:  # a vector is read whole, from the tensor or from the fill
        unpadded = (axis for axis in candidates if not any(axis.strides[len(operands) :]))
        candidates = [
            own for own in unpadded if pace_of(operands[_X], own.strides[_X]) != "strided"
        ]
    lanes = min(candidates, key=lambda axis: _slowness(axis, operands))
    others = ([axis for axis in group if axis is not lanes] for group in (outer, reduced))
    return _Loops(next(others), next(others), lanes, any(axis is lanes for axis in reduced))


def _shared_along(loops: _Loops, operand: int) -> HostLoop | None:
    """The longest outer loop along which an operand stands still, and the other factor does not."""
    other = _X + _W - operand
    axes = (axis for axis in loops.outer if axis.strides[other] and not axis.strides[operand])
    return max(axes, key=lambda axis: greatest(axis.extent), default=None)


def _in_blocks(loops: _Loops, block: Block) -> tuple[list[HostLoop], tuple[int, ...]]:
    """The outer loops, with the columns and the rows innermost, and a block's share of each."""
    outer, abreast = loops.outer, [1] * len(loops.outer)
    for operand, most in ((_X, block.columns if loops.across_lanes else 1), (_W, block.rows)):
        if most > 1 and (axis := _shared_along(loops, operand)):
            extent = greatest(axis.extent)
            outer = [*(own for own in outer if own is not axis), axis]
            abreast = [*abreast[1:], int(ceil_div(extent, ceil_div(extent, most)))]
    return outer, tuple(abreast)


def _slide(loops: _Loops, operands: int, unrolled: Sequence[int | None]) -> int:
    """By how many taps each window follows the one before, if they overlap and all else stays."""
    if not (loops.outer and unrolled and unrolled[-1]):
        return 0
    windows, taps = loops.outer[-1], loops.reduced[-1]
    if any(windows.strides[_W:operands]) or least(windows.extent) < _WINDOWS_ABREAST:
        return 0
    sliding = [_X, *range(operands, len(taps.strides))]  # with its coordinates
    has_filter = any(taps.strides[_W:operands])  # without one, a longer step saves too few loads
    for slide in range(1, unrolled[-1] if has_filter else 2):
        if all(windows.strides[number] == slide * taps.strides[number] for number in sliding):
            return slide
    return 0


def _transposes(loops: _Loops, operands: Sequence[Strided], formula: Formula) -> bool:
    """Whether it is little more than a copy, whose result alone is dense along another axis."""
    if loops.reduced or loops.across_lanes or not loops.outer or len(formula.steps) > _SHORT:
        return False
    rows = loops.outer[-1]
    is_strided = [pace == "strided" for pace in map(pace_of, operands, loops.lanes.strides)]
    is_across = is_strided[0] and pace_of(operands[0], rows.strides[0]) == "dense"
    return is_across and not any(is_strided[1:]) and least(rows.extent) >= TRANSPOSED_AT_ONCE


def _to_the_next_columns(loops: _Loops, block: Block, inputs: int) -> dict[int, Ints]:
    """While a block of a filter is used, the next is fetched."""
    axis = _shared_along(loops, _X) if loops.across_lanes else loops.lanes
    count = block.columns * (block.pieces if loops.across_lanes else LANES)
    strides = axis.strides[_X : _X + inputs] if axis else ()
    return {number: count * stride for number, stride in enumerate(strides) if number and stride}


def _paces_ahead(
    operand: int, outer: Sequence[HostLoop], abreast: Sequence[int], loops: _Loops
) -> list[Ints]:
    """A lookahead's strides. Each block of rows takes a part, or the first would wait for all."""
    paces: list[Ints] = [axis.strides[operand] for axis in (*outer, *loops.reduced)]
    by_vector = loops.lanes.strides[operand] * LANES
    if loops.across_lanes and outer and not outer[-1].strides[operand]:
        by_vector = int(ceil_div(by_vector, ceil_div(greatest(outer[-1].extent), abreast[-1])))
        paces[len(outer) - 1] = loops.lanes.extent // LANES * by_vector // abreast[-1]
    return [*paces, by_vector]


def pace_of(operand: Strided, stride: int) -> Literal["dense", "same", "strided"]:
    return "same" if stride == 0 else "dense" if stride == operand.dtype.itemsize else "strided"


def _slowness(axis: HostLoop, operands: Sequence[Strided]) -> float:
    """Roughly the time for an element if this is the vector axis."""
    extent = max(greatest(axis.extent), 1)
    scatters, *gathers = (pace == "strided" for pace in map(pace_of, operands, axis.strides))
    overhead = LANES * (2 if axis.strides[0] == 0 else 0.5)
    return float(
        (round_up(extent, LANES) * (1 + 2 * scatters + 4 * sum(gathers)) + overhead) / extent
    )


def _unrolled(loops: _Loops, block: Block) -> tuple[int | None, ...]:
    """The extents of the inner reduced loops, for as long as the body stays short."""
    known: list[int] = []
    room = 0 if loops.across_lanes else _MOST_UNROLLED // math.prod(block)
    for axis in reversed(loops.reduced):
        if not isinstance(axis.extent, int) or axis.extent * math.prod(known) > room:
            break
        known.insert(0, axis.extent)
    return (*[None] * (len(loops.reduced) - len(known)), *known)


def fill_call(out: Strided, value: float) -> NativeCall:
    return loop_call(out, [], Formula.of(lambda: value, 0))
