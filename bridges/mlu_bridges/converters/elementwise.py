"""Arithmetic, comparisons and logic, with broadcasting."""

import functools
from collections.abc import Callable

from mlu_bridges.builder import Builder, scalar
from mlu_bridges.converters.integers import whole_power
from mlu_bridges.graph import Node
from mlu_bridges.registry import Op, bridge, require, valid
from mlu_bridges.weights import scaling
from mlu_sim.conversion import Axpy
from mlu_sim.dtypes import BOOL, E8M0, FLOAT8S, FLOATS, INT64, is_float
from mlu_sim.formula import Operand, Term, apply, register_of

_STEPS = {
    **{
        name: name.lower()
        for name in ("Add", "Sub", "Mul", "Div", "Min", "Max", "And", "Or", "Xor")
    },
    **{name: name.lower() for name in ("Neg", "Abs", "Sqrt", "Exp", "Log", "Erf", "Sin", "Cos")},
    **{name: name.lower() for name in ("Floor", "Ceil", "Round")},
}
_ON_WEIGHTS = {"Sub": scaling.shifted, "Mul": scaling.scaled}
_TESTS: dict[str, Callable[..., Term]] = {
    "Equal": lambda a, b: apply("eq", a, b),
    "Less": lambda a, b: apply("lt", a, b),
    "LessOrEqual": lambda a, b: apply("le", a, b),
    "Greater": lambda a, b: apply("lt", b, a),
    "GreaterOrEqual": lambda a, b: apply("le", b, a),
    "Not": lambda a: ~a,
    "IsNaN": lambda a: ~a.equals(a),
}


def _same_type(nodes: list[Node]) -> None:
    types = sorted({node.dtype.name for node in nodes})
    valid(len(types) == 1, f"The inputs have different types: {' and '.join(types)}.")


@bridge("Neg", "Abs", "Sqrt", "Exp", "Log", "Erf", "Sin", "Cos", "Floor", "Ceil", "Round")
def unary(graph: Builder, op: Op) -> Node:
    return graph.map(lambda x: apply(_STEPS[op.type], x), op[0])


@bridge("Add", "Sub", "Mul", "Div", "Min", "Max", "And", "Or", "Xor")
def arithmetic(graph: Builder, op: Op) -> Node:
    _same_type(op.given)
    constants = [node.constant for node in op.given if node.constant]
    if (
        op.type in _ON_WEIGHTS
        and len(constants) == 2
        and (weights := _ON_WEIGHTS[op.type](*constants))
    ):
        return graph.const(weights)
    step = functools.partial(apply, _STEPS[op.type])
    return functools.reduce(lambda a, b: graph.map(step, a, b), op.given)


@bridge("Sum", "Mean")
def total(graph: Builder, op: Op) -> Node:
    """Only the result is rounded to the inputs' type. Shares of a mean cannot overflow."""
    _same_type(op.given)
    terms = op.given
    wide = register_of(op[0].dtype)
    if op.type == "Mean":
        terms = [graph.map(lambda x: x / len(op.given), term, dtype=wide) for term in terms]
    result = functools.reduce(lambda a, b: graph.map(Term.__add__, a, b, dtype=wide), terms)
    return graph.cast(result, op[0].dtype)


@bridge(*_TESTS)
def test(graph: Builder, op: Op) -> Node:
    _same_type(op.given)
    return graph.map(_TESTS[op.type], *op.given, dtype=BOOL)


@bridge("Where")
def where(graph: Builder, op: Op) -> Node:
    _same_type([op[1], op[2]])
    return graph.where(op[0], op[1], op[2])


@bridge("Reciprocal")
def reciprocal(graph: Builder, op: Op) -> Node:
    return graph.map(lambda x: 1.0 / x, op[0])


@bridge("Sign")
def sign(graph: Builder, op: Op) -> Node:
    return graph.map(lambda x: apply("select", x > 0, 1, apply("select", x < 0, -1, x)), op[0])


@bridge("Mod")
def mod(graph: Builder, op: Op) -> Node:
    def remainder(a: Operand, b: Operand) -> Term:
        rest = apply("rem", a, b)
        if op.get("fmod"):
            return rest
        return apply("select", ~rest.equals(0) & ((rest < 0) ^ (b < 0)), rest + b, rest)

    return graph.map(remainder, op[0], op[1])


def _small_exponent(op: Op) -> int | None:
    exponent = scalar(op[1])
    return int(exponent) if exponent in (1, 2, 3, 4) and op[0].rank >= op[1].rank else None


def _power_of_an_integer(base: Term, exponent: Term) -> Term:
    """Exact for a whole exponent. Past 63, only 0, 1 and -1 have powers that fit."""
    whole = exponent.cast(INT64)
    is_small = (whole >= 0) & (whole < 64)
    exact = whole_power(base, apply("select", is_small, whole, 62 + (whole & 1)))
    exact = apply("select", (whole < 0) & (abs(base) > 1), 0, exact)
    return apply("select", whole.equals(exponent), exact, apply("pow", base, exponent).cast(INT64))


@bridge("Pow")
def power(graph: Builder, op: Op) -> Node:
    if exponent := _small_exponent(op):
        return graph.map(lambda x: functools.reduce(Term.__mul__, [x] * exponent), op[0])
    if is_float(op[0].dtype):
        return graph.map(lambda x, y: apply("pow", x, y), op[0], op[1])
    return graph.map(lambda x, y: _power_of_an_integer(x, y).cast(op[0].dtype), op[0], op[1])


@bridge("Cast", "CastLike")
def cast(graph: Builder, op: Op) -> Node:
    x = op[0]
    dtype = op.get("to") if op.type == "Cast" else op[1].dtype
    saturates = op.get("saturate", 1) and dtype in FLOAT8S
    op.ignore("round_mode")  # it is for that type alone
    require(dtype != E8M0, "The result must not be float8e8m0.", "Here it is.")
    if x.constant and dtype in FLOATS and (weights := scaling.as_floats(x.constant, dtype)):
        return graph.const(weights)
    if saturates and x.dtype != dtype:
        return graph.map(lambda value: value.saturate(dtype), x, dtype=dtype)
    return graph.cast(x, dtype)


@bridge("lite.Axpy")
def axpy(graph: Builder, op: Op) -> Node:
    """alpha * x + y."""
    require(is_float(op[0].dtype), "The inputs must be floats.", f"Here one is {op[0].dtype}.")
    return graph.apply(Axpy(op.get("alpha", 1.0)), [op[0], op[1]], op[0].dtype)
