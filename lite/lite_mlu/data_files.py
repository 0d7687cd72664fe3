"""Inputs from files: NumPy's formats and images."""

import zipfile
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeVar

import numpy as np
from PIL import Image, ImageOps

from lite_mlu.feeds import check_names
from lite_mlu.first_conv import takes_channels_last
from lite_mlu.network import Input
from mlu_sim import limits
from mlu_sim.dtypes import FLOAT32, Array, is_float
from mlu_sim.errors import Error
from mlu_sim.files import DAMAGED_ARCHIVE, read_arrays, reading

T = TypeVar("T")
_IMAGE_SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
)
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_BATCH_BYTES = 4 << 20


@dataclass(frozen=True)
class ImageFormat:
    """A float input gets (pixel/255 - mean) / std, and an integer one the pixels."""

    size: tuple[int, int] | None = None  # height and width; by default the model's or the file's
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    bgr: bool = False


def read_feeds(
    path: Path, inputs: Sequence[Input], name: str | None = None, images: ImageFormat | None = None
) -> dict[str, Array]:
    """The arrays of a file by input. One without a name is for `name`, or for the only input."""
    if path.suffix.lower() in _IMAGE_SUFFIXES:
        spec = _only_input(path, inputs, name)
        return {spec.name: _read_image(path, spec, images or ImageFormat())}
    arrays = read_arrays(path)
    if name in arrays:
        return {name: arrays[name]}
    if len(arrays) == 1 and (name or _unnamed(arrays)):
        return {_only_input(path, inputs, name).name: next(iter(arrays.values()))}
    if name:
        raise Error(f"{path} has no array {name!r}; it has {', '.join(arrays)}.")
    return _without_extras(arrays, inputs)


def _without_extras(arrays: dict[str, T], inputs: Sequence[Input]) -> dict[str, T]:
    """Labels may lie beside the inputs. If an input is missing, a stray name is the clue."""
    complete = all(spec.name in arrays for spec in inputs)
    return {spec.name: arrays[spec.name] for spec in inputs} if complete else arrays


def _unnamed(arrays: Mapping[str, object]) -> bool:
    return list(arrays) in ([""], ["arr_0"])


def _only_input(path: Path, inputs: Sequence[Input], name: str | None) -> Input:
    if name is None and len(inputs) != 1:
        raise Error(
            f"The model has {len(inputs)} inputs: say which one {path} is, as in NAME={path}."
        )
    check_names(inputs, {name: None} if name else {}, complete=False)
    return next(spec for spec in inputs if name in (None, spec.name))


def _read_image(path: Path, spec: Input, images: ImageFormat) -> Array:
    if spec.shape is None or len(spec.shape) != 4:
        raise Error(f"{path} is an image, and the input {spec.name!r} is {spec}.")
    last = takes_channels_last(spec)
    channels, *size = (spec.shape[axis] for axis in ((3, 1, 2) if last else (1, 2, 3)))
    mode = _MODES.get(channels if isinstance(channels, int) else 3)
    if mode is None or {len(images.mean), len(images.std)} - {1, len(mode)} or 0 in images.std:
        raise Error(
            f"An image, a mean and a nonzero std do not fit the input {spec.name!r}, {spec}."
        )
    damage = (ValueError, SyntaxError, Image.DecompressionBombError)
    with reading(path, "an image", *damage), Image.open(path) as opened:
        image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I;16"):  # Pillow's own conversion would clip these to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        own = image.height, image.width
        height, width = images.size or (
            n if isinstance(n, int) else o for n, o in zip(size, own, strict=True)
        )
        limits.check_tensor(f"The image {path}", (len(mode), height, width), FLOAT32.itemsize)
        resized = image.convert(mode).resize((width, height), Image.Resampling.BILINEAR)
    pixels = np.asarray(resized).reshape(1, height, width, len(mode))
    if images.bgr and len(mode) > 1:
        pixels = pixels[..., [2, 1, 0, 3][: len(mode)]]
    if is_float(spec.dtype):
        pixels = ((pixels / 255 - images.mean) / images.std).astype(FLOAT32)
    return pixels if last else pixels.transpose(0, 3, 1, 2)


def stream_feeds(
    path: Path, inputs: Sequence[Input], images: ImageFormat | None = None
) -> Generator[dict[str, Array], None, None]:
    """Batches from a file, or from each file in a folder, without holding them all."""
    with reading(path, "data"):
        files = sorted(path.rglob("*")) if path.is_dir() else [path]
    if path.is_dir():
        wanted = (".npz", ".npy", *_IMAGE_SUFFIXES)
        files = [f for f in files if f.suffix.lower() in wanted and not f.name.startswith(".")]
        if not files:
            raise Error(f"The folder {path} has no .npz, .npy or image files.")
    for file in files:
        if file.suffix.lower() in _IMAGE_SUFFIXES:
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
    if _unnamed(arrays):
        arrays = {_only_input(path, inputs, None).name: next(iter(arrays.values()))}
    arrays = _without_extras(arrays, inputs)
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
