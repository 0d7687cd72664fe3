"""`lite_mlu.diff`."""

import bisect
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from pydantic import BaseModel, ValidationError

from lite_mlu.reports.display import ShownAsPage
from lite_mlu.reports.report import REPORT_VERSION, Report
from mlu_sim.chip import describe_invalid
from mlu_sim.errors import Error
from mlu_sim.files import read_text

Source: TypeAlias = Report | str | os.PathLike[str]

# They follow from other keys, or describe the chip and change no figure.
_DERIVED = "chip.peak_macs_per_cycle", "chip.dram_bytes_per_cycle", "chip.stands_for"


class _Row(BaseModel):
    name: str
    ops: list[str]
    cycles: int
    bound: str


class _Saved(BaseModel):
    """What the reports of all releases have."""

    version: int
    model: str = ""
    shapes: dict[str, Any] = {}
    options: dict[str, Any] = {}
    chip: dict[str, Any]
    cycles: int
    seconds: float
    energy_joules: float
    dram_bytes: int
    host_ops: list[Any]
    layers: list[_Row]
    caveat: str | None = None
    users_passes: list[str] = []
    users_converters: dict[str, str] = {}


class Pair(NamedTuple):
    before: Any
    after: Any


@dataclass(frozen=True)
class LayerChange:
    """Of the rows that do the same work in both reports."""

    names: Pair  # lists, of which one may be empty
    cycles: Pair
    bounds: Pair

    @property
    def change(self) -> int:
        return int(self.cycles.after - self.cycles.before)

    @property
    def title(self) -> str:
        before, after = (" + ".join(names) or "none" for names in self.names)
        return before if before == after else f"{before} → {after}"

    @property
    def bound_text(self) -> str:
        return " → ".join(dict.fromkeys(filter(None, self.bounds)))


@dataclass(frozen=True, repr=False)
class Difference(ShownAsPage):
    titles: Pair
    settings: dict[str, Pair]  # those that differ
    totals: dict[str, Pair]
    layers: list[LayerChange]  # the largest change first
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return {"version": REPORT_VERSION, **asdict(self)}


def diff(before: Source, after: Source) -> Difference:
    """What changed from one report to another. Each may be a JSON file."""
    titles = Pair(
        *(own.chip.name if isinstance(own, Report) else str(own) for own in (before, after))
    )
    a, b = _read(before), _read(after)
    old, new = dict(_settings(a)), dict(_settings(b))
    settings = {key: Pair(old.get(key), new.get(key)) for key in old | new}
    figures = ("cycles", "seconds", "energy_joules", "dram_bytes")
    totals = {key: Pair(getattr(a, key), getattr(b, key)) for key in figures}
    return Difference(
        titles,
        {key: _brief(pair) for key, pair in settings.items() if pair.before != pair.after},
        totals | {"host_ops": Pair(len(a.host_ops), len(b.host_ops))},
        sorted(_lined_up(a.layers, b.layers), key=lambda own: -abs(own.change)),
        [f"{title}: {own.caveat}" for title, own in zip(titles, (a, b), strict=True) if own.caveat],
    )


def _read(source: Source) -> _Saved:
    try:
        data = (
            source.to_dict() if isinstance(source, Report) else json.loads(read_text(Path(source)))
        )
        # That of `generate` holds two reports, and that of `compare` one.
        inner = (data[key] for key in ("step", "report") if isinstance(data, dict) and key in data)
        return _Saved.model_validate(next(inner, data))
    except ValidationError as invalid:
        first = describe_invalid(invalid).partition(";")[0]
        raise Error(f"{source} is not the report of a run or an estimate. {first}") from None
    except ValueError as fault:
        raise Error(f"{source} is not JSON: {fault}") from None


def _settings(report: _Saved) -> Iterator[tuple[str, Any]]:
    def flat(prefix: str, value: Any) -> Iterator[tuple[str, Any]]:
        if not isinstance(value, Mapping):
            yield prefix, value
        elif prefix not in _DERIVED:
            for key, inner in value.items():
                yield from flat(f"{prefix}.{key}", inner)

    for part in ("model", "shapes", "options", "chip", "users_passes", "users_converters"):
        own = (item for item in flat(part, getattr(report, part)) if item[0] not in _DERIVED)
        yield from ((key.removeprefix("chip."), value) for key, value in own)


def _brief(pair: Pair) -> Pair:
    """A table of scales is too long to show."""
    is_table = any(isinstance(own, list) and own and isinstance(own[0], dict) for own in pair)
    return (
        Pair(f"{len(pair[0] or ())} entries", f"{len(pair[1] or ())} others") if is_table else pair
    )


def _lined_up(before: Sequence[_Row], after: Sequence[_Row]) -> Iterator[LayerChange]:
    sides = _under_names(before, after), _under_names(after, before)
    for name in sides[0] | sides[1]:
        rows = [side.get(name, []) for side in sides]
        yield LayerChange(
            Pair(*(list(dict.fromkeys(row.name for row in own)) for own in rows)),
            Pair(*(sum(row.cycles for row in own) for own in rows)),
            Pair(*(max(own, key=lambda row: row.cycles).bound if own else "" for own in rows)),
        )


def _under_names(rows: Sequence[_Row], others: Sequence[_Row]) -> dict[str, list[_Row]]:
    """A row that the others lack joins the neighbour into which it is fused there."""
    theirs = {row.name: row for row in others}
    shared = [number for number, row in enumerate(rows) if row.name in theirs]
    found: dict[str, list[_Row]] = {}
    for number, row in enumerate(rows):
        place = bisect.bisect(shared, number)
        neighbours = [rows[near] for near in shared[max(place - 1, 0) : place + 1]]
        homes = [own.name for own in neighbours if _takes_in(theirs[own.name], own, row)]
        found.setdefault(row.name if row.name in theirs or not homes else homes[0], []).append(row)
    return found


def _takes_in(fused: _Row, alone: _Row, row: _Row) -> bool:
    """Each kind of operator is listed once, so the two products of attention count as one."""
    is_its_part = row.name.startswith(f"{alone.name}.")  # as `fc.quantize` is
    return is_its_part or (set(row.ops) <= set(fused.ops) and set(fused.ops) != set(alone.ops))
