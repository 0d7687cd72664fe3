"""Chooses how each value and weight is rounded, from runs of the float model on the host."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from lite_mlu.model import Model
from lite_mlu.network.options import Calibration, ScaleEntry
from lite_mlu.planning.precision.filters import Filter
from lite_mlu.planning.precision.rounding import RESULT, Recipe, Site
from lite_mlu.quantization.equalization import factors_for
from lite_mlu.quantization.histogram import METHODS, Histogram, Range
from lite_mlu.quantization.moments import Extremes, Moments
from lite_mlu.quantization.replay import Replay, in_steps, naming_the_batch, recorded
from lite_mlu.quantization.sensitivity import spared
from lite_mlu.quantization.simulation import stored_in
from lite_mlu.quantization.weights import int4_entry, int8_entry
from mlu_bridges.builder import along
from mlu_sim.dtypes import FLOAT32, Array, is_float
from mlu_sim.errors import Error
from mlu_sim.formats import FORMATS
from mlu_sim.isa.notation import lookup

DEFAULT_METHOD = "mse"
# int16 can spare a bit for data that exceeds what calibration saw.
_HEADROOM: dict[Literal["int8", "int16"], int] = {"int8": 1, "int16": 2}
_FILLER = -1e9  # masks add this, or less, to what is to be dropped


@dataclass(eq=False)
class _Activation:
    """A value, with the sites that round it alike."""

    sites: list[Site]
    extremes: Extremes | None  # None if its channels cannot have factors
    readers: dict[Site, Moments]  # by the site of their weights
    factors: tuple[float, ...] = ()
    histogram: Histogram = field(default_factory=Histogram)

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

    def entries(self, choose: Callable[[Histogram, int], Range]) -> Iterator[ScaleEntry]:
        for name, headroom in _HEADROOM.items():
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


class _Survey:
    def __init__(self, model: Model, replay: Replay) -> None:
        self.activations: list[_Activation] = []
        options = model.options
        takes_ranges = FORMATS["int8"] in options.formats and not options.per_token
        self.only_weights = options.weights == "int4" and not takes_ranges
        self._replay = replay
        self._met: set[Site] = set()
        self._stored = stored_in(model, replay[0])
        self._reference = model.host_twin(taps_watched=True, recipe=Recipe(stored=self._stored))

    def values(self, doing: str) -> Iterator[tuple[_Activation, Array]]:
        for number in in_steps(range(len(self._replay)), doing):
            with naming_the_batch(number):
                yield from self._values_in(number)

    def _values_in(self, number: int) -> Iterator[tuple[_Activation, Array]]:
        _, plans, watched = self._reference.run(self._replay[number])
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
        new: dict[tuple[int | None, ...], _Activation] = {}
        for site in [site for site in values if site not in self._met]:
            self._met.add(site)
            x = values[site][-1]
            weights = Site(site.layer, site.role.replace("x", "w"))
            filter_ = filters.get(weights)
            axis = filter_.channel_axis if filter_ else None
            axis = self._stored[site.layer] if site.role == RESULT else axis
            axis = None if axis is None else axis % x.ndim
            extremes = None if axis is None else Extremes(axis, x.shape[axis])
            activation = new.setdefault(
                (axis, *map(id, values[site])), _Activation([], extremes, {})
            )
            activation.sites.append(site)
            if filter_ and extremes:
                activation.readers[weights] = Moments(filter_, centred=not self.only_weights)
        self.activations += new.values()


def calibrate(
    model: Model, data: Iterable[Mapping[str, Any]], method: str = DEFAULT_METHOD
) -> Calibration:
    """For both integer formats, or for int4 weights."""
    choose = lookup(method, METHODS, "calibration method")
    with recorded(model.network.inputs, data) as replay:
        survey = _Survey(model, replay)
        for activation, x in survey.values("Measuring channels"):
            activation.survey(x)
        roundings = []
        for activation in in_steps(survey.activations, "Rounding weights"):
            readers, activation.readers = activation.readers, {}
            if survey.only_weights:
                roundings += [int4_entry(*reader) for reader in readers.items()]
                continue
            if activation.extremes and activation.sites:
                activation.factors = factors_for(activation.extremes, list(readers.values()))
            roundings += [int8_entry(*reader, activation.factors) for reader in readers.items()]
        for activation, x in survey.values("Measuring ranges"):
            activation.count(x)
        scales = (entry for own in survey.activations for entry in own.entries(choose))
        table = Calibration(tuple(scales), tuple(filter(None, roundings)))
        is_int8 = model.options.precision == "int8" and not model.options.per_token
        return spared(model, table, replay) if is_int8 else table
