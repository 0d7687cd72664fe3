"""Gathers what calibration needs to know of each activation, from runs on the host."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np

from lite_mlu.model import Model
from lite_mlu.network.options import ScaleEntry
from lite_mlu.planning.precision.filters import Filter
from lite_mlu.planning.precision.rounding import RESULT, Recipe, Site
from lite_mlu.quantization.histogram import Histogram, Range
from lite_mlu.quantization.moments import Extremes, Moments
from lite_mlu.quantization.replay import Feeds, Replay, in_steps, naming_the_batch
from lite_mlu.quantization.simulation import stored_in
from mlu_bridges.builder import along
from mlu_sim.dtypes import FLOAT32, Array, is_float
from mlu_sim.errors import Error
from mlu_sim.formats import FORMATS

Scales: TypeAlias = tuple[ScaleEntry, ...]
# int16 can spare a bit for data that exceeds what calibration saw.
HEADROOM: dict[Literal["int8", "int16"], int] = {"int8": 1, "int16": 2}
_FINER = 0.9  # of a fixed step, below which a step for each row is worth a try
_FILLER = -1e9  # masks add this, or less, to what is to be dropped


@dataclass(eq=False)
class Activation:
    """A value, with the sites that round it alike."""

    sites: list[Site]
    extremes: Extremes | None  # None if its channels cannot have factors
    readers: dict[Site, Moments]  # by the site of their weights
    factors: tuple[float, ...] = ()
    histogram: Histogram = field(default_factory=Histogram)
    rows: int = 0  # that products with weights have read
    squared_peaks: float = 0  # of those rows, summed
    weighted: list[str] = field(default_factory=list)  # the layers that read it by rows

    @property
    def is_only_stored(self) -> bool:
        return all(site.role == RESULT for site in self.sites)

    def survey(self, x: Array) -> None:
        if self.extremes and not self.extremes.fits(x):
            self.extremes, self.readers = None, {}
        if self.extremes:
            self.extremes.add(x)
        for moments in self.readers.values():
            moments.add(x)

    def count(self, x: Array) -> None:
        if self.extremes and self.factors:
            x = x / along(np.array(self.factors, FLOAT32), self.extremes.axis, x.ndim)
        self.histogram.add(x)
        if self.weighted:
            peaks = np.maximum(x.max(-1), -x.min(-1))
            self.rows += peaks.size
            self.squared_peaks += float(np.square(peaks, dtype=float).sum())

    @property
    def is_uneven(self) -> bool:
        """Whether the usual row would get a much finer step from a scale of its own."""
        span = self.histogram.high - self.histogram.low
        return 4 * self.squared_peaks < self.rows * (_FINER * span) ** 2

    def entries(self, choose: Callable[[Histogram, int], Range]) -> Iterator[ScaleEntry]:
        for name, headroom in HEADROOM.items():
            low, high = choose(self.histogram, np.iinfo(name).max - np.iinfo(name).min)
            for layer, role in self.sites:
                yield ScaleEntry(
                    layer=layer,
                    operand=role,
                    format=name,
                    low=low * headroom,
                    high=high * headroom,
                    factors=self.factors,
                )


class Survey:
    def __init__(self, model: Model, first: Feeds) -> None:
        self.activations: list[Activation] = []
        options = model.options
        takes_ranges = FORMATS["int8"] in options.formats and not options.per_token
        self.only_weights = options.weights == "int4" and not takes_ranges
        self._met: set[Site] = set()
        self.stored = stored_in(model, first)
        self.reference = model.host_twin(taps_watched=True, recipe=Recipe(stored=self.stored))

    def values(self, replay: Replay, doing: str) -> Iterator[tuple[Activation, Array]]:
        for index in in_steps(range(len(replay)), doing):
            with naming_the_batch(replay.number_of(index)):
                yield from self._values_in(replay[index])

    def ranges(self, replay: Replay, choose: Callable[[Histogram, int], Range]) -> Scales:
        """Of this data, and of what has been counted before."""
        for activation, x in self.values(replay, "Measuring ranges"):
            activation.count(x)
        return tuple(entry for own in self.activations for entry in own.entries(choose))

    def _values_in(self, feeds: Feeds) -> Iterator[tuple[Activation, Array]]:
        _, plans, watched = self.reference.run(feeds)
        values = {
            site: real
            for site, own in watched.items()
            if (real := [x for x in own if is_float(x.dtype) and x.size])
        }
        filters = {site: own for plan in plans for site, own in plan.filters.items()}
        self._meet(values, filters)
        for activation in self.activations:
            site = next((site for site in activation.sites if site in values), None)
            for x in values[site] if site else ():
                if activation.is_only_stored and np.min(x) <= _FILLER:
                    activation.sites = []  # a later maximum drops it, so it stays in floats
                    break
                if not np.isfinite(x).all():
                    raise Error(
                        f"A NaN or an infinity reaches layer {activation.sites[0].layer!r}."
                    )
                yield activation, x.astype(FLOAT32, copy=False)

    def _meet(self, values: Mapping[Site, list[Array]], filters: Mapping[Site, Filter]) -> None:
        """Sites that have the same value, with its channels along the same axis, share a coding."""
        new: dict[tuple[int | None, ...], Activation] = {}
        for site in [site for site in values if site not in self._met]:
            self._met.add(site)
            x = values[site][-1]
            weights = Site(site.layer, site.role.replace("x", "w"))
            filter_ = filters.get(weights)
            axis = filter_.channel_axis if filter_ else None
            axis = self.stored[site.layer] if site.role == RESULT else axis
            axis = None if axis is None else axis % x.ndim
            extremes = None if axis is None else Extremes(axis, x.shape[axis])
            activation = new.setdefault(
                (axis, *map(id, values[site])), Activation([], extremes, {})
            )
            activation.sites.append(site)
            if filter_ and extremes:
                activation.readers[weights] = Moments(filter_, centred=not self.only_weights)
                if filter_.kind == "MatMul" and site.role == "x":
                    activation.weighted.append(site.layer)
        self.activations += new.values()
