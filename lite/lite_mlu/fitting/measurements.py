"""What a user has timed on a card. The headings of a file tell what its rows are."""

import dataclasses
import re
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, get_args

from lite_mlu.data.sheet import Row, Sheet
from lite_mlu.fitting.operators import TYPES, Attention, Collective, Experts, Product
from mlu_sim.chip import KEYS
from mlu_sim.dtypes import Shape
from mlu_sim.errors import Error, suggestion
from mlu_sim.isa import Pattern
from mlu_sim.isa.notation import lookup

_SHAPE = re.compile(r"(\S+)=(\d+(?:[x,]\d+)*)")
_SECONDS = {"ms": 1e-3, "us": 1e-6, "tpot_ms": 1e-3}
# Columns that only describe a row.
_REMARKS = "card", "engine", "dtype", "ttft_ms"


@dataclass(frozen=True)
class NetworkRun:
    model: Path
    batch: int | None
    shapes: dict[str, Shape]


@dataclass(frozen=True)
class ServingRun:
    """So many clients each send their next request as soon as the last is answered."""

    model: Path
    precision: str
    tp: int
    ep: int
    concurrency: int
    input_tokens: int
    output_tokens: int


Operator: TypeAlias = Product | Attention | Experts | Collective
Work: TypeAlias = NetworkRun | ServingRun | Operator


@dataclass(frozen=True)
class Measurement:
    place: str  # what messages call it
    network: str  # the runs of one network are left out together
    work: Work
    overrides: dict[str, object]  # where its card differs from the one that is fitted
    seconds: float
    watts: float | None


class _Kind(NamedTuple):
    work: type[Any]
    time: str  # its heading
    defaults: dict[str, Any]
    network: Callable[[Any], str]

    @property
    def headings(self) -> tuple[str, ...]:
        names = (field.name for field in dataclasses.fields(self.work))
        return (*(name for name in names if name not in self.defaults), self.time)


_FLOATS = {"dtype": "bfloat16"}
_ONE_CARD = {"tp": 1, "ep": 1}
_KINDS = (
    _Kind(NetworkRun, "ms", {"batch": None, "shapes": {}}, lambda run: run.model.name),
    _Kind(Product, "us", _FLOATS, lambda op: f"products by {op.n} x {op.k}"),
    _Kind(
        Attention, "us", {"cache_dtype": "bfloat16"}, lambda op: f"attention of {op.heads} heads"
    ),
    _Kind(Experts, "us", _FLOATS | _ONE_CARD, lambda op: f"experts of width {op.expert_width}"),
    _Kind(Collective, "us", {"op": "all_reduce"}, lambda op: f"{op.op} on {op.cards} cards"),
    _Kind(
        ServingRun,
        "tpot_ms",
        {"precision": "bfloat16"} | _ONE_CARD,
        lambda run: f"{run.model.name} on {run.tp}",
    ),
)


def read_measurements(path: Path, card: str | None = None) -> list[Measurement]:
    sheet = Sheet(path, [kind.headings for kind in _KINDS])
    kind = next(kind for kind in _KINDS if kind.headings == sheet.kind)
    known = (*kind.headings, *kind.defaults, "network", "watts", *_REMARKS, *KEYS)
    for heading in (own for own in sheet.headings if own not in known):
        advice = suggestion(heading, known)
        warnings.warn(f"The column {heading!r} of {path} is not used. {advice}", stacklevel=3)
    sheet.rows = _of_one_card(sheet.rows, card, path)
    if not sheet.rows:
        raise Error(f"{path} has no measurements.")
    return sheet.read(lambda row: _measurement(row, kind, sheet, path.parent))


def _of_one_card(rows: list[Row], card: str | None, path: Path) -> list[Row]:
    names = dict.fromkeys(row.cells["card"] for row in rows if "card" in row.cells)
    chosen = [name for name in names if name.lower().startswith((card or "").lower())]
    if names and len(chosen) != 1:
        raise Error(f"{path} has rows of the cards {', '.join(names)}. Name one with --card.")
    return [row for row in rows if not names or row.cells.get("card") == chosen[0]]


def _measurement(row: Row, kind: _Kind, sheet: Sheet, folder: Path) -> Measurement:
    cells = row.cells

    def value(name: str) -> object:
        text = cells[name]
        if name == "model":
            return folder / Path(text).expanduser()
        if name == "shapes":
            return dict(map(_shape, text.split()))
        if name == "op":
            return _one_of(text, get_args(Pattern), "collective")
        if name in ("dtype", "cache_dtype", "precision"):
            return _one_of(text, TYPES, "type")
        return sheet.count(row, name)

    names = (field.name for field in dataclasses.fields(kind.work))
    work = kind.work(**kind.defaults | {name: value(name) for name in names if name in cells})
    keys = [key for key in cells if key in KEYS]
    return Measurement(
        place=row.place,
        network=cells.get("network") or kind.network(work),
        work=work,
        overrides={k: sheet.number(row, k) if cells[k][0].isdigit() else cells[k] for k in keys},
        seconds=sheet.positive(row, kind.time) * _SECONDS[kind.time],
        watts=sheet.positive(row, "watts") if "watts" in cells else None,
    )


def _one_of(word: str, words: Collection[str], what: str) -> str:
    return lookup(word.lower(), {own: own for own in words}, what)


def _shape(word: str) -> tuple[str, Shape]:
    match = _SHAPE.fullmatch(word)
    if not match:
        raise Error(f"{word!r} is no shape such as image=1x3x224x224.")
    return match[1], tuple(map(int, re.split("[x,]", match[2])))
