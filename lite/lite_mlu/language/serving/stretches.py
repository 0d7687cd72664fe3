"""Between which compiled sizes a step is interpolated.

A step's time is no smooth curve: it bends where the array takes over from DRAM as the bound, and
jumps where a tensor outgrows the SRAM. So a stretch is halved until its middle lies on its line.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lite_mlu.language.serving.requests import MOST_TOKENS
from mlu_sim.dtypes import Array

# A few rows take much the same time as one, so those stretches start longer.
_FIRST_ENDS = [1, 4, *(1 << n for n in range(4, MOST_TOKENS.bit_length() + 1))]
_STRAIGHT = 0.02  # how far off the line a middle may be. Within its halves, sizes are closer.
_FEW = 128  # with so few rows a cost is nearly flat, and a jump is not much off the line either
_SHORTEST = 1.03  # high over low. To find where exactly a jump lies is not worth the builds.


class Stretch(NamedTuple):
    low: int
    high: int

    @staticmethod
    def around(size: float, ends: Sequence[int]) -> "Stretch":
        position = bisect.bisect_left(ends, size)
        return Stretch(ends[position - (ends[position] > size)], ends[position])

    @property
    def middle(self) -> int:
        low, high = self
        return math.isqrt(low * high) if high > 2 * low else (low + high) // 2

    def on_a_line(self, size: float, cost_at: Callable[[int], Array]) -> Array:
        if self.low == self.high:
            return cost_at(self.low)
        share = (size - self.low) / (self.high - self.low)
        return np.asarray(cost_at(self.low) * (1 - share) + cost_at(self.high) * share)

    def on_a_power(self, size: float, cost_at: Callable[[int], Array]) -> Array:
        """For a cost that grows as some power of the size."""
        if self.low == self.high:
            return cost_at(self.low)
        share = math.log(size / self.low, self.high / self.low)
        return np.asarray(cost_at(self.low) ** (1 - share) * cost_at(self.high) ** share)


def straight_stretch(size: int, costs: Callable[[Stretch, int], Sequence[Array]]) -> Stretch:
    """`costs` are those of some steps of a size, as they are interpolated within a stretch."""

    def seconds(stretch: Stretch, size: int) -> Array:
        return np.array([cost[:-1].sum() for cost in costs(stretch, size)])

    stretch = Stretch.around(size, _FIRST_ENDS)
    while stretch.low < size < stretch.high and stretch.high > _SHORTEST * stretch.low:
        middle = stretch.middle
        errors = seconds(stretch, middle) / seconds(Stretch(middle, middle), middle) - 1
        stretch = Stretch.around(size, [stretch.low, middle, stretch.high])
        if abs(errors).max() <= (_STRAIGHT if middle > _FEW else _STRAIGHT / 2):
            break
    return stretch
