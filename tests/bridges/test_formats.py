"""Weights and activations in each format, and in each combination, against plain NumPy."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

import lite_mlu
from mlu_sim.isa.text import assemble, disassemble
from mlu_sim.reference.machine import run_plainly
from support import formats
from support.formats import ALL_FORMATS, E2M1, E4M3, ROUNDINGS
from support.graphs import (
    TINY_CHIP,
    Net,
    assert_close,
    check,
    floats,
    integers,
    only,
    onnxruntime_outputs,
    program_of,
)

SMALL_CHIP = TINY_CHIP | {"nram_bytes": 8192, "wram_bytes": 4096, "sram_bytes": 16384}
CHIPS = {
    "plain": {},
    "all formats": ALL_FORMATS,
    "small": SMALL_CHIP,
    "small, all formats": SMALL_CHIP | ALL_FORMATS,
}
PRECISIONS = ("model", "bfloat16", "int16", "int8", "float8", "mxfp4")
WEIGHTS = ("model", "int8", "int4", "float8", "mxfp4")
COMBINATIONS = list(itertools.product(PRECISIONS, WEIGHTS, ("model", "2:4")))


def weights_as_multiplied(w, precision, weights, sparsity):
    w = ROUNDINGS[weights](formats.two_of_four(w) if sparsity == "2:4" else w)
    keeps_them = weights == precision or (weights, precision) == ("int8", "int16")
    if precision == "mxfp4" and weights not in ("model", "mxfp4"):
        return formats.bfloat16(w)
    return w if keeps_them else ROUNDINGS[precision](w)


def options(precision, weights, sparsity):
    return {"precision": precision, "weights": weights, "sparsity": sparsity, "per_token": True}


@pytest.mark.parametrize(("precision", "weights", "sparsity"), COMBINATIONS)
def test_a_matrix_product(precision, weights, sparsity):
    rng = np.random.default_rng(COMBINATIONS.index((precision, weights, sparsity)))
    for overrides in CHIPS.values():
        rows, columns, depth = rng.integers(1, [20, 70, 150]).tolist()
        x, w, bias = floats(2, rows, depth), floats(columns, depth), floats(columns)
        net = Net()
        net.Add(net.MatMul(net.input(x), w.T), bias)
        settings = options(precision, weights, sparsity) | {"overrides": overrides}
        result = lite_mlu.load(net.model(), **settings).run(net.feeds)
        multiplied = weights_as_multiplied(w, precision, weights, sparsity)
        want = ROUNDINGS[precision](x) @ multiplied.T + bias
        assert not result.report.host_ops
        assert_close(only(result.outputs), want)
        assert result.report.least_cycles <= result.report.cycles
        program = program_of(net, **settings)
        constants = {name: get() for name, get in program.data.items()}
        assert_close(only(run_plainly(assemble(disassemble(program), constants), net.feeds)), want)


@pytest.mark.parametrize(
    ("precision", "weights", "sparsity"), COMBINATIONS[1::6] + COMBINATIONS[-2:]
)
def test_a_product_in_panels_on_many_cores(precision, weights, sparsity):
    x, w, net = floats(3, 2050), floats(1100, 2050), Net()
    net.MatMul(net.input(x), w.T)
    chip = ALL_FORMATS | {"dram.kind": "hbm2", "wram_bytes": 1 << 17}
    model = lite_mlu.load(net.model(), overrides=chip, **options(precision, weights, sparsity))
    want = ROUNDINGS[precision](x) @ weights_as_multiplied(w, precision, weights, sparsity).T
    assert_close(only(model.run(net.feeds).outputs), want)


@pytest.mark.parametrize("precision", ["model", "int8", "float8"])
@pytest.mark.parametrize("weights", ["model", "int8", "float8"])
@pytest.mark.parametrize("sparsity", ["model", "2:4"])
@pytest.mark.parametrize(("groups", "taps"), [(1, 1), (2, 3)])
def test_a_convolution(precision, weights, sparsity, groups, taps):
    x, w = floats(2, 32, 6, 5), floats(6, 32 // groups, taps, taps)
    rows = w.transpose(0, 2, 3, 1).reshape(6, -1)
    multiplied = weights_as_multiplied(rows, precision, weights, sparsity)

    def network(x, w):
        net = Net()
        net.Conv(net.input(x), w, floats(6), group=groups, pads=[taps // 2] * 4)
        return net

    rounded = network(
        ROUNDINGS[precision](x.reshape(2, -1)).reshape(x.shape),
        multiplied.reshape(6, taps, taps, -1).transpose(0, 3, 1, 2),
    )
    (want,) = onnxruntime_outputs(rounded.model(), rounded.feeds)
    net = network(x, w)
    for overrides in CHIPS.values():
        settings = options(precision, weights, sparsity) | {"overrides": overrides}
        assert_close(only(lite_mlu.load(net.model(), **settings).run(net.feeds).outputs), want)
    assert_close(only(run_plainly(program_of(net, **settings), net.feeds)), want)


def awkward_rows():
    """Ties, the ends of the range, subnormals, a block of zeros, and a ragged last block."""
    rows = np.zeros((6, 75), np.float32)
    rows[0, :16] = [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.25, -0.75, -2.5, -5, 7.9, 7, 0.26, 0]
    rows[1, :8] = [448, 2**-10, 3 * 2**-10, 2**-9, 17, 19, -432, 2**-6 - 2**-10]
    rows[2, :6] = [127, 0.5, 1.5, 2.5, -126.5, -0.5]
    rows[3, 64:] = floats(11) * 1e-20
    rows[4] = floats(75) * np.exp2(np.arange(75) % 30 - 15)
    return rows


@pytest.mark.parametrize("name", WEIGHTS[1:])
def test_weights_are_rounded_as_specified(name):
    w, net = awkward_rows(), Net()
    net.MatMul(net.input(np.eye(75, dtype=np.float32)), w.T)
    got = only(lite_mlu.load(net.model(), weights=name).run(net.feeds).outputs)
    np.testing.assert_array_equal(got.T, ROUNDINGS[name](w))


@pytest.mark.parametrize("name", PRECISIONS[2:])
@pytest.mark.parametrize("overrides", [{}, ALL_FORMATS], ids=["widened", "native"])
def test_activations_are_rounded_as_specified(name, overrides):
    x, net = awkward_rows(), Net()
    x = np.vstack([x, x[:2]])
    x[-2, 3], x[-1, 40] = np.nan, np.inf
    net.MatMul(net.input(x), np.eye(75, dtype=np.float32))
    model = lite_mlu.load(net.model(), overrides=overrides, precision=name, per_token=True)
    got = only(model.run(net.feeds).outputs)
    np.testing.assert_allclose(got[:-2], ROUNDINGS[name](x[:-2]), rtol=1e-6)
    assert np.isnan(got[-2:]).all()


@pytest.mark.parametrize("name", WEIGHTS[1:])
@pytest.mark.parametrize("odd", [np.nan, np.inf])
def test_weights_that_are_not_finite_are_refused(name, odd):
    w, net = floats(40, 3), Net()
    w[7, 1] = odd
    net.MatMul(net.input(floats(2, 40)), w)
    with pytest.raises(lite_mlu.Error, match="not finite"):
        lite_mlu.load(net.model(), weights=name).run(net.feeds)


def report_of(w, overrides=None, rows=1, **settings):
    net = Net()
    net.MatMul(net.input(floats(rows, len(w))), w)
    return lite_mlu.load(net.model(), overrides=overrides, **settings).estimate(
        {"x": (rows, len(w))}
    )


@pytest.mark.parametrize(
    ("settings", "bits"),
    [
        ({"weights": "float8"}, 8),
        ({"weights": "mxfp4"}, 4.25),
        ({"precision": "mxfp4"}, 4.25),
        ({"precision": "int8", "weights": "int4"}, 4.5),
        ({"precision": "float8", "weights": "mxfp4"}, 4.25),
        ({"precision": "int8", "sparsity": "2:4"}, 5),
        ({"weights": "int4", "sparsity": "2:4"}, 3.5),
        ({"precision": "bfloat16", "sparsity": "2:4"}, 9),
    ],
    ids=str,
)
@pytest.mark.parametrize("overrides", [{}, ALL_FORMATS], ids=["widened", "native"])
def test_weights_cross_dram_in_their_own_bits(settings, bits, overrides):
    report = report_of(floats(1024, 2048), overrides, **settings)
    assert bits <= 8 * report.to_dict()["dram_bytes"] / 2**21 < bits + 0.3


def test_a_unit_is_as_much_faster_as_the_chip_says():
    w, one_core = floats(2048, 512), {"clusters": 1, "cores_per_cluster": 1}

    def matrix_cycles(**settings):
        (layer,) = report_of(w, ALL_FORMATS | one_core, 1024, per_token=True, **settings).layers
        return layer.matrix_cycles

    dense = matrix_cycles(precision="int8")
    assert 0.45 < matrix_cycles(precision="int8", sparsity="2:4") / dense < 0.6
    assert 0.45 < matrix_cycles(precision="float8") / dense < 0.6
    assert 0.22 < matrix_cycles(precision="mxfp4") / dense < 0.35


@pytest.mark.parametrize("quantized", [False, True])
def test_weights_that_are_pruned_already_are_recognized(quantized):
    net, w = Net(), formats.two_of_four(floats(48, 64)).T
    x = net.input(floats(5, 64))
    if quantized:
        x = net.DequantizeLinear(net.QuantizeLinear(x, 0.05, np.uint8(99)), 0.05, np.uint8(99))
        w = net.DequantizeLinear(np.rint(30 * w).astype(np.int8), 0.01)
    net.MatMul(x, w)
    result = lite_mlu.load(net.model(), overrides=ALL_FORMATS).run(net.feeds)
    assert_close(only(result.outputs), onnxruntime_outputs(net.model(), net.feeds)[0])
    assert sum(result.report.macs.values()) == 5 * 32 * 48
    assert sum(report_of(floats(64, 48), ALL_FORMATS).macs.values()) == 64 * 48


@pytest.mark.parametrize(
    ("settings", "note"),
    [
        (
            {"precision": "float8"},
            "mlu370 has no float8, so those values are multiplied as bfloat16",
        ),
        ({"precision": "mxfp4"}, "mlu370 has no mxfp4"),
        ({"precision": "mxfp4", "weights": "int4", "overrides": ALL_FORMATS}, "not in mxfp4"),
        ({"sparsity": "2:4"}, "no mode for 2:4 weights"),
    ],
)
def test_the_report_says_what_was_widened(settings, note):
    (found,) = report_of(floats(64, 8), **settings).to_dict()["notes"]
    assert note in found


def test_a_chip_without_any_format_for_it_refuses():
    lacking = {f"matrix.rate.{name}": 0 for name in ("float16", "bfloat16", "float32")}
    (op,) = report_of(floats(64, 8), lacking, precision="float8").host_ops
    assert "has no float8" in op.reason


def test_a_guessed_rate_of_widening_gets_a_note_where_it_counts(tmp_path):
    chip = tmp_path / "wide.toml"
    sizes = "nram_bytes = 4194304\nwram_bytes = 4194304\nsram_bytes = 4194304\nclock_hz = 1e9"
    units = "matrix = { rows = 128, cols = 128, rate.float32 = 1 }\ndram.bytes_per_cycle = 1500"
    chip.write_text(f"clusters = 1\ncores_per_cluster = 4\n{sizes}\n{units}\n")
    w = floats(1024, 1024)
    (note,) = report_of(w, chip=chip, weights="int4").notes
    assert "matrix.widened_per_cycle" in note
    assert not report_of(w, chip=chip).notes
    assert not report_of(w, {"matrix.widened_per_cycle": 64}, chip=chip, weights="int4").notes


@pytest.mark.parametrize("weights", ["int4", "float8"])
def test_other_weights_meet_a_quantized_models_activations(weights):
    net, codes = Net(), integers(np.int8, 64, 9)
    x = integers(np.uint8, 5, 64)
    net.MatMul(
        net.DequantizeLinear(net.input(x), 0.5, np.uint8(7)), net.DequantizeLinear(codes, 0.25)
    )
    result = lite_mlu.load(net.model(), weights=weights).run(net.feeds)
    w = codes.T * np.float32(0.25)
    w = formats.int8(formats.int4(w)) if weights == "int4" else w
    assert_close(only(result.outputs), (x - np.float32(7)) / 2 @ w.T)
    assert list(result.report.macs) == ["int8"]
    assert len(result.report.notes) == (weights == "float8")


@pytest.mark.parametrize("codes", [E4M3, ml_dtypes.float8_e5m2])
@pytest.mark.parametrize("kind", ["MatMul", "Conv"])
def test_a_float8_model_multiplies_in_float8(codes, kind):
    net, zero = Net(), np.zeros((), codes)
    shapes = ((7, 40), (40, 9)) if kind == "MatMul" else ((1, 4, 5, 5), (9, 4, 3, 3))
    x = net.QuantizeLinear(net.input(200 * floats(*shapes[0])), 0.5, zero)
    w = net.DequantizeLinear(floats(*shapes[1]).astype(E4M3), floats(9), axis=kind == "MatMul")
    getattr(net, kind)(net.DequantizeLinear(x, 0.5, zero), w)
    assert list(check(net).report.macs) == ["bfloat16"]
    result = lite_mlu.load(net.model(), overrides=ALL_FORMATS).run(net.feeds)
    assert_close(only(result.outputs), onnxruntime_outputs(net.model(), net.feeds)[0])
    assert list(result.report.macs) == ["float8"]


def test_a_float4_model_runs_on_the_chip():
    net, x, codes = Net(opset=23), 4 * floats(3, 64), (3 * floats(64, 10)).astype(E2M1)
    scales, steps = np.abs(floats(4, 10)), np.abs(floats(3, 2)) + 0.5
    blocks = {"axis": 1, "block_size": 32}
    rounded = net.QuantizeLinear(net.input(x), steps, output_dtype=TensorProto.FLOAT4E2M1, **blocks)
    w = net.DequantizeLinear(codes, scales, axis=0, block_size=16)
    net.MatMul(net.DequantizeLinear(rounded, steps, **blocks), w)
    result = lite_mlu.load(net.model()).run(net.feeds)
    by_term = steps.repeat(32, 1)
    left = (x / by_term).astype(E2M1).astype(np.float32) * by_term
    assert_close(only(result.outputs), left @ (codes.astype(np.float32) * scales.repeat(16, 0)))
    assert not result.report.host_ops


@pytest.mark.parametrize("sparsity", [None, "2:4"])
@pytest.mark.parametrize("weights", ["int8", "int4", "mxfp4"])
def test_weights_that_are_rounded_in_pieces_are_the_same(weights, sparsity, monkeypatch):
    def result():
        net = Net()
        net.MatMul(net.input(floats(3, 200)), floats(200, 37))
        return only(
            lite_mlu.load(net.model(), weights=weights, sparsity=sparsity).run(net.feeds).outputs
        )

    whole = result()
    monkeypatch.setattr("mlu_bridges.weights.pieces._ELEMENTS_AT_ONCE", 1000)
    np.testing.assert_array_equal(result(), whole)
