"""Attention with a state of fixed size, which each token decays, corrects and adds to.

Tensors are [step, batch, state head, query head, token, width]. A step is a token, or a chunk.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mlu_bridges import products
from mlu_bridges.builder import Builder
from mlu_bridges.converters.running import running_totals
from mlu_bridges.graph import Node
from mlu_bridges.loops import scan
from mlu_bridges.registry import Op, bridge, valid
from mlu_sim.dtypes import FLOAT32
from mlu_sim.formula import Term, apply
from mlu_sim.isa.index import ceil_div

_CHUNK = 64  # tokens
_TOKENS, _WIDTH = 4, 5  # axes
_exp = functools.partial(apply, "exp")


class _Sequence(NamedTuple):
    q: Node
    k: Node
    v: Node
    decay: Node  # its logarithm
    beta: Node | None  # without it, values are added and not corrected


class _Result(NamedTuple):
    mixed: Node
    states: Node  # after each step, as [step, batch, state head, 1, key, value]


@bridge("LinearAttention")
def linear_attention(graph: Builder, op: Op) -> list[Node]:
    rule = op.get("update_rule", "gated_delta")
    op.ignore("chunk_size")
    fits = ("gated" in rule, "delta" in rule) == (bool(op.optional(4)), bool(op.optional(5)))
    valid(fits, f"Its decay and its beta do not fit the rule {rule}.")
    batch, tokens, _ = op[0].shape
    q_heads, k_heads = op.get("q_num_heads"), op.get("kv_num_heads")
    heads = op.get("v_num_heads") or k_heads
    valid(min(q_heads, k_heads, heads) > 0, "It has no heads.")
    depth, width = op[1].shape[2] // k_heads, op[2].shape[2] // heads
    shape = (batch, heads, depth, width)
    past = op.optional(3) or graph.broadcast(graph.const(np.zeros((), op[0].dtype)), shape)
    if not tokens:
        empty = (batch, 0, max(q_heads, heads) * width), (batch, 0, *shape[1:])
        nothing, no_states = map(np.zeros, empty, (op[0].dtype, past.dtype))
        return [graph.const(nothing), past, graph.const(no_states)]
    decay = op.optional(4) or graph.const(np.zeros((batch, tokens, heads), FLOAT32))
    by_token = tokens == 1 or op.outputs > 2 or decay.shape[2] > heads
    chunk = 1 if by_token else min(1 << (tokens - 1).bit_length(), _CHUNK)
    arranged = functools.partial(_in_steps, graph, chunk=chunk, heads=heads)
    beta = op.optional(5) and arranged(op[5], op[5].shape[2])
    given = zip((op[0], op[1], op[2], decay), (q_heads, k_heads, heads, heads), strict=True)
    q, k, v, decay = (arranged(x, own_heads) for x, own_heads in given)
    initial = graph.reshape(graph.cast(past, FLOAT32), (1, batch, heads, 1, depth, width))
    mixed, states = (_by_token if by_token else _in_chunks)(
        graph, _Sequence(q, k, v, decay, beta), initial
    )
    scale = op.get("scale") or depth**-0.5
    mixed = graph.map(lambda x: x * scale, mixed, dtype=op[0].dtype)
    rows = graph.transpose(mixed, (1, 0, 4, 2, 3, 5))
    rows = graph.reshape(rows, (batch, mixed.shape[0] * chunk, max(q_heads, heads) * width))
    last = graph.reshape(graph.slice(states, {0: range(states.shape[0])[-1:]}), shape)
    results = [graph.slice(rows, {1: range(tokens)}), graph.cast(last, past.dtype)]
    if op.outputs > 2:
        every = graph.transpose(graph.reshape(states, (tokens, *shape)), (1, 0, 2, 3, 4))
        results.append(graph.cast(every, past.dtype))
    return results


def _in_steps(graph: Builder, x: Node, own_heads: int, chunk: int, heads: int) -> Node:
    """From [batch, token, all heads side by side]. Padding leaves the state as it is."""
    batch, tokens, size = x.shape
    steps, shared = ceil_div(tokens, chunk), min(own_heads, heads)
    fits = size % own_heads == 0 and max(own_heads, heads) % shared == 0
    valid(fits, f"{size} elements do not form {own_heads} heads that fit {heads} states.")
    x = graph.pad(x, [0] * 3, [0, steps * chunk - tokens, 0])
    inner = own_heads // shared, size // own_heads
    x = graph.reshape(x, (batch, steps, chunk, shared, 1, *inner))
    x = graph.broadcast(x, (batch, steps, chunk, shared, heads // shared, *inner))
    return graph.transpose(
        graph.reshape(x, (batch, steps, chunk, heads, *inner)), (1, 0, 3, 4, 2, 5)
    )


def _turned(graph: Builder, x: Node) -> Node:
    return graph.transpose(x, (0, 1, 2, 3, _WIDTH, _TOKENS))


def _by_token(graph: Builder, given: _Sequence, initial: Node) -> _Result:
    """On the vector unit, in float32."""

    def step(state: Node, k: Node, kept: Node, v: Node, beta: Node | None = None) -> Node:
        if beta:
            terms = graph.map(lambda s, kept, k: s * kept * k, state, kept, k)
            known = graph.reduce("add", terms, [_TOKENS])
            v = graph.map(lambda known, v, beta: (v - known) * beta, known, v, beta)
        return graph.map(lambda s, kept, k, v: s * kept + k * v, state, kept, k, v)

    kept = graph.map(_exp, given.decay, dtype=FLOAT32)
    parts = [_turned(graph, given.k), _turned(graph, kept), given.v, *filter(None, [given.beta])]
    states = scan(graph, step, initial, parts, [])
    terms = graph.map(Term.__mul__, states, _turned(graph, given.q))
    return _Result(graph.reduce("add", terms, [_TOKENS]), states)


def _in_chunks(graph: Builder, given: _Sequence, initial: Node) -> _Result:
    """Within a chunk all is products, and only the state goes from one chunk to the next."""
    q, k, v, decay, beta = given
    narrow = functools.partial(graph.map, dtype=q.dtype)
    chunk = k.shape[_TOKENS]
    own, other = (graph.iota((*k.shape[:_TOKENS], chunk, chunk), n) for n in (_TOKENS, _WIDTH))

    def product(x: Node, y: Node) -> Node:
        return products.float_matmul(
            graph, graph.cast(x, q.dtype), _turned(graph, graph.cast(y, q.dtype))
        )

    def matches(x: Node) -> Node:
        """With each key up to its own, by how much of that has not decayed since."""

        def faded(match: Term, late: Term, early: Term, own: Term, other: Term) -> Term:
            return apply("select", other <= own, match * _exp(late - early), 0.0)

        sums = product(x, _turned(graph, k))
        return graph.map(faded, sums, totals, _turned(graph, totals), own, other)

    def corrected(state: Node, values: Node, keys: Node | None = None) -> Node:
        return narrow(Term.__sub__, values, product(keys, state)) if keys else values

    def step(state: Node, kept: Node, late_keys: Node, *parts: Node) -> Node:
        added = product(late_keys, corrected(state, *parts))
        return graph.map(lambda added, state, kept: added + state * kept, added, state, kept)

    totals = running_totals(graph, "add", graph.cast(decay, FLOAT32), _TOKENS, exclusive=False)
    whole = graph.slice(totals, {_TOKENS: range(chunk)[-1:]})
    parts = [v]
    if beta:
        solver = _inverse(graph, graph.map(Term.__mul__, matches(k), beta), product)
        keys = narrow(lambda k, beta, total: k * beta * _exp(total), k, beta, totals)
        scaled = narrow(Term.__mul__, v, beta), keys
        parts = [graph.cast(product(solver, own), q.dtype) for own in scaled]
    late_keys = narrow(lambda k, whole, total: k * _exp(whole - total), k, whole, totals)
    sequences = [graph.map(_exp, whole), _turned(graph, late_keys), *parts]
    states = scan(graph, step, initial, sequences, [])
    before = graph.concat([initial, graph.slice(states, {0: range(states.shape[0] - 1)})], 0)
    earlier = product(narrow(lambda q, total: q * _exp(total), q, totals), before)
    within = product(matches(q), corrected(before, *parts))
    return _Result(graph.map(Term.__add__, within, earlier), states)


def _inverse(graph: Builder, lower: Node, product: Callable[[Node, Node], Node]) -> Node:
    """Of the identity plus what lies below the diagonal, by blocks that double in size.

    A series of powers would take fewer products, but loses all digits where keys repeat.
    """
    rows, columns = np.indices(lower.shape[-2:])

    def joining(size: int) -> Node:
        """The entries that tie two neighbouring blocks of this size together."""
        return graph.const((rows // size == columns // size + 1) & (columns // size % 2 == 0))

    def only(mask: Term, x: Term) -> Term:
        return apply("select", mask, x, 0.0)

    identity = graph.const((rows == columns).astype(FLOAT32))
    inverse = graph.map(lambda one, mask, x: one - only(mask, x), identity, joining(1), lower)
    for size in (1 << level for level in range(1, len(rows).bit_length() - 1)):
        ties = graph.map(only, joining(size), lower, dtype=FLOAT32)
        inverse = graph.map(Term.__sub__, inverse, product(product(inverse, ties), inverse))
    return inverse
