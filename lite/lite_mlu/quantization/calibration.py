"""Chooses how each value and weight is rounded, from runs of the float model on the host."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
from threadpoolctl import threadpool_limits

from lite_mlu.model import Model
from lite_mlu.network.options import Calibration, ScaleEntry, WeightEntry
from lite_mlu.planning.precision.clipping import worst_clipping
from lite_mlu.planning.precision.filters import Filter
from lite_mlu.planning.precision.rounding import RESULT, Recipe, Site
from lite_mlu.quantization.equalization import factors_for
from lite_mlu.quantization.histogram import METHODS, Histogram, Range
from lite_mlu.quantization.judge import Judge
from lite_mlu.quantization.moments import Extremes, Moments
from lite_mlu.quantization.replay import Feeds, Replay, in_steps, naming_the_batch, recorded
from lite_mlu.quantization.sensitivity import spared
from lite_mlu.quantization.simulation import stored_in
from lite_mlu.quantization.weights import int4_entry, int8_entry
from mlu_bridges.builder import along
from mlu_sim.dtypes import FLOAT32, Array, is_float
from mlu_sim.errors import Error
from mlu_sim.execution.threads import host_threads
from mlu_sim.formats import FORMATS
from mlu_sim.isa.notation import lookup

Scales: TypeAlias = tuple[ScaleEntry, ...]
_log = logging.getLogger(__name__)
DEFAULT_METHOD = "mse"
# int16 can spare a bit for data that exceeds what calibration saw.
_HEADROOM: dict[Literal["int8", "int16"], int] = {"int8": 1, "int16": 2}
_FINER = 0.9
_HELD_BACK = 8  # one item in so many
_MOST_HELD_BACK = 64
_PIECES, _PIECE_ELEMENTS = 8, 160_000  # of the data, on which the error is measured
_FILLER = -1e9  # masks add this, or less, to what is to be dropped


@dataclass(eq=False)
class _Activation:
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
    def __init__(self, model: Model, first: Feeds) -> None:
        self.activations: list[_Activation] = []
        options = model.options
        takes_ranges = FORMATS["int8"] in options.formats and not options.per_token
        self.only_weights = options.weights == "int4" and not takes_ranges
        self._met: set[Site] = set()
        self.stored = stored_in(model, first)
        self.reference = model.host_twin(taps_watched=True, recipe=Recipe(stored=self.stored))

    def values(self, replay: Replay, doing: str) -> Iterator[tuple[_Activation, Array]]:
        for index in in_steps(range(len(replay)), doing):
            with naming_the_batch(replay.number_of(index)):
                yield from self._values_in(replay[index])

    def ranges(self, replay: Replay, choose: Callable[[Histogram, int], Range]) -> Scales:
        """Of this data, and of what has been counted before."""
        for activation, x in self.values(replay, "Measuring ranges"):
            activation.count(x)
        return tuple(entry for own in self.activations for entry in own.entries(choose))

    def _values_in(self, feeds: Feeds) -> Iterator[tuple[_Activation, Array]]:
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
        new: dict[tuple[int | None, ...], _Activation] = {}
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
                (axis, *map(id, values[site])), _Activation([], extremes, {})
            )
            activation.sites.append(site)
            if filter_ and extremes:
                activation.readers[weights] = Moments(filter_, centred=not self.only_weights)
                if filter_.kind == "MatMul" and site.role == "x":
                    activation.weighted.append(site.layer)
        self.activations += new.values()


def calibrate(
    model: Model, data: Iterable[Mapping[str, Any]], method: str = DEFAULT_METHOD
) -> Calibration:
    """For both integer formats, or for int4 weights."""
    choose = lookup(method, METHODS, "calibration method")
    with threadpool_limits(host_threads(), "blas"), recorded(model, data) as whole:
        survey = _Survey(model, whole[0])
        has_ranges = model.options.precision in _HEADROOM and not model.options.per_token
        spare = min(whole.items // _HELD_BACK, _MOST_HELD_BACK) if has_ranges else 0
        replay, held_back = whole.without_last(spare)
        for activation, x in survey.values(replay, "Measuring channels"):
            activation.survey(x)
        roundings = tuple(filter(None, _roundings(survey)))
        table = Calibration(survey.ranges(replay, choose), roundings)
        if table.scales and has_ranges and model.options.precision == "int8":
            uneven = [
                layer for own in survey.activations if own.is_uneven for layer in own.weighted
            ]
            table = spared(_judge(model, survey, replay), table, uneven)
        if not (table.scales and has_ranges):
            return table
        table = _tested(model, survey, table, held_back or replay, bool(held_back))
        if not held_back:
            return table
        # They have done their duty, and the ranges may as well hold them too.
        kept = {(own.layer, own.operand) for own in table.scales}
        scales = survey.ranges(held_back, choose)
        dropped = {(own.layer, RESULT) for own in scales} - kept
        return table._replace(
            scales=tuple(e for e in scales if (e.layer, e.operand) not in dropped)
        )


def _roundings(survey: _Survey) -> Iterator[WeightEntry | None]:
    """It also chooses the factors, on which they depend."""
    for activation in in_steps(survey.activations, "Rounding weights"):
        readers, activation.readers = activation.readers, {}
        if survey.only_weights:
            yield from (int4_entry(*reader) for reader in readers.items())
            continue
        if activation.extremes and activation.sites:
            activation.factors = factors_for(activation.extremes, list(readers.values()))
        yield from (int8_entry(*reader, activation.factors) for reader in readers.items())


def _judge(model: Model, survey: _Survey, replay: Replay) -> Judge:
    pieces = replay.pieces(_PIECES, _PIECE_ELEMENTS)
    return Judge(model, survey.stored, [pieces[index] for index in range(len(pieces))])


def _tested(
    model: Model, survey: _Survey, table: Calibration, replay: Replay, is_unseen: bool
) -> Calibration:
    """With how much its ranges clip on this data, and its error if that had no part in it."""
    strategy = model.with_options(**table._asdict()).strategy
    judge = _judge(model, survey, replay)
    runs = map(survey.reference.run, judge.pieces)
    clipping = max(worst_clipping(run, strategy.recipe, strategy.precision) for run in runs).loss
    error = judge(table) if is_unseen else None
    outcome = f"no error is known, since it takes {_HELD_BACK} items to hold one back"
    if error is not None:
        outcome = f"the error is {error:.2%} on the items that were held back"
    _log.info("Calibrated: %s.", outcome, extra={"lasting": True})
    return table._replace(held_back_error=error, clipping=clipping)
