"""Functions of one element."""

from collections.abc import Callable
from typing import Any, TypeAlias

from lite_mlu.expansions.emitter import Emitter, Value
from lite_mlu.expansions.idioms import round_ties_away
from lite_mlu.expansions.paddle.importer import PaddleCall, imports
from mlu_sim.notation import lookup

Setting: TypeAlias = Callable[[str, Any], Any]  # an attribute, by name and default
Activation: TypeAlias = Callable[[Emitter, Value, Setting], Value]


def _plain(kind: str) -> Activation:
    return lambda g, x, get: g(kind, x)


def _hard_swish(g: Emitter, x: Value, get: Setting) -> Value:
    gate = g("Clip", g("Add", x, get("offset", 3.0)), 0, get("threshold", 6.0))
    return g("Div", g("Mul", x, gate), get("scale", 6.0))


_PLAIN = "relu sigmoid tanh exp log sqrt abs floor ceil sin cos erf reciprocal sign softsign mish"
_ACTIVATIONS: dict[str, Activation] = {
    **{name: _plain(name.capitalize()) for name in _PLAIN.split()},
    **dict.fromkeys(("logical_not", "bitwise_not"), _plain("Not")),
    "relu6": lambda g, x, get: g("Clip", x, 0, get("threshold", 6.0)),
    "leaky_relu": lambda g, x, get: g("LeakyRelu", x, alpha=float(get("alpha", 0.02))),
    "elu": lambda g, x, get: g("Elu", x, alpha=get("alpha", 1.0)),
    "selu": lambda g, x, get: g(
        "Selu", x, alpha=get("alpha", 1.6732632), gamma=get("scale", 1.050701)
    ),
    "hard_sigmoid": lambda g, x, get: g(
        "HardSigmoid", x, alpha=get("slope", 0.2), beta=get("offset", 0.5)
    ),
    "hard_swish": _hard_swish,
    "silu": lambda g, x, get: g("Mul", x, g("Sigmoid", x)),
    "swish": lambda g, x, get: g("Mul", x, g("Sigmoid", g("Mul", x, get("beta", 1.0)))),
    "gelu": lambda g, x, get: g("Gelu", x, approximate="tanh" if get("approximate", 0) else "none"),
    "softplus": lambda g, x, get: g(
        "Div", g("Softplus", g("Mul", x, get("beta", 1))), get("beta", 1)
    ),
    "square": lambda g, x, get: g("Mul", x, x),
    "rsqrt": lambda g, x, get: g("Reciprocal", g("Sqrt", x)),
    "round": lambda g, x, get: round_ties_away(g, x),
}


def activate(g: Emitter, kind: str, x: Value, get: Setting) -> Value:
    return lookup(kind, _ACTIVATIONS, "activation")(g, x, get)


@imports(*_ACTIVATIONS)
def activation(g: Emitter, op: PaddleCall) -> Value:
    return activate(g, op.type, op["X"], op.get)


@imports("prelu")
def prelu(g: Emitter, op: PaddleCall) -> Value:
    x, slope = op["X"], op["Alpha"]
    if op.get("mode") == "element":
        return g("PRelu", x, g("Reshape", slope, x.shape[1:]))
    return g("PRelu", x, g("Reshape", slope, [-1] + [1] * (0 if op.nhwc else x.rank - 2)))


@imports("clip")
def clip(g: Emitter, op: PaddleCall) -> Value:
    low, high = (op.optional(name) or op.optional(name.lower()) for name in ("Min", "Max"))
    bounds = (
        g("Reshape", g("Cast", given, to=op["X"].dtype), []) if given else op.get(name)
        for given, name in ((low, "min"), (high, "max"))
    )
    return g("Clip", op["X"], *bounds)


@imports("pow")
def power(g: Emitter, op: PaddleCall) -> Value:
    return g("Pow", op["X"], op.number("factor", 1, "FactorTensor"))


@imports("softmax", "log_softmax")
def softmax(g: Emitter, op: PaddleCall) -> Value:
    return g("Softmax" if op.type == "softmax" else "LogSoftmax", op["X"], axis=op.get("axis", -1))


@imports("dropout")
def dropout(g: Emitter, op: PaddleCall) -> Value:
    if op.get("dropout_implementation") == "upscale_in_train":
        return op["X"]
    return g("Mul", op["X"], 1 - op.number("dropout_prob", 0.5))
