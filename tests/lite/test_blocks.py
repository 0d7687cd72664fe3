"""Layers that repeat are compiled once, and give what they give when they are written out."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto

import lite_mlu
from mlu_bridges.graph.text import parse_graph, print_graph
from mlu_sim.isa.program import Repeat
from mlu_sim.isa.text import assemble, disassemble
from mlu_sim.reference.clock import PlainClock
from mlu_sim.reference.machine import run_plainly
from support.graphs import (
    TINY_CHIP,
    Net,
    assert_close,
    check,
    contrib,
    floats,
    integers,
    only,
    program_of,
)
from support.paddle_programs import Program
from support.programs import written_out

WIDTH = 16


def weights(net, *shape):
    return floats(*shape, seed=len(net.weights)) * shape[0] ** -0.5


def linear(net, x, inputs=WIDTH, outputs=WIDTH):
    return net.Add(net.MatMul(x, weights(net, inputs, outputs)), weights(net, outputs))


def normed(net, x):
    return net.LayerNormalization(x, 1 + weights(net, WIDTH))


def mlp(net, x):
    return linear(net, net.Relu(linear(net, x, outputs=24)), inputs=24)


def attention(net, x, mask=None):
    def heads(*order):
        return net.Transpose(net.Reshape(linear(net, x), [0, 0, 2, 8]), perm=order)

    scores = net.MatMul(heads(0, 2, 1, 3), heads(0, 2, 3, 1))
    scores = scores if mask is None else net.Add(scores, mask(net))
    mixed = net.MatMul(net.Softmax(scores), heads(0, 2, 1, 3))
    return net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, WIDTH])


def encoder(net, x, mask=None):
    x = normed(net, net.Add(x, attention(net, x, mask)))
    return normed(net, net.Add(x, mlp(net, x)))


def residual(net, x):
    return net.Add(x, mlp(net, normed(net, x)))


def four_bits(net, x):
    codes = integers(np.uint8, WIDTH, 1, 8, seed=len(net.weights))
    operands = codes, weights(net, WIDTH) / 4, None, None, weights(net, WIDTH)
    return contrib(net, "MatMulNBits", x, *operands, K=WIDTH, N=WIDTH, block_size=16)


def halves(net, x):
    stored = weights(net, WIDTH, WIDTH).astype(np.float16)
    return net.MatMul(x, net.Cast(stored, to=TensorProto.FLOAT))


def by_rows(net, x):
    rows = net.Reshape(x, [-1, WIDTH])
    for beta in (1.0, 0.5):
        rows = net.Gemm(rows, weights(net, WIDTH, WIDTH), weights(net, WIDTH), beta=beta, transB=1)
    return net.Add(x, net.Reshape(rows, net.Shape(x)))


def causal(net):
    return np.float32(np.where(np.tri(9, dtype=bool), 0, -np.inf))


LAYERS = {
    "encoder": encoder,
    "a copy of the mask each": lambda net, x: encoder(net, x, causal),
    "a mask that each computes": lambda net, x: encoder(net, x, lambda net: net.Neg("mask")),
    "norm first": residual,
    "side by side": lambda net, x: net.Add(net.Add(attention(net, x), mlp(net, x)), x),
    "four bits": lambda net, x: net.Add(x, four_bits(net, net.Tanh(four_bits(net, x)))),
    "narrow floats": lambda net, x: net.Add(x, halves(net, net.Tanh(halves(net, x)))),
    "gemm": by_rows,
    "folded weights": lambda net, x: net.Mul(residual(net, x), net.Add(weights(net, WIDTH), 1.0)),
    "ending in an alias": lambda net, x: net.Transpose(residual(net, x), perm=[1, 0, 2]),
    "a skip from before": lambda net, x: net.Add(residual(net, x), net.Tanh("skip")),
}


def stacked(layer, count=4, shape=(2, 9, WIDTH)):
    net = Net()
    x = net.input(floats(*shape))
    net.input(floats(2, 1, 1, 9), "mask")
    net.input(floats(WIDTH), "skip")
    for _ in range(count):
        x = layer(net, x)
    return net


def turns_in(net, *outputs, **options):
    model = lite_mlu.load(net.model(*outputs), **options)
    builds = model.plan({name: x.shape for name, x in net.feeds.items()}).builds
    return [block.turns for build in builds for block in build.graph.blocks]


@pytest.mark.parametrize("name", LAYERS)
def test_values_and_rows(name):
    net = stacked(LAYERS[name], shape=(9, 9, WIDTH) if "alias" in name else (2, 9, WIDTH))
    report = check(net, tolerance=1e-4).report
    assert turns_in(net) == [4]
    plain = lite_mlu.load(net.model(), without=["blocks"]).run(net.feeds).report
    rows, plain_rows = (
        {row.name: row.macs for row in r.layers if row.macs} for r in (report, plain)
    )
    assert rows == plain_rows and sum(row.cycles for row in report.layers) == report.cycles
    assert all(row.tiles for row in report.layers)


@pytest.mark.parametrize("seed", range(6))
def test_a_program_gives_the_values_and_cycles_of_itself_written_out(seed):
    random = np.random.default_rng(seed)
    layer = LAYERS[random.choice(["encoder", "norm first", "side by side", "four bits", "gemm"])]
    net = stacked(layer, int(random.integers(3, 6)), (2, int(random.integers(2, 12)), WIDTH))
    chip = TINY_CHIP | {"sram_bytes": int(random.choice([1024, 4096, 65536])), "nram_bytes": 4096}
    model = lite_mlu.load(net.model(), overrides=chip)
    (build,) = model.plan({name: x.shape for name, x in net.feeds.items()}).builds
    flat = written_out(build.program)
    assert build.program.stacks and not flat.stacks
    assert build.timing().ends == PlainClock(flat).run()
    assert_close(only(build.run(net.feeds).outputs), only(run_plainly(flat, net.feeds)))


def test_the_texts_parse_back():
    net = stacked(encoder)
    (build,) = lite_mlu.load(net.model()).plans(net.feeds)[0].builds
    valueless = {name: replace(node, constant=None) for name, node in build.graph.nodes.items()}
    assert parse_graph(print_graph(build.graph)) == replace(build.graph, nodes=valueless)
    constants = {name: get() for name, get in build.program.data.items()}
    assert assemble(disassemble(build.program), constants) == build.program


def test_a_deeper_model_has_the_same_kernels():
    shallow, deep = (program_of(stacked(encoder, count)) for count in (3, 11))
    assert len(shallow.kernels) == len(deep.kernels)


def test_two_values_that_change_places():
    net = Net()
    x, y = net.input(floats(5, WIDTH)), net.input(floats(5, WIDTH, seed=1))
    for _ in range(5):
        x, y = net.Identity(y), net.Add(x, mlp(net, y))
    check(net, x, y)
    assert turns_in(net, x, y)


def test_inputs_and_outputs_for_each_layer():
    net = Net()
    x, states = net.input(floats(3, WIDTH)), []
    for number in range(4):
        x = net.Add(residual(net, x), net.input(floats(3, WIDTH, seed=number + 1)))
        states.append(x)
    last = net.Relu(x)
    check(net, *states[::-1], last)
    assert turns_in(net, *states, last) == [4]


def test_an_output_of_a_turn_is_stored_as_soon_as_it_is_made():
    net = Net()
    x, parts = net.input(floats(3, WIDTH)), []
    for _ in range(4):
        x = linear(net, x)
        parts.append(net.Slice(x, np.array([0]), np.array([8]), np.array([1])))
        x = mlp(net, x)
    last = net.Relu(x)
    check(net, *parts, last)
    (repeat,) = (part for part in program_of(net, *parts, last).body if isinstance(part, Repeat))
    assert [kernel.ops[0] for kernel in repeat.body] == ["MatMul", "Slice", "MatMul", "MatMul"]


def test_two_kinds_of_layer_in_turn_and_a_second_block():
    net = stacked(lambda net, x: residual(net, encoder(net, x)), 3)
    x = net.Tanh(net.nodes[-1].output[0])
    for _ in range(4):
        x = by_rows(net, x)
    check(net, tolerance=1e-4)
    assert turns_in(net) == [3, 4]


def differing_scales(net, x):
    return net.Mul(residual(net, x), 1 + len(net.nodes) / 100)


def quantized(net, x):
    for _ in range(2):
        codes = integers(np.int8, WIDTH, WIDTH, seed=len(net.weights))
        x = net.MatMul(x, net.DequantizeLinear(codes, np.abs(weights(net, WIDTH)) / 99))
    return x


def with_a_step_on_the_host(net, x):
    wide = net.Neg(net.Cast(residual(net, x), to=TensorProto.DOUBLE))
    return net.Cast(wide, to=TensorProto.FLOAT)


@pytest.mark.parametrize(
    ("layer", "host"),
    [(differing_scales, ()), (quantized, ()), (with_a_step_on_the_host, ("Cast", "Neg"))],
)
def test_layers_that_cannot_share_a_body_are_written_out(layer, host):
    net = stacked(layer)
    check(net, host=host, tolerance=1e-4)
    assert not turns_in(net)


def test_a_middle_layer_that_is_read_later_is_not_lost():
    net = stacked(residual, 5)
    net.Add(net.nodes[-1].output[0], net.nodes[len(net.nodes) * 3 // 5 - 1].output[0])
    check(net)


def test_a_layer_with_its_own_precision_is_written_out():
    net = stacked(residual)
    (second, *_) = [node.name for node in net.nodes if node.op_type == "MatMul"][2:]
    model = lite_mlu.load(net.model(), layer_precision={second: "float16"})
    formats = [row.format for row in model.run(net.feeds).report.layers if row.macs]
    assert formats == ["float32"] * 2 + ["float16"] + ["float32"] * 5


@pytest.mark.parametrize("narrow", ["int8", "int4"])
def test_each_layers_weights_are_rounded_by_themselves(narrow):
    net = stacked(residual)
    kept, plain = (
        lite_mlu.load(net.model(), weights=narrow, without=without).run(net.feeds).outputs
        for without in ([], ["blocks"])
    )
    assert turns_in(net, weights=narrow) == [4]
    assert_close(only(kept), only(plain))


def test_a_paddle_program(tmp_path):
    program = Program(want := floats(3, WIDTH))
    x = "x"
    for number in range(4):
        y, hidden = x, want
        for step in range(2):
            w = floats(WIDTH, WIDTH, seed=2 * number + step) / 4
            y = program.add("matmul_v2", X=y, Y=w, op_namescope=f"/layer{number}/")
            y, hidden = program.add("tanh", X=y), np.tanh(hidden @ w)
        x, want = program.add("elementwise_add", X=x, Y=y), want + hidden
    model = lite_mlu.load(program.write(tmp_path, x))
    assert_close(only(model.run(program.feeds).outputs), want)
    (build,) = model.plans(program.feeds)[0].builds
    assert [block.turns for block in build.graph.blocks] == [4]
