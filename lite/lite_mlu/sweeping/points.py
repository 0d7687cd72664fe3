"""The points of a sweep, and what is measured at each."""

from __future__ import annotations

import functools
import hashlib
import itertools
import json
import math
import operator
import os
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from lite_mlu.data.feeds import with_batch
from lite_mlu.language.generation.estimate import estimate_in_flight
from lite_mlu.model import Model
from lite_mlu.network.options import PARALLELISM, Options
from lite_mlu.reading import read_archive
from lite_mlu.reports.advice import bound_shares
from lite_mlu.reports.units import typed
from mlu_sim.chip import KEYS, Chip, load_chip
from mlu_sim.errors import Error, suggestion

Figures: TypeAlias = Mapping[str, Any]

MOST_POINTS = 100_000
STEP_KEYS = ("context", "new_tokens", "prompt_tokens")
_FORMAT_KEYS = ("precision", "weights", "cache", "sparsity", "per_token")
_OPTION_KEYS = (*_FORMAT_KEYS, "expert_skew", *PARALLELISM)
_MODEL_KEYS = ("batch", *STEP_KEYS, *_OPTION_KEYS, "chip")


@dataclass(frozen=True)
class Row:
    """A point's figures, or why it has none."""

    settings: dict[str, Any]
    figures: dict[str, Any] = field(default_factory=dict)
    error: str = ""
    pareto: bool = False

    @property
    def label(self) -> str:
        return ", ".join(f"{key} = {typed(value)}" for key, value in self.settings.items())


@dataclass(frozen=True)
class Point:
    settings: dict[str, Any]
    # What `chip` names among the settings, or why it cannot be read. A file is read only once.
    chip: Chip | Error | None = None
    model: int = 0  # its place among several

    @property
    def key(self) -> str:
        """The same for two points only if they give the same figures."""
        chip = self.chip.settings() if isinstance(self.chip, Chip) else str(self.chip)
        text = json.dumps([self.settings, chip, self.model], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def options_for(self, model: Model) -> Options:
        options = {key: self.settings[key] for key in _OPTION_KEYS if key in self.settings}
        return model.options.changed(chip=self._chip_for(model), **options)

    def _chip_for(self, model: Model) -> Chip:
        if isinstance(self.chip, Error):
            raise self.chip
        overrides = {key: value for key, value in self.settings.items() if key not in _MODEL_KEYS}
        return load_chip(self.chip or model.options.chip, overrides)


def _read_chip(name: Any) -> Chip | Error:
    try:
        return load_chip(str(name))
    except Error as refusal:
        return refusal


class Space:
    """The values that each key may take."""

    def __init__(self, vary: Mapping[str, Sequence[object]]) -> None:
        for key, values in vary.items():
            if key not in (*KEYS, *_MODEL_KEYS):
                advice = suggestion(key, [*_MODEL_KEYS, *KEYS])
                raise Error(f"A sweep or a search cannot vary {key!r}. {advice}")
            if isinstance(values, str) or not len(values):
                raise Error(f"There has to be a list of values for {key!r}.")
        if "prompt_tokens" in vary and vary.keys() & {"context", "new_tokens"}:
            raise Error("A point is a prompt or a later step: vary prompt_tokens, or else context.")
        if "new_tokens" in vary and "context" not in vary:
            raise Error("To vary the new_tokens of a step, give its context too.")
        self.values = {key: list(map(_plain, values)) for key, values in vary.items()}
        self.size = math.prod(map(len, vary.values()))
        self._chips = {name: _read_chip(name) for name in self.values.get("chip", ())}

    def point(self, values: Iterable[object]) -> Point:
        settings = dict(zip(self.values, values, strict=True))
        return Point(settings, self._chips.get(settings.get("chip")))

    def grid(self) -> list[Point]:
        if self.size > MOST_POINTS:
            raise Error(f"The sweep has more than {MOST_POINTS:,} points, which is the limit.")
        return list(map(self.point, itertools.product(*self.values.values())))


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, np.generic) else value


@functools.lru_cache(maxsize=8)
def _model_from(archive: bytes) -> Model:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.lmlu")
        path.write_bytes(archive)
        return Model(*read_archive(path))


