"""The finished points of a sweep on disk, so that an interrupted one resumes."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from lite_mlu.sweeping.points import Row
from mlu_sim.errors import Error


def key_of(settings: Mapping[str, object]) -> str:
    return json.dumps(settings, sort_keys=True)


class Journal:
    """One line for each point. `fingerprint` tells this model and its options from others."""

    def __init__(self, path: Path | None, fingerprint: str) -> None:
        self._path, self._fingerprint = path, fingerprint
        self.rows: dict[str, Row] = {}
        for line in path.read_bytes().splitlines() if path and path.is_file() else ():
            with contextlib.suppress(ValueError, TypeError):  # the line that was being written
                owner, fields = json.loads(line)
                if owner == fingerprint:
                    row = Row(**fields)
                    self.rows[key_of(row.settings)] = row

    def add(self, row: Row) -> None:
        self.rows[key_of(row.settings)] = row
        if self._path:
            try:
                with self._path.open("a", encoding="utf-8") as file:
                    file.write("\n" + json.dumps([self._fingerprint, asdict(row)]))
            except OSError as fault:
                raise Error(f"Cannot write {self._path}: {fault.strerror}.") from None

    def discard(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)
