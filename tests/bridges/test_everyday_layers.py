"""Layers that have a faster lowering for their common case."""

import numpy as np
import pytest

import lite_mlu
from mlu_bridges.graph import Gather
from support.graphs import (
    Net,
    assert_close,
    check,
    floats,
    integers,
    only,
    onnxruntime_outputs,
    program_of,
)


def with_odd_values(x):
    x = np.round(x, 1)  # so that many are equal
    x.flat[::97], x.flat[5::211], x.flat[9::301] = np.nan, np.inf, -np.inf
    return x


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize(
    ("x", "axis", "k"),
    [
        (with_odd_values(floats(1, 3001)), 1, 500),
        (with_odd_values(floats(1700, 2)), 0, 1700),
        (integers(np.int8, 2, 2500, 2), 1, 257),
    ],
    ids=["floats", "all of them", "bytes"],
)
def test_the_best_of_many_are_sorted(x, axis, k, largest):
    net = Net()
    outputs = net.TopK(net.input(x), [k], axis=axis, largest=largest, outputs=2)
    result = lite_mlu.load(net.model(*outputs)).run(net.feeds)
    assert not result.report.host_ops
    keys = np.nan_to_num(np.float64(x), nan=2e9, posinf=1e9, neginf=-1e9)
    places = np.argsort(-keys if largest else keys, axis, kind="stable").take(range(k), axis)
    values, positions = result.outputs.values()
    np.testing.assert_array_equal(positions, places)
    np.testing.assert_array_equal(values, np.take_along_axis(x, places, axis))


def largest_gather(net):
    model = lite_mlu.load(net.model())
    (build,) = model.plan({name: x.shape for name, x in net.feeds.items()}).builds
    gathers = (op for op in build.graph.operators if isinstance(op, Gather))
    return max(build.graph.nodes[op.out].size for op in gathers)


@pytest.mark.parametrize("mode", ["half_pixel", "pytorch_half_pixel", "asymmetric"])
@pytest.mark.parametrize("factors", [(2, 2), (4, 2), (1, 8)])
@pytest.mark.parametrize("quantized", [False, True])
def test_enlarging_by_a_whole_factor_gathers_only_the_edges(mode, factors, quantized):
    net = Net()
    x = net.input(integers(np.int8, 2, 3, 5, 7) if quantized else floats(2, 3, 5, 7))
    x = net.DequantizeLinear(x, 0.25, np.int8(3)) if quantized else x
    scales = np.float32([1, 1, *factors])
    net.Resize(x, None, scales, mode="linear", coordinate_transformation_mode=mode)
    check(net)
    assert largest_gather(net) <= 2 * 3 * 7 * 9


@pytest.mark.parametrize("mode", ["half_pixel", "asymmetric"])
@pytest.mark.parametrize("factors", [(2, 2), (4, 2), (3, 5)])
@pytest.mark.parametrize("codes", [np.int8, np.uint8])
def test_a_quantized_image_is_enlarged_on_the_array_and_counts_no_macs(mode, factors, codes):
    net = Net()
    x = net.DequantizeLinear(net.input(integers(codes, 2, 24, 9, 14)), 0.25, codes(3))
    scales = np.float32([1, 1, *factors])
    net.Resize(x, None, scales, mode="linear", coordinate_transformation_mode=mode)
    overrides = {"clusters": 1, "vector.bytes_per_cycle": 16}
    result = lite_mlu.load(net.model(), overrides=overrides).run(net.feeds)
    assert_close(only(result.outputs), onnxruntime_outputs(net.model(), net.feeds)[0])
    assert result.report.layers[0].matrix_cycles > 0
    assert not result.report.macs


@pytest.mark.parametrize("reduction", ["add", "max"])
@pytest.mark.parametrize(
    ("data", "given", "axis"), [((6, 9), (20, 1), 0), ((2, 6, 5), (2, 11, 1), 1)]
)
def test_a_scatter_whose_indices_are_expanded_over_rows(data, given, axis, reduction):
    net, updates = Net(), (*given[:-1], data[-1])
    indices = net.Expand(net.input(integers(np.int64, *given) % 12 - 6), updates)
    operands = net.input(floats(*data)), indices, net.input(floats(*updates))
    net.ScatterElements(*operands, axis=axis, reduction=reduction)
    check(net)


def test_cycles_go_to_the_layer_that_causes_them_and_not_to_a_conversion():
    net = Net()
    x = net.DequantizeLinear(net.input(integers(np.int8, 64, 512)), 0.1)
    x = net.Slice(net.Transpose(x), [0], [256])
    net.QuantizeLinear(net.Erf(x, name="cause"), 0.01)
    assert [layer.name for layer in check(net, tolerance=1).report.layers] == ["cause"]


def kernels_of(net, **options):
    return len(program_of(net, **options).kernels)


@pytest.mark.parametrize("pads", [(0, 0, 1, 1), (2, 0, 0, 3)])
@pytest.mark.parametrize("quantized", [False, True])
def test_padding_before_a_convolution_takes_no_kernel(pads, quantized):
    net = Net()
    x = net.Pad(net.input(floats(2, 4, 9, 8)), [0, 0, *pads[:2], 0, 0, *pads[2:]])
    w = floats(6, 4, 3, 3)
    if quantized:
        x = net.DequantizeLinear(net.QuantizeLinear(x, 0.05, np.int8(9)), 0.05, np.int8(9))
        w = net.DequantizeLinear(integers(np.int8, 6, 4, 3, 3), 0.01)
    net.Conv(x, w, strides=[2, 2], pads=[1, 0, 0, 1])
    check(net)
    assert kernels_of(net) == 1 + quantized


def test_padding_with_another_value_stays():
    net = Net()
    x = net.Pad(net.input(floats(1, 4, 9, 8)), [0, 0, 1, 1, 0, 0, 1, 1], 2.0)
    net.Conv(x, floats(6, 4, 3, 3))
    check(net)


def test_a_map_behind_a_reshape_and_a_transpose_becomes_an_epilogue():
    net = Net()
    x = net.Conv(net.input(floats(2, 4, 6, 5)), floats(6, 4, 1, 1))
    x = net.Transpose(net.Reshape(x, [2, 2, 3, 30]), perm=[0, 3, 1, 2])
    net.Erf(net.Add(x, floats(3)))
    check(net)
    assert kernels_of(net) == 1


def test_the_phases_of_a_transposed_convolution_each_add_the_bias():
    net = Net()
    x = net.ConvTranspose(
        net.input(floats(1, 4, 6, 5)), floats(4, 3, 2, 2), floats(3), strides=[2, 2]
    )
    net.Relu(x)
    check(net)
    assert kernels_of(net) == 4


def test_a_product_writes_into_a_concat_through_a_transpose():
    net = Net()
    x = net.input(floats(1, 30, 8))
    tokens = net.Reshape(net.Transpose(net.MatMul(x, floats(8, 16)), perm=[0, 2, 1]), [1, 16, 6, 5])
    image = net.Conv(net.input(floats(1, 4, 6, 5)), floats(32, 4, 1, 1))
    net.Conv(net.Concat(image, tokens, axis=1), floats(4, 48, 1, 1))
    check(net)
    assert kernels_of(net) == 3
