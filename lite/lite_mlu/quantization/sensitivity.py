"""Finds the few roundings that cost most of the output's accuracy, and spares them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from lite_mlu.model import Model
from lite_mlu.network.options import Calibration
from lite_mlu.planning.plan import HostStep
from lite_mlu.planning.planner import Planner
from lite_mlu.planning.precision.rounding import RESULT
from lite_mlu.quantization.comparison import distance
from lite_mlu.quantization.replay import Feeds, Replay, in_steps
from lite_mlu.quantization.simulation import on_the_host, stored_in
from mlu_bridges.precision import Precision
from mlu_sim.dtypes import Array, is_float
from mlu_sim.formats import FORMATS

_GOOD_ERROR = 0.04  # relative L2, of the worst output
_WIDE_SHARE = 0.098  # of the MACs; at other shapes it will differ a little
_NOTABLE_SHARE = 0.005  # of the squared error
_SAMPLE_ELEMENTS = 600_000
_MOST_BATCHES = 16


def _sample(model: Model, replay: Replay) -> list[Feeds]:
    """The first of the data. A large batch is thinned out, if its size is free."""
    is_free = all(not (spec.shape and isinstance(spec.shape[0], int)) for spec in model.inputs)
    sample: list[Feeds] = []
    room = _SAMPLE_ELEMENTS
    while room > 0 and len(sample) < min(len(replay), _MOST_BATCHES):
        feeds = replay[len(sample)]
        size = sum(array.size for array in feeds.values())
        lengths = {array.shape[:1] for array in feeds.values()}
        if is_free and len(lengths) == 1 and () not in lengths:
            feeds = {name: array[:: max(size // room, 1)] for name, array in feeds.items()}
        sample.append(feeds)
        room -= size
    return sample


class _Judge:
    def __init__(self, model: Model, table: Calibration, sample: Sequence[Feeds]) -> None:
        self._model, self._sample = model, sample
        self._recipe = model.with_options(**table._asdict()).strategy.recipe
        self._wanted = self._outputs(reference := model.host_twin())
        self.stored = stored_in(model, sample[0]) if self._recipe.storage else {}
        self.macs = Counter[str]()
        for step in (step for plan in reference.run(sample[0]).plans for step in plan.steps):
            if isinstance(step, HostStep):
                self.macs[step.source.name] += step.macs.count

    def _outputs(self, planner: Planner) -> Mapping[str, Array]:
        runs = [planner.run(feeds).values for feeds in self._sample]
        names = (
            name for name, v in runs[0].items() if isinstance(v, np.ndarray) and is_float(v.dtype)
        )
        return {name: np.concatenate([run[name].ravel() for run in runs]) for name in names}

    def __call__(self, products: Iterable[str] = (), results: Iterable[str] = ()) -> float:
        """The squared error if only these are rounded."""
        precision = Precision(
            layers=dict.fromkeys(products, FORMATS["int8"]),
            per_channel=self._model.options.per_channel,
        )
        recipe = replace(self._recipe, stored={layer: self.stored[layer] for layer in results})
        got = self._outputs(on_the_host(self._model, precision, recipe))
        errors = (distance(got[name], want).relative_error for name, want in self._wanted.items())
        return min(max(errors, default=0), 1) ** 2


def spared(model: Model, table: Calibration, replay: Replay) -> Calibration:
    """With some products wider, and some results not stored narrow, if the error is large."""
    if not table.scales:
        return table
    judge = _Judge(model, table, _sample(model, replay))
    products = list(dict.fromkeys(own.layer for own in table.scales if own.operand != RESULT))
    if judge(products, judge.stored) <= _GOOD_ERROR**2:
        return table
    budget = _WIDE_SHARE * judge.macs.total()
    affordable = [layer for layer in products if judge.macs[layer] <= budget]
    of_products = {layer: judge([layer]) for layer in in_steps(affordable, "Trying products")}
    of_results = {
        layer: judge(results=[layer]) for layer in in_steps(list(judge.stored), "Trying results")
    }
    notable = _NOTABLE_SHARE * max(sum(of_products.values()), _GOOD_ERROR**2)
    wide = []
    for layer in sorted(
        affordable, key=lambda layer: judge.macs[layer] / (of_products[layer] + 1e-30)
    ):
        if of_products[layer] > notable and judge.macs[layer] <= budget:
            wide.append(layer)
            budget -= judge.macs[layer]
    kept = (
        own
        for own in table.scales
        if own.operand != RESULT or of_results.get(own.layer, 0) <= notable
    )
    return table._replace(scales=tuple(kept), wide_layers=tuple(wide))
