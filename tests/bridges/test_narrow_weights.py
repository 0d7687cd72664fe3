"""Weights that travel in fewer bits than they are multiplied in."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import lite_mlu
from support.graphs import Net, assert_close, check, contrib, floats, integers, only, program_of

K, N = 256, 192


def bits_a_weight(report):
    return 8 * report.to_dict()["dram_bytes"] / (K * N)


def nibbles(dtype, *shape):
    return (integers(np.uint8, *shape) // 16 + np.int8(ml_dtypes.iinfo(dtype).min)).astype(dtype)


WEIGHTS = {
    "int8": (lambda n: n.DequantizeLinear(integers(np.int8, K, N), floats(N), axis=1), 8),
    "uint8 by row": (
        lambda n: n.DequantizeLinear(
            integers(np.uint8, K, N), floats(K), integers(np.uint8, K), axis=0
        ),
        8,
    ),
    "int8 blocks": (
        lambda n: n.DequantizeLinear(integers(np.int8, K, N), floats(2, N), axis=0, block_size=128),
        8.25,
    ),
    "int4": (lambda n: n.DequantizeLinear(nibbles(ml_dtypes.int4, K, N), floats(N), axis=1), 4),
    "uint4 blocks with a ragged end": (
        lambda n: n.DequantizeLinear(
            nibbles(ml_dtypes.uint4, K, N),
            floats(6, N),
            nibbles(ml_dtypes.uint4, 6, N),
            axis=0,
            block_size=48,
        ),
        5.5,
    ),
    "float16": (lambda n: n.Cast(floats(K, N).astype(np.float16), to=TensorProto.FLOAT), 16),
    "float8": (lambda n: n.DequantizeLinear(floats(K, N).astype(ml_dtypes.float8_e4m3fn), 0.5), 8),
}


@pytest.mark.parametrize(("weights", "bits"), WEIGHTS.values(), ids=WEIGHTS)
def test_they_cross_dram_as_they_are_stored(weights, bits):
    net = Net()
    net.MatMul(net.input(floats(1, K)), weights(net))
    report = check(net).report
    assert bits <= bits_a_weight(report) < bits + 1.5
    assert report.macs == {"float32": K * N}


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_every_float8_is_widened_exactly(dtype):
    table = np.arange(256, dtype=np.uint8).view(dtype).reshape(16, 16)
    net = Net()
    net.Gather(net.DequantizeLinear(table, 1.0), net.input(np.arange(16)))
    got = only(lite_mlu.load(net.model()).run(net.feeds).outputs)
    np.testing.assert_array_equal(got, table.astype(np.float32))


@pytest.mark.parametrize(("group", "taps"), [(1, 1), (1, 3), (2, 3), (8, 3)])
def test_a_convolution(group, taps):
    net = Net()
    w = net.DequantizeLinear(integers(np.int8, 8, 8 // group, taps, taps), floats(8), axis=0)
    net.Conv(net.input(floats(2, 8, 7, 6)), w, floats(8), group=group)
    check(net)


@pytest.mark.parametrize(
    ("bits", "length", "zeros"),
    [(4, 96, False), (4, 80, True), (8, 64, True), (2, 96, False), (2, 150, True)],
)
def test_onnxruntimes_operators(bits, length, zeros):
    net = Net()
    blocks, per_byte = -(-length // 32), 8 // bits
    codes = integers(np.uint8, 10, blocks, 32 // per_byte)
    zero = integers(np.uint8, 10, -(-blocks // per_byte)) if zeros else None
    sizes = {"bits": bits, "block_size": 32}
    x, scales = net.input(floats(2, 3, length)), floats(10, blocks)
    product = contrib(
        net, "MatMulNBits", x, codes, scales, zero, None, floats(10), K=length, N=10, **sizes
    )
    picks = net.input(np.array([[9, 0], [-3, 4]]))
    rows = contrib(net, "GatherBlockQuantized", codes.reshape(10, -1), picks, scales, zero, **sizes)
    check(net, product, rows)


@pytest.mark.parametrize(("weights", "bits"), [("int8", 8), ("int4", 4.5)])
def test_the_option_rounds_a_float_models_weights(weights, bits):
    net = Net()
    w = floats(K, N)
    net.MatMul(net.input(floats(1, K)), w)
    result = lite_mlu.load(net.model(), weights=weights).run(net.feeds)
    blocks = w.reshape(-1, K if weights == "int8" else 32, N)
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(1, keepdims=True), 1)
    steps = (peaks / -8).astype(np.float16) if weights == "int4" else peaks / 127
    rounded = (np.rint(blocks / steps).clip(max=7 if weights == "int4" else 127) * steps).reshape(
        K, N
    )
    assert_close(only(result.outputs), net.feeds["x"] @ rounded)
    assert bits <= bits_a_weight(result.report) < bits + 1


def test_widening_takes_the_time_that_the_chip_states():
    net = Net()
    net.MatMul(net.input(floats(1, K)), floats(K, N))
    chip = {"clusters": 1, "cores_per_cluster": 1, "matrix.widened_per_cycle": 0.5}
    report = lite_mlu.load(net.model(), overrides=chip, weights="int8").estimate({"x": (1, K)})
    assert report.layers[0].vector_cycles == 2 * K * N


def in_blocks(net, *shape, axis, block=32):
    sizes = [-(-size // block) if own == axis else size for own, size in enumerate(shape)]
    codes = nibbles(ml_dtypes.int4, *shape)
    return net.DequantizeLinear(codes, floats(*sizes), axis=axis, block_size=block)


def cast(net, codes):
    return net.Cast(codes, to=TensorProto.FLOAT)


MOVED = {
    "blocks joined": lambda n: n.Transpose(n.Reshape(in_blocks(n, N, 8, 32, axis=2), [N, K])),
    "heads joined": lambda n: n.Transpose(n.Reshape(in_blocks(n, 6, 32, K, axis=2), [N, K])),
    "split and joined": lambda n: n.Reshape(
        n.Reshape(in_blocks(n, K, N, axis=0), [4, 64, N]), [K, N]
    ),
    "one of a stack": lambda n: n.Gather(in_blocks(n, 3, K, N, axis=1), np.array(-2)),
    "columns picked": lambda n: n.Gather(in_blocks(n, K, 300, axis=0), np.arange(N)[::-1], axis=1),
    "whole blocks cut": lambda n: n.Slice(in_blocks(n, K + 64, N, axis=0), [32], [32 + K]),
    "blocks across the sum": lambda n: in_blocks(n, K, N, axis=1, block=N),
    "cast and scaled": lambda n: n.Mul(floats(N), cast(n, nibbles(ml_dtypes.int4, K, N))),
    "cast, shifted and scaled": lambda n: n.Reshape(
        n.Mul(n.Sub(cast(n, nibbles(ml_dtypes.uint4, 4, 64, N)), floats(4, 1, N)), floats(4, 1, N)),
        [K, N],
    ),
}


@pytest.mark.parametrize("name", MOVED)
def test_they_stay_narrow_while_the_model_moves_them(name):
    net = Net()
    net.MatMul(net.input(floats(1, K)), MOVED[name](net))
    assert bits_a_weight(check(net).report) < 6.5


@pytest.mark.parametrize("seed", range(40))
def test_any_reshape_of_blocks_keeps_their_values(seed):
    rng, net = np.random.default_rng(seed), Net()
    shapes = [(6, 8, 4), (48, 4), (2, 96), (12, 16), (3, 2, 32), (2, 3, 4, 8), (4, 48)]
    before, after = (shapes[n] for n in rng.choice(len(shapes), 2, replace=False))
    w = in_blocks(net, *before, axis=int(rng.integers(len(before))), block=int(rng.integers(2, 9)))
    w = net.Slice(net.Reshape(w, after), [seed % 3 // 2 * 2], [99], [-1])
    net.MatMul(net.input(floats(2, after[-2])), w)
    check(net)


@pytest.mark.parametrize("axis", [0, 1])
def test_only_what_is_gathered_is_widened(axis):
    net = Net()
    net.Gather(in_blocks(net, 40, 40, 96, axis=2), net.input(np.array([[3], [-1]])), axis=axis)
    assert check(net).report.to_dict()["dram_bytes"] < 2 * 40 * 96 * 8


@pytest.mark.parametrize(("channels", "group", "taps"), [(64, 1, 1), (64, 2, 3), (9, 3, 3)])
@pytest.mark.parametrize("block", [0, 16])
def test_a_convolution_in_four_bits(channels, group, taps, block):
    net, shape = Net(), (48, channels // group, taps, taps)
    by_filter = net.DequantizeLinear(nibbles(ml_dtypes.int4, *shape), floats(48), axis=0)
    w = in_blocks(net, *shape, axis=1, block=block) if block else by_filter
    net.Conv(net.input(floats(1, channels, 3, 3)), w, group=group, pads=[1, 0, 0, 1])
    check(net)
    stored = sum(buffer.bytes for buffer in program_of(net).constants)
    assert channels == 9 or 8 * stored / np.prod(shape) < 6.1
