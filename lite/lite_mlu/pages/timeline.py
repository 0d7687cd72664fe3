"""The tracks of a report's timeline, as SVG paths that are SLICES wide and 100 high."""

import itertools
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


def running(report: Report, layers: Sequence[Layer]) -> Array:
    """The row of the layer that runs in the middle of each slice."""
    rows = {(layer.subgraph, layer.name): row for row, layer in enumerate(layers)}
    moments = (np.arange(SLICES) + 0.5) * report.cycles / SLICES
    found = np.zeros(SLICES, np.int64)
    for subgraph, (timing, origin) in enumerate(zip(report.timings, report.origins, strict=True)):
        own = (moments >= origin) & (moments < origin + timing.cycles)
        if own.any():
            by_entry = np.array([rows[subgraph, kernel.layer] for kernel in timing.kernels])
            runs = np.searchsorted(timing.ends, (moments[own] - origin) % timing.ends[-1], "right")
            found[own] = by_entry[timing.entries[runs]]
    return found


def layer_paths(rows: Array) -> dict[int, str]:
    paths: dict[int, str] = {}
    start = 0
    for row, run in itertools.groupby(rows.tolist()):
        width = len(list(run))
        paths[row] = f"{paths.get(row, '')}M{start} 0h{width}v100h-{width}z"
        start += width
    return paths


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
