"""Sequences whose length is known while planning. They are only lists of their members' names."""

from collections.abc import Mapping

import numpy as np
from onnx import TensorProto

from lite_mlu.expansions.emitter import OPSET, Value
from lite_mlu.network import SourceOp, ir
from lite_mlu.planning.control.splicing import (
    MOST_UNROLLED,
    Splice,
    branch,
    has_inner_loops,
    is_plain_while,
    is_short,
    known_trips,
    next_trip,
    number_in,
    unrolled,
)
from mlu_bridges.refusals import valid
from mlu_sim.dtypes import INT64

_MAKERS = "SequenceEmpty", "SequenceConstruct", "SplitToSequence"
_MOST_IN_WHILE_LOOPS = 8 * MOST_UNROLLED  # operators


class Sequences:
    def __init__(self) -> None:
        self._members: dict[str, list[str]] = {}
        self._makers: dict[str, SourceOp] = {}  # of those that the host does not have
        self._types: dict[str, int] = {}  # as ONNX numbers them, of those that started empty
        self._trips = 0

    def on_the_host(self, name: str) -> SourceOp | None:
        """What makes a real sequence of it, for a reader that needs one. This is given once."""
        if (maker := self._makers.pop(name, None)) is None:
            return None
        members = tuple(self._members[name])
        kind = "SequenceConstruct" if members else "SequenceEmpty"
        attributes = {} if members else {"dtype": self._types[name]}
        return SourceOp(maker.name, maker.type, kind, OPSET, members, (name,), attributes)

    def spliced(self, op: SourceOp, values: Mapping[str, Value]) -> Splice | None:
        """Operators on tensors that do its work, if it makes or reads such a sequence."""
        if op.kind not in _MAKERS and self._members.keys().isdisjoint(op.reads):
            return None
        return self._opened(op, values) if op.bodies else self._on_members(op, values)

    def _opened(self, op: SourceOp, values: Mapping[str, Value]) -> Splice | None:
        inputs = [values.get(name, Value(None)) if name else None for name in op.inputs]
        length = len(op.bodies[0].operators)
        if op.kind == "If" and (condition := number_in(inputs[0])) is not None:
            return branch(op, bool(condition))
        if is_plain_while(op) and (condition := number_in(inputs[1])) is not None:
            self._trips += 1
            is_affordable = self._trips * length <= _MOST_IN_WHILE_LOOPS
            return next_trip(op, bool(condition), self._trips) if is_affordable else None
        trips = known_trips(op, inputs) if op.kind == "Loop" and not has_inner_loops(op) else None
        return unrolled(op, range(trips)) if trips and is_short(trips, length) else None

    def _on_members(self, op: SourceOp, values: Mapping[str, Value]) -> Splice | None:
        splice = Splice(op)
        members = self._members.get(op.inputs[0]) if op.inputs else None
        match op.kind:
            case "SequenceEmpty":
                self._types[op.outputs[0]] = op.attributes.get("dtype", TensorProto.FLOAT)
                return self._making(splice, [])
            case "SequenceConstruct":
                return self._making(splice, list(op.inputs))
            case "SplitToSequence":
                parts = _split(splice, values)
                return self._making(splice, parts) if parts else None
            case _ if members is None:
                return None
        assert members is not None
        match op.kind:
            case "Identity" | "paddle.assign":
                if not members:
                    self._types[op.outputs[0]] = self._types[op.inputs[0]]
                return self._making(splice, members)
            case "SequenceLength":
                return splice.give([splice.const(np.array(len(members), INT64))])
            case "ConcatFromSequence" if members:
                return splice.give([_joined(splice, members)])
            case "SequenceAt" if (at := _position(op, 1, values, members)) is not None:
                return splice.give([members[at]])
            case "SequenceErase" if (at := _position(op, 1, values, members)) is not None:
                rest = [*members[:at], *members[at + 1 :]]
                return self._making(splice, rest) if rest else None  # its type would be lost
            case "SequenceInsert" if (at := _position(op, 2, values, members)) is not None:
                return self._making(splice, [*members[:at], op.inputs[1], *members[at:]])
            case ir.SEQUENCE_WRITE if (at := _position(op, 2, values, members)) is not None:
                return self._making(splice, [*members[:at], op.inputs[1], *members[at + 1 :]])
        return None

    def _making(self, splice: Splice, members: list[str]) -> Splice:
        (name,) = splice.op.outputs
        self._members[name], self._makers[name] = members, splice.op
        return splice


def _position(
    op: SourceOp, slot: int, values: Mapping[str, Value], members: list[str]
) -> int | None:
    """From the start. Without one it is the last, which for an insertion is past the members."""
    last = len(members) - (op.kind not in ("SequenceInsert", ir.SEQUENCE_WRITE))
    name = op.inputs[slot] if slot < len(op.inputs) else ""
    given = number_in(values.get(name)) if name else last
    if given is None:
        return None
    valid(-len(members) <= given <= last and last >= 0, "Its position is outside the sequence.")
    return given + len(members) * (given < 0)


def _joined(splice: Splice, members: list[str]) -> str:
    axis = splice.op.attributes["axis"]
    if splice.op.attributes.get("new_axis"):
        members = [splice.emit("Unsqueeze", own, splice.const([axis])) for own in members]
    return splice.emit("Concat", *members, axis=axis)


def _split(splice: Splice, values: Mapping[str, Value]) -> list[str] | None:
    op = splice.op
    name, sizes_name, *_ = *op.inputs, ""
    whole, given = values.get(name), values.get(sizes_name)
    if not (whole and whole.node) or (sizes_name and not (given and given.constant)):
        return None
    axis = op.attributes.get("axis", 0)
    valid(-whole.rank <= axis < whole.rank, "Its axis is outside its input.")
    length = whole.shape[axis]
    sizes = given.constant.array() if given and given.constant else np.array(1)
    if not sizes.ndim:
        valid(sizes > 0, "Its parts have no size.")
        sizes = np.diff([*range(0, length, int(sizes)), length])
    valid(sizes.sum() == length, "Its parts do not add up to its input.")
    if len(sizes) > MOST_UNROLLED:
        return None
    axes, ends = splice.const([axis]), np.cumsum(sizes).tolist()
    parts = [
        splice.emit("Slice", name, splice.const([start]), splice.const([end]), axes)
        for start, end in zip([0, *ends], ends, strict=False)
    ]
    if sizes_name or op.attributes.get("keepdims", 1):
        return parts
    return [splice.emit("Squeeze", part, axes) for part in parts]
