"""Reads ONNX models."""

import functools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, helper

from lite_mlu.frontends.raw import check_downloaded, read_bytes
from lite_mlu.network import Input, Network, SourceOp, checked, distinct
from mlu_bridges.constants import Constant
from mlu_sim import limits
from mlu_sim.dtypes import Array
from mlu_sim.errors import Error
from mlu_sim.files import reading

OLDEST_OPSET = 7
_DAMAGE = (DecodeError, ValueError, TypeError, KeyError, RuntimeError, onnx.checker.ValidationError)
# Exporters name these operators' second outputs even when nothing reads them.
_OPTIONAL_SECOND_OUTPUT = ("MaxPool", "Dropout")
_WEIGHTS_FILE = "weights.bin"


def read_onnx(path: Path) -> Network:
    with reading(path, "an ONNX model", *_DAMAGE):
        proto = ModelProto.FromString(read_bytes(path))
        return _network(proto, str(path), path.parent)


def from_proto(proto: ModelProto) -> Network:
    copy = ModelProto()
    copy.CopyFrom(proto)
    try:
        return _network(copy, "the model", None)
    except _DAMAGE as fault:
        raise Error(f"The model is not valid ONNX: {fault}") from None


def _network(proto: ModelProto, source: str, folder: Path | None) -> Network:
    """This takes the weights out of `proto`."""
    if not proto.HasField("graph") or not proto.opset_import:
        raise Error(f"{source} is not an ONNX model: it has no graph or no opset.")
    graph = proto.graph
    weights = {tensor.name: _array(tensor, source, folder) for tensor in graph.initializer}
    weights |= {s.values.name: _dense(s, source, folder) for s in graph.sparse_initializer}
    del graph.initializer[:], graph.sparse_initializer[:]
    for tensor in _nested_tensors(graph):
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.CopyFrom(
                onnx.numpy_helper.from_array(_array(tensor, source, folder), tensor.name)
            )
    skeleton = proto.SerializeToString()
    if proto.functions:
        proto = onnx.inliner.inline_local_functions(proto)
    opsets = {_domain(opset.domain): opset.version for opset in proto.opset_import}
    if any(_is_outdated(node, opsets.get("", OLDEST_OPSET)) for node in proto.graph.node):
        raise Error(
            f"{source} uses opset {opsets['']}, and the oldest that lite-mlu reads is "
            f"{OLDEST_OPSET}. Upgrade it with onnx.version_converter."
        )
    constants, operators = dict(weights), []
    names = [output.name for output in proto.graph.output]
    read = set(names) | {
        name for node in proto.graph.node for name in (*node.input, *_captured(node))
    }
    for node in proto.graph.node:
        op = _operator(node, opsets, read)
        if op.kind == "Constant" and op.outputs:
            constants[op.outputs[0]] = _constant(op, source)
        else:
            operators.append(op)
    network = Network(
        source,
        tuple(_input(info, source) for info in proto.graph.input if info.name not in constants),
        dict(zip(distinct(names), names, strict=True)),
        {name: Constant.stored(array) for name, array in constants.items()},
        tuple(operators),
        functools.partial(_files, skeleton, weights),
    )
    return checked(network)


def _is_outdated(node: NodeProto, opset: int) -> bool:
    """Whether the operator changed its meaning between `opset` and the oldest that we read."""
    if opset >= OLDEST_OPSET or not onnx.defs.has(node.op_type, OLDEST_OPSET, node.domain):
        return False
    return bool(onnx.defs.get_schema(node.op_type, OLDEST_OPSET, node.domain).since_version > opset)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _array(tensor: TensorProto, source: str, folder: Path | None) -> Array:
    itemsize = helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    limits.check_tensor(f"In {source}, the tensor {tensor.name!r}", tensor.dims, itemsize)
    if tensor.data_location != TensorProto.EXTERNAL:
        return onnx.numpy_helper.to_array(tensor)
    where = {entry.key: entry.value for entry in tensor.external_data}
    if folder is None:
        raise Error(f"The tensor {tensor.name!r} is external data. Load the model by its path.")
    location, start = Path(where.get("location", "")), int(where.get("offset", 0))
    path = folder / location
    if location.is_absolute() or not _belongs(path, Path(source)):
        raise Error(f"{source} names external data outside its folder: {location}.")
    check_downloaded(path)
    length = int(where.get("length", math.prod(tensor.dims) * itemsize))
    if start < 0 or not 0 <= length <= path.stat().st_size - start:
        raise Error(f"{path} is cut short: the tensor {tensor.name!r} is missing from it.")
    with path.open("rb") as file:
        file.seek(start)
        inline = TensorProto(
            dims=tensor.dims, data_type=tensor.data_type, raw_data=file.read(length)
        )
    return onnx.numpy_helper.to_array(inline)


