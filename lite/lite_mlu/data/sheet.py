"""A table in a CSV file, as spreadsheets save it."""

import csv
import io
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

from mlu_sim.errors import Error
from mlu_sim.files import read_text, reading

T = TypeVar("T")
_DELIMITERS = ",;\t"
_MARKS = {",": "comma", ".": "point"}
_IN_THOUSANDS = re.compile(
    r"[1-9]\d{0,2}(?P<mark>[.,])\d{3}((?P=mark)\d{3})*(?P<fraction>(?!(?P=mark))[.,]\d+)?"
)
_WITH_DECIMALS = re.compile(r"\d*(?P<mark>[.,])\d+([eE][-+]?\d+)?")


class Row(NamedTuple):
    place: str  # what messages call it
    cells: dict[str, str]  # those that are filled, by their headings in lower case


class Sheet:
    """Its headings are in the first line that has all those of one of the `kinds`."""

    def __init__(
        self, path: Path, kinds: Sequence[Collection[str]], synonyms: Mapping[str, str] = {}
    ) -> None:
        def named(cells: Iterable[str]) -> list[str]:
            return [synonyms.get(cell.lower(), cell.lower()) for cell in cells]

        def kind_of(headings: Collection[str]) -> Collection[str]:
            return next((kind for kind in kinds if set(kind) <= set(headings)), ())

        text = read_text(path)
        for self._delimiter in _DELIMITERS:
            with reading(path, "a CSV file", csv.Error):
                lines = _lines(text, self._delimiter)
                if headings := next(filter(kind_of, (named(cells) for _, cells in lines)), None):
                    self.rows = [_row(f"{path}, line {n}", headings, own) for n, own in lines]
                    break
        else:
            wanted = "; or ".join(" and ".join(kind) for kind in kinds)
            raise Error(f"{path} has no line with the headings {wanted}.")
        self.kind, self.headings = kind_of(headings), list(filter(None, headings))
        for heading in (own for own in self.headings if self.headings.count(own) > 1):
            raise Error(f"{path} has two columns called {heading!r}.")

    def read(self, convert: Callable[[Row], T]) -> list[T]:
        """A refusal names its line."""
        found = []
        for row in self.rows:
            try:
                for heading in (own for own in self.kind if own not in row.cells):
                    raise Error(f"The cell for {heading} is empty.")
                found.append(convert(row))
            except Error as fault:
                raise Error(f"{row.place}: {fault}") from None
        return found

    def positive(self, row: Row, heading: str) -> float:
        value = self.number(row, heading)
        if value <= 0:
            raise Error(f"{heading} is {row.cells[heading]}, which is not positive.")
        return value

    def count(self, row: Row, heading: str) -> int:
        value = self.positive(row, heading)
        if not value.is_integer():
            raise Error(f"{heading} is {row.cells[heading]}, which is not a whole number.")
        return int(value)

    def number(self, row: Row, heading: str) -> float:
        """A mark before three digits may part thousands. The other numbers of the file tell."""
        text = row.cells[heading]
        if grouped := _IN_THOUSANDS.fullmatch(text):
            mark = grouped["mark"]
            if grouped["fraction"] or text.count(mark) > 1:
                text = text.replace(mark, "")
            elif self.decimal_marks != {mark}:
                raise Error(
                    f"In {heading} = {text}, the {_MARKS[mark]} may part thousands. "
                    "Write it without, or with another number of decimals."
                )
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise Error(f"{heading} is {row.cells[heading]!r}, which is not a number.")
        return value

    @cached_property
    def decimal_marks(self) -> set[str]:
        """Those that cannot part thousands, or else the one that goes with the delimiter."""
        cells = (text for row in self.rows for text in row.cells.values())
        certain = (text for text in cells if not _IN_THOUSANDS.fullmatch(text))
        found = {match["mark"] for match in map(_WITH_DECIMALS.fullmatch, certain) if match}
        return found or {"," if self._delimiter == ";" else "."}


def _lines(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Those that are not empty, with their numbers."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    stripped = ([cell.strip() for cell in cells] for cells in reader)
    return ((reader.line_num, cells) for cells in stripped if any(cells))


def _row(place: str, headings: list[str], cells: Iterable[str]) -> Row:
    filled = {column: text for column, text in enumerate(cells) if text}
    if max(filled) >= len(headings):
        raise Error(f"{place} has more cells than there are headings. Quote any with a comma.")
    return Row(place, {headings[column]: text for column, text in filled.items()})
