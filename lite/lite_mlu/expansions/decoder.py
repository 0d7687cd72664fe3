"""The parts of a decoder's layer that depend on how many tokens there are."""

import math

import numpy as np
from onnx import TensorProto

from lite_mlu.expansions.emitter import Call, Emitter, Value, expands
from mlu_bridges.graph.constants import Constant
from mlu_bridges.refusals import valid
from mlu_sim.dtypes import BOOL, FLOAT32, Array


@expands("lite.Rotate")
def rotate(g: Emitter, op: Call) -> Value:
    """x[batch, token, head, width], in which each element pairs with one half a head away."""
    x, cos, sin = op[0], op[1], op[2]
    halves = g("Reshape", x, [*x.shape[:3], 2, x.shape[3] // 2])
    partners = g("Slice", halves, [1], [-3], [3], [-1])
    own, partners = (g("Cast", value, to=TensorProto.FLOAT) for value in (halves, partners))
    crosswise = g("Mul", g("Mul", partners, sin), np.array([[-1], [1]], FLOAT32))
    return g("Reshape", g("CastLike", g("Add", g("Mul", own, cos), crosswise), x), x.shape)


def _visible(queries: int, keys: int, window: int | None) -> Constant:
    def compute() -> Array:
        seen = np.tri(queries, keys, keys - queries, BOOL)
        return seen & ~np.tri(queries, keys, keys - queries - window, BOOL) if window else seen

    recipe = "visible", queries, keys, window
    return Constant.made(recipe, lambda: Constant.deferred(BOOL, (queries, keys), compute))


@expands("lite.CachedAttention")
def cached_attention(g: Emitter, op: Call) -> list[Value]:
    """From q, k and v as [batch, token, head, width], the past keys and values, and the mask."""
    q, k, v = (g("Transpose", op[i], perm=[0, 2, 1, 3]) for i in range(3))
    k, v = g("Concat", op[3], k, axis=2), g("Concat", op[4], v, axis=2)
    batch, heads, queries, width = q.shape
    _, shared, keys, _ = k.shape
    valid(op[5].shape == (batch, keys), f"The attention mask needs the shape {[batch, keys]}.")
    grouped = g("Reshape", q, [batch, shared, heads // shared, queries, width])
    columns = g("Transpose", g("Unsqueeze", k, [2]), perm=[0, 1, 2, 4, 3])
    # A power of two scales exactly, and keeps the sums within float16.
    fraction, exponent = math.frexp(width**-0.5)
    sums = g("MatMul", g("Mul", grouped, 2.0 ** (exponent - 1)), columns)
    scores = g("Mul", g("Cast", sums, to=TensorProto.FLOAT), 2 * fraction)
    kept = g("Cast", g("Reshape", op[5], [batch, 1, 1, 1, keys]), to=TensorProto.BOOL)
    scores = g("Where", kept, scores, np.array(np.finfo(FLOAT32).min))
    visible = _visible(queries, keys, op.get("window"))
    if op.get("is_causal"):
        scores = g("Where", visible, scores, np.array(-np.inf, FLOAT32))
    mixed = g("MatMul", g("CastLike", g("Softmax", scores, axis=-1), v), g("Unsqueeze", v, [2]))
    by_token = g("Transpose", g("Reshape", mixed, q.shape), perm=[0, 2, 1, 3])
    return [g("Reshape", by_token, [batch, queries, heads * width]), k, v]
