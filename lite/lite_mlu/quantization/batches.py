"""Calibration data from files, a batch at a time."""

import zipfile
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from lite_mlu.data_files import is_unnamed, only_input, read_feeds, without_extras
from lite_mlu.feeds import in_use
from lite_mlu.images import IMAGE_SUFFIXES, ImageFormat
from lite_mlu.network import Input
from mlu_sim import limits
from mlu_sim.dtypes import Array
from mlu_sim.errors import Error
from mlu_sim.files import DAMAGED_ARCHIVE, reading

_BATCH_BYTES = 4 << 20


def stream_feeds(
    path: Path, inputs: Sequence[Input], images: ImageFormat | None = None
) -> Generator[dict[str, Array], None, None]:
    """Batches from a file, or from each file in a folder, without holding them all."""
    with reading(path, "data"):
        files = sorted(path.rglob("*")) if path.is_dir() else [path]
    if path.is_dir():
        wanted = (".npz", ".npy", *IMAGE_SUFFIXES)
        files = [f for f in files if f.suffix.lower() in wanted and not f.name.startswith(".")]
        if not files:
            raise Error(f"The folder {path} has no .npz, .npy or image files.")
    for file in files:
        if file.suffix.lower() in IMAGE_SUFFIXES:
            yield read_feeds(file, inputs, images=images)
            continue
        with reading(file, "a NumPy .npy or .npz file", *DAMAGED_ARCHIVE):
            yield from _batches(file, inputs)


class _Rows:
    """An .npy stream, read a few rows at a time."""

    def __init__(self, file: IO[bytes]) -> None:
        newer = np.lib.format.read_magic(file) != (1, 0)
        header = (
            np.lib.format.read_array_header_2_0 if newer else np.lib.format.read_array_header_1_0
        )
        self.shape, self._column_major, self._dtype = header(file)
        self._file = file
        self.row_bytes = int(np.prod(self.shape[1:])) * self._dtype.itemsize
        self._whole = self._read(self.shape, "F") if self._column_major else None

    def _read(self, shape: Sequence[int], order: str = "C") -> Array:
        limits.check_tensor("An array", shape, self._dtype.itemsize)
        data = self._file.read(int(np.prod(shape)) * self._dtype.itemsize)
        flat = np.frombuffer(data, self._dtype)
        return flat.reshape(shape, order="F") if order == "F" else flat.reshape(shape)

    def take(self, start: int, count: int) -> Array:
        if self._whole is not None:
            return self._whole[start : start + count]
        return self._read((min(count, self.shape[0] - start), *self.shape[1:]))


def _batches(path: Path, inputs: Sequence[Input]) -> Iterator[dict[str, Array]]:
    if not zipfile.is_zipfile(path):
        with path.open("rb") as file:
            yield from _split(path, {"": _Rows(file)}, inputs)
        return
    with zipfile.ZipFile(path) as archive:
        members = {
            name.removesuffix(".npy"): _Rows(archive.open(name)) for name in archive.namelist()
        }
        yield from _split(path, members, inputs)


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
    (length,), row_bytes = lengths.pop(), sum(rows.row_bytes for rows in arrays.values())
    count = fixed.pop() if fixed else max(_BATCH_BYTES // max(row_bytes, 1), 1)
    for start in range(0, length, count):
        yield {name: rows.take(start, count) for name, rows in arrays.items()}
