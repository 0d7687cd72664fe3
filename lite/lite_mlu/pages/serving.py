"""The HTML page of serving: latency against throughput, and the queue and the cache over time."""

from collections.abc import Callable, Sequence

import numpy as np

from lite_mlu.language.serving.engine import Moment
from lite_mlu.language.serving.results import Serving, Spread
from lite_mlu.pages.charts import Line, Mark, Plot, Scale
from lite_mlu.pages.rendering import render, title_of
from lite_mlu.pages.wording import Origin, what_was_run
from lite_mlu.reports.units import scaled

_SLICES = 150


def _latency_plot(
    curve: Sequence[Serving], title: str, spread_of: Callable[[Serving], Spread | None]
) -> Plot | None:
    spreads = [(own.tokens_per_second, spread) for own in curve if (spread := spread_of(own))]
    if not spreads:
        return None
    by_style = {
        "matrix": [(pace, spread.p50) for pace, spread in spreads],
        "dram": [(pace, spread.p99) for pace, spread in spreads],
    }
    marks = [
        Mark(pace, time, style, f"{pace:,.1f} tokens a second: {scaled(time, 's')}")
        for style, points in by_style.items()
        for pace, time in points
    ]
    lines = [Line(points, "") for points in by_style.values()]
    x = Scale("tokens a second", 0, 1.05 * max(mark.x for mark in marks), logarithmic=False)
    return Plot(x, Scale.around(title, (mark.y for mark in marks), "s"), marks, lines)


def _peaks(moments: Sequence[Moment], field: str) -> list[tuple[float, float]]:
    """The most in each slice of time. A value holds until the next moment."""
    times = np.array([moment.seconds for moment in moments]) - moments[0].seconds
    values = np.array([getattr(moment, field) for moment in moments])
    edges = np.linspace(0, times[-1], _SLICES + 1)
    positions = np.searchsorted(times, edges, side="right")
    slices = zip(edges, positions - 1, positions[1:], strict=False)
    return [(edge, values[first:end].max()) for edge, first, end in slices]


def _over_time(served: Serving, field: str, title: str, unit: str = "") -> Plot:
    points = _peaks(served.log.moments, field)
    most = max(1, *(value for _, value in points))
    x = Scale("time", 0, served.seconds, logarithmic=False, unit="s")
    y = Scale(title, 0, 1.1 * most, logarithmic=False, unit=unit)
    return Plot(x, y, [], [Line(points, "")])


def serving_page(served: Serving, origin: Origin | None = None) -> str:
    data, curve = served.to_dict(), served.curve()
    facts = what_was_run(data, served.chip, origin or Origin())
    return render(
        "serving.html",
        title_of(data, served.chip.name),
        {"Requests": f"{len(served.log.requests):,}"} | facts,
        data,
        served=served,
        curve=curve,
        by_load=[
            _latency_plot(curve, "to the first token", lambda own: own.ttft_seconds),
            _latency_plot(curve, "a later token", lambda own: own.tpot_seconds),
        ],
        by_time=[
            _over_time(served, "waiting", "requests that wait"),
            _over_time(served, "running", "requests that run"),
            _over_time(served, "cache_bytes", "cache on a card", "B"),
        ],
    )
