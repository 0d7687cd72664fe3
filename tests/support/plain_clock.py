"""The chip's queues and channels, one cycle at a time, as docs/timing.md describes them.

Only the cost of a single instruction comes from the simulator.
"""

import math
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

import numpy as np

from mlu_sim import isa
from mlu_sim.timing.costs import channel_bandwidth
from mlu_sim.timing.demands import demand_of
from mlu_sim.trace import Scope
from support.plain_machine import steps_of


@dataclass
class Ticket:
    kernel: int
    instruction: object
    port: int = 0  # cycles left, as are the next two
    channel_time: int = 0
    latency: int = 0
    channel: str | None = None
    needs: list = field(default_factory=list)  # the signals that it waits for
    finished: bool = False


def tickets_by_queue(program):
    chip, queues = program.chip, defaultdict(deque)
    for number, kernel in enumerate(program.kernels):
        signals, waits = defaultdict(list), Counter()
        for instruction, cores in steps_of(kernel):
            queue, tickets = isa.queue_of(instruction), {}
            for core in range(0, kernel.cores, chip.cores_per_cluster if queue == "fetch" else 1):
                tickets[core] = make_ticket(number, instruction, cores[core], chip)
                queues[core, isa.QUEUES.index(queue)].append(tickets[core])
            if isinstance(instruction, isa.Signal):
                signals[instruction.event].append((queue, tickets))
            if isinstance(instruction, isa.Wait):
                turn = waits[instruction.event] - instruction.credit
                waits[instruction.event] += 1
                for core, ticket in tickets.items() if turn >= 0 else ():
                    sender, sent = signals[instruction.event][turn]
                    reach = chip.cores_per_cluster if "fetch" in (sender, queue) else 1
                    ticket.needs = [
                        t for other, t in sent.items() if other // reach == core // reach
                    ]
    return dict(sorted(queues.items()))


def make_ticket(kernel, instruction, variables, chip):
    if variables is None or isinstance(instruction, isa.Sync):
        return Ticket(kernel, instruction)
    cost = demand_of(instruction, Scope(None, np.ones(1, bool), variables), chip)
    time = (
        math.ceil(cost.channel_bytes / channel_bandwidth(chip, cost.channel)) if cost.channel else 0
    )
    return Ticket(kernel, instruction, int(cost.busy), time, cost.latency, cost.channel)


class PlainClock:
    def __init__(self, program):
        self.chip, self.waiting = program.chip, tickets_by_queue(program)
        self.in_flight = {lane: deque() for lane in self.waiting}
        self.channels = defaultdict(deque)
        self.unfinished = Counter(t.kernel for tickets in self.waiting.values() for t in tickets)
        self.kernel_count, self.kernel_ends, self.now = len(program.kernels), [], 0

    def run(self):
        """The cycle at which each kernel ends."""
        while True:
            requests = []
            while self.settle(requests):
                pass
            if len(self.kernel_ends) == self.kernel_count:
                return self.kernel_ends
            for _, ticket in sorted(requests, key=lambda request: request[0]):
                self.channels[ticket.channel].append(ticket)
            self.tick()

    def settle(self, requests):
        """Whatever takes no time. Returns whether anything happened."""
        happened = False
        for lane, flying in self.in_flight.items():
            while flying and not (flying[0].port or flying[0].channel_time or flying[0].latency):
                flying[0].finished = happened = True
                self.unfinished[flying.popleft().kernel] -= 1
            free = not any(ticket.port or ticket.channel_time for ticket in flying)
            if free and self.waiting[lane] and self.may_start(self.waiting[lane][0]):
                flying.append(self.waiting[lane].popleft())
                requests += [(lane, flying[-1])] if flying[-1].channel_time else []
                happened = True
        while (
            len(self.kernel_ends) < self.kernel_count and not self.unfinished[len(self.kernel_ends)]
        ):
            self.kernel_ends.append(self.now)
            happened = True
        return happened

    def may_start(self, ticket):
        if isinstance(ticket.instruction, isa.Barrier) and ticket.kernel:
            ends = self.kernel_ends[ticket.kernel - 1 : ticket.kernel]
            return ends and self.now >= ends[0] + self.chip.barrier_cycles
        return len(self.kernel_ends) >= ticket.kernel - 1 and all(t.finished for t in ticket.needs)

    def tick(self):
        self.now += 1
        for ticket in (ticket for flying in self.in_flight.values() for ticket in flying):
            if ticket.latency and not (ticket.port or ticket.channel_time):
                ticket.latency -= 1
            ticket.port = max(ticket.port - 1, 0)
        for line in filter(None, self.channels.values()):
            line[0].channel_time -= 1
            if not line[0].channel_time:
                line.popleft()
