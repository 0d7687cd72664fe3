"""The work of `lite-mlu sweep` and `lite-mlu search`."""

import contextlib
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import typer

from lite_mlu.cli import tables
from lite_mlu.cli.flags import DesignFlags, GoalFlags, literal, pairs
from lite_mlu.cli.job import Job
from lite_mlu.cli.outputs import write_json
from lite_mlu.pages.sweep import sweep_page
from lite_mlu.sweeping.runner import Sweep, sweep
from lite_mlu.sweeping.search import search
from lite_mlu.sweeping.workloads import Workload
from mlu_sim.cache import cache_folder
from mlu_sim.dtypes import Shape
from mlu_sim.errors import Error
from mlu_sim.files import write_text


def sweep_designs(job: Job, flags: DesignFlags) -> None:
    result = sweep(job.model, _space(flags), _shapes(job), **_how(job, flags, "sweep"))
    _write(result, job, flags)
    tables.show_sweep(result)


def search_designs(jobs: Sequence[Job], flags: DesignFlags, goal: GoalFlags) -> None:
    weights = goal.weights or [1] * len(jobs)
    if len(weights) != len(jobs):
        raise typer.BadParameter("Give one for each model.", param_hint="--weight")
    limits: dict[str, Any] = {k: literal(v) for k, v in pairs(goal.limits, "--limit").items()}
    found = search(
        [Workload(job.model, own, _shapes(job)) for job, own in zip(jobs, weights, strict=True)],
        _space(flags),
        minimize=goal.minimize or (),
        maximize=goal.maximize or (),
        limits=limits,
        trials=goal.trials,
        seed=goal.seed,
        **_how(jobs[0], flags, "search"),
    )
    _write(found, jobs[0], flags)
    tables.show_search(found)
    if not found.best:
        raise Error("The search found no design.")


def _space(flags: DesignFlags) -> dict[str, list[object]]:
    space: dict[str, list[object]] = {}
    for item in flags.vary:
        ((key, text),) = pairs([item], "--vary").items()
        space.setdefault(key, []).extend(literal(word) for word in text.split(",") if word.strip())
    return space


def _shapes(job: Job) -> dict[str, Shape] | None:
    return job.shapes if job.data.files or job.data.given_shapes else None


def _how(job: Job, flags: DesignFlags, command: str) -> dict[str, Any]:
    csv = flags.csv
    journal = csv.with_name(f"{csv.name}.journal") if csv else _cached_journal(job.path, command)
    return {"journal": journal, "csv_file": csv, "jobs": flags.jobs, "scheduler": flags.scheduler}


def _cached_journal(model: Path, command: str) -> Path | None:
    name = hashlib.sha256(bytes(model.resolve() / command)).hexdigest()[:24]
    with contextlib.suppress(OSError):  # without a cache, it only cannot resume
        cache_folder().mkdir(parents=True, exist_ok=True)
    return cache_folder() / f"{name}.journal" if os.access(cache_folder(), os.W_OK) else None


def _write(result: Sweep, job: Job, flags: DesignFlags) -> None:
    write_json(flags.json, result.to_dict())
    if flags.html:
        write_text(flags.html, sweep_page(result, job.origin()))
