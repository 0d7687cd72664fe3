"""Products that the host joins give what one instruction at a time gives."""

import numpy as np
import pytest

from mlu_sim.execution import Executable
from mlu_sim.execution.native.code import I8, I32, vector
from mlu_sim.execution.native.processor import Processor
from mlu_sim.execution.products.joining import joined_phases
from mlu_sim.execution.tables.memories import Memories
from mlu_sim.isa.text import assemble
from mlu_sim.reference.machine import run_plainly
from mlu_sim.verifier import verify
from support.graphs import TINY_CHIP, Net, integers, only, program_of, whole


def is_joined(verified):
    return any(joined_phases(trace.work, "", Memories(verified)) for trace in verified.traces)


def convolution(x, w, zero=77, **attributes):
    net = Net()
    if x.dtype == np.float32:
        net.Relu(net.Conv(net.input(x), w, whole(len(w)), **attributes))
    else:
        net.ConvInteger(net.input(x), w, x.dtype.type(zero), **attributes)
    return net


def product_with_a_fed_zero_point(x_zero, w, w_zero):
    net = Net()
    x, zero = net.input(integers(x_zero.dtype.type, 9, len(w))), net.input(np.array(x_zero))
    net.MatMulInteger(x, w, zero, w_zero)
    return net


NETS = {
    "padded": convolution(whole(2, 20, 7, 7), whole(19, 20, 3, 3), pads=[1] * 4),
    "uneven": convolution(whole(1, 5, 9, 8), whole(4, 5, 3, 2), pads=[2, 0, 0, 3], strides=[2, 1]),
    "dilated": convolution(whole(1, 3, 30), whole(7, 3, 5), pads=[9, 9], dilations=[2]),
    "mostly padding": convolution(whole(1, 4, 2, 3), whole(3, 4, 2, 2), pads=[6] * 4),
    "one channel": convolution(whole(1, 1, 12, 12), whole(6, 1, 5, 5)),
    "odd channels of integers": convolution(
        integers(np.uint8, 1, 37, 6, 6), integers(np.int8, 5, 37, 3, 3), pads=[1] * 4
    ),
    "signed, with the least zero point": convolution(
        integers(np.int8, 1, 6, 5, 5), integers(np.int8, 70, 6, 3, 3), -128, pads=[1] * 4
    ),
    "signed, with no zero point": convolution(
        integers(np.int8, 1, 3, 5, 5), integers(np.int8, 150, 3, 3, 3), 0, pads=[1] * 4
    ),
    "fed zero point": product_with_a_fed_zero_point(
        np.uint8(200), integers(np.int8, 301, 7), integers(np.int8, 7)
    ),
    "fed zero point, and weights that are int8 less theirs": product_with_a_fed_zero_point(
        np.int8(-100), integers(np.uint8, 301, 83), np.uint8(128)
    ),
    "weights that are not int8 less their zero point": product_with_a_fed_zero_point(
        np.uint8(200), integers(np.int8, 301, 7), np.int8(1)
    ),
}


def with_extras(columns, *shapes, then=lambda net, y: y):
    net = Net()
    y = net.MatMul(net.input(whole(3, 23, 9)), whole(9, columns))
    for shape in shapes:
        y = net.Add(y, net.input(whole(*shape)))
    then(net, net.Relu(y))
    return net


def long_formula(net, y):
    for step in range(8):
        y = net.Abs(net.Sub(y, np.float32(step)))


NETS |= {
    "a residual": with_extras(24, (3, 23, 24)),
    "an extra for each row": with_extras(83, (3, 23, 1)),
    "an extra for each item and column": with_extras(40, (3, 1, 40), (40,)),
    "a transposed result": with_extras(40, (40,), then=lambda net, y: net.Transpose(y)),
    "a long formula": with_extras(70, (3, 23, 70), then=long_formula),
    "one column": with_extras(1, (23, 1)),
}


@pytest.mark.parametrize("chip", [TINY_CHIP | {"dram.kind": "ideal"}, None])
@pytest.mark.parametrize("name", NETS)
def test_compiled_layers_are_joined_and_exact(name, chip):
    net = NETS[name]
    verified = verify(program_of(net, overrides=chip))
    assert is_joined(verified)
    got = only(Executable(verified).run(net.feeds))
    np.testing.assert_array_equal(got, only(run_plainly(verified.program, net.feeds)))


