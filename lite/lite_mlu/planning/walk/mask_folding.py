"""Folds the arithmetic of masks on their diagonals, so that no dense matrix is made."""

from collections.abc import Callable, Sequence

import numpy as np

from lite_mlu.host.node import HostNode
from lite_mlu.host.runner import run_node
from lite_mlu.planning.walk.kinds import COMPARISONS, ELEMENTWISE
from mlu_bridges.graph.constants import Constant
from mlu_bridges.graph.diagonals import Diagonals, is_matrix
from mlu_sim import limits
from mlu_sim.dtypes import FLOAT32, INT32, INT64, Array, Shape

_EXTREMES: dict[str, Callable[[Array, Array], Array]] = {
    "ReduceMax": np.maximum,
    "ReduceMin": np.minimum,
}


def folded_mask(node: HostNode, inputs: Sequence[Constant]) -> Constant | None:
    """None unless the operator makes or reads diagonals, in a way that keeps to them."""
    if node.kind == "ConstantOfShape":
        return _filled(node, tuple(inputs[0].array().ravel().tolist()))
    if node.kind == "CastLike" and isinstance(inputs[0], Diagonals):
        like = np.zeros(1, inputs[1].dtype)
        return _elementwise(node, [inputs[0].line, like], inputs[0].shape)
    if node.kind in (*COMPARISONS, "Sub") and (places := _as_places(inputs)):
        return _elementwise(node, *places)
    if not any(isinstance(constant, Diagonals) for constant in inputs):
        return None
    if node.kind in _EXTREMES:
        return _along_rows(node, inputs)
    sizes = {constant.shape[-2:] for constant in inputs if constant.size > 1}
    is_plain = all(isinstance(own, Diagonals) or own.size == 1 for own in inputs)
    if node.kind not in ELEMENTWISE or len(sizes) > 1 or not is_plain:
        return None
    lines = [own.line if isinstance(own, Diagonals) else own.array().reshape(()) for own in inputs]
    return _elementwise(node, lines, np.broadcast_shapes(*(own.shape for own in inputs)))


def _elementwise(node: HostNode, lines: Sequence[Array], shape: Shape) -> Constant:
    (line,) = run_node(node, lines)
    return Diagonals.along(line, shape)


def _filled(node: HostNode, shape: Shape) -> Constant | None:
    if not is_matrix(shape) or set(shape[:-2]) - {1}:
        return None
    value = np.asarray(node.attributes.get("value", np.zeros(1, FLOAT32)))
    limits.check_tensor("The result", [sum(shape[-2:])], value.itemsize)
    return (
        Diagonals.along(value.ravel().repeat(sum(shape[-2:]) - 1), shape)
        if value.size == 1
        else None
    )


def _as_places(inputs: Sequence[Constant]) -> tuple[list[Array], Shape] | None:
    """A column and a row that both count in ones, as two lines with the same differences."""
    if len(inputs) != 2 or any(own.dtype not in (INT32, INT64) for own in inputs):
        return None
    column, row = sorted(inputs, key=lambda own: own.shape[-1:] != (1,))
    if column.shape[-2:] != (column.size, 1) or row.shape[-1:] != (row.size,):
        return None
    shape = np.broadcast_shapes(column.shape, row.shape)
    down, across = column.array().ravel(), row.array().ravel()
    if not is_matrix(shape) or any((np.diff(own) != 1).any() for own in (down, across)):
        return None
    lines = {
        column: np.concatenate([down[::-1], down[:1].repeat(row.size - 1)]),
        row: np.concatenate([across[:1].repeat(column.size - 1), across]),
    }
    return [lines[own] for own in inputs], shape


def _along_rows(node: HostNode, inputs: Sequence[Constant]) -> Constant | None:
    matrix, *given = inputs
    axes = given[0].array().tolist() if given else node.attributes.get("axes")
    if not isinstance(matrix, Diagonals) or axes not in ([-1], [len(matrix.shape) - 1]):
        return None
    # Each round doubles the stretch of the line whose extreme an element holds.
    extremes, reach, columns = matrix.line, 1, matrix.shape[-1]
    while reach < columns:
        step = min(reach, columns - reach)
        extremes = _EXTREMES[node.kind](extremes[:-step], extremes[step:])
        reach += step
    by_row = np.broadcast_to(extremes[::-1], matrix.shape[:-1])
    return Constant.of(
        by_row[..., None].copy() if node.attributes.get("keepdims", 1) else by_row.copy()
    )
