import tracemalloc

import numpy as np
import pytest
from PIL import Image

import lite_mlu
from lite_mlu.quantization.histogram import METHODS, Histogram
from support.graphs import MODELS, Net, floats, integers, mlp, only, onnxruntime_outputs

NET = mlp((32, 48, 48, 16), batch=256)
FEEDS, (WANT,) = NET.feeds, onnxruntime_outputs(NET.model(), NET.feeds)


def load(precision, net=NET, **options):
    return lite_mlu.load(net.model(), precision=precision, **{"calibration": [net.feeds]} | options)


def error(model, feeds=FEEDS, want=WANT):
    return np.linalg.norm(only(model.run(feeds).outputs) - want) / np.linalg.norm(want)


@pytest.mark.parametrize(
    ("precision", "low", "high"),
    [
        ("float16", 5e-5, 1e-3),
        ("bfloat16", 1e-3, 8e-3),
        ("int16", 5e-6, 2e-4),
        ("int8", 2e-3, 2e-2),
    ],
)
def test_each_precision_has_the_error_of_its_format(precision, low, high):
    model = load(precision)
    assert low < error(model) < high
    assert model.run(FEEDS).report.macs.keys() == {precision}


def test_convolutions_and_attention_on_an_integer_chip():
    net = Net()
    y = net.Relu(net.Conv(net.input(floats(2, 3, 8, 8)), floats(6, 3, 3, 3), pads=[1] * 4))
    y = net.ConvTranspose(
        net.Conv(y, floats(6, 1, 3, 3), group=6), floats(6, 2, 2, 2), strides=[2, 2]
    )
    net.MatMul(y, net.Transpose(y, perm=[0, 1, 3, 2]))
    model = load("int8", net, chip="mlu270")
    assert error(model, net.feeds, onnxruntime_outputs(net.model(), net.feeds)[0]) < 0.03
    assert not model.run(net.feeds).report.host_ops


def test_each_product_inside_an_operator_has_its_own_ranges():
    net = Net(23)
    net.Attention(
        *(net.input(floats(1, 2, 9, 8, seed=i) * size) for i, size in enumerate([1, 1, 500]))
    )
    model = load("int8", net, chip="mlu270")
    assert {entry.operand for entry in model.options.scales} == {"x", "w", "x2", "w2"}
    assert error(model, net.feeds, onnxruntime_outputs(net.model(), net.feeds)[0]) < 0.03


def test_scales_by_channel_keep_small_channels():
    net, sizes = Net(), np.float32([1, 1000])
    net.Div(net.MatMul(net.input(floats(50, 9)), floats(9, 2) * sizes), sizes)
    (want,) = onnxruntime_outputs(net.model(), net.feeds)
    by_channel, by_tensor = (
        error(load("int8", net, per_channel=b), net.feeds, want) for b in (True, False)
    )
    assert by_channel < 0.02 < 0.3 < by_tensor


def test_one_layer_in_another_format():
    layers = (
        load("int8", layer_precision={"fc1": "float16", "fc2": "model"}).run(FEEDS).report.layers
    )
    assert [layer.format for layer in layers if layer.format] == ["int8", "float16", "float32"]
    with pytest.raises(lite_mlu.Error, match="Did you mean"):
        load("int8", layer_precision={"fc9": "int16"})


def test_ranges_of_each_method():
    values, histogram = (
        np.random.default_rng(0).laplace(0, 1, 10**6).astype(np.float32),
        Histogram(),
    )
    for part in np.split(values[np.argsort(np.abs(values))], 10):  # so that the bins have to grow
        histogram.add(part)
    ranges = {name: method(histogram, 255) for name, method in METHODS.items()}

    def squared_error(low, high):
        step = (high - low) / 255
        return np.mean((np.clip(np.rint(values / step) * step, low, high) - values) ** 2)

    assert ranges["abs-max"] == (values.min(), values.max())
    assert ranges["percentile"] == pytest.approx(np.quantile(values, [1e-5, 1 - 1e-5]), rel=0.01)
    assert squared_error(*ranges["mse"]) <= 1.02 * min(
        squared_error(-r, r) for r in np.arange(5, 14, 0.5)
    )


