"""The row of a report for each layer."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mlu_bridges.outline import LayerOutline, Outline, PlacedOperand, TiledAxis
from mlu_sim.chip import Chip
from mlu_sim.timing import Timing
from mlu_sim.timing.energy import switching_joules
from mlu_sim.timing.profile import KernelTiming

# A resource that is busy for less of a layer's time than this is not what bounds it.
_BOUNDING_SHARE = 0.5
_SATURATED_SHARE = 0.9
_POOR_SHARE = 0.5
_NOTABLE_SHARE = 0.25
WIDENING_BOUNDS_IT = "Its products wait while narrow weights or a narrow cache are widened."


@dataclass(frozen=True)
class Layer:
    name: str
    subgraph: int
    ops: list[str]
    cycles: int
    matrix_cycles: int
    vector_cycles: int
    macs: int
    format: str | None
    dram_bytes: int
    gsram_bytes: int
    interconnect_bytes: int
    interconnect_cycles: int
    memory_bytes: dict[str, int]
    energy_joules: float
    bound: str
    reason: str | None  # why it is far from the peak, where the hardware has one
    least_cycles: int  # its MACs at peak, its own DRAM traffic, vector passes or exchanges
    start: int
    end: int  # other layers of its group run in between
    kernel_runs: int
    cores: int
    shapes: dict[str, list[list[int]]]
    group: str | None
    tiles: list[TiledAxis]
    operands: list[PlacedOperand]
    resident_bytes: int

    def cycles_at_peak(self, chip: Chip) -> float:
        return chip.cycles_at_peak({self.format: self.macs} if self.format else {})

    def to_dict(self) -> dict[str, Any]:
        """As `dataclasses.asdict` gives it, which is too slow for a deep model."""
        return vars(self) | {
            "ops": list(self.ops),
            "memory_bytes": dict(self.memory_bytes),
            "shapes": {role: list(map(list, shapes)) for role, shapes in self.shapes.items()},
            "tiles": [vars(axis).copy() for axis in self.tiles],
            "operands": [vars(operand).copy() for operand in self.operands],
        }


def layers_of(
    timing: Timing, outline: Outline | None, subgraph: int, origin: int, clock_hz: float
) -> Iterator[Layer]:
    """A layer can take several kernels, as a softmax over long rows does."""
    numbers: dict[str, list[int]] = defaultdict(list)
    ends = origin + timing.durations.cumsum()
    first_runs = np.unique(timing.entries, return_index=True)[1]
    for number in np.argsort(first_runs).tolist():
        numbers[timing.kernels[number].layer].append(number)
    starts = (ends - timing.durations)[first_runs].tolist()
    last_ends = ends[::-1][np.unique(timing.entries[::-1], return_index=True)[1]].tolist()
    later_launches = timing.cycles - timing.cycles // timing.launches
    works: dict[Hashable, _Work] = {}  # the turns of a block do the same
    for name, own in numbers.items():
        kernels = [timing.kernels[number] for number in own]
        key = tuple((id(kernel.usage), id(kernel.macs), kernel.ops) for kernel in kernels)
        if key not in works:
            works[key] = _work_of(kernels, timing.chip)
        span = range(starts[own[0]], max(last_ends[number] for number in own) + later_launches)
        described = outline.layers.get(name) if outline else None
        cycles = sum(kernel.cycles for kernel in kernels)
        static_joules = timing.chip.static_watts * cycles / clock_hz
        work = works[key]
        bound = _bound(work, cycles)
        yield Layer(
            name=name,
            subgraph=subgraph,
            cycles=cycles,
            energy_joules=work.switching_joules + static_joules,
            bound=bound,
            reason=_reason(work, bound, timing.chip),
            least_cycles=min(work.least_cycles, cycles),
            start=span.start,
            end=span.stop,
            **work.figures,
            **vars(described or LayerOutline()),
        )


class _Work(NamedTuple):
    """What a layer does, however long it has to wait."""

    figures: dict[str, Any]  # the fields of its row
    dram_cycles: int
    widening_cycles: int
    cycles_at_peak: float
    least_cycles: int
    switching_joules: float


def _work_of(kernels: Sequence[KernelTiming], chip: Chip) -> _Work:
    def total(name: str) -> int:
        return sum(kernel.runs * getattr(kernel.usage, name) for kernel in kernels)

    macs = sum((kernel.macs for kernel in kernels), Counter())
    sums = ("matrix_cycles", "vector_cycles", "dram_bytes", "gsram_bytes")
    exchanged = ("interconnect_bytes", "interconnect_cycles")
    figures = {name: total(name) for name in sums + exchanged} | {
        "ops": list(dict.fromkeys(op for kernel in kernels for op in kernel.ops)),
        "macs": macs.total(),
        "format": next(iter(macs), None),
        "memory_bytes": {m: max(k.memory_used[m] for k in kernels) for m in kernels[0].memory_used},
        "kernel_runs": sum(kernel.runs for kernel in kernels),
        "cores": max(kernel.cores for kernel in kernels),
    }
    at_peak = chip.cycles_at_peak(macs)
    least = max(at_peak, total("dram_bytes") / chip.dram.bytes_per_cycle)
    least = max(least, total("vector_cycles"), total("interconnect_cycles"))
    joules = switching_joules(kernels, chip)
    return _Work(
        figures, total("dram_cycles"), total("widening_cycles"), at_peak, math.ceil(least), joules
    )


def _bound(work: _Work, cycles: int) -> str:
    busy = {
        "latency": cycles * _BOUNDING_SHARE,
        "matrix": work.figures["matrix_cycles"],
        "vector": work.figures["vector_cycles"],
        "dram": work.dram_cycles,
        "interconnect": work.figures["interconnect_cycles"],
    }
    if work.dram_cycles > max(_SATURATED_SHARE * cycles, work.cycles_at_peak):
        # The array is busy too, but only since its tiles were shaped to spare DRAM.
        del busy["matrix"]
    return max(busy, key=busy.__getitem__)


def _reason(work: _Work, bound: str, chip: Chip) -> str | None:
    figures = work.figures
    cores = figures["cores"]
    # Widening and the products take turns in one queue.
    in_turns = work.widening_cycles + figures["matrix_cycles"]
    is_notable = work.widening_cycles > _NOTABLE_SHARE * in_turns
    if bound != "latency" and is_notable and in_turns > work.dram_cycles:
        return WIDENING_BOUNDS_IT
    if bound == "interconnect":
        rate = chip.interconnect.bytes_per_second / chip.clock_hz
        share = figures["interconnect_bytes"] / rate / figures["interconnect_cycles"]
        words = f"Its messages are short or go between servers, and so use {share:.0%} of the link."
        return words if share < _POOR_SHARE else None
    if bound == "dram":
        share = figures["dram_bytes"] / chip.dram.bytes_per_cycle / work.dram_cycles
        words = f"Its copies are short, so DRAM gives {share:.0%} of its bandwidth."
        return words if share < _POOR_SHARE else None
    if bound == "matrix":
        share = work.cycles_at_peak * chip.cores / cores / figures["matrix_cycles"]
        if share < _POOR_SHARE:
            return f"The array is mostly empty, filling or draining: {share:.1%} of it is at work."
    if bound == "vector" and figures["macs"]:
        if figures["matrix_cycles"]:
            return "The vector unit's passes take longer than its products."
        return "It would leave the array mostly empty, so the vector unit does its MACs."
    if cores < _POOR_SHARE * chip.cores:
        return f"Only {cores} of {chip.cores} cores have work."
    return None
