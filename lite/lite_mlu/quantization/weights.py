"""The rows of the scale table that say how a product's weights are rounded."""

import numpy as np

from lite_mlu.network.options import WeightEntry
from lite_mlu.planning.precision.filters import checksum, packed, steps_of
from lite_mlu.planning.precision.rounding import Site
from lite_mlu.quantization.feedback import rounded
from lite_mlu.quantization.moments import Moments
from mlu_sim.dtypes import FLOAT32, INT8


def int8_entry(site: Site, moments: Moments, factors: tuple[float, ...]) -> WeightEntry:
    filter_ = moments.filter
    groups, _, terms = filter_.shape
    by_term = np.ones((groups, 1, terms), FLOAT32)
    by_term = filter_.by_term(np.array(factors, FLOAT32)) if factors else by_term
    ideal = filter_.matrices.array().astype(FLOAT32) * by_term
    steps = steps_of(ideal, INT8)
    codes = rounded(ideal, steps, (-127, 127), moments, by_term)
    bias = ((ideal - codes * steps) * (moments.means[:, None] / by_term)).sum(2)
    return WeightEntry(
        layer=site.layer,
        operand=site.role,
        format="int8",
        checksum=checksum(steps),
        bias=tuple(float(f"{value:.4g}") for value in bias.ravel()),
        nudges=packed((codes - np.rint(ideal / steps)).clip(-127, 127)),
    )


def int4_entry(site: Site, moments: Moments) -> WeightEntry | None:
    """It has no bias to correct, so the terms' means count among their errors."""
    narrow = moments.filter.in_blocks()
    if not (narrow and narrow.scale):
        return None
    ideal = moments.filter.matrices.array().astype(FLOAT32)
    steps = narrow.scale.array().astype(FLOAT32).repeat(narrow.block, 1)[:, : ideal.shape[2]]
    ones = np.ones_like(ideal[:, :1])
    codes = rounded(ideal, np.where(steps, steps, np.float32(1e-30)), (-8, 7), moments, ones)
    return WeightEntry(
        layer=site.layer,
        operand=site.role,
        format="int4",
        checksum=checksum(narrow.scale.array()),
        nudges=packed(codes[0] - narrow.codes.array().astype(INT8)),
    )
