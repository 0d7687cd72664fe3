"""A constant mask that is uniform, or a band, need not be stored. What it hides is skipped."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from mlu_bridges.graph import Broadcast, Map, Reshape, Within
from mlu_bridges.graph.bands import Band
from mlu_bridges.graph.constants import Constant
from mlu_bridges.graph.diagonals import line_of
from mlu_bridges.passes.attention.batches import Framed
from mlu_bridges.passes.attention.hiding import hides, known_score
from mlu_bridges.passes.rewriting import Rewriter
from mlu_sim.dtypes import INT32, Array, is_float
from mlu_sim.formula import Formula, Operand, Term, apply
from mlu_sim.isa.notation import Name

Size: TypeAlias = tuple[int, int]  # how many queries, and keys


class Masked(NamedTuple):
    scores: Formula
    masks: Sequence[Framed]
    band: Band  # outside which no key has any weight
    within: Within | None  # a mask past whose length no key has any


class _Striped(NamedTuple):
    """A mask with one value inside a band, and another outside."""

    band: Band
    inside: float
    outside: float


# All layers of a model have the same mask, and a stored one takes long to go through.
_READINGS = weakref.WeakKeyDictionary[Constant, dict[Size, list[_Striped]]]()


def without_stored_masks(
    scores: Formula, masks: Sequence[Framed], size: Size, graph: Rewriter
) -> Masked:
    scores, masks = _with_makers_inlined(scores, masks, size, graph)
    readings = [_readings(graph, mask.name, size) for mask in masks]
    uniform = [own[0].inside if own and own[0].band.is_open else None for own in readings]
    stripes = [next(iter(own), None) for own in readings]
    skipping = Band()
    for place, reading in ((place, each) for place, own in enumerate(readings) for each in own):
        inside, outside = ([*uniform[:place], v, *uniform[place + 1 :]] for v in reading[1:])
        is_blind = hides(scores, outside) and known_score(scores, inside) is None
        if is_blind and skipping.is_open and reading.band.seen(*size).all():
            stripes[place], skipping = reading, reading.band

    within = None
    for place, mask in enumerate(masks):
        source = graph.producers.get(mask.name)
        if isinstance(source, Within) and hides(
            scores, [*uniform[:place], False, *uniform[place + 1 :]]
        ):
            within = source if skipping.is_open else None

    kept = [mask for mask, stripe in zip(masks, stripes, strict=True) if not stripe]
    if any(stripe and not stripe.band.is_open for stripe in stripes):
        queries, keys = (np.arange(count, dtype=INT32) for count in size)
        kept += [Framed(graph.const(own), masks[0].frame) for own in (keys[None], queries[:, None])]

    def computed(sums: Term, *given: Term) -> Term:
        stored = iter(given)

        def value(stripe: _Striped | None) -> Operand:
            if not stripe:
                return next(stored)
            if stripe.band.is_open:
                return stripe.inside
            is_inside = stripe.band.holds(*given[-2:])
            if stripe.inside is True:
                return is_inside
            return apply("select", is_inside, stripe.inside, stripe.outside)

        return scores(sums, *map(value, stripes))

    return Masked(Formula.of(computed, 1 + len(kept)), kept, skipping, within)


def _with_makers_inlined(
    scores: Formula, masks: Sequence[Framed], size: Size, graph: Rewriter
) -> tuple[Formula, Sequence[Framed]]:
    """A map that joins a band with another mask, such as one of padding, becomes part of them."""
    for place, mask in enumerate(masks):
        maker = _maker_of(mask.name, graph)
        readings = (_readings(graph, name, size) for name in maker.inputs) if maker else ()
        if maker and any(own and not own[0].band.is_open for own in readings):
            inputs = [Framed(name, mask.frame) for name in maker.inputs]
            others = [*masks[:place], *masks[place + 1 :]]
            inlined = _inlined(scores, place, maker, graph)
            return _with_makers_inlined(inlined, [*others, *inputs], size, graph)
    return scores, masks


def _maker_of(name: Name, graph: Rewriter) -> Map | None:
    while isinstance(op := graph.producers.get(name), Broadcast | Reshape):
        x, out = graph.nodes[op.x], graph.nodes[op.out]
        if isinstance(op, Reshape) and (1,) * (out.rank - x.rank) + x.shape != out.shape:
            return None
        name = op.x
    return op if isinstance(op, Map) and isinstance(op.function, Formula) else None


def _inlined(scores: Formula, place: int, maker: Map, graph: Rewriter) -> Formula:
    """The maker's inputs come last, and the mask at `place` is gone."""
    function, count = maker.function, scores.arity - 2
    assert isinstance(function, Formula)

    def inlined(sums: Term, *given: Term) -> Term:
        made = function(*given[count:]).cast(graph.nodes[maker.out].dtype)
        return scores(sums, *given[:place], made, *given[place:count])

    return Formula.of(inlined, 1 + count + function.arity)


def _readings(graph: Rewriter, name: Name, size: Size) -> list[_Striped]:
    constant = graph.nodes[name].constant
    if constant is None:
        return []
    known = _READINGS.setdefault(constant, {})
    if size not in known:
        line = line_of(constant, *size)
        known[size] = [] if line is None else _stripes_of(line, queries=size[0])
    return known[size]


def _stripes_of(line: Array, queries: int) -> list[_Striped]:
    """With two values side by side, either may be the band."""
    bits = line.view(f"u{line.itemsize}")
    changes = np.flatnonzero(bits[1:] != bits[:-1])
    edges = (changes - (queries - 1)).tolist()  # key less query, on the last diagonal before
    values = [_number(line[place]) for place in (0, *changes[:2] + 1)]
    match edges:
        case []:
            return [_Striped(Band(), values[0], values[0])]
        case [edge]:
            lower, upper = values
            return [
                _Striped(Band(edge), lower, upper),
                _Striped(Band(None, -edge - 1), upper, lower),
            ]
        case [first, last] if bits[0] == bits[-1]:
            return [_Striped(Band(last, -first - 1), values[1], values[0])]
    return []


def _number(value: Array) -> float:
    number: float = float(value) if is_float(value.dtype) else value.item()
    return number
