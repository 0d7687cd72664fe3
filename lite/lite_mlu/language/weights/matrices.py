"""Where the weights of a linear layer lie in a checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lite_mlu.language.weights.checkpoint import Checkpoint, Tensor
from mlu_bridges.graph.constants import Constant
from mlu_sim.dtypes import FLOATS, Array, DType, Shape

EACH = "{}"  # in a name: the number of each expert


@dataclass(frozen=True)
class Matrix:
    """As [outputs, inputs], or for `experts` a stack of such.

    Experts whose `name` lacks EACH are one tensor, which has that very name.
    """

    name: str
    outputs: int
    inputs: int
    has_bias: bool = False
    experts: int | None = None
    is_transposed: bool = False  # in the checkpoint, unless that is quantized

    @property
    def is_one_stack(self) -> bool:
        return bool(self.experts) and EACH not in self.name


class Piece(NamedTuple):
    """One of the tensors of a matrix. Shapes are without the axis of the experts."""

    suffix: str
    shape: Shape
    dtypes: tuple[DType, ...] = FLOATS


@dataclass(frozen=True)
class StoredMatrix:
    checkpoint: Checkpoint
    matrix: Matrix

    def _name(self, suffix: str, expert: int) -> str:
        if self.matrix.is_one_stack:
            return self.matrix.name + ("" if suffix == "weight" else f"_{suffix}")
        return f"{self.matrix.name.replace(EACH, str(expert))}.{suffix}"

    def find(self, suffix: str) -> Tensor | None:
        return self.checkpoint.find(self._name(suffix, 0))

    def dtype_of(self, suffix: str, assumed: DType) -> DType:
        found = self.find(suffix)
        return found.dtype if found else assumed

    def constant(
        self, dtype: DType, shape: Shape, unpack: Callable[..., Array], *pieces: Piece
    ) -> Constant:
        """`unpack` makes one expert's array of this type and shape from its pieces."""
        checkpoint, experts = self.checkpoint, self.matrix.experts
        stack = (experts,) if experts and self.matrix.is_one_stack else ()
        tensors = [
            [checkpoint.tensor(self._name(p.suffix, n), stack + p.shape, p.dtypes) for p in pieces]
            for n in range(checkpoint.lists_tensors * (1 if stack else experts or 1))
        ]

        def read() -> Array:
            arrays = ([tensor.read() for tensor in own] for own in tensors)
            result = np.empty((experts or 1, *shape), dtype)
            for number, own in enumerate(zip(*next(arrays), strict=True) if stack else arrays):
                result[number] = unpack(*own)
            return result if experts else result[0]

        return checkpoint.constant(dtype, (experts, *shape) if experts else shape, read)

    def floats(self, suffix: str, shape: Shape, is_transposed: bool = False) -> Constant:
        dtype = self.dtype_of(suffix, self.checkpoint.assumed)
        if is_transposed:
            return self.constant(dtype, shape, np.transpose, Piece(suffix, shape[::-1]))
        return self.constant(dtype, shape, np.asarray, Piece(suffix, shape))
