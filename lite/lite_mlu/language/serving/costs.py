"""What a step of any mix of requests costs, from the compiled steps nearest to it.

Attention is done for each request, and all else once for all the tokens. So a mixed step is the
rest of a prompt with as many tokens, and the attention of each of its parts.
"""

import bisect
import functools
import logging
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from lite_mlu.language.generation.estimate import planned_step
from lite_mlu.language.serving.requests import MOST_TOKENS
from lite_mlu.model import Model
from lite_mlu.planning.plan import Plan
from lite_mlu.reports.report import Report
from mlu_bridges import graph as ops
from mlu_sim.dtypes import Array
from mlu_sim.errors import Error
from mlu_sim.timing.energy import switching_joules

_POWERS = [1 << n for n in range(MOST_TOKENS.bit_length() + 1)]
_BENDS = [96, 192, 384, 768]  # about where the array takes over from DRAM as the bound
_SMALLEST_CAPACITY = 256
_PASTS = [0, *_POWERS[10::2], 4 * MOST_TOKENS]

_log = logging.getLogger(__name__)


class Chunk(NamedTuple):
    """Of a prompt."""

    past: int
    new: int


class Decoding(NamedTuple):
    """The requests of a step that are past their prompts."""

    batch: int = 0
    new: int = 1  # tokens of each
    past: float = 0  # their mean


class Prompt(NamedTuple):
    model: Model
    report: Report
    tokens: int


class Timed(NamedTuple):
    """A cost has the seconds of each stage, and then the joules besides those at rest."""

    rest: Array
    attention: Array
    report: Report


class StepCosts:
    def __init__(
        self, model: Model, usual_tokens: Collection[int] = (), exact: bool = False
    ) -> None:
        """Steps of the `usual_tokens` are compiled themselves, and with `exact` all are."""
        self.model = model
        self._batches = None if exact else sorted({*_POWERS, *_BENDS})
        self._tokens = self._batches and sorted({*self._batches, *usual_tokens})
        self._pasts = None if exact else _PASTS
        self.timed = functools.cache(self._timed)
        self.notes: dict[str, None] = {}

    def largest(self, tokens: int) -> Prompt:
        """The compiled step that has room for so many."""
        count = _neighbours(self._tokens, tokens)[1] if self._tokens else tokens
        return Prompt(self.model, self.timed(1, count, 0).report, count)

    def of(self, decoding: Decoding, chunks: Sequence[Chunk] = ()) -> Array:
        if not chunks:
            return self._decoding(decoding, lambda own: own.rest + own.attention)
        tokens = decoding.batch * decoding.new + sum(chunk.new for chunk in chunks)
        cost = _between(self._tokens, tokens, lambda count: self.timed(1, count, 0).rest)
        if decoding.batch:
            cost = cost + self._decoding(decoding, lambda own: own.attention)
        return np.asarray(sum(map(self._attention, chunks), cost))

    def _decoding(self, decoding: Decoding, part: Callable[[Timed], Array]) -> Array:
        """One program serves both ends of a stretch of contexts, so it is compiled only once."""
        batch, new, past = decoding
        capacity = max(1 << (math.ceil(past) + new - 1).bit_length(), _SMALLEST_CAPACITY)
        first = 1 if capacity == _SMALLEST_CAPACITY else max(capacity // 2 + 1 - new, 1)
        ends = self._pasts and [first, capacity - new]

        def at(size: int) -> Array:
            within = max(past, first) if ends else round(past)
            return _between(ends, within, lambda own: part(self.timed(size, new, own)))

        return _between(self._batches, batch, at)

    def _attention(self, chunk: Chunk) -> Array:
        """It grows as some power of the new tokens, and evenly with the past."""

        def after(past: int) -> Array:
            if self._tokens is None or chunk.new in self._tokens:
                return self.timed(1, chunk.new, past).attention
            low, high = _neighbours(self._tokens, chunk.new)
            share = math.log(chunk.new / low, high / low)
            ends = (self.timed(1, count, past).attention for count in (low, high))
            return np.asarray(next(ends) ** (1 - share) * next(ends) ** share)

        return _between(self._pasts, chunk.past, after)

    def _timed(self, batch: int, new: int, past: int) -> Timed:
        _log.info("Compiling a step of %d times %d tokens", batch, new)
        plan, shapes = planned_step(self.model, past + new, new, batch)
        report = self.model.report_of([plan], shapes)
        if report.work_left_out or not report.cycles:
            raise Error(
                f"Serving needs the model on the chip. {report.work_left_out or ''}".strip()
            )
        self.notes |= dict.fromkeys(report.remarks)
        attending = _attending_layers(plan)
        costs = np.zeros((2, report.parallelism.stages + 1))
        for timing, stage in zip(report.timings, report.stage_numbers, strict=True):
            for kernel in timing.of_the_text:
                cost = costs[int(kernel.layer in attending)]
                cost[stage] += kernel.cycles / report.sustained_clock_hz
                cost[-1] += switching_joules([kernel], report.chip) * report.parallelism.tensor
        rest, attention = costs
        return Timed(rest, attention, report)


def _attending_layers(plan: Plan) -> set[str]:
    def attends(op: ops.Operator, graph: ops.Graph) -> bool:
        is_product = isinstance(op, ops.MatMul) and graph.nodes[op.w].constant is None
        is_named = any(kind.endswith("Attention") for kind in op.ops)
        return is_product or is_named or isinstance(op, ops.Attention)

    graphs = (build.graph for build in plan.builds)
    return {op.layer for graph in graphs for op in graph.operators if attends(op, graph)}


def _neighbours(points: Sequence[int], x: float) -> tuple[int, int]:
    position = bisect.bisect_left(points, x)
    return points[position - (points[position] > x)], points[position]


def _between(points: Sequence[int] | None, x: float, value_at: Callable[[int], Array]) -> Array:
    """On the line between the nearest points. Without any, it is the value itself."""
    low, high = _neighbours(points, x) if points else (int(x), int(x))
    if low == high:
        return value_at(low)
    share = (x - low) / (high - low)
    return np.asarray(value_at(low) * (1 - share) + value_at(high) * share)
