"""What each step of a kernel costs on each core, and the sums."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from mlu_sim import isa
from mlu_sim.chip import Chip
from mlu_sim.dtypes import Array
from mlu_sim.isa.index import Ints
from mlu_sim.isa.operands import DRAM, LOCAL_MEMORIES, SCRATCH_MEMORIES
from mlu_sim.timing.demands import Demand, demand_of, demand_of_exchange, local_bytes, row_place
from mlu_sim.timing.queues import BUSY, FREE, SERVICE
from mlu_sim.trace import Site, Trace, covered

_NO_STEPS = np.zeros(0, np.int64)
_NO_DEMAND = Demand(busy=0)
_CHANNELS: dict[str | None, int] = {name: number for number, name in enumerate(SCRATCH_MEMORIES)}


@dataclass
class Usage:
    """What one run of a kernel takes of the chip."""

    matrix_cycles: int = 0  # of the busiest core, as are the next two
    vector_cycles: int = 0
    widening_cycles: int = 0
    macs: Counter[str] = field(default_factory=Counter)
    vector_steps: int = 0
    dram_bytes: int = 0
    dram_cycles: int = 0  # without its turns between reads and writes
    gsram_bytes: int = 0
    local_bytes: int = 0
    interconnect_bytes: int = 0
    interconnect_cycles: int = 0


class Prices:
    """A cell is a step on one core. Most steps only wait or signal, and have no costs."""

    def __init__(self, trace: Trace, chip: Chip) -> None:
        self.trace, self.chip = trace, chip
        self.shape = trace.length, trace.kernel.cores  # of its cells
        self.cell_count = trace.length * trace.kernel.cores
        self._demands = {site: demand_of_exchange(own, chip) for site, own in trace.exchanges}
        for site in trace.work:
            sharers = partial(_row_sharers, site, chip)
            self._demands[site] = demand_of(site.work, site.scope, chip, sharers)
        steps = [site.scope.first_steps.ravel() + site.position for site in self._demands]
        self.priced = np.concatenate([_NO_STEPS, *steps])  # the steps that have costs
        self.costs = np.zeros((3, len(self.priced), trace.kernel.cores), np.int64)
        self.busy, self.service = self.costs[BUSY], self.costs[SERVICE]
        first = 0
        for site, own in zip(self._demands, steps, strict=True):
            self._enter(site, self.costs[:, first : first + len(own)].reshape(3, -1))
            first += len(own)
        # By step, as are the next two.
        self.place = np.full(trace.length, FREE)  # among those that have costs
        self.place[self.priced] = np.arange(len(self.priced))
        demands = [self._demands.get(site, _NO_DEMAND) for site in trace.sites]
        self.latency = trace.by_step([own.latency for own in demands])
        self.channel = trace.by_step([_CHANNELS.get(own.channel, 0) for own in demands])

    def _enter(self, site: Site, costs: Array) -> None:
        """Its `costs` are by kind, and then by iteration and core, as its scope has them."""
        demand, scope = self._demands[site], site.scope
        present = slice(None) if scope.is_full else scope.active.ravel()
        chosen = self.trace.performed(site)
        figures = demand.busy, demand.service.cycles, demand.service.turn_cycles
        for kind, cycles in enumerate(figures):
            if isinstance(cycles, np.ndarray) or cycles:
                costs[kind][present] = cycles if chosen is True else cycles * chosen

    @cached_property
    def left_out(self) -> Array:
        """By step and core: for how many instances it stands that abridging has left out."""
        counts = np.zeros(self.shape, np.int64)
        for site in (site for site in self.trace.sites if site.scope.weights is not None):
            counts.put(_cells(site), site.scope.instance_weights - 1)
        return counts

    @cached_property
    def is_abridged_and_unfenced(self) -> bool:
        barriers = (isinstance(site.instruction, isa.Barrier) for site in self.trace.sites)
        return self.trace.is_abridged and not any(barriers)

    def _total(self, site: Site, values: Ints) -> int:
        chosen = self.trace.performed(site)
        values = values * site.scope.instance_weights
        if _varies(values):
            return int(_chosen(values, chosen).sum())
        return int(values) * len(_chosen(site.scope.cells, chosen))

    @cached_property
    def copied(self) -> dict[int, int]:
        """By the number of each copy: its bytes, without padding."""
        copies = ((site, demand) for site, demand in self._demands.items() if demand.channel)
        return {site.number: self._total(site, demand.wanted_bytes) for site, demand in copies}

    @cached_property
    def usage(self) -> Usage:
        usage = Usage()
        matrix, vector, widening = np.zeros((3, self.trace.kernel.cores), np.int64)
        for site, demand in self._demands.items():
            total = partial(self._total, site)
            if demand.channel == DRAM:
                usage.dram_bytes += total(demand.service.bytes)
                usage.dram_cycles += total(demand.service.cycles)
            elif demand.channel:
                usage.gsram_bytes += total(demand.service.bytes)
            elif site.queue == "compute":
                cores, weights = site.scope.instances[1], site.scope.instance_weights
                np.add.at(matrix, cores, demand.matrix_cycles * weights)
                np.add.at(vector, cores, demand.vector_cycles * weights)
                np.add.at(widening, cores, demand.widening_cycles * weights)
                usage.vector_steps += total(demand.vector_steps)
            if demand.sent_bytes:
                usage.interconnect_bytes += demand.sent_bytes
                usage.interconnect_cycles += demand.busy
            if demand.number_format:
                usage.macs[demand.number_format.name] += total(demand.macs)
        for site in self.trace.work:
            usage.local_bytes += self._total(site, local_bytes(site.work, site.scope))
        usage.matrix_cycles, usage.vector_cycles = int(matrix.max()), int(vector.max())
        usage.widening_cycles = int(widening.max())
        return usage

    @cached_property
    def memory_used(self) -> dict[str, int]:
        """The bytes that the kernel's tiles cover in each memory."""
        hulls = [use.hull for site in self.trace.work for use in site.uses if use.writes]
        return {m: sum(r.end - r.start for r in covered(hulls, m)) for m in LOCAL_MEMORIES}


def _cells(site: Site) -> Array:
    return np.asarray(site.scope.cells + site.position * site.scope.active.shape[-1])


def _chosen(values: Ints, chosen: Array | bool) -> Ints:
    return values if chosen is True or not _varies(values) else values[chosen]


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
