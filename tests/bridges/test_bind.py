"""Quantized products, and the faults of Paddle-Lite's fc bridge that must not come back."""

import numpy as np
import pytest

import lite_mlu
from support.graphs import Net, assert_close, check, floats, integers, mlp, only, program_of

CODES, STEPS = integers(np.int8, 6, 6), np.float32([0.001, 0.5, 0.02, 3, 0.1, 0.007])
NO_ZERO = np.int8(0)


def quantized_fc(zero=NO_ZERO, axis=1, **attributes):
    net = Net()
    x = net.input(integers(zero.dtype, 5, 6))
    w = net.DequantizeLinear(CODES, STEPS, axis=axis)
    net.Gemm(net.DequantizeLinear(x, 0.03, zero), w, floats(6), **attributes)
    return net


def filters_of(program):
    return [
        program.data[buffer.memory]() for buffer in program.constants if buffer.name == "filter"
    ]


def test_the_models_own_integers_come_back_as_out_by_in():
    (bound,) = filters_of(program_of(quantized_fc()))
    np.testing.assert_array_equal(bound, CODES.T)


@pytest.mark.parametrize("zero", [np.int8(0), np.int8(-128), np.uint8(201), np.int16(-900)])
def test_scales_by_output_channel_run_on_the_integer_unit(zero):
    report = check(quantized_fc(zero)).report
    assert report.macs == {"int16" if zero.itemsize == 2 else "int8": 5 * 6 * 6}


def test_scales_along_the_summed_axis_stay_float():
    assert check(quantized_fc(axis=0)).report.macs.keys() == {"float32"}
    assert check(quantized_fc(axis=0, transB=1)).report.macs.keys() == {"int8"}


def test_a_single_scale_is_the_largest_so_nothing_clips():
    (bound,) = filters_of(program_of(quantized_fc(), per_channel=False))
    np.testing.assert_array_equal(bound, np.rint(CODES * STEPS / STEPS.max()).T)


def test_float_weights_are_transposed_and_any_batch_runs():
    net, weights = Net(), floats(6, 6)
    net.MatMul(net.input(floats(1, 6)), weights)
    model = lite_mlu.load(net.model())
    for batch in (1, 7, 100, 1):
        x = floats(batch, 6)
        assert_close(only(model.run({"x": x}).outputs), x @ weights)


def test_a_filter_shared_by_two_layers_is_never_altered():
    net = Net()
    w = net.DequantizeLinear(CODES, STEPS, axis=1)
    net.Gemm(net.Gemm(net.input(floats(3, 6)), w), w, transB=1)
    proto = net.model()
    before = proto.SerializeToString()
    check(net)
    lite_mlu.load(proto).run(net.feeds)
    assert proto.SerializeToString() == before


def test_weights_are_bound_once_for_all_shapes():
    model = lite_mlu.load(quantized_fc().model())
    first, second = (filters_of(model.plan({"x": (n, 6)}).builds[0].program)[0] for n in (1, 90))
    assert first is second and not first.flags.writeable


def test_a_bound_filter_and_its_weight_share_their_memory():
    net, weights = Net(), floats(6, 4)
    net.MatMul(net.input(floats(1, 6)), weights)
    model = lite_mlu.load(net.model())
    (bound,) = filters_of(model.plan({"x": (1, 6)}).builds[0].program)
    stored = only(model.network.constants).array()
    assert np.shares_memory(bound, stored)
    np.testing.assert_array_equal(stored, weights)


@pytest.mark.parametrize("rows", [1, 3, 40])
def test_a_filter_gives_the_same_values_packed_or_not(rows):
    check(mlp((70, 130, 9), batch=rows))


def test_a_bias_too_large_for_int32_steps_is_kept():
    net = Net()
    x = net.DequantizeLinear(net.input(integers(np.int8, 2, 6)), 0.02)
    net.Gemm(x, net.DequantizeLinear(CODES, 1e-12), floats(6) * 5)
    assert check(net).report.macs.keys() == {"int8"}


def test_padding_is_the_zero_point():
    net = Net()
    x = net.DequantizeLinear(net.input(integers(np.uint8, 1, 3, 5, 5)), 0.03, np.uint8(200))
    net.Conv(
        x, net.DequantizeLinear(integers(np.int8, 4, 3, 3, 3), STEPS[:4], axis=0), pads=[2, 0, 1, 1]
    )
    assert check(net).report.macs.keys() == {"int8"}


@pytest.mark.parametrize("groups", [1, 2])
def test_sums_of_16_bit_products_do_not_overflow(groups):
    net, top = Net(), np.int16(-32768)
    x = net.DequantizeLinear(net.input(np.full((1, 1000, 1), top)), 1.0)
    net.Conv(x, net.DequantizeLinear(np.full((2, 1000 // groups, 1), top), 1.0), group=groups)
    result = lite_mlu.load(net.model()).run(net.feeds)
    assert result.report.macs.keys() == {"int16"}
    assert only(result.outputs).ravel().tolist() == [2**30 * 1000 // groups] * 2


def test_a_chip_without_the_format_names_the_option():
    net = Net()
    net.MatMul(net.input(floats(2, 6)), floats(6, 3))
    report = check(net, host=["MatMul"], chip="mlu270").report
    assert "--precision int8" in report.host_ops[0].reason
    assert report.host_macs == 36
