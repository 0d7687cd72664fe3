"""What all kernels of attention have in common: their axes, their operands and their last step."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mlu_bridges import graph as ops
from mlu_bridges.kernel import ir
from mlu_bridges.kernel.launch import Launch
from mlu_bridges.memory.placement import Placement
from mlu_bridges.memory.views import arranged, canonical, memory_order
from mlu_bridges.select.alternatives import PARTS
from mlu_bridges.select.draft import Draft
from mlu_sim.dtypes import FLOAT32, DType
from mlu_sim.formula import Formula, Term, apply
from mlu_sim.isa.index import Index, Variable
from mlu_sim.isa.notation import Name

# Not minus infinity, which a block that is all masked would subtract from itself.
LOWEST = Formula.of(lambda: float(np.finfo(FLOAT32).min), 0)
ZERO = Formula.of(lambda: 0.0, 0)
POWER = Formula.of(lambda score, peak: apply("exp", score - peak), 2)
PRODUCT = Formula.of(Term.__mul__, 2)
_QUOTIENT = Formula.of(Term.__truediv__, 2)
_RECIPROCAL = Formula.of(lambda total: 1.0 / total, 1)
_WITH_SINK = Formula.of(lambda total, sink, peak: total + apply("exp", sink - peak), 3)


class Sums(NamedTuple):
    """What the keys so far have given for each query."""

    peak: Name
    total: Name
    mixed: Name


class AttentionDraft(Draft):
    def __init__(
        self, op: ops.Attention, placement: Placement, parts: int = 1, part_role: ir.Role = "rows"
    ) -> None:
        super().__init__(placement)
        self.op, self.views = op, placement.views
        self._parameters = placement.graph.parameters
        *self.batch_sizes, self._queries, self._width = self.views[op.out].shape
        self._keys, self._depth = self.views[op.k].shape[-2:]
        self.part = [self.axis(PARTS, parts, part_role)] if parts > 1 else []
        self.batch = self.numbered_axes("b", self.batch_sizes, "rows")
        self.query = self.axis("m", self._queries, "rows")
        self.value = self.axis("e", self._width, "whole")
        self.rows = [*self.part, *self.batch, self.query]
        self.widening: list[ir.Stage] = []  # which makes k and v of a narrow cache

    def share_keys(self) -> None:
        """Lets the cores of a cluster differ along an axis on which they need the same keys."""
        k, v = (self.views[name].shape[:-2] for name in (self.op.k, self.op.v))
        sizes = zip(self.batch, self.batch_sizes, k, v, strict=True)
        heads = [axis for axis, size, *own in sizes if size > 1 and own == [1, 1]]
        has_band = self.op.lookahead is not None or self.op.lookbehind is not None
        if heads or not has_band:
            axis = heads[-1] if heads else self.query
            self.axes[axis] = replace(self.axes[axis], role="columns")

    def add_keys(self, role: ir.Role) -> None:
        """A sum visits only those in the band."""
        self.key = self.axis("s", self._keys, role)
        self.depth = self.value if self._values_are_keys else self.axis("d", self._depth, "whole")
        if role == "sum":
            self.axes[self.key] = _visited(self.axes[self.key], self.op, Variable(self.query))

    @property
    def _values_are_keys(self) -> bool:
        """Then one tile serves both products, as in latent attention."""
        op, rank = self.op, len(self.batch_sizes)
        keys = (canonical(self.views[name]) for name in (op.k, *op.k_scales))
        values = (self.views[name] for name in (op.v, *op.v_scales))
        turned = (canonical(arranged(own, [*range(rank), rank + 1, rank])) for own in values)
        return op.k_widen == op.v_widen and list(keys) == list(turned)

    @cached_property
    def q(self) -> Name:
        return self.tensor("q", self.views[self.op.q], [*self.batch, self.query, self.depth])

    @cached_property
    def k(self) -> Name:
        op = self.op
        return self._filter("k", [op.k, *op.k_scales], op.k_widen, self.key, self.depth)

    @cached_property
    def v(self) -> Name:
        op = self.op
        if self._values_are_keys:
            return self.k
        return self._filter("v", [op.v, *op.v_scales], op.v_widen, self.value, self.key)

    @cached_property
    def masks(self) -> tuple[Name, ...]:
        dims, names = [*self.batch, self.query, self.key], enumerate(self.op.masks)
        return tuple(self.tensor(f"mask{i}", self.views[name], dims) for i, name in names)

    @property
    def type_of_weights(self) -> DType:
        return self.views[self.op.q if self.op.v_widen else self.op.v].dtype

    def _filter(
        self, name: str, parts: Sequence[Name], widen: Formula | None, *matrix: Name
    ) -> Name:
        views, dims = self.views, [*self.batch, *matrix]
        codes = self.as_in_memory(name, views[parts[0]], dims)
        if widen is None:
            return codes
        numbered = enumerate(parts[1:])
        scales = [self.as_in_memory(f"{name}_scale{i}", views[n], dims) for i, n in numbered]
        followed = self.axes_of([codes])
        order = [dims[axis] for axis in memory_order(views[parts[0]]) if dims[axis] in followed]
        wide = self.buffer(f"wide_{name}", views[self.op.q].dtype, order, memory="wram")
        self.widening.append(ir.Map(wide, (codes, *scales), widen))
        return wide

    def scores_into(self, out: Name, then: Formula | None = None, *extras: Name) -> ir.MatMul:
        """`then` takes each masked score, and the `extras`."""
        epilogue = masked = self.op.scores
        if then:
            epilogue = Formula.of(
                lambda *terms: then(masked(*terms[: masked.arity]), *terms[masked.arity :]),
                masked.arity + len(extras),
            )
        q_zero, k_zero, _, _ = self.op.zeros
        product = ir.MatMul(out, self.q, self.k, self.key, self.depth, x_zero=q_zero, w_zero=k_zero)
        return replace(product, epilogue=epilogue, extras=(*self.masks, *extras))

    def finish(self, sums: Sums) -> list[ir.Stage]:
        op, dims = self.op, [*self.batch, self.query, self.value]
        extras = [self.tensor(f"e{i}", self.views[name], dims) for i, name in enumerate(op.extras)]
        y = self.tensor("y", self.views[op.out], dims)
        stages: list[ir.Stage] = []
        if op.sinks:
            sinks = self.tensor("sinks", self.views[op.sinks], dims)
            stages.append(ir.Map(sums.total, (sums.total, sinks, sums.peak), _WITH_SINK))
        if op.finish != _QUOTIENT:
            return [*stages, ir.Map(y, (sums.mixed, sums.total, *extras), op.finish)]
        # A division takes two passes, so each row has only one.
        stages.append(ir.Map(sums.total, (sums.total,), _RECIPROCAL))
        return [*stages, ir.Map(y, (sums.mixed, sums.total), PRODUCT)]

    @property
    def useful_macs(self) -> Index:
        op = self.op
        pairs = self._queries * self._keys if op.pairs is None else op.pairs
        terms = self._depth + (op.useful_width or self._width)
        return pairs * (math.prod(self.batch_sizes) * terms)

    @property
    def useful_macs_if_fewer(self) -> Index | None:
        """Than a kernel does that takes each product once."""
        wastes_some = self.op.pairs is not None or self.op.useful_width or self.part
        return self.useful_macs if wastes_some else None

    def counted(self, stages: Sequence[ir.Stage], useful_macs: Index | None) -> Launch:
        """The launch, with the parameters that shape it."""
        launch = self.launch(stages, self.op.layer, self.op.ops)
        shaping = tuple(own for own in self._parameters if own.name in launch.kernel.stops_by)
        kernel = replace(launch.kernel, parameters=shaping)
        return replace(launch, kernel=kernel, useful_macs=useful_macs)


def through_blocks_of_keys(
    op: ops.Attention, placement: Placement, shares: bool, parts: int = 1
) -> AttentionDraft:
    """With `shares`, the cores of a cluster may fetch the keys and values together."""
    draft = AttentionDraft(op, placement, parts)
    if shares:
        draft.share_keys()
    draft.add_keys("sum")
    return draft


def _visited(keys: ir.Axis, op: ops.Attention, query: Variable) -> ir.Axis:
    start = None if op.lookbehind is None else query - op.lookbehind
    if op.lookahead is not None:
        return replace(keys, start=start, stop=query + op.lookahead)
    return replace(keys, start=start, stop=op.keys or (None if start is None else keys.size))
