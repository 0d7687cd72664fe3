"""Where a kernel's tiles lie in NRAM, WRAM and SRAM."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mlu_bridges.schedule.tiling import alignment, tile_capacity
from mlu_sim.chip import Chip
from mlu_sim.isa.index import Index, round_up
from mlu_sim.isa.operands import LOCAL_MEMORIES
from mlu_sim.trace import Region


class Request(NamedTuple):
    memory: str
    tile_bytes: int
    banks: int = 1
    constant: bool = False


class Slot(NamedTuple):
    """The banks of one operand in one memory."""

    region: Region
    banks: int
    early: bool  # whether it can be filled while the kernel before still runs

    def offset(self, turn: Index) -> Index:
        bank_bytes = (self.region.end - self.region.start) // self.banks
        return self.region.start + turn % self.banks * bank_bytes


def lay_out(
    requests: Mapping[str, Request], before: Sequence[Region], chip: Chip
) -> dict[str, Slot]:
    """Constants go where the kernel `before` has nothing, if there is room, and the rest low."""
    sizes = {
        name: r.banks * round_up(r.tile_bytes, alignment(chip)) for name, r in requests.items()
    }
    slots = {}
    for memory in LOCAL_MEMORIES:
        start, top = 0, tile_capacity(chip)[memory]
        for constant in (False, True):
            names = [n for n, r in requests.items() if (r.memory, r.constant) == (memory, constant)]
            total = sum(sizes[name] for name in names)
            if constant:
                gaps = [
                    top - total,
                    start,
                    *(r.start - total for r in before if r.memory == memory),
                ]
                blocks = (
                    Region(memory, at, at + total) for at in gaps if start <= at <= top - total
                )
                start = next((b.start for b in blocks if not any(map(b.overlaps, before))), start)
            for name in names:
                region = Region(memory, start, start + sizes[name])
                early = constant and not any(map(region.overlaps, before))
                slots[name], start = Slot(region, requests[name].banks, early), region.end
    return slots
