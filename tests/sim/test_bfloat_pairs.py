"""A host that multiplies bfloat16 in pairs gives what one instruction at a time gives."""

import numpy as np
import pytest

from mlu_sim.execution import Executable
from mlu_sim.execution.native import bfloat_pairs, jit
from mlu_sim.execution.native.code import FLOAT, splat
from mlu_sim.execution.native.processor import Processor
from mlu_sim.reference.machine import run_plainly
from mlu_sim.verifier import verify
from support.graphs import SMALL_CORES, Net, only, program_of, whole

STRIPS_OF_FILTERS = {"dram.kind": "hbm2"}


def add_as_the_instruction_does(code, x, w, total):
    def flushed(value):
        is_subnormal = code.compare(code.intrinsic("fabs", value), "<", 2.0**-126)
        return code.select(is_subnormal, splat(FLOAT, 0), value)

    for half in (lambda own: code.and_(own, -1 << 16), lambda own: code.shl(own, 16)):
        factors = (flushed(code.reinterpret(half(own), FLOAT)) for own in (x, w))
        total = flushed(code.intrinsic("fmuladd", *factors, flushed(total)))
    return total


@pytest.fixture(scope="module", params=["this host", "any host"])
def host(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "any host":
            digest = jit._generator_digest() + b"with the instruction written out"
            patch.setattr(jit, "_addresses", {})
            patch.setattr(jit, "_generator_digest", lambda: digest)
            patch.setattr(bfloat_pairs, "add_in_one_step", add_as_the_instruction_does)
            patch.setattr(Processor, "multiplies_bfloat16", True)
            patch.setattr(Processor, "has_wide_vectors", True)
        yield


def product(x, w, is_fed=False):
    net = Net()
    net.MatMul(net.input(x), net.input(w) if is_fed else w)
    return net


def convolution(x, w):
    net = Net()
    net.Conv(net.input(x), w, pads=[1] * 4)
    return net


def assert_as_the_reference(net, packs_ahead=True, chip=None):
    program = program_of(net, precision="bfloat16", overrides=chip)
    got = only(Executable(verify(program), packs_ahead).run(net.feeds))
    np.testing.assert_array_equal(got, only(run_plainly(program, net.feeds)))
    return got


NETS = {
    "constant": product(whole(41, 150), whole(150, 83)),
    "fed": product(whole(2, 37, 70), whole(2, 70, 45), is_fed=True),
    "one pair": product(whole(50, 2), whole(2, 20)),
    "a term over": product(whole(41, 75), whole(75, 20)),
    "convolution": convolution(whole(2, 22, 7, 7), whole(19, 22, 3, 3)),
    "one pair at each tap": convolution(whole(1, 2, 9, 9), whole(5, 2, 3, 3)),
}


@pytest.mark.usefixtures("host")
@pytest.mark.parametrize("chip", [None, SMALL_CORES, STRIPS_OF_FILTERS], ids=str)
@pytest.mark.parametrize("packs_ahead", [True, False])
@pytest.mark.parametrize("name", NETS)
def test_sums_are_those_of_the_reference(name, packs_ahead, chip):
    assert_as_the_reference(NETS[name], packs_ahead, chip=chip)


@pytest.mark.usefixtures("host")
@pytest.mark.parametrize("packs_ahead", [True, False])
@pytest.mark.parametrize("powers", [(-130, 100), (100, -130), (-65, -65), (-56, -56)], ids=str)
@pytest.mark.parametrize("term", [0, 37, 149])
def test_no_subnormal_operand_or_sum_is_lost(term, powers, packs_ahead):
    x, w = whole(41, 150), whole(150, 83)
    x[33], w[:, 80] = 0, 0
    x[33, term], w[term, 80] = (2.0**power for power in powers)
    x[:33, term] = x[34:, term] = w[term, :80] = w[term, 81:] = 0
    got = assert_as_the_reference(product(x, w), packs_ahead)
    assert got[33, 80] == 2.0 ** sum(powers)


@pytest.mark.usefixtures("host")
def test_an_infinity_beside_an_odd_row_stays_out_of_it():
    x = whole(41, 75)
    x[20, 0] = np.inf
    got = assert_as_the_reference(product(x, whole(75, 20)))
    assert np.isfinite(np.delete(got, 20, axis=0)).all()
