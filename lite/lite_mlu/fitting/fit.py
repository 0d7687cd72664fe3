"""`lite_mlu.fit`."""

import json
import os
import statistics
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lite_mlu.fitting.measurements import Measurement, NetworkRun, read_measurements
from lite_mlu.fitting.solver import Unknowns, solve
from lite_mlu.fitting.trials import MOVABLE, Bench, Trial, Values
from lite_mlu.loading import PathLike
from lite_mlu.reports.report import REPORT_VERSION
from mlu_sim.chip import DEFAULT_CHIP, KEYS, Chip, load_chip
from mlu_sim.errors import Error, suggestion

_ROUNDS = 2  # schedules follow the speeds, so they are made again for the first round's


@dataclass(frozen=True)
class Run:
    network: str
    place: str  # its file and line
    model: str | None  # of a network, as are the shapes that were given
    shapes: dict[str, list[int]]
    measured_seconds: float
    fitted_seconds: float
    predicted_seconds: float | None  # by a fit to the other networks, if there are any
    measured_watts: float | None
    fitted_watts: float


def fitted_error(runs: Iterable[Run]) -> float:
    """The median."""
    return statistics.median(abs(run.fitted_seconds / run.measured_seconds - 1) for run in runs)


def predicted_error(runs: Iterable[Run]) -> float | None:
    pairs = ((run.predicted_seconds, run.measured_seconds) for run in runs)
    errors = [abs(predicted / measured - 1) for predicted, measured in pairs if predicted]
    return statistics.median(errors) if errors else None


@dataclass(frozen=True)
class Fit:
    chip: Chip
    values: Values  # of the keys that moved
    runs: list[Run]

    @property
    def networks(self) -> dict[str, list[Run]]:
        names = dict.fromkeys(run.network for run in self.runs)
        return {name: [run for run in self.runs if run.network == name] for name in names}

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": REPORT_VERSION,
            "chip": self.chip.model_dump(),
            "values": dict(self.values),
            "fitted_error": fitted_error(self.runs),
            "predicted_error": predicted_error(self.runs),
            "runs": list(map(asdict, self.runs)),
        }

    def to_toml(self) -> str:
        """A chip file, which takes its name from where it is saved."""
        lines = [
            "# Made by `lite-mlu fit`. The values that are not marked are those it started from."
        ]
        for key, value in self.chip.stated_settings().items():
            if key != "name":
                lines.append(f"{key} = {json.dumps(value)}{'  # fitted' * (key in self.values)}")
        return "\n".join(lines) + "\n"


def fit(
    measurements: PathLike | Sequence[PathLike],
    keys: Sequence[str],
    chip: PathLike | Chip = DEFAULT_CHIP,
    overrides: Mapping[str, object] | None = None,
    card: str | None = None,
) -> Fit:
    """Move the `keys` of a chip until it gives the times in CSV files. See docs/fitting.md."""
    start = load_chip(chip, overrides)
    if isinstance(keys, str) or not keys:
        raise Error("A fit needs a list of the keys that may move.")
    groups = [item.split("+") for item in keys]
    values = _starting_values(start, [key for group in groups for key in group])
    paths = [measurements] if isinstance(measurements, str | os.PathLike) else measurements
    measured = [own for path in paths for own in read_measurements(Path(path), card)]
    figures = sum(2 if own.watts else 1 for own in measured)
    if figures < len(groups):
        raise Error(f"{len(groups)} keys cannot be fitted to {figures} figures.")
    bench = Bench()

    def compiled(some: Iterable[Measurement], values: Values) -> list[Trial]:
        return [bench.trial(own, load_chip(start, values)) for own in some]

    for _ in range(_ROUNDS):
        trials = compiled(measured, values)
        solution = solve(trials, Unknowns(values, groups))
        values = solution.values
    for key in solution.idle_keys:
        warnings.warn(f"No measurement depends on {key}, so its value says nothing.", stacklevel=2)
    values = {key: type(value)(float(f"{value:.3g}")) for key, value in values.items()}
    networks = dict.fromkeys(own.network for own in measured)
    predicted: dict[str, float] = {}
    for network in networks if len(networks) > 1 else ():
        left_out = (own for own in measured if own.network == network)
        others = [own for own in trials if own.measured.network != network]
        for trial in compiled(left_out, solve(others, Unknowns(values, groups)).values):
            predicted[trial.measured.place] = trial.at({}).seconds
    runs = [_run(own, predicted.get(own.measured.place)) for own in compiled(measured, values)]
    return Fit(load_chip(start, {**values, "stands_for": _meaning(runs)}), values, runs)


def _starting_values(chip: Chip, keys: Sequence[str]) -> Values:
    settings = chip.settings()
    for key in keys:
        if key not in KEYS:
            raise Error(f"A chip has no key {key!r}. {suggestion(key, MOVABLE)}")
        if key not in MOVABLE:
            raise Error(
                f"{key} cannot be fitted: only speeds, delays, energy, power and the engine can."
            )
        if not settings[key]:
            raise Error(f"{key} is 0. Give it a first guess with --set {key}=VALUE.")
    return {key: settings[key] for key in keys}


def _run(trial: Trial, predicted_seconds: float | None) -> Run:
    measured, (seconds, watts) = trial.measured, trial.at({})
    run = measured.work if isinstance(measured.work, NetworkRun) else None
    return Run(
        network=measured.network,
        place=measured.place,
        model=str(run.model) if run else None,
        shapes={name: list(shape) for name, shape in run.shapes.items()} if run else {},
        measured_seconds=measured.seconds,
        fitted_seconds=seconds,
        predicted_seconds=predicted_seconds,
        measured_watts=measured.watts,
        fitted_watts=watts,
    )


def _meaning(runs: Sequence[Run]) -> str:
    left_out = predicted_error(runs)
    check = "not tried on other work" if left_out is None else f"{left_out:.0%} on work left out"
    return (
        f"A real card under its vendor's software, fitted to {len(runs)} runs: "
        f"a median error of {fitted_error(runs):.0%}, and {check}."
    )
