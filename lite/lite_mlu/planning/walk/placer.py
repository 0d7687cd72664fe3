"""Places one of the user's operators: folded, converted for the chip, or as calls of the host."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from onnx import helper

from lite_mlu.expansions import expansion_of
from lite_mlu.expansions.emitter import OPSET, Argument, Call, Expansion, Value, Values
from lite_mlu.host import shapes
from lite_mlu.host.macs import Macs, macs_of
from lite_mlu.host.node import HostNode
from lite_mlu.host.runner import can_run
from lite_mlu.host.validity import check_on_host, check_types
from lite_mlu.network import SourceOp
from lite_mlu.network.decoder import DECODER_ATTENTION
from lite_mlu.planning.bounded.bounds import Unbounded
from lite_mlu.planning.bounded.growth import Growths, Visit
from lite_mlu.planning.bounded.tracking import follow
from lite_mlu.planning.precision.filters import Filter
from lite_mlu.planning.precision.rounding import Product, Rounder, Site
from lite_mlu.planning.walk.folding import empty_results, fold, is_foldable, measured
from lite_mlu.planning.walk.function_bodies import function_body, inline
from lite_mlu.planning.walk.mask_folding import folded_mask
from mlu_bridges.builder import Builder
from mlu_bridges.graph.constants import Constant
from mlu_bridges.graph.stacks import NotRepeatable
from mlu_bridges.op import Operands
from mlu_bridges.refusals import Refusal
from mlu_bridges.registry import Op, converters
from mlu_sim.dtypes import FLOATS, INT64, Array
from mlu_sim.errors import Error
from mlu_sim.formats import format_of

_PRODUCTS = ("Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum")
_MOVES = ("Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Identity", "MaxPool")
_TYPE_ATTRIBUTES = ("to", "output_dtype", "precision")


@dataclass(frozen=True, eq=False)
class HostCall:
    source: SourceOp
    reason: str
    node: HostNode
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    macs: Macs
    only_counts: bool = False  # it is a loop, of which the host counts the trips and runs nothing


def node_of(op: SourceOp) -> HostNode:
    given, wanted = tuple(map(bool, op.inputs)), tuple(map(bool, op.outputs))
    return HostNode(op.kind, op.version, op.attributes, given, wanted, op.free)


class NeedsData(Exception):
    """Planning has to read a value that only a run gives."""

    def __init__(self, value: Value) -> None:
        self.value = value


@dataclass
class Placer:
    """One attempt at an operator. Without a `reason` for the host, it may raise a Refusal.

    It is also the emitter that the operator's expansion gets.
    """

    op: SourceOp
    builder: Builder
    reason: str | None
    overrides: Mapping[str, Expansion]  # expansions that come before any converter
    opens_functions: bool  # on the host too, so that the products inside can be watched
    rounder: Rounder
    dequantized: set[str]  # the nodes on the host that hold nothing but scaled codes
    growths: Growths | None  # if the plan is for several lengths of a cache
    host_calls: list[HostCall] = field(default_factory=list)
    filters: dict[str, Filter] = field(default_factory=dict)  # by the role of its weights
    # By role: the operands `x` and `w` of its products, and what its expansion watches.
    watched: dict[str, Value] = field(default_factory=dict)
    users_converters: dict[str, str] = field(default_factory=dict)  # their names, by operator type
    _products: int = 0
    _keeps_floats: bool = False  # on the host too, where that shows what the chip computes

    def place(self, inputs: Values) -> Values:
        self.builder.layer, self.builder.layer_type = self.op.name, self.op.type
        return self._emit(node_of(self.op), inputs)

    def _emit(self, node: HostNode, inputs: Values) -> Values:
        if self.growths:
            visit = Visit(node, inputs, self.growths, self, self._emit, self.reason is None)
            if (results := follow(visit)) is not None:
                return results
        if node.kind in _PRODUCTS:
            return self._product(node, inputs)
        return self._emit_as_given(node, inputs)

    def _product(self, node: HostNode, inputs: Values) -> Values:
        """An operator can hold several products, as Attention does. Their operands are numbered."""
        self._products += 1
        suffix = str(self._products) if self._products > 1 else ""
        sites = [Site(self.op.name, role + suffix) for role in "xw"]
        x, w, bias, *_ = *inputs, None, None
        if not (x and w and _can_round(node, inputs)):
            return self._emit_as_given(node, inputs)
        with judged(node, inputs):
            filter_ = Filter.of(node.kind, node.attributes, w.constant) if w.constant else None
        self.watched |= {sites[0].role: x, sites[1].role: w}
        self.filters |= {sites[1].role: filter_} if filter_ else {}
        is_named = self.op.name in self.builder.precision.layers
        is_models_own = self._is_dequantized(x) and self._is_dequantized(w) and not is_named
        if not self.rounds or is_models_own or not self.rounder.recipe.rounds_anything:
            return self._emit_as_given(node, inputs)

        def multiply(*operands: Value) -> Value:
            (out,) = self._emit_as_given(replace(node, given=(True,) * len(operands)), operands)
            assert out
            return out

        with judged(node, inputs):
            return [self.rounder.product(self, sites, Product(x, w, bias, filter_, multiply))]

    @property
    def rounds(self) -> bool:
        """What is left to the host is computed as the model has it."""
        return not self._keeps_floats and (self.reason is None or self.rounder.recipe.on_host)

    def _is_dequantized(self, value: Value) -> bool:
        if value.constant:
            stored = value.constant.quantized
            return bool(stored and format_of(stored.codes.dtype))
        name = value.tensor.name
        coded = name in self.dequantized or self.builder.coded(value.tensor)
        return bool(coded) and name not in self.rounder.stored_values

    def _emit_as_given(self, node: HostNode, inputs: Values) -> Values:
        given = [value for value in inputs if value]
        if node.kind in ("Shape", "Size") and given and given[0].node:
            return [self.const(measured(node, given[0].node))]
        if node.kind == "CastLike" and len(given) == 2 and given[0].constant and given[1].node:
            inputs = given = [given[0], self.const(np.zeros((), given[1].dtype))]
        computable = can_run(node.kind, node.version) or expansion_of(node.kind)
        if computable and is_foldable(node) and all(value.constant for value in given):
            return self._emit_constant(node, inputs)
        if override := self.overrides.get(node.kind):
            return self._expand(override, node, inputs, is_exact=False)
        has_products_to_round = node.kind == DECODER_ATTENTION and self._rounds_attention(given[0])
        if self.reason is None and node.kind in converters() and not has_products_to_round:
            if not all(value.node for value in given):
                raise Refusal("An input is no tensor.")
            return self._convert(node, inputs)
        if expansion := expansion_of(node.kind):
            self._keeps_floats = node.kind == DECODER_ATTENTION and not has_products_to_round
            return self._expand(expansion, node, inputs)
        opened = node.kind not in converters() and (self.reason is None or self.opens_functions)
        if opened and (body := function_body(node, inputs)):
            return inline(body, node, inputs, self._emit, self.const)
        return self._refuse(node, inputs, f"The chip has no converter for {node.type}.")

    def _rounds_attention(self, q: Value) -> bool:
        """Only on request, or for a chip without its floats: a step would round all the cache."""
        is_named = self.op.name in self.builder.precision.layers
        is_needed = is_named or not self.builder.chip.rate(format_of(q.dtype))
        return is_needed and self.rounder.covers(self.op.name)

    def _emit_constant(self, node: HostNode, inputs: Values) -> Values:
        """A converter goes first, since it keeps a quantized filter quantized and needs no work."""
        if mask := folded_mask(node, [own.constant for own in inputs if own and own.constant]):
            return [self.const(mask)]
        if node.kind in converters() and node.kind not in _PRODUCTS:
            with contextlib.suppress(Refusal):
                results = self._convert(node, inputs)
                if all(result.constant for result in results):
                    return results
        if expansion := expansion_of(node.kind):
            return self._expand(expansion, node, inputs)
        given = [value for value in inputs if value]
        if (constants := fold(node, [value.tensor for value in given])) is not None:
            return _spread(node, list(map(self.const, constants)))
        return _spread(node, self._on_host(node, given, self.reason or "Its result is no tensor."))

    def _expand(
        self, expansion: Expansion, node: HostNode, inputs: Values, is_exact: bool = True
    ) -> Values:
        call = Call(node.kind, inputs, node.attributes)
        with judged(node, inputs):
            results = expansion(self, call)
        if is_exact and (reason := _unimplemented(call, node)):
            return self._refuse(node, inputs, reason)
        return [results] if isinstance(results, Value) else results

    def _refuse(self, node: HostNode, inputs: Values, reason: str) -> Values:
        """The first attempt ends here, and the second leaves the node to the host as it is."""
        if self.reason is None:
            raise Refusal(reason)
        if not can_run(node.kind, node.version):
            raise Error(f"The host cannot run it, and the chip does not take it: {self.reason}")
        return _spread(node, self._on_host(node, list(filter(None, inputs)), self.reason))

    def _convert(self, node: HostNode, inputs: Values) -> Sequence[Value]:
        tensors = [value.node if value else None for value in inputs]
        bridge = converters()[node.kind]
        if not bridge.is_built_in:
            self.users_converters[node.kind] = bridge.name
        check_types(node, tensors)
        count = max((i + 1 for i, wanted in enumerate(node.wanted) if wanted), default=0)
        with judged(node, inputs):
            op = Op(node.kind, node.version, tensors, _with_dtypes(node.attributes), count)
            results = bridge.convert(self.builder, op)
        if reason := _unimplemented(op, node):
            raise Refusal(reason)
        return list(map(Value, results))

    def _on_host(self, node: HostNode, inputs: Sequence[Value], reason: str) -> list[Value]:
        tensors = [value.node for value in inputs]
        inferred = shapes.infer(node, tensors)
        if empty := empty_results(inferred):
            return list(map(self.const, empty))
        outputs = [Value(self.builder.tensor(*known) if known else None) for known in inferred]
        moves_codes = node.kind in _MOVES and tensors[0] and tensors[0].name in self.dequantized
        if node.kind == "DequantizeLinear" or moves_codes:
            self.dequantized.update(out.node.name for out in outputs if out.node)
        macs = macs_of(node, tensors, outputs[0].node)
        self.host_calls.append(HostCall(self.op, reason, node, inputs, outputs, macs))
        return outputs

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
        if self.reason or not coded or (coded.scale, coded.zero) != (1, 0):
            return None
        return Value(self.builder.codes(value.tensor, coded))

    def watch(self, role: str, value: Value) -> None:
        self.watched[role] = value

    def read(self, value: Value) -> Array:
        if value.constant is None:
            raise NeedsData(value)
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


def _unimplemented(op: Operands[Any], node: HostNode) -> str | None:
    """Says what its translation has left unread. An attribute at its default says nothing."""
    for position in op.unread_inputs:
        return f"Its input {position} is not implemented."
    for name in op.unread_attributes:
        if not node.is_default(name):
            return f"Its attribute {name} = {node.attributes[name]!r} is not implemented."
    return None


def _can_round(node: HostNode, inputs: Values) -> bool:
    tensors = [value.node for value in inputs if value]
    if node.kind == "Einsum" and len(tensors) != 2:
        return False
    are_real = all(own and own.size and own.dtype in FLOATS for own in tensors)
    return are_real and not all(own and own.constant for own in tensors[:2])


class TranslationFault(RuntimeError):
    """A converter or an expansion failed on an operator that is valid."""


@contextlib.contextmanager
def judged(node: HostNode, inputs: Values) -> Iterator[None]:
    """Converters take their operator to be valid. If one fails, the host says whether it was."""
    try:
        yield
    except (Error, Refusal, NeedsData, NotRepeatable, TranslationFault, Unbounded, MemoryError):
        raise
    except Exception as fault:
        if not can_run(node.kind, node.version):
            raise
        check_on_host(node, [value.tensor for value in inputs if value])
        raise TranslationFault(
            f"This {node.kind} is valid, but could not be translated."
        ) from fault


def _with_dtypes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """With NumPy's types for ONNX's codes, of which 0 stands for the default."""
    converted = dict(attributes)
    for name in _TYPE_ATTRIBUTES:
        if isinstance(code := converted.get(name), int):
            del converted[name]
            converted |= {name: helper.tensor_dtype_to_np_dtype(code)} if code else {}
    return converted


def _spread(node: HostNode, results: Sequence[Value]) -> Values:
    """With None in the place of each output that is not wanted."""
    rest = iter(results)
    return [next(rest) if wanted else None for wanted in node.wanted]