def fours_without_vnni(code, x, w, total):
    lanes = total.type.count
    x, w = (code.bitcast(own, vector(I8, 4 * lanes)) for own in (x, w))
    products = code.mul(code.zext(x, I32), code.sext(w, I32))
    for first in range(4):
        total = code.add(total, code.shuffle(products, range(first, 4 * lanes, 4)))
    return total


@pytest.mark.parametrize("chip", [TINY_CHIP | {"dram.kind": "ideal"}, None])
@pytest.mark.parametrize("name", [name for name in NETS if "zero point" in name or "int" in name])
def test_sums_of_bytes_are_exact_on_any_processor(name, chip, monkeypatch, tmp_path):
    monkeypatch.setenv("LITE_MLU_CACHE", str(tmp_path))
    monkeypatch.setattr("mlu_sim.execution.native.jit._addresses", {})
    monkeypatch.setattr("mlu_sim.execution.native.jit._generator_digest", lambda: bytes(tmp_path))
    monkeypatch.setattr("mlu_sim.execution.native.product_band._add_fours", fours_without_vnni)
    monkeypatch.setattr(Processor, "byte_product_lanes", 8)
    test_compiled_layers_are_joined_and_exact(name, chip)


def tile(memory, offset):
    return f"{memory}[{offset}]:float32[4, 4] by [4, 1]"


# Each core sums four rows of x by w, in two halves.
TWO_HALVES = f"""\
input x, "x", float32, [8, 8]
output y, "y", float32, [8, 4]
constant w, "w", float32, [4, 8]
kernel "halves", [], cores=2
  load {tile("nram", 0)}, x[0]:float32[8, 8] by [8, 1] @ [4*core, 0]
  load {tile("nram", 64)}, x[0]:float32[8, 8] by [8, 1] @ [4*core, 4]
  load {tile("wram", 0)}, w[0]:float32[4, 8] by [8, 1] @ [0, 0]
  load {tile("wram", 64)}, w[0]:float32[4, 8] by [8, 1] @ [0, 4]
  signal load, a
  wait compute, a
  matmul {tile("nram", 128)}, {tile("nram", 0)}, {tile("wram", 0)}
  matmul {tile("nram", 192)}, {tile("nram", 64)}, {tile("wram", 64)}, partial={tile("nram", 128)}
  signal compute, b
  wait store, b
  store y[0]:float32[8, 4] by [4, 1] @ [4*core, 0], {tile("nram", 192)}
end
"""
PARTIAL = f"partial={tile('nram', 128)}"
FIRST = f"{tile('nram', 0)}, {tile('wram', 0)}"


@pytest.mark.parametrize(
    ("old", "new", "stays_joined"),
    [
        ("", "", True),
        ("@ [4*core, 4]", "@ [4*core, 3]", True),
        ("@ [4*core, 4]", "@ [4*core + 2, 6], fill=3", True),
        ("@ [0, 4]", "@ [0, 4 - core]", True),
        ("@ [4*core, 4]", "@ [4 - 4*core, 4]", False),
        ("@ [0, 4]", "@ [1, 4]", False),
        (PARTIAL, PARTIAL.replace("[4, 1]", "[1, 4]"), False),
        (PARTIAL, PARTIAL.replace("[4, 4]", "[1, 4]"), False),
        (PARTIAL, f"partial={tile('nram', 0)}", False),
        (f", {PARTIAL}", "", False),
        (FIRST, FIRST + ", epilogue={s -> r = max(s, 0.0)}", False),
    ],
)
def test_an_edit_takes_effect_whether_or_not_it_can_be_joined(old, new, stays_joined):
    verified = verify(assemble(TWO_HALVES.replace(old, new), {"w": whole(4, 8)}))
    assert is_joined(verified) == stays_joined
    feeds = {"x": whole(8, 8)}
    got = Executable(verified).run(feeds)["y"]
    np.testing.assert_array_equal(got, run_plainly(verified.program, feeds)["y"])
    assert np.array_equal(got, feeds["x"] @ whole(4, 8).T) == (not old)


def test_padding_times_an_infinite_weight_is_not_a_number():
    w = whole(4, 3, 3, 3)
    w[0, 0, 0, 0] = np.inf
    net = Net()
    net.Conv(net.input(np.ones((1, 3, 7, 7), np.float32)), w, pads=[1] * 4)
    got = only(Executable(verify(program_of(net))).run(net.feeds))[0, 0]
    assert np.isnan(got[0]).all() and np.isnan(got[:, 0]).all() and np.isposinf(got[1:, 1:]).all()
