"""Collects the operators, weights and caches of a decoder while its blocks write themselves."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from onnx import helper

from lite_mlu.language.weights.checkpoint import Checkpoint
from lite_mlu.language.weights.matrices import Matrix, StoredMatrix
from lite_mlu.language.weights.quantized import Method
from lite_mlu.network import Input, Network, SourceOp, checked
from lite_mlu.network.decoder import (
    IDS,
    LOGITS,
    MASK,
    PAST,
    PAST_STATE,
    POSITIONS,
    PRESENT,
    PRESENT_STATE,
    TOKEN_AXIS,
)
from mlu_bridges.graph.constants import Constant
from mlu_bridges.weights import moves
from mlu_sim.dtypes import FLOAT32, INT64, Array, DType, Shape

END = int(np.iinfo(INT64).max)  # of an axis, for a slice
_OPSET = 23
_LATER_OPSETS = {"LinearAttention": 29}
_TOKEN_INPUTS = (
    Input(IDS, INT64, ("batch", "new")),
    Input(MASK, INT64, ("batch", "past + new")),
    Input(POSITIONS, INT64, ("batch", "new")),
)


class Entry(NamedTuple):
    """Of the cache."""

    name: str
    heads: int
    width: int
    window: int | None


class Weights(NamedTuple):
    """The names of a linear layer's constants."""

    matrix: str
    bias: str  # or ''
    order: str  # in which it takes its inputs, or ''


class Writer:
    """The network has the inputs and outputs that Optimum's exports have."""

    def __init__(self, checkpoint: Checkpoint, dtype: DType, quantization: Method | None) -> None:
        self.checkpoint = checkpoint
        self.dtype = dtype  # of the activations
        self._quantization = quantization
        self._constants: dict[str, Constant] = {}
        self._operators: list[SourceOp] = []
        self._pasts: list[Input] = []
        self._presents: list[str] = []

    def op(self, kind: str, name: str, *inputs: str, out: str = "", **attributes: Any) -> str:
        """An ONNX operator. Its result has its name, unless it is called `out`."""
        return self.many(kind, name, inputs, [out or name], **attributes)[0]

    def many(
        self, kind: str, name: str, inputs: Sequence[str], outputs: Sequence[str], **attributes: Any
    ) -> Sequence[str]:
        type_, opset = kind.removeprefix("lite."), _LATER_OPSETS.get(kind, _OPSET)
        op = SourceOp(name, type_, kind, opset, tuple(inputs), tuple(outputs), attributes)
        self._operators.append(op)
        return outputs

    def cast(self, name: str, x: str, dtype: DType) -> str:
        return self.op("Cast", name, x, to=helper.np_dtype_to_tensor_dtype(dtype))

    def narrowed(self, x: str) -> str:
        """In the type of the activations."""
        return self.cast(f"{x}.narrowed", x, self.dtype)

    def widened(self, x: str) -> str:
        return self.cast(f"{x}.widened", x, FLOAT32)

    def reshape(self, name: str, x: str, *shape: int) -> str:
        """A 0 keeps a size."""
        return self.op("Reshape", name, x, self.constant(f"{name}.shape", shape))

    def slice(self, name: str, x: str, start: int, stop: int, axis: int = -1) -> str:
        bounds = {"start": start, "stop": stop, "axis": axis}
        return self.op(
            "Slice", name, x, *(self.constant(f"{name}.{k}", [n]) for k, n in bounds.items())
        )

    def with_number(
        self, kind: str, name: str, x: str, number: float, dtype: DType = FLOAT32
    ) -> str:
        """An operator on a tensor of this type and a number."""
        return self.op(kind, name, x, self.constant(f"{name}.by", np.array(number, dtype)))

    def constant(self, name: str, value: ArrayLike | Constant) -> str:
        made = value if isinstance(value, Constant) else Constant.of(np.asarray(value))
        self._constants[name] = made
        return name

    def weight(
        self, name: str, *shape: int, tied_to: str | None = None, dtype: DType | None = None
    ) -> str:
        """A tensor of floats of the checkpoint, by default in the type of the activations."""
        stored = self.checkpoint.floats(name, shape, or_else=tied_to)
        return self.constant(name, _in_type(stored, dtype or self.dtype))

    def weights(
        self, name: str, matrix: Matrix, rows: ArrayLike | None = None, sums_outputs: bool = False
    ) -> Weights:
        """Those of a linear layer, or only some of its `rows`. Quantized ones stay as they are."""
        stored, order = StoredMatrix(self.checkpoint, matrix), None
        shape = matrix.outputs, matrix.inputs
        if self._quantization and self._quantization.covers(stored):
            narrow, order = self._quantization.read(stored, sums_outputs)
            w = narrow.widened(self.dtype)
        elif matrix.experts or matrix.is_transposed or rows is not None:
            w = stored.floats("weight", shape, matrix.is_transposed)
        else:
            w = self.checkpoint.floats(f"{matrix.name}.weight", shape)
        bias = stored.floats("bias", shape[:1]) if matrix.has_bias else None

        def named(role: str, whole: Constant) -> str:
            axis = int(bool(matrix.experts))
            part = whole if rows is None else _taken(whole, np.asarray(rows), axis)
            return self.constant(f"{name}.{role}", _in_type(part, self.dtype))

        return Weights(
            named("weight", w),
            named("bias", bias) if bias else "",
            self.constant(f"{name}.order", order) if order else "",
        )

    def linear(self, name: str, x: str, matrix: Matrix, rows: ArrayLike | None = None) -> str:
        w, bias, order = self.weights(name, matrix, rows)
        x = self.op("Gather", f"{name}.in_order", x, order, axis=-1) if order else x
        return self.project(name, x, w, bias)

    def project(self, name: str, x: str, w: str, bias: str = "") -> str:
        product = self.op("MatMul", name, x, self.op("Transpose", f"{name}.transposed", w))
        return self.op("Add", f"{name}.add_bias", product, bias) if bias else product

    def append(self, name: str, entry: Entry, new: str) -> str:
        """Its past is an input, and the present that this gives is an output."""
        shape = "batch", entry.heads, "past", entry.width
        self._pasts.append(Input(PAST + entry.name, self.dtype, shape, window=entry.window))
        self._presents.append(present := PRESENT + entry.name)
        return self.op("Concat", name, PAST + entry.name, new, out=present, axis=TOKEN_AXIS)

    def state(self, name: str, dtype: DType, shape: Shape) -> tuple[str, str]:
        """For each item of the batch. Gives its input, and the output that has to be written."""
        self._pasts.append(Input(PAST_STATE + name, dtype, ("batch", *shape)))
        self._presents.append(PRESENT_STATE + name)
        return PAST_STATE + name, PRESENT_STATE + name

    def network(self, source: str, files: Callable[[], dict[str, bytes]]) -> Network:
        network = Network(
            source,
            (*_TOKEN_INPUTS, *self._pasts),
            {name: name for name in (LOGITS, *self._presents)},
            self._constants,
            tuple(self._operators),
            files,
            self.checkpoint.has_weights,
        )
        return checked(network)


def _in_type(stored: Constant, dtype: DType) -> Constant:
    return stored if stored.dtype == dtype else stored.as_float(dtype)


def _taken(whole: Constant, rows: Array, axis: int) -> Constant:
    return moves.taken(whole, rows, axis) or moves.take(whole, rows, axis)
