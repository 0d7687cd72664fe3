"""Functions of one element."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from lite_mlu.expansions.emitter import Emitter, Value
from lite_mlu.expansions.idioms import round_ties_away, with_an_axis
from lite_mlu.expansions.paddle.importer import PaddleCall, imports
from lite_mlu.frontends.paddle.program import Dialect
from mlu_sim.dtypes import FLOAT32, is_float, value_range
from mlu_sim.errors import Error
from mlu_sim.isa.notation import lookup

Setting: TypeAlias = Callable[[str, Any], Any]  # an attribute, by name and default
Activation: TypeAlias = Callable[[Emitter, Value, Setting], Value]

PRELU_MODES = ("all", "channel", "element")


def _plain(kind: str) -> Activation:
    return lambda g, x, get: g(kind, x)


def _hard_swish(g: Emitter, x: Value, get: Setting) -> Value:
    gate = g("Clip", g("Add", x, get("offset", 3.0)), 0, get("threshold", 6.0))
    return g("Div", g("Mul", x, gate), get("scale", 6.0))


def _softplus(g: Emitter, x: Value, beta: float, threshold: float) -> Value:
    scaled = g("Mul", x, beta)
    curve = g("Div", g("Softplus", scaled), beta)
    if threshold >= _SOFTPLUS_IS_LINEAR:
        return curve
    return g("Where", g("Greater", scaled, threshold), x, curve)


def _mish(g: Emitter, x: Value, get: Setting) -> Value:
    threshold = get("threshold", 20.0)
    if threshold >= _SOFTPLUS_IS_LINEAR:
        return g("Mish", x)
    return g("Mul", x, g("Tanh", _softplus(g, x, 1.0, threshold)))


def _whole(kind: str) -> Activation:
    return lambda g, x, get: g(kind, x) if is_float(x.dtype) else x


_REAL_OF_INTEGERS = ("exp", "log")
_SOFTPLUS_IS_LINEAR = 17  # in float32
_PLAIN = "relu sigmoid tanh exp log sqrt abs sin cos erf reciprocal sign softsign"
_ACTIVATIONS: dict[str, Activation] = {
    **{name: _plain(name.capitalize()) for name in _PLAIN.split()},
    "floor": _whole("Floor"),
    "ceil": _whole("Ceil"),
    "relu6": lambda g, x, get: g("Clip", x, 0, get("threshold", 6.0)),
    "leaky_relu": lambda g, x, get: g("LeakyRelu", x, alpha=float(get("alpha", 0.02))),
    "elu": lambda g, x, get: g("Elu", x, alpha=float(get("alpha", 1.0))),
    "selu": lambda g, x, get: g(
        "Selu", x, alpha=float(get("alpha", 1.6732632)), gamma=float(get("scale", 1.050701))
    ),
    "hard_sigmoid": lambda g, x, get: g(
        "HardSigmoid", x, alpha=float(get("slope", 0.2)), beta=float(get("offset", 0.5))
    ),
    "hard_swish": _hard_swish,
    "silu": lambda g, x, get: g("Mul", x, g("Sigmoid", x)),
    "swish": lambda g, x, get: g("Mul", x, g("Sigmoid", g("Mul", x, get("beta", 1.0)))),
    "gelu": lambda g, x, get: g(
        "Gelu", x, approximate="tanh" if get("approximate", False) else "none"
    ),
    "softplus": lambda g, x, get: _softplus(g, x, get("beta", 1.0), get("threshold", 20.0)),
    "mish": _mish,
    "square": lambda g, x, get: g("Mul", x, x),
    "rsqrt": lambda g, x, get: g("Reciprocal", g("Sqrt", x)),
}


def activate(g: Emitter, kind: str, x: Value, get: Setting) -> Value:
    return lookup(kind, _ACTIVATIONS, "activation")(g, x, get)


@imports(*_ACTIVATIONS)
def activation(g: Emitter, op: PaddleCall) -> Value:
    x = op["X"]
    if x.dtype.kind == "i" and op.type in _REAL_OF_INTEGERS:
        x = g("Cast", x, to=FLOAT32)
    return activate(g, op.type, x, op.get)


def rounded(g: Emitter, op: PaddleCall, x: Value) -> Value:
    """Ties go away from zero before Paddle 3, and to even since."""
    return g("Round", x) if op.wiring.paddle3 else round_ties_away(g, x)


@imports("round")
def round_(g: Emitter, op: PaddleCall) -> Value:
    x = op["X"]
    decimals = op.get("decimals", 0)
    if not is_float(x.dtype):
        return x
    if not decimals:
        return rounded(g, op, x)
    there, back = ("Mul", "Div") if decimals > 0 else ("Div", "Mul")
    return g(back, rounded(g, op, g(there, x, 10.0 ** abs(decimals))), 10.0 ** abs(decimals))


def prelu(g: Emitter, x: Value, slope: Value, mode: str, nhwc: bool = False) -> Value:
    if mode == "element":
        return g("PRelu", x, g("Reshape", slope, x.shape[1:]))
    if slope.tensor.size == 1:
        return g("PRelu", x, g("Reshape", slope, []))
    return g("PRelu", x, g("Reshape", slope, [-1] + [1] * (0 if nhwc else x.rank - 2)))


@imports("prelu")
def parametric_relu(g: Emitter, op: PaddleCall) -> Value:
    return prelu(g, op["X"], op["Alpha"], op.choice("mode", *PRELU_MODES), op.nhwc)


@imports("clip")
def clip(g: Emitter, op: PaddleCall) -> Value:
    x = op["X"]

    def bound(name: str) -> Value | float | None:
        op.ignore(name)
        if given := op.optional(name.capitalize()) or op.optional(name):
            return g("Reshape", g("Cast", given, to=x.dtype), [])
        low, high = value_range(x.dtype)
        number = op.number(name, math.nan)
        return number if low < number < high else None

    return g("Clip", x, bound("min"), bound("max"))


@imports("pow")
def power(g: Emitter, op: PaddleCall) -> Value:
    return g("Pow", op["X"], op.number("factor", 1.0, "FactorTensor"))


@imports("softmax", "log_softmax")
def softmax(g: Emitter, op: PaddleCall) -> Value:
    x = op["X"]
    kind = "Softmax" if op.type == "softmax" else "LogSoftmax"
    op.ignore("data_format")  # a hint for cuDNN
    return g("Reshape", g(kind, with_an_axis(g, x), axis=op.get("axis", -1)), x.shape, allowzero=1)


@imports("dropout")
def dropout(g: Emitter, op: PaddleCall) -> Value:
    share = op.number("dropout_prob", 0.5)
    if share and op.wiring.dialect is Dialect.PIR and not op.get("is_test", True):
        raise Error("It is in training mode, where it drops at random. Export after eval().")
    modes = "downgrade_in_infer", "downscale_in_infer", "upscale_in_train"
    if op.choice("dropout_implementation", *modes) == "upscale_in_train":
        return op["X"]
    return g("Mul", op["X"], 1 - share)
