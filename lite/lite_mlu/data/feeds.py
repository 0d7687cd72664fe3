"""Checks users' arrays and shapes against a model's inputs."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lite_mlu.frontends.pytorch import as_array
from lite_mlu.network import Input
from lite_mlu.network.ir import ANY_SIZE, in_use
from mlu_sim import limits
from mlu_sim.dtypes import FLOAT64, Array, Shape, is_float
from mlu_sim.errors import Error, suggestion


def check_names(inputs: Sequence[Input], given: object, complete: bool = True) -> None:
    names = [spec.name for spec in sorted(inputs, key=lambda spec: spec.optional)]
    if not isinstance(given, Mapping):
        raise Error(
            f"Give the inputs as a dict with the keys {[spec.name for spec in in_use(inputs)]}, "
            f"not as {type(given).__name__}."
        )
    for name in given:
        if name not in names:
            raise Error(f"The model has no input {name!r}. {suggestion(str(name), names)}")
    for spec in in_use(inputs):
        if complete and spec.name not in given:
            raise Error(f"The input {spec.name!r}, {spec}, is missing.")


def conform(inputs: Sequence[Input], feeds: Mapping[str, Any]) -> dict[str, Array]:
    """The arrays in the model's order and types. The user's own are never changed."""
    check_names(inputs, feeds)
    arrays = {spec.name: _array(spec, feeds[spec.name]) for spec in in_use(inputs, feeds)}
    _check_traced_axes(inputs, {name: array.shape for name, array in arrays.items()})
    return arrays


def _check_traced_axes(inputs: Sequence[Input], shapes: Mapping[str, Shape]) -> None:
    """A traced graph holds only while the axes that share a name are equal."""
    first: dict[object, tuple[str, int]] = {}
    for spec in (spec for spec in inputs if spec.sizes):
        for axis, size in zip(spec.shape or (), shapes[spec.name], strict=True):
            other, expected = first.setdefault(axis, (spec.name, size))
            if size != expected:
                raise Error(
                    f"The input {spec.name!r} has shape {list(shapes[spec.name])}, and {other!r} "
                    f"has {list(shapes[other])}. The model needs their axis {axis} to be equal."
                )


def _array(spec: Input, value: Any) -> Array:
    try:
        given = np.asarray(as_array(value))
    except (ValueError, TypeError, RuntimeError) as fault:
        raise Error(f"The input {spec.name!r} is not an array: {fault}") from None
    check_shape(spec, given.shape)
    if given.dtype == spec.dtype or spec.dtype == object:
        return np.require(given, spec.dtype, "C")
    if given.dtype.kind not in "biuf" and not is_float(given.dtype):
        raise Error(f"The input {spec.name!r} holds {given.dtype}; the model takes {spec.dtype}.")
    with np.errstate(all="ignore"):
        converted = given.astype(spec.dtype, order="C")
        if not is_float(spec.dtype) or not is_float(given.dtype):
            changed = (converted.astype(given.dtype) != given) | ((converted < 0) != (given < 0))
        else:
            changed = np.isfinite(given.astype(FLOAT64)) & ~np.isfinite(converted)
    if changed.any():
        raise Error(
            f"The input {spec.name!r} holds {given[changed].flat[0]}, which would change in the "
            f"model's type, {spec.dtype}."
        )
    return converted


def mismatch(spec: Input, shape: Shape) -> str | None:
    """How a shape differs from the declared one."""
    if spec.shape is None or _fits(spec.shape, shape):
        return None
    message = f"The input {spec.name!r} has shape {list(shape)}, and the model declares {spec}."
    if hint := _other_layout(spec, shape):
        return f"{message} {hint}"
    return f"{message} Add a batch axis." if _fits(spec.shape, (1, *shape)) else message


def _other_layout(spec: Input, shape: Shape) -> str | None:
    """Advice, if an image would fit with its channels elsewhere."""
    if spec.shape and len(shape) == 4:
        if _fits(spec.shape, (shape[0], shape[3], *shape[1:3])):
            return "This looks like NHWC given for NCHW: use transpose(0, 3, 1, 2)."
        if _fits(spec.shape, (shape[0], *shape[2:], shape[1])):
            return "This looks like NCHW given for NHWC: use transpose(0, 2, 3, 1)."
    return None


def _fits(declared: Sequence[object], shape: Shape) -> bool:
    pairs = zip(declared, shape, strict=False)
    return len(declared) == len(shape) and all(not isinstance(a, int) or a == b for a, b in pairs)


def check_shape(spec: Input, shape: Shape) -> None:
    limits.check_tensor(f"The input {spec.name!r}", shape, spec.dtype.itemsize)
    fault = mismatch(spec, shape)
    if fault and (
        spec.binding or len(shape) != len(spec.shape or ()) or _other_layout(spec, shape)
    ):
        raise Error(fault)
    for axis, (size, allowed) in enumerate(zip(shape, spec.sizes, strict=False)):
        if size not in allowed:
            most = f"to {allowed[-1]}" if allowed.stop < ANY_SIZE.stop else "up"
            raise Error(
                f"The input {spec.name!r} has shape {list(shape)}, and its traced graph holds for "
                f"sizes from {allowed.start} {most} along axis {axis}. "
                "Load the module with example_inputs of this shape."
            )


def complete_shapes(
    inputs: Sequence[Input], given: Mapping[str, Sequence[int]], guess: int | None = None
) -> dict[str, Shape]:
    """A shape for every input. A free first axis is 1, and other free sizes are `guess`.

    A size that has a name is the same as in the inputs that are given.
    """
    check_names(inputs, given, complete=False)
    inputs = in_use(inputs, given)
    shapes: dict[str, Shape] = {}
    named: dict[int | str, int] = {}
    for spec in (spec for spec in inputs if spec.name in given):
        try:
            shapes[spec.name] = tuple(map(operator.index, given[spec.name]))
        except TypeError:
            raise Error(f"The shape of {spec.name!r} is not a sequence of integers.") from None
        named |= {k: n for k, n in zip(spec.shape or (), shapes[spec.name], strict=False) if k}
    for spec in (spec for spec in inputs if spec.name not in given):
        sizes = [n if isinstance(n, int) else named.get(n or "") for n in spec.shape or ()]
        sizes[1:] = [guess if size is None else size for size in sizes[1:]]
        if spec.shape is None or None in sizes[1:]:
            raise Error(
                f"The input {spec.name!r} is {spec}, so its shape has to be given: "
                f"--shape {spec.name}=SIZE,SIZE,..."
            )
        shapes[spec.name] = tuple(1 if size is None else size for size in sizes)
    for spec in inputs:
        check_shape(spec, shapes[spec.name])
    _check_traced_axes(inputs, shapes)
    return {spec.name: shapes[spec.name] for spec in inputs}


def with_batch(shapes: dict[str, Shape], batch: object) -> dict[str, Shape]:
    if batch is None:
        return shapes
    if not isinstance(batch, int) or batch < 1:
        raise Error(f"The batch is {batch!r}, not a positive integer.")
    return {name: (batch, *shape[1:]) if shape else shape for name, shape in shapes.items()}


def random_feeds(inputs: Sequence[Input], shapes: Mapping[str, Shape]) -> dict[str, Array]:
    """Seeded: floats in [0, 1), bytes over their range, and wider integers 0 or 1 (safe ids)."""
    random = np.random.default_rng(0)
    feeds = {}
    for spec in in_use(inputs, shapes):
        shape = shapes[spec.name]
        if is_float(spec.dtype):
            values: Array = random.random(shape, np.float32)
        else:
            values = random.integers(
                0, 256 if spec.dtype.name in ("int8", "uint8") else 2, shape, np.uint8
            )
        feeds[spec.name] = np.asarray(values).astype(spec.dtype)
    return feeds
