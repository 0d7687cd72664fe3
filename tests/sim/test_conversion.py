"""convert and axpy against an exact model in Python's integers and fractions."""

import itertools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlu_sim import Error
from support.programs import run_instruction

# Bits of precision, and the exponents of the smallest and of the largest normal number.
FLOATS = {"float32": (24, -126, 127), "float16": (11, -14, 15), "bfloat16": (8, -126, 127)}
TYPES = [*FLOATS, "int32", "int16", "int8", "uint8"]
FACTORS = st.floats(-512, 512, width=32) | st.sampled_from([1.0, 0.5, -0.25, 3.0])


def dtype_of(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def nearest(value, name="float32"):
    """The nearest number of a format, with ties to even and saturation."""
    if name not in FLOATS:
        return min(max(round(value), np.iinfo(name).min), np.iinfo(name).max)
    bits, least, greatest = FLOATS[name]
    exponent = value.numerator.bit_length() - value.denominator.bit_length()
    exponent -= abs(value) < Fraction(2) ** exponent
    step, top = (
        Fraction(2) ** (max(exponent, least) - bits + 1),
        (2 - Fraction(2) ** (1 - bits)) * 2**greatest,
    )
    return min(max(round(value / step) * step, -top), top)


def exact(array):
    return [Fraction(float(v)) if array.dtype.name in FLOATS else Fraction(int(v)) for v in array]


def arrays(name, bound=2**40):
    if name in FLOATS:
        bound = min(bound, 65504) if name == "float16" else bound
        values = st.floats(-bound, bound, width=32) | st.integers(-80, 80).map(lambda n: n / 2)
    else:
        values = st.integers(max(np.iinfo(name).min, -bound), min(np.iinfo(name).max, bound))
    return st.lists(values, min_size=19, max_size=19).map(
        lambda v: np.array(v).astype(dtype_of(name))
    )


@pytest.mark.parametrize(("source", "target"), list(itertools.product(TYPES, TYPES)))
@settings(max_examples=8)
@given(data=st.data(), alpha=FACTORS, beta=st.sampled_from([0.0, 0.0, -0.75]))
def test_convert_between_every_pair_of_types(source, target, data, alpha, beta):
    bound = 64 if target == "float16" else 2**40
    x, old = data.draw(arrays(source, bound)), data.draw(arrays(target, bound))
    inputs = [x, old] if beta else [x]
    operands = "[{1}, {2}]" if beta else "[{1}]"
    got = run_instruction(
        f"convert {{0}}, {operands}, alpha={alpha}, beta={beta}", dtype_of(target), *inputs
    )
    if source not in FLOATS and target not in FLOATS and (alpha, beta) == (1, 0):
        sums = exact(x)
    else:
        terms = zip(exact(x), exact(old), strict=True)
        sums = [
            nearest(nearest(nearest(a) * Fraction(alpha)) + nearest(nearest(b) * Fraction(beta)))
            for a, b in terms
        ]
    assert exact(got) == [nearest(value, target) for value in sums]


@settings(max_examples=60)
@given(
    arrays("float32", 300),
    FACTORS.filter(lambda a: abs(a) > 0.01),
    st.booleans(),
    st.booleans(),
    st.data(),
)
def test_quantizing_options(x, alpha, divide, away, data):
    in_zero, shift, out_zero = (data.draw(st.sampled_from([0, n])) for n in (3, 0.5, -7))
    options = f"{in_zero=}, {shift=}, {out_zero=}, {divide=}, {away=}, low=-100, high=127".lower()
    got = run_instruction(f"convert {{0}}, [{{1}}], alpha={alpha}, {options}", np.int8, x)

    def model(value):
        value = nearest(value - in_zero)
        value = nearest(
            nearest(value / Fraction(alpha) if divide else value * Fraction(alpha))
            + Fraction(shift)
        )
        rounded = (
            math.copysign(math.floor(abs(value) + Fraction(1, 2)), value) if away else round(value)
        )
        return min(max(rounded + out_zero, -100), 127)

    assert got.tolist() == list(map(model, exact(x)))


@pytest.mark.parametrize("name", ["float32", "bfloat16"])
@settings(max_examples=30)
@given(data=st.data(), alpha=FACTORS)
def test_axpy(name, data, alpha):
    x, y = data.draw(arrays(name)), data.draw(arrays(name))
    got = run_instruction(f"axpy {{0}}, [{{1}}, {{2}}], alpha={alpha}", dtype_of(name), x, y)
    terms = zip(exact(x), exact(y), strict=True)
    assert exact(got) == [
        nearest(nearest(nearest(a * Fraction(alpha)) + b), name) for a, b in terms
    ]


def test_integers_do_not_pass_through_float():
    x = np.array([2**24 + 1, -(2**31), 2**31 - 1], np.int32)
    assert run_instruction("convert {0}, [{1}]", np.int32, x).tolist() == x.tolist()


def test_float_to_int32_saturates_and_never_wraps():
    x = np.array([2**31, -3e9, np.inf, -np.inf, np.nan], np.float32)
    top = 2**31 - 1
    assert run_instruction("convert {0}, [{1}]", np.int32, x).tolist() == [
        top,
        -top - 1,
        top,
        -top - 1,
        0,
    ]


def test_without_beta_the_old_value_is_not_read():
    x, old = np.ones(3, np.float32), np.full(3, np.nan, np.float32)
    in_place = "convert {2}, [{1}], alpha=2\nconvert {0}, [{2}]"
    assert run_instruction(in_place, np.float32, x, old).tolist() == [2, 2, 2]


def test_float16_overflow_is_reported():
    with pytest.raises(Error, match="'k' overflows float16"):
        run_instruction("convert {0}, [{1}]", np.float16, np.float32([1, 7e4]))
