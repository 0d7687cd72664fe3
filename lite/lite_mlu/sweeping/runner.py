"""`lite_mlu.sweep`."""

import contextlib
import csv
import hashlib
import importlib.metadata
import io
import logging
import os
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from lite_mlu.frontends.archive import write_archive
from lite_mlu.language.registry import users_families
from lite_mlu.model import Model
from lite_mlu.reading import read_archive
from lite_mlu.reports.display import ShownAsPage
from lite_mlu.reports.report import REPORT_VERSION
from lite_mlu.sweeping.journal import Journal
from lite_mlu.sweeping.points import STEP_KEYS, Point, Row, evaluate, grid, with_pareto_front
from lite_mlu.sweeping.workers import Finished, on_cluster, on_processes
from mlu_bridges.registry import ENTRY_POINT_GROUP, converters
from mlu_sim.cache import code_digest
from mlu_sim.errors import Error
from mlu_sim.execution.threads import host_threads
from mlu_sim.files import write_text
from mlu_sim.sources import check_not_a_source

_POINTS_PER_WORKER = 4  # fewer do not repay the start of a process
_PACKAGES = "lite_mlu", "mlu_bridges", "mlu_sim"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sweep(ShownAsPage):
    rows: list[Row]
    context: dict[str, Any]  # the model, shapes, options and chip that the points vary

    @property
    def caveat(self) -> str | None:
        """What a reader must know first, if some points leave a real share to the host."""
        caveats = [row.figures["caveat"] for row in self.rows if row.figures.get("caveat")]
        if not caveats:
            return None
        where = f"{len(caveats)} of {len(self.rows)} points"
        return f"{caveats[0]} That, or the like, holds at {where}."

    @property
    def notes(self) -> list[str]:
        """Those of the reports, each with how many points have it."""
        counts = Counter(note for row in self.rows for note in row.figures.get("notes", ()))
        return [f"At {n} of {len(self.rows)} points: {note}" for note, n in counts.items()]

    def to_dict(self) -> dict[str, Any]:
        points = list(map(asdict, self.rows))
        remarks = {"caveat": self.caveat, "notes": self.notes}
        return {"version": REPORT_VERSION, **self.context, **remarks, "points": points}

    def to_csv(self) -> str:
        cells = [row.settings | row.figures for row in self.rows]
        text = io.StringIO()
        writer = csv.DictWriter(
            text, [*dict.fromkeys(key for row in cells for key in row), "pareto", "error"]
        )
        writer.writeheader()
        for own, row in zip(cells, self.rows, strict=True):
            own |= {"pareto": row.pareto, "error": row.error}
            own |= {"notes": " ".join(own["notes"])} if "notes" in own else {}
            writer.writerow({key: _inert(value) for key, value in own.items()})
        return text.getvalue()


def _inert(value: object) -> object:
    """Text that a spreadsheet would take for a formula gets an apostrophe."""
    risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if risky else value


def sweep(
    model: Model,
    vary: Mapping[str, Sequence[object]],
    shapes: Mapping[str, Sequence[int]] | None = None,
    *,
    journal: str | os.PathLike[str] | None = None,
    csv_file: str | os.PathLike[str] | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> Sweep:
    """Estimate every combination of the values in `vary`.

    Finished points go to `journal`, from which an interrupted sweep resumes. `csv_file` is written
    at the end. An interrupted sweep writes its finished points there only if it is a new file.
    """
    points = grid(vary)
    if model.guesses_its_prompt and not shapes and vary.keys().isdisjoint(STEP_KEYS):
        raise Error(
            f"{model.network.source} is a decoder, so a sweep needs to know what to time. "
            "Vary `context` or `prompt_tokens`, even over one value, as in --vary context=4096."
        )
    model = Model(model.original, model.options, model.shapes(shapes))
    if csv_file:
        check_not_a_source(Path(csv_file))
    model, archive = _to_be_sent(model)
    fingerprint = hashlib.sha256(archive + code_digest(*_PACKAGES)).hexdigest()[:24]
    done = Journal(Path(journal) if journal else None, fingerprint)
    pending = [point for point in points if point.key not in done.rows]
    rows = _evaluated(pending, model, archive, jobs, scheduler)
    try:
        with contextlib.closing(rows):
            for count, (point, row) in enumerate(rows, len(points) - len(pending) + 1):
                done.add(point, row)
                _log.info("Swept %d of %d points", count, len(points))
    finally:
        finished = [done.rows[point.key] for point in points if point.key in done.rows]
        result = Sweep(
            with_pareto_front(finished),
            model.describe(model.shapes()) | {"chip": model.options.chip.model_dump()},
        )
        whole = len(finished) == len(points)
        if csv_file and finished and (whole or not Path(csv_file).exists()):
            write_text(Path(csv_file), result.to_csv())
    done.discard()
    return result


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


def _evaluated(
    points: Sequence[Point], model: Model, archive: bytes, jobs: int | None, scheduler: str | None
) -> Finished:
    jobs = jobs or min(host_threads(), len(points) // _POINTS_PER_WORKER)
    if scripted := _converters_of_this_process():
        if scheduler:
            raise Error(f"Workers would lack {scripted[0]}. Install it with an entry point.")
        jobs = 1
    if scheduler:
        return on_cluster(points, archive, scheduler)
    if jobs > 1:
        return on_processes(points, archive, jobs)
    return ((point, evaluate(point, model)) for point in points)


def _converters_of_this_process() -> list[str]:
    """The users' converters and families that another process would not find."""
    installed = {entry.module for entry in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP)}
    users = {
        own.name: own.converter.__module__ for own in converters().values() if not own.is_built_in
    }
    users |= {own.__qualname__: own.__module__ for own in users_families()}
    return [name for name, module in users.items() if module not in installed]
