"""Sums of very many terms, and of none, against exact integers."""

import numpy as np
import pytest

import lite_mlu
from support.graphs import TINY_CHIP, Net, only


def run(net, **options):
    return only(lite_mlu.load(net.model(), **options).run(net.feeds).outputs)


def real(net, codes, zero=0):
    return net.DequantizeLinear(codes, 0.5, np.array(zero, np.uint8))


@pytest.mark.parametrize("terms", [33025, 33026, 140_000])
@pytest.mark.parametrize(("code", "zero"), [(255, 0), (0, 255)])
def test_a_quantized_product_never_wraps(terms, code, zero):
    net, x = Net(), np.full((2, terms), code, np.uint8)
    net.MatMul(real(net, net.input(x), zero), real(net, np.full((terms, 3), 255, np.uint8)))
    np.testing.assert_allclose(run(net), terms * (code - zero) * 255 / 4, rtol=1e-6)


@pytest.mark.parametrize(("channels", "taps"), [(4000, 9), (1, 36_000)])
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_a_quantized_convolution_never_wraps(kind, channels, taps):
    net, x = Net(), np.full((1, channels, taps), 255, np.uint8)
    w = x if kind == "Conv" else x.reshape(channels, 1, taps)
    pads = [0, 0] if kind == "Conv" else [taps - 1] * 2
    getattr(net, kind)(real(net, net.input(x)), real(net, w), pads=pads)
    np.testing.assert_allclose(run(net), [[[36_000 * 255**2 / 4]]], rtol=1e-6)


def test_a_calibrated_product_never_wraps():
    net, x = Net(), np.linspace(0.6, 1, 100_000, dtype=np.float32)[None]
    net.MatMul(net.input(x), np.full((x.size, 1), 1 / x.size, np.float32))
    got = run(net, precision="int8", calibration=[net.feeds], overrides=TINY_CHIP)
    np.testing.assert_allclose(got, 0.8, rtol=0.01)


def test_an_integer_product_wraps_as_its_int32_result_does():
    net, x = Net(), np.full((1, 40_000), 255, np.uint8)
    net.MatMulInteger(net.input(x), x.T)
    assert run(net).item() == 40_000 * 255**2 - 2**32


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize(("kind", "dtype"), [("MatMul", np.float32), ("MatMulInteger", np.int8)])
def test_a_sum_of_no_terms_is_zero(kind, dtype, held, tmp_path):
    net = Net()
    getattr(net, kind)(net.input(np.zeros((165, 0), dtype)), np.zeros((0, 17), dtype))
    (tmp_path / "held").write_text(kind if held else "")
    for _ in range(5):
        np.full(165 * 17, 7, np.int32)  # memory that the result could be given
        np.testing.assert_array_equal(
            run(net, partition_config=tmp_path / "held"), np.zeros((165, 17))
        )
