"""Moves some keys of a chip until it gives the measured times and watts."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lite_mlu.fitting.trials import Trial, Values
from mlu_sim.dtypes import Array
from mlu_sim.errors import Error

_PROBE = 0.04  # of a value: enough to rise above the rounding of cycles
_REACH = 5.0  # the logarithm of the most by which a value is multiplied or divided
_MARGIN = 0.1  # from a bound, near which SciPy's first steps are too short
_OUTLIER = 0.15  # a larger error counts by its size, and not by its square
_GOOD_ENOUGH = 0.01  # a step that gains less of the total error is the last
_MOST_STEPS = 12
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Unknowns:
    """A point has the logarithm of a factor for each, plus 1: SciPy's first step is as long."""

    start: Values
    groups: Sequence[Sequence[str]]  # of keys that move by one factor

    def at(self, point: Array) -> Values:
        factors = zip(self.groups, np.exp(point - 1).tolist(), strict=True)
        moved = {key: self.start[key] * factor for keys, factor in factors for key in keys}
        return {
            k: round(new) if isinstance(self.start[k], int) else new for k, new in moved.items()
        }

    @property
    def highest(self) -> list[float]:
        """An efficiency ends at 1."""

        def reach(key: str) -> float:
            return -math.log(self.start[key]) if key.endswith(".efficiency") else _REACH

        return [1 + min(map(reach, keys)) for keys in self.groups]

    @property
    def probes(self) -> list[float]:
        """An integer moves by 1 at least."""
        firsts = (self.start[first] for first, *_ in self.groups)
        return [max(_PROBE, isinstance(value, int) / value) for value in firsts]


class Solution(NamedTuple):
    values: Values
    idle_keys: list[str]  # on which no measurement depends


def solve(trials: Sequence[Trial], unknowns: Unknowns) -> Solution:
    """Least squares on the logarithms of the errors, and over those of the values."""
    from scipy.optimize import approx_fprime, least_squares

    def errors(point: Array) -> Array:
        _log.info("Fitting to %d runs", len(trials))
        values = unknowns.at(point)
        return np.log([ratio for trial in trials for ratio in _ratios(trial, values)])

    def slopes(point: Array) -> Array:
        """They are probed downwards, where no bound is near."""
        return np.atleast_2d(approx_fprime(point, errors, np.negative(unknowns.probes)))

    found = least_squares(
        errors,
        np.minimum(1, np.subtract(unknowns.highest, _MARGIN)),
        bounds=(1 - _REACH, unknowns.highest),
        jac=slopes,
        loss="soft_l1",
        f_scale=_OUTLIER,
        ftol=_GOOD_ENOUGH,
        max_nfev=_MOST_STEPS,
    )
    groups = zip(unknowns.groups, found.jac.T, strict=True)
    idle = [key for keys, slopes in groups if not slopes.any() for key in keys]
    return Solution(unknowns.at(found.x), idle)


def _ratios(trial: Trial, values: Values) -> list[float]:
    """Of the model's time and power to those that were measured."""
    measured = trial.measured
    try:
        seconds, watts = trial.at(values)
    except Error:  # no chip has these values, so the solver must step back
        return [np.exp(_REACH)] * (2 if measured.watts else 1)
    time = seconds / measured.seconds
    return [time, watts / measured.watts] if measured.watts else [time]
