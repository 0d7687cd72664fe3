"""A decoder's own operators in standard ones, for the host and for an integer precision."""

import numpy as np

from lite_mlu.expansions.emitter import Call, Emitter, Value, expands
from lite_mlu.network.decoder import JOIN_CODES, ROUND_ROWS, WIDEN_ROWS
from mlu_bridges.activations import LEAST_STEP
from mlu_bridges.refusals import valid
from mlu_sim.dtypes import BOOL, FLOAT32, is_float, largest_finite


@expands("lite.Attention")
def attention(g: Emitter, op: Call) -> Value:
    q, k, v = (g("Cast", op[position], to=FLOAT32) for position in range(3))
    batch, heads, queries, width = q.shape
    _, shared, keys, _ = k.shape
    valid(op[3].shape == (batch, keys), f"The attention mask needs the shape {[batch, keys]}.")
    op.ignore("visited")  # separate products skip nothing

    grouped = g("Reshape", q, [batch, shared, heads // shared, queries, width])
    columns = g("Transpose", g("Unsqueeze", k, [2]), perm=[0, 1, 2, 4, 3])
    scores = g("Mul", g("MatMul", grouped, columns), op.get("scale") or width**-0.5)
    if cap := op.get("cap"):
        scores = g("Mul", g("Tanh", g("Div", scores, cap)), cap)
    kept = g("Cast", g("Reshape", op[3], [batch, 1, 1, 1, keys]), to=BOOL)
    scores = g("Where", kept, scores, np.array(np.finfo(FLOAT32).min))
    key_places = op.optional(5) or g.const(np.arange(keys))
    query_places = op.optional(6) or g.const(np.arange(keys - queries, keys)[:, None])
    visible = g("LessOrEqual", key_places, query_places)
    if window := op.get("window"):
        visible = g("And", visible, g("Greater", key_places, g("Sub", query_places, window)))
    if op.get("is_causal"):
        scores = g("Where", visible, scores, np.array(-np.inf, FLOAT32))
    if sinks := op.optional(4):
        sinks = g("Reshape", g("Cast", sinks, to=FLOAT32), [shared, heads // shared, 1, 1])
        scores = g("Concat", scores, g("Expand", sinks, [*scores.shape[:-1], 1]), axis=-1)
    weights = g("Slice", g("Softmax", scores, axis=-1), [0], [keys], [-1])
    width = op.get("value_width") or v.shape[3]
    mixed = g("MatMul", weights, g("Unsqueeze", g("Slice", v, [0], [width], [-1]), [2]))
    by_head = g("Reshape", g("CastLike", mixed, op[2]), [batch, heads, queries, width])
    return g("Reshape", g("Transpose", by_head, perm=[0, 2, 1, 3]), [batch, queries, heads * width])


@expands(ROUND_ROWS)
def round_rows(g: Emitter, op: Call) -> list[Value]:
    x, element = g("Cast", op[0], to=FLOAT32), op.get("to")
    top = largest_finite(element)
    steps = g("Max", g("Div", g("ReduceMax", g("Abs", x), [-1]), top), LEAST_STEP)
    scales = g("Cast", steps, to=op.get("scale_type"))
    codes = g("Clip", g("Div", x, g("Cast", scales, to=FLOAT32)), -top, top)
    return [g("Cast", codes if is_float(element) else g("Round", codes), to=element), scales]


@expands(JOIN_CODES)
def join_codes(g: Emitter, op: Call) -> Value:
    parts = (g("Cast", part, to=FLOAT32) for part in (op[0], op[1]))
    return g("Cast", g("Concat", *parts, axis=op.get("axis")), to=op[0].dtype)


@expands(WIDEN_ROWS)
def widen_rows(g: Emitter, op: Call) -> Value:
    codes, scales = (g("Cast", op[position], to=FLOAT32) for position in range(2))
    return g("Cast", g("Mul", codes, scales), to=op.get("to"))
