"""The requests that are served: from a file, from a list, or at a given rate."""

import math
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from lite_mlu.data.sheet import Row, Sheet
from lite_mlu.language.generation.estimate import positive
from mlu_sim.dtypes import Array
from mlu_sim.errors import Error, suggestion

Requests: TypeAlias = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

MOST_REQUESTS = 1_000_000
MOST_TOKENS = 1 << 24  # of one
_SIZES = "input_tokens", "output_tokens"
_KEYS = ("arrival_s", *_SIZES, "prefix", "prefix_tokens")
_AZURE = {"timestamp": "arrival_s", "contexttokens": _SIZES[0], "generatedtokens": _SIZES[1]}
_IN_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,\s']\d{3})+")


@dataclass(frozen=True)
class Request:
    place: str  # what messages call it
    arrival_s: float
    input_tokens: int
    output_tokens: int
    prefix: str = ""  # those with the same one share so many first tokens
    prefix_tokens: int = 0

    def __post_init__(self) -> None:
        if self.input_tokens + self.output_tokens > MOST_TOKENS:
            raise Error(f"It has over {MOST_TOKENS:,} tokens, which is the limit.")
        if self.prefix_tokens > self.input_tokens:
            raise Error(f"Its prefix of {self.prefix_tokens:,} tokens is longer than its input.")


def read_requests(given: Requests) -> list[Request]:
    found = _from_file(Path(given)) if isinstance(given, str | os.PathLike) else _from_dicts(given)
    if not 0 < len(found) <= MOST_REQUESTS:
        raise Error(f"There have to be 1 to {MOST_REQUESTS:,} requests, not {len(found):,}.")
    return found


def requests_at(
    rate: float | None, count: int, input_tokens: int, output_tokens: int, prefix_tokens: int = 0
) -> list[dict[str, Any]]:
    """Equal requests that come at random, so many a second, or without a rate all at once."""
    if positive("count", count) > MOST_REQUESTS:
        raise Error(f"{count:,} requests are over the limit of {MOST_REQUESTS:,}.")
    if rate is not None and not 0 < rate < math.inf:
        raise Error(f"The rate is {rate}, and has to be positive.")
    sizes = dict(zip(_SIZES, (input_tokens, output_tokens), strict=True))
    arrivals = poisson_arrivals(count) / (rate or math.inf)
    return [{"arrival_s": at, **sizes, "prefix_tokens": prefix_tokens} for at in arrivals.tolist()]


def poisson_arrivals(count: int) -> Array:
    """One a second, on average over just these. The first is at 0, and the seed is fixed."""
    times = np.random.default_rng(0).exponential(size=count).cumsum()
    return np.asarray((times - times[0]) * (count - 1) / (times[-1] - times[0] or 1))


def _from_dicts(given: Iterable[Mapping[str, Any]]) -> list[Request]:
    found = []
    for number, fields in enumerate(given):
        try:
            found.append(_of_a_dict(f"Request {number}", fields))
        except Error as fault:
            raise Error(f"Request {number}: {fault}") from None
    return found


def _of_a_dict(place: str, fields: Mapping[str, Any]) -> Request:
    if not isinstance(fields, Mapping):
        raise Error("It is not a dict.")
    for key in fields.keys() - _KEYS:
        raise Error(f"There is no key {key!r}. {suggestion(str(key), _KEYS)}")
    arrival, shared = fields.get("arrival_s", 0), fields.get("prefix_tokens")
    if not (isinstance(arrival, numbers.Real) and math.isfinite(arrival)):
        raise Error(f"arrival_s is {arrival!r}, not a number.")
    inputs, outputs = (positive(key, fields.get(key)) for key in _SIZES)
    prefix = str(fields.get("prefix", "")), positive("prefix_tokens", shared) if shared else 0
    return Request(place, float(arrival), inputs, outputs, *prefix)


def _from_file(path: Path) -> list[Request]:
    sheet = Sheet(path, [("arrival_s", *_SIZES), _SIZES], _AZURE)
    if "arrival_s" not in sheet.headings and (others := set(sheet.headings) - set(_KEYS)):
        raise Error(
            f"{path} has no column arrival_s, but has {', '.join(sorted(others))}. Rename the one "
            "with the arrivals, or remove them all to have the requests come at once."
        )
    dates: list[datetime] = []

    def tokens(row: Row, heading: str) -> int:
        """They are whole, so a mark before three digits parts thousands, except in 2.000."""
        text = row.cells[heading]
        has_decimals = text.endswith("000") and text[-4:-3] in sheet.decimal_marks
        if _IN_THOUSANDS.fullmatch(text) and not has_decimals:
            return int(re.sub(r"\D", "", text))
        return sheet.count(row, heading)

    def arrival(row: Row) -> float:
        text = row.cells.get("arrival_s")
        if text is None or ":" not in text:
            return sheet.number(row, "arrival_s") if text else 0
        dates.append(_date(text))
        return (dates[-1] - dates[0]).total_seconds()

    def request(row: Row) -> Request:
        shared = tokens(row, "prefix_tokens") if row.cells.get("prefix_tokens", "0") != "0" else 0
        inputs, outputs = (tokens(row, heading) for heading in _SIZES)
        return Request(
            row.place, arrival(row), inputs, outputs, row.cells.get("prefix", ""), shared
        )

    found = sheet.read(request)
    if 0 < len(dates) < len(found):
        raise Error(f"Some arrivals in {path} are dates, and others are seconds.")
    return found


def _date(text: str) -> datetime:
    try:
        date = datetime.fromisoformat(text)
    except ValueError:
        raise Error(
            f"The arrival {text!r} is neither seconds nor a date such as 2023-11-16 18:15:46.68. "
            "A spreadsheet may have cut it short."
        ) from None
    return date.replace(tzinfo=date.tzinfo or UTC)
