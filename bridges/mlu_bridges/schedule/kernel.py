"""Writes the loops, copies and waits of one kernel.

Each operand has two banks and two events. Its copy waits for `free` and signals `full`, and the
arithmetic does the reverse, so the next tile arrives while the present one is in use.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from mlu_bridges.schedule.tiling import BANKS, Tiling, alignment, is_staged, other, staging_bytes
from mlu_bridges.schedule.workload import SPLIT_ROLES, Job, Role, Stream, Tiles
from mlu_sim import isa
from mlu_sim.chip import Chip
from mlu_sim.formula import IDENTITY
from mlu_sim.index import CORE, Index, Variable, ceil_div, combine, round_up
from mlu_sim.operands import NRAM, SRAM, WRAM, Box, Tile, dense_strides
from mlu_sim.program import Kernel, Let, Loop, Statement
from mlu_sim.trace import Region

# How deep in the loop nest an operand is copied.
_TOP, _OUTER, _INNER, _SUM = range(4)


class _Slot(NamedTuple):
    """The banks of an operand in one memory."""

    region: Region
    banks: int


@dataclass(frozen=True)
class _Operand:
    name: str
    stream: Stream
    level: int
    slot: _Slot
    staging: _Slot | None = None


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
        """`before` is what the previous kernel occupies. Filters that avoid it load early."""
        self.job, self.workload, self.tile, self.grid = job, job.workload, tiling.tile, tiling.grid
        self.chip, self.constants, self.before = chip, constants, before
        self.counts = [
            ceil_div(a.size, n) for a, n in zip(self.workload.axes, self.tile, strict=True)
        ]
        self.tiles = {
            r: math.prod(self.counts[i] for i in self.workload.axes_with(r)) for r in SPLIT_ROLES
        }
        self.cores = self._cores()
        self.turns = {role: ceil_div(self.tiles[role], self.cores[role]) for role in SPLIT_ROLES}
        self.regions: list[Region] = []
        self.inputs = [self._operand(f"in{i}", s) for i, s in enumerate(self.workload.inputs)]
        self.outputs = [
            self._operand(f"out{i}", s, _INNER) for i, s in enumerate(self.workload.outputs)
        ]
        self.temporaries = [(s, self._reserve(s, NRAM, 1)) for s in self.workload.temporaries]
        summed = self.workload.partial if self.tiles["k"] > 1 else None
        self.partial = summed and (summed, self._reserve(summed, NRAM, 1))
        self.worker: isa.Queue = "load" if self.workload.gathered else "compute"
        self._fenced: set[isa.Queue] = set()

    def write(self) -> Kernel:
        position = _Position((0,) * len(self.tile), self.tile)
        body = [*self._fence(self.worker), *self._level(_TOP, position)]
        return Kernel(self.job.layer, self.job.ops, self.cores["m"] * self.cores["n"], tuple(body))

    def _cores(self) -> dict[Role, int]:
        grid = self.grid
        cores: dict[Role, int] = {"m": grid.m_cores, "n": grid.n_cores, "k": 1}
        cores = {role: min(count, self.tiles[role]) for role, count in cores.items()}
        if grid.staged:  # whole clusters, so that each agrees on what it fetches
            cores[grid.fast] = round_up(cores[grid.fast], self.chip.cores_per_cluster)
        return cores

    def _operand(self, name: str, stream: Stream, level: int | None = None) -> _Operand:
        roles = [self.grid.outer, other(self.grid.outer), SPLIT_ROLES[2]]
        varies = [self.workload.follows(stream, role) and self.tiles[role] > 1 for role in roles]
        level = level or max((i for i, changes in enumerate(varies, 1) if changes), default=_TOP)
        banks = min(math.prod(self.turns[role] for role in roles[:level]), BANKS)
        staged = is_staged(self.workload, stream, self.grid)
        staging = self._reserve(stream, SRAM, banks) if staged else None
        return _Operand(name, stream, level, self._reserve(stream, stream.memory, banks), staging)

    def _reserve(self, stream: Stream, memory: str, banks: int) -> _Slot:
        """Kernels take WRAM and SRAM from alternate ends, to leave room for the next one's filters."""
        step = alignment(self.chip)
        size = banks * round_up(stream.bytes(self.tile), step)
        start = sum(region.end - region.start for region in self.regions if region.memory == memory)
        if memory != NRAM and any(r.memory == memory and r.start == 0 for r in self.before):
            top = (
                self.chip.wram_bytes // step * step if memory == WRAM else staging_bytes(self.chip)
            )
            start = top - start - size
        self.regions.append(Region(memory, start, start + size))
        return _Slot(self.regions[-1], banks)

    def _tile(self, stream: Stream, slot: _Slot, position: _Position, turn: Index = 0) -> Tile:
        (memory, start, end), banks = vars(slot.region).values(), slot.banks
        offset = start + turn % banks * ((end - start) // banks)
        strides = dense_strides(stream.extents(self.tile), stream.order)
        return Tile(
            memory, offset, stream.view.dtype, tuple(stream.extents(position.extents)), strides
        )

    def _own_tile(self, operand: _Operand, position: _Position) -> Tile:
        return self._tile(operand.stream, operand.slot, position, position.turns[operand.level])

    def _fence(self, queue: isa.Queue) -> Iterator[Statement]:
        if queue not in self._fenced:
            self._fenced.add(queue)
            yield isa.Barrier(queue)

    def _level(self, level: int, position: _Position) -> Iterator[Statement]:
        operands = [operand for operand in self.inputs if operand.level == level]
        for operand in operands:
            yield from self._bring(operand, position)
        if level == _INNER:
            yield from self._produce(position)
        else:
            yield from self._loop(level + 1, position)
        yield from self._release(operands)

    def _loop(self, level: int, position: _Position) -> Iterator[Statement]:
        """The tiles of a role are dealt to its cores in turn."""
        role = self.grid.outer if level == _OUTER else other(self.grid.outer)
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

    def _bring(self, operand: _Operand, position: _Position) -> Iterator[Statement]:
        stream, name, tile = operand.stream, operand.name, self._own_tile(operand, position)
        source, fixed = _box(stream, position), stream.view.memory in self.constants
        if operand.staging is None:
            yield from self._fill(name, isa.Load(tile, source, stream.fill), operand.slot, fixed)
            return
        shared = self._tile(stream, operand.staging, position, position.turns[operand.level])
        load = isa.Load(shared, source, stream.fill)
        yield from self._fill(f"{name}_shared", load, operand.staging, fixed)
        yield isa.Wait("move", f"{name}_shared_full")
        yield from self._fill(name, isa.Move(tile, shared), operand.slot, True)
        if operand.staging.banks > 1:
            yield isa.Signal("move", f"{name}_shared_free")

    def _fill(self, name: str, copy: isa.Work, slot: _Slot, ready: bool) -> Iterator[Statement]:
        """`ready` says that no earlier kernel writes what is copied."""
        queue = isa.queue_of(copy)
        if not ready or any(slot.region.overlaps(region) for region in self.before):
            yield from self._fence(queue)
        if slot.banks > 1:
            yield isa.Wait(queue, f"{name}_free", slot.banks)
        yield copy
        yield isa.Signal(queue, f"{name}_full")
        if isinstance(copy, isa.Move) or queue == "load":
            yield isa.Wait(self.worker, f"{name}_full")

    def _release(self, operands: Sequence[_Operand]) -> Iterator[Statement]:
        for operand in operands:
            if operand.slot.banks > 1:
                yield isa.Signal(self.worker, f"{operand.name}_free")

    def _produce(self, position: _Position) -> Iterator[Statement]:
        """One tile of the results. The first and the last step of a sum differ, so they stand apart."""
        steps = self.tiles["k"]
        if steps > 1:
            yield from self._step(0, position, "first")
        if steps > 2:
            yield Loop("k", steps - 2, tuple(self._step(Variable("k") + 1, position, "k")))
        reused = self.outputs[0].slot.banks > 1
        if reused:
            yield isa.Wait(self.worker, "out_free", BANKS)
        yield from self._step(steps - 1, position, "last")
        yield isa.Signal(self.worker, "out_full")
        yield isa.Wait("store", "out_full")
        for operand in self.outputs:
            yield isa.Store(_box(operand.stream, position), self._own_tile(operand, position))
        if reused:
            yield isa.Signal("store", "out_free")

    def _step(self, number: Index, outside: _Position, prefix: str) -> Iterator[Statement]:
        lets, position = self._enter("k", number, number, outside, prefix)
        yield from lets
        operands = [operand for operand in self.inputs if operand.level == _SUM]
        for operand in operands:
            yield from self._bring(operand, position)
        tiles = Tiles(
            [self._own_tile(operand, position) for operand in self.inputs],
            [self._own_tile(operand, position) for operand in self.outputs],
            [self._tile(stream, slot, position) for stream, slot in self.temporaries],
            position.extents,
            _box(self.workload.gathered, position) if self.workload.gathered else None,
        )
        for work in self.job.compute(tiles):
            if self.partial and isinstance(work, isa.Accumulating):
                sums = self._tile(*self.partial, position)
                work = replace(work, partial=None if prefix == "first" else sums)
                if prefix != "last":
                    work = replace(work, out=sums, epilogue=IDENTITY, extras=())
            yield work
        yield from self._release(operands)


def _box(stream: Stream, position: _Position) -> Box:
    return Box(stream.view, tuple(dim.origin(position.starts) for dim in stream.dims))
