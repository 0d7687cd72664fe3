"""Work that the host does as one reduction gives what one instruction at a time gives."""

import numpy as np
import pytest

from mlu_sim import isa
from mlu_sim.execution import Executable
from mlu_sim.execution.host_kernel import phases_of
from mlu_sim.execution.native.processor import Processor
from mlu_sim.execution.reductions.from_products import as_reductions
from mlu_sim.execution.scratch import read_unwritten
from mlu_sim.execution.tables.memories import Memories
from mlu_sim.isa.text import assemble
from mlu_sim.reference.machine import run_plainly
from mlu_sim.trace import Region
from mlu_sim.verifier import verify
from support.graphs import (
    SMALL_CORES,
    TINY_CHIP,
    Net,
    assert_close,
    floats,
    integers,
    only,
    onnxruntime_outputs,
    program_of,
)

CHIPS = [TINY_CHIP | {"dram.kind": "ideal"}, SMALL_CORES, None]


def both_ways(verified, feeds):
    return only(Executable(verified).run(feeds)), only(run_plainly(verified.program, feeds))


def bytes_added(verified):
    memories = Memories(verified)
    for trace in verified.traces:
        phases_of(trace, memories)
    return memories.added_bytes


def kinds_of_work(verified):
    return {type(site.work) for trace in verified.traces for site in as_reductions(trace.work)}


@pytest.mark.parametrize("chip", CHIPS[1:])
@pytest.mark.parametrize("rows", [1, 3, 4])
@pytest.mark.parametrize(
    "options",
    [{}, {"precision": "bfloat16"}, {"weights": "int4"}, {"weights": "int8"}, {"weights": "mxfp4"}],
    ids=str,
)
def test_few_rows_read_a_filter_as_it_lies(options, rows, chip):
    net = Net()
    net.Relu(net.Add(net.MatMul(net.input(floats(rows, 416)), floats(416, 203)), floats(203)))
    verified = verify(program_of(net, overrides=chip, **options))
    assert isa.MatMul not in kinds_of_work(verified)
    assert bytes_added(verified) == 0
    got, expected = both_ways(verified, net.feeds)
    np.testing.assert_allclose(got, expected, atol=0.01 * abs(expected).max(), rtol=0)
    assert np.median(abs(got - expected)) < 1e-5 * abs(expected).max()


@pytest.mark.parametrize("features", ["", "+avx512f"])
@pytest.mark.parametrize("rows", [2, 7, 16])
def test_blocks_of_sums_for_registers_of_either_width(rows, features, monkeypatch):
    monkeypatch.setattr(
        "mlu_sim.execution.reductions.calls.processor", lambda: Processor("any", features)
    )
    net = Net()
    net.MatMul(net.input(floats(rows, 150)), floats(150, 83))
    verified = verify(program_of(net, precision="bfloat16"))
    assert isa.MatMul not in kinds_of_work(verified)
    got, expected = both_ways(verified, net.feeds)
    np.testing.assert_allclose(got, expected, rtol=2**-7)


@pytest.mark.parametrize("depth", [1, 2])
def test_a_short_sum_of_few_rows_with_a_transposed_result(depth):
    net = Net()
    net.Transpose(net.MatMul(net.input(floats(9, depth)), floats(depth, 200)))
    got, expected = both_ways(verify(program_of(net, precision="bfloat16")), net.feeds)
    np.testing.assert_allclose(got, expected, rtol=2**-7)


@pytest.mark.parametrize(("precision", "size"), [("float32", 4), ("bfloat16", 2)])
def test_many_rows_meet_one_packed_copy_in_the_filters_format(precision, size):
    net = Net()
    net.MatMul(net.input(floats(40, 960)), floats(960, 128))
    verified = verify(program_of(net, precision=precision))
    assert bytes_added(verified) == pytest.approx(960 * 128 * size, rel=0.05)
    got, expected = both_ways(verified, net.feeds)
    np.testing.assert_allclose(got, expected, rtol=2**-7, atol=1e-3)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_no_copy_is_kept_unless_filters_are_packed_ahead(precision):
    net = Net()
    net.MatMul(net.input(floats(40, 960)), floats(960, 130))
    verified = verify(program_of(net, precision=precision))
    executable = Executable(verified, packs_ahead=False)
    assert executable.host_bytes < Executable(verified).host_bytes - 960 * 130
    expected = only(run_plainly(verified.program, net.feeds))
    np.testing.assert_allclose(only(executable.run(net.feeds)), expected, rtol=2**-7, atol=1e-3)


