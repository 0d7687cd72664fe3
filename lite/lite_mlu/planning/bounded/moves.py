"""Operators that move the elements of padded tensors."""

import math
from dataclasses import replace

import numpy as np

from lite_mlu.expansions.emitter import Value, Values
from lite_mlu.planning.bounded.arithmetic import common_padding
from lite_mlu.planning.bounded.growth import Padded, Visit, rule, shown
from lite_mlu.planning.bounded.sizes import growing_axis
from mlu_sim.dtypes import INT32

_MOST_REGATHERED = 1 << 22  # elements: masks, and no caches


def only_padding(visit: Visit) -> Padded:
    """That of the first input, when no other grows."""
    padded = visit.padding(visit[0])
    shown(padded and not any(map(visit.growth, visit.inputs[1:])))
    assert padded
    return padded


@rule("Transpose")
def transpose(visit: Visit) -> Values:
    padded = only_padding(visit)
    order = list(visit.node.attributes.get("perm") or range(visit[0].rank)[::-1])
    return visit.result(replace(padded, axis=order.index(padded.axis)))


@rule("Unsqueeze", "Squeeze")
def change_unit_axes(visit: Visit) -> Values:
    x, padded, axes = visit[0], only_padding(visit), visit.ints("axes", 1)
    shown(axes)
    assert axes
    if visit.node.kind == "Unsqueeze":
        rank = x.rank + len(axes)
        kept = sorted(set(range(rank)) - {axis % rank for axis in axes})
        return visit.result(replace(padded, axis=kept[padded.axis]))
    kept = sorted(set(range(x.rank)) - {axis % x.rank for axis in axes})
    shown(padded.axis in kept)
    return visit.result(replace(padded, axis=kept.index(padded.axis)))


@rule("Split", "Tile", "Pad")
def along_other_axes(visit: Visit) -> Values:
    x, padded = visit[0], only_padding(visit)
    if visit.node.kind == "Split":
        shown(visit.node.attributes.get("axis", 0) % x.rank != padded.axis)
    elif visit.node.kind == "Tile":
        shown((visit.ints("repeats", 1) or [])[padded.axis] == 1)
    else:
        shown(not any(visit.ints("pads", 1) or ()))
    return visit.result(padded)


@rule("Concat")
def concat(visit: Visit) -> Values:
    *firsts, last = parts = visit.given
    axis = visit.node.attributes["axis"] % last.rank
    data = list(map(visit.as_data, parts))
    paddings = list(map(visit.padding, parts))
    if not any(paddings):
        return visit.results(data)
    padded = paddings[-1]
    shown(padded)
    assert padded
    if padded.axis == axis:
        shown(not any(map(visit.padding, firsts)))
        return visit.result(padded, data)
    shown(all(own and (own.axis, own.slope) == (padded.axis, padded.slope) for own in paddings))
    return visit.result(replace(padded, is_zero=all(own and own.is_zero for own in paddings)), data)


@rule("Expand")
def expand(visit: Visit) -> Values:
    x, stated = visit[0], growing_axis(visit, visit[1])
    sizes = tuple(visit.g.read(visit[1]).ravel().tolist())
    like = visit.marked(Value(replace(x.tensor, shape=sizes)), stated)
    padded = common_padding(visit, [x, like], max(x.rank, like.rank))
    is_zero = bool((own := visit.padding(x)) and own.is_zero)
    return visit.result(padded and replace(padded, is_zero=is_zero), [visit.as_data(x), visit[1]])


@rule("Reshape", "Flatten")
def reshape(visit: Visit) -> Values:
    x, padded = visit[0], visit.padding(visit[0])
    shown(padded)
    assert padded
    axis = _axis_that_grows(visit, padded)
    (out,) = visit.results()
    assert out
    shown(out.tensor.size)
    # The size of each is linear in the past, so two points show that they are always equal.
    gained = padded.slope * (math.prod(x.shape) // x.shape[padded.axis])
    slope, rest = divmod(gained, math.prod(out.shape) // out.shape[axis])
    stated = growing_axis(visit, visit[1]) if visit.optional(1) else None
    shown(not rest and (stated is None or stated.slope == slope))
    result = visit.marked(out, Padded(axis, slope, padded.is_zero))
    if math.prod(x.shape[: padded.axis]) == math.prod(out.shape[:axis]):
        return [result]
    return [visit.marked(_regathered(visit, x, result), Padded(axis, slope))]


def _axis_that_grows(visit: Visit, padded: Padded) -> int:
    if visit.node.kind == "Flatten":
        split = visit.node.attributes.get("axis", 1)
        return int(padded.axis >= (split + visit[0].rank if split < 0 else split))
    shown(visit.optional(1))
    stated, sizes = growing_axis(visit, visit[1]), visit.g.read(visit[1]).tolist()
    is_copied = sizes[padded.axis : padded.axis + 1] == [0]
    if stated:
        shown(not is_copied)
        return stated.axis
    if is_copied:
        return padded.axis
    shown(-1 in sizes)
    return int(sizes.index(-1))


def _regathered(visit: Visit, x: Value, out: Value) -> Value:
    """The padding lies elsewhere among the elements now, so each run finds their places."""
    source, target, g = visit.padding(x), visit.padding(out), visit.g
    assert source and target
    shown(x.tensor.size <= _MOST_REGATHERED)
    inner, out_inner = (
        math.prod(x.shape[source.axis + 1 :]),
        math.prod(out.shape[target.axis + 1 :]),
    )
    rows = np.arange(math.prod(out.shape[: target.axis]), dtype=INT32)[:, None] * out_inner
    within = np.arange(out.shape[target.axis] * out_inner, dtype=INT32)
    place = g("Add", g("Mul", visit.size(out), rows), within)  # among the real elements
    row_length = g("Mul", visit.size(x), inner)
    row_start = g("Mul", g("Div", place, row_length), x.shape[source.axis] * inner)
    found = g("Min", g("Add", row_start, g("Mod", place, row_length)), x.tensor.size - 1)
    return g("Reshape", g("Gather", g("Reshape", visit.plain(x), [-1]), found), out.shape)