def evaluate_archived(point: Point, archives: Sequence[bytes]) -> Row:
    """What a worker runs. The model travels as a .lmlu file, so workers share no disk."""
    return evaluate(point, _model_from(archives[point.model]))


def evaluate(point: Point, model: Model) -> Row:
    settings = point.settings
    try:
        varied = Model(model.original, point.options_for(model), model.default_shapes)
        shapes = with_batch(varied.shapes(), settings.get("batch"))
        batch = next((shape[0] for shape in shapes.values() if shape), 1) or 1
        if tokens := _tokens(settings):
            estimate, items = estimate_in_flight(varied, *tokens, batch), batch
        else:  # each stage has a whole batch to work on
            stages = varied.options.pipeline_parallel
            estimate, items = replace(varied.estimate(shapes), micro_batches=stages), batch * stages
    except Error as refusal:
        return Row(settings, error=str(refusal))
    report = estimate.to_dict()
    figures = {
        key: report[key]
        for key in ("cycles", "seconds", "utilization", "dram_bytes", "energy_joules", "watts")
    }
    figures |= {
        "bound": next((bound for bound, _ in bound_shares(estimate)), ""),
        "least_cycles": estimate.least_cycles,
        "over_least": estimate.cycles / max(estimate.least_cycles, 1),
        "least_dram_bytes": sum(timing.least_bytes for timing in estimate.timings),
        "host_ops": len(report["host_ops"]),
        "host_macs_per_item": report["host_macs"] * estimate.micro_batches / items,
        "caveat": report["caveat"] or "",
        "notes": report["notes"],
        "fits": estimate.fits,
        "seconds_per_item": estimate.period_seconds / items,
        "joules_per_item": estimate.period_joules / items,
        **hardware_figures(estimate.chip, estimate.cards),
        "interconnect_bytes": estimate.interconnect_bytes,
        "bubble": estimate.bubble,
    }
    if tokens:
        # A pace without the products that the host does would be no pace of any machine.
        is_whole = estimate.cycles and not estimate.host_macs
        pace = batch * tokens[1] / estimate.period_seconds if is_whole else None
        figures["tokens_per_second"] = pace
        figures["tokens_per_second_per_card"] = pace and pace / estimate.cards
    return Row(settings, figures)


def hardware_figures(chip: Chip, cards: int) -> dict[str, float]:
    return {
        "mac_cells": chip.cores * chip.matrix.rows * chip.matrix.cols,
        "on_chip_bytes": chip.on_chip_bytes,
        "dram_bytes_per_second": chip.dram_bytes_per_second,
        "area_mm2": chip.area_mm2 * cards,
        "cards": cards,
    }


def _tokens(settings: Mapping[str, Any]) -> tuple[int, int] | None:
    """The context and the new tokens, if the point is a decoder's step."""
    if "prompt_tokens" in settings:
        return settings["prompt_tokens"], settings["prompt_tokens"]
    return (settings["context"], settings.get("new_tokens", 1)) if "context" in settings else None


def rivals(rows: Sequence[Row]) -> list[Row]:
    """Those that fit their card. Cycles leave out the host's work, so none has more of that."""
    built = [row for row in rows if row.figures and row.figures["fits"] is not False]
    fewest = min((row.figures["host_macs_per_item"] for row in built), default=0)
    return [row for row in built if row.figures["host_macs_per_item"] <= fewest * 1.001]


def with_pareto_front(rows: Sequence[Row]) -> list[Row]:
    """Mark the points that no other beats in time per item without more area."""
    return with_front(rows, rivals(rows), operator.itemgetter("seconds_per_item", "area_mm2"))


def with_front(
    rows: Sequence[Row], competing: Sequence[Row], costs_of: Callable[[Figures], tuple[float, ...]]
) -> list[Row]:
    costs = {id(row): costs_of(row.figures) for row in competing}
    front: list[tuple[float, ...]] = []
    for point in sorted(set(costs.values())):
        if not any(all(map(operator.le, other, point)) for other in front):
            front.append(point)
    return [replace(row, pareto=costs.get(id(row)) in front) for row in rows]
