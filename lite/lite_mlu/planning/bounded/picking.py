"""Operators that pick elements of a padded tensor, or at places that grow."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lite_mlu.expansions.emitter import Value, Values
from lite_mlu.planning.bounded.growth import Padded, Visit, rule, shown
from mlu_sim.dtypes import INT64, Array


class _Line(NamedTuple):
    """An integer at the greatest length, and what it gains with each token."""

    greatest: int
    slope: int


@rule("Slice")
def slice_(visit: Visit) -> Values:
    shown(visit.optional(2))
    starts, ends = (_lines(visit, visit[position]) for position in (1, 2))
    axes = visit.ints("axes", 3) or range(len(starts))
    steps = visit.ints("steps", 4) or [1] * len(starts)
    x = visit.marked(visit.as_data(visit[0]), visit.padding(visit[0]))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        x = _sliced(visit, x, axis % x.rank, start, end, step)
    return [x]


def _lines(visit: Visit, value: Value) -> list[_Line]:
    slopes = visit.slopes(value).ravel().tolist()
    return list(map(_Line, visit.g.read(value).ravel().tolist(), slopes))


def _sliced(visit: Visit, x: Value, axis: int, start: _Line, end: _Line, step: int) -> Value:
    g, padded = visit.g, visit.padding(x)
    own = padded if padded and padded.axis == axis else None
    if not (own or start.slope or end.slope):
        cut = g("Slice", visit.plain(x), [start.greatest], [end.greatest], [axis], [step])
        return visit.marked(cut, padded)
    size = _Line(x.shape[axis], own.slope if own else 0)
    start, end = (_inside(visit, edge, size) for edge in (start, end))
    length = _Line(end.greatest - start.greatest, end.slope - start.slope)
    shown(step == 1 and _least(visit, length) > 0)
    elsewhere = None if own else padded
    if start.slope:
        shown(not length.slope)
        places = np.arange(start.greatest, end.greatest, dtype=INT64)
        picks = visit.counted(places, np.array(start.slope))
        return visit.marked(g("Gather", visit.plain(x), picks, axis=axis), elsewhere)
    cut = g("Slice", visit.plain(x), [start.greatest], [end.greatest], [axis])
    if not length.slope:
        return visit.marked(cut, elsewhere)
    shown(length.slope > 0 and not elsewhere)
    return visit.marked(cut, Padded(axis, length.slope, bool(own and own.is_zero and end == size)))


def _least(visit: Visit, line: _Line) -> int:
    """At the least length."""
    return line.greatest - line.slope * (visit.bounds.high - visit.bounds.low)


def _inside(visit: Visit, edge: _Line, size: _Line) -> _Line:
    """Counted from the front and kept within the axis, in the same way for every length."""

    def is_negative(line: _Line) -> bool:
        shown((line.greatest < 0) == (_least(visit, line) < 0))
        return line.greatest < 0

    if is_negative(edge):
        edge = _Line(edge.greatest + size.greatest, edge.slope + size.slope)
    if is_negative(edge):
        return _Line(0, 0)
    room = _Line(size.greatest - edge.greatest, size.slope - edge.slope)
    return size if is_negative(room) else edge


@rule("Gather")
def gather(visit: Visit) -> Values:
    x, indices = visit[0], visit[1]
    axis = visit.node.attributes.get("axis", 0) % x.rank
    padded, picks = visit.padding(x), visit.padding(indices)
    growth = picks and Padded(axis + picks.axis, picks.slope)
    if padded and padded.axis != axis:
        shown(not picks)
        growth = replace(padded, axis=padded.axis + (indices.rank - 1) * (padded.axis > axis))
    is_along_padding = np.array(bool(padded and padded.axis == axis))
    return visit.result(growth, [visit.as_data(x), _safe(visit, is_along_padding)])


@rule("GatherND")
def gather_nd(visit: Visit) -> Values:
    x, indices = visit[0], visit[1]
    padded, picks = visit.padding(x), visit.padding(indices)
    shown(not visit.node.attributes.get("batch_dims"))
    shown(not padded or padded.axis < indices.shape[-1])
    shown(not picks or picks.axis < indices.rank - 1)
    is_along_padding = np.arange(indices.shape[-1]) == (padded.axis if padded else -1)
    growth = picks and Padded(picks.axis, picks.slope)
    return visit.result(growth, [visit.as_data(x), _safe(visit, is_along_padding)])


def _safe(visit: Visit, is_along_padding: Array) -> Value:
    """The indices, such that they reach just what they would reach without any padding."""
    x, g = visit[0], visit.g
    indices = visit.as_data(visit[1])
    if padded := visit.padding(x) if is_along_padding.any() else None:
        size = g("Cast", visit.size(x), to=indices.dtype)
        forward = g("Where", g("Less", indices, 0), g("Add", indices, size), indices)
        is_inside = g("And", g("GreaterOrEqual", forward, 0), g("Less", forward, size))
        too_far = np.array(x.shape[padded.axis], indices.dtype)
        indices = g("Where", is_along_padding, g("Where", is_inside, forward, too_far), indices)
    if visit.padding(visit[1]):
        indices = g("Where", visit.is_real(visit[1]), indices, np.zeros((), indices.dtype))
    return indices
