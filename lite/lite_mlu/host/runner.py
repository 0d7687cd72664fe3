"""Runs a node on onnxruntime, or on ONNX's reference where onnxruntime has no right kernel."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from lite_mlu.host.detection import KERNELS
from lite_mlu.host.node import HostNode
from mlu_sim.dtypes import Array, DType
from mlu_sim.errors import Error

_Run = Callable[[dict[str, Any]], list[Any]]
_IR_VERSION = 10
ONNXRUNTIME_DOMAINS = ("com.microsoft",)
_DEFAULT_OPSET = 21
_RECURRENT = ("LSTM", "GRU", "RNN")


class TensorList(list[Array]):
    """An ONNX sequence, which knows its element type even when it is empty."""

    element_type: int = onnx.TensorProto.FLOAT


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
            types = tuple((isinstance(value, list), _element_type(value)) for value in inputs)
            plainly = _needs_reference(node, inputs)
            return _runner(node.key, tuple(node.input_names), types, _opset(node), plainly)(feeds)
    except Exception as fault:  # onnxruntime's exceptions have no base class of their own
        raise Error(
            f"The host cannot run it: {str(fault).strip() or type(fault).__name__}"
        ) from None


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
def _runner(
    key: bytes,
    names: tuple[str, ...],
    types: tuple[tuple[bool, int], ...],
    opset: int,
    plainly: bool,
) -> _Run:
    proto = onnx.NodeProto.FromString(key[8:])
    inputs = [
        (helper.make_tensor_sequence_value_info if is_list else helper.make_tensor_value_info)(
            name, element, None
        )
        for name, (is_list, element) in zip(names, types, strict=True)
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in proto.output if name]
    graph = helper.make_graph([proto], "host", inputs, outputs)

    if plainly or not all(_is_numpys_own(helper.tensor_dtype_to_np_dtype(t)) for _, t in types):
        return _reference(_model(graph, opset))
    return _onnxruntime(_model(graph, opset))


def declared_outputs(
    node: HostNode, types: Mapping[str, onnx.TypeProto], values: Mapping[str, onnx.TensorProto]
) -> list[onnx.TypeProto | None]:
    """What onnxruntime infers for one of its own operators, which onnx knows nothing of."""
    inputs = [helper.make_value_info(name, types[name]) for name in types if name not in values]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.proto.output if name]
    graph = helper.make_graph([node.proto], "host", inputs, outputs, list(values.values()))
    try:
        session = _session(_model(graph, node.version))
    except Exception:  # the run will say what is wrong, or find a kernel in ONNX's reference
        return [None] * len(outputs)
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
