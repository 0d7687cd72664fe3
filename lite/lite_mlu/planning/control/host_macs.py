"""The MACs inside an If, a Loop or a Scan on the host."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from lite_mlu.expansions.emitter import Values
from lite_mlu.host.macs import UNCOUNTED, Macs
from lite_mlu.network import SourceOp
from lite_mlu.network.ir import Body
from lite_mlu.planning.control.splicing import known_trips, number_in
from lite_mlu.planning.known import Known, known_of
from mlu_sim.dtypes import BOOL, INT64

# Counts the MACs of some operators, from what is known of their inputs.
Count: TypeAlias = Callable[[Sequence[SourceOp], Mapping[str, Known]], Macs]


def macs_inside(op: SourceOp, inputs: Values, count: Count) -> Macs:
    """Where data decides the path, this is the least that a run can take, and incomplete."""
    own = inputs[: len(op.inputs)]
    outer = dict(zip(op.free, map(known_of, inputs[len(own) :]), strict=True))

    def once(body: Body, arguments: Sequence[Known]) -> Macs:
        given = dict(zip(body.inputs, arguments, strict=False))
        return count(body.operators, {**outer, **body.constants, **given})

    if op.kind == "If":
        taken = number_in(own[0])
        branches = zip((True, False), op.bodies, strict=True)
        counts = {once(body, []) for test, body in branches if taken in (None, test)}
        least = min(counts, key=lambda macs: macs.count)
        return least if len(counts) == 1 else least + UNCOUNTED
    if not has_plain_bodies(op):
        return UNCOUNTED
    varying: list[Known] = [(v.dtype, v.shape) if v and v.node else None for v in own]
    arguments = (
        [(INT64, ()), (BOOL, ()), *varying[2:]] if op.kind == "Loop" else _parts(op, varying)
    )
    trip = once(op.bodies[0], arguments)
    trips = known_trips(op, inputs)
    if trips is None:
        return trip if trip == Macs() else trip + UNCOUNTED
    return Macs(trip.count * trips, trip.complete)


def has_plain_bodies(op: SourceOp) -> bool:
    """Before opset 9, a Scan also runs along a batch."""
    return bool(op.bodies) and (op.kind != "Scan" or op.version >= 9)


def _parts(op: SourceOp, inputs: Sequence[Known]) -> list[Known]:
    """What the body of a Scan gets."""
    scans = op.attributes["num_scan_inputs"]
    arguments = list(inputs[:-scans])
    axes = op.attributes.get("scan_input_axes", [0] * scans)
    for tensor, axis in zip(inputs[-scans:], axes, strict=True):
        if not isinstance(tensor, tuple):
            return arguments
        dtype, (*shape,) = tensor
        del shape[axis]
        arguments.append((dtype, tuple(shape)))
    return arguments
