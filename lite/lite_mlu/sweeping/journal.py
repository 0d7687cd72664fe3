"""The finished points of a sweep on disk, so that an interrupted one resumes."""

import contextlib
import json
from dataclasses import asdict
from pathlib import Path

from lite_mlu.sweeping.points import Point, Row
from mlu_sim.errors import Error

_LINE_START = b'\n["'


class Journal:
    """One line for each point. `fingerprint` tells this model and its options from others."""

    def __init__(self, path: Path | None, fingerprint: str) -> None:
        self._path, self._fingerprint = path, fingerprint
        self.rows: dict[str, Row] = {}  # by the key of their point
        content = path.read_bytes() if path and path.is_file() else b""
        if not content.startswith(_LINE_START[: len(content)]):
            raise Error(f"The sweep keeps its journal in {path}, which holds something else.")
        for line in content.splitlines():
            with contextlib.suppress(ValueError, TypeError):  # the line that was being written
                owner, key, fields = json.loads(line)
                if owner == fingerprint:
                    self.rows[key] = Row(**fields)

    def add(self, point: Point, row: Row) -> None:
        self.rows[point.key] = row
        if self._path:
            line = json.dumps([self._fingerprint, point.key, asdict(row)])
            try:
                with self._path.open("ab") as file:
                    file.write(f"\n{line}".encode())
            except OSError as fault:
                raise Error(f"Cannot write {self._path}: {fault.strerror}.") from None

    def discard(self) -> None:
        if self._path:
            self._path.unlink(missing_ok=True)
