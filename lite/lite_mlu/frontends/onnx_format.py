"""Reads ONNX models."""

import functools
import io
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import ModelProto, NodeProto, TensorProto, helper

from lite_mlu.frontends.onnx_nodes import (
    domain_of,
    nested_tensors,
    read_nodes,
)
from lite_mlu.frontends.onnx_stream import initializers
from lite_mlu.frontends.onnx_tensors import Tensors
from lite_mlu.frontends.onnx_writing import Unwritten, store_apart
from lite_mlu.frontends.raw import check_downloaded
from lite_mlu.network import Input, Network, checked, distinct
from lite_mlu.network.ir import ANY_SIZE
from mlu_bridges.graph.constants import Constant
from mlu_sim.dtypes import zeros
from mlu_sim.errors import Error
from mlu_sim.files import reading

OLDEST_OPSET = 7
_DAMAGE = (DecodeError, ValueError, TypeError, KeyError, RuntimeError, onnx.checker.ValidationError)
_WEIGHTS_FILE = "weights.bin"
_SIZES = re.compile(r"(\d+)\.\.(\d+)")


def read_onnx(path: Path) -> Network:
    check_downloaded(path)
    rest = ModelProto()
    with reading(path, "an ONNX model", *_DAMAGE), path.open("rb") as file:
        reader = Tensors(str(path), path.parent)
        weights = {
            own.name: reader.constant(own) if array is None else Constant.stored(array)
            for own, array in initializers(file, rest)
        }
        return _network(rest, weights, str(path), reader)


def from_proto(proto: ModelProto) -> Network:
    return with_weights(proto, {}, "the model")


def with_weights(proto: ModelProto, given: Mapping[str, Constant | None], source: str) -> Network:
    """They replace its inputs of those names. If one is None, it can only be estimated."""
    rest = ModelProto()
    rest.CopyFrom(proto)
    del rest.graph.initializer[:], rest.graph.input[:]
    rest.graph.input.extend(info for info in proto.graph.input if info.name not in given)
    reader = Tensors(source)
    try:
        weights = {own.name: reader.constant(own) for own in proto.graph.initializer}
        infos = {info.name: info for info in proto.graph.input}
        weights |= {name: own or _stand_in(infos[name]) for name, own in given.items()}
        network = _network(rest, weights, source, reader)
    except _DAMAGE as fault:
        raise Error(f"The model is not valid ONNX: {fault}") from None
    return replace(network, has_weights=all(given.values()))


def _stand_in(info: onnx.ValueInfoProto) -> Constant:
    tensor = info.type.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return Constant.stored(zeros(dtype, tuple(dim.dim_value for dim in tensor.shape.dim)))


class FreeAxis(NamedTuple):
    name: str  # which those that have to be equal share
    sizes: range


def note_sizes(info: onnx.ValueInfoProto, axes: Mapping[int, FreeAxis]) -> None:
    """ONNX has no field for the sizes that a free axis may take, so they go in its denotation."""
    for number, (name, sizes) in axes.items():
        dim = info.type.tensor_type.shape.dim[number]
        dim.dim_param, dim.denotation = name, f"{sizes.start}..{sizes[-1]}"


def _network(
    proto: ModelProto, weights: dict[str, Constant], source: str, reader: Tensors
) -> Network:
    """`proto` lacks its initializers, which are the `weights`. This changes both."""
    if not proto.HasField("graph") or not proto.opset_import:
        raise Error(f"{source} is not an ONNX model: it has no graph or no opset.")
    graph = proto.graph
    for sparse in graph.sparse_initializer:
        weights[sparse.values.name] = Constant.stored(reader.dense(sparse))
    del graph.sparse_initializer[:]
    for tensor in nested_tensors(proto):
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.CopyFrom(onnx.numpy_helper.from_array(reader.array(tensor), tensor.name))
    skeleton = proto.SerializeToString()
    if proto.functions:
        proto = onnx.inliner.inline_local_functions(proto)
    opsets = {domain_of(opset.domain): opset.version for opset in proto.opset_import}
    if any(_is_outdated(node, opsets.get("", OLDEST_OPSET)) for node in proto.graph.node):
        raise Error(
            f"{source} uses opset {opsets['']}, and the oldest that lite-mlu reads is "
            f"{OLDEST_OPSET}. Upgrade it with onnx.version_converter."
        )
    operators, constants = read_nodes(proto.graph, opsets)
    constants = weights | constants
    names = [output.name for output in proto.graph.output]
    network = Network(
        source,
        tuple(
            _input(info, source, optional=info.name in constants)
            for info in proto.graph.input
            if info.name not in constants or info.type.tensor_type.elem_type
        ),
        dict(zip(distinct(names), names, strict=True)),
        constants,
        tuple(operators),
        functools.partial(_files, skeleton, weights),
    )
    return checked(network)


def _is_outdated(node: NodeProto, opset: int) -> bool:
    """Whether the operator changed its meaning between `opset` and the oldest that we read."""
    if opset >= OLDEST_OPSET or not onnx.defs.has(node.op_type, OLDEST_OPSET, node.domain):
        return False
    return bool(onnx.defs.get_schema(node.op_type, OLDEST_OPSET, node.domain).since_version > opset)


def _input(info: onnx.ValueInfoProto, source: str, optional: bool) -> Input:
    if not info.type.HasField("tensor_type"):
        raise Error(f"In {source}, the input {info.name!r} is not a tensor.")
    tensor = info.type.tensor_type
    sizes = (d.dim_value if d.dim_value > 0 else d.dim_param or None for d in tensor.shape.dim)
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    shape = tuple(sizes) if tensor.HasField("shape") else None
    noted = [_SIZES.fullmatch(str(dim.denotation)) for dim in tensor.shape.dim]
    allowed = tuple(range(int(own[1]), int(own[2]) + 1) if own else ANY_SIZE for own in noted)
    return Input(info.name, dtype, shape, optional=optional, sizes=allowed if any(noted) else ())


def _files(skeleton: bytes, weights: Mapping[str, Constant]) -> dict[str, bytes]:
    """With the weights in a file of their own, since a protobuf holds only 2 GB."""
    proto = ModelProto.FromString(skeleton)
    data = io.BytesIO()
    arrays = {name: constant.array() for name, constant in weights.items()}
    store_apart(Unwritten(proto, arrays), data, _WEIGHTS_FILE)
    return {"model.onnx": proto.SerializeToString(), _WEIGHTS_FILE: data.getvalue()}
