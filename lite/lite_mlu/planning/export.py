"""A network, with the quantizers of its precision, as a standard ONNX model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx.version_converter
from onnx import helper, numpy_helper

from lite_mlu.expansions.emitter import OPSET, Value
from lite_mlu.frontends.onnx_format import with_weights
from lite_mlu.frontends.onnx_writing import Unwritten
from lite_mlu.host.detection import KERNELS
from lite_mlu.network import Network
from lite_mlu.planning.known import Known
from lite_mlu.planning.plan_maker import stored_results
from lite_mlu.planning.planner import Planner
from lite_mlu.planning.walk.placer import HostCall
from lite_mlu.planning.walk.walker import Strategy, Walk
from mlu_bridges.graph.constants import Constant
from mlu_sim.dtypes import FLOAT32, INT8, INTEGERS, UINT8, Array
from mlu_sim.errors import Error


def as_onnx(network: Network, known: Mapping[str, Known], strategy: Strategy) -> Unwritten:
    """For the shapes that are `known`, since shape arithmetic is folded."""
    narrows = strategy.recipe.storage
    stored = stored_results(network, known, network.outputs, strategy) if narrows else {}
    recipe = replace(strategy.recipe, on_host=True, stored=stored)
    on_host = replace(strategy, held_back=lambda op: "It is exported.", recipe=recipe)
    walk = Walk(network.operators, {**network.constants, **known}, on_host)
    odd = [c.source for c in walk.host_calls if c.only_counts or c.node.kind in KERNELS]
    for op in filter(None, (walk.blocker, *odd)):
        raise Error(f"{op} has no form in ONNX with fixed shapes, so the model cannot be exported.")
    inputs = {name: walk.values[name] for name in known}
    outputs = {label: walk.values[name] for label, name in network.outputs.items()}
    parts = _Writer(inputs, outputs).model(_needed(walk.host_calls, outputs))
    if any(value.node is None for value in outputs.values()):
        _describe_by_a_run(parts.model.graph.output, network, known, strategy)
    return parts


def with_narrow_weights(
    network: Network, known: Mapping[str, Known], strategy: Strategy
) -> tuple[Network, list[str]]:
    """The same as a network, and its products that have yet to find a scale for each row."""
    recipe = replace(strategy.recipe, leaves_tokens=True)
    proto, weights = as_onnx(network, known, replace(strategy, recipe=recipe))
    by_tokens = [
        node.name
        for node in proto.graph.node
        if node.op_type == "MatMul"
        and strategy.precision.scales_each_token(node.name.rpartition(":")[0])
    ]
    constants = {name: Constant.stored(array) for name, array in weights.items()}
    return with_weights(proto, constants, network.source), by_tokens


def _describe_by_a_run(
    outputs: Sequence[onnx.ValueInfoProto],
    network: Network,
    known: Mapping[str, Known],
    strategy: Strategy,
) -> None:
    """ONNX wants a type and a rank for each output, also where data decides its sizes."""
    on_host = Strategy(strategy.chip, held_back=lambda op: "It is exported.")
    feeds = {name: np.zeros(*own[::-1]) for name, own in known.items() if isinstance(own, tuple)}
    values = Planner(network, on_host).run(feeds).values
    for output in (own for own in outputs if not own.HasField("type")):
        value = values[network.outputs[output.name]]
        if not isinstance(value, np.ndarray):
            raise Error(f"The output {output.name!r} is no tensor, so it cannot be exported.")
        element = helper.np_dtype_to_tensor_dtype(value.dtype)
        output.type.CopyFrom(helper.make_tensor_type_proto(element, [None] * value.ndim))


def _needed(calls: Sequence[HostCall], outputs: Mapping[str, Value]) -> list[HostCall]:
    wanted = set(outputs.values())
    needed = []
    for call in reversed(calls):
        if not wanted.isdisjoint(call.outputs):
            needed.append(call)
            wanted.update(call.inputs)
    return needed[::-1]


def _described(name: str, value: Value) -> onnx.ValueInfoProto:
    if value.node is None:
        return helper.make_empty_tensor_value_info(name)
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape
    )


class _Writer:
    def __init__(self, inputs: Mapping[str, Value], outputs: Mapping[str, Value]) -> None:
        self._outputs = outputs
        self._names: dict[Value | Constant, str] = {value: name for name, value in inputs.items()}
        self._taken = {*inputs, *outputs}
        self._weights: dict[str, Array] = {}
        takes, gives = ([_described(*pair) for pair in own.items()] for own in (inputs, outputs))
        self._graph = helper.make_graph([], "quantized", takes, gives)

    def model(self, calls: Sequence[HostCall]) -> Unwritten:
        opset = max([OPSET, *(call.node.version for call in calls if not call.node.domain)])
        for call in calls:
            self._add(call, opset)
        for label, value in self._outputs.items():
            if (name := self._name(value)) != label:
                self._graph.node.append(helper.make_node("Identity", [name], [label]))
        domains = {call.node.domain: call.node.version for call in calls} | {"": opset}
        imports = [helper.make_opsetid(*pair) for pair in domains.items()]
        version = helper.find_min_ir_version_for(imports, ignore_unknown=True)
        model = helper.make_model(
            self._graph, opset_imports=imports, ir_version=version, producer_name="lite-mlu"
        )
        return Unwritten(model, self._weights)

    def _fresh(self, stem: str) -> str:
        name = f"{stem}:{len(self._taken)}"
        while name in self._taken:
            name += "'"
        self._taken.add(name)
        return name

    def _add(self, call: HostCall, opset: int) -> None:
        self._names |= {value: self._fresh(call.source.name) for value in call.outputs}
        node = call.node
        own = node.input_names + [name for name in node.proto.output if name]
        names = dict(zip(own, map(self._name, [*call.inputs, *call.outputs]), strict=True))
        names[""] = ""
        graph = _upgraded(call, opset)
        for tensor in graph.initializer:
            names.setdefault(tensor.name, self._initializer(numpy_helper.to_array(tensor)))
        for proto in graph.node:
            for side in (proto.input, proto.output):
                names |= {name: self._fresh(name) for name in side if name not in names}
                side[:] = [names[name] for name in side]
            proto.name = self._fresh(call.source.name)
            self._graph.node.append(proto)

    def _name(self, value: Value) -> str:
        constant = value.constant
        if constant and constant not in self._names:
            self._names[constant] = self._constant(constant)
        return self._names[constant or value]

    def _initializer(self, array: Array) -> str:
        name = self._fresh("constant")
        self._weights[name] = array
        return name

    def _emit(self, kind: str, *inputs: str, **attributes: Any) -> str:
        self._graph.node.append(
            helper.make_node(kind, inputs, [out := self._fresh(kind)], **attributes)
        )
        return out

    def _constant(self, constant: Constant) -> str:
        stored = constant.quantized
        if not (stored and stored.codes.dtype in INTEGERS and constant.dtype == FLOAT32):
            return self._initializer(constant.array())
        integers = stored.codes.array()
        scale, zero = np.broadcast_arrays(
            stored.scale.astype(FLOAT32), stored.zero.astype(integers.dtype)
        )
        if integers.dtype == INT8:  # without VNNI, onnxruntime's sums of signed weights saturate
            integers, zero = (own.view(UINT8) ^ np.uint8(128) for own in (integers, zero))
        codes = self._initializer(integers)
        axes = [axis for axis, size in enumerate(scale.shape) if size > 1]
        # DequantizeLinear takes scales along one axis; onnxruntime, none for batched matrices.
        if len(axes) > 1 or (scale.ndim > 2 and axes == [scale.ndim - 1]):
            centred = self._emit(
                "Sub",
                self._emit("Cast", codes, to=onnx.TensorProto.FLOAT),
                self._initializer(zero.astype(FLOAT32)),
            )
            return self._emit("Mul", centred, self._initializer(scale))
        parameters = (self._initializer(own.reshape([-1] * len(axes))) for own in (scale, zero))
        return self._emit("DequantizeLinear", codes, *parameters, axis=next(iter(axes), 0))


def _upgraded(call: HostCall, opset: int) -> onnx.GraphProto:
    """The operator as that opset writes it, under its host node's names."""
    node = call.node
    graph = helper.make_graph([node.proto], "one", [], [])
    old, new = node.schema, replace(node, version=opset).schema
    if (
        node.domain
        or not (old and new)
        or (old.since_version == new.since_version and not new.deprecated)
    ):
        return graph
    graph.input.extend(map(_described, node.input_names, call.inputs))
    graph.output.extend(map(_described, filter(None, node.proto.output), call.outputs))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", node.version)])
    try:
        return onnx.version_converter.convert_version(model, opset).graph
    except RuntimeError as fault:
        raise Error(f"{call.source} cannot be written in opset {opset}: {fault}") from None
