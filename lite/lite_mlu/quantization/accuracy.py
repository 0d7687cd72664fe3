"""How often a classifier is right in each precision, and how often it agrees with its floats."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lite_mlu.model import Model
from lite_mlu.network.options import MODELS_OWN
from mlu_sim.dtypes import Array
from mlu_sim.errors import Error

_log = logging.getLogger(__name__)


class Accuracy(NamedTuple):
    precision: str
    top_1: float  # the share of the items whose highest score is their label's
    agreement: float  # the share whose highest score is that of the model's own precision
    cycles: int  # of all the items


def accuracy(
    model: Model,
    data: Iterable[Mapping[str, Any]] | Mapping[str, Any],
    labels: Sequence[int] | Array,
    precisions: Sequence[str] = (),
) -> list[Accuracy]:
    """The model as it was published, then in each of the `precisions` or else in its own."""
    unchanged = dict.fromkeys(("precision", "weights", "cache", "sparsity"), MODELS_OWN)
    models = {MODELS_OWN: model.with_options(**unchanged, layer_precision={})}
    for name in precisions or [model.options.precision]:
        changed = model.with_options(precision=name)
        changed.check_calibrated()
        if changed.options != models[MODELS_OWN].options:
            models["model, with options" if name == MODELS_OWN else name] = changed
    wanted = np.asarray(labels).ravel()
    picks: dict[str, list[Array]] = {name: [] for name in models}
    cycles = dict.fromkeys(models, 0)
    for number, feeds in enumerate([data] if isinstance(data, Mapping) else data, 1):
        _log.info("Scoring batch %d", number)
        for name, own in models.items():
            result = own.run(feeds)
            picks[name].append(_classes(result.outputs, wanted))
            cycles[name] += result.report.cycles
    count = sum(map(len, picks[MODELS_OWN]))
    if count != len(wanted) or not count:
        raise Error(f"There are {len(wanted)} labels for {count} items.")
    classes = {name: np.concatenate(own) for name, own in picks.items()}
    return [
        Accuracy(name, _share(own == wanted), _share(own == classes[MODELS_OWN]), cycles[name])
        for name, own in classes.items()
    ]


def _share(hits: Array) -> float:
    return float(hits.mean())


def _classes(outputs: Mapping[str, Any], labels: Array) -> Array:
    """From the first output that has a row of scores for each item."""
    for name, value in outputs.items():
        scores = np.asarray(value)
        if scores.ndim > 1 and sum(size > 1 for size in scores.shape[1:]) == 1:
            scores = scores.reshape(len(scores), -1)
            if not np.isin(labels, range(scores.shape[1])).all():
                raise Error(
                    f"The output {name!r} has {scores.shape[1]} classes, "
                    f"so each label is a number from 0 to {scores.shape[1] - 1}."
                )
            return np.asarray(scores.argmax(1))
    raise Error("No output has a row of scores for each item, so there is no class to compare.")
