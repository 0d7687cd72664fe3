"""What serving gave, and what it would at other rates."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lite_mlu.language.serving.engine import Log, Server, play
from lite_mlu.language.serving.requests import Request, poisson_arrivals
from lite_mlu.reports.display import ShownAsPage
from lite_mlu.reports.report import REPORT_VERSION
from mlu_sim.chip import Chip

_HALVINGS = 9  # of the logarithm of the range of rates, which leaves 1.4%
_LOWEST_SHARE = 2**-10  # of the most that the cards can serve
_LOADS = 0.1, 0.25, 0.5, 0.7, 0.85, 1.0  # likewise
_OF_A_REQUEST = "start_s", "first_token_s", "last_token_s", "preemptions"
_SPREADS = "ttft_seconds", "tpot_seconds", "token_gap_seconds"

_log = logging.getLogger(__name__)


class Spread(NamedTuple):
    mean: float
    p50: float
    p90: float
    p99: float

    @staticmethod
    def of(values: Sequence[float], counts: Sequence[int] | None = None) -> "Spread | None":
        """A percentile is one of the values."""
        weights = np.ones(len(values)) if counts is None else np.array(counts, float)
        if not weights.sum():
            return None
        ranks = np.quantile(values, [0.5, 0.9, 0.99], weights=weights, method="inverted_cdf")
        return Spread(float(np.average(values, weights=weights)), *ranks.tolist())


class Target(NamedTuple):
    """Seconds that 99 of 100 requests keep to."""

    ttft: float | None = None
    tpot: float | None = None


@dataclass(frozen=True, repr=False)
class Serving(ShownAsPage):
    server: Server
    log: Log
    context: Mapping[str, Any]  # the model, its options and those of the server
    target: Target

    def __repr__(self) -> str:
        return f"<Serving: {self.tokens_per_second:,.1f} tokens a second on {self.chip.name}>"

    @property
    def chip(self) -> Chip:
        return self.server.costs.model.options.chip

    @property
    def cards(self) -> int:
        return self.server.costs.model.options.parallelism.cards

    @cached_property
    def seconds(self) -> float:
        """From the first arrival to the last token."""
        requests = self.log.requests
        return max(own.last_token_s for own in requests) - min(own.start_s for own in requests)

    @cached_property
    def tokens(self) -> int:
        return sum(own.generated for own in self.log.requests)

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds

    @property
    def requests_per_second(self) -> float:
        return len(self.log.requests) / self.seconds

    @property
    def joules_per_token(self) -> float:
        at_rest = self.chip.static_watts * self.cards * self.seconds
        return (self.log.switching_joules + at_rest) / self.tokens

    @cached_property
    def ttft_seconds(self) -> Spread:
        spread = Spread.of([own.first_token_s - own.start_s for own in self.log.requests])
        assert spread
        return spread

    @cached_property
    def tpot_seconds(self) -> Spread | None:
        """Of each request's mean. None if none has a second token."""
        longer = (own for own in self.log.requests if own.generated > 1)
        return Spread.of([(r.last_token_s - r.first_token_s) / (r.generated - 1) for r in longer])

    @cached_property
    def token_gap_seconds(self) -> Spread | None:
        return Spread.of(list(self.log.gaps), list(self.log.gaps.values()))

    @property
    def latencies(self) -> dict[str, Spread]:
        spreads = {
            "To the first token": self.ttft_seconds,
            "A later token, by request": self.tpot_seconds,
            "Between two tokens": self.token_gap_seconds,
        }
        return {title: spread for title, spread in spreads.items() if spread}

    @property
    def cache_peak_bytes(self) -> int:
        return int(max(moment.cache_bytes for moment in self.log.moments))

    @property
    def notes(self) -> list[str]:
        found = list(self.server.costs.notes)
        if self.server.room.capacity == math.inf:
            found.append("The chip does not state dram.capacity_bytes, so the cache has no bound.")
        if self.server.speculation.tokens and not self.server.speculation.draft:
            found.append("There is no draft model, so proposing tokens takes no time.")
        return found

    def at_rate(self, rate: float) -> "Serving":
        """The same requests, closer or further apart. Those that came at once come at random."""
        _log.info("Serving the requests at another rate")
        requests = [own.request for own in self.log.requests]
        times = np.array([request.arrival_s for request in requests])
        span = np.ptp(times)
        unit = (
            (times - times.min()) * (len(times) - 1) / span
            if span
            else poisson_arrivals(len(times))
        )
        moved = map(_arriving, requests, (unit / rate).tolist())
        return replace(self, log=play(self.server, list(moved), None), target=Target())

    @cached_property
    def most_requests_per_second(self) -> float:
        """When all are there from the start."""
        return self.at_rate(math.inf).requests_per_second

    def curve(self) -> list["Serving"]:
        """From a light load to a full one."""
        return [self.at_rate(share * self.most_requests_per_second) for share in _LOADS]

    def meets(self, target: Target) -> bool:
        pairs = zip((self.ttft_seconds, self.tpot_seconds), target, strict=True)
        return all(own is None or most is None or own.p99 <= most for own, most in pairs)

    @cached_property
    def highest_rate(self) -> float | None:
        """Of requests a second at which the target is met, or 0. None without a target."""
        if self.target == Target():
            return None
        high = self.most_requests_per_second
        low = high * _LOWEST_SHARE
        if self.at_rate(high).meets(self.target):
            return high
        if not self.at_rate(low).meets(self.target):
            return 0.0
        for _ in range(_HALVINGS):
            middle = math.sqrt(low * high)
            low, high = (middle, high) if self.at_rate(middle).meets(self.target) else (low, middle)
        return low

    def to_dict(self) -> dict[str, Any]:
        log, capacity = self.log, self.server.room.capacity
        spreads = {key: getattr(self, key) for key in _SPREADS}
        return {
            "version": REPORT_VERSION,
            **self.context,
            "chip": self.chip.model_dump(),
            "notes": self.notes,
            "energy_caveat": self.chip.energy_caveat,
            "cards": self.cards,
            "seconds": self.seconds,
            "tokens_per_second": self.tokens_per_second,
            "tokens_per_second_per_card": self.tokens_per_second / self.cards,
            "requests_per_second": self.requests_per_second,
            "joules_per_token": self.joules_per_token,
            **{key: spread and spread._asdict() for key, spread in spreads.items()},
            "highest_rate": self.highest_rate,
            "steps": log.steps,
            "reused_tokens": log.reused_tokens,
            "cache_capacity_bytes": None if capacity == math.inf else int(capacity),
            "cache_peak_bytes": self.cache_peak_bytes,
            "requests": [{key: getattr(own, key) for key in _OF_A_REQUEST} for own in log.requests],
        }


def _arriving(request: Request, seconds: float) -> Request:
    return replace(request, arrival_s=seconds)
