"""What each step of a kernel costs on each core, and the sums."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from mlu_sim import isa
from mlu_sim.chip import Chip
from mlu_sim.dtypes import Array
from mlu_sim.isa.index import Ints
from mlu_sim.isa.operands import DRAM, LOCAL_MEMORIES, SCRATCH_MEMORIES
from mlu_sim.timing.demands import demand_of, row_place
from mlu_sim.trace import Site, Trace, covered


@dataclass
class Usage:
    """What one run of a kernel takes of the chip."""

    matrix_cycles: int = 0  # of the busiest core, as is the next
    vector_cycles: int = 0
    macs: Counter[str] = field(default_factory=Counter)
    vector_steps: int = 0
    dram_bytes: int = 0
    dram_cycles: int = 0  # without its turns between reads and writes
    gsram_bytes: int = 0
    local_bytes: int = 0


class Prices:
    def __init__(self, trace: Trace, chip: Chip) -> None:
        self.trace, self.chip = trace, chip
        self.usage = Usage()
        self.copied: dict[int, int] = {}  # by the number of each copy: its bytes, without padding
        self.channel = np.zeros(trace.length, np.int64)
        self.latency = np.zeros(trace.length, np.int64)
        self.busy = np.zeros((trace.length, trace.kernel.cores), np.int64)
        self.service = np.zeros_like(self.busy)
        self.turn = np.zeros_like(self.busy)
        # By cell of an abridged kernel: how many instances that are left out it stands for.
        self.left_out = np.zeros_like(self.busy) if trace.is_abridged else None
        if self.left_out is not None:
            for site in (site for site in trace.sites if site.scope.weights is not None):
                steps, cores = site.scope.instances
                self.left_out[steps + site.position, cores] = site.scope.instance_weights - 1
        self._matrix = np.zeros(trace.kernel.cores, np.int64)
        self._vector = np.zeros(trace.kernel.cores, np.int64)
        for site in trace.work:
            self._enter(site, trace)
        self.usage.matrix_cycles = int(self._matrix.max())
        self.usage.vector_cycles = int(self._vector.max())

    def _enter(self, site: Site, trace: Trace) -> None:
        usage = self.usage
        demand = demand_of(site.work, site.scope, self.chip, lambda: _row_sharers(site, self.chip))
        steps, cores = performers(trace, site)
        cells = steps * trace.kernel.cores + cores
        chosen = trace.performed(site)

        def each(values: Ints) -> Ints:
            return values if chosen is True or not _varies(values) else values[chosen]

        weights = site.scope.instance_weights

        def total(values: Ints) -> int:
            values = values * weights
            return int(each(values).sum()) if _varies(values) else int(values) * len(cores)

        self.busy.put(cells, each(demand.busy))
        self.latency[steps] = demand.latency
        usage.local_bytes += total(demand.local_bytes)
        if demand.channel:
            self.copied[site.number] = total(demand.wanted_bytes)
            self.channel[steps] = SCRATCH_MEMORIES.index(demand.channel)
            self.service.put(cells, each(demand.service.cycles))
            self.turn.put(cells, each(demand.service.turn_cycles))
            if demand.channel == DRAM:
                usage.dram_bytes += total(demand.service.bytes)
                usage.dram_cycles += total(demand.service.cycles)
            else:
                usage.gsram_bytes += total(demand.service.bytes)
        elif isa.queue_of(site.work) == "compute":
            np.add.at(self._matrix, cores, demand.matrix_cycles * weights)
            np.add.at(self._vector, cores, demand.vector_cycles * weights)
            usage.vector_steps += total(demand.vector_steps)
        if demand.number_format:
            usage.macs[demand.number_format] += total(demand.macs)


def _row_sharers(site: Site, chip: Chip) -> Ints:
    """For each instance, at how many places in its row of DRAM the copies of its step start."""
    place = row_place(site.work, site.scope, chip)
    if place is None or not _varies(place.byte):
        return 1
    steps, _ = site.scope.instances
    order = np.lexsort((place.byte, place.row, steps))
    ordered = np.stack([steps, *place])[:, order]
    changes = np.ones(ordered.shape, bool)
    changes[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    new_step, new_row, new_byte = changes
    opens = new_step | new_row
    openings = opens.cumsum() - 1
    sharers = np.empty_like(order)
    sharers[order] = np.bincount(openings, opens | new_byte)[openings]
    return sharers


def _varies(values: Ints) -> bool:
    return isinstance(values, np.ndarray) and values.ndim > 0


def performers(trace: Trace, site: Site) -> tuple[Array, Array]:
    """The step and the core of each instance that does the work."""
    first_steps, cores = site.scope.instances
    chosen = trace.performed(site)
    if chosen is True:
        return first_steps + site.position, cores
    return first_steps[chosen] + site.position, cores[chosen]


def memory_used(trace: Trace) -> dict[str, int]:
    """The bytes that the kernel's tiles cover in each memory."""
    hulls = [site.scope.hull(out) for site in trace.work if (out := isa.tile_written(site.work))]
    return {m: sum(r.end - r.start for r in covered(hulls, m)) for m in LOCAL_MEMORIES}
