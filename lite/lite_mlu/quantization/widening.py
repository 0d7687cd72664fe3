"""Mixed precision: widens the layers that buy the most accuracy per cycle."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lite_mlu.data.feeds import conform
from lite_mlu.model import Model
from lite_mlu.quantization.comparison import distance
from lite_mlu.reports.report import Report
from mlu_sim.dtypes import Array, is_float
from mlu_sim.errors import Error
from mlu_sim.formats import FORMATS

# From each format, those to try next. `model` is the model's own float type.
_WIDER: dict[str, tuple[str, ...]] = {
    "mxfp4": ("float8", "bfloat16", "float16", "model"),
    "float8": ("bfloat16", "float16", "model"),
    "int8": ("int16", "float16", "model"),
    "int16": ("model",),
    "bfloat16": ("float16", "model"),
    "float16": ("model",),
}
_log = logging.getLogger(__name__)


class Trial(NamedTuple):
    layers: Mapping[str, str]
    error: float  # relative L2, of the worst output
    report: Report  # of the first batch

    @property
    def cycles(self) -> int:
        return self.report.cycles


@dataclass(frozen=True)
class Widening:
    model: Model
    widened: dict[str, str]
    before: Trial
    after: Trial


class _Judge:
    def __init__(self, model: Model, batches: Iterable[Mapping[str, Any]]) -> None:
        self.model = model
        self.batches = [conform(model.network.inputs, feeds) for feeds in batches]
        if not self.batches:
            raise Error("There is no data to measure the error on.")
        reference = model.host_twin()
        results = [reference.run(feeds).values for feeds in self.batches]
        wanted = {
            label: _joined([result[name] for result in results])
            for label, name in model.network.outputs.items()
        }
        self.wanted = {k: v for k, v in wanted.items() if is_float(v.dtype)} or wanted

    def __call__(self, layers: Mapping[str, str]) -> Trial:
        model = self.model.with_options(layer_precision=layers)
        results = [model.run(feeds) for feeds in self.batches]
        error = max(
            distance(_joined([result.outputs[label] for result in results]), want).relative_error
            for label, want in self.wanted.items()
        )
        return Trial(layers, error, results[0].report)


def _joined(arrays: Sequence[Array]) -> Array:
    return np.concatenate([np.ravel(array) for array in arrays])


def widen(model: Model, batches: Iterable[Mapping[str, Any]], max_error: float) -> Widening:
    """The model with enough layers widened to keep each output within a relative L2 error."""
    if not max_error > 0:
        raise Error(f"The bound on the error is {max_error}; it must be positive.")
    model = model.runnable
    judge = _Judge(model, batches)
    options = model.options
    best = before = judge(options.layer_precision)
    # A format that the chip lacks is rounded to all the same, but multiplied in floats.
    is_native = options.chip.rate(FORMATS.get(options.precision))
    products = [layer for layer in before.report.layers if layer.macs]
    narrow = [own.name for own in products if own.format == options.precision or not is_native]
    free = [name for name in narrow if name not in options.layer_precision]
    usable = [
        f
        for f in _WIDER.get(options.precision, ())
        if options.chip.rate(FORMATS.get(f, FORMATS["float32"]))
    ]
    tried = [before]
    for wider in usable:
        if best.error > max_error:
            widest = judge({**best.layers, **dict.fromkeys(free, wider)})
            tried.append(widest)
            if widest.error <= max_error:
                best = _fewest(judge, best, widest, free, max_error)
            elif widest.error < best.error:
                best = widest
    if best.error > max_error:
        least = min(trial.error for trial in tried)
        raise Error(
            f"An error of {max_error:g} cannot be reached on {options.chip.name}: with its widest "
            f"formats the error is still {least:.3g}."
        )
    widened = {name: f for name, f in best.layers.items() if name not in options.layer_precision}
    return Widening(model.with_options(layer_precision=best.layers), widened, before, best)


def _fewest(judge: _Judge, narrow: Trial, wide: Trial, free: Sequence[str], bound: float) -> Trial:
    """Widen in the order of squared error removed per cycle added, and bisect for how far."""

    def with_wide(names: Iterable[str]) -> Trial:
        return judge({**narrow.layers, **{name: wide.layers[name] for name in names}})

    cycles = [{layer.name: layer.cycles for layer in t.report.layers} for t in (narrow, wide)]
    worth = {}
    for number, name in enumerate(free, 1):
        _log.info("Weighing layer %d of %d", number, len(free))
        added = with_wide(other for other in free if other != name).error ** 2 - wide.error**2
        worth[name] = added / max(cycles[1].get(name, 0) - cycles[0].get(name, 0), 1)
    order = sorted(free, key=worth.__getitem__, reverse=True)
    passing = [wide]
    too_few = 0
    enough = len(order)
    while enough - too_few > 1:
        count = (too_few + enough) // 2
        trial = with_wide(order[:count])
        if trial.error <= bound:
            passing.append(trial)
            enough = count
        else:
            too_few = count
    return min(reversed(passing), key=lambda trial: trial.cycles)
