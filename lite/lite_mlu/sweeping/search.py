"""`lite_mlu.search`."""

import functools
import logging
import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from lite_mlu.language.generation.estimate import positive
from lite_mlu.model import Model
from lite_mlu.network.options import Options
from lite_mlu.sweeping.estimator import Estimator, with_shapes
from lite_mlu.sweeping.goals import PACES, Goal, best_case, shown
from lite_mlu.sweeping.points import (
    MOST_POINTS,
    STEP_KEYS,
    Figures,
    Point,
    Row,
    Space,
    hardware_figures,
    rivals,
    with_front,
)
from lite_mlu.sweeping.proposals import Place, Proposer
from lite_mlu.sweeping.runner import Sweep
from lite_mlu.sweeping.workloads import Workload, check_workloads, means, merged_row, points_of
from mlu_sim.chip import KEYS
from mlu_sim.errors import Error
from mlu_sim.files import write_text
from mlu_sim.sources import check_not_a_source

TRIALS = 60
_ROUND = 4  # designs that are compiled side by side, unless there are more jobs
_PENALTY = 1e30  # above any figure
# These leave a model's MACs, their formats and its bytes as they are.
_SIZES_AND_SPEEDS = {
    key
    for key in KEYS
    if not key.startswith(("matrix.", "compiler.")) or key in ("matrix.rows", "matrix.cols")
}

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Search(Sweep):
    """It has a row for each design that was compiled, in that order."""

    goal: Goal
    designs: int  # in the whole space
    ruled_out: int  # of those that came up, without compiling

    @property
    def front_rule(self) -> str:
        return f"no other within the limits is better in {' and '.join(self.goal.objectives)}"

    @cached_property
    def competing(self) -> list[Row]:
        return _within(self.rows, self.goal)

    def handicap(self, row: Row) -> str:
        broken = self.goal.excesses(row.figures)
        return f"past the limit on {', '.join(broken)}" if broken else super().handicap(row)

    @property
    def front(self) -> list[Row]:
        """The best in the first objective first."""
        front = (row for row in self.rows if row.pareto)
        return sorted(front, key=lambda row: self.goal.costs(row.figures))

    @property
    def best(self) -> Row | None:
        return next(iter(self.front), None)

    @property
    def verdict(self) -> str:
        tried = f"{len(self.rows):,} of {self.designs:,} designs were compiled"
        tried += f", and {self.ruled_out:,} ruled out by their area or their bound."
        if not self.best:
            return f"{tried} None keeps to the limits."
        objective = self.goal.objectives[0]
        reached = f"{objective} = {shown(objective, self.best.figures[objective])}"
        return f"{tried} The best has {reached}, with {self.best.label}."

    def to_dict(self) -> dict[str, Any]:
        counts = {"designs": self.designs, "ruled_out": self.ruled_out}
        return super().to_dict() | counts | {"best": self.best and asdict(self.best)}


def _within(rows: Sequence[Row], goal: Goal) -> list[Row]:
    whole = (row for row in rivals(rows) if all(row.figures.get(k) is not None for k in goal.keys))
    return [row for row in whole if not goal.excesses(row.figures)]


