"""One number changed in an emitted program: the verifier refuses it, or both machines agree."""

import random
import re
from collections import Counter

import numpy as np
import pytest

from mlu_sim import Error
from mlu_sim.execution import Executable
from mlu_sim.isa.text import assemble, disassemble
from mlu_sim.reference.machine import run_plainly
from mlu_sim.verifier import verify
from support.graphs import TINY_CHIP, Net, assert_close, floats, integers, program_of

MUTANTS = 120


def whole(*shape):
    """Exact in any order, since a mutant may read a float's last bits as its exponent."""
    return (floats(*shape) * 3).round()


def two_products():
    net = Net()
    net.MatMul(net.Relu(net.Gemm(net.input(whole(9, 16)), whole(16, 24), whole(24))), whole(24, 8))
    return net


def convolution():
    net = Net()
    y = net.Conv(net.input(whole(1, 4, 7, 7)), whole(5, 4, 3, 3), whole(5), pads=[1] * 4)
    net.MaxPool(net.Relu(y), kernel_shape=[3, 3], strides=[2, 2])
    return net


def integer_product():
    net = Net()
    net.MatMulInteger(
        net.input(integers(np.uint8, 13, 150)), integers(np.int8, 150, 7), np.uint8(3)
    )
    return net


def rows():
    net = Net()
    x = net.input(whole(9, 20))
    picked = net.Gather(net.Sub(x, net.ReduceMax(x, [1])), [4, 0, 1, 8])
    net.Concat(picked, net.Neg(picked), axis=1)
    return net


def mutant(text, chance):
    """Whole numbers of the kernels, since a formula's fractions decide no address."""
    start = text.index("\nkernel")
    number = chance.choice(list(re.finditer(r"(?<![\w.])\d+(?![\w.])", text[start:])))
    old = int(number[0])
    new = chance.choice([old + 1, max(old - 1, 0), old * 2, old // 2, old + 4, old + 64, 0, 1])
    return f"{text[: start + number.start()]}{new}{text[start + number.end() :]}"


@pytest.mark.parametrize("net", [two_products(), convolution(), integer_product(), rows()])
def test_a_mutant_is_refused_or_means_one_thing(net, mutants=MUTANTS):
    program = program_of(net, overrides=TINY_CHIP)
    text, constants = disassemble(program), {name: get() for name, get in program.data.items()}
    chance, outcomes = random.Random(0), Counter()
    for _ in range(mutants):
        try:
            verified = verify(assemble(mutant(text, chance), constants))
        except Error:
            outcomes["refused"] += 1
            continue
        outcomes["run"] += 1
        executable = Executable(verified)
        try:
            executable.run({name: x + 1 for name, x in net.feeds.items()})  # leaves no trace
            outputs = executable.run(net.feeds)
        except Error:
            with pytest.raises(Error, match="out of range"):
                run_plainly(verified.program, net.feeds)
            continue
        for name, want in run_plainly(verified.program, net.feeds).items():
            assert_close(outputs[name], want, 1e-4)
    assert min(outcomes["refused"], outcomes["run"]) > mutants / 10
