"""Image files as a model's input."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from lite_mlu.first_conv import takes_channels_last
from lite_mlu.network import Input
from mlu_sim import limits
from mlu_sim.dtypes import FLOAT32, Array, is_float
from mlu_sim.errors import Error
from mlu_sim.files import reading

IMAGE_SUFFIXES = (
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


@dataclass(frozen=True)
class ImageFormat:
    """A float input gets (pixel/255 - mean) / std, and an integer one the pixels."""

    size: tuple[int, int] | None = None  # height and width; by default the model's or the file's
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    bgr: bool = False


def read_image(path: Path, spec: Input, images: ImageFormat) -> Array:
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
        if image.mode in ("I", "F"):
            raise Error(f"{path} has 32-bit pixels, whose range is not known. Give it as .npy.")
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
