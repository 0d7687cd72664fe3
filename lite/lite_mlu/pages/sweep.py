"""The HTML page of a sweep."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lite_mlu.network.options import PARALLELISM
from lite_mlu.pages.charts import Line, Mark, Plot, Scale
from lite_mlu.pages.rendering import render, title_of
from lite_mlu.pages.wording import Origin, what_was_run
from lite_mlu.reports.units import scaled
from lite_mlu.sweeping.points import STEP_KEYS, Row, rivals
from lite_mlu.sweeping.runner import Sweep
from mlu_sim.chip import Chip


class _Cost(NamedTuple):
    key: str
    title: str
    unit: str


_AREA, *_OTHER_COSTS = (
    _Cost("area_mm2", "area in mm²", ""),
    _Cost("on_chip_bytes", "on-chip memory", "B"),
    _Cost("dram_bytes_per_second", "DRAM bandwidth", "B/s"),
)


def _time(row: Row) -> float:
    return float(row.figures["seconds_per_item"])


def _front(rows: Sequence[Row]) -> Iterator[tuple[float, float]]:
    """Steps, since nothing is known between two points."""
    points = sorted((row.figures[_AREA.key], _time(row)) for row in rows if row.pareto)
    for (area, time), (_, before) in zip(points, points[:1] + points, strict=False):
        yield from ((area, before), (area, time))


def _plot(rows: Sequence[Row], cost: _Cost) -> Plot:
    marks = []
    for row in sorted(rows, key=lambda row: row.pareto):
        value = row.figures[cost.key]
        settings = ", ".join(f"{name} = {own}" for name, own in row.settings.items())
        figures = f"{scaled(_time(row), 's')} per item, {cost.title} {scaled(value, cost.unit)}"
        title = f"{settings}: {figures}"
        marks.append(
            Mark(value, _time(row), "matrix" if row.pareto else "latency", title, 4 + row.pareto)
        )
    x = Scale.around(cost.title, (mark.x for mark in marks), cost.unit)
    y = Scale.around("time per item", (mark.y for mark in marks), "s")
    return Plot(x, y, marks, [Line(list(_front(rows)), "")] if cost is _AREA else [])


def sweep_page(sweep: Sweep, origin: Origin | None = None) -> str:
    data = sweep.to_dict()
    competing = [row for row in rivals(sweep.rows) if row.figures["cycles"]]
    varied = [own for own in _OTHER_COSTS if len({row.figures[own.key] for row in competing}) > 1]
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
        keys=keys,
        rows=sorted(sweep.rows, key=lambda row: not row.figures),
        competing=set(map(id, competing)),
        identity=id,
        in_tokens=any(row.figures.get("tokens_per_second") for row in sweep.rows),
        plots=[_plot(competing, cost) for cost in (_AREA, *varied)] if competing else [],
        fastest=min(competing, key=_time, default=None),
    )
