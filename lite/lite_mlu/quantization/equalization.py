"""Moves the channels' ranges between an activation and the weights that it meets.

A channel that is divided by a small factor is rounded more finely, and its weights more coarsely.
It is also clipped sooner, which the data that gave its range cannot show. So each rule for the
factors is also made without the item that has a channel's peak, and judged on that item.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lite_mlu.quantization.feedback import surprises
from lite_mlu.quantization.moments import Extremes, Moments
from mlu_sim.dtypes import FLOAT32, Array

_STRENGTHS = 0.25, 0.5, 0.7, 0.85  # short of 1, since other data will exceed a channel's extremes
_LEAST_NEED = 1e-3  # of a channel that was all but silent
_STEP_TO_NOISE = 12  # a step squared, over the mean squared error of rounding to it
# One item cannot be left out. If it has so many values, another is taken to go this much further.
_FEWEST_VALUES = 16
_SURPRISE = 3
_WORTH_IT = 0.7  # of the squared error without factors, which cost a multiplication


class _Reader:
    """Predicts a product's squared error, relative to the variance of each output."""

    def __init__(self, moments: Moments) -> None:
        self._filter = moments.filter
        self._squares = np.square(self._filter.matrices.array(), dtype=FLOAT32)
        self._surprises = surprises(moments)[:, None]
        variances = (self._squares * self._surprises).sum(2, keepdims=True)
        self._importance = 1 / (variances + 0.1 * variances.mean() + 1e-30) / variances.size
        self._exposure = (self._squares * self._importance).sum(1, keepdims=True)

    @property
    def peaks(self) -> Array:
        """Of each channel's weights, relative to the largest of their filters."""
        shares = self._squares / (self._squares.max(2, keepdims=True) + 1e-30)
        return np.asarray(np.sqrt(shares.max(1).reshape(-1, self._filter.taps).max(1)))

    def error_from(self, noise: Array) -> float:
        """`noise` is the mean squared error of each channel."""
        return float((self._exposure * self._filter.by_term(noise)).sum())

    def error_of_weights(self, factors: Array) -> float:
        by_term = self._filter.by_term(factors) ** 2
        steps = (self._squares * by_term).max(2, keepdims=True) / 127**2
        spread = (self._surprises / by_term).sum(2, keepdims=True)
        return float((steps * self._importance * spread).sum()) / _STEP_TO_NOISE


class _Rule(NamedTuple):
    strength: float
    by_weights: Array  # each channel's divisor

    def raw_factors(self, needs: Array) -> Array:
        return np.asarray(np.maximum(needs, _LEAST_NEED) ** self.strength / self.by_weights)

    def factors(self, needs: Array, seen_needs: Array) -> Array:
        """At most 1 for the `seen_needs`. Nothing is known of a silent channel, so it keeps 1."""
        largest = self.raw_factors(seen_needs)[seen_needs > 0].max()
        return np.where(needs > 0, self.raw_factors(needs) / largest, 1)


def _clipping(peaks: Array, limits: Array, count: float) -> Array:
    """The mean squared loss of `count` values that thin out exponentially towards their peak."""
    excess = np.maximum(peaks - limits, 0).astype(float)
    spread = np.maximum(peaks, np.finfo(FLOAT32).tiny).astype(float) / math.log(max(count, 1.01))
    reach = excess / spread
    of_others = 2 * spread**2 * (np.expm1(reach) - reach - reach**2 / 2)
    return np.asarray((excess**2 + np.maximum(of_others, 0)).sum(0) / count)


def factors_for(extremes: Extremes, readers: Sequence[Moments]) -> tuple[float, ...]:
    """Of three digits, and at most 1. There are none if they gain little."""
    needs = extremes.needs(extremes.peaks)
    is_lone = extremes.items == 1
    if not needs.any() or (is_lone and extremes.values_in_an_item < _FEWEST_VALUES):
        return ()
    known = extremes.peaks if is_lone else extremes.runners_up
    unseen = np.minimum(extremes.peaks * (_SURPRISE if is_lone else 1), extremes.range)
    step = float(extremes.range.sum()) / 255
    products = list(map(_Reader, readers))

    def error(factors: Array, blind_factors: Array) -> float:
        stretch = float((needs / factors).max())
        limits = blind_factors * stretch * extremes.range
        noise = (factors * stretch * step) ** 2 / _STEP_TO_NOISE
        noise += _clipping(unseen, limits, extremes.values_in_an_item) / extremes.items
        if not products:
            return float((noise / (needs + 0.3 * needs.mean()) ** 2).sum())
        return sum(own.error_from(noise) + own.error_of_weights(factors) for own in products)

    ones = np.ones_like(needs)
    weight_peaks = np.max([product.peaks for product in products] or [ones], 0).clip(0.01)
    rules = [_Rule(own, weight_peaks**share) for share in (0, 0.5) for own in _STRENGTHS]
    errors = [
        error(rule.factors(needs, needs), rule.factors(extremes.needs(known), needs))
        for rule in rules
    ]
    if min(errors) >= _WORTH_IT * error(ones, ones):
        return ()
    best = rules[int(np.argmin(errors))].factors(needs, needs)
    return tuple(float(f"{factor:.3g}") for factor in best)
