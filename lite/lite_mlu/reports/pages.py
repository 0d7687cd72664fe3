"""Self-contained HTML pages, and that of a report."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import jinja2

from lite_mlu.reports import charts
from lite_mlu.reports.advice import BOUNDS, Change, bound_shares, verdict
from lite_mlu.reports.charts import Scale
from lite_mlu.reports.report import Report
from lite_mlu.reports.units import binary, decibels, scaled


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "scaled": scaled,
        "binary": binary,
        "shown": format,
        "decibels": decibels,
    }
    return environment


def render(template: str, data: dict[str, Any], **values: Any) -> str:
    setup = {key: data[key] for key in ("model", "shapes", "options", "chip") if key in data}
    page = _templates().get_template(template)
    return page.render(data=data, setup=json.dumps(setup, indent=1, ensure_ascii=False), **values)


def report_page(report: Report, changes: Sequence[Change] = ()) -> str:
    chip = report.chip
    return render(
        "report.html",
        report.to_dict(),
        verdict=verdict(report, list(changes)),
        changes=changes,
        bounds=BOUNDS,
        shares=bound_shares(report),
        roofline=charts.roofline(report),
        engines=charts.engine_load(report) if report.cycles else {},
        spans=charts.spans(report),
        time=Scale("cycles", 0, max(report.cycles, 1), logarithmic=False),
        capacities={"nram": chip.nram_bytes, "wram": chip.wram_bytes, "sram": chip.sram_bytes},
    )
