"""The types and shapes that a host node will give."""

from collections.abc import Sequence
from typing import TypeAlias

import onnx
from onnx import helper

from lite_mlu.host.detection import SHAPES
from lite_mlu.host.node import HostNode
from lite_mlu.host.runner import ONNXRUNTIME_DOMAINS, declared_outputs
from mlu_bridges.graph import Node
from mlu_sim.dtypes import DType, Shape
from mlu_sim.errors import Error

# None if it is no tensor, or is known only once the node has run.
Inferred: TypeAlias = tuple[DType, Shape] | None
_SHAPE_LIKE_SIZE = 64


def infer(node: HostNode, inputs: Sequence[Node | None]) -> list[Inferred]:
    """For each wanted output."""
    tensors = [tensor for tensor in inputs if tensor]
    unknown: list[Inferred] = [None] * sum(node.wanted)
    if len(tensors) < len(inputs) or node.has_subgraphs:
        return unknown
    shapes = [tensor.shape for tensor in tensors]
    if node.kind in SHAPES:
        return [(tensors[0].dtype, shape) for shape in SHAPES[node.kind](node.attributes, *shapes)]
    if node.domain in ONNXRUNTIME_DOMAINS:
        return list(map(_known, declared_outputs(node, *_described(node, tensors, shapes))))
    if node.schema is None:
        return unknown
    try:
        return _by_onnx(node, tensors, shapes)
    except Error:
        if (relaxed := _as_onnx_wants(node, shapes)) == shapes:
            raise
        return _by_onnx(node, tensors, relaxed)


def _as_onnx_wants(node: HostNode, shapes: Sequence[Shape]) -> list[Shape]:
    """Exporters write what onnxruntime takes: [1] for a scalar, and a signal of two axes."""
    relaxed = [() if shape == (1,) else shape for shape in shapes]
    if node.kind == "STFT" and len(shapes[0]) == 2:
        relaxed[0] = (*shapes[0], 1)
    return relaxed


def _described(
    node: HostNode, tensors: Sequence[Node], shapes: Sequence[Shape]
) -> tuple[dict[str, onnx.TypeProto], dict[str, onnx.TensorProto]]:
    """The type of each input, and the values of those that could be shapes."""
    types = {}
    values = {}
    for name, tensor, shape in zip(node.input_names, tensors, shapes, strict=True):
        element = helper.np_dtype_to_tensor_dtype(tensor.dtype)
        types[name] = helper.make_tensor_type_proto(element, shape)
        if tensor.constant and tensor.size <= _SHAPE_LIKE_SIZE:
            array = tensor.constant.array().reshape(shape)
            values[name] = onnx.numpy_helper.from_array(array, name)
    return types, values


def _by_onnx(node: HostNode, tensors: Sequence[Node], shapes: Sequence[Shape]) -> list[Inferred]:
    # Only since opset 22 does onnx count a ceil_mode pool's windows as onnxruntime always has.
    schema = onnx.defs.get_schema(node.type, 22) if _is_ceil_pool(node) else node.schema
    assert schema
    opsets = [helper.make_opsetid(node.domain, node.version)]
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            schema, node.proto, *_described(node, tensors, shapes), opset_imports=opsets
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as fault:
        raise Error(str(fault).strip()) from None
    return [_known(inferred.get(name)) for name in node.proto.output if name]


def _is_ceil_pool(node: HostNode) -> bool:
    return node.type.endswith("Pool") and bool(node.attributes.get("ceil_mode"))


def _known(type_: onnx.TypeProto | None) -> Inferred:
    if type_ is None or not (type_.tensor_type.elem_type and type_.tensor_type.HasField("shape")):
        return None
    dims = type_.tensor_type.shape.dim
    if not all(dim.HasField("dim_value") for dim in dims):
        return None
    dtype = helper.tensor_dtype_to_np_dtype(type_.tensor_type.elem_type)
    return dtype, tuple(dim.dim_value for dim in dims)
