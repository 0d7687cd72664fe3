"""Where a statement stands in its kernel's loops, as expressions of their variables."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mlu_bridges.graph import TileField
from mlu_bridges.kernel import ir
from mlu_bridges.kernel.dims import PICK
from mlu_sim.isa.index import (
    CORE,
    Index,
    Variable,
    ceil_div,
    combine,
    entry,
    evaluate,
    maximum,
    substituted,
)
from mlu_sim.isa.notation import Name
from mlu_sim.isa.program import Let


class Entry(NamedTuple):
    """The head of a loop."""

    iterations: Index
    lets: list[Let]
    inside: Position


@dataclass(frozen=True)
class Position:
    starts: Mapping[Name, Index]  # of the present tile along each axis, as are the extents
    extents: Mapping[Name, Index]
    turn: Index = 0  # how often this block has run before
    entered: frozenset[Name] = frozenset()  # the axes of the loops round it
    has_rows: Index = 1  # or 0, for a tile of a listed item that has too few

    @staticmethod
    def outside(kernel: ir.Kernel) -> Position:
        return Position(dict.fromkeys(kernel.tile, 0), kernel.tile)

    def enter(self, loop: ir.Loop, kernel: ir.Kernel) -> Entry:
        lets: list[Let] = []
        suffix = "_first" if loop.stop == 1 else "_last" if loop.first and not loop.stop else ""

        def named(name: str, value: Index) -> Index:
            if isinstance(value, int | Variable):
                return value
            lets.append(Let(name + suffix, value))
            return Variable(name + suffix)

        reached = self._reached(kernel)
        ends = {name: _end(kernel.axis[name], reached) for name in loop.axes}
        firsts = {name: _first(kernel.axis[name], self.starts) for name in loop.axes}
        count = _count(loop, kernel, {name: ends[name] - firsts[name] for name in ends})
        only_turn = count == 1 or _runs_at_most_once(loop, kernel)
        turn = (0 if only_turn else Variable(loop.name)) + loop.first
        number = turn * loop.cores + _place_in_turn(loop, kernel, turn)
        if _winds(loop, kernel):
            number = kernel.tiles(loop) - 1 - number
        if any(kernel.axis[name].stop is not None for name in loop.axes):
            # From the end: a short tile arrives soonest, and at the end it would take a whole step.
            number = count - 1 - number
        starts, extents = dict(self.starts), dict(self.extents)
        tiles_within = all_tiles = kernel.tiles(loop)
        for axis in (kernel.axis[name] for name in loop.axes):
            outermost = tiles_within == all_tiles
            tiles_within //= axis.tiles
            index = number // tiles_within if outermost else number // tiles_within % axis.tiles
            skipped = index * axis.extent if axis.tiles > 1 else 0
            starts[axis.name] = named(f"{axis.name}_at", firsts[axis.name] + skipped)
            if axis.size % axis.extent or axis.stop is not None:
                left = ends[axis.name] - starts[axis.name]
                extents[axis.name] = named(f"{axis.name}_size", combine("min", axis.extent, left))
        turns_before = self.turn * _most_turns(loop, kernel)
        entered = self.entered.union(loop.axes)
        inside = Position(starts, extents, turns_before + turn, entered, self.has_rows)
        listed, rows = kernel.listed, kernel.within
        if listed and rows:
            needed = {axis.name for axis in (listed, rows) if axis.tiles > 1}
            if listed.name in loop.axes:
                pick = entry(starts[listed.name] * len(TileField) + TileField.EXPERT.value)
                starts[PICK] = named(f"{listed.name}_expert", pick)
            if needed <= entered and not needed <= self.entered:
                inside = _in_an_item(inside, listed, rows, named)
        return Entry(count, lets, inside)

    def _reached(self, kernel: ir.Kernel) -> dict[Name, Index]:
        """Where the present tile ends, along the axes that decide where a sum does."""
        deciding = (name for name in self.extents if name in kernel.stops_by)
        return {name: self.starts[name] + self.extents[name] for name in deciding}


def _in_an_item(
    at: Position, listed: ir.Axis, rows: ir.Axis, named: Callable[[str, Index], Index]
) -> Position:
    """A tile that gets no row repeats another's, and does not store it."""
    first = at.starts[listed.name] * len(TileField)
    start, count = (
        named(f"{listed.name}_{field.name.lower()}", entry(first + field.value))
        for field in (TileField.START, TileField.ROWS)
    )
    part = at.starts[rows.name] // rows.extent
    before = count * part // rows.tiles
    own = named("own_rows", count * (part + 1) // rows.tiles - before)
    has_rows = combine("min", 1, own) if rows.tiles > 1 else 1
    starts = {**at.starts, rows.name: named("first_row", start + before)}
    extents = {**at.extents, rows.name: named("rows_taken", own + (1 - has_rows))}
    return replace(at, starts=starts, extents=extents, has_rows=has_rows)


def _all_tiles_of(loop: ir.Loop, kernel: ir.Kernel) -> Index:
    """Of a listed axis, only those that the table has in use."""
    if kernel.listed and kernel.listed.name in loop.axes:
        return entry(TileField.TILES.value) * (kernel.tiles(loop) // kernel.listed.tiles)
    return kernel.tiles(loop)


def _first(axis: ir.Axis, known: Mapping[Name, Index]) -> Index:
    if axis.start is None:
        return 0
    return maximum(substituted(axis.start, dict(known.items())), 0)


def _end(axis: ir.Axis, known: Mapping[Name, Index]) -> Index:
    if axis.stop is None:
        return axis.size
    return combine("min", axis.size, substituted(axis.stop, dict(known.items())))


def _most_turns(loop: ir.Loop, kernel: ir.Kernel) -> Index:
    """All cores take this many steps, some of them idly, and the banks alternate in each."""
    if all(kernel.axis[name].stop is None for name in loop.axes):
        tiles = _all_tiles_of(loop, kernel)
        return (tiles + (loop.cores - 1)) // loop.cores
    (axis,) = (kernel.axis[name] for name in loop.axes)
    if axis.start is not None and not any(other.in_parts for other in kernel.axes):
        return int(ceil_div(_longest_stretch(axis, kernel), axis.extent))
    sizes = {other.name: 1 if other.in_parts else other.size for other in kernel.axes}
    return (_end(axis, sizes) + (axis.extent - 1)) // axis.extent


def _longest_stretch(axis: ir.Axis, kernel: ir.Kernel) -> int:
    """From its start to its stop, over all tiles of the axes that decide them."""
    others = [other for other in kernel.axes if other.name in kernel.stops_by]
    grid = np.ix_(*(np.arange(0, other.size, other.extent) for other in others))
    starts = {str(other.name): places for other, places in zip(others, grid, strict=True)}
    ends = {str(a.name): np.minimum(starts[a.name] + a.extent, a.size) for a in others}
    first = np.maximum(evaluate(axis.start or 0, starts), 0)
    return int(np.max(np.minimum(evaluate(axis.stop or 0, ends), axis.size) - first))


def _runs_at_most_once(loop: ir.Loop, kernel: ir.Kernel) -> bool:
    return (loop.stop or kernel.turns(loop)) - loop.first == 1


def _rank_in_loop(loop: ir.Loop, kernel: ir.Kernel) -> Index:
    """Which of the loop's cores this one is."""
    if loop.cores == 1:
        return 0
    rank = CORE // loop.spacing
    return rank if loop.cores * loop.spacing == kernel.cores else rank % loop.cores


def _winds(loop: ir.Loop, kernel: ir.Kernel) -> bool:
    """Whether it deals its tiles from the longest sum down, to and fro, to even the cores out."""
    return kernel.diagonal in loop.axes and loop.cores > 1 and not loop.shared


def _place_in_turn(loop: ir.Loop, kernel: ir.Kernel, turn: Index) -> Index:
    rank = _rank_in_loop(loop, kernel)
    return rank + turn % 2 * (loop.cores - 1 - 2 * rank) if _winds(loop, kernel) else rank


def _count(loop: ir.Loop, kernel: ir.Kernel, lengths: Mapping[Name, Index]) -> Index:
    for name, length in lengths.items():
        axis = kernel.axis[name]
        if axis.stop is not None:
            return (length + (axis.extent - 1)) // axis.extent
    tiles = (loop.stop or _all_tiles_of(loop, kernel)) - loop.first
    if tiles % loop.cores == 0:
        return tiles // loop.cores
    last_place = _place_in_turn(loop, kernel, kernel.turns(loop) - 1)
    return (tiles + (loop.cores - 1) - last_place) // loop.cores
