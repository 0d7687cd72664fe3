"""Image files as a model's input."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lite_mlu.data.feeds import check_shape
from lite_mlu.network import Input
from mlu_sim import limits
from mlu_sim.dtypes import FLOAT32, UINT8, Array, is_float
from mlu_sim.errors import Error
from mlu_sim.files import reading

# Pillow also claims suffixes such as .h5 and .ps, which are no pictures.
_FORMATS = ("PNG", "JPEG", "JPEG2000", "BMP", "GIF", "WEBP", "AVIF", "TIFF", "PPM", "TGA", "QOI")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True)
class ImageFormat:
    """A float input gets (pixel/255 - mean) / std, and an integer one the pixels."""

    size: tuple[int, int] | None = None  # height and width; by default the model's or the file's
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    bgr: bool = False


def is_image(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in (".npy", ".npz"):
        return False
    from PIL import Image  # few commands read an image

    return Image.registered_extensions().get(suffix) in _FORMATS


def read_image(path: Path, spec: Input, images: ImageFormat) -> Array:
    from PIL import Image, ImageOps

    if spec.shape is None or len(spec.shape) != 4:
        raise Error(f"{path} is an image, and the input {spec.name!r} is {spec}.")
    last = spec.channels_last
    channels, *size = (spec.shape[axis] for axis in ((3, 1, 2) if last else (1, 2, 3)))
    mode = _MODES.get(channels if isinstance(channels, int) else 3)
    if mode is None:
        raise Error(f"An image does not fit the channels of the input {spec.name!r}, {spec}.")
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
    return _prepared(pixels, spec, images)


def from_pixel_array(array: Array, spec: Input, images: ImageFormat) -> Array:
    """uint8 pixels in the model's layout, prepared as an image's would be if that was asked for."""
    if array.dtype != UINT8 or images == ImageFormat():
        return array
    if array.ndim != 4 or len(spec.shape or ()) != 4:
        return array
    check_shape(spec, array.shape)
    pixels = array if spec.channels_last else array.transpose(0, 2, 3, 1)
    if images.size not in (None, pixels.shape[1:3]):
        raise Error(
            f"--size resizes image files, and the array for {spec.name!r} has another size."
        )
    return _prepared(pixels, spec, images)


def _prepared(pixels: Array, spec: Input, images: ImageFormat) -> Array:
    """From [batch, height, width, channel], with red first."""
    channels = pixels.shape[-1]
    if {len(images.mean), len(images.std)} - {1, channels} or 0 in images.std:
        raise Error(
            f"An image, a mean and a nonzero std do not fit the input {spec.name!r}, {spec}."
        )
    if images.bgr and channels >= 3:
        pixels = pixels[..., [2, 1, 0, *range(3, channels)]]
    if is_float(spec.dtype):
        pixels = ((pixels / 255 - images.mean) / images.std).astype(FLOAT32)
    return pixels if spec.channels_last else pixels.transpose(0, 3, 1, 2)
