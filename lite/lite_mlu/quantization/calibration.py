"""Chooses how each value and weight is rounded, from runs of the float model on the host."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from threadpoolctl import threadpool_limits

from lite_mlu.model import Model
from lite_mlu.network.options import Calibration, WeightEntry
from lite_mlu.planning.precision.clipping import worst_clipping
from lite_mlu.planning.precision.rounding import RESULT
from lite_mlu.quantization.equalization import factors_for
from lite_mlu.quantization.histogram import METHODS
from lite_mlu.quantization.judge import Judge
from lite_mlu.quantization.replay import Replay, in_steps, recorded
from lite_mlu.quantization.sensitivity import spared
from lite_mlu.quantization.survey import HEADROOM, Scales, Survey
from lite_mlu.quantization.weights import int4_entry, int8_entry
from mlu_sim.execution.threads import host_threads
from mlu_sim.isa.notation import lookup

DEFAULT_METHOD = "mse"
_HELD_BACK = 8  # one item in so many
_MOST_HELD_BACK = 64
_PIECES, _PIECE_ELEMENTS = 8, 160_000  # of the data, on which the error is measured
_log = logging.getLogger(__name__)


def calibrate(
    model: Model, data: Iterable[Mapping[str, Any]], method: str = DEFAULT_METHOD
) -> Calibration:
    """For both integer formats, or for int4 weights."""
    choose = lookup(method, METHODS, "calibration method")
    with threadpool_limits(host_threads(), "blas"), recorded(model, data) as whole:
        survey = Survey(model, whole[0])
        has_ranges = model.options.precision in HEADROOM and not model.options.per_token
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
        return _with_ranges(table, survey.ranges(held_back, choose))


def _with_ranges(table: Calibration, scales: Scales) -> Calibration:
    """Results that it does not store narrow get none."""
    stored = {own.layer for own in table.scales if own.operand == RESULT}
    kept = (own for own in scales if own.operand != RESULT or own.layer in stored)
    return table._replace(scales=tuple(kept))


def _roundings(survey: Survey) -> Iterator[WeightEntry | None]:
    """It also chooses the factors, on which they depend."""
    for activation in in_steps(survey.activations, "Rounding weights"):
        readers, activation.readers = activation.readers, {}
        if survey.only_weights:
            yield from (int4_entry(*reader) for reader in readers.items())
            continue
        if activation.extremes and activation.sites:
            activation.factors = factors_for(activation.extremes, list(readers.values()))
        yield from (int8_entry(*reader, activation.factors) for reader in readers.items())


def _judge(model: Model, survey: Survey, replay: Replay) -> Judge:
    pieces = replay.pieces(_PIECES, _PIECE_ELEMENTS)
    return Judge(model, survey.stored, [pieces[index] for index in range(len(pieces))])


def _tested(
    model: Model, survey: Survey, table: Calibration, replay: Replay, is_unseen: bool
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
