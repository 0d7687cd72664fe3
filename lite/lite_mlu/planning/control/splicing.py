"""Puts the operators of a body in the place of an If, or of a loop whose trips are known."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lite_mlu.expansions.emitter import OPSET, Value
from lite_mlu.network import SourceOp
from lite_mlu.network.ir import Body, all_operators, inside
from mlu_bridges.graph.constants import Constant
from mlu_bridges.refusals import valid
from mlu_sim.dtypes import INT64

MOST_UNROLLED = 2048  # operators; a longer loop is driven by the host


@dataclass
class Splice:
    """What stands for one operator."""

    op: SourceOp
    operators: list[SourceOp] = field(default_factory=list)
    constants: dict[str, Constant] = field(default_factory=dict)
    label: str = ""  # tells apart the splices of one operator

    def _fresh(self) -> str:
        count = len(self.operators) + len(self.constants)
        return f"{self.op.outputs}{self.op.name}{self.label}:{count}"

    def const(self, value: Any) -> str:
        name = self._fresh()
        self.constants[name] = Constant.of(np.array(value))
        return name

    def emit(self, kind: str, *inputs: str, out: str | None = None, **attributes: Any) -> str:
        """A standard operator, which is reported as part of the one that is replaced."""
        outputs = (self._fresh() if out is None else out,)
        self.operators.append(
            SourceOp(self.op.name, self.op.type, kind, OPSET, inputs, outputs, attributes)
        )
        return outputs[0]

    def call(self, body: Body, arguments: Sequence[str]) -> list[str]:
        """The names of its results."""
        valid(len(arguments) == len(body.inputs), "Its body takes other inputs than it has.")
        scope = self._fresh()
        names = {"": "", **dict(zip(self.op.free, self.op.captured, strict=True))}
        for name, constant in body.constants.items():
            names[name] = f"{scope}/{name}"
            self.constants[names[name]] = constant
        names |= zip(body.inputs, arguments, strict=True)
        for op in body.operators:
            inputs, captured = (_renamed(own, names) for own in (op.inputs, op.captured))
            names |= {name: f"{scope}/{name}" for name in op.outputs if name}
            renamed = replace(
                op, inputs=inputs, captured=captured, outputs=_renamed(op.outputs, names)
            )
            self.operators.append(inside(self.op, renamed))
        return list(_renamed(body.outputs, names))

    def give(self, results: Sequence[str]) -> "Splice":
        valid(len(results) >= len(self.op.outputs), "Its body gives fewer results than it has.")
        for result, name in zip(results, self.op.outputs, strict=False):
            if name:
                self.emit("Identity", result, out=name)
        return self


def _renamed(own: Sequence[str], names: Mapping[str, str]) -> tuple[str, ...]:
    for name in own:
        valid(name in names, f"Its body reads {name!r} before anything computes it.")
    return tuple(names[name] for name in own)


def number_in(value: Value | None) -> int | None:
    """That of a constant with one element."""
    if value and value.constant and value.constant.size == 1:
        return int(value.constant.array().item())
    return None


def branch(op: SourceOp, condition: bool) -> Splice:
    splice = Splice(op)
    return splice.give(splice.call(op.bodies[not condition], []))


def known_trips(op: SourceOp, inputs: Sequence[Value | None]) -> int | None:
    """Known if the count is, and the body cannot stop early."""
    (body,) = op.bodies
    if op.kind == "Scan":
        sequence = inputs[len(op.inputs) - op.attributes["num_scan_inputs"]]
        axis = op.attributes.get("scan_input_axes", [0])[0]
        return sequence.shape[axis] if sequence and sequence.node else None
    valid(min(len(op.inputs), len(body.inputs)) >= 2 and body.outputs, "It has no condition.")
    copies = {own.outputs[0]: own.inputs[0] for own in body.operators if own.kind == "Identity"}
    passed_on = copies.get(body.outputs[0], body.outputs[0]) == body.inputs[1]
    endless = inputs[1] is None or (passed_on and number_in(inputs[1]))
    trips = number_in(inputs[0])
    return max(trips, 0) if endless and trips is not None else None


def is_short(trips: int | None, operators: float) -> bool:
    """Without any trips, nothing would give the shapes of what a loop stacks."""
    return bool(trips and trips * (operators + 1) <= MOST_UNROLLED)


def has_inner_loops(op: SourceOp) -> bool:
    inner = all_operators(op.bodies[0].operators)
    return any(own.bodies and own.kind != "If" for own in inner)


def unrolled(op: SourceOp, trips: range) -> Splice:
    splice = Splice(op)
    carried = list(op.inputs[2:])
    rows = []
    for trip in trips:
        counters = splice.const(np.array(trip, INT64)), splice.const(True)
        _, *results = splice.call(op.bodies[0], [*counters, *carried])
        carried, row = results[: len(carried)], results[len(carried) :]
        rows.append([splice.emit("Unsqueeze", name, splice.const([0])) for name in row])
    stacks = [splice.emit("Concat", *column, axis=0) for column in zip(*rows, strict=True)]
    return splice.give(carried + stacks)


def next_trip(op: SourceOp, goes_on: bool, trip: int) -> Splice:
    """Of a plain while loop: one trip, and the loop again for the rest."""
    splice = Splice(op, label=f" trip {trip}")
    if not goes_on:
        return splice.give(op.inputs[2:])
    counters = splice.const(np.array(trip, INT64)), splice.const(True)
    results = splice.call(op.bodies[0], [*counters, *op.inputs[2:]])
    splice.operators.append(replace(op, inputs=("", *results)))
    return splice


def is_plain_while(op: SourceOp) -> bool:
    """Whether only its condition ends it, and it neither stacks results nor counts its trips."""
    body = op.bodies[0]
    if op.kind != "Loop" or len(op.inputs) < 2 or op.inputs[0] or not body.inputs:
        return False
    read = {*body.outputs, *(name for own in body.operators for name in own.reads)}
    return len(body.outputs) == len(op.inputs) - 1 and body.inputs[0] not in read


def scan_as_loop(op: SourceOp, trips: int, inputs: Sequence[Value | None]) -> Splice:
    """A Loop whose body first picks its part of each sequence."""
    (body,) = op.bodies
    states = len(op.inputs) - op.attributes["num_scan_inputs"]
    valid(len(body.inputs) == len(op.inputs), "Its body takes other inputs than it has.")

    def setting(name: str, position: int) -> int:
        return int(op.attributes[name][position]) if name in op.attributes else 0

    picks = Splice(op)
    trip, going, *sequences = (f"{op.name}:input {i}" for i in range(2 + len(op.inputs) - states))
    for i, (sequence, value) in enumerate(zip(sequences, inputs[states:], strict=False)):
        axis = setting("scan_input_axes", i)
        valid(value and value.shape[axis] == trips, "Its sequences differ in length.")
        backwards = setting("scan_input_directions", i)
        at = picks.emit("Sub", picks.const(trips - 1), trip) if backwards else trip
        picks.emit("Gather", sequence, at, out=body.inputs[states + i], axis=axis)
    body = Body(
        (trip, going, *body.inputs[:states]),
        (going, *body.outputs),
        {**body.constants, **picks.constants},
        (*picks.operators, *body.operators),
    )
    splice = Splice(op)
    results = [f"{op.outputs}:stacked {i}" for i in range(len(op.outputs))]
    loop = replace(
        op,
        kind="Loop",
        inputs=(splice.const(trips), "", *op.inputs[:states]),
        outputs=tuple(results),
        attributes={},
        captured=(*op.captured, *op.inputs[states:]),
        free=(*op.free, *sequences),
        bodies=(body,),
    )
    splice.operators.append(loop)
    for i, name in enumerate(results[states:]):
        if setting("scan_output_directions", i):
            name = splice.emit("Gather", name, splice.const(np.arange(trips)[::-1]))
        results[states + i] = splice.emit(
            "lite.MoveAxis", name, axis=setting("scan_output_axes", i)
        )
    return splice.give(results)
