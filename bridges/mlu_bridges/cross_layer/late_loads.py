"""Finds the products whose weights should not start to load during the kernel before.

An early load is free only while DRAM is idle. Behind a kernel that streams, it takes DRAM from that
one, although the product would have had time for it.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from mlu_bridges.kernel import ir
from mlu_bridges.kernel.launch import Launch
from mlu_bridges.tiling.stage_costs import work_cycles
from mlu_sim.chip import Chip

_LONG = 8  # latencies; with a shorter stream or fewer weights, waiting for one costs more


def with_late_loads(launches: Sequence[Launch], chip: Chip) -> list[Launch]:
    """They are not tiled yet."""
    later = (
        replace(launch, loads_late=True)
        if _would_hold_up(launch.kernel, before.kernel, chip)
        else launch
        for before, launch in itertools.pairwise(launches)
    )
    return [*launches[:1], *later]


def _would_hold_up(kernel: ir.Kernel, before: ir.Kernel, chip: Chip) -> bool:
    if not kernel.products or kernel.listed or before.products or before.exchanges:
        return False
    streaming = _dram_cycles(before, chip)
    constants = kernel.with_tensors([tensor for tensor in kernel.tensors if tensor.constant])
    if min(streaming, _dram_cycles(constants, chip)) < _LONG * chip.dram.latency:
        return False
    has_time = work_cycles(kernel, chip) > _dram_cycles(kernel, chip)
    return has_time and streaming > work_cycles(before, chip)


def _dram_cycles(kernel: ir.Kernel, chip: Chip) -> float:
    """At least: each element moves once."""
    far = (tensor for tensor in kernel.tensors if tensor.memory == "dram")
    return float(sum(own.tile_bytes(kernel.tile) for own in far) / chip.dram.streamed_per_cycle)
