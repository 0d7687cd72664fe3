"""Finds the range of each product's operands, by running the float model on the host."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from lite_mlu.data.feeds import conform
from lite_mlu.model import Model
from lite_mlu.network.options import ScaleEntry
from lite_mlu.planning.plan_maker import watched_values
from lite_mlu.quantization.histogram import METHODS, Histogram
from mlu_sim.dtypes import is_float
from mlu_sim.errors import Error
from mlu_sim.isa.notation import lookup

DEFAULT_METHOD = "mse"
_LEVELS = {"int8": 255, "int16": 65535}
_log = logging.getLogger(__name__)


def calibrate(
    model: Model,
    data: Iterable[Mapping[str, Any]],
    method: str = DEFAULT_METHOD,
) -> tuple[ScaleEntry, ...]:
    """Ranges for both integer formats. The data is read once, a batch at a time."""
    choose = lookup(method, METHODS, "calibration method")
    if isinstance(data, Mapping):
        data = [data]
    if not isinstance(data, Iterable):
        raise Error(
            f"Calibration data is a path or an iterable of dicts, not {type(data).__name__}."
        )
    reference = model.host_twin(taps_watched=True)
    elements = 0
    histograms: dict[tuple[str, str], Histogram] = defaultdict(Histogram)
    for count, feeds in enumerate(data, 1):
        _log.info("Calibrating on batch %d", count)
        try:
            arrays = conform(model.network.inputs, feeds)
            values, _ = reference.run(arrays)
        except Error as fault:
            raise Error(f"Calibration batch {count}: {fault}") from None
        elements += sum(array.size for array in arrays.values())
        for (layer, role), operand in watched_values(values).items():
            if not is_float(operand.dtype):
                continue
            if not np.isfinite(operand).all():
                raise Error(
                    f"In calibration batch {count}, a NaN or an infinity reaches layer {layer!r}."
                )
            histograms[layer, role].add(operand)
    if not elements:
        raise Error("The calibration data is empty.")
    return tuple(
        ScaleEntry.model_validate(
            {"layer": layer, "operand": role, "format": name, "low": low, "high": high}
        )
        for (layer, role), histogram in histograms.items()
        for name, levels in _LEVELS.items()
        for low, high in [choose(histogram, levels)]
    )
