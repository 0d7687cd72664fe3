"""Norms of floats whose squares could overflow or vanish."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mlu_bridges.builder import Builder
from mlu_bridges.graph import Node
from mlu_sim.dtypes import FLOAT32
from mlu_sim.formula import Term, apply


class ScaledNorm(NamedTuple):
    """The norm is unit * length."""

    unit: Node
    length: Node


def scaled_norm(graph: Builder, x: Node, axes: Sequence[int], order: int) -> ScaledNorm:
    """The L1 or L2 norm, measured in units of the largest magnitude."""

    def usable(peak: Term) -> Term:
        return apply("select", (peak > 0) & (peak < math.inf), peak, 1.0)

    def term(x: Term, unit: Term) -> Term:
        share = x / unit
        return share * share if order == 2 else abs(share)

    unit = graph.map(usable, graph.reduce("max", graph.map(abs, x, dtype=FLOAT32), axes))
    total = graph.reduce("add", graph.map(term, x, unit, dtype=FLOAT32), axes)
    return ScaledNorm(unit, graph.map(lambda t: apply("sqrt", t), total) if order == 2 else total)
