"""Arithmetic on several tensors, reductions and searches."""

import functools

from lite_mlu.expansions.emitter import Emitter, Value
from lite_mlu.expansions.paddle.activations import activate
from lite_mlu.expansions.paddle.importer import PaddleCall, imports
from mlu_sim.dtypes import BOOL, FLOAT32, INT32, INT64, is_float

_ARITHMETIC = ("add", "sub", "mul", "div", "max", "min", "pow")
_BINARY = {
    **{f"elementwise_{name}": name.capitalize() for name in _ARITHMETIC},
    **{f"fusion_elementwise_{name}_activation": name.capitalize() for name in _ARITHMETIC},
    **{f"logical_{name}": name.capitalize() for name in ("and", "or", "xor")},
    **{f"{side}_than": side.capitalize() for side in ("less", "greater")},
    **{f"{side}_equal": f"{side.capitalize()}OrEqual" for side in ("less", "greater")},
    "equal": "Equal",
}


def _lined_up(g: Emitter, op: PaddleCall) -> list[Value]:
    """The operand with fewer axes starts at `axis`, unless that is -1."""
    operands, axis = [op["X"], op["Y"]], op.get("axis", -1)
    rank = max(operand.rank for operand in operands)
    if axis == -1:
        return operands
    return [
        v
        if v.rank == rank
        else g("Reshape", v, [*v.shape, *[1] * rank][: rank - axis], allowzero=1)
        for v in operands
    ]


@imports(*_BINARY)
def binary(g: Emitter, op: PaddleCall) -> Value:
    out = g(_BINARY[op.type], *_lined_up(g, op))
    if op.get("fuse_scale"):
        out = g("Add", g("Mul", out, op.get("scale", 1.0)), op.get("bias", 0.0))
    return activate(g, op.get("act_type"), out, op.get) if op.type.startswith("fusion") else out


@imports("not_equal")
def not_equal(g: Emitter, op: PaddleCall) -> Value:
    return g("Not", g("Equal", *_lined_up(g, op)))


@imports("elementwise_mod", "elementwise_floordiv")
def floor_division(g: Emitter, op: PaddleCall) -> Value:
    x, y = _lined_up(g, op)
    rest = (
        g("Sub", x, g("Mul", g("Floor", g("Div", x, y)), y))
        if is_float(x.dtype)
        else g("Mod", x, y)
    )
    return rest if op.type == "elementwise_mod" else g("Div", g("Sub", x, rest), y)


@imports("where")
def where(g: Emitter, op: PaddleCall) -> Value:
    return g("Where", op["Condition"], op["X"], op["Y"])


@imports("scale")
def scale(g: Emitter, op: PaddleCall) -> Value:
    x, bias, given = (
        op["X"],
        op.get("bias", 0.0),
        op.optional("ScaleTensor") or op.optional("scale"),
    )
    if not op.get("bias_after_scale", True):
        x, bias = g("Add", x, bias), 0
    if given and not given.constant:
        x, factor = g("Mul", x, g("Reshape", g("Cast", given, to=x.dtype), [])), 1
    else:
        factor = op.number("scale", 1.0, "ScaleTensor")
    if bias and is_float(x.dtype):
        x = g("lite.Axpy", x, bias, alpha=factor)
    elif bias or factor != 1:
        x = g("Add", g("Mul", x, factor), bias) if bias else g("Mul", x, factor)
    if kind := op.get("activation_type"):  # fused by Paddle-Lite, whose relu6 calls its top alpha
        x = activate(
            g,
            kind,
            x,
            lambda name, default: op.get("alpha" if name == "threshold" else name, default),
        )
    if op.get("fuse_scaleact"):
        x = g("Add", g("Mul", x, op.get("scale1", 1.0)), op.get("bias1", 0.0))
    return x


@imports("sum")
def add_n(g: Emitter, op: PaddleCall) -> Value:
    kind = "lite.Axpy" if is_float(op["X"].dtype) else "Add"
    return functools.reduce(lambda total, x: g(kind, x, total), op.all("X"))


@imports(
    *(f"reduce_{name}" for name in ("sum", "mean", "max", "min", "prod", "any", "all")), "mean"
)
def reduce(g: Emitter, op: PaddleCall) -> Value:
    x, name = op["X"], op.type.removeprefix("reduce_")
    axes = [] if op.get("reduce_all") else op.numbers("dim")
    if name == "sum":
        x = g("Cast", x, to=op.dtype("out_dtype", INT64 if x.dtype in (BOOL, INT32) else x.dtype))
    kind = {"any": "Max", "all": "Min"}.get(name, name.capitalize())
    return g(f"Reduce{kind}", x, axes or None, keepdims=int(op.get("keep_dim", False)))


@imports("arg_max", "arg_min")
def arg_extreme(g: Emitter, op: PaddleCall) -> Value:
    x, axis, keeps = op["X"], op.number("axis", -1), int(op.get("keepdims", False))
    kind = "ArgMax" if op.type == "arg_max" else "ArgMin"
    if op.get("flatten"):
        found = g("Reshape", g(kind, g("Reshape", x, [-1]), keepdims=0), [1] * x.rank * keeps)
    else:
        found = g(kind, x, axis=axis, keepdims=keeps)
    return g("Cast", found, to=op.dtype("dtype", INT64))


@imports("top_k", "top_k_v2")
def top_k(g: Emitter, op: PaddleCall) -> dict[str, Value]:
    k, largest = int(op.number("k", 1, "K")), int(op.get("largest", True))
    found = g.many(2, "TopK", op["X"], [k], axis=op.get("axis", -1), largest=largest)
    return dict(zip(("Out", "Indices"), found, strict=True))


@imports("argsort")
def argsort(g: Emitter, op: PaddleCall) -> dict[str, Value]:
    x, axis = op["X"], op.get("axis", -1)
    found = g.many(
        2, "TopK", x, [x.shape[axis]], axis=axis, largest=int(op.get("descending", False))
    )
    return dict(zip(("Out", "Indices"), found, strict=True))


@imports("cumsum")
def cumsum(g: Emitter, op: PaddleCall) -> Value:
    x = g("Reshape", op["X"], [-1]) if op.get("flatten") else op["X"]
    flags = {name: int(op.get(name, False)) for name in ("exclusive", "reverse")}
    return g("CumSum", x, g("Reshape", [int(op.number("axis", -1))], []), **flags)


@imports("cast")
def cast(g: Emitter, op: PaddleCall) -> Value:
    return g("Cast", op["X"], to=op.dtype("out_dtype", FLOAT32))
