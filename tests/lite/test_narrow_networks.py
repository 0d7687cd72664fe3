"""A precision over the whole network: what is stored narrow, how it is tuned, and its export."""

import json
import zipfile

import numpy as np
import onnx
import onnxruntime
import pytest

import lite_mlu
from lite_mlu.quantization import calibration
from support.graphs import MODELS, Net, floats, only, onnxruntime_outputs
from support.paddle_programs import unpack

SPREAD = np.geomspace(0.003, 3, 16, dtype=np.float32)


def error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def int8(net, **options):
    return lite_mlu.load(net.model(), **{"precision": "int8", "calibration": [net.feeds]} | options)


def error_of(model, net):
    """On other data than it was calibrated on."""
    feeds = {name: np.ascontiguousarray(x[..., ::-1]) for name, x in net.feeds.items()}
    return error(only(model.run(feeds).outputs), onnxruntime_outputs(net.model(), feeds)[0])


def residual(opset=21):
    net = Net(opset)

    def conv(x, seed, inputs=16, **more):
        return net.Conv(
            x, floats(16, inputs, 3, 3, seed=seed) / 12, floats(16), pads=[1] * 4, **more
        )

    x = net.Relu(conv(net.input(floats(4, 16, 32, 32)), 0))
    x = net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])
    for seed in (1, 3):
        x = net.Relu(net.Add(conv(net.Relu(conv(x, seed)), seed + 1, name=f"second{seed}"), x))
    net.Softmax(conv(net.Concat(x, conv(x, 5), axis=1), 6, 32), axis=1)
    return net


def uneven(depthwise):
    """Its channels differ a thousandfold, and the next filter makes up for that."""
    net = Net()
    first = floats(16, 4, 1, 1) * SPREAD[:, None, None, None]
    x = net.Relu(net.Conv(net.input(floats(8, 4, 12, 12)), first))
    if depthwise:
        net.Conv(x, floats(16, 1, 3, 3) / SPREAD[:, None, None, None], group=16, pads=[1] * 4)
    else:
        net.Conv(x, floats(8, 16, 3, 3) / SPREAD[:, None, None], pads=[1] * 4)
    return net


def float32_bytes(model, net):
    """Of the tensors that lie between kernels."""
    (build,) = model.plans(net.feeds)[0].builds
    graph = build.graph
    nodes = (graph.nodes[op.out] for op in graph.operators if op.out not in graph.outputs.values())
    return sum(4 * node.size for node in nodes if node.dtype == np.float32)


@pytest.mark.parametrize(
    ("precision", "most"), [("int8", 0.04), ("int16", 1e-3), ("float16", 3e-3), ("bfloat16", 0.02)]
)
def test_activations_stay_narrow_through_pools_sums_and_concatenations(precision, most):
    net = residual()
    model = int8(net, precision=precision)
    wide = model.with_options(narrow_activations=False)
    for_the_softmax = 3 * 4 * 4 * 16**3
    assert float32_bytes(model, net) <= for_the_softmax < float32_bytes(wide, net)
    assert model.run(net.feeds).report.cycles < wide.run(net.feeds).report.cycles
    assert error_of(model, net) < most


def test_results_beside_wide_layers_stay_wide():
    net = residual()
    model = int8(net)
    layers = {entry.layer: "model" for entry in model.options.scales if entry.operand == "x"}
    assert error_of(model.with_options(layer_precision=layers), net) < 1e-5


@pytest.mark.parametrize("depthwise", [True, False])
def test_uneven_channels_are_equalized(depthwise):
    net = uneven(depthwise)
    model = int8(net)
    plain = [entry.model_copy(update={"factors": ()}) for entry in model.options.scales]
    assert error_of(model, net) < 0.03 < 0.2 < error_of(model.with_options(scales=plain), net)


def correlated():
    """Its inputs lie near a plane, away from 0, so most errors of weights can be made up for."""
    net = Net()
    x = floats(2000, 4) @ floats(4, 64) + floats(2000, 64) / 50 + 3
    net.Gemm(net.input(x), floats(48, 64, seed=1), transB=1, alpha=0.5)
    return net


@pytest.mark.parametrize(
    "options", [{"precision": "int8"}, {"precision": "model", "weights": "int4"}]
)
def test_weights_are_rounded_with_regard_to_the_output(options, tmp_path):
    net = correlated()
    int8(net, **options).save_scales(tmp_path / "table.toml")
    model = lite_mlu.load(net.model(), scales=tmp_path / "table.toml", **options)
    (want,) = onnxruntime_outputs(net.model(), net.feeds)
    tuned, nearest = (
        error(only(own.run(net.feeds).outputs), want)
        for own in (model, model.with_options(roundings=()))
    )
    assert tuned < 0.85 * nearest


