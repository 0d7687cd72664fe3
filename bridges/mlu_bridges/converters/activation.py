"""Activation functions."""

import math
from collections.abc import Callable

import numpy as np

from mlu_bridges.builder import Builder
from mlu_bridges.graph import Node
from mlu_bridges.registry import Op, bridge
from mlu_sim.dtypes import FLOAT32
from mlu_sim.formula import Operand, Term, apply


def sigmoid(x: Term) -> Term:
    return 1.0 / (apply("exp", -x) + 1.0)


def _hard_sigmoid(x: Term, alpha: float, beta: float) -> Term:
    return (x * alpha + beta).max(0.0).min(1.0)


def expm1(x: Term) -> Term:
    """exp(x) - 1, without the subtraction that would cancel near 0."""
    return apply("tanh", x * 0.5) * (apply("exp", x) + 1.0)


def log1p(x: Term) -> Term:
    """log(1 + x) for a finite x above -1. What the sum rounds away is added back."""
    rounded = x + 1.0
    return apply("log", rounded) + (x - (rounded - 1.0)) / rounded


def _softplus(x: Term) -> Term:
    return x.max(0.0) + log1p(apply("exp", -abs(x)))


def _below_zero(x: Operand, value: Operand) -> Term:
    return apply("select", x < 0, value, x)


def _elu(x: Term, alpha: float) -> Term:
    return _below_zero(x, expm1(x) * alpha)


def tanh_gelu(x: Term) -> Term:
    return x * sigmoid((x + x * x * x * 0.044715) * math.sqrt(8 / math.pi))


def _gelu(x: Term, op: Op) -> Term:
    """1 + erf and 1 + tanh would cancel in the negative tail."""
    if op.get("approximate") == "tanh":
        return tanh_gelu(x)
    return x * 0.5 * apply("erfc", x * -math.sqrt(0.5))


def _celu(x: Term, op: Op) -> Term:
    alpha: float = op.get("alpha", 1.0)
    return _below_zero(x, expm1(x / alpha) * alpha)


def _shrink(x: Term, op: Op) -> Term:
    bias, edge = op.get("bias", 0.0), op.get("lambd", 0.5)
    return apply("select", x < -edge, x + bias, apply("select", x > edge, x - bias, 0.0))


ACTIVATIONS: dict[str, Callable[[Term, Op], Term]] = {
    "Relu": lambda x, op: x.max(0),
    "LeakyRelu": lambda x, op: _below_zero(x, x * op.get("alpha", 0.01)),
    "ThresholdedRelu": lambda x, op: apply("select", x > op.get("alpha", 1.0), x, 0.0),
    "Elu": lambda x, op: _elu(x, op.get("alpha", 1.0)),
    "Selu": lambda x, op: _elu(x, op.get("alpha", 1.67326319)) * op.get("gamma", 1.05070102),
    "Celu": _celu,
    "Sigmoid": lambda x, op: sigmoid(x),
    "HardSigmoid": lambda x, op: _hard_sigmoid(x, op.get("alpha", 0.2), op.get("beta", 0.5)),
    "Swish": lambda x, op: x * sigmoid(x * op.get("alpha", 1.0)),
    "HardSwish": lambda x, op: x * _hard_sigmoid(x, 1 / 6, 0.5),
    "Tanh": lambda x, op: apply("tanh", x),
    "Softplus": lambda x, op: _softplus(x),
    "Softsign": lambda x, op: x / (abs(x) + 1.0),
    "Mish": lambda x, op: x * apply("tanh", _softplus(x)),
    "Gelu": _gelu,
    "Shrink": _shrink,
}


@bridge(*ACTIVATIONS)
def activation(graph: Builder, op: Op) -> Node:
    return graph.map(lambda x: ACTIVATIONS[op.type](x, op), op[0])


@bridge("PRelu")
def prelu(graph: Builder, op: Op) -> Node:
    return graph.map(lambda x, slope: _below_zero(x, x * slope), op[0], op[1])


@bridge("Clip")
def clip(graph: Builder, op: Op) -> Node:
    x = op[0]
    for position, name, limit in ((1, "min", Term.max), (2, "max", Term.min)):
        if bound := op.optional(position):
            x = graph.map(limit, x, graph.reshape(bound, ()))
        elif name in op.attributes:
            x = graph.map(limit, x, graph.const(np.array(op.get(name), FLOAT32)))
    return x
