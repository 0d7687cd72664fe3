"""What keeps many cores and a fast DRAM busy: panels, sums in parts, and the vector unit."""

import math

import ml_dtypes
import numpy as np
import pytest

import lite_mlu
from mlu_bridges.tiling.shortlist import shortlist
from mlu_sim.chip import load_chip
from support.graphs import Net, assert_close, floats, integers, only, onnxruntime_outputs

SERVER = {"clusters": 33, "nram_bytes": 327_680, "wram_bytes": 163_840}
SERVER |= {"dram.kind": "hbm2", "dram.bytes_per_cycle": 1830}
ODD = {"clusters": 7, "cores_per_cluster": 3, "matrix.rows": 24, "matrix.cols": 20}
ODD |= {"dram.kind": "hbm2", "dram.bytes_per_cycle": 900}
on_both = pytest.mark.parametrize("chip", [SERVER, ODD], ids=["server", "odd"])


def checked(net, chip, expected=None):
    """Its build and its report, once its values are those expected, or else onnxruntime's."""
    model = lite_mlu.load(net.model(), overrides=chip)
    result = model.run(net.feeds)
    assert not result.report.host_ops
    assert result.report.least_cycles <= result.report.cycles
    if expected is None:
        (expected,) = onnxruntime_outputs(net.model(), net.feeds)
    assert_close(only(result.outputs), expected)
    (build,) = model.plan({name: x.shape for name, x in net.feeds.items()}).builds
    return build, result.report


def has_panels(build):
    return any(node.panel for node in build.graph.nodes.values())


def product(m, k, n):
    net = Net()
    net.Relu(net.Gemm(net.input(floats(m, k)), floats(k, n), floats(n)))
    return net


@on_both
@pytest.mark.parametrize("sizes", [(1, 1024, 4099), (70, 777, 200), (300, 520, 1500)])
def test_filters_in_panels(sizes, chip):
    assert has_panels(checked(product(*sizes), chip)[0])


@on_both
def test_narrow_weights_in_panels(chip):
    net = Net()
    codes = (integers(np.int8, 1024, 330) >> 4).astype(ml_dtypes.int4)
    weights = net.DequantizeLinear(codes, abs(floats(32, 330)), axis=0, block_size=32)
    net.MatMul(net.input(floats(3, 1024)), weights)
    assert has_panels(checked(net, chip)[0])


@on_both
def test_panels_that_are_loaded_ahead(chip):
    net = Net()
    x = net.input(floats(64, 600))
    for seed in range(3):
        x = net.Tanh(net.MatMul(x, floats(600, 600, seed=seed) / 25))
    assert has_panels(checked(net, chip)[0])


def test_one_row_streams_its_filter_from_hbm():
    net = integer_product(1, 4096, 8192)
    report = lite_mlu.load(net.model(), overrides=SERVER).estimate({"x": (1, 4096)})
    assert report.cycles < 1.25 * 4096 * 8192 / 1830


@on_both
@pytest.mark.parametrize("sizes", [(1, 1 << 16, 1), (5, 30_030, 40), (1, 9000, 3)])
def test_a_long_sum_with_few_results_is_split_over_the_cores(sizes, chip):
    _, report = checked(product(*sizes), chip)
    assert report.layers[0].cores >= 8
    assert report.macs == {"float32": np.prod(sizes)}


@on_both
def test_integer_sums_in_parts_are_exact(chip):
    net = Net()
    x, w = integers(np.uint8, 2, 24_000), integers(np.int8, 24_000, 9)
    net.MatMulInteger(net.input(x), w, np.uint8(7), np.int8(-3))
    build, _ = checked(net, chip, expected=np.int32((np.int64(x) - 7) @ (np.int64(w) + 3)))
    assert len(build.launches) == 2


@pytest.mark.parametrize(
    ("x", "w", "attributes"),
    [
        ((1, 96, 30, 27), (96, 1, 7, 7), {"group": 96, "pads": [3] * 4}),
        ((2, 50, 41, 40), (50, 1, 9, 5), {"group": 50, "pads": [4, 2] * 2, "dilations": [1, 2]}),
        ((1, 16, 40_000), (1, 16, 7), {"pads": [3, 3]}),
    ],
)
def test_the_vector_unit_takes_what_leaves_the_array_empty(x, w, attributes):
    net = Net()
    net.Relu(net.Conv(net.input(floats(*x)), floats(*w), floats(w[0]), **attributes))
    _, report = checked(net, None)
    assert sum(layer.matrix_cycles for layer in report.layers) == 0
    outputs = onnxruntime_outputs(net.model(), net.feeds)[0].size
    assert report.macs == {"float32": outputs * np.prod(w[1:])}


