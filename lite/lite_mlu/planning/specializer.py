"""One walk over a network with known input shapes: fold, convert, or leave to the host."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import helper

from lite_mlu.expansions import expansions
from lite_mlu.expansions.emitter import OPSET, Argument, Call, Expansion, Value
from lite_mlu.host import shapes
from lite_mlu.host.node import HostNode
from lite_mlu.host.runner import run_node
from lite_mlu.network import SourceOp
from lite_mlu.planning.function_bodies import function_body, inline
from mlu_bridges.builder import Builder
from mlu_bridges.constants import Constant
from mlu_bridges.graph import Node
from mlu_bridges.registry import Op, Refusal, converters
from mlu_sim import limits
from mlu_sim.dtypes import INT64, Array
from mlu_sim.errors import Error

PRODUCTS = ("Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum")
_TYPE_ATTRIBUTES = ("to", "output_dtype")
_NEVER_FOLDED = (
    "Random",
    "Bernoulli",
    "Multinomial",
    "Dropout",
    "Sequence",
    "Optional",
    "SplitToSequence",
)
_SMALL = 4096  # elements; a fold of larger constants is remembered instead of hashed
# What a converter or an expansion raises on attributes or shapes that its operator cannot have.
_MALFORMED = (ValueError, LookupError, TypeError, ArithmeticError, AttributeError)


@dataclass(frozen=True, eq=False)
class HostCall:
    source: SourceOp
    reason: str
    node: HostNode
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    macs: int
    after: int  # how many of the builder's operators come before it


class _NeedsData(Exception):
    def __init__(self, value: Value) -> None:
        self.value = value


@dataclass
class Specializer:
    """`held_back` says why an operator has to stay on the host, if it has to."""

    builder: Builder
    held_back: Callable[[SourceOp], str | None]
    overrides: Mapping[str, Expansion] = field(default_factory=dict)
    watching: bool = False
    values: dict[str, Value] = field(default_factory=dict)
    host_calls: list[HostCall] = field(default_factory=list)
    # By layer and role: the operands `x` and `w` of each product, and what expansions watch.
    watched: dict[tuple[str, str], Value] = field(default_factory=dict)
    # What waits for a shape or a value that only a run gives, and the first cause of that.
    deferred: list[SourceOp] = field(default_factory=list)
    blocker: SourceOp | None = None
    needed_as_constants: set[str] = field(default_factory=set)
    _unknown: dict[str, SourceOp] = field(default_factory=dict)
    _products: int = 0
    _reason: str | None = None  # why the present operator is on the host

    def visit(self, op: SourceOp) -> None:
        if cause := next((self._unknown[name] for name in op.reads if name in self._unknown), None):
            self._defer(op, cause)
            return
        self._op, self.builder.layer, self.builder.layer_type = op, op.name, op.type
        try:
            results = self._place(op)
        except _NeedsData as need:
            names = [name for name in op.reads if self.values[name] is need.value]
            self.needed_as_constants.update(names)
            self._defer(op, op)
            return
        except Error as fault:
            raise Error(f"{op}: {fault}") from None
        except _MALFORMED as fault:
            raise Error(f"{op} has inputs or attributes that it cannot have: {fault!r}") from fault
        for name, value in zip(op.outputs, results, strict=False):
            if name and value:
                self.values[name] = value
                if value.node is None:
                    self._unknown[name] = op

    def _defer(self, op: SourceOp, cause: SourceOp) -> None:
        self.deferred.append(op)
        self.blocker = self.blocker or cause
        self._unknown.update(dict.fromkeys(op.outputs, cause))

    def _place(self, op: SourceOp) -> Sequence[Value | None]:
        """All of an operator goes to the chip, or all of it to the host."""
        if missing := [name for name in op.reads if name not in self.values]:
            raise Error(f"It reads {missing[0]!r}, an output that lite-mlu does not compute.")
        inputs = [self.values[name] if name else None for name in op.inputs + op.captured]
        present = tuple(map(bool, op.inputs))
        node = HostNode(
            op.kind, op.version, op.attributes, present, tuple(map(bool, op.outputs)), op.captured
        )
        self._reason, mark = self.held_back(op), len(self.builder.operators)
        self._products = 0
        try:
            return self._emit(node, inputs)
        except Refusal as refusal:
            del self.builder.operators[mark:]
            self._reason, self._products = str(refusal), 0
            return self._emit(node, inputs)

    def _emit(self, node: HostNode, inputs: Sequence[Value | None]) -> Sequence[Value | None]:
        given = [value for value in inputs if value]
        if node.kind in ("Shape", "Size") and given[0].node:
            sizes = np.array(given[0].shape, INT64)[
                node.attributes.get("start") : node.attributes.get("end")
            ]
            return [self.const(sizes if node.kind == "Shape" else np.array(sizes.prod()))]
        if node.kind in PRODUCTS:
            self._note_product(given)
        constant = all(value.constant for value in given) and not node.type.startswith(
            _NEVER_FOLDED
        )
        expansion = self.overrides.get(node.kind)
        if expansion is None or constant:
            if node.kind in converters() and all(value.node for value in given):
                if constant and (results := self._rearranged(node, inputs)):
                    return results
                if not constant and self._reason is None:
                    return self._convert(node, inputs)
            expansion = expansions().get(node.kind)
        if expansion:
            emitted = expansion(self, Call(node.kind, inputs, node.attributes))
            return [emitted] if isinstance(emitted, Value) else emitted
        # The host has the operator itself, but a watcher has to see the products inside it.
        opened = not constant and (self._reason is None or self.watching)
        if opened and node.kind not in converters() and (body := function_body(node, inputs)):
            return inline(body, node, inputs, self._emit, self.const)
        if not constant and self._reason is None:
            unconverted = f"The chip has no converter for {node.type}."
            raise Refusal("An input is no tensor." if node.kind in converters() else unconverted)
        computed = iter(self._fold(node, given) if constant else self._on_host(node, given))
        return [next(computed) if wanted else None for wanted in node.wanted]

    def _note_product(self, operands: Sequence[Value]) -> None:
        """An operator can hold several products, as Attention does. Their operands are numbered."""
        self._products += 1
        self.builder.operand_suffix = str(self._products) if self._products > 1 else ""
        for role, operand in zip("xw", operands, strict=False):
            self.watch(role + self.builder.operand_suffix, operand)

    def _convert(self, node: HostNode, inputs: Sequence[Value | None]) -> Sequence[Value]:
        attributes = dict(node.attributes)
        for name in _TYPE_ATTRIBUTES:
            if isinstance(code := attributes.pop(name, 0), np.dtype) or code:
                attributes[name] = (
                    code if isinstance(code, np.dtype) else helper.tensor_dtype_to_np_dtype(code)
                )
        count = max((i + 1 for i, wanted in enumerate(node.wanted) if wanted), default=0)
        op = Op(node.kind, node.version, [v.node if v else None for v in inputs], attributes, count)
        results = converters()[node.kind](self.builder, op)
        return [Value(result) for result in ([results] if isinstance(results, Node) else results)]

    def _rearranged(self, node: HostNode, inputs: Sequence[Value | None]) -> Sequence[Value]:
        """What a converter gives without any work, such as a filter that is still quantized."""
        if node.kind in PRODUCTS:
            return []
        mark = len(self.builder.operators)
        try:
            results = self._convert(node, inputs)
        except Refusal:
            results = []
        del self.builder.operators[mark:]
        return results if all(result.constant for result in results) else []

    def _on_host(self, node: HostNode, inputs: Sequence[Value]) -> list[Value]:
        tensors = [value.node for value in inputs]
        outputs = [
            Value(known and self.builder.tensor(*known)) for known in shapes.infer(node, tensors)
        ]
        macs = shapes.macs(node, tensors, outputs[0].node)
        after = len(self.builder.operators)
        self.host_calls.append(
            HostCall(self._op, self._reason or "", node, inputs, outputs, macs, after)
        )
        return outputs

    def _fold(self, node: HostNode, inputs: Sequence[Value]) -> list[Value]:
        inferred = shapes.infer(node, [value.node for value in inputs])
        for dtype, shape in filter(None, inferred):
            limits.check_tensor("The result", shape, dtype.itemsize)
        constants = [value.constant for value in inputs if value.constant]
        compute = functools.cache(lambda: run_node(node, [c.array() for c in constants]))
        if node.schema and all(inferred) and sum(constant.size for constant in constants) > _SMALL:

            def remembered(i: int) -> Constant:
                return Constant.made(
                    (node.key, i, *constants), lambda: Constant.stored(compute()[i])
                )

            return [self.const(remembered(i)) for i in range(len(inferred))]
        if all(isinstance(result, np.ndarray) for result in compute()):
            return [self.const(result) for result in compute()]
        self._reason = self._reason or "Its result is no tensor."
        return self._on_host(node, inputs)

    # The emitter of expansions.

    def __call__(self, kind: str, /, *inputs: Argument, **attributes: Any) -> Value:
        return self.many(1, kind, *inputs, **attributes)[0]

    def many(self, count: int, kind: str, /, *inputs: Argument, **attributes: Any) -> list[Value]:
        values = [self._value(argument, inputs) for argument in inputs]
        while values and values[-1] is None:
            values.pop()
        node = HostNode(kind, OPSET, attributes, tuple(map(bool, values)), (True,) * count)
        return [value for value in self._emit(node, values)[:count] if value]

    def const(self, value: Constant | Array) -> Value:
        return Value(self.builder.const(value))

    def codes(self, value: Value) -> Value | None:
        coded = self.builder.coded(value.tensor)
        return Value(coded.codes) if coded and (coded.scale, coded.zero) == (1, 0) else None

    def watch(self, role: str, value: Value) -> None:
        self.watched[self._op.name, role] = value

    def read(self, value: Value) -> Array:
        if value.constant is None:
            raise _NeedsData(value)
        return value.constant.array()

    def _value(self, argument: Argument, inputs: Sequence[Argument]) -> Value | None:
        if argument is None or isinstance(argument, Value):
            return argument
        if isinstance(argument, Constant | np.ndarray):
            return self.const(argument)
        if isinstance(argument, int | float | np.generic):
            like = next(value for value in inputs if isinstance(value, Value))
            with np.errstate(over="ignore"):
                return self.const(np.array(argument).astype(like.dtype))
        return self.const(np.array(argument, INT64))
