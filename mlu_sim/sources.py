"""The files that a command has read, which none of its outputs may replace."""

import contextlib
import contextvars
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mlu_sim.errors import Error


class _Identity(NamedTuple):
    """The same for all names and links of a file."""

    device: int
    inode: int


_SOURCES = contextvars.ContextVar[set[_Identity] | None]("sources", default=None)


@contextlib.contextmanager
def protecting_sources() -> Iterator[None]:
    token = _SOURCES.set(set())
    try:
        yield
    finally:
        _SOURCES.reset(token)


def _identity(path: Path) -> _Identity | None:
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():
            return _Identity(path.stat().st_dev, path.stat().st_ino)
    return None


def note_source(path: Path) -> None:
    sources = _SOURCES.get()
    if sources is not None and (identity := _identity(path)):
        sources.add(identity)


def check_not_a_source(path: Path) -> None:
    if _identity(path) in (_SOURCES.get() or ()):
        raise Error(f"This command reads {path}, so it will not write over it. Name another file.")
