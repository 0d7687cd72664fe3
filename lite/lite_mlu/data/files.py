"""A model's inputs from one file: NumPy's formats and images."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from lite_mlu.data.feeds import check_names
from lite_mlu.data.images import ImageFormat, from_pixel_array, is_image, read_image
from lite_mlu.network import Input
from lite_mlu.network.ir import in_use
from mlu_sim.dtypes import Array
from mlu_sim.errors import Error
from mlu_sim.files import read_arrays

T = TypeVar("T")


def read_feeds(
    path: Path, inputs: Sequence[Input], name: str | None = None, images: ImageFormat | None = None
) -> dict[str, Array]:
    """The arrays of a file by input. One without a name is for `name`, or for the only input."""
    if is_image(path):
        spec = only_input(path, inputs, name)
        return {spec.name: read_image(path, spec, images or ImageFormat())}
    return with_pixels_prepared(_arrays_by_input(path, inputs, name), inputs, images)


def with_pixels_prepared(
    arrays: dict[str, Array], inputs: Sequence[Input], images: ImageFormat | None
) -> dict[str, Array]:
    specs = (spec for spec in inputs if spec.name in arrays)
    return arrays | {
        spec.name: from_pixel_array(arrays[spec.name], spec, images or ImageFormat())
        for spec in specs
    }


def _arrays_by_input(path: Path, inputs: Sequence[Input], name: str | None) -> dict[str, Array]:
    arrays = read_arrays(path)
    if name in arrays:
        return {name: arrays[name]}
    if len(arrays) == 1 and (name or is_unnamed(arrays)):
        return {only_input(path, inputs, name).name: next(iter(arrays.values()))}
    if name:
        raise Error(f"{path} has no array {name!r}; it has {', '.join(arrays)}.")
    return without_extras(arrays, inputs)


def without_extras(arrays: dict[str, T], inputs: Sequence[Input]) -> dict[str, T]:
    """Labels may lie beside the inputs. If an input is missing, a stray name is the clue."""
    inputs = in_use(inputs, arrays)
    complete = all(spec.name in arrays for spec in inputs)
    return {spec.name: arrays[spec.name] for spec in inputs} if complete else arrays


def is_unnamed(arrays: Mapping[str, object]) -> bool:
    return list(arrays) in ([""], ["arr_0"])


def only_input(path: Path, inputs: Sequence[Input], name: str | None) -> Input:
    check_names(inputs, {name: None} if name else {}, complete=False)
    inputs = in_use(inputs, [name] if name else [])
    if name is None and len(inputs) != 1:
        raise Error(
            f"The model has {len(inputs)} inputs: say which one {path} is, as in NAME={path}."
        )
    return next(spec for spec in inputs if name in (None, spec.name))
