"""Layers that run together, chunk by chunk."""

import numpy as np
import pytest

import lite_mlu
from mlu_sim.isa.program import Repeat
from support.graphs import MODELS, Net, assert_close, floats, only, onnxruntime_outputs, program_of

SLOW_DRAM = {
    "clusters": 1,
    "cores_per_cluster": 2,
    "sram_bytes": 1 << 16,
    "matrix.rows": 8,
    "matrix.cols": 8,
    "matrix.rate.float32": 1,
    "dram.bytes_per_cycle": 1,
}


def convolutions(*shape):
    net = Net()
    x = net.Conv(net.input(floats(*shape)), floats(8, shape[1], 3, 3), pads=[1] * 4)
    y = net.Conv(net.Relu(x), floats(8, 8, 3, 3) / 8, pads=[1] * 4)
    y = net.MaxPool(net.Add(x, y), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    net.Conv(y, floats(1, 8, 1, 1))
    return net


def feed_forward(tokens):
    net = Net()
    hidden = net.Relu(net.MatMul(net.input(floats(1, tokens, 4)), floats(4, 64)))
    net.LayerNormalization(net.MatMul(hidden, floats(64, 4)), floats(4))
    return net


@pytest.mark.parametrize(
    "net",
    [convolutions(40, 1, 12, 12), convolutions(2, 1, 75, 131), feed_forward(2001)],
    ids=["batch", "image", "tokens"],
)
def test_what_layers_pass_on_stays_on_the_chip(net):
    grouped, alone = (
        lite_mlu.load(net.model(), overrides=SLOW_DRAM, grouping=grouping).run(net.feeds)
        for grouping in (True, False)
    )
    (expected,) = onnxruntime_outputs(net.model(), net.feeds)
    assert_close(only(grouped.outputs), expected, 1e-4)
    assert grouped.report.cycles < alone.report.cycles / 2
    assert grouped.report.to_dict()["dram_bytes"] < alone.report.to_dict()["dram_bytes"] / 2
    # Each layer keeps its row, and halos that are computed twice count once.
    for ours, theirs in zip(grouped.report.layers, alone.report.layers, strict=True):
        assert (ours.name, ours.macs) == (theirs.name, theirs.macs)
    assert sum(layer.cycles for layer in grouped.report.layers) == grouped.report.cycles


def test_a_program_does_not_grow_with_its_chunks():
    small, large = (
        program_of(convolutions(batch, 1, 12, 12), overrides=SLOW_DRAM) for batch in (41, 401)
    )
    assert any(isinstance(part, Repeat) for part in large.body)
    assert len(large.kernels) <= 2 * len(small.kernels)


def test_nothing_is_cut_while_it_fits():
    net = convolutions(40, 1, 12, 12)
    assert program_of(net) == program_of(net, grouping=False)


def test_a_layer_that_needs_all_of_an_axis_ends_the_group_along_it():
    net = Net()
    x = net.MatMul(net.input(floats(700, 4)), floats(4, 64))
    net.Add(net.Softmax(x, axis=0), np.float32(1))
    result = lite_mlu.load(net.model(), overrides=SLOW_DRAM).run(net.feeds)
    assert_close(only(result.outputs), onnxruntime_outputs(net.model(), net.feeds)[0])


def test_a_large_product_reads_its_rows_from_dram_once():
    net = Net()
    net.MatMul(net.input(floats(150, 256)), net.input(floats(256, 192)))
    chip = SLOW_DRAM | {
        "clusters": 4,
        "nram_bytes": 4096,
        "wram_bytes": 4096,
        "sram_bytes": 1 << 15,
    }
    staged, plain = (
        lite_mlu.load(net.model(), overrides=chip, grouping=grouping).run(net.feeds)
        for grouping in (True, False)
    )
    assert_close(only(staged.outputs), net.feeds["x"] @ net.feeds["x1"])
    assert staged.report.cycles < 0.8 * plain.report.cycles
    assert staged.report.macs == plain.report.macs


def test_a_panel_takes_the_room_of_a_result_that_would_fill_gsram():
    model = lite_mlu.load(MODELS / "llama-8b", "h100")
    tight, roomy = (lite_mlu.estimate_step(model, n, n).cycles / n for n in (1348, 1408))
    assert tight < 1.02 * roomy


def test_branches_that_end_side_by_side_share_a_chunk_of_their_input():
    net = Net()
    hidden = net.Relu(net.MatMul(net.input(floats(2001, 4)), floats(4, 64)))
    ends = [net.MatMul(hidden, floats(64, 4, seed=seed)) for seed in range(3)]
    result = lite_mlu.load(net.model(*ends), overrides=SLOW_DRAM).run(net.feeds)
    expected = onnxruntime_outputs(net.model(*ends), net.feeds)
    for got, want in zip(result.outputs.values(), expected, strict=True):
        assert_close(got, want, 1e-4)
    assert result.report.to_dict()["dram_bytes"] < 2001 * 64 * 4
