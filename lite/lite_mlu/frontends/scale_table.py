"""A calibration as a TOML file, whose ranges a person can read and edit."""

import json
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from lite_mlu.network.options import Calibration, ScaleEntry, WeightEntry
from mlu_sim.errors import Error
from mlu_sim.files import read_text, reading, weights_beside, write_text

Entry = TypeVar("Entry", ScaleEntry, WeightEntry)
FORMAT_VERSION = 3
_HEADER = f"""\
# The range that each value is quantized to. Its step is (high - low) / (2^bits - 1).
# Operand x is a product's first; w is the second, and is listed only where it is not a constant.
# A layer's further products have x2, w2 and so on, and y is a result that is stored narrow.
# With factors, each channel is first divided by its own.
# The token_layers find a scale for each row at run time, in the place of their range.
# The weights_file says how the weights are rounded. Keep it beside this one.
version = {FORMAT_VERSION}
"""
_LISTS = "wide_layers", "token_layers"
_FINDINGS = "held_back_error", "clipping"


def _spell(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _rows(key: str, entries: Sequence[ScaleEntry]) -> str:
    rows = (", ".join(f"{k} = {_spell(v)}" for k, v in entry if v != ()) for entry in entries)
    return f"{key} = [\n" + "".join(f"  {{ {row} }},\n" for row in rows) + "]\n"


def write_scales(path: Path, table: Calibration) -> None:
    settings = {key: getattr(table, key) for key in (*_LISTS, *_FINDINGS)}
    if table.roundings:
        beside = weights_beside(path, ".weights")
        write_text(beside, json.dumps([entry.model_dump() for entry in table.roundings]))
        settings["weights_file"] = beside.name
    lines = (f"{key} = {_spell(value)}\n" for key, value in settings.items() if value is not None)
    write_text(path, _HEADER + "".join(lines) + _rows("ranges", table.scales))


def read_scales(path: Path) -> Calibration:
    with reading(path, "a scale table", tomllib.TOMLDecodeError, RecursionError):
        table = tomllib.loads(read_text(path))
    table = {key: [] for key in ("weights", *_LISTS)} | table  # version 2 lists its weights itself
    if "weights_file" in table:
        table["weights"] = _read_weights(path, str(table["weights_file"]))
    listed = all(isinstance(table.get(key), list) for key in ("ranges", "weights", *_LISTS))
    if table.get("version") not in (1, 2, FORMAT_VERSION) or not listed:
        raise Error(
            f"{path} is not a scale table: it needs a version up to {FORMAT_VERSION}, and ranges."
        )
    return Calibration(
        _entries(ScaleEntry, table["ranges"], f"{path}, range"),
        _entries(WeightEntry, table["weights"], f"{path}, weights"),
        wide_layers=tuple(map(str, table["wide_layers"])),
        token_layers=tuple(map(str, table["token_layers"])),
        **{key: table.get(key) for key in _FINDINGS},
    )


def _read_weights(table: Path, name: str) -> object:
    path = table.parent / Path(name).name
    if not path.is_file():
        raise Error(
            f"{table} needs {path.name} beside it. Copy that too, or delete the line weights_file "
            "to round each weight to its nearest code, which is less accurate."
        )
    with reading(path, "the weights of a scale table", ValueError, RecursionError):
        return json.loads(read_text(path))


def _entries(kind: type[Entry], rows: Sequence[Any], where: str) -> tuple[Entry, ...]:
    entries: dict[tuple[str, ...], Entry] = {}
    for number, row in enumerate(rows, 1):
        try:
            if not isinstance(row, dict):
                raise Error("It is not a table.")
            entry = kind(**row)
            if isinstance(entry, ScaleEntry) and entry.low > entry.high:
                raise Error(f"low = {entry.low} is above high = {entry.high}.")
            if entries.setdefault((entry.layer, entry.operand, entry.format), entry) != entry:
                raise Error(f"{entry.layer!r} has another {entry.format} range above.")
        except Error as fault:
            raise Error(f"{where} {number}: {fault}") from None
    return tuple(entries.values())
