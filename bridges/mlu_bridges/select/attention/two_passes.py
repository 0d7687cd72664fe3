"""Attention that computes its scores twice, first only to find each query's greatest.

Once that peak is known, nothing has to be rescaled, and the exponential is a product's epilogue.
The vector unit then works beside the array, where a running softmax has them take turns.
"""

from mlu_bridges import graph as ops
from mlu_bridges.kernel import ir
from mlu_bridges.kernel.launch import Launch
from mlu_bridges.memory.placement import Placement
from mlu_bridges.select.attention.draft import (
    LOWEST,
    POWER,
    ZERO,
    AttentionDraft,
    Sums,
    through_blocks_of_keys,
)
from mlu_sim.dtypes import FLOAT32
from mlu_sim.formula import Formula, apply
from mlu_sim.isa.operands import View

_GREATER = Formula.of(lambda score, best: apply("max", score, best), 2)


def two_passes(op: ops.Attention, placement: Placement, shares: bool) -> list[Launch]:
    first, peaks = finding_peaks(op, placement, shares)
    return [first, _mixing(peaks, through_blocks_of_keys(op, placement, shares))]


def finding_peaks(op: ops.Attention, placement: Placement, shares: bool) -> tuple[Launch, View]:
    """Each place in a block of keys keeps its own greatest, which an epilogue can do."""
    peaks = placement.scratch(FLOAT32, placement.views[op.out].shape[:-1])
    draft = through_blocks_of_keys(op, placement, shares)
    best = draft.buffer("best", FLOAT32, [*draft.rows, draft.key], carried=True)
    match = draft.scores_into(best, _GREATER, best)
    stages = [
        ir.Map(best, (), LOWEST),
        *draft.widening,
        match,
        ir.Reduce(draft.tensor("peak", peaks, draft.rows), (best,), "max"),
    ]
    return draft.counted(stages, useful_macs=0), peaks


def _mixing(peaks: View, draft: AttentionDraft) -> Launch:
    rows, s, e = draft.rows, draft.key, draft.value
    peak = draft.tensor("peak", peaks, rows)
    powers = draft.buffer("powers", draft.type_of_weights, [*rows, s])
    match, v = draft.scores_into(powers, POWER, peak), draft.v
    total = draft.buffer("total", FLOAT32, rows, carried=True)
    mixed = draft.buffer("mixed", FLOAT32, [*rows, e], carried=True)
    stages = [
        ir.Map(total, (), ZERO),
        ir.Map(mixed, (), ZERO),
        *draft.widening,
        match,
        ir.Reduce(total, (powers,), "add", partial=total),
        ir.MatMul(mixed, powers, v, columns=e, depth=s, partial=mixed),
        *draft.finish(Sums(peak, total, mixed)),
    ]
    return draft.counted(stages, draft.useful_macs_if_fewer)
