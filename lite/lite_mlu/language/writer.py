"""Collects the operators, weights and caches of a decoder while its blocks write themselves."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from onnx import helper

from lite_mlu.language.checkpoint import Checkpoint
from lite_mlu.network import Input, Network, SourceOp, checked
from lite_mlu.network.decoder import IDS, LOGITS, MASK, PAST, POSITIONS, PRESENT, TOKEN_AXIS
from mlu_bridges.graph.constants import Constant
from mlu_sim.dtypes import INT64, DType

_OPSET = 23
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


class Writer:
    """The network has the inputs and outputs that Optimum's exports have."""

    def __init__(self, checkpoint: Checkpoint, dtype: DType) -> None:
        self._checkpoint = checkpoint
        self._dtype = dtype
        self._constants: dict[str, Constant] = {}
        self._operators: list[SourceOp] = []
        self._pasts: list[Input] = []

    def op(self, kind: str, name: str, *inputs: str, out: str = "", **attributes: Any) -> str:
        """Its result has its name, unless it is called `out`."""
        type_, out = kind.removeprefix("lite."), out or name
        self._operators.append(SourceOp(name, type_, kind, _OPSET, inputs, (out,), attributes))
        return out

    def narrowed(self, x: str) -> str:
        """In the type of the activations."""
        element = helper.np_dtype_to_tensor_dtype(self._dtype)
        return self.op("Cast", f"{x}.narrowed", x, to=element)

    def constant(self, name: str, value: ArrayLike) -> str:
        self._constants[name] = Constant.of(np.asarray(value))
        return name

    def weight(self, name: str, *shape: int, tied_to: str | None = None) -> str:
        stored = self._checkpoint.tensor(name, shape, or_else=tied_to)
        fits = stored.dtype == self._dtype
        self._constants[name] = stored if fits else stored.as_float(self._dtype)
        return name

    def append(self, name: str, entry: Entry, new: str) -> str:
        """Its past is an input, and the present that this gives is an output."""
        shape = "batch", entry.heads, "past", entry.width
        self._pasts.append(Input(PAST + entry.name, self._dtype, shape, window=entry.window))
        present = PRESENT + entry.name
        return self.op("Concat", name, PAST + entry.name, new, out=present, axis=TOKEN_AXIS)

    def project(self, name: str, x: str, w: str, bias: str | None = None) -> str:
        product = self.op("MatMul", name, x, self.op("Transpose", f"{name}.transposed", w))
        return self.op("Add", f"{name}.add_bias", product, bias) if bias else product

    def linear(self, name: str, x: str, outputs: int, inputs: int, has_bias: bool) -> str:
        bias = self.weight(f"{name}.bias", outputs) if has_bias else None
        return self.project(name, x, self.weight(f"{name}.weight", outputs, inputs), bias)

    def norm(self, name: str, x: str, width: int, epsilon: float) -> str:
        scale = self.weight(f"{name}.weight", width)
        return self.op("RMSNormalization", name, x, scale, epsilon=epsilon)

    def network(self, source: str, files: Callable[[], dict[str, bytes]]) -> Network:
        presents = (PRESENT + past.name.removeprefix(PAST) for past in self._pasts)
        network = Network(
            source,
            (*_TOKEN_INPUTS, *self._pasts),
            {name: name for name in (LOGITS, *presents)},
            self._constants,
            tuple(self._operators),
            files,
            self._checkpoint.has_weights,
        )
        return checked(network)
