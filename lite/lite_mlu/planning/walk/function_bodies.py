"""ONNX defines some operators, such as Attention, as functions of simpler ones."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx
from onnx import helper

from lite_mlu.expansions.emitter import Value
from lite_mlu.frontends.onnx_nodes import attribute_value, constant_value
from lite_mlu.host.node import HostNode
from mlu_sim.dtypes import Array

Emit = Callable[[HostNode, Sequence[Value | None]], Sequence[Value | None]]


def function_body(node: HostNode, inputs: Sequence[Value | None]) -> onnx.FunctionProto | None:
    """The definition for these attributes and types, if there is one without control flow."""
    schema: Any = node.schema  # onnx's stubs lack these methods
    if schema is None or node.domain or not all(value.node for value in inputs if value):
        return None
    fixed, dependent = (
        [version for version in versions if version <= node.version]
        for versions in (
            schema.function_opset_versions,
            schema.context_dependent_function_opset_versions,
        )
    )
    if fixed:
        data = schema.get_function_with_opset_version(max(fixed))
    elif dependent:
        types = [_type_of(value).SerializeToString() for value in inputs]
        data = schema.get_context_dependent_function_with_opset_version(
            max(dependent), node.proto.SerializeToString(), types
        )
    else:
        return None
    body = onnx.FunctionProto.FromString(data)
    nested = any(a.type == a.GRAPH for step in body.node for a in step.attribute)
    return body if body.node and not nested else None


def _type_of(value: Value | None) -> onnx.TypeProto:
    if value is None:
        return onnx.TypeProto()
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def inline(
    body: onnx.FunctionProto,
    node: HostNode,
    inputs: Sequence[Value | None],
    emit: Emit,
    const: Callable[[Array], Value],
) -> list[Value | None]:
    assert node.schema
    declared = {name: a.default_value for name, a in node.schema.attributes.items()}
    given = {name: attribute_value(a) for name, a in declared.items() if a.type} | dict(
        node.attributes
    )
    version = next(opset.version for opset in body.opset_import if not opset.domain)
    values = dict(zip(body.input, inputs, strict=False))
    for step in body.node:
        attributes = {
            a.name: given[a.ref_attr_name] if a.ref_attr_name else attribute_value(a)
            for a in step.attribute
            if not a.ref_attr_name or a.ref_attr_name in given
        }
        operands = [values.get(name) for name in step.input]
        if step.op_type == "Constant":
            results: Sequence[Value | None] = [const(constant_value(attributes))]
        else:
            present, wanted = tuple(map(bool, operands)), tuple(map(bool, step.output))
            results = emit(HostNode(step.op_type, version, attributes, present, wanted), operands)
        values |= zip(step.output, results, strict=False)
    return [values.get(name) for name in body.output]