def depthwise(x, w, **attributes):
    net = Net()
    if x.dtype == np.float32:
        first = net.Conv(net.input(x), floats(len(w), x.shape[1], 1, 1))
        net.Relu(net.Conv(first, w, floats(len(w)), group=len(w), **attributes))
    else:
        net.ConvInteger(net.input(x), w, np.uint8(77), np.int8(3), group=len(w), **attributes)
    return net


def pool(kind, **attributes):
    net = Net()
    getattr(net, kind)(net.Conv(net.input(floats(2, 3, 9, 10)), floats(21, 3, 1, 1)), **attributes)
    return net


WINDOWS = {
    "padded": depthwise(floats(2, 3, 9, 11), floats(40, 1, 3, 3), pads=[1] * 4),
    "strided": depthwise(
        floats(1, 3, 12, 9), floats(19, 1, 5, 3), pads=[2, 0, 1, 3], strides=[2, 3]
    ),
    "dilated": depthwise(floats(1, 3, 7, 7), floats(16, 1, 3, 3), pads=[4] * 4, dilations=[2, 3]),
    "integers": depthwise(
        integers(np.uint8, 1, 24, 8, 9), integers(np.int8, 24, 1, 3, 3), pads=[1] * 4
    ),
    "wide": depthwise(floats(1, 3, 6, 9), floats(150, 1, 7, 7), pads=[3] * 4),
    "greatest": pool("MaxPool", kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]),
    "mean": pool("AveragePool", kernel_shape=[2, 3], pads=[1, 1, 0, 2]),
}


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", WINDOWS)
def test_windows_are_read_through_their_padding(name, chip):
    net = WINDOWS[name]
    assert_close(*both_ways(verify(program_of(net, overrides=chip)), net.feeds))


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("width", "taps", "stride", "pad"),
    [(3, 3, 1, 1), (4, 3, 1, 1), (7, 3, 1, 0), (13, 5, 1, 2), (18, 3, 2, 1), (30, 7, 3, 3)],
)
def test_overlapping_windows_in_rows_of_any_length(width, taps, stride, pad, chip):
    x, w = floats(2, 3, 8, width), floats(37, 1, taps, taps)
    net = depthwise(x, w, pads=[pad] * 4, strides=[stride] * 2)
    assert_close(*both_ways(verify(program_of(net, overrides=chip)), net.feeds))


