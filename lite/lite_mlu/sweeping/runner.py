"""`lite_mlu.sweep`."""

import csv
import io
import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from lite_mlu.model import Model
from lite_mlu.reports.display import ShownAsPage
from lite_mlu.reports.report import REPORT_VERSION
from lite_mlu.sweeping.estimator import Estimator, with_shapes
from lite_mlu.sweeping.points import Row, Space, rivals, with_pareto_front
from mlu_sim.files import write_text
from mlu_sim.sources import check_not_a_source

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sweep(ShownAsPage):
    rows: list[Row]
    context: dict[str, Any]  # the model, shapes, options and chip that the points vary

    @property
    def front_rule(self) -> str:
        return "no other point is as fast with no more area"

    @cached_property
    def competing(self) -> list[Row]:
        return rivals(self.rows)

    def handicap(self, row: Row) -> str:
        """Why a row with figures is not among those competing."""
        return "does not fit" if row.figures["fits"] is False else "leaves more to the host"

    def standings(self) -> list[str]:
        """For each row: its refusal, its handicap, or nothing."""
        competing = set(map(id, self.competing))
        return [
            row.error or ("" if id(row) in competing else self.handicap(row)) for row in self.rows
        ]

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
    space = Space(vary)
    points, models = space.grid(), [with_shapes(model, shapes, space)]
    if csv_file:
        check_not_a_source(Path(csv_file))
    estimator = Estimator(models, journal, len(points), jobs, scheduler)
    try:
        with estimator:
            for count, _ in enumerate(estimator.finishing(points), 1):
                _log.info("Swept %d of %d points", count, len(points))
    finally:
        done = estimator.journal.rows
        finished = [done[point.key] for point in points if point.key in done]
        result = Sweep(with_pareto_front(finished), estimator.context)
        whole = len(finished) == len(points)
        if csv_file and finished and (whole or not Path(csv_file).exists()):
            write_text(Path(csv_file), result.to_csv())
    estimator.journal.discard()
    return result
