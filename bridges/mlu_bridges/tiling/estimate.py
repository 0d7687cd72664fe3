"""A quick estimate of a kernel's cycles, for thousands of tilings at once."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mlu_bridges.graph import TileField
from mlu_bridges.kernel import ir
from mlu_bridges.lowering.buffer import is_fetched_once
from mlu_bridges.lowering.pipeline import BANKS
from mlu_bridges.tiling.bands import tiles_visited
from mlu_bridges.tiling.candidates import CUT_ROLES, Footprint, Grids, Tiles
from mlu_bridges.tiling.stage_costs import stage_cycles
from mlu_bridges.tiling.tile import SIDES, Side, other, summing_stages
from mlu_sim.chip import Chip
from mlu_sim.dtypes import Array
from mlu_sim.isa.index import Ints, ceil_div, larger
from mlu_sim.isa.notation import Name
from mlu_sim.isa.operands import DRAM, GSRAM, dense_strides
from mlu_sim.timing import costs

# Among nearly equal tilings, prefer the one with fewer steps and less traffic.
_CYCLES_PER_STEP = 16
_TRAFFIC_WEIGHT = 0.03
_HELD_WEIGHT = 0.5


class _Copy(NamedTuple):
    """One tile of a tensor on its way, for each candidate."""

    tensor: ir.Tensor
    follows: frozenset[ir.Role]
    port_cycles: Ints
    access: costs.Access
    across_rows: Side | None  # along which neighbouring tiles share the rows of DRAM


class _Count(NamedTuple):
    on_one_core: Ints
    in_all: Ints


class _Copies(NamedTuple):
    on_one_core: Ints
    in_all: Ints
    are_innermost: Ints


class _Deal:
    """How many tiles each core gets. Arrays are [deal, tile], or [outer loop, deal, tile]."""

    def __init__(self, grids: Grids, tiles: dict[ir.Role, Ints]) -> None:
        *offered, _, fast, self.cluster = map(_column, zip(*grids.deals, strict=True))
        self.tiles = tiles
        self.is_inner = {side: _column(grids.outers)[:, None] != side for side in SIDES}
        self.rows_are_fast = fast == "rows"
        self.turns: dict[Side, Ints] = {
            side: ceil_div(tiles[side], most) for side, most in zip(SIDES, offered, strict=True)
        }
        self.cores = {side: ceil_div(tiles[side], turns) for side, turns in self.turns.items()}
        self.busy_cores = self.cores["rows"] * self.cores["columns"]
        self.results = _Count(
            self.turns["rows"] * self.turns["columns"], tiles["rows"] * tiles["columns"]
        )
        neighbours = np.where(self.rows_are_fast, self.cores["rows"], self.cores["columns"])
        self.sharers = neighbours / ceil_div(neighbours, self.cluster)

    def copies(self, follows: frozenset[ir.Role], sum_is_a_loop: Ints) -> _Copies:
        """Of the tiles of an input."""
        innermost = sum_is_a_loop & ("sum" in follows)
        steps = self.tiles["sum"] if "sum" in follows else 1
        # Otherwise it follows one side at most, whose loop is the outer one.
        hoisted = _Count(1, self.busy_cores)
        for side in SIDES:
            if side in follows:
                innermost = innermost | self.is_inner[side]
                hoisted = _Count(self.turns[side], self.tiles[side] * self.cores[other(side)])
        return _Copies(
            np.where(innermost, self.results.on_one_core * steps, hoisted.on_one_core),
            np.where(innermost, self.results.in_all * steps, hoisted.in_all),
            innermost,
        )


def _column(by_grid: Sequence[object]) -> Array:
    return np.array(by_grid)[:, None]


class Outlook(NamedTuple):
    """By outer loop, deal and tile, or by those of them that matter."""

    cycles: Array  # infinite where the tiles do not fit
    single: Mapping[Name, Array]  # whether a tensor has to do with one bank
    compute: Array  # the cycles of the busiest core's arithmetic
    dram: Ints  # the cycles for which DRAM is busy
    alone: Ints  # the cycles without the penalties that break ties
    head: Ints  # of those: until the first activations arrive
    tail: Ints  # and after the last step


@dataclass
class _Traffic:
    """The busy time of each queue and channel: in all, and before the first step can start."""

    total: defaultdict[str, Ints] = field(default_factory=lambda: defaultdict(int))
    first: defaultdict[str, Ints] = field(default_factory=lambda: defaultdict(int))
    latency: Ints = 0
    activations_arrive: Ints = 0  # their first tiles
    tail: Ints = 0  # after the last step
    streamed: set[str] = field(default_factory=set)  # the channels that each step needs
    bursts: Ints = 0
    held: Ints = 0  # the time for which earlier kernels hold DRAM for this one
    banks: dict[Name, Ints] = field(default_factory=dict)
    shared: dict[Name, Ints] = field(default_factory=dict)  # whether it passes through the SRAM
    # For each factor that stays while other tiles change: the wait if it had only one bank.
    stalls: dict[Name, Ints] = field(default_factory=dict)

    def add(self, resource: str, total: Ints, first: Ints | None = None) -> None:
        self.total[resource] = self.total[resource] + total if resource in self.total else total
        if first is not None:
            self.first[resource] = self.first[resource] + first if resource in self.first else first


class Estimate:
    """A pipeline of three stages: copy in, compute, copy out."""

    def __init__(self, kernel: ir.Kernel, chip: Chip, candidates: Tiles) -> None:
        tile, count = candidates.extents, candidates.count
        self.kernel, self.chip, self.tile = kernel, chip, tile
        self.tiles = {
            role: math.prod(
                map(self._tiles_along, kernel.axes_with(role)), start=np.ones(count, int)
            )
            for role in CUT_ROLES
        }
        summed = kernel.axes_with("sum")
        is_cut = (tile[own.name] < own.size for own in summed)
        self.sum_is_cut = functools.reduce(np.logical_or, is_cut, np.zeros(count, bool))
        self.sum_is_a_loop = self.sum_is_cut | bool(kernel.stops_by)
        self._full_tile = tile
        self.tiles_in_an_item: Ints = 0
        if kernel.listed and (rows := kernel.within):  # full tiles must fit, and usual ones count
            self.tiles_in_an_item = self._tiles_along(rows)
            all_rows = sum(kernel.listed.listed[TileField.ROWS :: len(TileField)])
            usual = ceil_div(all_rows, self._tiles_along(kernel.listed) * self.tiles_in_an_item)
            self.tile = tile = tile | {rows.name: usual}
        cycles = [stage_cycles(stage, kernel, tile, chip) for stage in kernel.stages]
        self.step_cycles = sum(cycles[i] for i in summing_stages(kernel) or range(len(cycles)))
        self.result_cycles = sum(cycles) - self.step_cycles  # outside the sum
        self.result_cycles -= self._saved_by_a_short_step()

    @property
    def least_cycles(self) -> Array:
        """By tile: what no grid can beat, which is the work of a core if all are busy."""
        results = ceil_div(self.tiles["rows"] * self.tiles["columns"], self.chip.cores)
        each = self._cycles_of_a_result + self.tiles["sum"] * _CYCLES_PER_STEP
        return np.asarray(results * each)

    @property
    def _cycles_of_a_result(self) -> Ints:
        return self.tiles["sum"] * self.step_cycles + self.result_cycles

    def _saved_by_a_short_step(self) -> Ints:
        """A sum that ends at a diagonal has a step of any length, so of half a tile on average."""
        kernel = self.kernel
        if kernel.diagonal is None:
            return 0
        (summed,) = kernel.axes_with("sum")
        halved = self.tile | {summed.name: ceil_div(self.tile[summed.name], 2)}
        stages = (kernel.stages[number] for number in summing_stages(kernel))
        return self.step_cycles - sum(
            stage_cycles(own, kernel, halved, self.chip) for own in stages
        )

    def _tiles_along(self, axis: ir.Axis) -> Ints:
        if axis.listed:
            return axis.listed[TileField.TILES]
        if axis.stop is not None:
            return tiles_visited(axis, self.kernel, self.tile, self.chip.cores)
        return ceil_div(axis.size, self.tile[axis.name])

    def _copy(self, tensor: ir.Tensor) -> _Copy:
        kernel = self.kernel
        chip = self.chip
        size = tensor.dtype.itemsize
        extents = tensor.stored_extents(tensor.extents(self.tile))
        strides = list(tensor.stored_strides)
        if tensor.indices or tensor.name in kernel.gathered_from:
            strides = [stride or costs.SCATTERED for stride in strides]
        run = costs.run_length(extents, strides, dense_strides(extents))
        inside = list(map(np.minimum, extents, tensor.stored_extents(tensor.shape)))
        axes = (kernel.axis[name] for name in tensor.axes)
        return _Copy(
            tensor,
            follows=frozenset(axis.role for axis in axes if axis.size > 1),
            port_cycles=costs.port_cycles(chip, math.prod(extents), size, run),
            access=costs.access(chip, tensor.memory, inside, strides, size),
            across_rows=None if tensor.panel else self._dense_side(tensor),
        )

    def _dense_side(self, tensor: ir.Tensor) -> Side | None:
        dense = {
            dim.axis for dim, stride in zip(tensor.dims, tensor.strides, strict=True) if stride == 1
        }
        last = ((side, self.kernel.axes_with(side)[-1:]) for side in SIDES)
        return next((side for side, axes in last if axes and axes[0].name in dense), None)

    def _channel_cycles(self, copy: _Copy, deal: _Deal) -> Ints:
        sharers: Ints = 1
        kind = costs.kind_of(self.chip, copy.tensor.memory)
        if copy.across_rows and kind and not costs.streams_alone(kind, copy.access):
            neighbours = self._tiles_in_a_row(copy.tensor, copy.across_rows, kind.row_bytes)
            sharers = np.minimum(deal.cores[copy.across_rows], neighbours)
        return costs.service(self.chip, copy.tensor.memory, copy.access, sharers).cycles

    def _tiles_in_a_row(self, tensor: ir.Tensor, side: Side, row_bytes: int) -> Ints:
        """How many tiles, dealt one after another, start in the same row of DRAM."""
        strides = dict(zip((dim.axis for dim in tensor.dims), tensor.strides, strict=True))
        *outer, last = self.kernel.axes_with(side)
        count = self._tiles_along(last)
        for axis in outer[-1:]:
            if stride := abs(strides.get(axis.name, 0)) * tensor.dtype.itemsize:
                in_a_row = larger(row_bytes // (stride * self.tile[axis.name]), 1)
                count = count * np.minimum(self._tiles_along(axis), in_a_row)
        return count

    def judge(self, grids: Grids) -> Outlook:
        deal = _Deal(grids, self.tiles)
        traffic = _Traffic()
        footprint = Footprint(self.kernel, self.chip, self._full_tile, self.sum_is_cut)
        moved = list(map(self._copy, self.kernel.tensors))
        inputs = [copy for copy in moved if copy.tensor.name not in self.kernel.written]
        outputs = [copy for copy in moved if copy.tensor.name in self.kernel.written]
        copies = functools.cache(lambda follows: deal.copies(follows, self.sum_is_a_loop))
        for copy in inputs:
            self._copy_in(copy, copies(copy.follows), deal, traffic)
        # A store has the whole of the next sum to finish in.
        single = {copy.tensor.name: self.sum_is_cut & (self.tiles["sum"] > 2) for copy in outputs}
        for copy in outputs:
            self._copy_out(copy, deal, traffic)
        if self.kernel.listed:  # a run may have more tiles than are assumed
            traffic.banks = dict.fromkeys(traffic.banks, BANKS)
        banks = traffic.banks | {n: np.where(own, 1, traffic.banks[n]) for n, own in single.items()}
        cramped = ~footprint.fits(banks, traffic.shared)
        single |= {name: cramped & (stall > 0) for name, stall in traffic.stalls.items()}
        banks |= {name: np.where(single[name], 1, banks[name]) for name in traffic.stalls}
        compute = deal.results.on_one_core * self._cycles_of_a_result
        steps = deal.results.on_one_core * self.tiles["sum"]
        alone = self._cycles(steps, traffic, compute + cramped * sum(traffic.stalls.values()))
        along_rows = np.where(deal.rows_are_fast, deal.cluster, 1)
        keeps_to_one_item = self.tiles_in_an_item % along_rows == 0
        is_possible = footprint.fits(banks, traffic.shared) & keeps_to_one_item
        cycles = np.where(is_possible, _with_penalties(alone, steps, traffic), np.inf)
        head, tail = traffic.activations_arrive, traffic.tail
        return Outlook(cycles, single, compute, traffic.total[DRAM], alone, head, tail)

    def _copy_in(self, copy: _Copy, copies: _Copies, deal: _Deal, traffic: _Traffic) -> None:
        tensor, follows, port, *_ = copy
        channel = self._channel_cycles(copy, deal)
        if tensor.held:
            traffic.banks[tensor.name] = copies.on_one_core
            traffic.held = copies.in_all * channel
            return
        all_at_once = deal.busy_cores * channel
        in_all = copies.in_all * channel
        latency = costs.channel_latency(self.chip, tensor.memory)
        shared = self._is_shared(tensor, deal)
        moved: Ints = 0
        if shared.any():
            sharers = np.where(shared, deal.sharers, 1)
            all_at_once, in_all = all_at_once / sharers, in_all / sharers
            latency += self.chip.sram.latency * shared
            traffic.shared[tensor.name] = shared
            moved = shared * port
            traffic.add("move", copies.on_one_core * moved, moved)
        loaded = port - moved
        traffic.add("load", copies.on_one_core * loaded, loaded)
        traffic.add(tensor.memory, in_all, all_at_once)
        traffic.latency = larger(traffic.latency, latency)
        traffic.banks[tensor.name] = np.minimum(copies.on_one_core, BANKS)
        if "sum" in follows:
            traffic.streamed.add(tensor.memory)
        refill = latency + np.maximum(port, all_at_once) + moved
        if not tensor.constant:
            traffic.activations_arrive = larger(traffic.activations_arrive, refill)
        if tensor.name in self.kernel.factors:
            traffic.stalls[tensor.name] = ~copies.are_innermost * (copies.on_one_core - 1) * refill

    def _is_shared(self, tensor: ir.Tensor, deal: _Deal) -> Array:
        """Whether a cluster fetches it once for all its cores."""
        kernel = self.kernel
        by_side = ([axis.name for axis in kernel.axes_with(side)] for side in SIDES)
        by_rows, by_columns = (is_fetched_once(tensor, kernel, axes) for axes in by_side)
        return np.where(deal.rows_are_fast, by_rows, by_columns) & (deal.cluster > 1)

    def _copy_out(self, copy: _Copy, deal: _Deal, traffic: _Traffic) -> None:
        tensor, _, port, *_ = copy
        channel = self._channel_cycles(copy, deal)
        traffic.add("store", deal.results.on_one_core * port)
        traffic.add(tensor.memory, deal.results.in_all * channel)
        traffic.banks[tensor.name] = np.minimum(deal.results.on_one_core, BANKS)
        if tensor.memory in traffic.streamed:
            # The cores end their sums together, and their stores hold up the next tiles.
            beyond = np.maximum(deal.busy_cores * channel - BANKS * self.step_cycles, 0)
            traffic.bursts = traffic.bursts + (deal.results.on_one_core - 1) * beyond
        last_store = np.maximum(port, deal.busy_cores * channel)
        traffic.tail = traffic.tail + last_store + costs.channel_latency(self.chip, tensor.memory)

    def _cycles(self, steps: Ints, traffic: _Traffic, compute: Ints) -> Ints:
        total, first, step = traffic.total, traffic.first, self.step_cycles
        relay = first["move"] + traffic.latency
        head = _longest(first["load"], first[DRAM], first[GSRAM]) + relay
        return _longest(
            head + compute + traffic.bursts + traffic.tail,
            _longest(total["load"], total["move"]) + traffic.latency + step + traffic.tail,
            head + step + total["store"],
            _longest(total[DRAM], total[GSRAM]) + relay + step,
            steps * (traffic.latency + step) / BANKS,
        )


def _with_penalties(cycles: Ints, steps: Ints, traffic: _Traffic) -> Ints:
    busy = traffic.total[DRAM] + traffic.total[GSRAM]
    return cycles + _HELD_WEIGHT * traffic.held + _CYCLES_PER_STEP * steps + _TRAFFIC_WEIGHT * busy


def _longest(*times: Ints) -> Ints:
    return functools.reduce(np.maximum, times)
