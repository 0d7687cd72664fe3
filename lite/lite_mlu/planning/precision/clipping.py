"""How much of the float model's values lies outside the ranges of a scale table."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from lite_mlu.planning.plan import Outcome
from lite_mlu.planning.precision.filters import Filter
from lite_mlu.planning.precision.rounding import Recipe, Site
from mlu_bridges.precision import Precision
from mlu_sim.dtypes import FLOAT32, is_float

_TIMES_THE_USUAL = 3
_HARMLESS = 0.1


class Clipping(NamedTuple):
    loss: float  # relative L2
    layer: str

    def warning(self, usual: float) -> str | None:
        """If it is far more than the `usual` loss, which calibration saw."""
        if self.loss <= max(_TIMES_THE_USUAL * usual, _HARMLESS):
            return None
        return (
            f"These inputs saturate the calibrated ranges: layer {self.layer!r} loses "
            f"{self.loss:.0%} of an operand, where calibration saw {usual:.0%} at most. "
            "The outputs may be far off. Calibrate on data like this."
        )


def worst_clipping(watched_run: Outcome, recipe: Recipe, precision: Precision) -> Clipping:
    filters = {site: own for plan in watched_run.plans for site, own in plan.filters.items()}
    return max(_clippings(watched_run, filters, recipe, precision), default=Clipping(0, ""))


def _clippings(
    run: Outcome, filters: Mapping[Site, Filter], recipe: Recipe, precision: Precision
) -> Iterator[Clipping]:
    for site, values in run.watched.items():
        entry = recipe.scales.get((*site, str(precision.calibrated(site.layer))))
        if not entry or precision.scales_each_token(site.layer):
            continue
        filter_ = filters.get(Site(site.layer, site.role.replace("x", "w")))
        axis = filter_.channel_axis if filter_ else None
        for value in (own for own in values if is_float(own.dtype) and own.size):
            x = np.moveaxis(value, axis or 0, -1).astype(FLOAT32) if value.ndim else value
            fits = axis is not None and len(entry.factors) == x.shape[-1]
            factors = np.array(entry.factors if fits else 1, FLOAT32)
            kept = x.clip(min(entry.low, 0) * factors, max(entry.high, 0) * factors)
            whole = float(np.linalg.norm(x.ravel("K")))
            if 0 < whole < np.inf:
                yield Clipping(float(np.linalg.norm((x - kept).ravel("K"))) / whole, site.layer)
