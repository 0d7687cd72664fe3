"""Reductions, searches and running sums."""

from lite_mlu.expansions.emitter import Emitter, Value
from lite_mlu.expansions.idioms import with_an_axis
from lite_mlu.expansions.paddle.importer import PaddleCall, imports
from mlu_sim.dtypes import BOOL, INT32, INT64

_REDUCTIONS = {
    **{f"reduce_{name}": name.capitalize() for name in ("sum", "mean", "max", "min", "prod")},
    "reduce_any": "Max",
    "reduce_all": "Min",
    "mean": "Mean",
}


@imports(*_REDUCTIONS)
def reduce(g: Emitter, op: PaddleCall) -> Value:
    x = op["X"]
    axes = op.ints("dim", "AxisTensorList", "AxisTensor")
    if op.get("reduce_all", False) or not x.rank:
        axes = []
    op.ignore("in_dtype")
    if op.type in ("reduce_any", "reduce_all"):
        x = g("Cast", x, to=BOOL)
    widens = op.type == "reduce_sum" and x.dtype in (BOOL, INT32)
    dtype = op.dtype("out_dtype", INT64 if widens else x.dtype)
    x = g("Cast", x, to=dtype)
    keeps = int(op.get("keep_dim", False))
    if dtype.kind in "iu" and dtype.itemsize < INT32.itemsize:  # ONNX does not sum these
        x = g("Cast", x, to=INT32)
    return g("Cast", g(f"Reduce{_REDUCTIONS[op.type]}", x, axes or None, keepdims=keeps), to=dtype)


@imports("arg_max", "arg_min")
def arg_extreme(g: Emitter, op: PaddleCall) -> Value:
    x = op["X"]
    axis = op.number("axis", -1)
    keeps = int(op.get("keepdims", False))
    kind = "ArgMax" if op.type == "arg_max" else "ArgMin"
    if op.get("flatten", False):
        found = g("Reshape", g(kind, g("Reshape", x, [-1]), keepdims=0), [1] * x.rank * keeps)
    else:
        found = g(kind, with_an_axis(g, x), axis=axis, keepdims=keeps)
    return g("Cast", found, to=op.dtype("dtype", INT64))


def _ranked(g: Emitter, op: PaddleCall, k: int | None, largest: bool) -> dict[str, Value]:
    """The best k along the axis, or all. Equal elements keep their order."""
    x = with_an_axis(g, op["X"])
    axis = op.get("axis", -1)
    count = x.shape[axis] if k is None else k
    found = g.many(2, "TopK", x, [count], axis=axis, largest=int(largest))
    if not op["X"].rank:
        found = [g("Reshape", part, []) for part in found]
    return dict(zip(("Out", "Indices"), found, strict=True))


@imports("top_k", "top_k_v2")
def top_k(g: Emitter, op: PaddleCall) -> dict[str, Value]:
    op.ignore("sorted")  # without it, any order will do
    return _ranked(g, op, op.number("k", 1, "K"), op.get("largest", True))


@imports("argsort")
def argsort(g: Emitter, op: PaddleCall) -> dict[str, Value]:
    op.ignore("stable")
    return _ranked(g, op, None, op.get("descending", False))


@imports("cumsum", on_host=True)
def cumsum(g: Emitter, op: PaddleCall) -> Value:
    x = op["X"]
    flattens = op.get("flatten", False)
    flags = {name: int(op.get(name, False)) for name in ("exclusive", "reverse")}
    rows = g("Reshape", x, [-1]) if flattens else with_an_axis(g, x)
    sums = g("CumSum", rows, g("Reshape", [op.number("axis", -1)], []), **flags)
    return sums if x.rank or flattens else g("Reshape", sums, [])
