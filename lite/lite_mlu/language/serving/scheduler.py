"""Chooses each step's work as vLLM does: running requests first, then waiting ones, in order."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from lite_mlu.language.serving.cache import BLOCK, Cache, Prefix
from lite_mlu.language.serving.costs import Chunk, Decoding
from lite_mlu.language.serving.requests import Request
from mlu_sim.isa.index import ceil_div


@dataclass(eq=False)
class Progress:
    request: Request
    start_s: float = 0  # from which its times count
    first_token_s: float = 0
    last_token_s: float = 0
    generated: int = 0
    computed: int = 0  # the tokens that are in the cache, or on their way there
    held: float = 0  # bytes, without a prefix that it shares
    prefix: Prefix | None = None
    is_in_flight: bool = False
    preemptions: int = 0

    @property
    def known(self) -> int:
        return self.request.input_tokens + self.generated

    @property
    def is_decoding(self) -> bool:
        return self.generated > 0 and self.computed == self.known - 1


@dataclass
class Batch:
    new: int  # tokens of each request that decodes
    decoding: list[Progress] = field(default_factory=list)
    prompts: list[Progress] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)  # of those

    def __len__(self) -> int:
        return len(self.decoding) + len(self.prompts)

    def summary(self, ahead: float = 0) -> Decoding:
        """So many steps `ahead`."""
        past = sum(own.computed for own in self.decoding) / max(len(self.decoding), 1)
        return Decoding(len(self.decoding), self.new, past + ahead)


class Limits(NamedTuple):
    max_batch: int
    max_step_tokens: int
    stages: int
    new: int  # tokens of a request in one step, with those that a draft proposes


class Scheduler:
    def __init__(self, limits: Limits, cache: Cache) -> None:
        self.limits, self.cache = limits, cache
        self.waiting: deque[Progress] = deque()
        self.running: list[Progress] = []
        self.reused_tokens = 0

    def next_batch(self) -> Batch:
        """In a pipeline it takes only its share of the requests, so that each stage gets some."""
        limits, batch = self.limits, Batch(self.limits.new)
        active = min(len(self.running) + len(self.waiting), limits.max_batch)
        most, budget = ceil_div(active, limits.stages), limits.max_step_tokens
        running = len(self.running)
        for own in self.running:  # which a preemption shortens
            if own.is_in_flight or len(batch) == most or budget <= 0:
                continue
            if not own.is_decoding:
                budget -= self._add_chunk(own, budget, batch)
            elif budget >= batch.new and self._make_room(own, batch.new):
                own.is_in_flight = True
                batch.decoding.append(own)
                budget -= batch.new
        has_preempted = len(self.running) < running
        while self.waiting and not has_preempted and budget > 0 and len(batch) < most:
            if len(self.running) == limits.max_batch or not self._admit(self.waiting[0]):
                break
            self.running.append(self.waiting.popleft())
            budget -= self._add_chunk(self.running[-1], budget, batch)
        return batch

    def _add_chunk(self, own: Progress, budget: int, batch: Batch) -> int:
        count = min(own.known - own.computed, budget)
        batch.prompts.append(own)
        batch.chunks.append(Chunk(own.computed, count))
        own.computed += count
        own.is_in_flight = True
        if own.prefix and own.computed >= own.prefix.tokens:
            own.prefix.is_ready = True
        return count

    def _size(self, prefix: Prefix | None, tokens: int) -> float:
        room = self.cache.room
        return room.fixed + room.for_tokens(tokens) - (prefix.size if prefix else 0)

    def _admit(self, own: Progress) -> bool:
        """It needs the room for all its prompt. Its last token is computed in any case."""
        request, cache = own.request, self.cache
        shared = min(request.prefix_tokens, request.input_tokens - 1) // BLOCK * BLOCK
        prefix = cache.prefixes.get(request.prefix) or Prefix(shared, cache.room.for_tokens(shared))
        can_share = 0 < prefix.tokens <= shared and (prefix.is_ready or not prefix.users)
        size = self._size(prefix if can_share else None, own.known)
        if not (cache.join(request.prefix, prefix, size) if can_share else cache.take(size)):
            return False
        own.held, own.prefix = size, prefix if can_share else None
        own.computed = prefix.tokens if can_share and prefix.is_ready else 0
        self.reused_tokens += own.computed
        return True

    def grow(self, own: Progress, tokens: int) -> bool:
        """Take the room for so many more."""
        lacking = self._size(own.prefix, own.computed + tokens) - own.held
        if lacking > 0 and not self.cache.take(lacking):
            return False
        own.held += max(lacking, 0)
        return True

    def lacking(self, batch: Batch, tokens: int) -> float:
        """The bytes for so many more tokens of each request that decodes."""
        sizes = (self._size(own.prefix, own.computed + tokens) for own in batch.decoding)
        return sum(sizes) - sum(own.held for own in batch.decoding)

    def _make_room(self, own: Progress, tokens: int) -> bool:
        """The latest requests lose their caches, and compute them again later."""
        while not self.grow(own, tokens):
            victim = next(other for other in reversed(self.running) if not other.is_in_flight)
            if victim is own and own is not self.running[-1]:
                return False  # a later one is in another stage, and gives way when it is back
            self.release(victim)
            victim.preemptions += 1
            self.waiting.appendleft(victim)
            if victim is own:
                return False
        return True

    def release(self, own: Progress) -> None:
        self.running.remove(own)
        self.cache.used -= own.held
        if own.prefix:
            self.cache.leave(own.request.prefix)
        own.held, own.prefix, own.computed = 0, None, 0
