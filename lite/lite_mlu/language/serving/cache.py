"""The cards' memory for keys and values, which is given out in blocks of tokens."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lite_mlu.language.generation.estimate import cache_bytes, decoder_of
from lite_mlu.language.serving.costs import Prompt

BLOCK = 16  # tokens


class Room(NamedTuple):
    """On the card that fills up first. A size is in bytes there."""

    capacity: float
    by_window: dict[float, float]  # of a token, in the layers that see so many
    fixed: float  # of a request's states

    @staticmethod
    def beside(steps: Sequence[Prompt]) -> "Room":
        """The largest step of the model, and of any draft."""
        (model, report, tokens), *drafts = steps
        whole = report.chip.dram.capacity_bytes or math.inf
        caching = [stage for stage in report.stages if stage.cache_bytes]
        free = {own: whole - own.dram_needed_bytes + own.cache_bytes for own in caching}
        fullest = min(caching, key=lambda own: (free[own] / own.cache_bytes, -own.cache_bytes))
        capacity, fixed, by_window = free[fullest], 0.0, Counter[float]()
        parts = [(model, fullest, tokens), *((own, r.stages[0], n) for own, r, n in drafts)]
        for own, stage, count in parts:
            decoder = decoder_of(own)
            states, shapes = cache_bytes(decoder, 1, 0), decoder.shapes(1, past=1, new=0)
            share = stage.cache_bytes / (states + count * (cache_bytes(decoder, 1, 1) - states))
            for name in decoder.cache:
                spec = decoder.inputs[name]
                size = math.prod(shapes[name]) * spec.dtype.itemsize
                by_window[spec.window or math.inf] += round(share * size)
            fixed += share * states
            capacity -= 0 if own is model else stage.weight_bytes
        return Room(capacity, dict(by_window), fixed)

    def for_tokens(self, tokens: int) -> float:
        """A window may lie across one more block than it fills."""
        held = tokens + -tokens % BLOCK
        return sum(size * min(held, window + BLOCK) for window, size in self.by_window.items())


@dataclass
class Prefix:
    tokens: int  # whole blocks
    size: float
    users: int = 0
    is_ready: bool = False


class Cache:
    """A prefix that no request uses stays until its room is needed."""

    def __init__(self, room: Room) -> None:
        self.room = room
        self.prefixes: dict[str, Prefix] = {}  # the longest unused first
        self.used = 0.0  # without those

    def take(self, size: float) -> bool:
        if self.used + size > self.room.capacity:
            return False
        self.used += size
        idle = [name for name, prefix in self.prefixes.items() if not prefix.users]
        spare = self.room.capacity - self.used - sum(self.prefixes[name].size for name in idle)
        for name in idle:
            if spare < 0:
                spare += self.prefixes.pop(name).size
        return True

    def join(self, name: str, prefix: Prefix, more: float) -> bool:
        """Take the room for a prefix, unless that is in use already, and some `more`."""
        prefix.users += 1
        if not self.take(more + prefix.size * (prefix.users == 1)):
            prefix.users -= 1
            return False
        self.prefixes[name] = prefix
        return True

    def leave(self, name: str) -> None:
        prefix = self.prefixes.pop(name)
        prefix.users -= 1
        self.used -= 0 if prefix.users else prefix.size
        if prefix.users or prefix.is_ready:
            self.prefixes[name] = prefix
