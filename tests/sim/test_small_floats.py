"""The floats of a byte, on the host's fast path and on the reference machine, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

from mlu_sim import Error
from mlu_sim.execution import Executable
from mlu_sim.isa.text import assemble
from mlu_sim.reference.machine import run_plainly
from mlu_sim.verifier import verify

E4M3, E5M2, E2M1 = CODES = ("float8_e4m3fn", "float8_e5m2", "float4_e2m1fn")
E8M0 = "float8_e8m0fnu"


def mapped(x, dtype, step):
    """The results of both machines."""
    n = x.size
    source, target = f"{x.dtype}[{n}] by [1]", f"{dtype}[{n}] by [1]"
    program = assemble(
        f"""
        input x, "x", {x.dtype}, [{n}]
        output y, "y", {dtype}, [{n}]
        kernel "map", [], cores=1
          load nram[0]:{source}, x[0]:{source} @ [0]
          signal load, "in"
          wait compute, "in"
          map nram[{4 * n}]:{target}, [nram[0]:{source}], {{a -> b = {step}(a)}}
          signal compute, "out"
          wait store, "out"
          store y[0]:{target} @ [0], nram[{4 * n}]:{target}
        end
        """
    )
    return [
        run({"x": x})["y"]
        for run in (Executable(verify(program)).run, lambda x: run_plainly(program, x))
    ]


def every_code(name):
    return np.arange(16 if name == E2M1 else 256, dtype=np.uint8).view(getattr(ml_dtypes, name))


def hard_values(name):
    """Each value, each tie between two, their neighbours, and what lies beyond the range."""
    values = np.unique(every_code(name).astype(np.float32))
    values = values[np.isfinite(values)]
    beyond = values[-1] + (values[-1] - values[-2]) * np.float32([0.49, 0.5, 0.51, 1, 1e9])
    exact = np.concatenate([values, (values[1:] + values[:-1]) / 2, beyond, -beyond])
    near = [np.nextafter(exact, np.float32(end)) for end in (-np.inf, np.inf)]
    noise = np.random.default_rng(0).integers(0, 1 << 32, 4000, np.uint32).view(np.float32)
    return np.concatenate([exact, *near, noise, np.float32([np.inf, -np.inf, np.nan, -0.0, 1e-45])])


def assert_same(got, want):
    got, want = got.astype(np.float32), want.astype(np.float32)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(want[want == 0]))


@pytest.mark.parametrize("name", [*CODES, E8M0])
def test_every_code_is_read_exactly(name):
    for got in mapped(every_code(name), "float32", "copy"):
        assert_same(got, every_code(name))


@pytest.mark.parametrize("name", CODES)
@pytest.mark.parametrize("step", ["cast", "saturate"])
@np.errstate(all="ignore")
def test_values_are_rounded_to_the_nearest_code(name, step):
    x, dtype = hard_values(name), getattr(ml_dtypes, name)
    top = float(ml_dtypes.finfo(dtype).max)
    inside = x.clip(-top, top) if step == "saturate" else x
    inside = np.where(np.isnan(inside), 0, inside) if name == E2M1 else inside
    for got in mapped(x, name, f"{step}.{name}"):
        assert_same(got, inside.astype(dtype))


def test_a_power_of_two_keeps_only_the_exponent():
    x = np.float32([1, 1.99, 2, 0.75, 0, 2.0**-127, 2.0**-126, 3e38, np.inf, np.nan])
    want = np.float32([1, 1, 2, 0.5, 2.0**-127, 2.0**-127, 2.0**-126, 2.0**127, np.nan, np.nan])
    for got in mapped(x, E8M0, "copy"):
        assert_same(got, want)


OPERANDS = (
    f"nram[8192]:float32[2, 3] by [3, 1], nram[0]:{E2M1}[2, 64] by [64, 1], "
    "wram[0]:uint8[3, 16] by [16, 1], w_places=wram[200]:uint8[3, 8] by [8, 1], "
    f"x_scales=nram[200]:{E8M0}[2, 2] by [2, 1], w_scales=wram[100]:{E8M0}[3, 2] by [2, 1]"
)
PRODUCT = f"""
    chip "matrix.rate.mxfp4", 1
    chip "matrix.sparse_speedup", 2
    output y, "y", float32, [1]
    kernel "product", [], cores=1
      map nram[0]:uint8[4096] by [1], [], {{ -> a = copy(0)}}
      map wram[0]:uint8[4096] by [1], [], {{ -> a = copy(0)}}
      matmul {OPERANDS}
    end
"""


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ('speedup", 2', 'speedup", 0', "no mode for 2:4"),
        ('mxfp4", 1', 'mxfp4", 0', "cannot multiply"),
        ("uint8[3, 8]", "uint8[3, 4]", "do not agree"),
        ("uint8[3, 16]", "uint8[3, 32]", "do not agree"),
        ("[2, 2] by", "[2, 1] by", "do not agree"),
        ("w_scales=wram", "w_scales=nram", "belongs in wram"),
        (f"x_scales=nram[200]:{E8M0}[2, 2] by [2, 1],", "", "Both operands have scales"),
    ],
)
def test_the_verifier_checks_packed_operands(right, wrong, message):
    verify(assemble(PRODUCT))
    with pytest.raises(Error, match=message):
        verify(assemble(PRODUCT.replace(right, wrong)))
