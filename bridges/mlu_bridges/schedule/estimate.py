"""A quick estimate of a kernel's cycles, for thousands of tilings at once."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlu_bridges.schedule.tiling import (
    BANKS,
    Grid,
    alignment,
    cores_used,
    is_staged,
    other,
    tile_capacity,
)
from mlu_bridges.schedule.workload import SPLIT_ROLES, Role, Stream, Workload
from mlu_sim.chip import Chip
from mlu_sim.dtypes import Array
from mlu_sim.isa.index import Ints, ceil_div, round_up
from mlu_sim.isa.operands import DRAM, GSRAM, SRAM, dense_strides
from mlu_sim.timing import costs

# Among nearly equal tilings, prefer the one with fewer steps and less traffic.
_CYCLES_PER_STEP = 16
_TRAFFIC_WEIGHT = 0.03


class _Copy(NamedTuple):
    """One tile of an operand on its way, for each candidate."""

    operand: Stream
    port: Ints
    channel: Ints


class _Deal:
    """How many tiles each core gets. Arrays are [grid, tile]; the grids differ only in size."""

    def __init__(self, grids: Sequence[Grid], counts: dict[Role, Ints], cluster_size: int) -> None:
        self.counts, self.outer, fast = counts, grids[0].outer, grids[0].fast
        offered: dict[Role, list[list[int]]] = {
            "m": [[g.m_cores] for g in grids],
            "n": [[g.n_cores] for g in grids],
        }
        self.cores = {
            role: cores_used(counts[role], np.array(cores)) for role, cores in offered.items()
        }
        self.turns = {role: ceil_div(counts[role], cores) for role, cores in self.cores.items()}
        self.busy_cores, self.results = (
            self.cores["m"] * self.cores["n"],
            self.turns["m"] * self.turns["n"],
        )
        self.sharers = self.cores[fast] / ceil_div(self.cores[fast], cluster_size)

    def copies(self, workload: Workload, operand: Stream) -> tuple[Ints, Ints]:
        """How often one core copies a tile of an input, and how often all do."""
        counts, outer, inner = self.counts, self.outer, other(self.outer)
        depth = counts["k"] if workload.follows(operand, "k") else 1
        within = (depth > 1) | workload.follows(operand, inner)
        own, every = 1, self.busy_cores
        if workload.follows(operand, outer):
            own, every = self.turns[outer], counts[outer] * self.cores[inner]
        return np.where(within, self.results * depth, own), np.where(
            within, counts["m"] * counts["n"] * depth, every
        )


class Estimate:
    """A pipeline of three stages: copy in, compute, copy out."""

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
        """By grid and tile. Infinite where the staged operands do not fit in SRAM."""
        chip, deal = self.chip, _Deal(grids, self.counts, self.chip.cores_per_cluster)
        # The busy time of each queue and channel: in all, and before the first step can start.
        total, first = defaultdict[str, Ints](int), defaultdict[str, Ints](int)
        latency, staging, tail = 0, 0, 0
        for operand, port, channel in self.inputs:
            (own, every), memory = deal.copies(self.workload, operand), operand.view.memory
            staged = is_staged(self.workload, operand, grids[0])
            queue, share = ("move", deal.sharers) if staged else ("load", 1)
            total[queue], first[queue] = total[queue] + own * port, first[queue] + port
            total[memory] = total[memory] + every * channel / share
            first[memory] = first[memory] + deal.busy_cores * channel / share
            latency = max(latency, costs.channel_latency(chip, memory) + chip.sram.latency * staged)
            staging += staged * BANKS * round_up(operand.bytes(self.tile), alignment(chip))
        for operand, port, channel in self.outputs:
            memory = operand.view.memory
            total["store"] = total["store"] + deal.results * port
            total[memory] = total[memory] + self.counts["m"] * self.counts["n"] * channel
            tail = (
                tail
                + np.maximum(port, deal.busy_cores * channel)
                + costs.channel_latency(chip, memory)
            )
        steps, relay = deal.results * self.counts["k"], first["move"] + latency
        head = _longest(first["load"], first[DRAM], first[GSRAM]) + relay
        cycles = _longest(
            head + steps * self.compute + tail,
            _longest(total["load"], total["move"]) + latency + self.compute + tail,
            head + self.compute + total["store"],
            _longest(total[DRAM], total[GSRAM]) + relay + self.compute,
            steps * (latency + self.compute) / BANKS,
        )
        cycles = cycles + _CYCLES_PER_STEP * steps + _TRAFFIC_WEIGHT * (total[DRAM] + total[GSRAM])
        return np.where(staging <= tile_capacity(chip)[SRAM], cycles, np.inf)


def _longest(*times: Ints) -> Ints:
    return functools.reduce(np.maximum, times)
