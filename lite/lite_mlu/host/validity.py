"""Tells an operator that is not valid from a fault of ours."""

import functools
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper

from lite_mlu.host import shapes
from lite_mlu.host.node import HostNode
from lite_mlu.host.runner import run_node
from mlu_bridges.graph import Node
from mlu_sim.dtypes import DType
from mlu_sim.errors import Error


def check_types(node: HostNode, inputs: Sequence[Node | None]) -> None:
    """Refuse an input of a type for which no opset defines the operator."""
    if node.schema is None:
        return
    for position, tensor in enumerate(inputs):
        if tensor and not _takes(node.domain, node.type, node.version, position, tensor.dtype):
            raise Error(f"{node.type} is not defined for {tensor.dtype} as input {position}.")


@functools.cache
def _takes(domain: str, type_: str, version: int, position: int, dtype: DType) -> bool:
    element = onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype)).lower()
    for opset in (version, onnx.defs.onnx_opset_version()):
        schema = onnx.defs.get_schema(type_, opset, domain)
        allowed = {own.type_param_str: own.allowed_type_strs for own in schema.type_constraints}
        for declared in schema.inputs[: position + 1][-1:]:  # the last may stand for many
            if f"tensor({element})" in allowed.get(declared.type_str, [declared.type_str]):
                return True
    return False


def check_on_host(node: HostNode, inputs: Sequence[Node]) -> None:
    """Raise an Error unless ONNX accepts the node and the host can run it. This is slow."""
    shapes.infer(node, inputs)
    arrays = [x.constant.array() if x.constant else np.ones(x.shape, x.dtype) for x in inputs]
    run_node(node, arrays)
