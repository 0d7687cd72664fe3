"""The MACs inside an If, a Loop or a Scan on the host."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import onnx

from lite_mlu.expansions.emitter import Value
from lite_mlu.frontends.onnx_nodes import constant_value, read_operator
from lite_mlu.host.macs import UNCOUNTED, Macs
from lite_mlu.host.node import HostNode
from lite_mlu.network import SourceOp
from lite_mlu.planning.known import Known, known_of
from lite_mlu.planning.placer import Values
from mlu_bridges.graph.constants import Constant
from mlu_sim.dtypes import BOOL, INT64, DType, Shape

# Counts the MACs of some operators, from what is known of their inputs.
Count: TypeAlias = Callable[[Sequence[SourceOp], Mapping[str, Known]], Macs]


def macs_inside(node: HostNode, inputs: Values, count: Count) -> Macs:
    """Where data decides the path, this is the least that a run can take, and incomplete."""
    own = inputs[: len(node.given)]
    outer = dict(zip(node.captured, map(known_of, inputs[len(own) :]), strict=True))

    def once(attribute: str, arguments: Sequence[Known]) -> Macs:
        body = node.attributes[attribute]
        given = dict(zip((info.name for info in body.input), arguments, strict=False))
        operators, constants = _read_body(body, node.version)
        return count(operators, outer | constants | given)

    if node.kind == "If":
        taken = _number(own[0])
        names = {True: "then_branch", False: "else_branch"}
        counts = {once(name, []) for test, name in names.items() if taken in (None, test)}
        least = min(counts, key=lambda macs: macs.count)
        return least if len(counts) == 1 else least + UNCOUNTED
    varying = [(value.dtype, value.shape) if value and value.node else None for value in own]
    if node.kind == "Loop":
        trip = once("body", [(INT64, ()), (BOOL, ()), *varying[2:]])
        trips = _trips(node, own)
    elif node.kind == "Scan" and node.version >= 9:
        arguments, trips = _scanned(node, varying)
        trip = once("body", arguments)
    else:
        return UNCOUNTED
    if trips is None:
        return trip if trip == Macs() else trip + UNCOUNTED
    return Macs(trip.count * trips, trip.complete)


def _number(value: Value | None) -> int | None:
    if value and value.constant and value.constant.size == 1:
        return int(value.constant.array().item())
    return None


def _trips(node: HostNode, inputs: Values) -> int | None:
    """Known if the count is, and the body cannot stop early."""
    body = node.attributes["body"]
    copies = {step.output[0]: step.input[0] for step in body.node if step.op_type == "Identity"}
    condition = body.output[0].name
    passed_on = copies.get(condition, condition) == body.input[1].name
    endless = inputs[1] is None or (passed_on and _number(inputs[1]))
    trips = _number(inputs[0])
    return max(trips, 0) if endless and trips is not None else None


def _scanned(
    node: HostNode, inputs: Sequence[tuple[DType, Shape] | None]
) -> tuple[list[Known], int | None]:
    """What the body of a Scan gets, and how often."""
    scans = node.attributes["num_scan_inputs"]
    arguments: list[Known] = list(inputs[:-scans])
    trips = None
    for tensor, axis in zip(
        inputs[-scans:], node.attributes.get("scan_input_axes", [0] * scans), strict=True
    ):
        if tensor is None:
            return arguments, None
        dtype, (*shape,) = tensor
        trips = shape.pop(axis)
        arguments.append((dtype, tuple(shape)))
    return arguments, trips


def _read_body(body: onnx.GraphProto, version: int) -> tuple[list[SourceOp], dict[str, Known]]:
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in body.initializer}
    read = {name for step in body.node for name in step.input}
    operators = []
    for step in body.node:
        op = read_operator(step, {"": version}, read)
        if op.kind == "Constant":
            arrays[op.outputs[0]] = constant_value(op.attributes)
        else:
            operators.append(op)
    return operators, {name: Constant.stored(array) for name, array in arrays.items()}
