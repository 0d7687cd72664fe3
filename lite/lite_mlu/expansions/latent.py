"""Attention over a compressed cache, in whichever of its two forms takes fewer MACs."""

from typing import NamedTuple

from lite_mlu.expansions.emitter import Call, Emitter, Value, expands
from lite_mlu.network.decoder import DECODER_ATTENTION, LATENT_ATTENTION


class _Operands(NamedTuple):
    plain: Value  # the part of the queries that is not rotated: [batch, head, token, width]
    rotated: Value
    cache: Value  # [batch, 1, token, the latent and then the rotated key]
    mask: Value
    up: Value  # from a latent to each head's plain key and its value: [head * both, latent]
    key_up: Value  # the same weights, as [head, plain key, latent]
    value_up: Value  # and as [head, value, latent]

    @staticmethod
    def of(op: Call) -> "_Operands":
        return _Operands(*(op[position] for position in range(len(_Operands._fields))))


@expands(LATENT_ATTENTION)
def latent_attention(g: Emitter, op: Call) -> Value:
    return (absorbed if is_better_absorbed(op) else _expanded)(g, op)


def is_better_absorbed(op: Call) -> bool:
    own = _Operands.of(op)
    _, _, queries, plain = own.plain.shape
    _, _, keys, cached = own.cache.shape
    _, value, latent = own.value_up.shape
    pairs = queries * keys - queries * (queries - 1) // 2
    projection = latent * (plain + value)
    as_absorbed = queries * projection + pairs * 2 * cached
    return as_absorbed < keys * projection + pairs * (plain + cached - latent + value)


def absorbed(g: Emitter, op: Call) -> Value:
    """The queries go into the latent space, where all heads share one head of keys and values."""
    own = _Operands.of(op)
    batch, heads, queries, _ = own.plain.shape
    latent = own.up.shape[1]
    rows = g("Reshape", g("Transpose", own.plain, perm=[1, 0, 2, 3]), [heads, batch * queries, -1])
    q = g("Reshape", g("MatMul", rows, own.key_up), [heads, batch, queries, latent])
    q = g("Concat", g("Transpose", q, perm=[1, 0, 2, 3]), own.rotated, axis=3)
    mixed = _attended(g, op, q, own.cache, own.cache, value_width=latent)
    rows = g("Transpose", g("Reshape", mixed, [batch * queries, heads, latent]), perm=[1, 0, 2])
    values = g("MatMul", rows, g("Transpose", own.value_up, perm=[0, 2, 1]))
    return g("Reshape", g("Transpose", values, perm=[1, 0, 2]), [batch, queries, -1])


def _expanded(g: Emitter, op: Call) -> Value:
    """Each head gets keys and values of its own, which are narrower than the latent."""
    own = _Operands.of(op)
    batch, heads, _, plain = own.plain.shape
    _, _, keys, cached = own.cache.shape
    latent = own.up.shape[1]
    latents, rotated = g.many(2, "Split", own.cache, [latent, cached - latent], axis=3)
    both = g("Reshape", g("MatMul", latents, g("Transpose", own.up)), [batch, keys, heads, -1])
    both = g("Transpose", both, perm=[0, 2, 1, 3])
    k, v = g.many(2, "Split", both, [plain, both.shape[3] - plain], axis=3)
    k = g("Concat", k, g("Expand", rotated, [1, heads, 1, 1]), axis=3)
    return _attended(g, op, g("Concat", own.plain, own.rotated, axis=3), k, v)


def _attended(g: Emitter, op: Call, q: Value, k: Value, v: Value, **settings: int) -> Value:
    mask, scale = _Operands.of(op).mask, op.get("scale")
    return g(DECODER_ATTENTION, q, k, v, mask, scale=scale, window=None, is_causal=True, **settings)