def search(
    model: Model | Sequence[Workload],
    vary: Mapping[str, Sequence[object]],
    shapes: Mapping[str, Sequence[int]] | None = None,
    *,
    minimize: str | Sequence[str] = (),
    maximize: str | Sequence[str] = (),
    limits: Mapping[str, float] | None = None,
    trials: int = TRIALS,
    seed: int = 0,
    journal: str | os.PathLike[str] | None = None,
    csv_file: str | os.PathLike[str] | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> Search:
    """Look for the best combination of the values in `vary`, by compiling `trials` at most.

    The same seed proposes the same designs, which is how it resumes from the `journal`.
    """
    space, goal = Space(vary), Goal.of(minimize, maximize, limits or {})
    if positive("trials", trials) > MOST_POINTS:
        raise Error(f"{trials:,} trials are over the limit of {MOST_POINTS:,}.")
    workloads = [Workload(model)] if isinstance(model, Model) else [Workload(*w) for w in model]
    check_workloads(workloads)
    if goal.keys & set(PACES) and space.values.keys().isdisjoint(STEP_KEYS):
        raise Error("Tokens a second need a decoder's step: vary `context` or `prompt_tokens`.")
    models = [with_shapes(own.model, own.shapes or shapes, space) for own in workloads]
    if csv_file:
        check_not_a_source(Path(csv_file))
    weights = [own.weight for own in workloads]
    with Estimator(models, journal, min(trials, space.size), jobs, scheduler) as estimator:
        explorer = _Explorer(space, goal, estimator, weights, seed)
        while explorer.try_some(min(max(_ROUND, jobs or 0), trials - len(explorer.rows))):
            _log.info("Searched %d of at most %d designs", len(explorer.rows), trials)
    named = [{"model": own.model.network.source, "weight": own.weight} for own in workloads]
    asked = {"vary": space.values, **asdict(goal), "trials": trials, "seed": seed}
    context = estimator.context | {
        "model": ", ".join(own.model.network.source for own in workloads),
        "search": asked | {"workloads": named},
    }
    rows = with_front(explorer.rows, explorer.within, goal.costs)
    result = Search(rows, context, goal, space.size, len(explorer.ruled_out))
    if csv_file:
        write_text(Path(csv_file), result.to_csv())
    estimator.journal.discard()
    return result


class _Explorer:
    def __init__(
        self, space: Space, goal: Goal, estimator: Estimator, weights: Sequence[float], seed: int
    ) -> None:
        self.space, self.goal, self.estimator, self.weights = space, goal, estimator, weights
        self.rows: list[Row] = []
        self.within: list[Row] = []
        self.ruled_out: set[Place] = set()
        self._taken: set[Place] = set()
        self._alike: dict[str, list[Figures]] = {}  # of each model, by `_work_of` a design
        self._proposer = Proposer(list(space.values.values()), len(goal.objectives), seed)
        self._design = functools.cache(self._design_at)

    def try_some(self, most: int) -> bool:
        """Whether any were left to try."""
        places: list[Place] = []
        while (
            len(places) < most and (place := self._proposer.propose(self._is_worth_it)) is not None
        ):
            self._taken.add(place)
            places.append(place)
        points = {own: points_of(self._design(own), self.estimator.models) for own in places}
        list(self.estimator.finishing([point for own in points.values() for point in own]))
        for place, own in points.items():
            self._note(place, [self.estimator.journal.rows[point.key] for point in own])
        return bool(places)

    def _design_at(self, place: Place) -> Point:
        return self.space.point(map(operator.getitem, self.space.values.values(), place))

    def _note(self, place: Place, parts: Sequence[Row]) -> None:
        design = self._design(place)
        row = merged_row(design, parts, self.weights)
        self.rows.append(row)
        self.within = _within(self.rows, self.goal)
        if row.figures and all(own.figures["least_cycles"] for own in parts):
            self._alike[_work_of(design)] = [own.figures for own in parts]
        costs = self.goal.costs(row.figures)
        if not any(row is own for own in self.within):
            excess = sum(self.goal.excesses(row.figures).values()) or 1
            costs = (_PENALTY * (1 + excess),) * len(costs)
        self._proposer.learn(place, costs)

    def _is_worth_it(self, place: Place) -> bool:
        if place in self._taken or place in self.ruled_out:
            return False
        design = self._design(place)
        try:
            options = design.options_for(self.estimator.models[0])
        except Error:
            return True  # its row will give the reason
        figures = self._at_best(design, options)
        costs = self.goal.costs(figures)
        rivals = (self.goal.costs(row.figures) for row in self.within if not row.figures["caveat"])
        if self.goal.excesses(figures) or any(all(map(operator.le, own, costs)) for own in rivals):
            self.ruled_out.add(place)
        return place not in self.ruled_out

    def _at_best(self, design: Point, options: Options) -> Figures:
        figures = hardware_figures(options.chip, options.parallelism.cards)
        alike = self._alike.get(_work_of(design))
        # A pipeline's pace is that of its slowest stage, which the sums do not tell.
        if alike and options.pipeline_parallel == 1:
            figures |= means([best_case(options.chip, own) for own in alike], self.weights)
        return figures


def _work_of(design: Point) -> str:
    return repr([item for item in design.settings.items() if item[0] not in _SIZES_AND_SPEEDS])
