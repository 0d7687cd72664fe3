"""The operators of our own mixtures in standard ones, for the host."""

import numpy as np

from lite_mlu.expansions.emitter import Call, Emitter, Value, expands
from lite_mlu.network.decoder import COMBINE, DISPATCH, EXPERT_MATMUL, ROUTER
from mlu_sim.dtypes import FLOAT32, INT32, INT64


@expands(ROUTER)
def router(g: Emitter, op: Call) -> Value:
    x, w = (g("Cast", op[position], to=FLOAT32) for position in range(2))
    return g("MatMul", x, g("Transpose", w))


@expands(DISPATCH)
def dispatch(g: Emitter, op: Call) -> list[Value]:
    op.ignore("experts")
    ids = g("Reshape", g("Cast", op[1], to=INT64), [-1])
    experts, sources = g.many(2, "TopK", ids, ids.shape, largest=0)
    _, places = g.many(2, "TopK", sources, ids.shape, largest=0)
    rows = g("Gather", op[0], g("Div", sources, op[1].shape[1]))
    return [
        rows,
        g("Cast", experts, to=INT32),
        g("Cast", g("Reshape", places, op[1].shape), to=INT32),
    ]


@expands(EXPERT_MATMUL)
def expert_matmul(g: Emitter, op: Call) -> Value:
    op.ignore("per_token")
    x, w = (g("Cast", own, to=FLOAT32) for own in (op[0], g("Gather", op[1], op[2])))
    sums = g("ReduceSum", g("Mul", g("Unsqueeze", x, [1]), w), [2], keepdims=0)
    if bias := op.optional(3):
        sums = g("Add", sums, g("Cast", g("Gather", bias, op[2]), to=FLOAT32))
    return g("CastLike", sums, op[0])


@expands(COMBINE)
def combine(g: Emitter, op: Call) -> Value:
    rows = g("Gather", g("Cast", op[0], to=FLOAT32), op[1])
    terms = g("Mul", rows, g("Unsqueeze", op[2], np.array([2])))
    return g("CastLike", g("ReduceSum", terms, [1], keepdims=0), op[0])
