"""The geometry of the pages' charts. The templates draw it as SVG."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lite_mlu.reports.layers import Layer
from lite_mlu.reports.report import Report
from lite_mlu.reports.units import scaled

_CELLS = 28  # along each side of a plot; marks in one cell would hide each other


class Mark(NamedTuple):
    x: float
    y: float
    style: str
    title: str
    radius: float = 4
    layers: Sequence[int] = ()  # the rows of the table that it stands for


class Line(NamedTuple):
    points: Sequence[tuple[float, float]]
    label: str


@dataclass(frozen=True)
class Scale:
    title: str
    low: float
    high: float
    logarithmic: bool = True
    unit: str = ""

    @staticmethod
    def around(title: str, values: Iterable[float], unit: str = "") -> Scale:
        known = [value for value in values if value > 0] or [1]
        return Scale(title, min(known) / 1.6, max(known) * 1.6, unit=unit)

    def share(self, value: float) -> float:
        """How far along the axis a value lies, from 0 to 1."""
        value = min(max(value, self.low), self.high)
        if self.logarithmic:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        if self.logarithmic:
            powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
            values = [m * 10.0**p for p in powers for m in ((1,) if len(powers) > 3 else (1, 2, 5))]
            if sum(self.low <= value <= self.high for value in values) < 2:
                values = [m * 10.0**p for p in powers for m in (1, 1.5, 2, 3, 5, 7)]
        else:
            power = 10.0 ** math.floor(math.log10((self.high - self.low) / 6))
            step = next(
                m * power for m in (1, 2, 5, 10) if (self.high - self.low) / (m * power) <= 6
            )
            values = [
                i * step
                for i in range(math.floor(self.low / step), math.ceil(self.high / step) + 1)
            ]
        inside = [value for value in values if self.low <= value <= self.high]
        inside = inside[:: math.ceil(len(inside) / 6) or 1]  # as many as fit a narrow window
        return [
            (self.share(v), scaled(v, self.unit) if self.unit or v >= 1 else f"{v:g}")
            for v in inside
        ]


class Plot(NamedTuple):
    x: Scale
    y: Scale
    marks: Sequence[Mark]
    lines: Sequence[Line] = ()


def roofline(report: Report, layers: Sequence[Layer]) -> Plot | None:
    """The layers that multiply, under a roof for each format in use."""
    rows = {row: layer for row, layer in enumerate(layers) if layer.macs and layer.cycles}
    if not rows:
        return None
    chip = report.chip
    peaks = {name: chip.peak_macs_per_cycle[name] for name in report.macs}
    slope = chip.dram.bytes_per_cycle
    # Bytes beyond what DRAM moves in a layer's own time were loaded during the layer before.
    traffic = {row: min(own.dram_bytes, own.cycles * slope) for row, own in rows.items()}
    intensity = {row: own.macs / traffic[row] for row, own in rows.items() if traffic[row]}
    pace = {row: own.macs / own.cycles for row, own in rows.items()}
    ridges = [peak / slope * factor for peak in peaks.values() for factor in (0.5, 4)]
    x = Scale.around("MACs per byte of DRAM traffic", [*intensity.values(), *ridges])
    y = Scale.around("MACs per cycle", [*pace.values(), *peaks.values(), x.low * slope])
    places = {row: (intensity.get(row, x.high), pace[row]) for row in rows}
    cells = defaultdict(list)
    for row in sorted(rows, key=lambda row: -rows[row].cycles):
        across, up = places[row]
        cells[round(x.share(across) * _CELLS), round(y.share(up) * _CELLS)].append(row)
    cycles = {cell: sum(rows[row].cycles for row in own) for cell, own in cells.items()}
    marks = [
        Mark(
            *places[first],
            style=rows[first].bound,
            title=f"{_and_others(rows[first].name, len(rest))}: {cycles[cell]:,} cycles",
            radius=4 + 6 * math.sqrt(cycles[cell] / max(cycles.values())),
            layers=[first, *rest],
        )
        for cell, (first, *rest) in cells.items()
    ]
    roofs = [
        Line([(x.low, x.low * slope), (peak / slope, peak), (x.high, peak)], f"{name} peak")
        for name, peak in peaks.items()
    ]
    return Plot(x, y, sorted(marks, key=lambda mark: -mark.radius), roofs)


def _and_others(name: str, count: int) -> str:
    return f"{name} and {count} more" if count else name