def test_calibration_from_a_file_a_folder_or_an_iterable_is_the_same(tmp_path):
    np.savez_compressed(tmp_path / "all.npz", **FEEDS, labels=np.arange(7))
    (tmp_path / "parts").mkdir()
    np.savez(tmp_path / "parts" / "a.npz", FEEDS["x"][:100])
    np.save(tmp_path / "parts" / "b.npy", np.asfortranarray(FEEDS["x"][100:]))
    (tmp_path / "parts" / "._a.npz").write_bytes(b"what macOS leaves")
    rows = ({"x": row[None]} for row in FEEDS["x"])
    expected = [entry.high for entry in load("int8").options.scales]
    for data in (tmp_path / "all.npz", str(tmp_path / "parts"), rows):
        assert [
            entry.high for entry in load("int8", calibration=data).options.scales
        ] == pytest.approx(expected, rel=1e-5)


def test_calibration_from_images(tmp_path):
    net = Net()
    net.Conv(net.input(floats(1, 3, 8, 8), shape=[1, 3, 8, 8]), floats(2, 3, 1, 1))
    for level in (51, 102):
        Image.new("RGB", (20, 10), (level,) * 3).save(tmp_path / f"{level}.png")
    assert load("int8", net, calibration=tmp_path, calibration_method="abs-max").options.scales[
        0
    ].high == pytest.approx(0.4)


def test_a_large_file_is_streamed(tmp_path):
    np.savez_compressed(tmp_path / "big.npz", x=np.ones((1_000_000, 32), np.float32))
    tracemalloc.start()
    load("int8", calibration=tmp_path / "big.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64e6  # half the array


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "is empty"),
        ([{"x": FEEDS["x"][:0]}], "is empty"),
        ([FEEDS, {"y": 1}], "batch 2: .*no input 'y'"),
        ([{"x": FEEDS["x"] * np.float32(np.inf)}], "infinity reaches layer 'fc0'"),
        (7, "iterable of dicts"),
    ],
)
def test_bad_calibration_data(data, message):
    with pytest.raises(lite_mlu.Error, match=message):
        load("int8", calibration=data)


def test_float16_overflow_names_its_layer():
    net = Net()
    net.MatMul(net.MatMul(net.input(floats(2, 3)), floats(3, 3) * 1e4, name="loud"), floats(3, 3))
    with pytest.raises(lite_mlu.Error, match="'loud' overflows float16"):
        load("float16", net).run({"x": floats(2, 3) * 100})
    net.MatMul(net.input(floats(2, 3)), floats(3, 3) * 1e6, name="heavy")
    with pytest.raises(lite_mlu.Error, match=r"'heavy'.*overflow float16"):
        load("float16", net).run(net.feeds)


def test_the_scale_table_as_people_save_it(tmp_path):
    model, path = load("int8"), tmp_path / "scales.toml"
    model.save_scales(path)
    path.write_bytes(
        ("\ufeff" + path.read_text().replace("\n", "\r\n").replace(" = ", "=")).encode()
    )
    assert load("int8", calibration=None, scales=path).options == model.options


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("low =", "lwo =", "range 1: .*Did you mean 'low'"),
        ("low = 0.0", "low = 99.0", "above high"),
        ("low = 0.0", "low = nan", "finite"),
        ('"fc1"', '"fc0"', "another int8 range"),
        ('"fc1"', '"fc7"', "no layer 'fc7'"),
        ("version = 3", "version = 4", "a version up to 3"),
        ("]\n", "", "not a scale table"),
    ],
)
def test_mistakes_in_the_scale_table(old, new, message, tmp_path):
    load("int8").save_scales(path := tmp_path / "scales.toml")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(lite_mlu.Error, match=message):
        load("int8", calibration=None, scales=path)


@pytest.mark.parametrize(("layer", "factor"), [("fc0", 0.1), ("fc1", 40), ("fc2", 0.2)])
def test_compare_ranks_a_wrong_scale_first(layer, factor):
    model = load("int8")
    spoiled = [
        e.model_copy(update={"high": e.high * factor}) if e.layer == layer else e
        for e in model.options.scales
    ]
    worst, second, *_ = lite_mlu.compare(model.with_options(scales=spoiled), FEEDS).layers
    assert worst.name == layer and worst.alone.sqnr_db < second.alone.sqnr_db - 10
    assert (worst.saturated > 0.01) == (factor < 1)


