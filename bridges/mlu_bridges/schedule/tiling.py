"""Chooses tile sizes, loop order and the split over cores, from an estimate of each candidate."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mlu_bridges.schedule.workload import SPLIT_ROLES, Axis, Role, Stream, Workload
from mlu_sim.chip import Chip
from mlu_sim.dtypes import Array, Shape
from mlu_sim.index import Ints, ceil_div, round_up
from mlu_sim.operands import DRAM, GSRAM, NRAM, SRAM, WRAM, View, dense_strides
from mlu_sim.timing import costs

BANKS = 2  # one is filled while the other is used
_K_CHOICES = 4
# Among nearly equal tilings, prefer the one with fewer steps and less traffic.
_CYCLES_PER_STEP = 16
_TRAFFIC_WEIGHT = 0.03


class Grid(NamedTuple):
    """How the cores share the tiles. Neighbouring cores differ along the `fast` axes."""

    m_cores: int
    n_cores: int
    fast: Role
    staged: bool  # whether what a cluster's cores have in common goes through its SRAM
    outer: Role


@dataclass(frozen=True)
class Tiling:
    tile: Shape
    grid: Grid
    cycles: float


def alignment(chip: Chip) -> int:
    return 64 if min(chip.nram_bytes, chip.wram_bytes, chip.sram_bytes) >= 1 << 14 else 8


def tile_capacity(chip: Chip) -> dict[str, int]:
    """The bytes for tiles in each memory. Most of the SRAM is for activations instead."""
    sizes = {NRAM: chip.nram_bytes, WRAM: chip.wram_bytes, SRAM: chip.sram_bytes // 4}
    return {memory: size - size % alignment(chip) for memory, size in sizes.items()}


def other(role: Role) -> Role:
    return "n" if role == "m" else "m"


def is_staged(workload: Workload, operand: Stream, grid: Grid) -> bool:
    return grid.staged and operand.shareable and not workload.follows(operand, grid.fast)


def best_tiling(workload: Workload, chip: Chip) -> Tiling | None:
    """None if not even single elements fit. Layers of the same shape share one search."""

    def anonymous(view: View) -> View:
        return replace(view, memory=GSRAM if view.memory == GSRAM else DRAM, offset=0)

    def unplaced(operand: Stream) -> Stream:
        return replace(operand, view=anonymous(operand.view))

    workload = replace(
        workload.with_views(anonymous),
        temporaries=tuple(map(unplaced, workload.temporaries)),
        partial=workload.partial and unplaced(workload.partial),
    )
    return _search(workload, chip)


@functools.lru_cache(maxsize=2048)
def _search(workload: Workload, chip: Chip) -> Tiling | None:
    for fine in (False, True):
        tiles = _fitting_tiles(workload, chip, fine)
        if len(tiles):
            break
    else:
        return None
    estimate = _Estimate(workload, chip, tiles)
    best = None
    for grids in _grids(workload, chip):
        cycles = estimate.cycles(grids)
        which, tile = np.unravel_index(cycles.argmin(), cycles.shape)
        if best is None or cycles[which, tile] < best.cycles:
            best = Tiling(tuple(tiles[tile].tolist()), grids[which], float(cycles[which, tile]))
    return best


def _cuts(axis: Axis, chip: Chip, fine: bool) -> list[int]:
    """Tile sizes that divide an axis evenly, from the whole axis down."""
    doublings = [1 << i for i in range(axis.size.bit_length() + 1)]
    if axis.role == "k":
        counts = doublings
    else:
        counts = [*range(1, 9), 14, *(n * d for n in (1, 3, 7, chip.cores) for d in doublings)]
    sizes = {ceil_div(axis.size, count) for count in counts}
    coarse = {min(round_up(size, axis.granule), axis.size) for size in sizes}
    return sorted(coarse | sizes if fine else coarse, reverse=True)


def _ladder(axes: Sequence[Axis], chip: Chip, fine: bool) -> Array:
    """Tiles that cut one axis, take the inner ones whole and the outer ones one at a time."""
    sizes = [axis.size for axis in axes]
    rungs = [tuple(sizes)]
    for i, axis in enumerate(axes):
        rungs += [(*[1] * i, cut, *sizes[i + 1 :]) for cut in _cuts(axis, chip, fine)]
        if axis.granule > 1 and axis.size > 1 and not fine:
            break
    unique = list(dict.fromkeys(rungs))
    return np.array(unique, np.int64).reshape(len(unique), len(axes))


def _fitting_tiles(workload: Workload, chip: Chip, fine: bool) -> Array:
    """The candidates that fit in NRAM and WRAM, as rows of sizes."""
    tile: list[Ints] = [axis.size for axis in workload.axes]
    lengths = []
    for place, role in enumerate(SPLIT_ROLES):
        positions = workload.axes_with(role)
        ladder = _ladder([workload.axes[i] for i in positions], chip, fine)
        lengths.append(len(ladder))
        for position, column in zip(positions, ladder.T, strict=True):
            tile[position] = column.reshape([-1 if i == place else 1 for i in range(3)])
    used = {NRAM: np.zeros(lengths, np.int64), WRAM: np.zeros(lengths, np.int64)}
    for operands, banks in ((workload.inputs + workload.outputs, BANKS), (workload.temporaries, 1)):
        for operand in operands:
            used[operand.memory] += banks * round_up(operand.bytes(tile), alignment(chip))
    if workload.partial:
        used[NRAM][..., 1:] += round_up(workload.partial.bytes(tile), alignment(chip))
    fits = (used[NRAM] <= tile_capacity(chip)[NRAM]) & (used[WRAM] <= tile_capacity(chip)[WRAM])
    fits &= fits.cumsum(-1) <= _K_CHOICES
    columns = [np.broadcast_to(size, lengths)[fits] for size in tile]
    return np.array(columns, np.int64).T.reshape(int(fits.sum()), len(columns))


def _grids(workload: Workload, chip: Chip) -> list[list[Grid]]:
    """The candidates, grouped by all but their numbers of cores."""
    if not workload.axes_with("n"):
        return [[Grid(chip.cores, 1, "m", False, "n")]]

    def splits(total: int) -> list[tuple[int, int]]:
        return sorted({(total // b, b) for b in (total // a for a in range(1, total + 1))})

    size, groups = chip.cores_per_cluster, []
    for outer in SPLIT_ROLES[:2]:
        groups.append([Grid(m, n, "m", False, outer) for m, n in splits(chip.cores)])
        if size > 1:
            groups.append([Grid(a * size, b, "m", True, outer) for a, b in splits(chip.clusters)])
            groups.append([Grid(b, a * size, "n", True, outer) for a, b in splits(chip.clusters)])
    return groups


class _Copy(NamedTuple):
    """One tile of an operand on its way, for each candidate."""

    operand: Stream
    port: Ints
    channel: Ints


class _Estimate:
    """A pipeline of three stages: copy in, compute, copy out. Arrays are [grid, candidate]."""

    def __init__(self, workload: Workload, chip: Chip, tiles: Array) -> None:
        self.workload, self.chip, self.tile = workload, chip, list(tiles.T)
        self.counts = {
            role: math.prod(
                (ceil_div(workload.axes[i].size, self.tile[i]) for i in workload.axes_with(role)),
                start=np.ones(len(tiles), np.int64),
            )
            for role in SPLIT_ROLES
        }
        self.compute = workload.cost.cycles(chip, self.tile)
        self.inputs = [self._copy(s) for s in filter(None, [*workload.inputs, workload.gathered])]
        self.outputs = [self._copy(operand) for operand in workload.outputs]

    def _copy(self, operand: Stream) -> _Copy:
        chip, view, extents = self.chip, operand.view, operand.extents(self.tile)
        size, strides = view.dtype.itemsize, list(view.strides)
        if operand is self.workload.gathered:
            strides = [stride or costs.SCATTERED for stride in strides]
        run = costs.run_length(extents, strides, dense_strides(extents, operand.order))
        inside = [
            np.minimum(extent, limit) for extent, limit in zip(extents, view.shape, strict=True)
        ]
        moved = costs.granule_bytes(chip, inside, strides, size)
        channel = costs.cycles_at(moved, costs.channel_bandwidth(chip, view.memory))
        return _Copy(operand, costs.port_cycles(chip, math.prod(extents), size, run), channel)

    def cycles(self, grids: Sequence[Grid]) -> Array:
        workload, chip, counts, grid = self.workload, self.chip, self.counts, grids[0]
        offered = {"m": [[g.m_cores] for g in grids], "n": [[g.n_cores] for g in grids]}
        cores = {
            role: np.minimum(offered[role], counts[role])
            for role in (grid.outer, other(grid.outer))
        }
        turns = {role: ceil_div(counts[role], cores[role]) for role in cores}
        busy_cores, steps = cores["m"] * cores["n"], turns["m"] * turns["n"] * counts["k"]
        sharers = cores[grid.fast] / ceil_div(cores[grid.fast], chip.cores_per_cluster)

        def traffic(operand: Stream) -> tuple[Ints, Ints]:
            """How often one core copies a tile of the operand, and how often all do."""
            outer, inner = grid.outer, other(grid.outer)
            depth = counts["k"] if workload.follows(operand, "k") else 1
            within = (depth > 1) | workload.follows(operand, inner)
            if workload.follows(operand, outer):
                own, every = turns[outer], counts[outer] * cores[inner]
            else:
                own, every = 1, busy_cores
            own = np.where(within, turns["m"] * turns["n"] * depth, own)
            return own, np.where(within, counts["m"] * counts["n"] * depth, every)

        total: dict[str, Ints] = dict.fromkeys(("load", "move", "store", DRAM, GSRAM), 0)
        first: dict[str, Ints] = dict(total)
        latency, relay, staging = 0, 0, 0
        for operand, port, channel in self.inputs:
            (own, every), memory = traffic(operand), operand.view.memory
            staged = is_staged(workload, operand, grid)
            queue, share = ("move", sharers) if staged else ("load", 1)
            total[queue], first[queue] = total[queue] + own * port, first[queue] + port
            total[memory] = total[memory] + every * channel / share
            first[memory] = first[memory] + busy_cores * channel / share
            latency = max(latency, costs.channel_latency(chip, memory) + chip.sram.latency * staged)
            if staged:
                relay = relay + port
                staging = staging + BANKS * round_up(operand.bytes(self.tile), alignment(chip))
        head = (
            functools.reduce(np.maximum, [first["load"], first[DRAM], first[GSRAM]])
            + relay
            + latency
        )
        tail: Ints = 0
        for operand, port, channel in self.outputs:
            memory = operand.view.memory
            total["store"] = total["store"] + turns["m"] * turns["n"] * port
            total[memory] = total[memory] + counts["m"] * counts["n"] * channel
            tail = (
                tail + np.maximum(port, busy_cores * channel) + costs.channel_latency(chip, memory)
            )
        bounds = [
            head + steps * self.compute + tail,
            np.maximum(total["load"], total["move"]) + latency + self.compute + tail,
            head + self.compute + total["store"],
            np.maximum(total[DRAM], total[GSRAM]) + latency + relay + self.compute,
            steps * (latency + self.compute) / BANKS,
        ]
        cycles = functools.reduce(np.maximum, bounds)
        cycles = cycles + _CYCLES_PER_STEP * steps + _TRAFFIC_WEIGHT * (total[DRAM] + total[GSRAM])
        return np.where(staging <= tile_capacity(chip)[SRAM], cycles, np.inf)
