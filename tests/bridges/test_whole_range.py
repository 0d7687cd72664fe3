"""Each formula over all that float32 holds, against float64 or exact arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest

import lite_mlu
from support.graphs import Net, floats, only

SIZES = np.concatenate([np.geomspace(1e-36, 3e38, 3000), np.linspace(0, 110, 3000)])
EVERYTHING = np.concatenate([-SIZES, SIZES]).astype(np.float32)


def run(kind, *inputs, opset=21, **attributes):
    net = Net(opset)
    getattr(net, kind)(
        *(net.input(x) if isinstance(x, np.ndarray) else x for x in inputs), **attributes
    )
    result = lite_mlu.load(net.model()).run(net.feeds)
    assert not result.report.host_ops
    return only(result.outputs)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


FUNCTIONS = [
    ("Softplus", {}, lambda x: np.logaddexp(0, x)),
    ("Mish", {}, lambda x: x * np.tanh(np.logaddexp(0, x))),
    ("Sigmoid", {}, sigmoid),
    ("Swish", {"opset": 24}, lambda x: x * sigmoid(x)),
    ("Elu", {"alpha": 0.5}, lambda x: np.where(x < 0, np.expm1(x) / 2, x)),
    ("Selu", {"alpha": 2.0, "gamma": 0.5}, lambda x: np.where(x < 0, np.expm1(x), x / 2)),
    ("Celu", {"alpha": 2.0}, lambda x: np.where(x < 0, np.expm1(x / 2) * 2, x)),
    ("Gelu", {}, lambda x: x / 2 * np.vectorize(math.erfc)(-x / 2**0.5)),
    (
        "Gelu",
        {"approximate": "tanh"},
        lambda x: x * sigmoid((8 / math.pi) ** 0.5 * (x + 0.044715 * x**3)),
    ),
    ("Softsign", {}, lambda x: x / (1 + np.abs(x))),
    ("HardSwish", {}, lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
    ("Erf", {}, np.vectorize(math.erf)),
    *(
        (name, {}, getattr(np, name.lower()))
        for name in ("Tanh", "Exp", "Log", "Sin", "Cos", "Sqrt")
    ),
    ("Reciprocal", {}, np.reciprocal),
]


@pytest.mark.parametrize(("kind", "attributes", "exact"), FUNCTIONS)
def test_functions_keep_their_tails(kind, attributes, exact):
    with np.errstate(all="ignore"):
        want = exact(EVERYTHING.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(run(kind, EVERYTHING, **attributes), want, rtol=3e-5, atol=1e-36)


@pytest.mark.parametrize("size", [1e-38, 1e-25, 0, 1, 1e25, 4e37])
def test_norms_neither_overflow_nor_vanish(size):
    x = np.float32([[3, -4], [1, 0], [5, 5]]) * np.float32(size)
    exact = x.astype(np.float64)
    want = np.linalg.norm(exact, axis=1)
    np.testing.assert_allclose(run("ReduceL2", x, [1], keepdims=0), want, rtol=1e-6)
    for order in (1, 2):
        want = exact / np.linalg.norm(exact, order, 1, keepdims=True).clip(1e-300)
        np.testing.assert_allclose(run("LpNormalization", x, p=order), want, rtol=1e-6)


def test_integer_norms_and_means_are_exact():
    x = np.random.default_rng(0).integers(-(2**30), 2**30, (300, 3), np.int32)
    x >>= np.arange(300, dtype=np.int32)[:, None] % 31
    x[:3] = [30000, 40000, 0], [0, 0, 0], [2**31 - 1, 0, 0]
    rows = x.tolist()
    assert run("ReduceL2", x, [1], keepdims=0).tolist() == [
        math.isqrt(sum(n * n for n in row)) for row in rows
    ]
    assert run("ReduceMean", np.int32([2**31 - 1] * 3), keepdims=0) == 2**31 - 1


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_mean_of_the_largest_values(dtype):
    top = np.full(3, np.finfo(dtype).max, dtype)
    np.testing.assert_array_equal(run("Mean", top, top), top)


def test_a_float16_sum_is_rounded_once():
    top = np.float16([60000])
    assert run("Sum", top, top, -top) == top


def test_the_remainder_of_large_floats():
    want = np.fmod(EVERYTHING.astype(np.float64), float(np.float32(0.7)))
    np.testing.assert_array_equal(run("Mod", EVERYTHING, 0.7, fmod=1), want)


ROUNDINGS = {
    "round_prefer_floor": lambda at: math.ceil(at - Fraction(1, 2)),
    "round_prefer_ceil": lambda at: math.floor(at + Fraction(1, 2)),
    "floor": math.floor,
    "ceil": math.ceil,
}


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("mode", ["half_pixel", "asymmetric"])
@pytest.mark.parametrize(("before", "after"), [(20, 26), (14, 46), (26, 22), (10, 11), (99, 33)])
def test_nearest_pixels_at_ties(before, after, mode, rounding):
    shift = Fraction(mode == "half_pixel", 2)
    positions = ((i + shift) * before / after - shift for i in range(after))
    want = [min(max(ROUNDINGS[rounding](at), 0), before - 1) for at in positions]
    x = np.arange(before, dtype=np.float32)
    settings = {"coordinate_transformation_mode": mode, "nearest_mode": rounding}
    assert run("Resize", x, None, None, [after], **settings).tolist() == want
    assert run("Resize", x, None, (np.float32(after / before),), **settings).tolist() == want


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes"),
    [
        ("Pad", [[0] * 7 + [2**33]], {"mode": "edge"}),
        ("ConvTranspose", [floats(1, 1, 1, 1)], {"strides": [100_000] * 2}),
        ("AveragePool", [], {"kernel_shape": [2**33, 1], "pads": [2**33 - 1, 0] * 2}),
        ("Resize", [None, None, [2**33]], {"axes": [3]}),
    ],
)
def test_a_result_past_the_limit_is_refused_before_any_work(kind, inputs, attributes):
    with pytest.raises(lite_mlu.Error, match="the limit for one tensor"):
        run(kind, floats(1, 1, 4, 4), *inputs, **attributes)