def test_compares_figures_are_the_errors_of_the_outputs():
    comparison = lite_mlu.compare(load("int8"), FEEDS)
    last = next(layer for layer in comparison.layers if layer.name == comparison.order[-1])
    assert only(comparison.outputs) == last.so_far
    assert last.so_far.relative_error == pytest.approx(error(load("int8")), rel=1e-3)


@pytest.mark.parametrize("form", ["qdq", "qoperator", "dynamic"])
def test_compare_on_a_model_that_arrives_quantized(form):
    net, zero = Net(), np.uint8(128)
    x = net.input(floats(64, 16))
    for i, step in enumerate([0.03, 0.004, 0.03]):
        codes = integers(np.int8, 16, 16, seed=i)
        if form == "dynamic":
            x = net.Mul(x, np.float32([1] * 15 + [200 if i == 1 else 1]))
            q, scale, offset = net.DynamicQuantizeLinear(x, outputs=3, name=f"q{i}")
            x = net.Mul(net.Cast(net.MatMulInteger(q, codes, offset), to=1), net.Mul(scale, 0.003))
        elif form == "qdq":
            x = net.DequantizeLinear(net.QuantizeLinear(x, step, zero, name=f"q{i}"), step, zero)
            x = net.MatMul(x, net.DequantizeLinear(codes, 0.003))
        else:
            x = net.QuantizeLinear(x, 0.03, zero) if i == 0 else x
            x = net.QLinearMatMul(x, 0.03, zero, codes, 0.003, np.int8(0), step, zero, name=f"q{i}")
    layers = lite_mlu.compare(lite_mlu.load(net.model()), net.feeds).layers
    assert all(layer.so_far.sqnr_db > 30 for layer in layers if layer.name == "q0")
    assert layers[0].name.startswith("q") and (
        form == "dynamic" or (layers[0].name, layers[0].saturated > 0.2) == ("q1", True)
    )


def test_a_relu_that_a_quantizer_performs_is_no_error():
    net = Net()
    net.DequantizeLinear(
        net.QuantizeLinear(net.input(floats(999)), 0.02, np.int8(-128)), 0.02, np.int8(-128)
    )
    worst = lite_mlu.compare(lite_mlu.load(net.model()), net.feeds).layers[0]
    assert worst.alone.sqnr_db > 35 and worst.saturated == 0


def test_compare_on_a_paddle_lite_model():
    comparison = lite_mlu.compare(
        lite_mlu.load(MODELS / "digits_int8_paddle"), dict(np.load(MODELS / "digits.npz"))
    )
    assert {layer.name for layer in comparison.layers[:2]} == {"fc1", "fc2"}
    assert 30 < only(comparison.outputs).sqnr_db < 60


def test_widening_picks_the_layer_that_matters():
    """The outliers lie along no one channel, so no factor evens them out."""
    net, spread = Net(), np.float32([300] + [1] * 511)[:, None]
    x = net.MatMul(net.input(floats(512, 256)), floats(256, 256) / 16, name="a")
    x = net.MatMul(net.Mul(x, spread), floats(256, 256, seed=1) / 16, name="b")
    net.MatMul(net.Div(x, spread), floats(256, 256, seed=2) / 16, name="c")
    widening = lite_mlu.widen(load("int8", net).with_options(token_layers=()), [net.feeds], 0.03)
    assert widening.widened == {"b": "int16"}
    assert (
        error(widening.model, net.feeds, onnxruntime_outputs(net.model(), net.feeds)[0])
        <= 0.03
        < widening.before.error
    )
    assert widening.after.cycles < load("int16", net).run(net.feeds).report.cycles


def test_widening_says_when_the_bound_is_out_of_reach():
    with pytest.raises(lite_mlu.Error, match="cannot be reached on mlu270"):
        lite_mlu.widen(load("int8", chip="mlu270"), [FEEDS], 1e-7)
