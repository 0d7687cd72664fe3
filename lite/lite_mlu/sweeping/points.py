"""The points of a sweep, and what is measured at each."""

from __future__ import annotations

import functools
import hashlib
import itertools
import json
import math
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from lite_mlu.data.feeds import with_batch
from lite_mlu.language.generation.estimate import estimate_in_flight
from lite_mlu.model import Model
from lite_mlu.network.options import PARALLELISM
from lite_mlu.reading import read_archive
from lite_mlu.reports.advice import bound_shares
from mlu_sim.chip import KEYS, Chip, load_chip
from mlu_sim.errors import Error, suggestion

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


@dataclass(frozen=True)
class Point:
    settings: dict[str, Any]
    # What `chip` names among the settings, or why it cannot be read. A file is read only once.
    chip: Chip | Error | None = None

    @property
    def key(self) -> str:
        """The same for two points only if they give the same figures."""
        chip = self.chip.settings() if isinstance(self.chip, Chip) else str(self.chip)
        text = json.dumps([self.settings, chip], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:32]


def _read_chip(name: Any) -> Chip | Error:
    try:
        return load_chip(str(name))
    except Error as refusal:
        return refusal


def grid(vary: Mapping[str, Sequence[object]]) -> list[Point]:
    for key, values in vary.items():
        if key not in (*KEYS, *_MODEL_KEYS):
            raise Error(f"A sweep cannot vary {key!r}. {suggestion(key, [*_MODEL_KEYS, *KEYS])}")
        if isinstance(values, str) or not len(values):
            raise Error(f"The sweep needs a list of values for {key!r}.")
    if "prompt_tokens" in vary and vary.keys() & {"context", "new_tokens"}:
        raise Error("A point is a prompt or a later step: vary prompt_tokens, or else context.")
    if "new_tokens" in vary and "context" not in vary:
        raise Error("To vary the new_tokens of a step, give its context too.")
    if math.prod(map(len, vary.values())) > MOST_POINTS:
        raise Error(f"The sweep has more than {MOST_POINTS:,} points, which is the limit.")
    plain = {key: list(map(_plain, values)) for key, values in vary.items()}
    chips = {name: _read_chip(name) for name in plain.get("chip", ())}
    every = (dict(zip(plain, values, strict=True)) for values in itertools.product(*plain.values()))
    return [Point(settings, chips.get(settings.get("chip"))) for settings in every]


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, np.generic) else value


@functools.lru_cache(maxsize=1)
def _model_from(archive: bytes) -> Model:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.lmlu")
        path.write_bytes(archive)
        return Model(*read_archive(path))


def evaluate_archived(point: Point, archive: bytes) -> Row:
    """What a worker runs. The model travels as a .lmlu file, so workers share no disk."""
    return evaluate(point, _model_from(archive))


def evaluate(point: Point, model: Model) -> Row:
    settings = point.settings
    if isinstance(point.chip, Error):
        return Row(settings, error=str(point.chip))
    overrides = {key: value for key, value in settings.items() if key not in _MODEL_KEYS}
    try:
        chip = load_chip(point.chip or model.options.chip, overrides)
        options = {key: settings[key] for key in _OPTION_KEYS if key in settings}
        varied = model.with_options(chip=chip, **options)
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
        for key in ("cycles", "seconds", "utilization", "dram_bytes", "energy_joules")
    }
    figures |= {
        "bound": next((bound for bound, _ in bound_shares(estimate)), ""),
        "host_ops": len(report["host_ops"]),
        "host_macs_per_item": report["host_macs"] * estimate.micro_batches / items,
        "caveat": report["caveat"] or "",
        "notes": report["notes"],
        "fits": estimate.fits,
        "seconds_per_item": estimate.period_seconds / items,
        "joules_per_item": estimate.period_joules / items,
        "mac_cells": chip.cores * chip.matrix.rows * chip.matrix.cols,
        "on_chip_bytes": chip.on_chip_bytes,
        "dram_bytes_per_second": chip.dram_bytes_per_second,
        "area_mm2": chip.area_mm2 * estimate.cards,
        "cards": estimate.cards,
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
    costs = {
        id(row): (row.figures["seconds_per_item"], row.figures["area_mm2"]) for row in rivals(rows)
    }
    front: list[tuple[float, ...]] = []
    for point in sorted(set(costs.values())):
        if not any(all(a <= b for a, b in zip(other, point, strict=True)) for other in front):
            front.append(point)
    return [replace(row, pareto=costs.get(id(row)) in front) for row in rows]
