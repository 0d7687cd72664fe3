"""Self-contained HTML pages for a report, a comparison and a sweep."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import jinja2

from lite_mlu.quantization.comparison import Comparison
from lite_mlu.reports import charts
from lite_mlu.reports.advice import BOUNDS, Change, bound_shares, verdict
from lite_mlu.reports.charts import Line, Mark, Plot, Scale
from lite_mlu.reports.report import Report
from lite_mlu.reports.units import binary, decibels, scaled
from lite_mlu.sweeping.runner import Sweep

_CHART_CEILING_DB = 100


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


def _render(template: str, data: dict[str, Any], **values: Any) -> str:
    setup = {key: data[key] for key in ("model", "shapes", "options", "chip") if key in data}
    page = _templates().get_template(template)
    return page.render(data=data, setup=json.dumps(setup, indent=1, ensure_ascii=False), **values)


def report_page(report: Report, changes: Sequence[Change] = ()) -> str:
    chip = report.chip
    return _render(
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


def comparison_page(comparison: Comparison) -> str:
    by_name = {layer.name: layer for layer in comparison.layers}
    layers = list(enumerate((by_name[name] for name in comparison.order), 1))
    marks = [
        Mark(i, layer.alone.sqnr_db, "dram", f"{layer.name}: {layer.alone.sqnr_db:.1f} dB")
        for i, layer in layers
        if layer.alone.sqnr_db < _CHART_CEILING_DB
    ]
    so_far = Line([(i, layer.so_far.sqnr_db) for i, layer in layers], "error so far")
    x = Scale("layers in running order", 0, len(layers) + 1, logarithmic=False)
    y = Scale("SQNR, dB (higher is better)", 0, _CHART_CEILING_DB, logarithmic=False)
    plot = Plot(x, y, marks, [so_far] if layers else [])
    return _render("comparison.html", comparison.to_dict(), comparison=comparison, plot=plot)


def sweep_page(sweep: Sweep) -> str:
    built = [row for row in sweep.rows if row.figures and row.figures["cycles"]]
    plots = []
    costs = {
        "mac_cells": ("MAC cells", ""),
        "on_chip_bytes": ("on-chip memory", "B"),
        "dram_bytes_per_second": ("DRAM bandwidth", "B/s"),
    }
    varied = [key for key in costs if len({row.figures[key] for row in built}) > 1] or ["mac_cells"]
    for key in varied if built else ():
        marks = [
            Mark(
                row.figures[key],
                row.figures["seconds_per_item"],
                "matrix" if row.pareto else "latency",
                ", ".join(f"{name} = {value}" for name, value in row.settings.items()),
                5 if row.pareto else 3.5,
            )
            for row in sorted(built, key=lambda row: row.pareto)
        ]
        title, unit = costs[key]
        x, y = (
            Scale.around(title, (m.x for m in marks), unit),
            Scale.around("time per item", (m.y for m in marks), "s"),
        )
        plots.append(Plot(x, y, marks))
    fastest = min(
        (row for row in built if row.pareto),
        key=lambda row: row.figures["seconds_per_item"],
        default=None,
    )
    return _render("sweep.html", sweep.to_dict(), rows=sweep.rows, plots=plots, fastest=fastest)
