"""A loop nest's loops: which axis its vectors run along, their order, and their blocks."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from mlu_sim.execution.native.code import LANES
from mlu_sim.execution.native.nest_operands import TRANSPOSED_AT_ONCE
from mlu_sim.execution.native.processor import processor
from mlu_sim.execution.tables.calls import HostLoop, Strided, axes_of, is_one
from mlu_sim.isa.index import Ints, ceil_div, greatest, least, round_up

_MOST_UNROLLED = 25
_X, _W = 1, 2  # among the operands of a product


class Block(NamedTuple):
    """The most results of a product that are summed side by side."""

    rows: int = 1
    columns: int = 1  # or vectors of them
    pieces: int = 1  # of each sum, if vectors run along that


NO_BLOCK = Block()


class Loops(NamedTuple):
    outer: list[HostLoop]
    reduced: list[HostLoop]
    lanes: HostLoop
    across_lanes: bool


class Schedule(NamedTuple):
    """As in `LoopNest`."""

    outer: list[HostLoop]
    abreast: tuple[int, ...]  # a block's share of each
    unrolled: tuple[int | None, ...]
    slides: tuple[int, ...] = ()
    transposes: bool = False


def loops_over(operands: Sequence[Strided], positions: Sequence[Strided]) -> Loops:
    """`positions` are those of the first input along the axes on which it has padding."""
    shape, moving = operands[0].shape, [*operands, *positions]
    outer = axes_of(moving, [axis for axis, extent in enumerate(shape) if not is_one(extent)])
    reduced = axes_of(moving, [axis for axis, extent in enumerate(shape) if is_one(extent)])
    candidates = [*reversed(outer), *reduced, HostLoop(1, (0,) * len(moving))]
    if positions:  # a vector is read whole, from the tensor or from the fill
        unpadded = (axis for axis in candidates if not any(axis.strides[len(operands) :]))
        candidates = [
            own for own in unpadded if pace_of(operands[_X], own.strides[_X]) != "strided"
        ]
    lanes = min(candidates, key=lambda axis: _slowness(axis, operands))
    others = ([axis for axis in group if axis is not lanes] for group in (outer, reduced))
    return Loops(next(others), next(others), lanes, any(axis is lanes for axis in reduced))


def schedule_for(
    loops: Loops, operands: Sequence[Strided], block: Block, is_short: bool
) -> Schedule:
    """Which results are computed side by side. A formula that `is_short` may be repeated."""
    plain = Schedule(*_in_blocks(loops, block), _unrolled(loops, block))
    if block != NO_BLOCK:
        return plain
    if slides := _slides(loops, len(operands), plain.unrolled):
        abreast = (*plain.abreast[: -len(slides)], *windows_abreast()[-len(slides) :])
        return plain._replace(abreast=abreast, slides=slides)
    if is_short and _transposes(loops, operands):
        return plain._replace(abreast=(*plain.abreast[:-1], TRANSPOSED_AT_ONCE), transposes=True)
    return plain


def _shared_along(loops: Loops, operand: int) -> HostLoop | None:
    """The longest outer loop along which an operand stands still, and the other factor does not."""
    other = _X + _W - operand
    axes = (axis for axis in loops.outer if axis.strides[other] and not axis.strides[operand])
    return max(axes, key=lambda axis: greatest(axis.extent), default=None)


def _in_blocks(loops: Loops, block: Block) -> tuple[list[HostLoop], tuple[int, ...]]:
    """The outer loops, with the columns and the rows innermost, and a block's share of each."""
    outer, abreast = loops.outer, [1] * len(loops.outer)
    for operand, most in ((_X, block.columns if loops.across_lanes else 1), (_W, block.rows)):
        if most > 1 and (axis := _shared_along(loops, operand)):
            extent = greatest(axis.extent)
            outer = [*(own for own in outer if own is not axis), axis]
            abreast = [*abreast[1:], int(ceil_div(extent, ceil_div(extent, most)))]
    return outer, tuple(abreast)


def windows_abreast() -> tuple[int, int]:
    """Rows and columns. Two rows save a third of the loads, if the registers hold them."""
    return 2 if processor().has_wide_vectors else 1, 4


def _slides(loops: Loops, operands: int, unrolled: Sequence[int | None]) -> tuple[int, ...]:
    """For the last outer loops, as far as windows overlap along them."""
    slides: list[int] = []
    inside_out = map(reversed, (loops.outer, loops.reduced, unrolled, windows_abreast()))
    for windows, taps, count, abreast in zip(*inside_out, strict=False):
        is_wanted = count and least(windows.extent) >= abreast > 1
        slide = _slide(windows, taps, operands) if is_wanted else 0
        if not slide:
            break
        slides.insert(0, slide)
    return tuple(slides)


def _slide(windows: HostLoop, taps: HostLoop, operands: int) -> int:
    """By how many taps each window follows the one before, if they overlap and all else stays."""
    if any(windows.strides[_W:operands]):
        return 0
    sliding = [_X, *range(operands, len(taps.strides))]  # with its coordinates
    has_filter = any(taps.strides[_W:operands])  # without one, a longer step saves too few loads
    for slide in range(1, greatest(taps.extent) if has_filter else 2):
        if all(windows.strides[number] == slide * taps.strides[number] for number in sliding):
            return slide
    return 0


def _transposes(loops: Loops, operands: Sequence[Strided]) -> bool:
    """Whether it is a map whose result alone is dense along another axis."""
    if loops.reduced or loops.across_lanes or not loops.outer:
        return False
    rows = loops.outer[-1]
    is_strided = [pace == "strided" for pace in map(pace_of, operands, loops.lanes.strides)]
    is_across = is_strided[0] and pace_of(operands[0], rows.strides[0]) == "dense"
    return is_across and not any(is_strided[1:]) and least(rows.extent) >= TRANSPOSED_AT_ONCE


def to_the_next_columns(loops: Loops, block: Block, inputs: int) -> dict[int, Ints]:
    """While a block of a filter is used, the next is fetched."""
    axis = _shared_along(loops, _X) if loops.across_lanes else loops.lanes
    count = block.columns * (block.pieces if loops.across_lanes else LANES)
    strides = axis.strides[_X : _X + inputs] if axis else ()
    return {number: count * stride for number, stride in enumerate(strides) if number and stride}


def paces_ahead(operand: int, schedule: Schedule, loops: Loops) -> list[Ints]:
    """A lookahead's strides. Each block of rows takes a part, or the first would wait for all."""
    outer, abreast = schedule.outer, schedule.abreast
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


def _unrolled(loops: Loops, block: Block) -> tuple[int | None, ...]:
    """The extents of the inner reduced loops, for as long as the body stays short."""
    known: list[int] = []
    room = 0 if loops.across_lanes else _MOST_UNROLLED // math.prod(block)
    for axis in reversed(loops.reduced):
        if not isinstance(axis.extent, int) or axis.extent * math.prod(known) > room:
            break
        known.insert(0, axis.extent)
    return (*[None] * (len(loops.reduced) - len(known)), *known)
