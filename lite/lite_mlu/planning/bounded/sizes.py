"""Arithmetic on sizes, which stays a constant with a slope for as long as it is linear."""

import math

import numpy as np

from lite_mlu.expansions.emitter import Value, Values
from lite_mlu.planning.bounded.growth import Padded, Sloped, Visit, rule, shown
from lite_mlu.planning.walk.kinds import COMPARISONS
from mlu_sim.dtypes import INT32, INT64, Array

_ALL = slice(None)
# The inputs in which each is linear.
_LINEAR = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Neg", "Concat", "Min", "Max"), _ALL),
    **dict.fromkeys(("Identity", "Cast", "Gather", "Slice", "Expand", "Transpose"), slice(1)),
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), slice(1)),
    "Where": slice(1, 3),
    "Range": slice(2),
}


def as_sizes(visit: Visit) -> Values | None:
    """None unless the result is linear in the length of the past, or the same for each."""
    kind, given = visit.node.kind, visit.given
    if not all(value.constant and not visit.padding(value) for value in given):
        return None
    if kind in (*COMPARISONS, "Min", "Max") and not _keep_their_order(visit):
        return None
    if kind in COMPARISONS:
        return visit.results()
    sloped = [value for value in given if visit.growth(value)]
    if kind not in _LINEAR or not set(sloped) <= set(visit.inputs[_LINEAR[kind]]):
        return None
    if (kind == "Mul" and len(sloped) > 1) or (kind == "Range" and not _keeps_its_length(visit)):
        return None
    one_less = [
        value and visit.g.const(_at(visit, value, visit.bounds.high - 1)) for value in visit.inputs
    ]
    (greatest,), (lesser,) = visit.results(), visit.results(one_less)
    if not (greatest and lesser and greatest.constant and greatest.dtype in (INT32, INT64)):
        return None
    return [
        visit.marked(greatest, Sloped(np.asarray(visit.g.read(greatest) - visit.g.read(lesser))))
    ]


def _at(visit: Visit, value: Value, past: int) -> Array:
    values = visit.g.read(value)
    if not visit.growth(value):
        return values
    return np.asarray(values - visit.slopes(value) * (visit.bounds.high - past), values.dtype)


def _keep_their_order(visit: Visit) -> bool:
    """Two lines that have not crossed at either end do not cross in between."""
    if len(visit.given) != 2:
        return False
    ends = (
        [_at(visit, x, past) for x in visit.given] for past in (visit.bounds.low, visit.bounds.high)
    )
    first, last = ((a > b).astype(int) - (a < b) for a, b in ends)
    return bool((first == last).all())


def _keeps_its_length(visit: Visit) -> bool:
    return bool(visit.slopes(visit[0]) == visit.slopes(visit[1]))


@rule("Shape", "Size")
def measure(visit: Visit) -> Values:
    x, padded = visit[0], visit.padding(visit[0])
    if padded is None:
        return visit.results()
    slopes = np.zeros(x.rank, INT64)
    slopes[padded.axis] = padded.slope
    if visit.node.kind == "Size":
        others = math.prod(x.shape) // x.shape[padded.axis]
        return visit.result(Sloped(np.array(others * padded.slope)))
    attributes = visit.node.attributes
    return visit.result(Sloped(slopes[attributes.get("start") : attributes.get("end")]))


@rule("Range")
def count(visit: Visit) -> Values:
    start, limit, step = (int(visit.slopes(value).item()) for value in visit.given)
    shown(start == step == 0 and limit > 0 and visit.g.read(visit[2]) == 1)
    shown(_at(visit, visit[1], visit.bounds.low) > visit.g.read(visit[0]))
    return visit.result(Padded(0, limit))


@rule("ConstantOfShape")
def fill(visit: Visit) -> Values:
    return visit.result(growing_axis(visit, visit[0]))


def growing_axis(visit: Visit, shape: Value) -> Padded | None:
    """Of a tensor that is made with this shape."""
    slopes = visit.slopes(shape).ravel()
    axes = np.flatnonzero(slopes).tolist()
    if not axes:
        return None
    least = _at(visit, shape, visit.bounds.low).ravel()
    shown(len(axes) == 1 and slopes[axes[0]] > 0 and least[axes[0]] > 0)
    return Padded(axes[0], int(slopes[axes[0]]))