def test_a_table_for_other_weights_only_gives_its_ranges():
    net, other = correlated(), Net()
    other.Gemm(other.input(net.feeds["x"]), floats(48, 64, seed=2), transB=1, alpha=0.5)
    table = int8(net).options
    model = int8(other).with_options(scales=table.scales, roundings=table.roundings)
    outputs = (
        only(own.run(net.feeds).outputs) for own in (model, model.with_options(roundings=()))
    )
    np.testing.assert_array_equal(*outputs)


def test_damaged_nudges_are_refused():
    net = correlated()
    model = int8(net)
    spoilt = [entry.model_copy(update={"nudges": "AAAA"}) for entry in model.options.roundings]
    with pytest.raises(lite_mlu.Error, match=r"nudges .* damaged"):
        model.with_options(roundings=spoilt).run(net.feeds)


@pytest.mark.parametrize(("width", "wide"), [(8, ("touchy",)), (200, ())])
def test_a_touchy_layer_stays_wide_if_it_has_few_of_the_macs(width, wide):
    net, spread = Net(), np.float32([300] + [1] * 255)[:, None]
    x = net.Mul(net.MatMul(net.input(floats(256, 256)), floats(256, 256) / 16), spread)
    net.Div(net.MatMul(x, floats(256, width) / 16, name="touchy"), spread)
    assert int8(net).options.wide_layers == wide


def test_cycles_need_no_calibration_but_values_and_files_do(tmp_path):
    net = residual()
    model = int8(net, calibration=None)
    guessed, real = (own.estimate({"x": net.feeds["x"].shape}) for own in (model, int8(net)))
    assert guessed.cycles == pytest.approx(real.cycles, rel=0.15)
    for attempt in (lambda: model.run(net.feeds), lambda: model.save(tmp_path / "m.lmlu")):
        with pytest.raises(lite_mlu.Error, match="needs calibration data"):
            attempt()
    assert not list(tmp_path.iterdir())


def test_a_table_of_version_1_rounds_only_the_operands_to_the_nearest(tmp_path):
    net, x, w = Net(), floats(9, 5), floats(5, 3)
    net.MatMul(net.input(x), w, name="fc")
    row = '{ layer = "fc", operand = "x", format = "int8", low = -1.0, high = 1.55 }'
    (tmp_path / "old.toml").write_text(f"version = 1\nranges = [{row}]\n")
    steps = abs(w).max(0) / 127
    want = np.rint(x * 100).clip(-100, 155) / 100 @ (np.rint(w / steps) * steps)
    model = int8(net, calibration=None, scales=tmp_path / "old.toml")
    np.testing.assert_allclose(only(model.run(net.feeds).outputs), want, atol=1e-5)


def test_an_archive_of_version_1_keeps_its_activations_wide(tmp_path):
    net = residual()
    model = int8(net, precision="float16", calibration=None)
    model.save(tmp_path / "new.lmlu")
    with (
        zipfile.ZipFile(tmp_path / "new.lmlu") as new,
        zipfile.ZipFile(tmp_path / "old.lmlu", "w") as old,
    ):
        manifest = json.loads(new.read("manifest.json")) | {"version": 1}
        del manifest["options"]["narrow_activations"]
        old.writestr("manifest.json", json.dumps(manifest))
        for name in manifest["files"]:
            old.writestr(name, new.read(name))
    assert lite_mlu.load(tmp_path / "new.lmlu").options == model.options
    assert not lite_mlu.load(tmp_path / "old.lmlu").options.narrow_activations


def exported_and_own(model, feeds, folder):
    model.save(folder / "out.onnx", {name: x.shape for name, x in feeds.items()})
    proto = onnx.load(folder / "out.onnx")
    onnx.checker.check_model(proto, full_check=True)
    assert {node.domain for node in proto.graph.node} == {""}
    return zip(onnxruntime_outputs(proto, feeds), model.run(feeds).outputs.values(), strict=True)


@pytest.mark.parametrize("net", [residual(), residual(11), uneven(True), correlated()])
def test_onnxruntime_agrees_on_an_exported_model(net, tmp_path):
    ((theirs, ours),) = exported_and_own(int8(net), net.feeds, tmp_path)
    lost = error(ours, onnxruntime_outputs(net.model(), net.feeds)[0])
    assert error(theirs, ours) < lost / 2


@pytest.mark.parametrize("batch", [(), (2,)])
def test_onnxruntimes_optimizer_takes_an_exported_model(batch, tmp_path):
    """Large codes on both sides would saturate its signed kernel."""
    net = Net()
    x, w = (abs(own).clip(0.8, 1) for own in (floats(2, 9, 16), floats(*batch, 16, 8)))
    net.Add(net.MatMul(net.input(x), w), floats(8))
    int8(net).save(tmp_path / "out.onnx", {"x": (2, 9, 16)})
    (got,) = onnxruntime.InferenceSession(tmp_path / "out.onnx").run(None, net.feeds)
    assert error(got, onnxruntime_outputs(net.model(), net.feeds)[0]) < 0.02