@pytest.mark.parametrize("features", ["", "+avx512f"])
@pytest.mark.parametrize(
    ("shape", "taps", "strides"),
    [
        ((1, 300, 2, 9), 3, (1, 1)),
        ((1, 530, 23, 13), 3, (1, 1)),
        ((3, 270, 29, 22), 3, (2, 1)),
        ((5, 100, 17, 11), 5, (3, 2)),
        ((1, 600, 25, 25), 3, (3, 1)),
    ],
    ids=str,
)
def test_blocks_and_slices_of_windows_on_either_host(shape, taps, strides, features, monkeypatch):
    monkeypatch.setattr(
        "mlu_sim.execution.tables.loops.processor", lambda: Processor("any", features)
    )
    batch, channels, *sizes = shape
    x, w = floats(batch, 3, *sizes), floats(channels, 1, taps, taps)
    net = depthwise(x, w, pads=[taps // 2] * 4, strides=strides)
    got = only(Executable(verify(program_of(net))).run(net.feeds))
    assert_close(got, *onnxruntime_outputs(net.model(), net.feeds))


def test_padding_times_an_infinite_depthwise_weight_is_not_a_number():
    w = floats(16, 1, 3, 3)
    w[5, 0, 0, 0] = np.inf
    net = depthwise(floats(1, 3, 4, 4), w, pads=[1] * 4)
    got, expected = both_ways(verify(program_of(net)), net.feeds)
    assert np.isnan(got[0, 5, 0]).all()
    np.testing.assert_array_equal(np.isnan(got), np.isnan(expected))


# Each of four cores sums one row of x by 16 columns of w, in two halves.
STRIPS = """\
input x, "x", float32, [1, 32]
input w, "w", float32, [64, 32]
output y, "y", float32, [1, 64]
kernel "strips", [], cores=4
  load nram[0]:float32[1, 16] by [16, 1], x[0]:float32[1, 32] by [32, 1] @ [0, 0]
  load nram[64]:float32[1, 16] by [16, 1], x[0]:float32[1, 32] by [32, 1] @ [0, 16]
  load wram[0]:float32[16, 16] by [16, 1], w[0]:float32[64, 32] by [32, 1] @ [16*core, 0]
  load wram[1024]:float32[16, 16] by [16, 1], w[0]:float32[64, 32] by [32, 1] @ [16*core, 16]
  signal load, a
  wait compute, a
  matmul nram[128]:float32[1, 16] by [16, 1], nram[0]:float32[1, 16] by [16, 1], \
wram[0]:float32[16, 16] by [16, 1]
  matmul nram[192]:float32[1, 16] by [16, 1], nram[64]:float32[1, 16] by [16, 1], \
wram[1024]:float32[16, 16] by [16, 1], partial=nram[128]:float32[1, 16] by [16, 1]
  signal compute, b
  wait store, b
  store y[0]:float32[1, 64] by [64, 1] @ [0, 16*core], nram[192]:float32[1, 16] by [16, 1]
end
"""


@pytest.mark.parametrize(
    ("old", "new", "calls"),
    [
        ("", "", 1),
        ("@ [0, 16*core]", "@ [0, 48 - 16*core]", 4),
        ("[16*core, ", "[16*(core%3), ", 4),
        ("cores=4", "cores=3", 1),
        ("@ [16*core, 16]", "@ [16*core, 8]", 8),
        ("@ [0, 16]", "@ [0, 20]", 16),
    ],
)
def test_an_edit_takes_effect_however_few_calls_remain(old, new, calls):
    verified = verify(assemble(STRIPS.replace(old, new)))
    (phase,) = phases_of(verified.traces[0], Memories(verified))
    assert len(phase.rows) == calls
    assert_close(*both_ways(verified, {"x": floats(1, 32), "w": floats(64, 32)}))


def copy(source, target, count=4):
    return f"""kernel "copy", [], cores=1
        barrier load
        load nram[0]:int32[{count}] by [1], {source}:int32[4] by [1] @ [0]
        signal load, a
        wait store, a
        store {target}:int32[4] by [1] @ [0], nram[0]:int32[{count}] by [1]
    end
    """


@pytest.mark.parametrize(
    ("first", "unwritten"),
    [
        (copy("x[0]", "dram[16]"), []),
        (copy("x[0]", "dram[8]"), [Region("dram", 24, 32)]),
        (copy("x[0]", "dram[16]", count=3), [Region("dram", 16, 32)]),
    ],
)
def test_only_scratch_that_is_read_unwritten_is_cleared(first, unwritten):
    head = 'input x, "x", int32, [4]\noutput y, "y", int32, [4]\nscratch dram=64\n'
    verified = verify(assemble(head + first + copy("dram[16]", "y[0]") + copy("x[0]", "dram[16]")))
    assert read_unwritten(verified) == unwritten
    executable, feeds = Executable(verified), {"x": np.arange(1, 5, dtype=np.int32)}
    for _ in range(2):
        np.testing.assert_array_equal(
            only(executable.run(feeds)), only(run_plainly(verified.program, feeds))
        )
