"""Filters that are loaded some kernels before their own."""

import re

import numpy as np
import pytest

import lite_mlu
from mlu_bridges import compile as compiling
from mlu_sim import Error
from mlu_sim.isa.text import assemble, disassemble
from mlu_sim.reference.clock import PlainClock
from mlu_sim.reference.machine import run_plainly
from mlu_sim.timing import measure
from mlu_sim.verifier import verify
from support.graphs import Net, assert_close, floats, only, onnxruntime_outputs, program_of

CHIP = {
    "clusters": 1,
    "cores_per_cluster": 3,
    "matrix.rows": 8,
    "matrix.cols": 8,
    "matrix.rate.float32": 1,
    "vector.bytes_per_cycle": 4,
    "dram.bytes_per_cycle": 4,
    "dram.latency": 10,
}


@pytest.fixture(scope="module")
def net():
    """Layers that leave DRAM idle, then one that needs nothing else."""
    net = Net()
    x = net.input(floats(2, 50))
    for _ in range(6):
        x = net.Softmax(net.MatMul(net.Reshape(x, [50, 2]), floats(2, 2)), axis=0)
    net.MatMul(net.Reshape(x, [2, 50]), floats(50, 43))
    return net


@pytest.fixture(scope="module")
def program(net):
    return program_of(net, overrides=CHIP)


def test_a_filter_arrives_in_slices_while_earlier_layers_run(net, program):
    assert "held=true" in disassemble(program)
    ahead, plain = (
        lite_mlu.load(net.model(), overrides=CHIP, grouping=grouping).run(net.feeds)
        for grouping in (True, False)
    )
    assert ahead.report.cycles < 0.8 * plain.report.cycles
    (expected,) = onnxruntime_outputs(net.model(), net.feeds)
    assert_close(only(ahead.outputs), expected)
    assert_close(only(run_plainly(program, net.feeds)), expected)
    assert measure(verify(program)).ends == PlainClock(program).run()


SLICE = r"(loop ahead(?:.|\n)*?)(load wram\[)(.*)( @ \[)(.*)"


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (r"\1", "not all loaded"),
        (r"\1\g<2>4 + \3\4\5", "misplaces"),
        (r"\1\2\3\g<4>1 + \5", "misplaces"),
        (r"\1\2\3\4\5, fill=1", "overwritten"),
    ],
)
def test_the_verifier_holds_a_program_to_what_it_says_is_held(program, replacement, message):
    constants = {name: get() for name, get in program.data.items()}
    text = re.sub(SLICE, replacement, disassemble(program), count=1)
    with pytest.raises(Error, match=message):
        verify(assemble(text, constants))


def test_two_held_tiles_cannot_lie_in_one_place(program):
    constants = {name: get() for name, get in program.data.items()}
    held = r"(.*load wram.* @ \[)(.*held=true\n)"
    text = re.sub(held, r"\1\2\g<1>1 + \2", disassemble(program), count=1)
    with pytest.raises(Error, match="Two held tiles overlap"):
        verify(assemble(text, constants))


STREAMING = CHIP | {
    "wram_bytes": 16384,
    "vector.bytes_per_cycle": 1024,
    "dram.bytes_per_cycle": 32,
    "sram.latency": 2,
}


def normed_layers(width=144):
    """A short kernel stands before each product."""
    net = Net()
    x = net.input(floats(12, width))
    for layer in range(0, 12, 2):
        x = net.Relu(net.MatMul(net.LpNormalization(x), floats(width, width, seed=layer)))
        x = net.MatMul(net.LpNormalization(x), floats(width, width, seed=layer + 1))
    return net


@pytest.mark.parametrize("without", [["blocks"], []], ids=["written out", "in a block"])
def test_a_first_tile_loads_past_a_short_kernel(without):
    net = normed_layers()
    program = program_of(net, overrides=STREAMING, without=without)
    assert ("repeat block" in disassemble(program)) == (not without)
    assert "held=1 - min(1, " in disassemble(program)
    (expected,) = onnxruntime_outputs(net.model(), net.feeds)
    assert_close(only(run_plainly(program, net.feeds)), expected)
    timing = measure(verify(program))
    assert timing.ends == PlainClock(program).run()
    plain = measure(verify(program_of(net, overrides=STREAMING, without=[*without, "prefetching"])))
    assert timing.cycles < plain.cycles
    assert timing.least_bytes == plain.least_bytes


def test_only_the_tile_that_was_loaded_may_be_held():
    program = program_of(normed_layers(), overrides=STREAMING)
    constants = {name: get() for name, get in program.data.items()}
    text = disassemble(program).replace("held=1 - min(1, ", "held=2 - min(2, ")
    with pytest.raises(Error, match="held tile"):
        verify(assemble(text, constants))


def test_a_product_with_time_to_spare_leaves_dram_to_the_norm_before_it(monkeypatch):
    net = Net()
    normed = net.LayerNormalization(net.input(np.zeros((1, 2048), np.float16)), np.ones(2048, "f2"))
    net.MatMul(normed, np.zeros((2048, 2048), np.float16))

    def estimate():
        return lite_mlu.load(net.model()).estimate({"x": (2000, 2048)})

    late = estimate()
    monkeypatch.setattr(compiling, "with_late_loads", lambda launches, _: launches)
    assert late.cycles < estimate().cycles
    assert late.layers[0].cycles < 1.15 * 2000 * 2048 * 2 / 307.2
