"""The models that a design has to run, and its one row over them all."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lite_mlu.model import Model
from lite_mlu.network.decoder import Decoder
from lite_mlu.sweeping.goals import PACES
from lite_mlu.sweeping.points import STEP_KEYS, Figures, Point, Row
from mlu_sim.errors import Error


class Workload(NamedTuple):
    model: Model
    weight: float = 1  # how often it runs, beside the others
    shapes: Mapping[str, Sequence[int]] | None = None


def check_workloads(workloads: Sequence[Workload]) -> None:
    if not workloads or not all(0 < own.weight < math.inf for own in workloads):
        raise Error("A search needs at least one model, and each weight has to be positive.")
    if len({own.model.options.chip for own in workloads}) > 1:
        raise Error("The models of a search have to be loaded for the same chip.")


def points_of(design: Point, models: Sequence[Model]) -> list[Point]:
    """Beside decoders, the other models go without the keys of a step."""
    decoders = [Decoder.of(model.network) is not None for model in models]
    plain = {key: value for key, value in design.settings.items() if key not in STEP_KEYS}
    return [
        replace(design, model=number, settings=design.settings if takes_steps else plain)
        for number, takes_steps in enumerate(decoders if any(decoders) else [True] * len(models))
    ]


def merged_row(design: Point, rows: Sequence[Row], weights: Sequence[float]) -> Row:
    if error := next((row.error for row in rows if row.error), ""):
        return Row(design.settings, error=error)
    if len(rows) == 1:
        return rows[0]
    parts = [row.figures for row in rows]
    figures = means(parts, weights)
    longest = max(zip(parts, weights, strict=True), key=lambda own: own[0]["seconds"] * own[1])[0]
    verdicts = [part["fits"] for part in parts]
    figures |= {
        "watts": max(part["watts"] for part in parts),
        "over_least": figures["cycles"] / max(figures["least_cycles"], 1),
        "bound": longest["bound"],
        "fits": None if None in verdicts else all(verdicts),
        "caveat": next((part["caveat"] for part in parts if part["caveat"]), ""),
        "notes": list(dict.fromkeys(note for part in parts for note in part["notes"])),
    }
    counts = ("cycles", "least_cycles", "host_ops")
    return Row(design.settings, figures | {key: math.ceil(figures[key]) for key in counts})


def means(parts: Sequence[Figures], weights: Sequence[float]) -> dict[str, Any]:
    """Of the numbers that all have. That of a pace is harmonic, since it is times that add up."""

    def mean(key: str) -> float:
        values: list[float] = [part[key] for part in parts]
        if len(set(values)) == 1:
            return values[0]
        power = -1.0 if key in PACES else 1.0
        return float(np.average(np.power(values, power), weights=weights) ** power)

    shared = (key for key in parts[0] if all(isinstance(p.get(key), int | float) for p in parts))
    return {key: mean(key) for key in shared}
