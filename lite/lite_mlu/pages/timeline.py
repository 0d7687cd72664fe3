"""The tracks of a report's timeline, as SVG paths that are SLICES wide and 100 high."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lite_mlu.reports.chrome_trace import ENGINES, activities, engine_of
from lite_mlu.reports.layers import Layer
from lite_mlu.reports.report import Report
from lite_mlu.reports.units import binary
from mlu_sim.dtypes import Array
from mlu_sim.errors import Error

SLICES = 4096
_MOST_STRETCHES = 20_000
_STYLES = {"matrix": "matrix", "vector": "vector", "exchange": "interconnect"}


class Track(NamedTuple):
    label: str
    style: str
    path: str


def engine_load(report: Report) -> dict[str, Array]:
    """For each engine, the share of the cores on which it is busy in each slice."""
    edges = np.linspace(0, report.cycles, SLICES + 1)
    busy_until = {engine: np.zeros(len(edges)) for engine in ENGINES}
    for activity in activities(report):
        for times, sign in ((activity.starts, 1), (activity.ends, -1)):
            times = np.sort(times)
            passed = np.searchsorted(times, edges)
            elapsed = passed * edges - np.append(0, np.cumsum(times))[passed]
            busy_until[engine_of(activity)] += sign * elapsed
    units = dict.fromkeys(ENGINES, report.chip.cores) | {"fetch": report.chip.clusters}
    units["exchange"] = 1
    order = ("fetch", "load", "move", "matrix", "vector", "store", "exchange")
    return {
        e: np.diff(busy_until[e]) / np.diff(edges) / units[e] for e in order if busy_until[e].any()
    }


class Stretches(NamedTuple):
    """Of time, in slices, in each of which one row of the page runs."""

    rows: Array
    ends: Array

    @property
    def by_slice(self) -> Array:
        """The row that runs in the middle of each."""
        found = np.searchsorted(self.ends, np.arange(SLICES) + 0.5, "right")
        return np.asarray(self.rows[found.clip(max=len(self.rows) - 1)])


def stretches(
    report: Report, layers: Sequence[Layer], members: Sequence[Sequence[int]]
) -> Stretches:
    """`members` has the positions of each row's layers."""
    row_of = {
        (layers[n].subgraph, layers[n].name): row for row, own in enumerate(members) for n in own
    }
    rows, ends = [], []
    for subgraph, (timing, origin) in enumerate(zip(report.timings, report.origins, strict=True)):
        if not len(timing.ends):
            continue
        by_entry = np.array([row_of[subgraph, kernel.layer] for kernel in timing.kernels])
        # Past the limit, one launch is drawn over the time of several.
        drawn = min(timing.launches, max(_MOST_STRETCHES // len(timing.ends), 1))
        shares = (
            np.add.outer(np.arange(drawn), np.divide(timing.ends, timing.ends[-1])).ravel() / drawn
        )
        ends.append(origin + shares * timing.cycles)
        rows.append(np.tile(by_entry[timing.entries], drawn))
    return _joined(np.concatenate(rows), np.concatenate(ends) * SLICES / report.cycles)


def _joined(rows: Array, ends: Array) -> Stretches:
    if len(rows) > _MOST_STRETCHES:  # too many to draw, so each row keeps at least its first
        moments = np.linspace(0, SLICES, _MOST_STRETCHES, endpoint=False)
        kept = np.union1d(np.searchsorted(ends, moments), np.unique(rows, return_index=True)[1])
        rows, ends = rows[kept], ends[kept]
    is_last = np.append(rows[1:] != rows[:-1], True)
    return Stretches(rows[is_last], ends[is_last])


def layer_paths(drawn: Stretches) -> dict[int, str]:
    parts = defaultdict(list)
    edges = itertools.pairwise([0, *drawn.ends.round(3).tolist()])
    for row, (start, end) in zip(drawn.rows.tolist(), edges, strict=True):
        parts[row].append(f"M{start} 0H{end}v100H{start}z")
    return {row: "".join(own) for row, own in parts.items()}


def _area(shares: Array) -> str:
    tops = (100 - np.ceil(100 * shares.clip(0, 1).round(6))).astype(int).tolist()
    steps = (f"V{top}h{len(list(run))}" for top, run in itertools.groupby(tops))
    return f"M0 100{''.join(steps)}V100z"


def engine_tracks(report: Report) -> list[Track]:
    """None for a program that is too long to be played instruction by instruction."""
    try:
        loads = engine_load(report)
    except Error:
        return []
    return [Track(name, _STYLES.get(name, "copy"), _area(load)) for name, load in loads.items()]


def memory_tracks(report: Report, layers: Sequence[Layer], rows: Array) -> list[Track]:
    chip = report.chip
    capacities = {"nram": chip.nram_bytes, "wram": chip.wram_bytes, "sram": chip.sram_bytes}
    tracks = []
    for memory, capacity in capacities.items():
        used = np.array([layer.memory_bytes[memory] for layer in layers], float)
        if memory == "sram":
            used += [layer.resident_bytes / chip.clusters for layer in layers]
        label = f"{memory.upper()} {binary(capacity)}"
        tracks.append(Track(label, "memory", _area(used[rows] / max(capacity, 1))))
    return tracks
