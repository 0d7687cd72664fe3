"""Fused operators that onnxruntime's optimizer leaves in the models it saves."""

import numpy as np

from lite_mlu.expansions.emitter import Call, Emitter, Value, expands
from lite_mlu.expansions.idioms import by_its_root_mean_square
from mlu_sim.dtypes import INT32


def _plus(g: Emitter, x: Value, bias: Value | None) -> Value:
    return g("Add", x, bias) if bias else x


@expands("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def gelu(g: Emitter, op: Call) -> Value:
    approximate = "tanh" if op.kind.endswith("FastGelu") else "none"
    return g("Gelu", _plus(g, op[0], op.optional(1)), approximate=approximate)


@expands("com.microsoft.QuickGelu")
def quick_gelu(g: Emitter, op: Call) -> Value:
    return g("Mul", op[0], g("Sigmoid", g("Mul", op[0], op.get("alpha", 1.702))))


@expands("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(g: Emitter, op: Call) -> list[Value | None]:
    total = _plus(g, g("Add", op[0], op[1]), op.optional(4))
    out = g("LayerNormalization", total, op[2], op.optional(3), epsilon=op.get("epsilon", 1e-12))
    return [out, None, None, total]


@expands("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(g: Emitter, op: Call) -> list[Value | None]:
    total = _plus(g, g("Add", op[0], op[1]), op.optional(3))
    normal = by_its_root_mean_square(g, total, [-1], op.get("epsilon", 1e-12))
    return [g("Mul", g("CastLike", normal, total), op[2]), None, None, total]


# The names of each fused activation's settings, in the order in which FusedConv lists them.
_SETTINGS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta")}


@expands("com.microsoft.FusedConv")
def fused_conv(g: Emitter, op: Call) -> Value:
    window = {name: value for name, value in op.attributes.items() if "activation" not in name}
    out = _plus(g, g("Conv", op[0], op[1], op.optional(2), **window), op.optional(3))
    kind, settings = op.get("activation") or "Identity", op.get("activation_params", [])
    if kind == "Clip":
        return g(kind, out, *settings)
    return g(kind, out, **dict(zip(_SETTINGS.get(kind, ()), settings, strict=False)))


@expands("com.microsoft.FusedGemm")
def fused_gemm(g: Emitter, op: Call) -> Value:
    own = {name: value for name, value in op.attributes.items() if "activation" not in name}
    settings = {
        name.removeprefix("activation_"): value
        for name, value in op.attributes.items()
        if name.startswith("activation_")
    }
    return g(op.get("activation") or "Identity", g("Gemm", *op.inputs, **own), **settings)


@expands("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def fused_matmul(g: Emitter, op: Call) -> Value:
    def arranged(x: Value, side: str) -> Value:
        order = list(range(x.rank))
        if op.get(f"transBatch{side}"):  # its rows come first, ahead of the batch
            order = [*order[1:-1], 0, order[-1]]
        if op.get(f"trans{side}"):
            order[-2:] = order[:-3:-1]
        return g("Transpose", x, perm=order)

    return g("Mul", g("MatMul", arranged(op[0], "A"), arranged(op[1], "B")), op.get("alpha", 1.0))


@expands("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(g: Emitter, op: Call) -> list[Value]:
    """Its second result is how many tokens each item has."""
    batch, tokens = op[0].shape
    op.ignore("mask_index_type")  # without a mask there are no tokens to count
    total = g("Add", g("Gather", op[2], op[0]), g("Gather", op[3], op.optional(8) or range(tokens)))
    if segments := op.optional(1):
        total = g("Add", total, g("Gather", op[4], segments))
    out = g("LayerNormalization", total, op[5], op[6], epsilon=op.get("epsilon", 1e-12))
    mask = op.optional(7) or g.const(np.zeros((batch, 1), INT32))
    counted = g("Cast", g("Equal", mask, 1), to=INT32)
    return [out, g("ReduceSum", counted, [1], keepdims=0), total]
