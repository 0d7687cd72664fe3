"""Lines the views of a kernel's operands up on as few axes as possible."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

from mlu_sim.dtypes import Shape
from mlu_sim.isa.operands import View


def arranged(view: View, axes: Sequence[int | None]) -> View:
    """With its axes in another order. None stands for a new axis."""
    shape = tuple(1 if axis is None else view.shape[axis] for axis in axes)
    strides = tuple(0 if axis is None else view.strides[axis] for axis in axes)
    return replace(view, shape=shape, strides=strides)


def ranked(view: View, rank: int) -> View:
    """With leading axes added, as broadcasting does."""
    return arranged(view, [*[None] * (rank - len(view.shape)), *range(len(view.shape))])


def memory_order(view: View) -> list[int]:
    """The axes, outermost first. Those that broadcast count as outermost."""
    strides = [
        abs(s) if n > 1 and s else 1 << 62 for s, n in zip(view.strides, view.shape, strict=True)
    ]
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def merged(
    sizes: Shape, kinds: Sequence[Hashable], views: Sequence[View]
) -> tuple[list[int], list[int], list[View]]:
    """Join neighbours of the same kind that are one run in every view, and drop size 1.

    Returns the new sizes, the innermost old axis behind each, and the views.
    """
    runs: list[list[int]] = []
    for axis in (axis for axis, size in enumerate(sizes) if size > 1):
        if (
            runs
            and kinds[runs[-1][-1]] == kinds[axis]
            and all(_joins(v, runs[-1][-1], axis) for v in views)
        ):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    lasts = [run[-1] for run in runs]

    def joined(shape: Shape) -> Shape:
        return tuple(math.prod(shape[axis] for axis in run) for run in runs)

    lined = [replace(arranged(view, lasts), shape=joined(view.shape)) for view in views]
    return list(joined(sizes)), lasts, lined


def _joins(view: View, outer: int, inner: int) -> bool:
    if 1 in (view.shape[outer], view.shape[inner]):
        return view.shape[outer] == view.shape[inner]
    return view.strides[outer] == view.strides[inner] * view.shape[inner]
