"""Calibration data from files, a batch at a time."""

import contextlib
import logging
import os
import zipfile
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from lite_mlu.data.files import (
    is_unnamed,
    only_input,
    read_feeds,
    with_pixels_prepared,
    without_extras,
)
from lite_mlu.data.images import ImageFormat, is_image
from lite_mlu.network import Input
from lite_mlu.network.ir import in_use
from mlu_sim import limits
from mlu_sim.dtypes import UINT8, Array
from mlu_sim.errors import Error
from mlu_sim.files import DAMAGED_ARCHIVE, check_numpy_file, reading

_BATCH_BYTES = 4 << 20
_log = logging.getLogger(__name__)


class Listing(NamedTuple):
    used: list[Path]
    skipped: list[Path]


def list_data(path: Path) -> Listing:
    """A file, or those in a folder and below it. Links are followed, and hidden names are not."""
    if not path.is_dir():
        return Listing([path], [])
    listing = Listing([], [])
    visited = set()
    pending = [path]
    while pending:
        entry = pending.pop()
        hidden = entry != path and entry.name.startswith((".", "__MACOSX"))
        if hidden or os.path.realpath(entry) in visited:
            listing.skipped.append(entry)
        elif entry.is_dir():
            visited.add(os.path.realpath(entry))
            with reading(entry, "a folder"):
                pending += sorted(entry.iterdir(), reverse=True)
        elif entry.suffix.lower() in (".npz", ".npy") or is_image(entry):
            listing.used.append(entry)
        else:
            listing.skipped.append(entry)
    if not listing.used:
        raise Error(f"The folder {path} has no .npz, .npy or image files.")
    return listing


def stream_feeds(
    path: Path, inputs: Sequence[Input], images: ImageFormat | None = None
) -> Generator[dict[str, Array], None, None]:
    """Batches from a file, or from each file in a folder, without holding them all."""
    used, skipped = list_data(path)
    if path.is_dir():
        example = f", such as {skipped[0].relative_to(path)}" if skipped else ""
        summary = "Files in %s: %d used, %d skipped%s."
        _log.info(summary, path, len(used), len(skipped), example, extra={"lasting": True})
    for file in used:
        if is_image(file):
            yield read_feeds(file, inputs, images=images)
            continue
        with _opened(file) as arrays:
            for batch in _split(file, arrays, inputs):
                yield with_pixels_prepared(batch, inputs, images)


def holds_pixels(path: Path) -> bool:
    """Whether it is an image, or has an array of uint8 images."""
    if is_image(path):
        return True
    with _opened(path) as arrays:
        return any(rows.dtype == UINT8 and len(rows.shape) == 4 for rows in arrays.values())


class _Rows:
    """An .npy stream, read a few rows at a time."""

    def __init__(self, file: IO[bytes]) -> None:
        newer = np.lib.format.read_magic(file) != (1, 0)
        header = (
            np.lib.format.read_array_header_2_0 if newer else np.lib.format.read_array_header_1_0
        )
        self.shape, self._column_major, self.dtype = header(file)
        self._file = file
        self.row_bytes = int(np.prod(self.shape[1:])) * self.dtype.itemsize
        self._whole = self._read(self.shape, "F") if self._column_major else None

    def _read(self, shape: Sequence[int], order: str = "C") -> Array:
        limits.check_tensor("An array", shape, self.dtype.itemsize)
        data = self._file.read(int(np.prod(shape)) * self.dtype.itemsize)
        flat = np.frombuffer(data, self.dtype)
        return flat.reshape(shape, order="F") if order == "F" else flat.reshape(shape)

    def take(self, start: int, count: int) -> Array:
        if self._whole is not None:
            return self._whole[start : start + count]
        return self._read((min(count, self.shape[0] - start), *self.shape[1:]))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[dict[str, _Rows]]:
    check_numpy_file(path)
    with reading(path, "a NumPy .npy or .npz file", *DAMAGED_ARCHIVE):
        if not zipfile.is_zipfile(path):
            with path.open("rb") as file:
                yield {"": _Rows(file)}
            return
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            yield {name.removesuffix(".npy"): _Rows(archive.open(name)) for name in names}


def _split(
    path: Path, arrays: dict[str, _Rows], inputs: Sequence[Input]
) -> Iterator[dict[str, Array]]:
    """Cut the arrays along their first axis, if that is the batch of every input."""
    if is_unnamed(arrays):
        arrays = {only_input(path, inputs, None).name: next(iter(arrays.values()))}
    arrays = without_extras(arrays, inputs)
    inputs = in_use(inputs, arrays)
    lengths = {rows.shape[:1] for rows in arrays.values()}
    fixed = {spec.shape[0] for spec in inputs if spec.shape and isinstance(spec.shape[0], int)}
    batched = all(
        spec.name in arrays and len(arrays[spec.name].shape) == len(spec.shape or ()) > 1
        for spec in inputs
    )
    if not batched or len(lengths) != 1 or len(fixed) > 1:
        yield read_feeds(path, inputs)
        return
    (length,) = lengths.pop()
    row_bytes = sum(rows.row_bytes for rows in arrays.values())
    count = fixed.pop() if fixed else max(_BATCH_BYTES // max(row_bytes, 1), 1)
    for start in range(0, length, count):
        yield {name: rows.take(start, count) for name, rows in arrays.items()}
