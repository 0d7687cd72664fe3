"""Self-contained HTML pages, and that of a report."""

import functools
import html
import json
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lite_mlu.pages import charts, timeline
from lite_mlu.pages.folding import fold
from lite_mlu.pages.wording import Origin, batch_of, details, what_was_run
from lite_mlu.reports.advice import BOUNDS, Change, bound_shares, verdict
from lite_mlu.reports.report import Report
from lite_mlu.reports.units import decibels, percent, scaled, typed

if TYPE_CHECKING:
    import jinja2

_SETUP = "model", "generation", "serving", "search", "shapes", "options", "chip"
# A name may break after a separator, and inside a word only if that is far too long for a phone.
_NAME_PARTS = re.compile(r"[^./_]{1,24}[./_]*|[./_]+")


@functools.cache
def _templates() -> "jinja2.Environment":
    import jinja2  # few commands write a page

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "scaled": scaled,
        "percent": percent,
        "shown": format,
        "decibels": decibels,
        "typed": typed,
        "parts": _NAME_PARTS.findall,
    }
    return environment


def render(
    template: str, title: str, facts: Mapping[str, str], data: dict[str, Any], **values: Any
) -> str:
    setup = {key: data[key] for key in _SETUP if key in data}
    if "options" in setup:  # --save-scales has these
        setup["options"] = {
            k: v for k, v in setup["options"].items() if k not in ("scales", "roundings")
        }
    return (
        _templates()
        .get_template(template)
        .render(
            title=title,
            facts=facts,
            data=data,
            setup=json.dumps(setup, indent=1, ensure_ascii=False),
            **values,
        )
    )


def title_of(context: Mapping[str, Any], chips: str) -> str:
    return f"{context.get('model', 'A program')} on {chips}"


def framed(page: str) -> str:
    """For a notebook, whose own styles and scripts stay apart from the page's."""
    frame = 'title="lite-mlu" sandbox="allow-scripts" style="width: 100%; height: 720px; border: 0"'
    return f'<iframe {frame} srcdoc="{html.escape(page)}"></iframe>'


def report_page(
    report: Report, changes: Sequence[Change] = (), origin: Origin | None = None
) -> str:
    data, unfolded = report.to_dict(), report.layers if report.cycles else []
    layers, members = fold(unfolded)
    paths, tracks = {}, []
    if layers:
        drawn = timeline.stretches(report, unfolded, members)
        paths = timeline.layer_paths(drawn)
        tracks = timeline.engine_tracks(report) + timeline.memory_tracks(
            report, layers, drawn.by_slice
        )
    return render(
        "report.html",
        title_of(data, report.chip.name),
        what_was_run(data, report.chip, origin or Origin()),
        data,
        verdict=verdict(report, changes),
        batch=batch_of(data),
        changes=changes,
        bounds=BOUNDS,
        shares=bound_shares(report),
        layers=layers,
        counts=list(map(len, members)),
        details=[
            {
                "name": own.name,
                "start": unfolded[first].start,
                "end": unfolded[first].end,
                "facts": list(details(own, report.chip, report.cycles, 1 + len(rest)).items()),
            }
            for own, (first, *rest) in zip(layers, members, strict=True)
        ],
        roofline=charts.roofline(report, layers),
        slices=timeline.SLICES,
        paths=paths,
        tracks=tracks,
    )
