"""The chip's queues and channels, one cycle at a time, as docs/timing.md describes them.

Only the cost of a single instruction is shared with the fast model.
"""

import functools
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mlu_sim import isa
from mlu_sim.chip import Chip
from mlu_sim.isa.program import Kernel, Program
from mlu_sim.reference.unrolling import Variables, issues_of, kernels_in_turn
from mlu_sim.timing.demands import Demand, demand_of, demand_of_exchange, reading_cycles, row_place
from mlu_sim.trace import Scope


class _Lane(NamedTuple):
    """One queue of one core. Among copies that start together, the lower lane is served first."""

    core: int
    queue: int


@dataclass
class _Ticket:
    """One instruction on one core, with the cycles that it still needs."""

    kernel: int
    instruction: isa.Instruction
    port_cycles: int = 0
    channel_cycles: int = 0
    turn_cycles: int = 0
    latency: int = 0
    channel: str | None = None
    signals: list["_Ticket"] = field(default_factory=list)  # that it waits for
    finished: bool = False

    @property
    def writes(self) -> bool:
        return isinstance(self.instruction, isa.Store)

    @property
    def holds_its_queue(self) -> bool:
        return bool(self.port_cycles or self.channel_cycles)


def _tickets(
    kernel: int, instruction: isa.Instruction, cores: Mapping[int, Variables | None], chip: Chip
) -> dict[int, _Ticket]:
    """One step of a kernel, on each of the cores."""
    tickets = {core: _Ticket(kernel, instruction) for core in cores}
    if isinstance(instruction, isa.Sync):
        return tickets
    if isinstance(instruction, isa.Exchange):
        return {0: _priced(kernel, instruction, demand_of_exchange(instruction, chip))}
    busy = {core: Scope(None, np.ones(1, bool), own) for core, own in cores.items() if own}
    places = {core: row_place(instruction, scope, chip) for core, scope in busy.items()}
    starts_by_row = Counter(place.row for place in set(places.values()) if place)
    for core, scope in busy.items():
        place = places[core]
        sharers = starts_by_row[place.row] if place else 1
        cost = demand_of(instruction, scope, chip, functools.partial(int, sharers))
        tickets[core] = _priced(kernel, instruction, cost)
    return tickets


def _priced(kernel: int, instruction: isa.Instruction, cost: Demand) -> _Ticket:
    return _Ticket(
        kernel,
        instruction,
        port_cycles=int(cost.busy),
        channel_cycles=int(cost.service.cycles),
        turn_cycles=int(cost.service.turn_cycles),
        latency=cost.latency,
        channel=cost.channel,
    )


def _enqueue(
    number: int, kernel: Kernel, program: Program, lanes: dict[_Lane, deque[_Ticket]]
) -> None:
    chip = program.chip
    signals: dict[str, list[dict[int, _Ticket]]] = defaultdict(list)  # by event, turn and core
    waits: Counter[str] = Counter()
    for instruction, cores in issues_of(kernel, program.arguments):
        queue = isa.queue_of(instruction)
        owners = range(0, kernel.cores, chip.cores_per_cluster if queue == "fetch" else 1)
        step = _tickets(number, instruction, dict(enumerate(cores)), chip)
        tickets = {core: step[core] for core in owners}
        for core, ticket in tickets.items():
            lanes[_Lane(core, isa.QUEUES.index(queue))].append(ticket)
        if isinstance(instruction, isa.Signal):
            signals[instruction.event].append(tickets)
        if isinstance(instruction, isa.Wait):
            turn = waits[instruction.event] - instruction.credit
            waits[instruction.event] += 1
            if turn >= 0:
                _connect(signals[instruction.event][turn], tickets, chip)


def _connect(signals: dict[int, _Ticket], waits: dict[int, _Ticket], chip: Chip) -> None:
    """A core hears its own signals. A fetch queue hears, and is heard by, its whole cluster."""
    queues = {isa.queue_of(side[0].instruction) for side in (signals, waits)}
    reach = chip.cores_per_cluster if "fetch" in queues else 1
    for core, wait in waits.items():
        wait.signals = [signal for own, signal in signals.items() if own // reach == core // reach]


class PlainClock:
    def __init__(self, program: Program, entries: Iterable[tuple[int, ...]] = ()) -> None:
        """`entries` are what a run has found in the tables, in order."""
        self._chip = program.chip
        self._now = program.chip.launch_cycles
        self._waiting: dict[_Lane, deque[_Ticket]] = defaultdict(deque)
        self._reading_cycles: list[int] = []
        found = iter(entries)
        for number, (kernel, _) in enumerate(kernels_in_turn(program)):
            if kernel.table:
                kernel = kernel.with_entries(next(found, kernel.table.assumed))
            self._reading_cycles.append(reading_cycles(kernel.table, self._chip))
            _enqueue(number, kernel, program, self._waiting)
        self._started = {lane: deque[_Ticket]() for lane in self._waiting}
        self._channels: dict[str | None, deque[_Ticket]] = defaultdict(deque)
        self._unfinished = Counter(t.kernel for lane in self._waiting.values() for t in lane)
        self._kernel_ends: list[int] = []

    def run(self) -> list[int]:
        """The cycle at which each kernel ends."""
        while True:
            requests: dict[_Lane, _Ticket] = {}
            while self._settle(requests):
                pass
            if not self._unfinished:
                return self._kernel_ends
            for _, ticket in sorted(requests.items()):
                self._line_up(ticket)
            self._tick()

    def _line_up(self, ticket: _Ticket) -> None:
        line = self._channels[ticket.channel]
        if line and line[-1].writes != ticket.writes:
            ticket.channel_cycles += ticket.turn_cycles
        line.append(ticket)

    def _settle(self, requests: dict[_Lane, _Ticket]) -> bool:
        """Do whatever takes no time, and say whether anything happened."""
        happened = False
        for lane, started in self._started.items():
            while started and not (started[0].holds_its_queue or started[0].latency):
                started[0].finished = happened = True
                self._unfinished[started.popleft().kernel] -= 1
            waiting = self._waiting[lane]
            free = not any(ticket.holds_its_queue for ticket in started)
            if free and waiting and self._may_start(waiting[0]):
                started.append(waiting.popleft())
                if started[-1].channel_cycles:
                    requests[lane] = started[-1]
                happened = True
        while self._unfinished.get(len(self._kernel_ends)) == 0:
            del self._unfinished[len(self._kernel_ends)]
            self._kernel_ends.append(self._now)
            happened = True
        return happened

    def _may_start(self, ticket: _Ticket) -> bool:
        ended = len(self._kernel_ends)
        if isinstance(ticket.instruction, isa.Barrier):
            if ended < ticket.kernel:
                return False
            opening = self._chip.launch_cycles
            if ticket.kernel:
                opening = self._kernel_ends[ticket.kernel - 1] + self._chip.barrier_cycles
            return self._now >= opening + self._reading_cycles[ticket.kernel]
        two_in_flight = ended >= ticket.kernel - 1
        return two_in_flight and all(signal.finished for signal in ticket.signals)

    def _tick(self) -> None:
        self._now += 1
        for ticket in (ticket for started in self._started.values() for ticket in started):
            if ticket.latency and not ticket.holds_its_queue:
                ticket.latency -= 1
            ticket.port_cycles = max(ticket.port_cycles - 1, 0)
        for line in filter(None, self._channels.values()):
            line[0].channel_cycles -= 1
            if not line[0].channel_cycles:
                line.popleft()
