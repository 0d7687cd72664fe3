"""What the search for a tiling may leave out."""

from dataclasses import replace

import numpy as np
import pytest

import lite_mlu
from mlu_bridges.kernel.text import parse_kernel
from mlu_bridges.tiling.search import Tiler
from mlu_bridges.tiling.skeleton import skeleton_of
from mlu_sim.chip import load_chip
from support.graphs import Net, assert_close, floats, only, onnxruntime_outputs

IDEAL = {"dram.kind": "ideal"}  # with any other, all finalists that store to DRAM are timed


def layer(rows, columns, depth, residual=False, activation=None):
    net = Net()
    x = net.input(floats(rows, depth))
    y = net.Gemm(x, floats(depth, columns), floats(columns))
    if residual:
        y = net.Add(y, net.input(floats(rows, columns)))
    if activation:
        getattr(net, activation)(y)
    return net


def kernel_of(net, chip=None):
    shapes = {name: x.shape for name, x in net.feeds.items()}
    (build,) = lite_mlu.load(net.model(), overrides=chip).plan(shapes).builds
    return next(launch.kernel for launch in build.untiled if launch.kernel.products)


def skeleton(net):
    return skeleton_of(kernel_of(net), load_chip())


def test_long_products_that_differ_in_small_things_have_one_skeleton():
    plain = skeleton(layer(512, 1024, 4096))
    assert len(plain.tensors) == 3
    assert plain == skeleton(layer(512, 1024, 4096, residual=True, activation="Relu"))


@pytest.mark.parametrize(
    ("net", "tensors"),
    [
        (layer(4096, 512, 64, residual=True), 4),
        (layer(16, 64, 64), 4),
        (layer(512, 1024, 4096, activation="Tanh"), 4),
    ],
    ids=["a large residual", "a short product", "an epilogue on the vector unit"],
)
def test_a_skeleton_keeps_what_may_decide_the_tiling(net, tensors):
    assert len(skeleton(net).tensors) == tensors


def test_a_skeleton_keeps_what_an_earlier_stage_writes():
    kernel = parse_kernel("""
        axis m, 512, "rows"
        axis n, 1024, "columns"
        axis k, 4096, "whole"
        tensor w, float32, [n, k], [1024, 4096], [4096, 1]
        tensor x, float32, [m, k], [512, 4096], [4096, 1]
        tensor bias, float32, [n], [1024], [1]
        tensor doubled, float32, [n], [1024], [1]
        tensor y, float32, [m, n], [512, 1024], [1024, 1]
        map doubled, [bias], {x0 -> s0 = mul(x0, 2)}
        matmul y, x, w, n, k, epilogue={x0, x1 -> s0 = add(x0, x1)}, extras=[doubled]
    """)
    assert skeleton_of(kernel, load_chip()).tensors == kernel.tensors


@pytest.mark.parametrize("nram_bytes", np.geomspace(2000, 60_000, 12).astype(int).tolist())
def test_what_a_skeleton_lacks_still_fits(nram_bytes):
    net = layer(96, 80, 2048, residual=True)
    chip = {"clusters": 1, "cores_per_cluster": 2, "nram_bytes": nram_bytes}
    result = lite_mlu.load(net.model(), overrides=chip).run(net.feeds)
    assert not result.report.host_ops
    assert_close(only(result.outputs), *onnxruntime_outputs(net.model(), net.feeds))


@pytest.mark.parametrize(
    "chip", [IDEAL, {"clusters": 7, "dram.kind": "hbm2"}], ids=["ideal", "hbm"]
)
@pytest.mark.parametrize("sizes", [(33, 4096, 1024), (700, 1024, 512), (3136, 128, 256)], ids=str)
def test_the_finalists_that_are_not_timed_would_not_have_won(sizes, chip):
    kernel, tiler = kernel_of(layer(*sizes), chip), Tiler(load_chip(overrides=chip))
    timed = [cycles for _, cycles in tiler.rivals(kernel, count=0)]
    assert len(timed) > 1
    assert tiler.timed_cycles(kernel) <= 1.01 * min(timed)


@pytest.mark.parametrize("sizes", [(196, 2048, 256), (588, 2048, 512), (1500, 256, 512)], ids=str)
def test_finalists_are_timed_where_copies_queue_for_dram(sizes):
    chip = IDEAL | {"clusters": 7, "dram.bytes_per_cycle": 102.4}
    kernel, tiler = kernel_of(layer(*sizes), chip), Tiler(load_chip(overrides=chip))
    first, *others = (cycles for _, cycles in tiler.rivals(kernel, count=0))
    assert tiler.timed_cycles(kernel) == min(others) < 0.95 * first


@pytest.mark.parametrize("sizes", [(49, 2048, 512), (20, 2048, 2048), (49, 1024, 2048)], ids=str)
def test_a_kernel_that_holds_its_filter_is_close_to_its_fastest_finalist(sizes):
    kernel, tiler = kernel_of(layer(*sizes), IDEAL), Tiler(load_chip(overrides=IDEAL))
    holding = kernel.with_tensors([replace(own, held=own.name == "w") for own in kernel.tensors])
    timed = [cycles for _, cycles in tiler.rivals(holding, count=0)]
    assert len(timed) > 1
    assert tiler.timed_cycles(holding) <= 1.03 * min(timed)
