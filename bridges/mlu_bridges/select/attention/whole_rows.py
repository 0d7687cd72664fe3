"""Attention in integers. Its weights are rounded, which takes the total of their whole row."""

from dataclasses import replace

from mlu_bridges import graph as ops
from mlu_bridges.kernel import ir
from mlu_bridges.kernel.launch import Launch
from mlu_bridges.memory.placement import Placement
from mlu_bridges.select.attention.draft import POWER, AttentionDraft, Sums
from mlu_sim.dtypes import FLOAT32, sum_type
from mlu_sim.formula import Formula, Term, apply

_EXP = Formula.of(lambda score: apply("exp", score), 1)
_LOWERED = Formula.of(Term.__sub__, 2)


def whole_rows(op: ops.Attention, placement: Placement, scores_twice: bool) -> Launch:
    """With `scores_twice`, a second product subtracts the peak, in the vector unit's place."""
    draft = AttentionDraft(op, placement)
    draft.add_keys("whole")
    rows, s, e = draft.rows, draft.key, draft.value
    rounding = op.rounding
    codes = rounding and rounding.steps[-1].dtype
    assert rounding and codes
    scores = powers = draft.buffer("scores", FLOAT32, [*rows, s])  # in place, for taller tiles
    peak, factor = (draft.buffer(name, FLOAT32, rows) for name in ("peak", "factor"))
    weights = draft.buffer("weights", codes, [*rows, s])
    mixed = draft.buffer("mixed", sum_type(codes, draft.views[op.v].dtype), [*rows, e])
    q_zero, k_zero, weights_zero, v_zero = op.zeros
    match = replace(draft.scores_into(scores), x_zero=q_zero, w_zero=k_zero)
    raising: list[ir.Stage] = [ir.Map(powers, (scores, peak), POWER)]
    if scores_twice:
        again = replace(draft.scores_into(scores, _LOWERED, peak), x_zero=q_zero, w_zero=k_zero)
        raising = [again, ir.Map(powers, (scores,), _EXP)]
    stages = [
        match,
        ir.Reduce(peak, (scores,), "max"),
        *raising,
        ir.Reduce(factor, (powers,), "add", epilogue=Formula.of(lambda total: op.gain / total, 1)),
        ir.Map(weights, (powers, factor), Formula.of(lambda x, by: rounding(x * by), 2)),
        ir.MatMul(mixed, weights, draft.v, e, s, x_zero=weights_zero, w_zero=v_zero),
        *draft.finish(Sums(peak, factor, mixed)),
    ]
    return draft.counted(stages, draft.useful_macs if scores_twice or draft.wastes_macs else None)
