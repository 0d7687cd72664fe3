"""Normalizations."""

from typing import Any

import numpy as np

from lite_mlu.expansions.emitter import Emitter, Value
from lite_mlu.expansions.paddle.importer import PaddleCall, imports


def _affine(op: PaddleCall, x: Value, size: int) -> list[Any]:
    defaults = {"Scale": np.ones(size, x.dtype), "Bias": np.zeros(size, x.dtype)}
    return [op.optional(slot) or default for slot, default in defaults.items()]


@imports("batch_norm", "sync_batch_norm")
def batch_norm(g: Emitter, op: PaddleCall) -> dict[str, Value]:
    x = op.channels_first(op["X"])
    statistics = {"MeanOut": op["Mean"], "VarianceOut": op["Variance"]}
    parameters = [*_affine(op, x, x.shape[1]), *statistics.values()]
    out = g("BatchNormalization", x, *parameters, epsilon=op.get("epsilon", 1e-5))
    return {"Y": op.own_layout(out), **statistics}


@imports("instance_norm", "group_norm")
def instance_norm(g: Emitter, op: PaddleCall) -> Value:
    x, epsilon = op.channels_first(op["X"]), op.get("epsilon", 1e-5)
    parameters = _affine(op, x, x.shape[1])
    if op.type == "instance_norm":
        return op.own_layout(g("InstanceNormalization", x, *parameters, epsilon=epsilon))
    return op.own_layout(
        g("GroupNormalization", x, *parameters, epsilon=epsilon, num_groups=op.get("groups"))
    )


@imports("layer_norm")
def layer_norm(g: Emitter, op: PaddleCall) -> Value:
    x, axis = op["X"], op.get("begin_norm_axis", 1)
    shape = x.shape[axis:]
    parameters = (g("Reshape", vector, shape) for vector in _affine(op, x, int(np.prod(shape))))
    return g("LayerNormalization", x, *parameters, axis=axis, epsilon=op.get("epsilon", 1e-5))


@imports("affine_channel")
def affine_channel(g: Emitter, op: PaddleCall) -> Value:
    shape = [-1] + [1] * (0 if op.nhwc else op["X"].rank - 2)
    return g(
        "Add", g("Mul", op["X"], g("Reshape", op["Scale"], shape)), g("Reshape", op["Bias"], shape)
    )


@imports("lrn")
def lrn(g: Emitter, op: PaddleCall) -> Value:
    size = op.get("n", 5)  # ONNX divides alpha by it, and Paddle does not
    settings = {
        "alpha": op.get("alpha", 1e-4) * size,
        "beta": op.get("beta", 0.75),
        "bias": op.get("k", 2.0),
    }
    return op.own_layout(g("LRN", op.channels_first(op["X"]), size=size, **settings))


@imports("norm")
def l2_normalize(g: Emitter, op: PaddleCall) -> dict[str, Value]:
    squares = g("ReduceSumSquare", op["X"], [op.get("axis", 1)])
    norm = g("Sqrt", g("Add", squares, op.get("epsilon", 1e-10)))
    return {"Out": g("Div", op["X"], norm), "Norm": norm}


@imports("p_norm")
def p_norm(g: Emitter, op: PaddleCall) -> Value:
    x, order = g("Abs", op["X"]), op.get("porder", 2.0)
    axes, keeps = (
        None if op.get("asvector") else [op.get("axis", -1)],
        int(op.get("keepdim", False)),
    )
    if np.isinf(order):
        return g("ReduceMax" if order > 0 else "ReduceMin", x, axes, keepdims=keeps)
    if order == 0:
        return g("ReduceSum", g("Sign", x), axes, keepdims=keeps)
    return g("Pow", g("ReduceSum", g("Pow", x, order), axes, keepdims=keeps), 1 / order)
