"""The HTML page of a sweep."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lite_mlu.network.options import PARALLELISM
from lite_mlu.pages.charts import Line, Mark, Plot, Scale
from lite_mlu.pages.rendering import render, title_of
from lite_mlu.pages.wording import Origin, what_was_run
from lite_mlu.reports.units import scaled
from lite_mlu.sweeping.goals import UNITS
from lite_mlu.sweeping.points import STEP_KEYS, Row
from lite_mlu.sweeping.runner import Sweep
from lite_mlu.sweeping.search import Search
from mlu_sim.chip import Chip


class _Figure(NamedTuple):
    key: str
    title: str
    unit: str


_TIME, _AREA, *_OTHER_COSTS = _NAMED = (
    _Figure("seconds_per_item", "time per item", "s"),
    _Figure("area_mm2", "area in mm²", ""),
    _Figure("on_chip_bytes", "on-chip memory", "B"),
    _Figure("dram_bytes_per_second", "DRAM bandwidth", "B/s"),
)


def _time(row: Row) -> float:
    return float(row.figures["seconds_per_item"])


def _axes(sweep: Sweep) -> tuple[_Figure, _Figure]:
    """Across and up: what the front is drawn between."""
    if not isinstance(sweep, Search):
        return _AREA, _TIME
    named = {own.key: own for own in _NAMED}
    up, *others = (
        named.get(key, _Figure(key, key, UNITS.get(key, ""))) for key in sweep.goal.objectives
    )
    return next(own for own in (*others, _AREA, _TIME) if own != up), up


def _front(rows: Sequence[Row], x: _Figure, y: _Figure) -> Iterator[tuple[float, float]]:
    """Steps, since nothing is known between two points."""
    points = sorted((row.figures[x.key], row.figures[y.key]) for row in rows if row.pareto)
    for (across, up), (_, before) in zip(points, points[:1] + points, strict=False):
        yield from ((across, before), (across, up))


def _plot(rows: Sequence[Row], x: _Figure, y: _Figure, has_front: bool) -> Plot:
    marks = []
    for row in sorted(rows, key=lambda row: row.pareto):
        figures = ", ".join(
            f"{own.title} {scaled(row.figures[own.key], own.unit)}" for own in (y, x)
        )
        place, style = (
            (row.figures[x.key], row.figures[y.key]),
            "matrix" if row.pareto else "latency",
        )
        marks.append(Mark(*place, style, f"{row.label}: {figures}", 4 + row.pareto))
    return Plot(
        Scale.around(x.title, (mark.x for mark in marks), x.unit),
        Scale.around(y.title, (mark.y for mark in marks), y.unit),
        marks,
        [Line(list(_front(rows, x, y)), "")]
        if has_front and any(own.pareto for own in rows)
        else [],
    )


def sweep_page(sweep: Sweep, origin: Origin | None = None) -> str:
    data = sweep.to_dict()
    competing = [row for row in sweep.competing if row.figures["cycles"]]
    across, up = _axes(sweep)
    others = (own for own in _OTHER_COSTS if own not in (across, up))
    varied = [own for own in others if len({row.figures[own.key] for row in competing}) > 1]
    keys = sweep.rows[0].settings if sweep.rows else {}
    chip = Chip.model_validate(data["chip"])
    chips = dict.fromkeys(str(row.settings.get("chip", chip.name)) for row in sweep.rows)
    facts = what_was_run(data, chip, origin or Origin())
    for key, label in {
        "precision": "Precision",
        **dict.fromkeys(("batch", *STEP_KEYS), "Inputs"),
    }.items():
        if key in keys and label in facts:
            facts[label] = (
                "varied" if key == "precision" else f"{facts[label]}, with the {key} varied"
            )
    if any(key in keys for key in PARALLELISM):
        facts["Cards"] = "varied"
    if "chip" in keys:  # each has its own keys
        facts.pop("Chip keys changed", None)
    return render(
        "sweep.html",
        title_of(data, ", ".join(chips)),
        facts,
        data,
        sweep=sweep,
        verdict=sweep.verdict if isinstance(sweep, Search) else None,
        rows=sorted(
            zip(sweep.rows, sweep.standings(), strict=True), key=lambda own: not own[0].figures
        ),
        in_tokens=any(row.figures.get("tokens_per_second") for row in sweep.rows),
        plots=[_plot(competing, own, up, own == across) for own in (across, *varied) if competing],
        fastest=min(competing, key=_time, default=None),
    )
