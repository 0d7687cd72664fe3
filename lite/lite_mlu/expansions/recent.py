"""Operators that the chip converts but the host cannot run, in terms of older ones."""

from lite_mlu.expansions.emitter import Call, Emitter, Value, expands
from lite_mlu.expansions.idioms import accumulated, by_its_root_mean_square
from mlu_bridges.refusals import axis_of


@expands("Expm1")
def expm1(g: Emitter, op: Call) -> Value:
    return g("Mul", g("Tanh", g("Mul", op[0], 0.5)), g("Add", g("Exp", op[0]), 1))


@expands("Log1p")
def log1p(g: Emitter, op: Call) -> Value:
    """The second term makes up for the rounding of 1 + x."""
    x = op[0]
    rounded = g("Add", x, 1)
    logarithm = g("Log", rounded)
    lost = g("Div", g("Sub", x, g("Sub", rounded, 1)), rounded)
    return g("Where", g("IsInf", logarithm), logarithm, g("Add", logarithm, lost))


@expands("CumProd")
def cumprod(g: Emitter, op: Call) -> Value:
    x = op[0]
    axis = axis_of(int(g.read(op[1]).item()), x.rank)
    order = range(x.shape[axis])[:: -1 if op.get("reverse") else 1]
    x = g("Gather", x, order, axis=axis)
    if op.get("exclusive"):
        x = g("Pad", x, [1, -1], 1, [axis])
    (products,) = accumulated(g, [x], axis, lambda earlier, later: [g("Mul", *earlier, *later)])
    return g("Gather", products, order, axis=axis)


@expands("SimplifiedLayerNormalization")
def root_mean_square_norm(g: Emitter, op: Call) -> Value:
    """onnxruntime has this one in ONNX's own domain, where ONNX does not know it."""
    x = op[0]
    op.ignore("stash_type")
    axes = range(axis_of(op.get("axis", -1), x.rank), x.rank)
    normal = by_its_root_mean_square(g, x, axes, op.get("epsilon", 1e-5))
    return g("Mul", g("Cast", normal, to=op[1].dtype), op[1])
