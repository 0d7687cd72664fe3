"""Attention with a running softmax: each block of keys rescales what the earlier ones gave."""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mlu_bridges import graph as ops
from mlu_bridges.kernel import ir
from mlu_bridges.kernel.launch import Launch
from mlu_bridges.memory.placement import Placement
from mlu_bridges.memory.views import arranged, canonical, memory_order
from mlu_bridges.select.alternatives import PARTS
from mlu_bridges.select.draft import Draft
from mlu_sim.chip import Chip
from mlu_sim.dtypes import FLOAT32, sum_type
from mlu_sim.formula import IDENTITY, Formula, apply
from mlu_sim.isa.index import Variable, ceil_div, combine
from mlu_sim.isa.notation import Name
from mlu_sim.isa.operands import View, dense_strides

# Not minus infinity, which a block that is all masked would subtract from itself.
_LOWEST = Formula.of(lambda: float(np.finfo(FLOAT32).min), 0)
_ZERO = Formula.of(lambda: 0.0, 0)
_POWER = Formula.of(lambda score, peak: apply("exp", score - peak), 2)
_EXP = Formula.of(lambda score: apply("exp", score), 1)
_RESCALED = Formula.of(lambda block, earlier, shrink: block + earlier * shrink, 3)
_WITH_SINK = Formula.of(lambda total, sink, peak: total + apply("exp", sink - peak), 3)
_PRODUCT = Formula.of(operator.mul, 2)
_FEWEST_BLOCKS = 2  # of keys in a part, each as tall as the array
_TALLEST_TILE = 2  # of queries, in heights of the array
_FEWEST_SHARING = 1024  # queries, and keys; with fewer, reading the keys again costs little


