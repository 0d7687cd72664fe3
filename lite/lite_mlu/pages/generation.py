"""The HTML page of generation: the prompt against the tokens, and the pace by context."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from lite_mlu.language.generation.estimate import GenerationReport, estimate_in_flight, last_context
from lite_mlu.model import Model
from lite_mlu.pages.charts import Line, Mark, Plot, Scale
from lite_mlu.pages.rendering import render, title_of
from lite_mlu.pages.wording import Origin, what_was_run
from lite_mlu.reports.advice import BOUNDS, bound_shares
from lite_mlu.reports.report import Report
from mlu_sim.errors import Error

_CONTEXTS = 128, 1024, 4096, 16384, 65536
_log = logging.getLogger(__name__)


class Pace(NamedTuple):
    context: int
    tokens_per_second: float
    needed_bytes: int
    fits: bool | None
    bound: str


def paces(model: Model, batch: int) -> list[Pace]:
    """As far as the model can be built for them."""
    found = []
    for context in _CONTEXTS:
        _log.info("Trying a context of %d tokens", context)
        try:
            step = estimate_in_flight(model, context, 1, batch)
        except Error:
            break
        if step.cycles:
            pace = batch / step.period_seconds
            found.append(Pace(context, pace, step.dram_needed_bytes, step.fits, _bound_of(step)))
    return found


def _bound_of(report: Report) -> str:
    return next((BOUNDS[name] for name, _ in bound_shares(report)), "the host")


def _plot(points: Sequence[Pace]) -> Plot:
    marks = [
        Mark(
            *own[:2],
            "worse" if own.fits is False else "matrix",
            f"{own.context:,} tokens: {own.tokens_per_second:,.1f} a second",
        )
        for own in points
    ]
    x = Scale.around("tokens in the context", (own.context for own in points))
    y = Scale("tokens a second", 0, 1.1 * max(mark.y for mark in marks), logarithmic=False)
    return Plot(x, y, marks, [Line([(mark.x, mark.y) for mark in marks], "")])


def _shares_by_kind(report: Report) -> Counter[str]:
    """Each block repeats the same layers, so they are summed by their operators."""
    cycles = Counter[str]()
    for layer in report.layers:
        cycles[", ".join(layer.ops)] += layer.cycles
    return cycles


def generation_page(
    report: GenerationReport, others: Sequence[Pace] = (), origin: Origin | None = None
) -> str:
    step, chip = report.step, report.step.chip
    data = step.to_dict() | {"caveat": step.caveat or report.prompt.caveat, "notes": report.notes}
    data["generation"] = {
        key: vars(report)[key] for key in ("prompt_tokens", "new_tokens", "batch")
    }
    context = last_context(report.prompt_tokens, report.new_tokens)
    asked = f"{report.prompt_tokens:,} tokens, then {report.new_tokens:,} new ones"
    points = list(others)
    phases = {"The prompt": report.prompt, "One token": step}
    return render(
        "generation.html",
        title_of(data, chip.name),
        what_was_run(data, chip, origin or Origin())
        | {"Inputs": f"{asked}, at batch {report.batch}"},
        data,
        report=report,
        context=context,
        later_seconds=step.period_seconds * (report.new_tokens - 1),
        phases=phases,
        bound_of=_bound_of,
        kinds={name: _shares_by_kind(own).most_common() for name, own in phases.items()},
        points=points,
        plot=_plot(points) if points else None,
    )
