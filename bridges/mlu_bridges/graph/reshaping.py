"""When a reshape can leave the data where it is."""

import itertools
from collections.abc import Sequence

from mlu_bridges.graph.operators import Layout
from mlu_sim.dtypes import Shape


def runs_of_axes(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """Runs of axes, old and new, that hold the same elements. Axes of size 1 are left out."""
    olds, news = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new))
    blocks = []
    while olds:
        left = [olds.pop(0)]
        right = [news.pop(0)]
        have = old[left[0]]
        want = new[right[0]]
        while have != want:
            if have < want:
                left.append(olds.pop(0))
                have *= old[left[-1]]
            else:
                right.append(news.pop(0))
                want *= new[right[-1]]
        blocks.append((left, right))
    return blocks


def reshaped_strides(old: Shape, strides: Shape, new: Shape) -> Shape | None:
    """Strides that show the same memory in a new shape, if there are any."""
    result = [0] * len(new)
    for left, right in runs_of_axes(old, new):
        if any(strides[a] != strides[b] * old[b] for a, b in itertools.pairwise(left)):
            return None
        step = strides[left[-1]]
        for axis in reversed(right):
            result[axis] = step
            step = step * new[axis]
    return tuple(result)


def layouts_for_reshape(old: Shape, layout: Sequence[int], new: Shape) -> tuple[Layout, Layout]:
    """The layout nearest to `layout` in which the reshape is free, and the one it then gives."""
    blocks = sorted(runs_of_axes(old, new), key=lambda block: max(map(layout.index, block[0])))

    def order(shape: Shape, side: int) -> Layout:
        ones = (axis for axis, size in enumerate(shape) if size == 1)
        return (*ones, *(axis for block in blocks for axis in block[side]))

    return order(old, 0), order(new, 1)
