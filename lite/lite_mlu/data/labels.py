"""The right class of each item of a data set."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mlu_sim.dtypes import INT64, Array
from mlu_sim.errors import Error
from mlu_sim.files import DAMAGED_ARCHIVE, check_numpy_file, read_text, reading

_LINE = re.compile(r"""(?:"?(?P<file>.*?)"?\s*[\s,;]\s*)?"?(?P<label>\d{1,18})(?:\.0*)?"?""")


def read_labels(path: Path, files: Sequence[Path] = ()) -> Array:
    """From an .npy file, or from a line for each item. A line may start with one of the `files`."""
    if path.suffix.lower() == ".npy":
        check_numpy_file(path)
        with reading(path, "labels", *DAMAGED_ARCHIVE):
            return np.asarray(np.load(path))
    with reading(path, "labels"):
        lines = [line.strip() for line in read_text(path).splitlines()]
    found = {number: _LINE.fullmatch(line) for number, line in enumerate(lines, 1) if line}
    for number in list(found)[1:]:  # the first may be a heading
        if not found[number]:
            raise Error(f"{path}, line {number}: it does not end in the number of a class.")
    rows = list(filter(None, found.values()))
    if not any(row["file"] for row in rows):
        return np.array([row["label"] for row in rows], INT64)
    by_file = {(row["file"] or "").replace("\\", "/"): int(row["label"]) for row in rows}
    return np.array([_label_of(file, by_file, path) for file in files], INT64)


def _label_of(file: Path, by_file: dict[str, int], path: Path) -> int:
    for start in range(len(file.parts)):
        if (name := "/".join(file.parts[start:])) in by_file:
            return by_file[name]
    raise Error(f"{path} names files, but has no line for {file}.")
