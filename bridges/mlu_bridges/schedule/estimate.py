"""A quick estimate of a kernel's cycles, for thousands of tilings at once."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlu_bridges.kernel import ir
from mlu_bridges.lowering.buffer import route_of
from mlu_bridges.lowering.layout import alignment, capacity
from mlu_bridges.lowering.pipeline import BANKS
from mlu_bridges.schedule.candidates import CUT_ROLES, Tiles
from mlu_bridges.schedule.stage_costs import stage_cycles
from mlu_bridges.schedule.tile import Grid, Side, cores_used, other
from mlu_sim.chip import Chip
from mlu_sim.dtypes import Array
from mlu_sim.isa.index import Ints, ceil_div, round_up
from mlu_sim.isa.operands import DRAM, GSRAM, SRAM, dense_strides
from mlu_sim.timing import costs

# Among nearly equal tilings, prefer the one with fewer steps and less traffic.
_CYCLES_PER_STEP = 16
_TRAFFIC_WEIGHT = 0.03


class _Copy(NamedTuple):
    """One tile of a tensor on its way, for each candidate."""

    tensor: ir.Tensor
    follows: frozenset[ir.Role]
    port_cycles: Ints
    channel_cycles: Ints


class _Count(NamedTuple):
    on_one_core: Ints
    in_all: Ints


class _Deal:
    """How many tiles each core gets. Arrays are [grid, tile]; the grids differ only in size."""

    def __init__(self, grids: Sequence[Grid], tiles: dict[ir.Role, Ints]) -> None:
        self.tiles = tiles
        self.outer = grids[0].outer
        self.cores: dict[Side, Ints] = {
            "rows": cores_used(tiles["rows"], np.array([[grid.row_cores] for grid in grids])),
            "columns": cores_used(
                tiles["columns"], np.array([[grid.column_cores] for grid in grids])
            ),
        }
        self.turns = {side: ceil_div(tiles[side], cores) for side, cores in self.cores.items()}
        self.busy_cores = self.cores["rows"] * self.cores["columns"]
        self.results = _Count(
            self.turns["rows"] * self.turns["columns"], tiles["rows"] * tiles["columns"]
        )
        neighbours = self.cores[grids[0].fast]
        self.sharers = neighbours / ceil_div(neighbours, grids[0].sharers)

    def copies(self, follows: frozenset[ir.Role]) -> _Count:
        """How often a tile of an input is copied."""
        inner = other(self.outer)
        steps = self.tiles["sum"] if "sum" in follows else 1
        innermost = (steps > 1) | (inner in follows)
        hoisted = _Count(1, self.busy_cores)
        if self.outer in follows:
            hoisted = _Count(self.turns[self.outer], self.tiles[self.outer] * self.cores[inner])
        return _Count(
            np.where(innermost, self.results.on_one_core * steps, hoisted.on_one_core),
            np.where(innermost, self.results.in_all * steps, hoisted.in_all),
        )


class Estimate:
    """A pipeline of three stages: copy in, compute, copy out."""

    def __init__(self, kernel: ir.Kernel, chip: Chip, tile: Tiles, count: int) -> None:
        self.kernel, self.chip, self.tile = kernel, chip, tile
        self.tiles = {
            role: math.prod(
                (ceil_div(axis.size, tile[axis.name]) for axis in kernel.axes_with(role)),
                start=np.ones(count, np.int64),
            )
            for role in CUT_ROLES
        }
        self.compute = sum(stage_cycles(stage, kernel, tile, chip) for stage in kernel.stages)
        copies = list(map(self._copy, kernel.tensors))
        self.inputs = [copy for copy in copies if copy.tensor.name not in kernel.written]
        self.outputs = [copy for copy in copies if copy.tensor.name in kernel.written]

    def _copy(self, tensor: ir.Tensor) -> _Copy:
        kernel = self.kernel
        chip = self.chip
        size = tensor.dtype.itemsize
        extents = tensor.extents(self.tile)
        strides = list(tensor.strides)
        if not route_of(tensor, kernel):  # it is gathered from
            strides = [stride or costs.SCATTERED for stride in strides]
        run = costs.run_length(extents, strides, dense_strides(extents))
        moved = costs.granule_bytes(
            chip, list(map(np.minimum, extents, tensor.shape)), strides, size
        )
        axes = (kernel.axis[name] for name in tensor.axes)
        return _Copy(
            tensor,
            follows=frozenset(axis.role for axis in axes if axis.size > 1),
            port_cycles=costs.port_cycles(chip, math.prod(extents), size, run),
            channel_cycles=costs.cycles_at(moved, costs.channel_bandwidth(chip, tensor.memory)),
        )

    def cycles(self, grids: Sequence[Grid]) -> Array:
        """By grid and tile. Infinite where the shared operands do not fit in SRAM."""
        chip = self.chip
        deal = _Deal(grids, self.tiles)
        fast = [axis.name for axis in self.kernel.axes_with(grids[0].fast)]
        # The busy time of each queue and channel: in all, and before the first step can start.
        total, first = defaultdict[str, Ints](int), defaultdict[str, Ints](int)
        latency, sram_bytes, tail = 0, 0, 0
        for tensor, follows, port, channel in self.inputs:
            shared = len(route_of(tensor, self.kernel, fast if grids[0].sharers > 1 else None)) > 1
            queue, sharers = ("move", deal.sharers) if shared else ("load", 1)
            copies = deal.copies(follows)
            total[queue] = total[queue] + copies.on_one_core * port
            first[queue] = first[queue] + port
            total[tensor.memory] = total[tensor.memory] + copies.in_all * channel / sharers
            first[tensor.memory] = first[tensor.memory] + deal.busy_cores * channel / sharers
            delay = costs.channel_latency(chip, tensor.memory) + chip.sram.latency * shared
            latency = max(latency, delay)
            sram_bytes += shared * BANKS * round_up(tensor.tile_bytes(self.tile), alignment(chip))
        for tensor, _, port, channel in self.outputs:
            total["store"] = total["store"] + deal.results.on_one_core * port
            total[tensor.memory] = total[tensor.memory] + deal.results.in_all * channel
            last_store = np.maximum(port, deal.busy_cores * channel)
            tail = tail + last_store + costs.channel_latency(chip, tensor.memory)
        steps = deal.results.on_one_core * self.tiles["sum"]
        relay = first["move"] + latency
        head = _longest(first["load"], first[DRAM], first[GSRAM]) + relay
        cycles = _longest(
            head + steps * self.compute + tail,
            _longest(total["load"], total["move"]) + latency + self.compute + tail,
            head + self.compute + total["store"],
            _longest(total[DRAM], total[GSRAM]) + relay + self.compute,
            steps * (latency + self.compute) / BANKS,
        )
        cycles = cycles + _CYCLES_PER_STEP * steps + _TRAFFIC_WEIGHT * (total[DRAM] + total[GSRAM])
        return np.where(sram_bytes <= capacity(chip)[SRAM], cycles, np.inf)


def _longest(*times: Ints) -> Ints:
    return functools.reduce(np.maximum, times)
