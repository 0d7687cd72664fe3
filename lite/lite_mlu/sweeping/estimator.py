"""Gives the rows of points: from the journal, or else from workers that it starts when needed."""

import contextlib
import hashlib
import importlib.metadata
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from lite_mlu.frontends.archive import write_archive
from lite_mlu.language.registry import users_families
from lite_mlu.model import Model
from lite_mlu.reading import read_archive
from lite_mlu.sweeping.journal import Journal
from lite_mlu.sweeping.points import STEP_KEYS, Point, Row, Space, evaluate
from lite_mlu.sweeping.workers import Workers, on_cluster, on_processes
from mlu_bridges.passes import users_passes
from mlu_bridges.registry import ENTRY_POINT_GROUP, converters
from mlu_sim.cache import code_digest
from mlu_sim.errors import Error
from mlu_sim.execution.threads import host_threads

_POINTS_PER_WORKER = 4  # fewer do not repay the start of a process
_PACKAGES = "lite_mlu", "mlu_bridges", "mlu_sim"


def with_shapes(model: Model, shapes: Mapping[str, Sequence[int]] | None, space: Space) -> Model:
    if model.guesses_its_prompt and not shapes and space.values.keys().isdisjoint(STEP_KEYS):
        raise Error(
            f"{model.network.source} is a decoder, so a sweep or a search needs to know what to "
            "time. Vary `context` or `prompt_tokens`, even over one value, as in "
            "--vary context=4096."
        )
    return Model(model.original, model.options, model.shapes(shapes))


class Estimator(contextlib.ExitStack):
    def __init__(
        self,
        models: Sequence[Model],
        journal: str | os.PathLike[str] | None,
        most_points: int,
        jobs: int | None,
        scheduler: str | None,
    ) -> None:
        super().__init__()
        self.models, self._archives = zip(*map(_to_be_sent, models), strict=True)
        digest = hashlib.sha256(b"".join([*self._archives, code_digest(*_PACKAGES)]))
        self.journal = Journal(Path(journal) if journal else None, digest.hexdigest()[:24])
        left = most_points - len(self.journal.rows)
        self._jobs = jobs or min(host_threads(), left // _POINTS_PER_WORKER)
        self._scheduler = scheduler

    @property
    def context(self) -> dict[str, Any]:
        """What the points vary, of the first model."""
        model = self.models[0]
        return {**model.describe(model.shapes()), "chip": model.options.chip.model_dump()}

    def finishing(self, points: Sequence[Point]) -> Iterator[Row]:
        """In any order."""
        known = self.journal.rows
        pending = [point for point in points if point.key not in known]
        yield from [known[point.key] for point in points if point.key in known]
        for point, row in self._workers(pending) if pending else ():
            self.journal.add(point, row)
            yield row

    @cached_property
    def _workers(self) -> Workers:
        scripted = _only_in_this_process()
        if self._scheduler and scripted:
            raise Error(f"Workers would lack {scripted[0]}. Install it with an entry point.")
        if self._scheduler:
            return self.enter_context(on_cluster(self._archives, self._scheduler))
        if self._jobs > 1 and not scripted:
            return self.enter_context(on_processes(self._archives, self._jobs))
        return lambda points: ((own, evaluate(own, self.models[own.model])) for own in points)


def _to_be_sent(model: Model) -> tuple[Model, bytes]:
    """As the workers will have it, and as a .lmlu file. A checkpoint goes without its weights."""
    network, options = model.original, model.options
    outline = None if options.scales or options.roundings else network.outline
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.lmlu")
        sent = replace(network, files=outline or network.files)
        write_archive(path, sent, options, model.default_shapes)
        if outline:
            network = replace(read_archive(path)[0], source=network.source)
        return Model(network, options, model.default_shapes), path.read_bytes()


def _only_in_this_process() -> list[str]:
    """The users' converters, families and passes that another process would not find."""
    installed = {entry.module for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)}
    users = {
        own.name: own.converter.__module__ for own in converters().values() if not own.is_built_in
    }
    users |= {own.__qualname__: own.__module__ for own in users_families()}
    users |= {own.name: own.apply.__module__ for own in users_passes()}
    return [name for name, module in users.items() if module not in installed]
