"""Estimates when a kernel needs DRAM and its load queue, if it has time ahead of its barriers."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mlu_bridges.kernel import ir
from mlu_bridges.lowering.pipeline import fills_of
from mlu_bridges.tiling.shortlist import Choice
from mlu_sim.chip import Chip
from mlu_sim.isa.operands import DRAM, SRAM


class Loading(NamedTuple):
    """Cycles of the two things that a load from DRAM needs."""

    dram: float
    queue: float  # the load queue of a core


class HeadStart(NamedTuple):
    cycles: float
    cycles_without: float  # the head start
    early: Loading  # what it takes before its barriers
    late: Loading  # and after them


class _Input(NamedTuple):
    """How its tiles reach a core."""

    tensor: ir.Tensor
    tiles: int
    banks: int  # on the way, with those in SRAM
    is_queued: bool  # in the core's load queue, and not fetched for the whole cluster
    bytes: float  # for all cores


def head_start(kernel: ir.Kernel, choice: Choice, chip: Chip) -> HeadStart:
    """The kernel has the loops, buffers and banks of the `choice`."""
    inputs = list(_inputs(kernel, chip))
    early = _early(kernel, inputs, choice.dram)
    late_dram = choice.dram - early.dram
    ends = choice.head + choice.tail
    saved_at_most = early.dram + chip.dram.latency if early.dram else 0
    least = max(
        choice.compute + ends,
        late_dram + choice.compute * _left_after_dram(inputs) + ends,
        choice.alone - saved_at_most,
    )
    cycles = chip.barrier_cycles + min(least, choice.alone)
    late_queue = max(cycles - _after_the_last_load(inputs, choice, chip), 0)
    return HeadStart(cycles, choice.alone, early, Loading(late_dram, late_queue))


def _inputs(kernel: ir.Kernel, chip: Chip) -> Iterator[_Input]:
    fills = fills_of(kernel)
    for tensor in kernel.tiled_tensors:
        if tensor.held or tensor.name in kernel.written:
            continue
        buffer = kernel.operand[kernel.buffer_after(tensor.name)]
        assert isinstance(buffer, ir.Buffer)
        tiles = fills[buffer.name]
        size = buffer.tile_bytes(kernel.tile) * tiles * kernel.cores
        if buffer.memory == SRAM:
            yield _Input(tensor, tiles, 2 * buffer.banks, False, size / chip.cores_per_cluster)
        else:
            yield _Input(tensor, tiles, buffer.banks, True, size)


def _early(kernel: ir.Kernel, inputs: Sequence[_Input], dram_cycles: float) -> Loading:
    """A product's constants fill their banks, unless a barrier in their queue stops them sooner."""
    from_dram = [own for own in inputs if own.tensor.memory == DRAM]
    stored = (own for own in kernel.tensors if own.name in kernel.written and own.memory == DRAM)
    all_bytes = sum(own.bytes for own in from_dram)
    all_bytes += sum(math.prod(own.shape) * own.dtype.itemsize for own in stored)
    has_a_barrier = any(own.is_queued and not own.tensor.constant for own in inputs)
    dram = queue = 0.0
    for own in (own for own in from_dram if own.tensor.constant and kernel.products):
        ahead = 1 if own.is_queued and has_a_barrier else min(own.banks, own.tiles)
        cycles = dram_cycles * own.bytes / all_bytes * ahead / own.tiles
        dram += cycles
        queue += cycles if own.is_queued else 0
    return Loading(dram, queue)


def _after_the_last_load(inputs: Sequence[_Input], choice: Choice, chip: Chip) -> float:
    """In a core's queue. It starts once the banks have room for all tiles that are left."""
    left = min((min(own.banks / own.tiles, 1) for own in inputs if own.is_queued), default=1)
    waits_for_room = left < 1
    return choice.compute * left + choice.tail + chip.sram.latency - waits_for_room * choice.head


def _left_after_dram(inputs: Sequence[_Input]) -> float:
    """The share of the steps whose tiles wait in their banks when DRAM brings the last."""
    steps = max((own.tiles for own in inputs), default=1)
    streamed = (own for own in inputs if own.tensor.memory == DRAM and own.tiles == steps)
    return max((min((own.banks - 1) / steps, 1) for own in streamed), default=0)
