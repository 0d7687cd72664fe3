"""The types and shapes that a host node will give, and how much it multiplies."""

import math
from collections.abc import Sequence

import onnx
from onnx import helper

from lite_mlu.host.detection import SHAPES
from lite_mlu.host.node import HostNode
from mlu_bridges.graph import Node
from mlu_sim.dtypes import DType, Shape
from mlu_sim.errors import Error

_SHAPE_LIKE_SIZE = 64


def infer(node: HostNode, inputs: Sequence[Node | None]) -> list[tuple[DType, Shape] | None]:
    """For each wanted output. None if it is no tensor, or is known only once the node has run."""
    tensors, names = (
        [tensor for tensor in inputs if tensor],
        node.proto.output if node.schema else (),
    )
    if len(tensors) == len(inputs) and node.kind in SHAPES:
        shapes = SHAPES[node.kind](node.attributes, *(tensor.shape for tensor in tensors))
        return [(tensors[0].dtype, shape) for shape in shapes]
    if node.schema is None or len(tensors) < len(inputs) or node.has_subgraphs:
        return [None] * sum(node.wanted)
    # Only since opset 22 does onnx count a ceil_mode pool's windows as onnxruntime always has.
    schema = (
        onnx.defs.get_schema(node.type, 22) if node.attributes.get("ceil_mode") else node.schema
    )
    types, values = {}, {}
    for name, tensor in zip(node.input_names, tensors, strict=True):
        element = helper.np_dtype_to_tensor_dtype(tensor.dtype)
        types[name] = helper.make_tensor_type_proto(element, tensor.shape)
        if tensor.constant and tensor.size <= _SHAPE_LIKE_SIZE:
            values[name] = onnx.numpy_helper.from_array(tensor.constant.array(), name)
    opsets = [helper.make_opsetid(node.domain, node.version)]
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            schema, node.proto, types, values, opset_imports=opsets
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as fault:
        raise Error(str(fault).strip()) from None
    return [_known(inferred.get(name)) for name in names if name]


def _known(type_: onnx.TypeProto | None) -> tuple[DType, Shape] | None:
    if type_ is None or not (type_.tensor_type.elem_type and type_.tensor_type.HasField("shape")):
        return None
    dims = type_.tensor_type.shape.dim
    if not all(dim.HasField("dim_value") for dim in dims):
        return None
    dtype = helper.tensor_dtype_to_np_dtype(type_.tensor_type.elem_type)
    return dtype, tuple(dim.dim_value for dim in dims)


def macs(node: HostNode, inputs: Sequence[Node | None], out: Node | None) -> int:
    if len(inputs) < 2 or not (out and inputs[0] and inputs[1]):
        return 0
    x, w = inputs[0], inputs[1]
    match node.kind:
        case "MatMul" | "MatMulInteger":
            return out.size * x.shape[-1]
        case "Gemm":
            return out.size * x.shape[0 if node.attributes.get("transA") else 1]
        case "Conv" | "ConvInteger":
            return out.size * math.prod(w.shape[1:])
        case "ConvTranspose":
            return x.size * math.prod(w.shape[1:])
        case "LSTM" | "GRU" | "RNN" if inputs[2]:
            return math.prod(x.shape[:2]) * (w.size + inputs[2].size)
    return 0
