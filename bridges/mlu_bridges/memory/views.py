"""The same memory under other axes."""

from collections.abc import Sequence
from dataclasses import replace

from mlu_sim.dtypes import Shape
from mlu_sim.isa.operands import View, dense_strides


def arranged(view: View, axes: Sequence[int | None]) -> View:
    """With its axes in another order. None stands for a new axis."""
    shape = [1 if axis is None else view.shape[axis] for axis in axes]
    strides = [0 if axis is None else view.strides[axis] for axis in axes]
    return View(view.memory, view.offset, view.dtype, tuple(shape), tuple(strides))


def ranked(view: View, rank: int) -> View:
    """With leading axes added, as broadcasting does."""
    return arranged(view, [*[None] * (rank - len(view.shape)), *range(len(view.shape))])


def canonical(view: View) -> View:
    """Without the strides of axes of size 1, which mean nothing."""
    strides = (stride * (size > 1) for stride, size in zip(view.strides, view.shape, strict=True))
    return replace(view, strides=tuple(strides))


def memory_order(view: View) -> list[int]:
    """The axes, outermost first. Those that broadcast count as outermost."""
    strides = [
        abs(s) if n > 1 and s else 1 << 62 for s, n in zip(view.strides, view.shape, strict=True)
    ]
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def split(view: View, axis: int, groups: int) -> View:
    """With an axis of channels split into groups and channels."""
    size = view.shape[axis]
    stride = view.strides[axis]
    groups = groups if size > 1 else 1
    shape = (*view.shape[:axis], groups, size // groups, *view.shape[axis + 1 :])
    strides = (*view.strides[:axis], stride * (size // groups), stride, *view.strides[axis + 1 :])
    return replace(view, shape=shape, strides=strides)


def split_last(view: View, sizes: Shape) -> View:
    """With its last axis as several, unless it broadcasts."""
    inner = sizes if view.shape[-1] > 1 else (1,) * len(sizes)
    strides = (view.strides[-1] * step for step in dense_strides(inner))
    return replace(view, shape=(*view.shape[:-1], *inner), strides=(*view.strides[:-1], *strides))