def attention(heads, queries, keys, mask=None):
    net = Net()
    shapes = (heads, queries, 16), (heads, 16, keys), (heads, keys, 24)
    q, k, v = (net.input(floats(*shape, seed=i)) for i, shape in enumerate(shapes))
    scores = net.MatMul(q, k)
    net.MatMul(net.Softmax(scores if mask is None else net.Add(scores, net.input(mask))), v)
    return net


@on_both
@pytest.mark.parametrize("hidden", [0, 5000])
def test_a_few_queries_split_their_keys_over_the_cores(hidden, chip):
    """The first parts may see nothing at all."""
    mask = np.float32(np.where(np.arange(9001) < hidden, -np.inf, 0))
    _, report = checked(attention(2, 3, 9001, mask), chip)
    assert max(layer.cores for layer in report.layers) >= 8
    assert report.macs == {"float32": 2 * 3 * 9001 * 40}


@on_both
def test_a_long_prompt_whose_cores_share_the_keys(chip):
    build, _ = checked(attention(8, 1100, 1030), chip)
    assert len(build.launches) == 1


def test_the_report_says_why_a_layer_is_far_from_the_peak():
    def reason(net):
        shapes = {name: x.shape for name, x in net.feeds.items()}
        return lite_mlu.load(net.model()).estimate(shapes).layers[0].reason

    narrow = Net()
    narrow.Conv(narrow.input(floats(1, 64, 64, 64)), floats(8, 64, 5, 5))
    assert "mostly empty" in reason(narrow)
    assert reason(product(2048, 2048, 2048)) is None


def grouped_step(keys):
    net = Net(opset=23)
    shapes = (1, 16, 1, 128), (1, 4, keys, 128), (1, 4, keys, 128)
    net.Attention(*(net.input(np.zeros(shape, np.float16)) for shape in shapes))
    return net


def integer_product(m, k, n):
    net = Net()
    net.MatMulInteger(net.input(integers(np.int8, m, k)), integers(np.int8, k, n))
    return net


def integer_convolution(batch, channels, side):
    net = Net()
    x = net.input(integers(np.int8, batch, channels, side, side))
    net.ConvInteger(x, integers(np.int8, channels, channels, 3, 3), pads=[1] * 4)
    return net


TALL = {"clusters": 6, "matrix.rows": 128, "matrix.cols": 128, "wram_bytes": 1 << 18}
TALL |= {"nram_bytes": 1 << 20, "dram.bytes_per_cycle": 470}


@pytest.mark.parametrize(
    ("net", "changes", "key"),
    [
        (grouped_step(7113), {"clusters": 6, "wram_bytes": 1 << 20}, "wram_bytes"),
        (integer_product(1, 4096, 6000), TALL, "matrix.cols"),
        (integer_product(84, 8124, 2000), {"nram_bytes": 1 << 19}, "nram_bytes"),
        (integer_convolution(7, 128, 20), {"clusters": 1, "wram_bytes": 1 << 17}, "matrix.cols"),
    ],
    ids=["split keys", "panels", "staged rows", "a filter that WRAM cannot hold"],
)
def test_twice_the_hardware_is_not_slower(net, changes, key):
    chip = load_chip("mlu370", SERVER | changes)
    larger = load_chip(chip, {key: 2 * chip.settings()[key]})
    shapes = {name: x.shape for name, x in net.feeds.items()}
    before, after = (lite_mlu.load(net.model(), own).estimate(shapes) for own in (chip, larger))
    assert after.cycles < 1.03 * before.cycles


def test_tiles_are_narrower_than_the_array_if_cores_would_be_idle():
    chip = SERVER | TALL | {"matrix.cols": 256, "dram.bytes_per_cycle": 3700}
    model = lite_mlu.load(integer_product(70, 4397, 3000).model(), overrides=chip)
    columns = [
        axis for axis in model.estimate({"x": (70, 4397)}).layers[0].tiles if axis.size == 3000
    ]
    assert [axis.tile for axis in columns] == [128]


@pytest.mark.parametrize("sizes", [(100, 4096, 1024), (1300, 1000, 5000), (3, 8192, 8192)], ids=str)
def test_pruning_tiles_changes_no_shortlist(sizes, monkeypatch):
    net = product(*sizes)
    (build,) = lite_mlu.load(net.model(), overrides=SERVER).plan({"x": sizes[:2]}).builds
    chip = load_chip(overrides=SERVER)
    found = []
    for least in (0, math.inf):
        monkeypatch.setattr("mlu_bridges.tiling.shortlist._WORTH_PRUNING", least)
        monkeypatch.setattr("mlu_bridges.tiling.shortlist._LIKELIEST", 8)
        found.append([shortlist(launch.kernel, chip) for launch in build.untiled])
    assert found[0] == found[1] and all(found[0])