def attention_kernels(op: ops.Attention, placement: Placement, chip: Chip) -> list[list[Launch]]:
    """Its ways: one kernel, and perhaps two that split the keys over idle cores."""
    if op.rounding:
        ways = (_Attention(op, placement, scores_twice=twice) for twice in (False, True))
        return [way.launches(shares=False) for way in ways]
    views = placement.views
    *batch, queries, _ = views[op.out].shape
    *shared, keys, _ = views[op.k].shape
    rows = math.prod(batch) * queries // math.prod(shared)  # that meet the same keys
    most_parts = keys // max(_FEWEST_BLOCKS * chip.matrix.rows, chip.matrix.cols)
    # With few enough queries for one tile, no key has to be read twice.
    tiles = {ceil_div(rows, height * chip.matrix.rows) for height in (1, _TALLEST_TILE)}
    counts = {min(chip.cores // (math.prod(shared) * own), most_parts) for own in tiles}
    shares = chip.cores_per_cluster > 1 and rows >= _FEWEST_SHARING and keys >= _FEWEST_SHARING
    launches = [_Attention(op, placement).launches(shares)]
    for parts in sorted(own for own in counts if own > 1 and op.lookbehind is None):
        launches.append(_Attention(op, placement, parts).launches(shares=False))
    return launches


class _Axes(NamedTuple):
    part: list[Name]  # one, or none
    batch: list[Name]
    query: Name
    value: Name


class _Operands(NamedTuple):
    key: Name  # an axis, as is the depth
    depth: Name
    q: Name
    k: Name
    v: Name
    masks: tuple[Name, ...]
    widening: list[ir.Stage]  # which makes k and v of a narrow cache


class _Sums(NamedTuple):
    """What the keys so far have given for each query."""

    peak: Name
    total: Name
    mixed: Name


class _Attention:
    def __init__(
        self, op: ops.Attention, placement: Placement, parts: int = 1, scores_twice: bool = False
    ) -> None:
        """With `scores_twice`, a second product subtracts the peak, in the vector unit's place."""
        self.op, self.placement = op, placement
        self.parts, self.scores_twice = parts, scores_twice
        self.views = placement.views
        *self.batch_sizes, self.queries, self.width = self.views[op.out].shape
        self.keys, self.depth = self.views[op.k].shape[-2:]

    def launches(self, shares: bool) -> list[Launch]:
        """With `shares`, the cores of a cluster may fetch the keys and values together."""
        op, draft = self.op, Draft(self.placement)
        axes = self._axes(draft, part_role="rows")
        if shares and (columns := self._axis_of_sharers(axes)):
            draft.axes[columns] = replace(draft.axes[columns], role="columns")
        stages, sums = (self._whole_rows if op.rounding else self._running_softmax)(draft, axes)
        if not axes.part:
            stages += self._finish(draft, axes, sums)
            return [self._counted(draft.launch(stages, op.layer, op.ops))]
        draft.axes[PARTS] = replace(draft.axes[PARTS], in_parts=True)
        partials = [self._partial(width) for width in (1, 1, self.width)]
        for tensor, buffer in zip(_as_tensors(draft, axes, partials), sums, strict=True):
            stages.append(ir.Map(tensor, (buffer,), IDENTITY))
        return [self._counted(draft.launch(stages, op.layer, op.ops)), self._combined(partials)]

    def _axes(self, draft: Draft, part_role: ir.Role) -> _Axes:
        part = [draft.axis(PARTS, self.parts, part_role)] if self.parts > 1 else []
        batch = draft.numbered_axes("b", self.batch_sizes, "rows")
        query = draft.axis("m", self.queries, "rows")
        return _Axes(part, batch, query, draft.axis("e", self.width, "whole"))

    def _axis_of_sharers(self, axes: _Axes) -> Name | None:
        """One along which the cores need the same keys."""
        k, v = (self.views[name].shape[:-2] for name in (self.op.k, self.op.v))
        sizes = zip(axes.batch, self.batch_sizes, k, v, strict=True)
        heads = [axis for axis, size, *own in sizes if size > 1 and own == [1, 1]]
        has_band = self.op.lookahead is not None or self.op.lookbehind is not None
        return heads[-1] if heads else None if has_band else axes.query

    @property
    def _values_are_keys(self) -> bool:
        """Then one tile serves both products, as in latent attention."""
        op, rank = self.op, len(self.batch_sizes)
        keys = (canonical(self.views[name]) for name in (op.k, *op.k_scales))
        values = (self.views[name] for name in (op.v, *op.v_scales))
        turned = (canonical(arranged(own, [*range(rank), rank + 1, rank])) for own in values)
        return op.k_widen == op.v_widen and list(keys) == list(turned)

    def _operands(self, draft: Draft, axes: _Axes, role: ir.Role) -> _Operands:
        op, views, batch, m = self.op, self.views, axes.batch, axes.query
        s = draft.axis("s", self.keys, role)
        d = axes.value if self._values_are_keys else draft.axis("d", self.depth, "whole")

        widening: list[ir.Stage] = []

        def filter_(name: str, parts: Sequence[Name], widen: Formula | None, *matrix: Name) -> Name:
            dims = [*batch, *matrix]
            codes = draft.as_in_memory(name, views[parts[0]], dims)
            if widen is None:
                return codes
            numbered = enumerate(parts[1:])
            scales = [draft.as_in_memory(f"{name}_scale{i}", views[n], dims) for i, n in numbered]
            followed = draft.axes_of([codes])
            order = [dims[axis] for axis in memory_order(views[parts[0]]) if dims[axis] in followed]
            wide = draft.buffer(f"wide_{name}", views[op.q].dtype, order, memory="wram")
            widening.append(ir.Map(wide, (codes, *scales), widen))
            return wide

        q = draft.tensor("q", views[op.q], [*batch, m, d])
        k = filter_("k", [op.k, *op.k_scales], op.k_widen, s, d)
        v = k
        if not self._values_are_keys:
            v = filter_("v", [op.v, *op.v_scales], op.v_widen, axes.value, s)
        masks = (draft.tensor(f"mask{i}", views[n], [*batch, m, s]) for i, n in enumerate(op.masks))
        return _Operands(s, d, q, k, v, tuple(masks), widening)

    def _whole_rows(self, draft: Draft, axes: _Axes) -> tuple[list[ir.Stage], _Sums]:
        """The weights are rounded to integers, which takes the total of their row."""
        op, rows, e = self.op, [*axes.batch, axes.query], axes.value
        s, d, q, k, v, masks, _ = self._operands(draft, axes, "whole")
        rounding = op.rounding
        codes = rounding and rounding.steps[-1].dtype
        assert rounding and codes
        scores = powers = draft.buffer("scores", FLOAT32, [*rows, s])  # in place, for taller tiles
        peak, factor = (draft.buffer(name, FLOAT32, rows) for name in ("peak", "factor"))
        weights = draft.buffer("weights", codes, [*rows, s])
        mixed = draft.buffer("mixed", sum_type(codes, self.views[op.v].dtype), [*rows, e])
        q_zero, k_zero, weights_zero, v_zero = op.zeros
        match = ir.MatMul(
            scores, q, k, s, d, x_zero=q_zero, w_zero=k_zero, epilogue=op.scores, extras=masks
        )
        raising: list[ir.Stage] = [ir.Map(powers, (scores, peak), _POWER)]
        if self.scores_twice:
            lowered = Formula.of(lambda *x: op.scores(*x[:-1]) - x[-1], op.scores.arity + 1)
            again = replace(match, epilogue=lowered, extras=(*masks, peak))
            raising = [again, ir.Map(powers, (scores,), _EXP)]
        stages = [
            match,
            ir.Reduce(peak, (scores,), "max"),
            *raising,
            ir.Reduce(
                factor, (powers,), "add", epilogue=Formula.of(lambda total: op.gain / total, 1)
            ),
            ir.Map(weights, (powers, factor), Formula.of(lambda x, by: rounding(x * by), 2)),
            ir.MatMul(mixed, weights, v, e, s, x_zero=weights_zero, w_zero=v_zero),
        ]
        return stages, _Sums(peak, factor, mixed)

    def _running_softmax(self, draft: Draft, axes: _Axes) -> tuple[list[ir.Stage], _Sums]:
        op, views = self.op, self.views
        part, batch, m, e = axes
        s, d, q, k, v, masks, widening = self._operands(draft, axes, "sum")
        keys = draft.axes[s]
        draft.axes[s] = self._in_parts(keys) if part else _visited(keys, op, Variable(m))
        rows = [*part, *batch, m]
        scores = draft.buffer("scores", FLOAT32, [*rows, s])
        powers = draft.buffer("powers", views[op.q if op.v_widen else op.v].dtype, [*rows, s])
        new_peak = draft.buffer("new_peak", FLOAT32, rows)
        shrink = draft.buffer("shrink", FLOAT32, rows)
        peak = draft.buffer("peak", FLOAT32, rows, carried=True)
        total = draft.buffer("total", FLOAT32, rows, carried=True)
        mixed = draft.buffer("mixed", FLOAT32, [*rows, e], carried=True)
        stages = [
            ir.Map(peak, (), _LOWEST),
            ir.Map(total, (), _ZERO),
            ir.Map(mixed, (), _ZERO),
            *widening,
            ir.MatMul(scores, q, k, columns=s, depth=d, epilogue=op.scores, extras=masks),
            ir.Reduce(new_peak, (scores,), "max", partial=peak),
            ir.Map(shrink, (peak, new_peak), _POWER),
            ir.Map(peak, (new_peak,), IDENTITY),
            ir.Map(powers, (scores, new_peak), _POWER),
            ir.Reduce(total, (powers,), "add", epilogue=_RESCALED, extras=(total, shrink)),
            ir.MatMul(
                mixed, powers, v, columns=e, depth=s, epilogue=_RESCALED, extras=(mixed, shrink)
            ),
        ]
        return stages, _Sums(peak, total, mixed)

    def _in_parts(self, keys: ir.Axis) -> ir.Axis:
        """The parts are of the keys that are filled, so that each has its share at any length."""
        filled = self.op.keys or keys.size
        edge = Variable(PARTS) * ((filled + (self.parts - 1)) // self.parts)
        return replace(keys, start=edge, stop=combine("min", edge, filled))

    def _finish(self, draft: Draft, axes: _Axes, sums: _Sums) -> list[ir.Stage]:
        dims = [*axes.batch, axes.query, axes.value]
        extras = [draft.tensor(f"e{i}", self.views[n], dims) for i, n in enumerate(self.op.extras)]
        y = draft.tensor("y", self.views[self.op.out], dims)
        finish = ir.Map(y, (sums.mixed, sums.total, *extras), self.op.finish)
        if self.op.sinks is None:
            return [finish]
        sinks = draft.tensor("sinks", self.views[self.op.sinks], dims)
        return [ir.Map(sums.total, (sums.total, sinks, sums.peak), _WITH_SINK), finish]

    def _partial(self, width: int) -> View:
        shape = (self.parts, *self.batch_sizes, self.queries, width)
        return View(self.placement.scratch(FLOAT32, shape), 0, FLOAT32, shape, dense_strides(shape))

    def _combined(self, partials: Sequence[View]) -> Launch:
        """Each part counts by how far its peak is below the greatest."""
        draft = Draft(self.placement)
        axes = self._axes(draft, part_role="whole")
        parts = _as_tensors(draft, axes, partials)
        rows = [*axes.batch, axes.query]
        shares = draft.buffer("shares", FLOAT32, [*axes.part, *rows])
        sums = _Sums(
            draft.buffer("peak", FLOAT32, rows),
            draft.buffer("total", FLOAT32, rows),
            draft.buffer("mixed", FLOAT32, [*rows, axes.value]),
        )
        stages = [
            ir.Reduce(sums.peak, (parts.peak,), "max"),
            ir.Map(shares, (parts.peak, sums.peak), _POWER),
            ir.Reduce(sums.total, (parts.total, shares), "add", _PRODUCT),
            ir.Reduce(sums.mixed, (parts.mixed, shares), "add", _PRODUCT),
            *self._finish(draft, axes, sums),
        ]
        return draft.launch(stages, self.op.layer, self.op.ops)

    def _counted(self, launch: Launch) -> Launch:
        """With its parameters and its useful MACs."""
        op, kernel = self.op, launch.kernel
        shaping = tuple(
            own for own in self.placement.graph.parameters if own.name in kernel.stops_by
        )
        pairs = self.queries * self.keys if op.pairs is None else op.pairs
        macs = pairs * (
            math.prod(self.batch_sizes) * (self.depth + (op.useful_width or self.width))
        )
        is_plain = (
            op.pairs is None and not op.useful_width and self.parts == 1 and not self.scores_twice
        )
        return replace(
            launch,
            kernel=replace(kernel, parameters=shaping),
            useful_macs=None if is_plain else macs,
        )


def _as_tensors(draft: Draft, axes: _Axes, partials: Sequence[View]) -> _Sums:
    dims = [*axes.part, *axes.batch, axes.query, axes.value]
    named = zip(_Sums._fields, partials, strict=True)
    return _Sums(*(draft.tensor(f"{name}s", view, dims) for name, view in named))


def _visited(keys: ir.Axis, op: ops.Attention, query: Variable) -> ir.Axis:
    start = None if op.lookbehind is None else query - op.lookbehind
    if op.lookahead is not None:
        return replace(keys, start=start, stop=query + op.lookahead)
    return replace(keys, start=start, stop=op.keys or (None if start is None else keys.size))
