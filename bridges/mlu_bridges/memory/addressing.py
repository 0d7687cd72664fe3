"""Gives launches the addresses that were allocated."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from mlu_bridges.kernel.collapse import collapse
from mlu_bridges.kernel.launch import Address, Launch
from mlu_bridges.memory.allocation import Allocation, Life
from mlu_sim.isa.operands import GSRAM


def addressed(
    launches: Sequence[Launch], lives: Sequence[Life], allocation: Allocation
) -> list[Launch]:
    """Their strides are now final, so their axes are joined too."""
    return [_placed(launch, allocation) for launch in _with_residents(launches, lives, allocation)]


def _with_residents(
    launches: Sequence[Launch], lives: Sequence[Life], allocation: Allocation
) -> Iterator[Launch]:
    starts = {life.owner: life.turns.start for life in lives}
    taken = np.zeros(max((life.turns.stop for life in lives), default=0) + 1, np.int64)
    for life in lives:
        if allocation.addresses[life.owner].memory == GSRAM:
            taken[life.taken] += life.size
    turn = 0
    for launch in launches:
        turn = max([turn, *(starts.get(owner, 0) for owner in launch.owners)])
        yield replace(launch, resident_bytes=int(taken[turn]))


def _placed(launch: Launch, allocation: Allocation) -> Launch:
    addresses = {}
    for name, (owner, offset) in launch.addresses.items():
        memory, start = allocation.addresses.get(owner, Address(str(owner), 0))
        addresses[name] = Address(memory, start + offset)
    near = [name for name, address in addresses.items() if address.memory == GSRAM]
    return replace(launch, kernel=collapse(launch.kernel.with_in_gsram(near)), addresses=addresses)
