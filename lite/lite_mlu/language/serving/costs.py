"""What a step of any mix of requests costs, from the compiled steps nearest to it.

Attention is done for each request, and all else once for all the tokens. So a mixed step is the
rest of a prompt with as many tokens, and the attention of each of its parts.
"""

import functools
import logging
import operator
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from lite_mlu.language.generation.estimate import planned_step
from lite_mlu.language.serving.stretches import Stretch, straight_stretch
from lite_mlu.model import Model
from lite_mlu.planning.bounded.bounds import granule_of_keys, keys_visited
from lite_mlu.planning.plan import Plan
from lite_mlu.reports.report import Report
from mlu_bridges import graph as ops
from mlu_sim.dtypes import Array
from mlu_sim.errors import Error
from mlu_sim.timing.energy import switching_joules

_SMALLEST_CAPACITY = 256
_STRETCHES_KEPT = 1 << 14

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

    @property
    def whole(self) -> Array:
        return np.asarray(self.rest + self.attention)


Part: TypeAlias = Callable[[Timed], Array]
_WHOLE, _ATTENTION = map(operator.attrgetter, ("whole", "attention"))


class StepCosts:
    def __init__(
        self, model: Model, usual_tokens: Collection[int] = (), exact: bool = False
    ) -> None:
        """Steps of the `usual_tokens` are compiled themselves, and with `exact` all are."""
        self.model = model
        self._usual_tokens, self._is_exact = usual_tokens, exact
        self.timed = functools.cache(self._timed)
        self._of_tokens = functools.lru_cache(_STRETCHES_KEPT)(self._stretch_of_tokens)
        self._of_batch = functools.cache(self._stretch_of_batch)
        self._of_pasts = functools.lru_cache(_STRETCHES_KEPT)(self._stretch_of_pasts)
        self.notes: dict[str, None] = {}

    def largest(self, tokens: int) -> Prompt:
        """A compiled step that has room for so many."""
        is_compiled = self._is_exact or tokens in self._usual_tokens
        count = tokens if is_compiled else 1 << (tokens - 1).bit_length()
        _, report = self._compiled(1, count, 0)
        return Prompt(self.model, report, count)

    def of(self, decoding: Decoding, chunks: Sequence[Chunk] = ()) -> Array:
        if not chunks:
            return self._decoding(decoding, _WHOLE)
        together = Chunk(0, decoding.batch * decoding.new + sum(own.new for own in chunks))
        cost = self._rest(self._of_tokens(together), together.new)
        if decoding.batch:
            cost = cost + self._decoding(decoding, _ATTENTION)
        attention = (self._attention(self._of_tokens(chunk), chunk) for chunk in chunks)
        return np.asarray(sum(attention, cost))

    def _rest(self, stretch: Stretch, tokens: int) -> Array:
        return stretch.on_a_line(tokens, lambda count: self.timed(1, count, 0).rest)

    def _attention(self, stretch: Stretch, chunk: Chunk) -> Array:
        past, new = chunk
        return stretch.on_a_power(new, lambda end: self._after(past, 1, end, _ATTENTION))

    def _decoding(self, decoding: Decoding, part: Part) -> Array:
        batch, new, past = decoding
        stretch = self._of_batch(batch, new, self._pasts_around(past, new))
        return stretch.on_a_line(batch, lambda end: self._after(past, end, new, part))

    def _after(self, past: float, batch: int, new: int, part: Part) -> Array:
        # A cost grows in steps, with the keys that attention visits.
        visited = keys_visited(round(past) + new, self._pasts_around(past, new).high + new) - new
        stretch = self._of_pasts(visited, batch, new)
        return stretch.on_a_line(visited, lambda end: part(self.timed(batch, new, end)))

    def _pasts_around(self, past: float, new: int) -> Stretch:
        """One program serves them all, so it is compiled once and only timed for each."""
        if self._is_exact or not past:
            return Stretch(round(past), round(past))
        capacity = max(1 << (round(past) + new - 1).bit_length(), _SMALLEST_CAPACITY)
        fewest = new + 1 if capacity == _SMALLEST_CAPACITY else max(capacity // 2, new) + 1
        low = keys_visited(fewest, capacity) - new
        return Stretch(low, capacity - new, granule_of_keys(capacity))

    def _stretch_of_pasts(self, past: int, batch: int, new: int) -> Stretch:
        def costs(stretch: Stretch, size: int) -> list[Array]:
            return [stretch.on_a_line(size, lambda end: self.timed(batch, new, end).whole)]

        return straight_stretch(past, costs, within=self._pasts_around(past, new))

    def _stretch_of_tokens(self, chunk: Chunk) -> Stretch:
        def costs(stretch: Stretch, new: int) -> list[Array]:
            return [self._rest(stretch, new) + self._attention(stretch, Chunk(chunk.past, new))]

        if self._is_exact or chunk.new in self._usual_tokens:
            return Stretch(chunk.new, chunk.new)
        return straight_stretch(chunk.new, costs)

    def _stretch_of_batch(self, batch: int, new: int, pasts: Stretch) -> Stretch:
        def costs(stretch: Stretch, size: int) -> list[Array]:
            after = functools.partial(self._after, new=new, part=_WHOLE)
            ends = (functools.partial(after, past) for past in (pasts.low, pasts.high))
            return [stretch.on_a_line(size, end) for end in ends]

        return Stretch(batch, batch) if self._is_exact else straight_stretch(batch, costs)

    def _compiled(self, batch: int, new: int, past: int) -> tuple[Plan, Report]:
        _log.info("Compiling a step of %d times %d tokens", batch, new)
        plan, shapes = planned_step(self.model, past + new, new, batch)
        report = self.model.report_of([plan], shapes)
        if report.work_left_out or not report.cycles:
            raise Error(
                f"Serving needs the model on the chip. {report.work_left_out or ''}".strip()
            )
        self.notes |= dict.fromkeys(report.remarks)
        return plan, report

    def _timed(self, batch: int, new: int, past: int) -> Timed:
        """The report is not kept, since that of a prompt takes tens of megabytes."""
        plan, report = self._compiled(batch, new, past)
        attending = _attending_layers(plan)
        costs = np.zeros((2, report.parallelism.stages + 1))
        for timing, stage in zip(report.timings, report.stage_numbers, strict=True):
            for kernel in timing.of_the_text:
                cost = costs[int(kernel.layer in attending)]
                cost[stage] += kernel.cycles / report.sustained_clock_hz
                cost[-1] += switching_joules([kernel], report.chip) * report.parallelism.tensor
        return Timed(*costs)


def _attending_layers(plan: Plan) -> set[str]:
    def attends(op: ops.Operator, graph: ops.Graph) -> bool:
        is_product = isinstance(op, ops.MatMul) and graph.nodes[op.w].constant is None
        is_named = any(kind.endswith("Attention") for kind in op.ops)
        return is_product or is_named or isinstance(op, ops.Attention)

    graphs = (build.graph for build in plan.builds)
    return {op.layer for graph in graphs for op in graph.operators if attends(op, graph)}
