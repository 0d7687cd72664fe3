"""Attention in integers. Its weights are rounded, which takes the total of their whole row."""

from mlu_bridges import graph as ops
from mlu_bridges.kernel import ir
from mlu_bridges.kernel.launch import Launch
from mlu_bridges.memory.placement import Placement
from mlu_bridges.select.attention.draft import POWER, AttentionDraft, Sums
from mlu_bridges.select.attention.two_passes import finding_peaks
from mlu_sim.dtypes import FLOAT32, sum_type
from mlu_sim.formula import Formula
from mlu_sim.isa.notation import Name


def whole_rows(op: ops.Attention, placement: Placement, scores_twice: bool) -> Launch:
    """With `scores_twice`, the exponential is the epilogue of a second product."""
    draft, scores = _with_scores(op, placement)
    peak = draft.buffer("peak", FLOAT32, draft.rows)
    finding = [draft.scores_into(scores), ir.Reduce(peak, (scores,), "max")]
    raising: ir.Stage = ir.Map(scores, (scores, peak), POWER)
    if scores_twice:
        raising = draft.scores_into(scores, POWER, peak)
    stages = [*finding, raising, *_mixing(draft, scores, peak)]
    return draft.counted(stages, draft.useful_macs if scores_twice else draft.useful_macs_if_fewer)


def whole_rows_after_peaks(op: ops.Attention, placement: Placement) -> list[Launch]:
    first, peaks = finding_peaks(op, placement, shares=False)
    draft, scores = _with_scores(op, placement)
    peak = draft.tensor("peak", peaks, draft.rows)
    stages = [draft.scores_into(scores, POWER, peak), *_mixing(draft, scores, peak)]
    return [first, draft.counted(stages, draft.useful_macs_if_fewer)]


def _with_scores(op: ops.Attention, placement: Placement) -> tuple[AttentionDraft, Name]:
    """Their powers take their place, which leaves room for taller tiles."""
    draft = AttentionDraft(op, placement)
    draft.add_keys("whole")
    return draft, draft.buffer("scores", FLOAT32, [*draft.rows, draft.key])


def _mixing(draft: AttentionDraft, powers: Name, peak: Name) -> list[ir.Stage]:
    op, rows, s, e = draft.op, draft.rows, draft.key, draft.value
    rounding = op.rounding
    codes = rounding and rounding.steps[-1].dtype
    assert rounding and codes
    factor = draft.buffer("factor", FLOAT32, rows)
    weights = draft.buffer("weights", codes, [*rows, s])
    mixed = draft.buffer("mixed", sum_type(codes, draft.views[op.v].dtype), [*rows, e])
    _, _, weights_zero, v_zero = op.zeros
    return [
        ir.Reduce(factor, (powers,), "add", epilogue=Formula.of(lambda total: op.gain / total, 1)),
        ir.Map(weights, (powers, factor), Formula.of(lambda x, by: rounding(x * by), 2)),
        ir.MatMul(mixed, weights, draft.v, e, s, x_zero=weights_zero, w_zero=v_zero),
        *draft.finish(Sums(peak, factor, mixed)),
    ]
