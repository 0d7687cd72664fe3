"""Operators that compute on padded tensors. Where they sum or compare, the padding is left out."""

from dataclasses import replace

import numpy as np

from lite_mlu.expansions.emitter import Value, Values
from lite_mlu.planning.bounded.growth import Padded, Visit, rule, shown
from lite_mlu.planning.walk.kinds import ELEMENTWISE
from mlu_sim.dtypes import is_float, value_range
from mlu_sim.isa.index import maximum


def common_padding(visit: Visit, values: list[Value], rank: int) -> Padded | None:
    """Of a result to which they broadcast. Each has the padded axis whole, or not at all."""
    found = {
        (padded.axis - value.rank, value.shape[padded.axis], padded.slope)
        for value in values
        if (padded := visit.padding(value))
    }
    if not found:
        return None
    shown(len(found) == 1)
    ((axis, _, slope),) = found
    shown(all(visit.padding(x) or x.rank < -axis or x.shape[axis] == 1 for x in values))
    return Padded(rank + axis, slope)


@rule(*ELEMENTWISE)
def elementwise(visit: Visit) -> Values:
    given = visit.given
    if visit.node.kind in ("Div", "Mod"):  # an integer 0 among the padding would be a fault
        shown(is_float(given[1].dtype) or not visit.padding(given[1]))
    padded = common_padding(visit, given, max(value.rank for value in given))
    growth = padded and replace(padded, is_zero=_keeps_zeros(visit))
    return visit.result(growth, [value and visit.as_data(value) for value in visit.inputs])


def _keeps_zeros(visit: Visit) -> bool:
    def is_zero(value: Value) -> bool:
        if padded := visit.padding(value):
            return padded.is_zero
        return is_a_number(value) and not visit.g.read(value).any()

    def is_factor(value: Value) -> bool:
        return is_a_number(value) and 0 < abs(visit.g.read(value).item()) < np.inf

    def is_a_number(value: Value) -> bool:
        return bool(value.constant and value.tensor.size == 1 and not visit.growth(value))

    match visit.node.kind, visit.given:
        case "Identity" | "Cast", [x]:
            return is_zero(x)
        case "Where", [_, yes, no]:
            return is_zero(yes) and is_zero(no)
        case "Mul" | "Div", [x, factor]:
            return is_zero(x) and is_factor(factor)
    return False


@rule("CastLike")
def cast_like(visit: Visit) -> Values:
    return [visit.g("Cast", visit[0], to=visit[1].dtype)]


@rule("QuantizeLinear", "DequantizeLinear", "lite.Store", "Trilu")
def by_place(visit: Visit) -> Values:
    x, *settings = visit.given
    shown(all(value.tensor.size == 1 and not visit.growth(value) for value in settings))
    padded = visit.padding(x)
    return visit.result(
        padded and replace(padded, is_zero=False), [visit.as_data(x), *visit.inputs[1:]]
    )


@rule("CumSum")
def running_sum(visit: Visit) -> Values:
    shown(not visit.node.attributes.get("reverse"))
    return by_place(visit)


@rule("Softmax")
def softmax(visit: Visit) -> Values:
    x, padded, g = visit[0], visit.padding(visit[0]), visit.g
    axis = visit.node.attributes.get("axis", -1 if visit.node.version >= 13 else 1) % x.rank
    shown(padded and padded.axis == axis == x.rank - 1)
    assert padded
    is_real, bounds = visit.is_real(x), visit.bounds
    if padded.slope == 1 and visit.is_on_chip:
        beyond = x.shape[axis] - bounds.capacity
        length, extent = bounds.past + (bounds.new + beyond), maximum(bounds.extent + beyond, 1)
        is_real = g(
            "lite.Within", is_real, length=length, extent=extent if beyond else bounds.extent
        )
    hidden = g("Where", is_real, visit.plain(x), np.array(-np.inf, x.dtype))
    return visit.result(replace(padded, is_zero=True), [hidden])


@rule("ReduceSum", "ReduceMax", "ReduceMin", "ReduceMean")
def reduce(visit: Visit) -> Values:
    x, padded, attributes = visit[0], visit.padding(visit[0]), visit.node.attributes
    shown(padded and not attributes.get("noop_with_empty_axes"))
    assert padded
    axes = [axis % x.rank for axis in visit.ints("axes", 1) or range(x.rank)]
    if padded.axis not in axes:
        dropped = 0 if attributes.get("keepdims", 1) else sum(axis < padded.axis for axis in axes)
        return visit.result(Padded(padded.axis - dropped, padded.slope))
    lowest, highest = value_range(x.dtype)
    neutral = {"ReduceSum": 0, "ReduceMax": lowest, "ReduceMin": highest}.get(visit.node.kind)
    shown(neutral is not None)
    real = visit.g("Where", visit.is_real(x), visit.plain(x), np.array(neutral, x.dtype))
    return visit.results([real, *visit.inputs[1:]])


@rule("MatMul")
def matmul(visit: Visit) -> Values:
    a, b = visit[0], visit[1]
    left, right = visit.padding(a), visit.padding(b)
    shown(min(a.rank, b.rank) >= 2 and visit.growth(a) == left and visit.growth(b) == right)
    rank = max(a.rank, b.rank)
    if left and right:
        shown((left.axis, right.axis) == (a.rank - 1, b.rank - 2) and left.slope == right.slope)
        shown(left.is_zero and right.is_zero)
        return visit.results()
    if left:
        shown(left.axis == a.rank - 2)
        return visit.result(Padded(rank - 2, left.slope))
    assert right
    shown(right.axis == b.rank - 1)
    return visit.result(Padded(rank - 1, right.slope))
