"""What the converters of attention share: the steps of the scores, and the operator itself."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from mlu_bridges import graph as ops
from mlu_bridges import products
from mlu_bridges.attention_room import has_room
from mlu_bridges.bind import are_coded, as_floats, float_type
from mlu_bridges.builder import Builder
from mlu_bridges.converters.norm import softmax_along
from mlu_bridges.graph import Node
from mlu_bridges.graph.bands import Band
from mlu_bridges.refusals import valid
from mlu_sim.dtypes import FLOAT32, FLOATS, Shape
from mlu_sim.formats import format_of
from mlu_sim.formula import Formula, Term, apply
from mlu_sim.isa.index import Index


@dataclass(frozen=True)
class Scores:
    """What is done to the products of queries and keys. The last fields are those of the node."""

    shape: Shape  # [batch, head, query, key], to which the masks broadcast
    function: Callable[..., Term]
    masks: tuple[Node, ...] = ()
    sinks: Node | None = None  # for each head, a further score whose key has no value
    lookahead: Index | None = None
    lookbehind: int | None = None
    keys: Index | None = None
    pairs: Index | None = None
    useful_width: int | None = None

    @staticmethod
    def of(q: Node, k: Node, scale: float | None) -> Scores:
        factor = scale or q.shape[3] ** -0.5
        return Scores((*q.shape[:3], k.shape[2]), lambda sums: sums * factor)

    def then(self, step: Callable[..., Term], *masks: Node) -> Scores:
        """`step` takes the scores so far, and an element of each mask."""
        earlier, count = self.function, len(self.masks)
        for mask in masks:
            fits = mask.rank <= 4 and all(
                size in (1, whole)
                for size, whole in zip(mask.shape[::-1], self.shape[::-1], strict=False)
            )
            valid(fits, f"A mask {list(mask.shape)} does not fit the scores {list(self.shape)}.")

        def function(sums: Term, *given: Term) -> Term:
            return step(earlier(sums, *given[:count]), *given[count:])

        return replace(self, function=function, masks=self.masks + masks)

    def capped(self, cap: float | None) -> Scores:
        return self.then(lambda score: apply("tanh", score / cap) * cap) if cap else self

    def masked(self, graph: Builder, band: Band, filler: float = -math.inf) -> Scores:
        """With the `filler` outside the band."""
        band = band.within(*self.shape[2:])
        if band.is_open:
            return self

        def step(score: Term, key: Term, query: Term) -> Term:
            return apply("select", band.holds(key, query), score, filler)

        return self.then(step, graph.iota(self.shape, 3), graph.iota(self.shape, 2))

    def skipping(self, band: Band) -> Scores:
        """The caller knows that no key outside the band has any weight."""
        band, seen = band.within(*self.shape[2:]), band.seen(*self.shape[2:])
        if band.is_open or not seen.all():
            return self
        return replace(self, lookahead=band.ahead, lookbehind=band.behind, pairs=int(seen.sum()))


def in_heads(graph: Builder, x: Node, heads: int) -> Node:
    """[batch, head, token, width], which it may be already."""
    if x.rank == 4:
        return x
    valid(x.rank == 3 and heads and x.shape[2] % heads == 0, f"It does not form {heads} heads.")
    split = graph.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))
    return graph.transpose(split, (0, 2, 1, 3))


def by_item(graph: Builder, x: Node, rank: int) -> Node:
    return graph.reshape(x, (x.size, *[1] * (rank - 1)))


def attend(graph: Builder, q: Node, k: Node, v: Node, scores: Scores) -> Node:
    """From [batch, head, token, width] to [batch, query, all heads side by side]."""
    batch, heads, queries, depth = q.shape
    shared, width = k.shape[1], v.shape[3]
    valid(shared and heads % shared == 0, f"{heads} heads cannot share {shared} heads of keys.")
    fits = k.shape[:3] == v.shape[:3] and (k.shape[0], k.shape[3]) == (batch, depth)
    valid(fits, "Its queries, keys and values do not fit one another.")

    def by_shared_head(x: Node) -> Node:
        items, own_heads, *matrix = (1,) * (4 - x.rank) + x.shape
        groups = min(shared, own_heads)
        return graph.reshape(x, (items, groups, own_heads // groups, *matrix))

    q, k, columns = map(by_shared_head, (q, k, graph.transpose(v, (0, 1, 3, 2))))
    sinks = scores.sinks and by_shared_head(graph.reshape(scores.sinks, (scores.sinks.size, 1, 1)))
    scores = replace(scores, masks=tuple(map(by_shared_head, scores.masks)), sinks=sinks)
    mixed = _fused(graph, q, k, columns, scores) or _written_out(graph, q, k, columns, scores)
    by_head = graph.reshape(mixed, (batch, heads, queries, width))
    width = scores.useful_width or width
    by_head = graph.slice(by_head, {3: range(width)})
    return graph.reshape(graph.transpose(by_head, (0, 2, 1, 3)), (batch, queries, heads * width))


def _fused(graph: Builder, q: Node, k: Node, v: Node, scores: Scores) -> Node | None:
    if not (graph.techniques.attention and q.size and k.size and v.size):
        return None
    if not q.dtype == k.dtype == v.dtype in FLOATS or are_coded(graph, q, k):
        return None
    if not graph.chip.rate(format_of(float_type(graph, q.dtype))):
        return None
    queries, keys, values = (factor.node for factor in as_floats(graph, q, k, v))
    if not has_room(graph.chip, keys, values, len(scores.masks)):
        return None
    return graph.add(
        ops.Attention,
        v.dtype,
        (*q.shape[:-1], v.shape[-2]),
        q=queries,
        k=keys,
        v=values,
        scores=Formula.of(scores.function, 1 + len(scores.masks)),
        masks=scores.masks,
        finish=Formula.of(Term.__truediv__, 2),
        extras=(),
        sinks=scores.sinks,
        useful_width=scores.useful_width,
        lookahead=scores.lookahead,
        lookbehind=scores.lookbehind,
        keys=scores.keys,
        pairs=scores.pairs,
    )


def _written_out(graph: Builder, q: Node, k: Node, v: Node, scores: Scores) -> Node:
    sums = products.real_matmul(graph, q, k)
    adjusted = graph.map(scores.function, sums, *scores.masks, dtype=FLOAT32)
    last = adjusted.rank - 1
    if scores.sinks:
        sinks = graph.broadcast(graph.cast(scores.sinks, FLOAT32), (*adjusted.shape[:-1], 1))
        adjusted = graph.concat([adjusted, sinks], last)
    weights = softmax_along(graph, adjusted, [last], v.dtype)
    weights = graph.slice(weights, {last: range(sums.shape[last])})
    return graph.cast(products.real_matmul(graph, weights, v), v.dtype)
