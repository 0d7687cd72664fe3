"""Writes the loops, copies and waits of one kernel.

Each operand has two banks and two events. Its copy waits for `free` and signals `full`, and the
arithmetic does the reverse, so the next tile arrives while the present one is in use.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from mlu_bridges.schedule.banks import Request, lay_out
from mlu_bridges.schedule.tiling import BANKS, Tiling, cores_used, is_staged, other
from mlu_bridges.schedule.workload import SPLIT_ROLES, Job, Role, Stream, Tiles
from mlu_sim import isa
from mlu_sim.chip import Chip
from mlu_sim.formula import IDENTITY
from mlu_sim.isa.index import CORE, Index, Variable, ceil_div, combine, round_up
from mlu_sim.isa.operands import SRAM, Box, Tile, dense_strides
from mlu_sim.isa.program import Kernel, Let, Loop, Statement
from mlu_sim.trace import Region

# How deep in the loop nest an operand is copied.
_TOP, _OUTER, _INNER, _SUM = range(4)


class _Operand(NamedTuple):
    name: str
    stream: Stream
    level: int


@dataclass(frozen=True)
class _Position:
    """Where a statement stands: the present tile along each axis, and the turn at each level."""

    starts: tuple[Index, ...]
    extents: tuple[Index, ...]
    turns: tuple[Index, ...] = (0,)


class KernelWriter:
    def __init__(
        self,
        job: Job,
        tiling: Tiling,
        chip: Chip,
        constants: Collection[str],
        before: Sequence[Region],
    ) -> None:
        """`before` is what the previous kernel occupies."""
        self.job, self.workload, self.tile, self.grid = job, job.workload, tiling.tile, tiling.grid
        workload, self.chip = job.workload, chip
        self.counts = [
            ceil_div(axis.size, n) for axis, n in zip(workload.axes, self.tile, strict=True)
        ]
        self.tiles = {
            r: math.prod(self.counts[i] for i in workload.axes_with(r)) for r in SPLIT_ROLES
        }
        self.cores = self._cores()
        self.turns = {role: ceil_div(self.tiles[role], self.cores[role]) for role in SPLIT_ROLES}
        self.nest = [self.grid.outer, other(self.grid.outer), SPLIT_ROLES[2]]
        self.inputs = [
            _Operand(f"in{i}", s, self._level_of(s)) for i, s in enumerate(workload.inputs)
        ]
        self.outputs = [_Operand(f"out{i}", s, _INNER) for i, s in enumerate(workload.outputs)]
        self.kept = [_Operand(f"kept{i}", s, _TOP) for i, s in enumerate(workload.temporaries)]
        self.sums = (
            [_Operand("sums", workload.partial, _TOP)]
            if workload.partial and self.tiles["k"] > 1
            else []
        )
        self.slots = lay_out(dict(self._requests(constants)), before, chip)
        self.worker: isa.Queue = "load" if workload.gathered else "compute"
        self._fenced: set[isa.Queue] = set()

    @property
    def steps(self) -> int:
        """How many times the arithmetic runs, over all cores."""
        return math.prod(self.tiles.values())

    def write(self) -> Kernel:
        position = _Position((0,) * len(self.tile), self.tile)
        body = [*self._fence(self.worker), *self._level(_TOP, position)]
        return Kernel(self.job.layer, self.job.ops, self.cores["m"] * self.cores["n"], tuple(body))

    def _cores(self) -> dict[Role, int]:
        grid = self.grid
        cores: dict[Role, int] = {"m": grid.m_cores, "n": grid.n_cores, "k": 1}
        cores = {role: cores_used(self.tiles[role], count) for role, count in cores.items()}
        if grid.staged:  # whole clusters, so that each agrees on what it fetches
            cores[grid.fast] = round_up(cores[grid.fast], self.chip.cores_per_cluster)
        return cores

    def _level_of(self, stream: Stream) -> int:
        """An operand is copied in the innermost loop in which it changes."""
        varies = (
            self.workload.follows(stream, role) and self.tiles[role] > 1 for role in self.nest
        )
        return max((level for level, changes in enumerate(varies, 1) if changes), default=_TOP)

    def _requests(self, constants: Collection[str]) -> Iterator[tuple[str, Request]]:
        for name, stream, level in (*self.inputs, *self.outputs, *self.kept, *self.sums):
            banks = min(math.prod(self.turns[role] for role in self.nest[:level]), BANKS)
            constant = name.startswith("in") and stream.view.memory in constants
            request = Request(stream.memory, stream.bytes(self.tile), banks, constant)
            yield name, request
            if is_staged(self.workload, stream, self.grid):
                yield f"{name}_shared", request._replace(memory=SRAM)

    def _tile(self, operand: _Operand, position: _Position) -> Tile:
        stream, slot = operand.stream, self.slots[operand.name]
        offset, shape = slot.offset(position.turns[operand.level]), stream.extents(position.extents)
        strides = dense_strides(stream.extents(self.tile), stream.order)
        return Tile(slot.region.memory, offset, stream.view.dtype, tuple(shape), strides)

    def _fence(self, queue: isa.Queue) -> Iterator[Statement]:
        if queue not in self._fenced:
            self._fenced.add(queue)
            yield isa.Barrier(queue)

    def _level(self, level: int, position: _Position) -> Iterator[Statement]:
        operands = [operand for operand in self.inputs if operand.level == level]
        yield from self._bring(operands, position)
        if level == _INNER:
            yield from self._produce(position)
        else:
            yield from self._loop(level + 1, position)
        yield from self._release(operands, self.worker)

    def _loop(self, level: int, position: _Position) -> Iterator[Statement]:
        """The tiles of a role are dealt to its cores in turn."""
        role = self.nest[level - 1]
        cores, fast_cores = self.cores[role], self.cores[self.grid.fast]
        seat: Index = CORE % fast_cores if role == self.grid.fast else CORE // fast_cores
        seat = 0 if cores == 1 else CORE if cores == self.cores["m"] * self.cores["n"] else seat
        even = self.tiles[role] % cores == 0
        count = self.turns[role] if even else (self.tiles[role] + cores - 1 - seat) // cores
        turn: Index = 0 if self.turns[role] == 1 else Variable(role)
        lets, inner = self._enter(role, turn * cores + seat, turn, position, role)
        body = (*lets, *self._level(level, inner))
        yield from body if count == 1 else [Loop(role, count, body)]

    def _enter(
        self, role: Role, number: Index, turn: Index, position: _Position, prefix: str
    ) -> tuple[list[Let], _Position]:
        """Name the start and the extent, along each axis, of the tile with this number."""
        lets: list[Let] = []

        def named(name: str, value: Index) -> Index:
            if isinstance(value, int | Variable):
                return value
            lets.append(Let(name, value))
            return Variable(name)

        starts, extents, below = list(position.starts), list(position.extents), self.tiles[role]
        for axis in self.workload.axes_with(role):
            count, size, tile = self.counts[axis], self.workload.axes[axis].size, self.tile[axis]
            leads, below = below == self.tiles[role], below // count
            if count > 1:
                index = number // below if leads else number // below % count
                starts[axis] = named(f"{prefix}_at{axis}", index * tile)
            if size % tile:
                extents[axis] = named(
                    f"{prefix}_size{axis}", combine("min", tile, size - starts[axis])
                )
        turns = (*position.turns, position.turns[-1] * self.turns[role] + turn)
        return lets, _Position(tuple(starts), tuple(extents), turns)

    def _bring(self, operands: Sequence[_Operand], position: _Position) -> Iterator[Statement]:
        """What can load early comes first, ahead of the queue's barrier."""
        for operand in sorted(operands, key=lambda operand: not self.slots[operand.name].early):
            tile, source = self._tile(operand, position), _box(operand.stream, position)
            shared = operand._replace(name=f"{operand.name}_shared")
            if shared.name in self.slots:
                staging = self._tile(shared, position)
                yield from self._fill(shared.name, isa.Load(staging, source, operand.stream.fill))
                yield isa.Wait("move", f"{shared.name}_full")
                yield from self._fill(operand.name, isa.Move(tile, staging))
                yield from self._release([shared], "move")
            else:
                yield from self._fill(operand.name, isa.Load(tile, source, operand.stream.fill))
            yield isa.Wait(self.worker, f"{operand.name}_full")

    def _fill(self, name: str, copy: isa.Work) -> Iterator[Statement]:
        queue, slot = isa.queue_of(copy), self.slots[name]
        if not slot.early:
            yield from self._fence(queue)
        if slot.banks > 1:
            yield isa.Wait(queue, f"{name}_free", slot.banks)
        yield copy
        yield isa.Signal(queue, f"{name}_full")

    def _release(self, operands: Sequence[_Operand], queue: isa.Queue) -> Iterator[Statement]:
        for operand in operands:
            if self.slots[operand.name].banks > 1:
                yield isa.Signal(queue, f"{operand.name}_free")

    def _produce(self, position: _Position) -> Iterator[Statement]:
        """One tile of the results. The first and the last step of a sum stand apart."""
        steps = self.tiles["k"]
        if steps > 1:
            yield from self._step(0, position, "first")
        if steps > 2:
            yield Loop("k", steps - 2, tuple(self._step(Variable("k") + 1, position, "k")))
        reused = self.slots[self.outputs[0].name].banks > 1
        if reused:
            yield isa.Wait(self.worker, "out_free", BANKS)
        yield from self._step(steps - 1, position, "last")
        yield isa.Signal(self.worker, "out_full")
        yield isa.Wait("store", "out_full")
        for operand in self.outputs:
            yield isa.Store(_box(operand.stream, position), self._tile(operand, position))
        if reused:
            yield isa.Signal("store", "out_free")

    def _step(self, number: Index, outside: _Position, prefix: str) -> Iterator[Statement]:
        lets, position = self._enter("k", number, number, outside, prefix)
        yield from lets
        operands = [operand for operand in self.inputs if operand.level == _SUM]
        yield from self._bring(operands, position)
        tiles = Tiles(
            [self._tile(operand, position) for operand in self.inputs],
            [self._tile(operand, position) for operand in self.outputs],
            [self._tile(operand, position) for operand in self.kept],
            position.extents,
            _box(self.workload.gathered, position) if self.workload.gathered else None,
        )
        for work in self.job.compute(tiles):
            if self.sums and isinstance(work, isa.Accumulating):
                sums = self._tile(self.sums[0], position)
                work = replace(work, partial=None if prefix == "first" else sums)
                if prefix != "last":
                    work = replace(work, out=sums, epilogue=IDENTITY, extras=())
            yield work
        yield from self._release(operands, self.worker)


def _box(stream: Stream, position: _Position) -> Box:
    return Box(stream.view, tuple(dim.origin(position.starts) for dim in stream.dims))
