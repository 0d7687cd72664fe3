"""Calibration data that can be gone through again, without being held in memory."""

import contextlib
import logging
import pickle
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple, TypeAlias, TypeVar

from lite_mlu.data.feeds import conform
from lite_mlu.model import Model
from mlu_sim.dtypes import Array
from mlu_sim.errors import Error

T = TypeVar("T")
Feeds: TypeAlias = dict[str, Array]
_log = logging.getLogger(__name__)


def in_steps(items: Sequence[T], doing: str) -> Iterator[T]:
    start = time.monotonic()
    for done, item in enumerate(items):
        left = (time.monotonic() - start) / done * (len(items) - done) if done else 0
        remark = f", about {left:.0f} s left" * (left >= 1)
        share = {"share": done / len(items)}
        _log.info(f"{doing}: %d of %d%s", done + 1, len(items), remark, extra=share)
        yield item


@contextlib.contextmanager
def naming_the_batch(number: int) -> Iterator[None]:
    try:
        yield
    except Error as fault:
        raise Error(f"Calibration batch {number + 1}: {fault}") from None


class _Part(NamedTuple):
    number: int  # of its batch
    offset: int
    items: range
    is_divisible: bool  # whether its items can run apart


class Replay:
    def __init__(self, file: IO[bytes], parts: Iterable[_Part]) -> None:
        self._file = file
        self._parts = [part for part in parts if part.items]

    def __len__(self) -> int:
        return len(self._parts)

    @property
    def items(self) -> int:
        return sum(len(part.items) for part in self._parts)

    def number_of(self, index: int) -> int:
        return self._parts[index].number

    def __getitem__(self, index: int) -> Feeds:
        part = self._parts[index]
        self._file.seek(part.offset)
        feeds: Feeds = pickle.load(self._file)
        if not part.is_divisible:
            return feeds
        return {name: array[part.items.start : part.items.stop] for name, array in feeds.items()}

    def without_last(self, count: int) -> tuple["Replay", "Replay"]:
        """The rest, and so many of the last items. A batch that cannot be divided is one item."""
        rest, last = [], []
        left = self.items - count
        for part in self._parts:
            rest.append(part._replace(items=part.items[:left]))
            last.append(part._replace(items=part.items[left:]))
            left = max(left - len(part.items), 0)
        return Replay(self._file, rest), Replay(self._file, last)

    def pieces(self, count: int, elements: int) -> "Replay":
        """So many, spread over the data, each of about so many elements at most."""
        most = max(min(self.items // count, elements // self._elements_in_an_item), 1)
        pieces = [
            part._replace(items=part.items[start : start + most])
            for part in self._parts
            for start in range(0, len(part.items), most)
        ]
        return Replay(self._file, pieces[:: max(len(pieces) // count, 1)][:count])

    @property
    def _elements_in_an_item(self) -> int:
        return max(sum(array.size for array in self[0].values()) // len(self._parts[0].items), 1)


@contextlib.contextmanager
def recorded(model: Model, data: Iterable[Mapping[str, Any]]) -> Iterator[Replay]:
    if isinstance(data, Mapping):
        data = [data]
    if not isinstance(data, Iterable):
        raise Error(
            f"Calibration data is a path or an iterable of dicts, not {type(data).__name__}."
        )
    with tempfile.TemporaryFile() as file:
        parts = []
        for number, feeds in enumerate(data):
            with naming_the_batch(number):
                arrays = conform(model.network.inputs, feeds)
            if any(array.size for array in arrays.values()):
                items = model.items_in(arrays)
                parts.append(_Part(number, file.tell(), range(items or 1), bool(items)))
                pickle.dump(arrays, file)
        if not parts:
            raise Error("The calibration data is empty.")
        yield Replay(file, parts)
