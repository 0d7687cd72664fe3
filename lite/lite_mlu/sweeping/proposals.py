"""Proposes designs with Optuna, and steps aside from those that are not worth compiling."""

import math
import numbers
import random
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

Place: TypeAlias = tuple[int, ...]  # the position of each key's value

_RANDOM_FIRST = 10  # designs, before Optuna has enough to go by
_LONGEST_WALK = 3000
_STEPS_NEARBY = 50  # after which a walk jumps


class Proposer:
    def __init__(self, values: Sequence[Sequence[Any]], objectives: int, seed: int) -> None:
        import optuna  # it takes a while to import

        self._optuna, self._random = optuna, random.Random(seed)
        self._ladders = [_in_order(own) for own in values]
        self._sizes = list(map(len, values))
        self._distributions: dict[str, optuna.distributions.BaseDistribution] = {
            str(key): optuna.distributions.IntDistribution(0, size - 1)
            if ladder
            else optuna.distributions.CategoricalDistribution(range(size))
            for key, (ladder, size) in enumerate(zip(self._ladders, self._sizes, strict=True))
        }
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_FIRST)
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)  # or it announces the study
        self._study = optuna.create_study(directions=["minimize"] * objectives, sampler=sampler)
        optuna.logging.set_verbosity(verbosity)

    def propose(self, is_worth_it: Callable[[Place], bool]) -> Place | None:
        """Optuna's choice, or the first that is worth it on a random walk from there."""
        trial = self._study.ask(self._distributions)
        self._study.tell(trial, state=self._optuna.trial.TrialState.FAIL)  # see `learn`
        rungs = [trial.params[key] for key in self._distributions]
        for step in range(_LONGEST_WALK):
            pairs = zip(self._ladders, rungs, strict=True)
            place = tuple(ladder[rung] if ladder else rung for ladder, rung in pairs)
            if is_worth_it(place):
                return place
            if not rungs:
                break
            key = self._random.randrange(len(rungs))
            size = self._sizes[key]
            if self._ladders[key] and step < _STEPS_NEARBY:
                rungs[key] = min(max(rungs[key] + self._random.choice((-1, 1)), 0), size - 1)
            else:
                rungs[key] = self._random.randrange(size)
        return None

    def learn(self, place: Place, costs: Sequence[float]) -> None:
        """It is a trial of its own, since the walk may have left the one that was asked for."""
        pairs = zip(self._ladders, place, strict=True)
        rungs = (ladder.index(position) if ladder else position for ladder, position in pairs)
        trial = self._optuna.trial.create_trial(
            params=dict(zip(self._distributions, rungs, strict=True)),
            distributions=self._distributions,
            values=costs,
        )
        self._study.add_trial(trial)


def _in_order(values: Sequence[Any]) -> list[int] | None:
    """Their positions from the smallest up, if they are numbers."""
    if not all(isinstance(own, numbers.Real) and math.isfinite(own) for own in values):
        return None
    return sorted(range(len(values)), key=values.__getitem__)
