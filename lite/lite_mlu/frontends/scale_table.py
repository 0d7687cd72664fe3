"""Calibrated ranges as a TOML file that a person can read and edit."""

import json
import tomllib
from collections.abc import Sequence
from pathlib import Path

from lite_mlu.network.options import ScaleEntry
from mlu_sim.errors import Error
from mlu_sim.files import read_text, reading, write_text

FORMAT_VERSION = 1
_HEADER = f"""\
# The range that each product's operand is quantized to. Its step is (high - low) / (2^bits - 1).
# Operand x is the first; w is the second, and is listed only where it is not a constant.
# A layer's further products have x2, w2 and so on.
version = {FORMAT_VERSION}
"""


def write_scales(path: Path, scales: Sequence[ScaleEntry]) -> None:
    def spell(value: object) -> str:
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")

    rows = (", ".join(f"{key} = {spell(value)}" for key, value in entry) for entry in scales)
    write_text(
        path, _HEADER + "ranges = [\n" + "".join(f"  {{ {row} }},\n" for row in rows) + "]\n"
    )


def read_scales(path: Path) -> tuple[ScaleEntry, ...]:
    with reading(path, "a scale table", tomllib.TOMLDecodeError, RecursionError):
        table = tomllib.loads(read_text(path))
    if table.get("version") != FORMAT_VERSION or not isinstance(table.get("ranges"), list):
        raise Error(f"{path} is not a scale table: it needs version = {FORMAT_VERSION} and ranges.")
    entries: dict[tuple[str, ...], ScaleEntry] = {}
    for number, row in enumerate(table["ranges"], 1):
        try:
            if not isinstance(row, dict):
                raise Error("It is not a table.")
            entry = ScaleEntry(**row)
            if entry.low > entry.high:
                raise Error(f"low = {entry.low} is above high = {entry.high}.")
            if entries.setdefault((entry.layer, entry.operand, entry.format), entry) != entry:
                raise Error(f"{entry.layer!r} has another {entry.format} range above.")
        except Error as fault:
            raise Error(f"{path}, range {number}: {fault}") from None
    return tuple(entries.values())
