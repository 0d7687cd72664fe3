"""Attention with a running softmax: each block of keys rescales what the earlier ones gave."""

from collections.abc import Sequence
from dataclasses import replace

from mlu_bridges import graph as ops
from mlu_bridges.kernel import ir
from mlu_bridges.kernel.launch import Launch
from mlu_bridges.memory.placement import Placement
from mlu_bridges.select.alternatives import PARTS
from mlu_bridges.select.attention.draft import (
    LOWEST,
    POWER,
    PRODUCT,
    ZERO,
    AttentionDraft,
    Sums,
    through_blocks_of_keys,
)
from mlu_sim.dtypes import FLOAT32
from mlu_sim.formula import IDENTITY, Formula
from mlu_sim.isa.index import Expression, Variable, combine
from mlu_sim.isa.operands import View

_RESCALED = Formula.of(lambda block, earlier, shrink: block + earlier * shrink, 3)


def running_softmax(op: ops.Attention, placement: Placement, shares: bool) -> Launch:
    draft = through_blocks_of_keys(op, placement, shares)
    stages, sums = _through_the_keys(draft)
    return draft.counted([*stages, *draft.finish(sums)], draft.useful_macs_if_fewer)


def in_parts(op: ops.Attention, placement: Placement, parts: int, shares: bool) -> list[Launch]:
    """One kernel splits the keys over idle cores, and a second combines what they found."""
    draft = through_blocks_of_keys(op, placement, shares, parts)
    # The parts are of the keys that are filled, so that each has its share at any length.
    keys = draft.axes[draft.key]
    filled = op.keys or keys.size
    if isinstance(op.lookahead, Expression):  # the last query sees them all
        filled = op.lookahead + draft.axes[draft.query].size
    edge = Variable(PARTS) * ((filled + (parts - 1)) // parts)
    draft.axes[draft.key] = replace(keys, start=edge, stop=combine("min", edge, filled))
    draft.axes[PARTS] = replace(draft.axes[PARTS], in_parts=True)
    stages, sums = _through_the_keys(draft)
    *rows, width = placement.views[op.out].shape
    partials = [placement.scratch(FLOAT32, (parts, *rows, own)) for own in (1, 1, width)]
    for tensor, buffer in zip(_as_tensors(draft, partials), sums, strict=True):
        stages.append(ir.Map(tensor, (buffer,), IDENTITY))
    second = AttentionDraft(op, placement, parts, part_role="whole")
    return [draft.counted(stages, draft.useful_macs), _combined(second, partials)]


def _through_the_keys(draft: AttentionDraft) -> tuple[list[ir.Stage], Sums]:
    rows, s, e = draft.rows, draft.key, draft.value
    scores = draft.buffer("scores", FLOAT32, [*rows, s])
    match, v = draft.scores_into(scores), draft.v
    powers = draft.buffer("powers", draft.type_of_weights, [*rows, s])
    new_peak = draft.buffer("new_peak", FLOAT32, rows)
    shrink = draft.buffer("shrink", FLOAT32, rows)
    peak = draft.buffer("peak", FLOAT32, rows, carried=True)
    total = draft.buffer("total", FLOAT32, rows, carried=True)
    mixed = draft.buffer("mixed", FLOAT32, [*rows, e], carried=True)
    stages = [
        ir.Map(peak, (), LOWEST),
        ir.Map(total, (), ZERO),
        ir.Map(mixed, (), ZERO),
        *draft.widening,
        match,
        ir.Reduce(new_peak, (scores,), "max", partial=peak),
        ir.Map(shrink, (peak, new_peak), POWER),
        ir.Map(peak, (new_peak,), IDENTITY),
        ir.Map(powers, (scores, new_peak), POWER),
        ir.Reduce(total, (powers,), "add", epilogue=_RESCALED, extras=(total, shrink)),
        ir.MatMul(mixed, powers, v, columns=e, depth=s, epilogue=_RESCALED, extras=(mixed, shrink)),
    ]
    return stages, Sums(peak, total, mixed)


def _combined(draft: AttentionDraft, partials: Sequence[View]) -> Launch:
    """Each part counts by how far its peak is below the greatest."""
    parts = _as_tensors(draft, partials)
    rows = [*draft.batch, draft.query]
    shares = draft.buffer("shares", FLOAT32, draft.rows)
    sums = Sums(
        draft.buffer("peak", FLOAT32, rows),
        draft.buffer("total", FLOAT32, rows),
        draft.buffer("mixed", FLOAT32, [*rows, draft.value]),
    )
    stages = [
        ir.Reduce(sums.peak, (parts.peak,), "max"),
        ir.Map(shares, (parts.peak, sums.peak), POWER),
        ir.Reduce(sums.total, (parts.total, shares), "add", PRODUCT),
        ir.Reduce(sums.mixed, (parts.mixed, shares), "add", PRODUCT),
        *draft.finish(sums),
    ]
    return draft.counted(stages, None)


def _as_tensors(draft: AttentionDraft, partials: Sequence[View]) -> Sums:
    named = zip(Sums._fields, partials, strict=True)
    return Sums(
        *(draft.tensor(f"{name}s", view, [*draft.rows, draft.value]) for name, view in named)
    )
