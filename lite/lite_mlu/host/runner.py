"""Runs a node on onnxruntime, or on ONNX's reference where onnxruntime has no right kernel."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from lite_mlu.host.detection import KERNELS
from lite_mlu.host.node import HostNode
from mlu_sim.dtypes import Array, DType, Shape
from mlu_sim.errors import Error

_Run = Callable[[dict[str, Any]], list[Any]]
_IR_VERSION = 10
ONNXRUNTIME_DOMAINS = ("com.microsoft",)
_DEFAULT_OPSET = 21
_RECURRENT = ("LSTM", "GRU", "RNN")


class TensorList(list[Array]):
    """An ONNX sequence, which knows its element type even when it is empty."""

    element_type: int = onnx.TensorProto.FLOAT


class _Declaration(NamedTuple):
    """Of an input."""

    name: str
    is_list: bool
    element_type: int
    shape: Shape | None

    @property
    def proto(self) -> onnx.ValueInfoProto:
        make = (
            helper.make_tensor_sequence_value_info
            if self.is_list
            else helper.make_tensor_value_info
        )
        return make(self.name, self.element_type, self.shape)


def can_run(kind: str, version: int) -> bool:
    node = HostNode(kind, version, {}, (), ())
    return kind in KERNELS or node.schema is not None or node.domain in ONNXRUNTIME_DOMAINS


def run_node(node: HostNode, inputs: Sequence[Any]) -> list[Any]:
    """The wanted outputs, from the given inputs."""
    if node.kind in _RECURRENT and not np.size(inputs[0]):  # onnxruntime would abort the process
        raise Error("Its input sequence is empty.")
    try:
        with np.errstate(all="ignore"):
            if node.kind in KERNELS:
                rest = iter(inputs)
                arrays = (next(rest) if given else None for given in node.given)
                return KERNELS[node.kind](node.attributes, *arrays)
            feeds = dict(zip(node.input_names, inputs, strict=True))
            if node.domain in ONNXRUNTIME_DOMAINS and not all(map(_can_feed, inputs)):
                return _with_initializers(node, feeds)
            declared = tuple(_declaration(node, name, value) for name, value in feeds.items())
            return _runner(node.key, declared, _opset(node), _needs_reference(node, inputs))(feeds)
    except Exception as fault:  # onnxruntime's exceptions have no base class of their own
        raise Error(
            f"The host cannot run it: {str(fault).strip() or type(fault).__name__}"
        ) from None


def _declaration(node: HostNode, name: str, value: Any) -> _Declaration:
    """Without a shape, one session serves all. Some operators cannot be checked without it."""
    is_list = isinstance(value, list)
    is_function = node.schema is not None and node.schema.has_context_dependent_function  # type: ignore[attr-defined]
    needs_shape = not is_list and (is_function or node.domain in ONNXRUNTIME_DOMAINS)
    shape = np.shape(value) if needs_shape else None
    return _Declaration(name, is_list, _element_type(value), shape)


def _can_feed(value: Any) -> bool:
    return _is_numpys_own(helper.tensor_dtype_to_np_dtype(_element_type(value)))


def _with_initializers(node: HostNode, feeds: Mapping[str, Any]) -> list[Any]:
    """onnxruntime takes int4 and the like only as weights, and has no reference for its own."""
    weights = [onnx.numpy_helper.from_array(value, name) for name, value in feeds.items()]
    return _onnxruntime(_model(_graph(node.proto, [], weights), node.version))({})


def _needs_reference(node: HostNode, inputs: Sequence[Any]) -> bool:
    """Whether onnxruntime would give a wrong result."""
    if node.kind == "AveragePool":
        return bool(max(node.attributes.get("dilations", [1])) > 1)
    # For a sum of no terms, it leaves the result's memory as it found it.
    return "MatMul" in node.type and node.schema is not None and not np.size(inputs[0])


def _element_type(value: Any) -> int:
    if isinstance(value, TensorList):
        return value.element_type
    return int(helper.np_dtype_to_tensor_dtype(np.asarray(value).dtype))


def _opset(node: HostNode) -> int:
    """onnxruntime lags behind ONNX, so ask for the oldest opset that means the same."""
    if node.schema is None or node.has_subgraphs:
        return node.version
    return max(node.schema.since_version, 1 if node.domain else 7)


@functools.lru_cache(maxsize=1024)
def _runner(key: bytes, inputs: tuple[_Declaration, ...], opset: int, plainly: bool) -> _Run:
    graph = _graph(onnx.NodeProto.FromString(key[8:]), [own.proto for own in inputs], [])
    dtypes = (helper.tensor_dtype_to_np_dtype(own.element_type) for own in inputs)
    if plainly or not all(map(_is_numpys_own, dtypes)):
        return _reference(_model(graph, opset))
    return _onnxruntime(_model(graph, opset))


def _graph(
    node: onnx.NodeProto, inputs: Sequence[onnx.ValueInfoProto], weights: Sequence[onnx.TensorProto]
) -> onnx.GraphProto:
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    return helper.make_graph([node], "host", inputs, outputs, weights)


def declared_outputs(
    node: HostNode, types: Mapping[str, onnx.TypeProto], values: Mapping[str, onnx.TensorProto]
) -> list[onnx.TypeProto | None]:
    """What onnxruntime infers for one of its own operators, which onnx knows nothing of."""
    inputs = [helper.make_value_info(name, types[name]) for name in types if name not in values]
    graph = _graph(node.proto, inputs, list(values.values()))
    try:
        session = _session(_model(graph, node.version))
    except Exception:  # the run will say what is wrong, or find a kernel in ONNX's reference
        return [None] * len(graph.output)
    return [_declared(output.type, output.shape) for output in session.get_outputs()]


def _declared(described: str, shape: Sequence[int | str | None]) -> onnx.TypeProto | None:
    """onnxruntime gives no sizes both for a scalar and for a rank that it does not know."""
    if not (described.startswith("tensor(") and shape):
        return None
    element = onnx.TensorProto.DataType.Value(described[len("tensor(") : -1].upper())
    return helper.make_tensor_type_proto(element, shape)


def _model(graph: onnx.GraphProto, version: int) -> onnx.ModelProto:
    opsets = {"": _DEFAULT_OPSET} | dict.fromkeys(ONNXRUNTIME_DOMAINS, 1)
    opsets[graph.node[0].domain] = version
    imports = [helper.make_opsetid(*pair) for pair in opsets.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=_IR_VERSION)


def _is_numpys_own(dtype: DType) -> bool:
    return dtype.type.__module__ == "numpy"


def _session(model: onnx.ModelProto) -> Any:
    import onnxruntime as ort

    options = ort.SessionOptions()
    # Its optimizer changes the result of some quantized graphs. There is a session for each kind
    # of node, so each must do without a thread pool and an arena.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
    options.log_severity_level = 4
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _onnxruntime(model: onnx.ModelProto) -> _Run:
    from onnxruntime.capi import onnxruntime_pybind11_state as state

    try:
        session = _session(model)
    except (state.NotImplemented, state.Fail) as fault:
        if not isinstance(fault, state.NotImplemented) and "opset" not in str(fault).lower():
            raise
        return _reference(model)
    types = [output.type for output in session.get_outputs()]
    if any(
        word in type_ for type_ in types for word in ("bfloat", "float8", "float4", "int4", "int2")
    ):
        return _reference(model)

    def run(feeds: dict[str, Any]) -> list[Any]:
        plain = {name: list(v) if isinstance(v, list) else v for name, v in feeds.items()}
        return list(map(_typed, session.run(None, plain), types))

    return run


def _reference(model: onnx.ModelProto) -> _Run:
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(model)
    return lambda feeds: [_typed(value, "") for value in evaluator.run(None, feeds)]


def _typed(value: Any, described: str) -> Any:
    if not isinstance(value, list):
        return value if value is None else np.asarray(value)
    if value and not isinstance(value[0], np.ndarray):  # a list of maps, as classifiers give
        return value
    tensors = TensorList(value)
    if value:
        tensors.element_type = _element_type(value[0])
    elif element := described.removeprefix("seq(tensor(").rstrip(")").upper():
        tensors.element_type = onnx.TensorProto.DataType.Value(element)
    return tensors
