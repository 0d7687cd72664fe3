"""The nodes of an ONNX graph, their attributes and their subgraphs."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, helper

from lite_mlu.frontends.onnx_tensors import Tensors
from lite_mlu.network import SourceOp
from lite_mlu.network.ir import Body, EmptyList, named_apart
from mlu_bridges.graph.constants import Constant
from mlu_sim import limits
from mlu_sim.dtypes import Array
from mlu_sim.errors import Error

# Exporters name these operators' second outputs even when nothing reads them.
_OPTIONAL_SECOND_OUTPUT = ("MaxPool", "Dropout")
_BODIES = {"If": ("then_branch", "else_branch"), "Loop": ("body",), "Scan": ("body",)}


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.type == AttributeProto.GRAPH else attribute.graphs


def nested_tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    """Those of attributes and of subgraphs, in the model's local functions too."""
    yield from _tensors_in(model.graph.node)
    for function in model.functions:
        yield from _tensors_of(function.attribute_proto)
        yield from _tensors_in(function.node)


def _tensors_in(nodes: Iterable[NodeProto]) -> Iterator[TensorProto]:
    for node in nodes:
        yield from _tensors_of(node.attribute)
        for subgraph in _subgraphs(node):
            yield from subgraph.initializer
            yield from _tensors_in(subgraph.node)


def _tensors_of(attributes: Iterable[AttributeProto]) -> Iterator[TensorProto]:
    for attribute in attributes:
        sparse = attribute.sparse_tensor
        yield from (attribute.t, *attribute.tensors, sparse.values, sparse.indices)


def captured(node: NodeProto, depth: int = 0) -> tuple[str, ...]:
    names: list[str] = []
    for graph in _subgraphs(node):
        if depth >= limits.NESTING:
            raise Error(f"Subgraphs nest more than {limits.NESTING} deep, which is the limit.")
        own = {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        read = [
            name for inner in graph.node for name in (*inner.input, *captured(inner, depth + 1))
        ]
        names += [
            n for n in (*read, *(output.name for output in graph.output)) if n and n not in own
        ]
    return tuple(dict.fromkeys(names))


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, TensorProto):
        return onnx.numpy_helper.to_array(value)
    return value.decode() if isinstance(value, bytes) else value


def attribute_value(attribute: AttributeProto) -> Any:
    value = _plain(helper.get_attribute_value(attribute))
    return EmptyList(attribute.type) if isinstance(value, list) and not value else value


@functools.cache
def _version_of(type_: str, domain: str, opset: int) -> int:
    """onnxruntime had some operators before ONNX did. They mean what ONNX first defined."""
    later = range(opset, onnx.defs.onnx_opset_version() + 1) if not domain else ()
    return next((version for version in later if onnx.defs.has(type_, version)), opset)


def read_operator(node: NodeProto, opsets: Mapping[str, int], read: set[str]) -> SourceOp:
    domain = domain_of(node.domain)
    outputs = tuple(node.output)
    if node.op_type in _OPTIONAL_SECOND_OUTPUT and read.isdisjoint(outputs[1:]):
        outputs = outputs[:1]
    attributes = {attribute.name: attribute_value(attribute) for attribute in node.attribute}
    free = captured(node)
    graphs = (attributes.get(name) for name in _BODIES.get(node.op_type, ()) if not domain)
    return SourceOp(
        node.name,
        node.op_type,
        f"{domain}.{node.op_type}" if domain else node.op_type,
        _version_of(node.op_type, domain, opsets.get(domain, 1)),
        tuple(node.input),
        outputs,
        attributes,
        captured=free,
        bodies=tuple(_read_body(graph, opsets) for graph in graphs),
        free=free,
    )


def read_nodes(
    graph: GraphProto, opsets: Mapping[str, int]
) -> tuple[list[SourceOp], dict[str, Constant]]:
    """Its operators, and the values of its Constant nodes."""
    read = {output.name for output in graph.output}
    read |= {name for node in graph.node for name in (*node.input, *captured(node))}
    operators, constants = [], {}
    for node in graph.node:
        op = read_operator(node, opsets, read)
        if op.kind == "Constant" and op.outputs:
            constants[op.outputs[0]] = Constant.stored(constant_value(op.attributes))
        else:
            operators.append(op)
    return operators, constants


def _read_body(graph: object, opsets: Mapping[str, int]) -> Body:
    if not isinstance(graph, GraphProto):
        raise ValueError("an If, a Loop or a Scan lacks a subgraph.")
    operators, constants = read_nodes(graph, opsets)
    for tensor in graph.initializer:
        constants[tensor.name] = Tensors().constant(tensor)
    inputs, outputs = (tuple(info.name for info in side) for side in (graph.input, graph.output))
    return Body(inputs, outputs, constants, named_apart(operators))


def constant_value(attributes: Mapping[str, Any]) -> Array:
    ((kind, value),) = attributes.items()
    if kind == "sparse_value":
        return Tensors().dense(value)
    types = {"value_float": np.float32, "value_int": np.int64, "value_string": object}
    return np.asarray(value, types.get(kind.removesuffix("s")))
