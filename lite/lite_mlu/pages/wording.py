"""The sentences of a page that say what was run, and how a layer was."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lite_mlu.network.options import PARALLELISM
from lite_mlu.reports.advice import BOUNDS
from lite_mlu.reports.layers import Layer
from lite_mlu.reports.units import binary, percent, scaled
from mlu_bridges.sharding.parallelism import Parallelism
from mlu_sim.chip import PRESETS, Chip, load_chip

_PLACES = {"dram": "in DRAM", "gsram": "in SRAM", "wram": "loaded ahead into WRAM"}
_ROLES = ("rows", "columns", "sum", "whole")
_MOST_INPUTS = 4
_MOST_OF_IT = 0.5


@dataclass(frozen=True)
class Origin:
    """What a command knows and a report does not."""

    is_random: bool | None = None  # the data; None if there was none, or it is not known
    overrides: Mapping[str, object] = field(default_factory=dict)


def _shape(sizes: Sequence[int]) -> str:
    return "\N{MULTIPLICATION SIGN}".join(map(str, sizes)) or "scalar"


def changed_keys(chip: Chip, origin: Origin) -> dict[str, object]:
    settings = chip.settings()
    preset = load_chip(chip.name).settings() if chip.name in PRESETS else settings
    differing = {key: value for key, value in settings.items() if preset[key] != value}
    return differing | dict(origin.overrides)


def what_was_run(context: Mapping[str, Any], chip: Chip, origin: Origin) -> dict[str, str]:
    shapes = [f"{name}: {_shape(sizes)}" for name, sizes in context.get("shapes", {}).items()]
    if len(shapes) > _MOST_INPUTS:
        shapes[_MOST_INPUTS - 1 :] = [f"and {len(shapes) - _MOST_INPUTS + 1} more"]
    options = context.get("options", {})
    precision = options.get("precision", "model")
    formats = ["the model's own" if precision == "model" else precision]
    if options.get("weights", "model") != "model":
        formats.append(f"{options['weights']} weights")
    if precision.startswith("int") and not options.get("scales"):
        formats.append("not calibrated")
    cards = Parallelism(*(options[key] for key in PARALLELISM if key in options))
    changes = (f"{key} = {value}" for key, value in changed_keys(chip, origin).items())
    facts = {
        "Inputs": "; ".join(shapes),
        "Precision": ", ".join(formats),
        "Cards": str(cards) if cards.cards > 1 else "",
        "Chip keys changed": ", ".join(changes),
        "Data": {None: "", True: "random", False: "from your files"}[origin.is_random],
    }
    return {label: text for label, text in facts.items() if text}


def batch_of(context: Mapping[str, Any]) -> int:
    firsts = {shape[0] for shape in context.get("shapes", {}).values() if len(shape) > 1}
    return int(firsts.pop()) if len(firsts) == 1 else 1


def _traffic(layer: Layer, count: int) -> str:
    """Which operand makes up most of it, if DRAM is the bound."""
    sizes = {
        own: sum(map(math.prod, layer.shapes.get(own.role, ()))) * np.dtype(own.dtype).itemsize
        for own in layer.operands
        if own.memory == "dram"
    }
    if layer.bound != "dram" or not sizes:
        return ""
    largest = max(sizes, key=sizes.__getitem__)
    if sizes[largest] * count < _MOST_OF_IT * layer.dram_bytes:
        return ""
    verb = "writing" if largest.role == "output" else "reading"
    return f"Most of its traffic is {verb} its {largest.dtype} {largest.role}."


def details(layer: Layer, chip: Chip, total: int, count: int = 1) -> dict[str, str]:
    """Of a row that sums so many equal layers."""
    shapes = (f"{role} {', '.join(map(_shape, own))}" for role, own in layer.shapes.items() if own)
    by_role = (
        [axis for axis in layer.tiles if axis.role == role and axis.size > 1] for role in _ROLES
    )
    tiles = (
        f"{own[0].role} {_shape([a.tile for a in own])} of {_shape([a.size for a in own])}"
        for own in by_role
        if own
    )
    operands = (f"{own.dtype} {own.role} {_PLACES[own.memory]}" for own in layer.operands)
    at_peak = layer.cycles_at_peak(chip)
    used = percent(at_peak / max(layer.cycles, 1))
    facts = {
        "Stands for": f"{count} equal layers. Cycles, MACs and bytes are their sums." * (count > 1),
        "Operators": ", ".join(layer.ops),
        "Shapes": "; ".join(shapes),
        "Format": f"{layer.format}: {scaled(layer.macs)} MACs, at {used} of the peak"
        if layer.macs
        else "",
        "Cycles": f"{layer.cycles:,}, which is {percent(layer.cycles / max(total, 1))} of all, "
        f"between {layer.start:,} and {layer.end:,}",
        "Bound by": BOUNDS[layer.bound],
        "Why": " ".join(filter(None, [layer.reason, _traffic(layer, count)])),
        "Its own bound": f"{layer.least_cycles:,} cycles at peak; it takes "
        f"{layer.cycles / max(layer.least_cycles, 1):,.1f} times that",
        "Busy": f"matrix unit {layer.matrix_cycles:,}, vector unit {layer.vector_cycles:,} cycles; "
        f"{scaled(layer.dram_bytes, 'B')} of DRAM traffic",
        "Exchanges": f"{scaled(layer.interconnect_bytes, 'B')} to other cards, in "
        f"{layer.interconnect_cycles:,} cycles"
        if layer.interconnect_bytes
        else "",
        "Group": f"that of {layer.group}; it runs in {layer.kernel_runs:,} parts"
        if layer.group
        else "none",
        "Tiles": f"{'; '.join(tiles) or 'whole'}, on {layer.cores} of {chip.cores} cores",
        "Operands": "; ".join(operands),
        "SRAM holds": f"{binary(layer.resident_bytes // chip.clusters)} of activations, of the "
        f"{binary(chip.sram_bytes)} in each of {chip.clusters} clusters",
    }
    return {label: text for label, text in facts.items() if text}
