"""Operators whose plain lowering would cost far more than their work."""

import numpy as np
import pytest

import lite_mlu
from support.graphs import Net, assert_close, check, floats, integers, only, onnxruntime_outputs


def dequantized(net, *shape, scale=0.1, zero=0, seed=0):
    return net.DequantizeLinear(
        net.input(integers(np.int8, *shape, seed=seed)), scale, np.int8(zero)
    )


@pytest.mark.parametrize(
    "attributes",
    [
        {"strides": [4, 4]},
        {"strides": [3, 5], "pads": [2, 1, 0, 3], "output_padding": [1, 2]},
        {"strides": [7, 2], "group": 2},
        {"strides": [4, 6], "dilations": [2, 3], "group": 2},
    ],
)
@pytest.mark.parametrize("constant", [True, False])
def test_a_transposed_convolution_with_long_strides(attributes, constant):
    net = Net()
    w = floats(4, 3, 5, 8)
    net.ConvTranspose(net.input(floats(2, 4, 3, 4)), w if constant else net.input(w), **attributes)
    check(net)


def test_its_phases_share_one_kernel_and_keep_their_filters_zero_points():
    net = Net()
    w = net.DequantizeLinear(
        integers(np.int8, 6, 3, 128), floats(3) / 99, np.int8([1, -2, 9]), axis=1
    )
    net.ConvTranspose(dequantized(net, 1, 6, 5), w, strides=[32])
    report = check(net).report
    assert report.macs.keys() == {"int8"} and report.cycles < 3000


def test_a_window_costs_only_what_lies_over_the_input():
    net = Net()
    window = {"kernel_shape": [901, 3], "pads": [450, 1] * 2, "count_include_pad": 1}
    net.AveragePool(net.input(floats(1, 8, 5, 5)), **window)
    assert check(net).report.cycles < 1500


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("k", [1, 7, 40])
@pytest.mark.parametrize("shape", [(3, 3001), (300, 60)])
def test_top_k_with_ties_and_nans(shape, k, largest):
    x = floats(*shape).round(1)
    x[1] = np.where(x[1] > -2.5, np.nan, np.inf)
    x[2, ::3] = np.nan
    net = Net()
    _, positions = net.TopK(net.input(x), [k], largest=largest, outputs=2)
    keys = np.nan_to_num(x.astype(np.float64), nan=2e9, posinf=1e9)
    expected = np.argsort(-keys if largest else keys, kind="stable")[:, :k]
    result = lite_mlu.load(net.model(positions)).run(net.feeds)
    np.testing.assert_array_equal(only(result.outputs), expected)


def test_resizing_moves_little_more_than_its_bytes():
    net = Net()
    net.Resize(net.input(floats(1, 16, 32, 32)), None, np.float32([1, 1, 4, 4]), mode="linear")
    assert check(net).report.to_dict()["dram_bytes"] < 1.2 * 4 * 16 * (32**2 + 128**2)


def test_a_transpose_moves_whole_granules():
    net = Net()
    net.Transpose(net.input(integers(np.int8, 1024, 1024)))
    report = lite_mlu.load(net.model(), overrides={"nram_bytes": 1 << 15}).run(net.feeds).report
    assert report.to_dict()["dram_bytes"] == 2 << 20


@pytest.mark.parametrize(("zero", "pad"), [(0, 1), (5, 0), (5, 1)])
def test_pools_and_concats_between_quantizers_move_codes(zero, pad):
    net = Net()
    x = dequantized(net, 1, 64, 16, 16, zero=zero)
    pooled = net.AveragePool(x, kernel_shape=[3, 1], pads=[pad, 0] * 2)
    doubled = net.Resize(dequantized(net, 1, 64, 8, 16, scale=0.3), None, np.float32([1, 1, 2, 1]))
    net.QuantizeLinear(net.Concat(x, pooled, doubled, axis=2), 0.1, np.int8(zero))
    model = lite_mlu.load(net.model())
    (build,) = model.plan({name: x.shape for name, x in net.feeds.items()}).builds
    stored = {
        own.dtype for launch in build.launches for own in launch.kernel.tensors if not own.constant
    }
    assert (stored == {np.dtype("int8")}) == (not (zero and pad))
    check(net, tolerance=1)


@pytest.mark.parametrize(("width", "stride"), [(28, 1), (59, 1), (58, 2), (61, 2)])
def test_an_integer_depthwise_filter_computes_several_outputs_at_once(width, stride):
    net = Net()
    x = dequantized(net, 2, 15, 40, width, zero=3)
    w = net.DequantizeLinear(integers(np.uint8, 15, 1, 3, 3), 0.01, np.uint8(131))
    y = net.Conv(x, w, floats(15), group=15, pads=[1] * 4, strides=[stride] * 2)
    outputs = -(-width // stride)
    net.Add(y, floats(40 // stride, outputs))
    chip = {"clusters": 1, "cores_per_cluster": 1, "dram.latency": 0, "dram.bytes_per_cycle": 999}
    result = lite_mlu.load(net.model(), overrides=chip).run(net.feeds)
    assert_close(only(result.outputs), onnxruntime_outputs(net.model(), net.feeds)[0])
    results = 2 * 15 * (40 // stride) * outputs
    assert result.report.macs == {"int8": 9 * results}
    # Seven plain filters fit in the array's 64 rows, so fifteen would take three passes.
    assert result.report.layers[0].matrix_cycles < 0.9 * results / 15 * 3 + 500


@pytest.mark.parametrize("kind", ["MaxPool", "AveragePool"])
def test_a_large_window_is_pooled_one_axis_at_a_time(kind):
    net = Net()
    getattr(net, kind)(net.input(floats(1, 32, 40, 31)), kernel_shape=[13, 11], pads=[6, 2, 3, 5])
    (layer,) = check(net).report.layers
    assert layer.vector_cycles < 32 * 40 * 31 * (13 + 11) * 1.5 / 1024


def test_one_long_sum_is_shared_by_the_cores():
    net = Net()
    net.ReduceSum(net.input(np.arange(150_000, dtype=np.int64)))
    (layer,) = check(net).report.layers
    assert layer.vector_cycles < 2 * 150_000 / 1024
