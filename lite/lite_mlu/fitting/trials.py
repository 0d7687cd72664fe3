"""Measurements that are compiled once, and can then be timed at other values of the keys."""

import functools
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from lite_mlu.data.feeds import with_batch
from lite_mlu.fitting.measurements import Measurement, NetworkRun, ServingRun
from lite_mlu.fitting.operators import TYPES, Compiled
from lite_mlu.language.serving.costs import StepCosts
from lite_mlu.language.serving.engine import play
from lite_mlu.language.serving.requests import read_requests, requests_at
from lite_mlu.language.serving.results import Serving, Target
from lite_mlu.language.serving.serve import server_for
from lite_mlu.loading import load
from lite_mlu.reports.report import Report
from mlu_sim.chip import KEYS, Chip, load_chip
from mlu_sim.chip.description import Engine
from mlu_sim.errors import Error
from mlu_sim.timing import measure

Values: TypeAlias = Mapping[str, float]

# A program stays valid when these change, and its cycles stay the same when the others do.
_SPEED = r"_cycles?$|\.latency$|^matrix\.rate\.|^dram\.(eff|bytes)|^interconnect\..*seconds?$"
_SPEEDS = [key for key in KEYS if re.search(_SPEED, key)]
_OTHERS = "clock_hz", "energy.", "power.", "engine."
MOVABLE = [*_SPEEDS, *(key for key in KEYS if key.startswith(_OTHERS))]
_FREE_ENGINE = {f"engine.{key}": value for key, value in Engine()}

_ROUNDS_OF_REQUESTS = 4  # that each client sends

_log = logging.getLogger(__name__)


class Figures(NamedTuple):
    seconds: float
    watts: float


class Trial(NamedTuple):
    measured: Measurement
    at: Callable[[Values], Figures]  # with none, as it was compiled


class Bench:
    """Keeps the models, and the steps of serving for the latest chip."""

    def __init__(self) -> None:
        self._model_at = functools.cache(load)
        self._costs: dict[object, StepCosts] = {}

    def trial(self, measured: Measurement, card: Chip) -> Trial:
        _log.info("Compiling %s", measured.place)
        try:
            chip, work = load_chip(card, measured.overrides), measured.work
            if isinstance(work, ServingRun):
                at = self._serving(work, chip)
            elif isinstance(work, NetworkRun):
                at = _retimed(self._network(work, chip))
            else:
                at = _retimed(work.compiled(chip))
        except Error as fault:
            raise Error(f"{measured.place}: {fault}") from None

        def without_its_own(values: Values) -> Figures:
            return at({key: own for key, own in values.items() if key not in measured.overrides})

        return Trial(measured, without_its_own)

    def _network(self, run: NetworkRun, chip: Chip) -> Compiled:
        model = self._model_at(run.model).with_options(chip=chip)
        return Compiled(model.estimate(with_batch(model.shapes(run.shapes), run.batch)))

    def _serving(self, run: ServingRun, chip: Chip) -> Callable[[Values], Figures]:
        """Only the engine's keys move it. Its steps keep the cycles that they have now."""
        key = run.model, run.precision, run.tp, run.ep, load_chip(chip, _FREE_ENGINE)
        if key not in self._costs:
            options = TYPES[run.precision] | {
                "tensor_parallel": run.tp,
                "expert_parallel": run.ep > 1,
            }
            options |= {"cache": "float8"} if options.get("precision") == "float8" else {}
            self._costs[key] = StepCosts(
                self._model_at(run.model).with_options(chip=chip, **options)
            )
        count = _ROUNDS_OF_REQUESTS * run.concurrency
        requests = read_requests(requests_at(None, count, run.input_tokens, run.output_tokens))
        server = server_for(self._costs[key], requests)

        @functools.cache
        def with_engine(values: tuple[tuple[str, float], ...]) -> Figures:
            own = replace(server, engine=load_chip(chip, dict(values)).engine)
            served = Serving(own, play(own, requests, run.concurrency), {}, Target())
            if served.tpot_seconds is None:
                raise Error("A time for each token needs two output tokens.")
            watts = served.joules_per_token * served.tokens_per_second / served.cards
            return Figures(served.tpot_seconds.mean, watts)

        return lambda values: with_engine(tuple(i for i in values.items() if i[0] in _FREE_ENGINE))


def _retimed(compiled: Compiled) -> Callable[[Values], Figures]:
    report, counts = compiled
    if report.work_left_out or not report.cycles:
        raise Error(report.work_left_out or "Nothing runs on the chip.")

    @functools.lru_cache(2)  # a timing can be large
    def timed(speeds: tuple[tuple[str, float], ...]) -> Report:
        if not speeds:
            return report
        chip = load_chip(report.chip, dict(speeds))
        return replace(report, timings=[measure(own.verified, chip) for own in report.timings])

    def at(values: Values) -> Figures:
        speeds = tuple(item for item in values.items() if item[0] in _SPEEDS)
        own = replace(timed(speeds), chip=load_chip(report.chip, values))
        kernels = (kernel for timing in own.timings for kernel in timing.of_the_text)
        cycles = sum(kernel.cycles for kernel in filter(counts, kernels))
        return Figures(cycles / own.sustained_clock_hz, own.watts / own.cards)

    return at
