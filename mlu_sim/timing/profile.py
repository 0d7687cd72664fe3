"""Times a program, and sums up each kernel."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mlu_sim import isa
from mlu_sim.dtypes import Array
from mlu_sim.isa.index import Ints, ceil_div
from mlu_sim.isa.operands import DRAM, GSRAM, LOCAL_MEMORIES, SCRATCH_MEMORIES
from mlu_sim.timing import costs
from mlu_sim.timing.demands import demand_of
from mlu_sim.timing.queues import Stream, play
from mlu_sim.trace import NOTHING, Site, Trace, covered
from mlu_sim.verifier import Verified


@dataclass
class KernelTiming:
    layer: str
    ops: tuple[str, ...]
    cycles: int = 0  # from the end of the kernel before to the end of this one
    matrix_cycles: int = 0  # of the busiest core, as is the next
    vector_cycles: int = 0
    macs: Counter[str] = field(default_factory=Counter)
    vector_steps: int = 0
    dram_bytes: int = 0
    gsram_bytes: int = 0
    local_bytes: int = 0
    memory_used: dict[str, int] = field(default_factory=dict)


class Activity(NamedTuple):
    """The instances of one instruction in time."""

    layer: str
    mnemonic: str
    queue: isa.Queue
    cores: Array
    starts: Array
    ends: Array


@dataclass(frozen=True)
class Timing:
    kernels: tuple[KernelTiming, ...]
    verified: Verified

    @property
    def cycles(self) -> int:
        return sum(kernel.cycles for kernel in self.kernels)

    def activities(self) -> Iterator[Activity]:
        """When each instruction held its queue. This is large, so it is played anew, not kept."""
        traces = self.verified.traces
        if not traces:
            return
        stream, _ = _stream(traces)
        starts, ends, _ = play(stream, self.verified.program.chip.clusters)
        first_row = 0
        for trace in traces:
            for site in trace.work:
                steps, cores = _performed(trace, site, *site.scope.instances)
                rows = first_row + site.position + steps
                cells = stream.first_cell[rows] + cores
                mnemonic = type(site.work).__name__.lower()
                span = starts[cells], ends[cells] - stream.latency[rows]
                yield Activity(trace.kernel.layer, mnemonic, isa.queue_of(site.work), cores, *span)
            first_row += trace.length


def measure(verified: Verified) -> Timing:
    traces = verified.traces
    if not traces:
        return Timing((), verified)
    stream, kernels = _stream(traces)
    _, _, finish = play(stream, verified.program.chip.clusters)
    for kernel, cycles in zip(kernels, np.diff(finish, prepend=0), strict=True):
        kernel.cycles = int(cycles)
    return Timing(tuple(kernels), verified)


def cycles_alone(trace: Trace) -> int:
    """The cycles of one well-formed kernel on an idle chip."""
    return int(play(_stream([trace])[0], trace.chip.clusters)[2][0])


def _performed(trace: Trace, site: Site, *values: Ints) -> list[Ints]:
    """The values at the instances that do the work."""
    chosen = trace.performed(site)
    return [v if chosen is True or np.ndim(v) == 0 else v[chosen] for v in values]


def _stream(traces: Sequence[Trace]) -> tuple[Stream, list[KernelTiming]]:
    chip = traces[0].chip
    lengths = np.array([trace.length for trace in traces])
    cores = np.array([trace.kernel.cores for trace in traces])
    kernel = np.repeat(np.arange(len(traces)), lengths)
    first_rows = np.cumsum(lengths) - lengths
    widths = cores[kernel]
    queue = np.concatenate([trace.queues for trace in traces])
    awaited = np.concatenate([trace.awaited for trace in traces])
    following = np.empty_like(queue)
    heads = []
    for number in range(len(isa.QUEUES)):
        rows = np.append(np.flatnonzero(queue == number), len(queue))
        following[rows[:-1]] = rows[1:]
        heads.append(rows[0])
    by_cluster = queue == isa.QUEUES.index("fetch")
    lanes = np.where(by_cluster, ceil_div(widths, chip.cores_per_cluster), widths)
    stream = Stream(
        kernel=kernel,
        queue=queue,
        following=following,
        awaited=np.where(awaited > NOTHING, awaited + first_rows[kernel], awaited),
        channel=np.zeros_like(queue),
        latency=np.zeros_like(queue),
        first_cell=np.cumsum(widths) - widths,
        busy=np.zeros(widths.sum(), np.int64),
        service=np.zeros(widths.sum(), np.int64),
        cores=cores,
        cells=np.add.reduceat(lanes, first_rows),
        first_row=np.array(heads),
        cluster_size=chip.cores_per_cluster,
        barrier_cycles=chip.barrier_cycles,
    )
    return stream, [_enter_kernel(stream, *pair) for pair in zip(traces, first_rows, strict=True)]


def _enter_kernel(stream: Stream, trace: Trace, first_row: int) -> KernelTiming:
    """Write a kernel's costs into the stream, and return their sums."""
    chip = trace.chip
    total = KernelTiming(trace.kernel.layer, trace.kernel.ops)
    matrix, vector = np.zeros((2, trace.kernel.cores), np.int64)
    for site in trace.work:
        demand = demand_of(site.work, site.scope, chip)
        steps, cores, busy, moved, local = _performed(
            trace,
            site,
            *site.scope.instances,
            demand.busy,
            demand.channel_bytes,
            demand.local_bytes,
        )
        rows = first_row + site.position + steps
        cells = stream.first_cell[rows] + cores
        stream.busy[cells] = busy
        stream.latency[rows] = demand.latency
        total.local_bytes += _total(local, len(cells))
        if demand.channel:
            bandwidth = costs.channel_bandwidth(chip, demand.channel)
            stream.channel[rows] = SCRATCH_MEMORIES.index(demand.channel)
            stream.service[cells] = costs.cycles_at(moved, bandwidth)
            total.dram_bytes += _total(moved, len(cells)) * (demand.channel == DRAM)
            total.gsram_bytes += _total(moved, len(cells)) * (demand.channel == GSRAM)
        else:
            np.add.at(matrix, cores, demand.matrix_cycles)
            np.add.at(vector, cores, demand.vector_cycles)
            total.vector_steps += _total(demand.vector_steps, len(cells))
        if demand.number_format:
            total.macs[demand.number_format] += _total(demand.macs, len(cells))
    total.matrix_cycles, total.vector_cycles = int(matrix.max()), int(vector.max())
    total.memory_used = _memory_used(trace)
    return total


def _total(values: Ints, count: int) -> int:
    return int(values) * count if np.ndim(values) == 0 else int(values.sum())


def _memory_used(trace: Trace) -> dict[str, int]:
    """The bytes that the kernel's tiles cover in each memory."""
    hulls = [site.scope.hull(out) for site in trace.work if (out := isa.tile_written(site.work))]
    return {m: sum(r.end - r.start for r in covered(hulls, m)) for m in LOCAL_MEMORIES}
