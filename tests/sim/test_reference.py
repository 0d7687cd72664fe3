"""Every step of a formula, on every type, natively and on the plain machine."""

import itertools

import numpy as np
import pytest

from mlu_sim.dtypes import STORED, is_float
from mlu_sim.formula import NARROWING, PRIMITIVES, Formula, Ref, Step
from mlu_sim.isa.notation import spell
from mlu_sim.reference.formulas import compute
from support.programs import run_instruction

EDGES = [
    0,
    1,
    -1,
    2,
    -7,
    0.5,
    -0.5,
    1.5,
    2.5,
    0.49999997,
    127.5,
    300,
    -40000,
    2**31,
    -(2**31),
    1e19,
]


def samples(dtype):
    dtype = STORED[dtype]
    if is_float(dtype):
        return np.array([*EDGES, np.inf, -np.inf, np.nan], np.float32).astype(dtype)
    return np.array([int(edge) for edge in EDGES[:-1]] + [-(2**63), 2**63 - 1]).astype(dtype)


def assert_same(step, inputs):
    formula = Formula(len(inputs), (step,))
    with np.errstate(all="ignore"):
        want = compute(formula, inputs)
    operands = ", ".join(f"{{{i + 1}}}" for i in range(len(inputs)))
    text = spell(formula).replace("{", "{{").replace("}", "}}")
    got = run_instruction(f"map {{0}}, [{operands}], {text}", want.dtype, *inputs)
    if is_float(want.dtype):
        np.testing.assert_allclose(got, want, rtol=2e-6, atol=1e-37)
    else:
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("dtype", ["bool", "int32", "int64", "float32"])
@pytest.mark.parametrize("op", [op for op in PRIMITIVES if op not in NARROWING])
def test_steps(op, dtype):
    arity = PRIMITIVES[op].arity
    inputs = [grid.ravel() for grid in np.meshgrid(*[samples(dtype)] * arity)]
    assert_same(Step(op, tuple(map(Ref, range(arity)))), inputs)


@pytest.mark.parametrize(("op", "target"), list(itertools.product(NARROWING, STORED)))
@pytest.mark.parametrize("source", ["int64", "float32"])
def test_narrowing(op, source, target):
    x = samples(source)
    if (op, target) == ("saturate", "float16"):  # which stops the run beyond its range
        x = x[np.abs(x.astype(float)) < 65504]
    assert_same(Step(op, (Ref(0),), STORED[target]), [x])


def test_formulas_that_give_other_values_are_not_equal():
    quotients = [Formula.of(lambda x, by=by: x / by, 1) for by in (0, 0.0, -0.0, np.nan, np.nan)]
    assert len(set(quotients)) == 4
