"""What calibration keeps of a value, in memory that does not grow with the data."""

import math
from collections.abc import Sequence

import numpy as np

from lite_mlu.planning.precision.filters import Filter
from mlu_sim.dtypes import FLOAT32, Array
from mlu_sim.isa.index import ceil_div

_MOST_TERMS = 768  # in a block whose correlations are kept
_WINDOWS_PER_ITEM = 1024


class Extremes:
    """Of each channel: its lowest and highest value, and those that the next best item reaches."""

    def __init__(self, axis: int, channels: int) -> None:
        self.axis = axis
        self.items = 0
        self._values = 0  # of each channel
        # [side, rank, channel]: magnitudes below and above 0, of the first item and the second.
        self._peaks = np.zeros((2, 2, channels), FLOAT32)

    def fits(self, x: Array) -> bool:
        return self.axis < x.ndim and x.shape[self.axis] == self._peaks.shape[-1]

    def add(self, x: Array) -> None:
        """Its items lie along the first axis, unless the channels do."""
        axis = self.axis or 1
        x = x if self.axis else x[None]
        within = tuple(own for own in range(1, x.ndim) if own != axis)
        by_item = np.concatenate([self._peaks, [-x.min(within), x.max(within)]], 1)
        self._peaks = -np.partition(-by_item, (0, 1), 1)[:, :2]
        self.items += len(x)
        self._values += x.size // x.shape[axis]

    @property
    def values_in_an_item(self) -> float:
        return self._values / self.items

    @property
    def peaks(self) -> Array:
        """[side, channel]."""
        return self._peaks[:, 0]

    @property
    def runners_up(self) -> Array:
        """What the peaks would be without the item that has each."""
        return self._peaks[:, 1]

    @property
    def range(self) -> Array:
        """[side, 1]: the peaks over all channels."""
        return np.asarray(np.maximum(self.peaks.max(1, keepdims=True), np.finfo(FLOAT32).tiny))

    def needs(self, peaks: Array) -> Array:
        """The share of the whole range that each channel takes."""
        return np.asarray((peaks / self.range).max(0))


class Moments:
    """The means and covariances of the terms that a filter multiplies."""

    def __init__(self, filter_: Filter, centred: bool) -> None:
        """Unless they are `centred`, the covariances are about 0."""
        self.filter = filter_
        self._centred = centred
        groups, _, terms = filter_.shape
        size = ceil_div(terms, ceil_div(terms, _MOST_TERMS))
        self.blocks = [slice(start, min(start + size, terms)) for start in range(0, terms, size)]
        self.count = 0
        self._origin = np.zeros((groups, terms), FLOAT32)  # near the mean, so that float32 will do
        self._sums = np.zeros((groups, terms))
        self._products = [np.zeros((groups, *[b.stop - b.start] * 2), FLOAT32) for b in self.blocks]
        self._random = np.random.default_rng(0)

    def add(self, x: Array) -> None:
        rows = self._rows(x)
        if self._centred and not self.count:
            self._origin = rows.mean(2)
        rows = rows - self._origin[..., None]
        self.count += rows.shape[2]
        self._sums += rows.sum(2)
        for block, products in zip(self.blocks, self._products, strict=True):
            products += rows[:, block] @ rows[:, block].mT

    @property
    def means(self) -> Array:
        """[group, term]."""
        return np.asarray(self._origin + self._sums / self.count)

    def covariances(self, number: int) -> Array:
        """[group, term, term], within one block."""
        offsets = self._sums[:, self.blocks[number]] / self.count * self._centred
        return np.asarray(
            self._products[number] / self.count - offsets[..., None] * offsets[:, None]
        )

    def _rows(self, x: Array) -> Array:
        """[group, term, sample]."""
        groups, _, terms = self.filter.shape
        if self.filter.channel_axis != 1:
            return x.reshape(1, -1, terms).mT
        taps = self.filter.weights.shape[2:]
        count = len(x) * min(math.prod(x.shape[2:]), _WINDOWS_PER_ITEM)
        places = self._random.choice(x.size // x.shape[1], count, replace=False)
        items, *centres = np.unravel_index(np.sort(places), (len(x), *x.shape[2:]))
        if self.filter.kind == "ConvTranspose":  # an output pixel meets only some of the taps
            meets = np.arange(self.filter.taps)[:, None] == np.arange(count) % self.filter.taps
            return np.reshape(_at(x, items, centres)[:, None] * meets, (groups, terms, count))
        offsets = np.indices(taps).reshape(len(taps), -1, 1)
        dilations = self.filter.attributes.get("dilations", [1] * len(taps))
        axes = zip(centres, offsets, taps, dilations, strict=True)
        pixels = [centre + (offset - size // 2) * step for centre, offset, size, step in axes]
        clipped = [own.clip(0, size - 1) for own, size in zip(pixels, x.shape[2:], strict=True)]
        inside = np.equal(pixels, clipped).all(0)
        return np.reshape(_at(x, items, clipped) * inside, (groups, terms, count))


def _at(x: Array, items: Array, pixels: Sequence[Array]) -> Array:
    """[channel, ...]."""
    places = np.ravel_multi_index((items, *pixels), (len(x), *x.shape[2:]))
    return np.moveaxis(x, 1, 0).reshape(x.shape[1], -1).take(places, 1)
