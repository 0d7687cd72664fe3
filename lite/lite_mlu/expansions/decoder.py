"""A decoder's attention as separate products, for the host and for an integer precision."""

import numpy as np

from lite_mlu.expansions.emitter import Call, Emitter, Value, expands
from mlu_bridges.refusals import valid
from mlu_sim.dtypes import BOOL, FLOAT32


@expands("lite.Attention")
def attention(g: Emitter, op: Call) -> Value:
    q, k, v = (g("Cast", op[position], to=FLOAT32) for position in range(3))
    batch, heads, queries, width = q.shape
    _, shared, keys, _ = k.shape
    valid(op[3].shape == (batch, keys), f"The attention mask needs the shape {[batch, keys]}.")
    op.ignore("visited")  # separate products skip nothing

    grouped = g("Reshape", q, [batch, shared, heads // shared, queries, width])
    columns = g("Transpose", g("Unsqueeze", k, [2]), perm=[0, 1, 2, 4, 3])
    scores = g("Mul", g("MatMul", grouped, columns), width**-0.5)
    kept = g("Cast", g("Reshape", op[3], [batch, 1, 1, 1, keys]), to=BOOL)
    scores = g("Where", kept, scores, np.array(np.finfo(FLOAT32).min))
    key_places = op.optional(4) or g.const(np.arange(keys))
    query_places = op.optional(5) or g.const(np.arange(keys - queries, keys)[:, None])
    visible = g("LessOrEqual", key_places, query_places)
    if window := op.get("window"):
        visible = g("And", visible, g("Greater", key_places, g("Sub", query_places, window)))
    if op.get("is_causal"):
        scores = g("Where", visible, scores, np.array(-np.inf, FLOAT32))
    mixed = g("MatMul", g("Softmax", scores, axis=-1), g("Unsqueeze", v, [2]))
    by_token = g("Transpose", g("Reshape", g("CastLike", mixed, op[2]), q.shape), perm=[0, 2, 1, 3])
    return g("Reshape", by_token, [batch, queries, heads * width])
