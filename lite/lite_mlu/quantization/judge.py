"""The error of the outputs under a scale table, from runs on the host."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from lite_mlu.model import Model
from lite_mlu.network.options import Calibration
from lite_mlu.planning.plan import HostStep, Outcome
from lite_mlu.planning.planner import Planner
from lite_mlu.planning.precision.rounding import RESULT
from lite_mlu.quantization.comparison import distance
from lite_mlu.quantization.replay import Feeds
from lite_mlu.quantization.simulation import on_the_host
from mlu_sim.dtypes import Array, is_float


class Judge:
    def __init__(
        self, model: Model, stored: Mapping[str, int | None], pieces: Sequence[Feeds]
    ) -> None:
        """`stored` are the results that can stay narrow."""
        self._model, self.pieces = model, pieces
        self._stored = stored
        reference = model.host_twin()
        runs = [reference.run(feeds) for feeds in pieces]
        self._wanted = list(map(_floats, runs))
        self.macs = Counter[str]()  # of each layer, on one piece
        for step in (step for plan in runs[0].plans for step in plan.steps):
            if isinstance(step, HostStep):
                self.macs[step.source.name] += step.macs.count

    def of_each(self, table: Calibration) -> list[float]:
        planner = self._rounding(table, None)
        return [self._error(planner, [number]) for number in range(len(self.pieces))]

    def __call__(
        self,
        table: Calibration,
        pieces: Iterable[int] | None = None,
        only: Collection[tuple[str, bool]] | None = None,
    ) -> float:
        """Relative L2, of the worst output. `only` lists layers, and whether results are meant."""
        numbers = range(len(self.pieces)) if pieces is None else list(pieces)
        return self._error(self._rounding(table, only), numbers)

    def _rounding(self, table: Calibration, only: Collection[tuple[str, bool]] | None) -> Planner:
        strategy = self._model.with_options(**table._asdict()).strategy
        precision, recipe = strategy.precision, strategy.recipe
        results = {own.layer for own in table.scales if own.operand == RESULT}
        results -= set(table.wide_layers)
        if only is not None:
            products = {layer: precision.of(layer) for layer, is_result in only if not is_result}
            precision = replace(precision, default=None, layers=products)
            results = {layer for layer, is_result in only if is_result}
        stored = {layer: self._stored[layer] for layer in results if recipe.storage}
        return on_the_host(self._model, precision, replace(recipe, stored=stored))

    def _error(self, planner: Planner, numbers: Sequence[int]) -> float:
        got = [_floats(planner.run(self.pieces[number])) for number in numbers]
        wanted = [self._wanted[number] for number in numbers]
        errors = (
            distance(*(np.concatenate([run[name] for run in runs]) for runs in (got, wanted)))
            for name in wanted[0]
        )
        return max((own.relative_error for own in errors), default=0)


def _floats(run: Outcome) -> dict[str, Array]:
    values = run.values.items()
    return {k: v.ravel() for k, v in values if isinstance(v, np.ndarray) and is_float(v.dtype)}