def _belongs(data: Path, model: Path) -> bool:
    """A download cache links both files into one other folder, which also counts as the model's."""
    return any(
        data.resolve().is_relative_to(home)
        for home in (model.parent.resolve(), model.resolve().parent)
    )


def _dense(sparse: onnx.SparseTensorProto, source: str, folder: Path | None) -> Array:
    values, indices = (_array(part, source, folder) for part in (sparse.values, sparse.indices))
    limits.check_tensor(f"In {source}, a sparse tensor", sparse.dims, values.itemsize)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    flat = np.ravel_multi_index(tuple(indices.T), dense.shape) if indices.ndim == 2 else indices
    dense.ravel()[flat] = values
    return dense


def _subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.type == AttributeProto.GRAPH else attribute.graphs


def _nested_tensors(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        yield from (a.t for a in node.attribute if a.type == AttributeProto.TENSOR)
        for subgraph in _subgraphs(node):
            yield from _nested_tensors(subgraph)


def _captured(node: NodeProto, depth: int = 0) -> tuple[str, ...]:
    names: list[str] = []
    for graph in _subgraphs(node):
        if depth >= limits.NESTING:
            raise Error(f"Subgraphs nest more than {limits.NESTING} deep, which is the limit.")
        own = {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        read = [
            name for inner in graph.node for name in (*inner.input, *_captured(inner, depth + 1))
        ]
        names += [
            n for n in (*read, *(output.name for output in graph.output)) if n and n not in own
        ]
    return tuple(dict.fromkeys(names))


def _attribute(attribute: AttributeProto) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(plain, value))
        if isinstance(value, TensorProto):
            return onnx.numpy_helper.to_array(value)
        return value.decode() if isinstance(value, bytes) else value

    return plain(helper.get_attribute_value(attribute))


def _operator(node: NodeProto, opsets: Mapping[str, int], read: set[str]) -> SourceOp:
    domain, outputs = _domain(node.domain), tuple(node.output)
    if node.op_type in _OPTIONAL_SECOND_OUTPUT and read.isdisjoint(outputs[1:]):
        outputs = outputs[:1]
    attributes = {attribute.name: _attribute(attribute) for attribute in node.attribute}
    return SourceOp(
        node.name,
        node.op_type,
        f"{domain}.{node.op_type}" if domain else node.op_type,
        opsets.get(domain, 1),
        tuple(node.input),
        outputs,
        {name: v for name, v in attributes.items() if not isinstance(v, list) or v},
        _captured(node),
    )


def _constant(op: SourceOp, source: str) -> Array:
    if not op.attributes:  # an empty list
        return np.zeros(0, np.int64)
    ((kind, value),) = op.attributes.items()
    if kind == "sparse_value":
        return _dense(value, source, None)
    types = {"value_float": np.float32, "value_int": np.int64, "value_string": object}
    return np.asarray(value, types.get(kind.removesuffix("s")))


def _input(info: onnx.ValueInfoProto, source: str) -> Input:
    if not info.type.HasField("tensor_type"):
        raise Error(f"In {source}, the input {info.name!r} is not a tensor.")
    tensor = info.type.tensor_type
    sizes = (d.dim_value if d.dim_value > 0 else d.dim_param or None for d in tensor.shape.dim)
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return Input(info.name, dtype, tuple(sizes) if tensor.HasField("shape") else None)


def _files(skeleton: bytes, weights: Mapping[str, Array]) -> dict[str, bytes]:
    """With the weights in a file of their own, since a protobuf holds only 2 GB."""
    proto, chunks, offset = ModelProto.FromString(skeleton), [], 0
    for name, array in weights.items():
        tensor = onnx.numpy_helper.from_array(array, name)
        if data := tensor.raw_data:
            onnx.external_data_helper.set_external_data(tensor, _WEIGHTS_FILE, offset, len(data))
            tensor.ClearField("raw_data")
            chunks.append(data)
            offset += len(data)
        proto.graph.initializer.append(tensor)
    return {"model.onnx": proto.SerializeToString(), _WEIGHTS_FILE: b"".join(chunks)}
