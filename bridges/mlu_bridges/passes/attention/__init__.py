"""Finds attention among fused operators, however it was written, and makes it one operator."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from mlu_bridges.attention_room import has_room, has_room_for_whole_rows
from mlu_bridges.graph import Attention, Graph, MatMul, Operator, Reshape, Transpose
from mlu_bridges.passes.attention.batches import Batch, Framed, unexpanded
from mlu_bridges.passes.attention.masks import Masked, without_stored_masks
from mlu_bridges.passes.attention.pattern import Pattern, pattern_ending_in
from mlu_bridges.passes.attention.rounding import Rounding, without_zero_point
from mlu_bridges.passes.rewriting import Rewriter, rewrite
from mlu_sim.chip import Chip
from mlu_sim.formula import Formula, Term
from mlu_sim.isa.index import Index
from mlu_sim.isa.notation import Name


def fuse_attention(graph: Graph, chip: Chip) -> Graph:
    users = graph.users()

    def rule(rewriter: Rewriter, op: Operator) -> Sequence[Operator] | None:
        found = pattern_ending_in(op, rewriter) if isinstance(op, MatMul) else None
        if found and _is_private(found, users) and _fits(found, rewriter, chip):
            return _fused(found, rewriter)
        return None

    return rewrite(graph, rule)


def _is_private(found: Pattern, users: Mapping[Name, set[Name | None]]) -> bool:
    """Whether nothing else needs the scores or the weights."""
    members = {op.out for op in found.operators}
    return all(users[name] <= members for name in members - {found.mix.out})


def _fits(found: Pattern, graph: Rewriter, chip: Chip) -> bool:
    k, v = graph.nodes[found.match.w], graph.nodes[found.mix.w]
    if found.rounding:
        queries = graph.nodes[found.match.out].shape[-2]
        return has_room_for_whole_rows(chip, k, v, queries, len(found.masks))
    return has_room(chip, k, v, len(found.masks) + len(found.extras))


def _fused(found: Pattern, graph: Rewriter) -> list[Operator] | None:
    match, mix = found.match, found.mix
    matched, mixed = (graph.nodes[op.out].shape[:-2] for op in (match, mix))
    q = unexpanded(Framed(match.x, matched), graph, may_scale=True)
    k = unexpanded(Framed(match.w, matched), graph, may_scale=True)
    v = unexpanded(Framed(mix.w, mixed), graph, may_scale=False)
    frames = [graph.nodes[op.out].shape[:-2] for op in found.operators]
    batch = Batch.common_to([*frames, *(own.tensor.frame for own in (q, k, v))])
    if batch is None:
        return None
    scale = q.scale * k.scale

    def scaled(sums: Term, *masks: Term) -> Term:
        return found.scores(sums if scale == 1 else sums * scale, *masks)

    out = graph.nodes[mix.out]
    size = out.shape[-2], graph.nodes[match.w].shape[-2]
    masked = without_stored_masks(Formula.of(scaled, found.scores.arity), found.masks, size, graph)
    aliases: list[Operator] = []

    def lined_up(operand: Framed, swapped: bool = False) -> Name:
        node = graph.nodes[operand.name]
        shape = batch.refined(node.shape, operand.frame)
        name = node.name
        if shape != node.shape:
            aliases.append(
                Reshape(name := graph.tensor(node.dtype, shape), node.name, **mix.origin)
            )
        if swapped:
            order = (*range(len(shape) - 2), len(shape) - 1, len(shape) - 2)
            turned = graph.tensor(node.dtype, tuple(shape[axis] for axis in order))
            aliases.append(Transpose(turned, name, order, **mix.origin))
        return aliases[-1].out if swapped else name

    attention = Attention(
        graph.tensor(out.dtype, batch.refined(out.shape, mixed)),
        q=lined_up(q.tensor, q.swapped),
        k=lined_up(k.tensor, k.swapped),
        v=lined_up(v.tensor, v.swapped),
        scores=masked.scores,
        masks=tuple(map(lined_up, masked.masks)),
        finish=found.finish,
        extras=tuple(map(lined_up, found.extras)),
        lookahead=masked.band.ahead,
        lookbehind=masked.band.behind,
        keys=masked.within.extent if masked.within else None,
        pairs=_pairs(masked, *size),
        layer=match.layer,
        ops=tuple(dict.fromkeys(type_ for op in found.operators for type_ in op.ops)),
    )
    if found.rounding:
        attention = _in_integers(attention, found.rounding, match, mix)
    return [*aliases, attention, Reshape(mix.out, attention.out, **attention.origin)]


def _in_integers(attention: Attention, rounding: Rounding, match: MatMul, mix: MatMul) -> Attention:
    given = match.x_zero, match.w_zero, mix.x_zero, mix.w_zero
    q_zero, k_zero, weights_zero, v_zero = (zero for zero in given if isinstance(zero, int))
    if plainer := without_zero_point(rounding, weights_zero):
        rounding, weights_zero = plainer, 0
    return replace(
        attention,
        rounding=rounding.formula,
        gain=rounding.gain,
        zeros=(q_zero, k_zero, weights_zero, v_zero),
        lookahead=None,  # whole rows skip nothing
        lookbehind=None,
        keys=None,
        pairs=None,
    )


def _pairs(masked: Masked, queries: int, keys: int) -> Index | None:
    if masked.within:
        return masked.within.length * queries
    return None if masked.band.is_open else int(masked.band.seen(queries, keys).sum())
