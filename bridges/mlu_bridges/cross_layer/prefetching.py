"""Loads filters ahead into free WRAM, while earlier kernels leave DRAM idle."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mlu_bridges.cross_layer.head_starts import HeadStart, Loading, head_start
from mlu_bridges.kernel import ir
from mlu_bridges.kernel.launch import Launch, Turns
from mlu_bridges.lowering.layout import capacity, held_buffer, size_of
from mlu_bridges.lowering.prefetch import Prefetch
from mlu_bridges.memory.allocation import Arena
from mlu_bridges.techniques import Techniques
from mlu_bridges.tiling.search import Tiler, scheduled
from mlu_bridges.tiling.stage_costs import format_of, gemm_of
from mlu_sim import limits
from mlu_sim.chip import Chip
from mlu_sim.isa.index import ceil_div
from mlu_sim.isa.operands import WRAM
from mlu_sim.timing import costs
from mlu_sim.trace import Region

_LEAST_GAIN = 0.15  # in cycles, for each idle cycle of DRAM that a prefetch uses up
_MARGIN = 0.25  # of DRAM's latency: what a kernel loads after the slices must still arrive in time


def prefetching(
    launches: Sequence[Launch], tiler: Tiler, techniques: Techniques
) -> tuple[list[Launch], list[Prefetch]]:
    """The launches, tiled. Those whose filters are prefetched have tilings that hold them."""
    if not techniques.prefetching:
        return list(map(tiler.tiled, launches)), []
    prefetcher = _Prefetcher(tiler)
    tiled = [
        prefetcher.add(launch.kernel, tiler.tiled(launch), matters)
        for launch, matters in zip(launches, _before_a_filter(launches, tiler.chip), strict=True)
    ]
    return tiled, prefetcher.found


def _before_a_filter(launches: Sequence[Launch], chip: Chip) -> list[bool]:
    """Whether each is, or could load for, a product that may hold its filter."""
    found = []
    follows = False
    for launch, following in zip(launches[::-1], [None, *launches[:0:-1]], strict=False):
        is_at_an_edge = following is not None and following.block != launch.block
        # Nothing loads across the edge of a block, but a block's end leaves time for early loads.
        leaves_time = follows and following is not None and not following.block
        holds = _filter_to_hold(launch.kernel, chip) is not None
        follows = holds or (follows and not is_at_an_edge)
        found.append(follows or leaves_time)
    return found[::-1]


class _Prefetcher:
    """Goes through the launches in order. Each takes the earliest idle time that WRAM allows."""

    def __init__(self, tiler: Tiler) -> None:
        self.tiler = tiler
        self.chip = tiler.chip
        self.found: list[Prefetch] = []
        self._head_starts: dict[ir.Kernel, HeadStart] = {}
        self._idle: list[float] = []  # by turn: the cycles of DRAM that are free just before it
        self._own_bytes: list[int] = []  # by turn: of WRAM, for tiles that are not held
        self._arena = Arena(capacity(self.chip)[WRAM])  # counts from the top
        self._window = Loading(0, 0)  # what the last launch leaves for the early loads of the next
        self._block: Turns | None = None
        self._earliest = 1  # a kernel in a repeat neither loads ahead nor lets anything pass

    def add(self, untiled: ir.Kernel, launch: Launch, matters: bool) -> Launch:
        """The launch as it is, or holding its filter."""
        turn = len(self._idle)
        if launch.block != self._block:  # the first of a block also follows its last
            self._earliest = max(self._earliest, turn + bool(launch.block))
            self._block = launch.block
        if launch.repeats or not (launch.kernel.is_settled and matters):
            self._earliest = turn + 2
            self._idle.append(0)
            self._own_bytes.append(0)
            return launch
        if launch.kernel.exchanges:  # it loads nothing itself, and leaves DRAM idle for the next
            self._idle.append(0)
            self._own_bytes.append(0)
            self._window = Loading(*[_least_exchange_cycles(self.chip)] * 2)
            return launch
        timing = self._head_start(untiled)
        unheld_cycles = max(timing.cycles, timing.cycles_without - max(self._window.dram, 0))
        self._idle.append(max(min(self._window), 0))
        holding = _holding(untiled, unheld_cycles, self.chip) if turn >= self._earliest else None
        if holding and (kernel := self._try(holding, unheld_cycles)):
            launch = replace(launch, kernel=kernel)
            timing = self._head_start(holding)
        taken = max(min(self._window), 0) - self._idle[turn]
        self._idle[turn] = max(self._spare(timing) - taken, 0)
        length = timing.cycles - _MARGIN * self.chip.dram.latency
        self._window = Loading(length - timing.late.dram, length - timing.late.queue)
        self._own_bytes.append(_wram_bytes(launch.kernel, self.chip))
        return launch

    def _head_start(self, untiled: ir.Kernel) -> HeadStart:
        if untiled not in self._head_starts:
            choice = self.tiler.best_choice(untiled)
            assert choice
            kernel = scheduled(untiled, choice.tiling)
            self._head_starts[untiled] = head_start(kernel, choice, self.chip)
        return self._head_starts[untiled]

    def _spare(self, timing: HeadStart) -> float:
        return min(self._window.dram - timing.early.dram, self._window.queue - timing.early.queue)

    def _try(self, untiled: ir.Kernel, unheld_cycles: float) -> ir.Kernel | None:
        chip, turn = self.chip, len(self._own_bytes)
        if not _might_pay(untiled, unheld_cycles, sum(self._idle[self._earliest :]), chip):
            return None
        choice = self.tiler.best_choice(untiled)
        if choice is None:
            return None
        kernel = scheduled(untiled, choice.tiling)
        buffer = held_buffer(kernel)
        assert buffer
        size = size_of(buffer, kernel, chip)
        loaders = self._loaders(size)
        # At most: some cores have fewer tiles, or smaller ones.
        needed = size * kernel.cores / chip.dram.streamed_per_cycle
        late = max(needed - sum(self._idle[loaders.start :]), 0)
        gain = unheld_cycles - self._head_start(untiled).cycles - late
        if not loaders or gain < _LEAST_GAIN * (needed - late) or gain <= 0:
            return None
        slices = self._deal(loaders, needed, buffer.extents(kernel.tile)[0])
        start = self._arena.allocate(size, range(min(slices) - 1, turn + 1))
        assert start is not None
        end = capacity(chip)[WRAM] - start
        self.found.append(Prefetch(turn, Region(WRAM, end - size, end), slices))
        return kernel

    def _loaders(self, size: int) -> range:
        """From when on there is room, beside the tiles of any two kernels in flight."""
        stop = first = len(self._own_bytes) + 1
        needed = 0
        while first > max(self._earliest, stop - limits.HOLD):
            needed = max(needed, sum(self._own_bytes[first - 2 : first]))
            start = self._arena.find(size, range(first - 2, stop))
            if start + size + needed > self._arena.capacity:
                break
            first -= 1
        return range(first, stop)

    def _deal(self, loaders: range, needed: float, positions: int) -> dict[int, range]:
        """The holder itself, which is the last loader, takes what the others have no time for."""
        slices, dealt = {}, 0
        for loader in loaders:
            count = math.floor(self._idle[loader] / needed * positions)
            count = positions - dealt if loader == loaders[-1] else min(count, positions - dealt)
            if count:
                slices[loader] = range(dealt, dealt + count)
                dealt += count
                self._idle[loader] = max(self._idle[loader] - needed * count / positions, 0)
        return slices


def _least_exchange_cycles(chip: Chip) -> float:
    return chip.interconnect.latency_seconds * chip.clock_hz


def _filter_to_hold(kernel: ir.Kernel, chip: Chip) -> ir.Tensor | None:
    """A constant one that the cores have room for."""
    stage, *others = kernel.stages
    w = kernel.operand[stage.w] if isinstance(stage, ir.Product) and not others else None
    if not (isinstance(w, ir.Tensor) and w.constant and w.dims):
        return None
    return w if w.tile_bytes(kernel.tile) <= chip.cores * chip.wram_bytes else None


def _holding(kernel: ir.Kernel, cycles: float, chip: Chip) -> ir.Kernel | None:
    """With its filter held, if it is a product by a constant that is slow to load."""
    w = _filter_to_hold(kernel, chip)
    if w is None:
        return None
    if math.prod(w.shape) * w.dtype.itemsize < chip.dram.streamed_per_cycle * cycles * 2 / 3:
        return None
    return kernel.with_tensors([replace(own, held=own is w) for own in kernel.tensors])


def _might_pay(kernel: ir.Kernel, unheld_cycles: float, idle: float, chip: Chip) -> bool:
    """False if no tiling can, which saves a search. More cores need more copies of the filter."""
    (product,) = kernel.products
    w = kernel.operand[product.w]
    gemm = gemm_of(product, kernel, kernel.tile)
    if gemm.count * gemm.groups > 1:
        return True
    copies = np.arange(1, chip.cores + 1)
    share = gemm._replace(m=ceil_div(gemm.m, copies), n=ceil_div(gemm.n, chip.cores // copies))
    least_cycles = costs.matrix_cycles(chip, format_of(product, kernel), share)
    needed = copies * w.tile_bytes(kernel.tile) / chip.dram.streamed_per_cycle
    late = np.maximum(needed - idle, 0)
    return bool((unheld_cycles - least_cycles - late >= _LEAST_GAIN * (needed - late)).any())


def _wram_bytes(kernel: ir.Kernel, chip: Chip) -> int:
    own = (b for b in kernel.buffers if b.memory == WRAM and b != held_buffer(kernel))
    return sum(size_of(buffer, kernel, chip) for buffer in own)
