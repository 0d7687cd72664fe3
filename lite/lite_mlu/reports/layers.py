"""The row of a report for each layer."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mlu_bridges.outline import LayerOutline, Outline, PlacedOperand, TiledAxis
from mlu_sim.timing import Timing
from mlu_sim.timing.energy import switching_joules

# A resource that is busy for less of a layer's time than this is not what bounds it.
_BOUNDING_SHARE = 0.5
_SATURATED_SHARE = 0.9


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
    memory_bytes: dict[str, int]
    energy_joules: float
    bound: str
    least_cycles: int  # its MACs at peak, or its own DRAM traffic, or its vector unit's work
    start: int
    end: int  # other layers of its group run in between
    kernel_runs: int
    cores: int
    shapes: dict[str, list[list[int]]]
    group: str | None
    tiles: list[TiledAxis]
    operands: list[PlacedOperand]
    resident_bytes: int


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
    for name, own in numbers.items():
        span = range(starts[own[0]], max(last_ends[number] for number in own) + later_launches)
        described = outline.layers.get(name) if outline else None
        yield _layer(timing, own, described or LayerOutline(), subgraph, span, clock_hz)


def _layer(
    timing: Timing,
    numbers: Sequence[int],
    outline: LayerOutline,
    subgraph: int,
    span: range,
    clock_hz: float,
) -> Layer:
    chip = timing.chip
    kernels = [timing.kernels[number] for number in numbers]

    def total(name: str) -> int:
        return sum(kernel.runs * getattr(kernel.usage, name) for kernel in kernels)

    cycles = sum(kernel.cycles for kernel in kernels)
    macs = sum((kernel.macs for kernel in kernels), Counter())
    busy = {
        "latency": cycles * _BOUNDING_SHARE,
        "matrix": total("matrix_cycles"),
        "vector": total("vector_cycles"),
        "dram": total("dram_cycles"),
    }
    if busy["dram"] > max(_SATURATED_SHARE * cycles, chip.cycles_at_peak(macs)):
        # The array is busy too, but only since its tiles were shaped to spare DRAM.
        del busy["matrix"]
    at_peak = chip.cycles_at_peak(macs), total("dram_bytes") / chip.dram.bytes_per_cycle
    return Layer(
        name=kernels[0].layer,
        subgraph=subgraph,
        ops=list(dict.fromkeys(op for kernel in kernels for op in kernel.ops)),
        cycles=cycles,
        matrix_cycles=total("matrix_cycles"),
        vector_cycles=total("vector_cycles"),
        macs=macs.total(),
        format=next(iter(macs), None),
        dram_bytes=total("dram_bytes"),
        gsram_bytes=total("gsram_bytes"),
        memory_bytes={m: max(k.memory_used[m] for k in kernels) for m in kernels[0].memory_used},
        energy_joules=switching_joules(kernels, chip) + chip.static_watts * cycles / clock_hz,
        bound=max(busy, key=busy.__getitem__),
        least_cycles=min(math.ceil(max(*at_peak, busy["vector"])), cycles),
        start=span.start,
        end=span.stop,
        kernel_runs=sum(kernel.runs for kernel in kernels),
        cores=max(kernel.cores for kernel in kernels),
        **vars(outline),
    )