def test_a_paddle_model_is_exported_too(tmp_path):
    feeds, _ = unpack("pir", "convolutions", tmp_path)
    model = lite_mlu.load(tmp_path, precision="int8", calibration=[feeds])
    for theirs, ours in exported_and_own(model, feeds, tmp_path):
        assert error(theirs, ours) < 1e-5


def test_what_cannot_be_exported_is_refused(tmp_path):
    net = correlated()
    with pytest.raises(lite_mlu.Error, match="int8 or int16"):
        int8(net, precision="float16").save(tmp_path / "out.onnx", {"x": (1, 64)})
    net = Net()
    net.Neg(net.NonZero(net.MatMul(net.input(floats(1, 64)), floats(64, 2))))
    with pytest.raises(lite_mlu.Error, match=r"NonZero.*cannot be exported"):
        int8(net).save(tmp_path / "out.onnx", {"x": (1, 64)})


def test_a_model_without_products_needs_no_scales():
    net = Net()
    net.Relu(net.input(floats(3, 4)))
    assert error_of(int8(net), net) == 0


KEPT = np.arange(10) % 3 > 0
FILLINGS = {
    "pad": lambda net, x, filler: net.Pad(x, [0] * 6 + [1, 1], filler),
    "where": lambda net, x, filler: net.Where(KEPT, x, filler),
    "constant mask": lambda net, x, filler: net.Add(x, np.where(KEPT, np.float32(0), filler)),
    "concat": lambda net, x, filler: net.Concat(x, np.full((1, 8, 10, 1), filler), axis=3),
}


def pooled_after(filling):
    net = Net()
    w = floats(8, 8, 3, 3) / 8
    filled = filling(net, net.Conv(net.input(floats(1, 8, 12, 12)), w))
    net.Conv(net.MaxPool(filled, kernel_shape=[3, 3], strides=[2, 2]), w)
    return net


@pytest.mark.parametrize("filling", FILLINGS)
@pytest.mark.parametrize("filler", [np.float32(-np.inf), np.finfo(np.float32).min])
@pytest.mark.parametrize(("precision", "most"), [("float16", 3e-3), ("int8", 0.05)])
def test_a_filler_before_a_maximum_is_no_value(filling, filler, precision, most):
    net = pooled_after(lambda net, x: FILLINGS[filling](net, x, filler))
    assert error_of(int8(net, precision=precision), net) < most


def test_calibration_finds_a_filler_that_is_fed():
    mask = np.where(KEPT, 0, -np.inf).astype(np.float32)
    net = pooled_after(lambda net, x: net.Add(x, net.input(mask)))
    assert error_of(int8(net), net) < 0.05


@pytest.mark.parametrize("opset", [13, 21, 23])
def test_an_export_has_the_version_of_its_opset_and_a_type_for_each_output(opset, tmp_path):
    net = Net(opset)
    product = net.MatMul(net.input(floats(4, 8)), floats(8, 8))
    model = lite_mlu.load(
        net.model(product, net.NonZero(product)), precision="int8", calibration=[net.feeds]
    )
    model.save(tmp_path / "out.onnx", {"x": (4, 8)})
    proto = onnx.load(tmp_path / "out.onnx")
    onnx.checker.check_model(proto, full_check=True)
    assert proto.ir_version == (11 if opset == 23 else 10)


def sparse_features(width, count, seed, noise):
    random = np.random.default_rng(seed)
    hot = np.eye(width)[random.integers(0, width, count)]
    return np.float32(hot + noise * random.standard_normal(hot.shape))


@pytest.mark.parametrize("noise", [0, 1e-4])
@pytest.mark.parametrize(("width", "count"), [(200, 100), (60, 300), (40, 1)])
def test_channels_that_calibration_hardly_saw_are_not_ruined(width, count, noise):
    net = Net()
    net.MatMul(net.input(sparse_features(width, count, 0, noise)), floats(width, 32))
    unseen = {"x": sparse_features(width, 300, 1, noise)}
    got = only(int8(net).run(unseen).outputs)
    assert error(got, onnxruntime_outputs(net.model(), unseen)[0]) < 0.03


@pytest.mark.parametrize("count", [1, 2, 5, 40])
def test_factors_are_no_worse_on_other_data_than_none(count, monkeypatch):
    images = np.load(MODELS / "digits.npz")["image"]
    path, unseen = MODELS / "digits_float.onnx", {"image": images[100:]}

    def lost():
        model = lite_mlu.load(path, precision="int8", calibration=[{"image": images[:count]}])
        return error(*(only(own.run(unseen).outputs) for own in (model, lite_mlu.load(path))))

    with_factors = lost()
    monkeypatch.setattr(calibration, "factors_for", lambda *_: ())
    assert with_factors <= 1.2 * lost()
