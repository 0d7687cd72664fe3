"""Plays requests through the scheduler and the cards, from one step to the next."""

import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lite_mlu.language.serving.cache import Cache, Room
from lite_mlu.language.serving.costs import Decoding, StepCosts
from lite_mlu.language.serving.requests import Request
from lite_mlu.language.serving.scheduler import Batch, Limits, Progress, Scheduler
from mlu_sim.chip.description import Engine
from mlu_sim.dtypes import Array

_LONGEST_STRETCH = 64  # steps that are priced together, at the context in their middle


class Speculation(NamedTuple):
    tokens: int = 0  # that are proposed for each step
    acceptance: float = 0  # of each, if those before it were accepted
    draft: StepCosts | None = None  # without one, proposing takes no time


NO_SPECULATION = Speculation()


@dataclass(frozen=True)
class Server:
    costs: StepCosts
    room: Room
    limits: Limits
    engine: Engine
    speculation: Speculation


class Moment(NamedTuple):
    seconds: float
    running: int
    waiting: int
    cache_bytes: float


@dataclass
class Log:
    requests: list[Progress]  # in the order given
    moments: list[Moment] = field(default_factory=list)
    gaps: Counter[float] = field(default_factory=Counter)  # seconds between two tokens: how often
    steps: int = 0
    switching_joules: float = 0
    reused_tokens: int = 0


class _InFlight(NamedTuple):
    batch: Batch
    steps: int
    start: float
    end: float


def play(server: Server, requests: Sequence[Request], concurrency: int | None) -> Log:
    return _Player(server, requests, concurrency or math.inf).run()


class _Player:
    def __init__(self, server: Server, requests: Sequence[Request], concurrency: float) -> None:
        self.server, self.concurrency = server, concurrency
        self.log = Log([Progress(request) for request in requests])
        self.coming = deque(sorted(self.log.requests, key=lambda own: own.request.arrival_s))
        self.scheduler = Scheduler(server.limits, Cache(server.room))
        self.in_flight: deque[_InFlight] = deque()
        self.now = self.coming[0].request.arrival_s
        self.free = [self.now] * server.limits.stages  # when each stage is
        self.host_free = self.now
        self.random = np.random.default_rng(0)

    @property
    def _under_way(self) -> int:
        return len(self.scheduler.running) + len(self.scheduler.waiting)

    @property
    def _next_arrival(self) -> float:
        is_open = self.coming and self._under_way < self.concurrency
        return self.coming[0].request.arrival_s if is_open else math.inf

    def run(self) -> Log:
        stages = self.server.limits.stages
        while self.coming or self._under_way:
            self._let_in()
            if len(self.in_flight) < stages and (batch := self.scheduler.next_batch()):
                self._launch(batch)
            elif self.in_flight and self.in_flight[0].end <= self._next_arrival:
                self._land(self.in_flight.popleft())
            elif self._next_arrival < math.inf:
                self.now = self._next_arrival
        self.log.reused_tokens = self.scheduler.reused_tokens
        return self.log

    def _let_in(self) -> None:
        while self._next_arrival <= self.now:
            own = self.coming.popleft()
            own.start_s = self.now
            self.scheduler.waiting.append(own)

    def _note(self) -> None:
        own = self.scheduler
        self.log.moments.append(
            Moment(self.now, len(own.running), len(own.waiting), own.cache.used)
        )

    def _cost(self, batch: Batch, ahead: float = 0) -> Array:
        decoding, (proposed, _, draft) = batch.summary(ahead), self.server.speculation
        cost = self.server.costs.of(decoding, batch.chunks)
        if draft is None:
            return cost
        one_token = Decoding(decoding.batch, 1, decoding.past)
        drafting = draft.of(one_token, batch.chunks)
        if decoding.batch:
            drafting = drafting + (proposed - 1) * draft.of(one_token)
        return np.asarray(cost + np.pad(drafting, (len(cost) - len(drafting), 0)))

    def _launch(self, batch: Batch) -> None:
        engine, cost = self.server.engine, self._cost(batch)
        on_host = engine.request_seconds * len(batch)
        steps = self._steps_alike(
            batch, engine.step_seconds + max(cost[0] / engine.efficiency, on_host)
        )
        if steps > 1:
            cost = self._cost(batch, ahead=(steps - 1) / 2)
        end = max(self.now, self.host_free) + steps * engine.step_seconds
        self.host_free = end + steps * on_host
        for stage, seconds in enumerate((cost[:-1] / engine.efficiency).tolist()):
            self.free[stage] = end = max(end, self.free[stage]) + steps * seconds
        self.in_flight.append(_InFlight(batch, steps, self.now, max(end, self.host_free)))
        self.log.steps += steps
        self.log.switching_joules += steps * float(cost[-1])
        self._note()

    def _steps_alike(self, batch: Batch, seconds: float) -> int:
        """How often the batch repeats until a request comes or ends. They get the room for that."""
        limits, scheduler = self.server.limits, self.scheduler
        if batch.prompts or limits.stages > 1 or limits.new > 1:
            return 1
        left = min(own.request.output_tokens - own.generated for own in batch.decoding)
        steps = int(max(min(left, (self._next_arrival - self.now) / seconds, _LONGEST_STRETCH), 1))
        if scheduler.cache.used + scheduler.lacking(batch, steps) > self.server.room.capacity:
            return 1
        for own in batch.decoding:
            scheduler.grow(own, steps)
        return steps

    def _land(self, flight: _InFlight) -> None:
        self.now = flight.end
        each = (flight.end - flight.start) / flight.steps
        for own in flight.batch.decoding:
            count = min(flight.steps + self._accepted(), own.request.output_tokens - own.generated)
            self.log.gaps[each] += flight.steps - 1
            self.log.gaps[flight.start + each - own.last_token_s] += 1
            self.log.gaps[0.0] += count - flight.steps
            own.computed += count
            self._give(own, count)
        for own in flight.batch.prompts:
            own.is_in_flight = False
            if own.computed < own.known:
                continue
            if own.generated:
                self.log.gaps[self.now - own.last_token_s] += 1
            else:
                own.first_token_s = self.now
            self._give(own, 1)
        self._note()

    def _accepted(self) -> int:
        proposed, acceptance, _ = self.server.speculation
        if not proposed or acceptance == 1:
            return proposed
        return min(int(self.random.geometric(1 - acceptance)) - 1, proposed)

    def _give(self, own: Progress, count: int) -> None:
        own.generated += count
        own.last_token_s, own.is_in_flight = self.now, False
        if own.generated == own.request.output_tokens:
            self.scheduler.release(own)
