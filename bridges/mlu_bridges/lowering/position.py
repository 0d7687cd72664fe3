"""Where a statement stands in its kernel's loops, as expressions of their variables."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from mlu_bridges.kernel import ir
from mlu_sim.isa.index import CORE, Index, Variable, combine, substituted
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

    @staticmethod
    def outside(kernel: ir.Kernel) -> Position:
        return Position(dict.fromkeys(kernel.tile, 0), kernel.tile)

    def enter(self, loop: ir.Loop, kernel: ir.Kernel, arguments: Mapping[Name, int]) -> Entry:
        lets: list[Let] = []
        suffix = "_first" if loop.stop == 1 else "_last" if loop.first and not loop.stop else ""

        def named(name: str, value: Index) -> Index:
            if isinstance(value, int | Variable):
                return value
            lets.append(Let(name + suffix, value))
            return Variable(name + suffix)

        ends = {name: self._end(kernel.axis[name], arguments) for name in loop.axes}
        count = _count(loop, kernel, ends)
        turn = (0 if runs_once(loop, kernel) else Variable(loop.name)) + loop.first
        number = turn * loop.cores + _seat(loop, kernel)
        starts, extents = dict(self.starts), dict(self.extents)
        tiles_within = kernel.tiles(loop)
        for axis in (kernel.axis[name] for name in loop.axes):
            outermost = tiles_within == kernel.tiles(loop)
            tiles_within //= axis.tiles
            if axis.tiles > 1:
                index = number // tiles_within if outermost else number // tiles_within % axis.tiles
                starts[axis.name] = named(f"{axis.name}_at", index * axis.extent)
            if axis.size % axis.extent or axis.stop is not None:
                left = ends[axis.name] - starts[axis.name]
                extents[axis.name] = named(f"{axis.name}_size", combine("min", axis.extent, left))
        return Entry(count, lets, Position(starts, extents, self.turn * kernel.turns(loop) + turn))

    def _end(self, axis: ir.Axis, arguments: Mapping[Name, int]) -> Index:
        if axis.stop is None:
            return axis.size
        known: dict[str, Index] = {
            name: at + self.extents[name] for name, at in self.starts.items()
        }
        known.update(arguments.items())
        return combine("min", axis.size, substituted(axis.stop, known))


def runs_once(loop: ir.Loop, kernel: ir.Kernel) -> bool:
    """At most, on any core."""
    return (loop.stop or kernel.turns(loop)) - loop.first == 1


def _seat(loop: ir.Loop, kernel: ir.Kernel) -> Index:
    """Which of the loop's cores this one is."""
    if loop.cores == 1:
        return 0
    seat = CORE // loop.spacing
    return seat if loop.cores * loop.spacing == kernel.cores else seat % loop.cores


def _count(loop: ir.Loop, kernel: ir.Kernel, ends: Mapping[Name, Index]) -> Index:
    for name, end in ends.items():
        axis = kernel.axis[name]
        if axis.stop is not None:
            return (end + (axis.extent - 1)) // axis.extent
    tiles = (loop.stop or kernel.tiles(loop)) - loop.first
    if tiles % loop.cores == 0:
        return tiles // loop.cores
    return (tiles + loop.cores - 1 - _seat(loop, kernel)) // loop.cores
