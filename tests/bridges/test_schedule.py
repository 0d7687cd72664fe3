"""What a good compiler would do, read off the reports and the programs."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest

import lite_mlu
from mlu_sim import isa
from mlu_sim.isa.text import disassemble
from mlu_sim.timing import measure
from mlu_sim.verifier import verify
from support.graphs import TINY_CHIP, Net, check, floats, integers, mlp, only, program_of


def int8_fc(m, k, n):
    net = Net()
    net.MatMulInteger(net.input(np.zeros((m, k), np.int8)), np.zeros((k, n), np.int8))
    return net


def estimate(net, **options):
    return lite_mlu.load(net.model(), **options).estimate(
        {n: x.shape for n, x in net.feeds.items()}
    )


def test_less_nram_changes_the_tiling_but_not_the_values():
    net = Net()
    net.MatMulInteger(net.input(integers(np.int8, 300, 200)), integers(np.int8, 200, 90))
    sizes = [{"nram_bytes": size} for size in (1 << 19, 2000)]
    roomy, tight = (lite_mlu.load(net.model(), overrides=size).run(net.feeds) for size in sizes)
    np.testing.assert_array_equal(only(roomy.outputs), only(tight.outputs))
    assert (
        tight.report.layers[0].memory_bytes["nram"]
        <= 2000
        < roomy.report.layers[0].memory_bytes["nram"]
    )


def test_memory_in_use_is_what_the_tiles_cover():
    used = estimate(mlp((16, 32), batch=2)).layers[0].memory_bytes
    assert used == {"nram": 4 * (2 * 16 + 32 + 2 * 32), "wram": 4 * 16 * 32, "sram": 0}


def test_a_large_product_keeps_the_matrix_units_busy():
    report = estimate(int8_fc(4096, 2048, 2048), overrides={"dram.bytes_per_cycle": 1024})
    assert report.utilization > 0.85 and report.layers[0].bound == "matrix"


def test_a_batch_of_one_reads_its_filter_once_at_full_bandwidth():
    report = estimate(int8_fc(1, 4096, 4096))
    assert report.cycles < 1.1 * 4096**2 / 307.2 and report.layers[0].bound == "dram"


@pytest.mark.parametrize(
    ("key", "values"),
    [("clusters", [1, 2, 3, 4, 5, 6, 8]), ("dram.bytes_per_cycle", [8, 32, 128, 512, 2048])],
)
@pytest.mark.parametrize(("kind", "noise"), [("ideal", 1.02), ("lpddr4", 1.04)])
def test_more_hardware_is_not_slower(key, values, kind, noise):
    chips = ({key: value, "dram.kind": kind} for value in values)
    cycles = [estimate(int8_fc(6272, 96, 24), overrides=chip).cycles for chip in chips]
    assert all(more <= noise * less for less, more in itertools.pairwise(cycles))


def test_more_nram_does_not_slow_a_product_that_is_blocked_through_gsram():
    net = int8_fc(4096, 4096, 4096)
    less, more = (estimate(net, overrides={"nram_bytes": 1 << n}).cycles for n in (19, 20))
    assert more <= 1.01 * less


def test_the_other_two_bounds():
    net = Net()
    net.Gelu(net.Tanh(net.Sigmoid(net.input(np.zeros((1000, 1000), np.float32)))))
    assert estimate(net, overrides={"dram.bytes_per_cycle": 4096}).layers[0].bound == "vector"
    assert estimate(int8_fc(1, 8, 8)).layers[0].bound == "latency"


def test_a_cluster_fetches_what_its_cores_share_once():
    net = int8_fc(2048, 1024, 512)
    shared, apart = (
        estimate(net, overrides={"clusters": 32 // size, "cores_per_cluster": size}, grouping=False)
        .layers[0]
        .dram_bytes
        for size in (4, 1)
    )
    assert "move wram" in disassemble(program_of(net)) or "move nram" in disassemble(
        program_of(net)
    )
    result_bytes = 2048 * 512 * 4
    assert shared - result_bytes < 0.6 * (apart - result_bytes)


def test_activations_stay_on_the_chip_while_they_fit():
    net = mlp((256,) * 7, batch=1024)
    roomy, tight = (program_of(net, overrides={"sram_bytes": size}) for size in (1 << 22, 1 << 12))
    assert roomy.dram_bytes == tight.gsram_bytes == 0
    # Five activations take turns in two buffers.
    assert roomy.gsram_bytes == tight.dram_bytes == 2 * 1024 * 256 * 4


def test_filters_load_while_the_layer_before_computes():
    timing = measure(verify(program_of(mlp((256,) * 3, batch=256))))
    loads = [
        a.starts.min() for a in timing.activities() if a.layer == "fc1" and a.mnemonic == "load"
    ]
    assert min(loads) < sum(kernel.cycles for kernel in timing.kernels if kernel.layer == "fc0")


def test_batch_norm_activation_and_residual_share_the_convolutions_kernel():
    net = Net()
    x = net.input(floats(1, 8, 6, 6))
    y = net.Conv(x, floats(8, 8, 3, 3), floats(8), pads=[1] * 4)
    net.Relu(net.Add(net.BatchNormalization(y, floats(8), floats(8), floats(8), floats(8) ** 2), x))
    assert len(check(net).report.layers) == 1
    (conv,) = (
        s.work for s in verify(program_of(net)).traces[0].work if isinstance(s.work, isa.Conv)
    )
    assert [step.op for step in conv.epilogue.steps] == ["mul", "add", "add", "max"]


def test_movement_is_free_where_the_layout_allows():
    net = Net()
    x = net.Transpose(net.input(floats(2, 6, 5, 4)), perm=[0, 3, 1, 2])
    parts = [
        net.Conv(part, floats(3, 2, 1, 1))
        for part in net.Split(x, axis=1, num_outputs=2, outputs=2)
    ]
    net.Reshape(net.Transpose(net.Concat(*parts, axis=1), perm=[0, 2, 3, 1]), [2, -1])
    assert [layer.ops for layer in check(net).report.layers] == [["Conv"], ["Conv"]]


def test_a_transpose_that_has_to_move_data_costs_more_than_a_copy():
    cycles = []
    for order in ([1, 0, 2], [2, 1, 0]):
        net = Net()
        net.Transpose(net.input(np.zeros((64, 64, 256), np.int8)), perm=order)
        cycles.append(estimate(net, overrides={"dram.kind": "ideal"}).cycles)
    assert 0 < cycles[0] < cycles[1]


@pytest.mark.parametrize(("shape", "kernels"), [((64, 50), 1), ((1, 5000), 4)])
def test_a_softmax_is_one_kernel_while_its_rows_fit(shape, kernels):
    net = Net()
    net.Softmax(net.input(floats(*shape)))
    assert len(program_of(net, overrides=TINY_CHIP).kernels) == kernels


def test_long_chains_of_movement():
    net = Net()
    x, weight = net.Neg(net.input(floats(4, 6))), net.weight(floats(4, 6, seed=1))
    for _ in range(20):
        x = net.Reshape(net.Transpose(x), [4, 6])
    for _ in range(1200):
        weight = net.Transpose(weight)
    net.Add(x, weight)
    check(net)


def test_least_cycles_are_those_of_the_macs_or_of_the_bytes():
    assert estimate(int8_fc(1, 4096, 1024)).least_cycles == math.ceil((4096 * 1026) / 307.2)
    roomy = estimate(int8_fc(2048, 2048, 2048), overrides={"dram.bytes_per_cycle": 4096})
    assert roomy.least_cycles == 2048**3 // (32 * 64 * 64) < roomy.cycles


def test_least_cycles_count_only_the_rows_that_are_gathered():
    net = Net()
    net.Gather(np.zeros((5000, 3072), np.int8), net.input(np.zeros(10, np.int32)))
    assert estimate(net).least_cycles == math.ceil(10 * (4 + 2 * 3072) / 307.2)


@pytest.mark.parametrize(("dram_share", "bound"), [(0.95, "dram"), (0.7, "matrix")])
def test_a_saturated_dram_is_the_bound_even_if_a_half_empty_array_is_busier(dram_share, bound):
    report = estimate(int8_fc(64, 64, 64))
    (timing,) = report.timings
    (kernel,) = timing.kernels
    dram_cycles = int(dram_share * kernel.cycles)
    usage = replace(kernel.usage, matrix_cycles=int(0.98 * kernel.cycles), dram_cycles=dram_cycles)
    vars(timing)["kernels"] = (replace(kernel, usage=usage),)
    assert replace(report, timings=[timing]).layers[0].bound == bound


def test_the_search_knows_what_short_runs_cost():
    net = Net()
    net.MatMulInteger(*(net.input(np.zeros(shape, np.int8)) for shape in ((8, 1024), (1024, 4096))))
    chip = {"clusters": 1, "cores_per_cluster": 1, "dram.bytes_per_cycle": 32}
    blind = program_of(net, overrides=chip | {"dram.kind": "ideal"})
    aware = program_of(net, overrides=chip | {"dram.kind": "hbm2"})
    assert measure(verify(aware)).cycles < 0.8 * measure(verify(blind), aware.chip).cycles


@pytest.mark.parametrize(("batch", "clusters"), [(1, 1), (4, 4), (6, 6), (8, 4)])
def test_whole_items_leave_clusters_idle(batch, clusters):
    net = Net()
    net.Conv(net.input(floats(batch, 64, 24, 24)), floats(64, 64, 3, 3))
    chip = {"clusters": 6, "compiler.whole_items": True}
    (kernel,) = program_of(net, overrides=chip).kernels
    assert kernel.cores == 4 * clusters


def test_a_zero_point_that_all_channels_share_is_not_loaded():
    def cycles(zero):
        net = Net()
        x = net.input(integers(np.uint8, 9, 40))
        w = integers(np.int8, 40, 7) // 2  # without VNNI, larger ones saturate in onnxruntime
        net.MatMulInteger(x, w, np.uint8(3), np.array(zero, np.int8))
        check(net)
        return estimate(net).cycles

    assert cycles([5] * 7) == cycles(5) < cycles([5] * 6 + [4])
