"""Fused operators that onnxruntime's optimizer leaves in the models it saves."""

from onnx import TensorProto

from lite_mlu.expansions.emitter import Call, Emitter, Value, expands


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
    wide = g("Cast", total, to=TensorProto.FLOAT)
    power = g("ReduceMean", g("Mul", wide, wide), [-1])
    normal = g("Div", wide, g("Sqrt", g("Add", power, op.get("epsilon", 1e-12))))
    return [g("Mul", g("CastLike", normal, total), op[2]), None, None, total]
