"""Gives each intermediate tensor an address: in gsram while there is room, or else in DRAM."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from mlu_bridges.kernel.launch import Address, Launch
from mlu_bridges.lowering.layout import capacity
from mlu_sim.chip import Chip
from mlu_sim.isa.index import round_up
from mlu_sim.isa.operands import DRAM, GSRAM, SRAM


@dataclass
class _Arena:
    capacity: float
    blocks: dict[str, tuple[int, int]] = field(default_factory=dict)
    high_water: int = 0

    def allocate(self, owner: str, size: int) -> int | None:
        """The start of the first gap that is large enough."""
        start = 0
        for taken, end in sorted(self.blocks.values()):
            if taken - start >= size:
                break
            start = end
        if start + size > self.capacity:
            return None
        self.blocks[owner] = start, start + size
        self.high_water = max(self.high_water, start + size)
        return start


@dataclass(frozen=True)
class Allocation:
    addresses: dict[str, Address]  # of each owner
    dram_bytes: int
    gsram_bytes: int


def allocate(launches: Sequence[Launch], sizes: Mapping[str, int], chip: Chip) -> Allocation:
    """A tensor's bytes are free again after the last kernel that uses it."""
    used = [
        [address.memory for address in launch.addresses.values() if address.memory in sizes]
        for launch in launches
    ]
    last_use = {owner: turn for turn, names in enumerate(used) for owner in names}
    on_chip = (chip.sram_bytes - capacity(chip)[SRAM]) * chip.clusters
    arenas = {GSRAM: _Arena(on_chip), DRAM: _Arena(float("inf"))}
    addresses: dict[str, Address] = {}
    for turn, names in enumerate(used):
        for owner in names:
            for memory, arena in arenas.items():
                size = round_up(sizes[owner], 64)
                if owner not in addresses and (start := arena.allocate(owner, size)) is not None:
                    addresses[owner] = Address(memory, start)
        for owner in set(names):
            if last_use[owner] == turn:
                del arenas[addresses[owner].memory].blocks[owner]
    return Allocation(addresses, arenas[DRAM].high_water, arenas[GSRAM].high_water)
