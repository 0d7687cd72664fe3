"""Caches that stay in place on the card, and the attention operators that read them."""

import numpy as np

from lite_mlu.expansions.emitter import Call, Value, Values
from lite_mlu.expansions.latent import absorbed, is_better_absorbed
from lite_mlu.network.decoder import (
    DECODER_ATTENTION,
    JOIN_CODES,
    LATENT_ATTENTION,
    TOKEN_AXIS,
    WIDEN_ROWS,
)
from lite_mlu.planning.bounded.growth import Padded, Ring, Sloped, Visit, rule, shown
from mlu_sim.dtypes import INT32
from mlu_sim.isa.index import Index, combine, maximum

_FEWEST_TO_SKIP = 64  # queries; with fewer, hardly a tile of keys lies ahead of them all
_NOWHERE = np.iinfo(INT32).max  # the place in the text of what a ring has not been given yet


def appended(visit: Visit) -> Values | None:
    """None unless the operator puts the step's tokens after a past."""
    bounds, parts = visit.bounds, visit.given
    joins_two = visit.node.kind in ("Concat", JOIN_CODES) and len(parts) == 2
    if not (joins_two and parts[0] in visit.growths.states):
        return None
    past, new = parts
    is_next = visit.node.attributes["axis"] % past.rank == TOKEN_AXIS and not visit.growth(new)
    if not (is_next and visit.is_on_chip and new.shape[TOKEN_AXIS:][:1] == (bounds.new,)):
        return None
    state, ring = visit.growths.states.pop(past), visit.growth(past)
    at, filled = bounds.past, bounds.past + bounds.new
    if isinstance(ring, Ring):
        at, filled = bounds.slot(ring.window), state.shape[TOKEN_AXIS]
    present = visit.g("lite.Append", state, new, axis=TOKEN_AXIS, at=at, filled=filled)
    growth = ring if isinstance(ring, Ring) else Padded(TOKEN_AXIS, is_zero=True)
    return [visit.marked(present, growth)]


@rule(WIDEN_ROWS)
def widened(visit: Visit) -> Values:
    growth = visit.growth(visit[0])
    shown(growth == visit.growth(visit[1]))
    return visit.result(growth)


@rule(DECODER_ATTENTION)
def attention(visit: Visit) -> Values:
    """It hides keys by their places in the text, so it needs no other mask for the padding."""
    q, k, v, mask = (visit[position] for position in range(4))
    g, bounds, ring = visit.g, visit.bounds, visit.growth(k)
    shown(visit.growth(v) == ring and not visit.growth(q))
    new, window = bounds.new, visit.node.attributes["window"]
    is_causal = visit.node.attributes["is_causal"]
    steps = np.arange(new, dtype=INT32) if is_causal else np.full(new, new - 1, INT32)
    queries = g("Add", visit.growths.past, steps[:, None])
    mask = visit.plain(mask)
    visited: dict[str, Index] = {"keys": bounds.extent}
    if isinstance(ring, Ring):
        keys = _places_in(visit, ring)
        mask = g("Gather", mask, g("Max", keys, 0), axis=1)
        keys = g("Where", g("Less", keys, 0), np.array(_NOWHERE, INT32), keys)
        visited = {"lookahead": window - 1, "lookbehind": 0} if new >= _FEWEST_TO_SKIP else {}
        visited["pairs"] = new * window
    else:
        keys = g.const(np.arange(bounds.capacity, dtype=INT32))
        if is_causal and new >= _FEWEST_TO_SKIP:
            visited = {"lookahead": bounds.extent - new}
        visited["pairs"] = (
            _pairs(bounds.past, new, window) if is_causal else (bounds.past + new) * new
        )
    operands = [q, *map(visit.plain, (k, v)), mask, visit.optional(4), keys, queries]
    settings = {**visit.node.attributes, "is_causal": True, "visited": visited}
    return [g(DECODER_ATTENTION, *operands, **settings)]


@rule(LATENT_ATTENTION)
def latent_attention(visit: Visit) -> Values:
    """Only its absorbed form leaves the cache to attention alone."""
    call = Call(LATENT_ATTENTION, visit.inputs, visit.node.attributes)
    shown(is_better_absorbed(call))
    return [absorbed(visit.g, call)]


def _places_in(visit: Visit, ring: Ring) -> Value:
    """Where in the text the token at each place of the ring stands. It is negative for none."""
    g, past, size = visit.g, visit.growths.past, visit.bounds.places(ring.window)
    places = np.arange(size, dtype=INT32)
    if visit.bounds.new > 1:
        return g("Add", past, places - (ring.window - 1))
    age = g("Mod", g("Add", past, size - places), size, fmod=1)
    return g("Sub", past, age)


def _pairs(past: Index, new: int, window: int | None) -> Index:
    """Of a query and a key that it sees."""
    if window is None:
        return past * new + new * (new + 1) // 2
    short = combine("min", new, maximum(window - past, 0))  # the queries that see the first key
    return short * (past - window) + short * (short + 1) // 2 + new * window


@rule("com.microsoft.GroupQueryAttention")
def group_query_attention(visit: Visit) -> Values:
    """Its lengths say where each item ends, so a longer cache changes nothing."""
    growing = {position: visit.growth(value) for position, value in enumerate(visit.inputs)}
    growing = {position: growth for position, growth in growing.items() if growth}
    shown(visit.is_on_chip and growing.keys() - {5, 9} == {3, 4, 6} and not visit.optional(10))
    shown(growing[3] == growing[4] == Padded(TOKEN_AXIS))
    total = growing[6]
    shown(isinstance(total, Sloped) and total.slopes.item() == 1)
    shown(visit.g.read(visit[6]).item() == visit[3].shape[TOKEN_AXIS] + visit[0].shape[1])
    shown(not any(map(visit.padding, (visit[5], visit.optional(9)))))
    inputs = [
        value and (value if n == 6 else visit.as_data(value))
        for n, value in enumerate(visit.inputs)
    ]
    mixed, *presents = visit.results(inputs)
    return [mixed, *(value and visit.marked(value, Padded(TOKEN_AXIS)) for value in presents)]
