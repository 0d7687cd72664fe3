"""Constant matrices that are the same along each diagonal, as the masks of attention are."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mlu_bridges.graph.constants import Constant
from mlu_sim.dtypes import Array, Shape


class Diagonals(Constant):
    """`line` has a value for each diagonal, from the lower left. Any leading axes repeat it."""

    def __init__(self, line: Array, shape: Shape) -> None:
        self.line = line
        self._view = np.broadcast_to(sliding_window_view(line, shape[-1])[::-1], shape)
        super().__init__(line.dtype, shape, self._view)

    @staticmethod
    def along(line: Array, shape: Shape) -> Constant:
        recipe = "diagonals", Constant.of(line), shape
        return Constant.made(recipe, lambda: Diagonals(line, shape))

    def reshaped(self, shape: Shape) -> Constant:
        if shape[-2:] == self.shape[-2:]:
            return Diagonals.along(self.line, shape)
        return super().reshaped(shape)

    def viewed(self, step: Hashable, shape: Shape, move: Callable[[Array], Array]) -> Constant:
        view = move(self._view)
        steps = [stride * (size > 1) for size, stride in zip(shape, view.strides, strict=True)]
        if is_matrix(shape) and not any(steps[:-2]) and steps[-2] == -steps[-1]:
            return Diagonals.along(_edges(view), shape)
        return super().viewed(step, shape, move)


def is_matrix(shape: Shape) -> bool:
    return len(shape) >= 2 and min(shape[-2:]) > 1 and 0 not in shape


def _edges(matrices: Array) -> Array:
    """Up the first column, and along the first row."""
    first = matrices[(0,) * (matrices.ndim - 2)]
    return np.concatenate([first[:0:-1, 0], first[0]])


def line_of(constant: Constant, rows: int, columns: int) -> Array | None:
    """Its diagonals once it is broadcast to this size, if each has one value."""
    if isinstance(constant, Diagonals):
        return constant.line
    if constant.size != math.prod(constant.shape[-2:]):
        return None
    if constant.varies:
        first, *others = (line_of(member, rows, columns) for member in constant.members)
        are_equal = first is not None and all(
            line is not None and np.array_equal(first, line) for line in others
        )
        return first if are_equal else None
    values = np.atleast_2d(constant.array().reshape(constant.shape[-2:]))
    bits = values.view(f"u{values.itemsize}")  # far quicker to compare than float16
    if values.shape == (rows, columns):
        is_even = all(np.array_equal(bits[i, :-1], bits[i + 1, 1:]) for i in range(rows - 1))
    else:
        is_even = bool((bits == bits[0, 0]).all())
    return _edges(np.broadcast_to(values, (rows, columns))) if is_even else None
