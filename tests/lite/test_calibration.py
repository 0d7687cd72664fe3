"""What calibration costs, what it says of itself, and what it leaves in files."""

import json
import warnings

import numpy as np
import onnx
import pytest

import lite_mlu
from lite_mlu.data.labels import read_labels
from lite_mlu.quantization.judge import Judge
from support.commands import lite_mlu_command
from support.graphs import MODELS, Net, assert_close, floats, only, onnxruntime_outputs

DIGITS, DIGITS_DATA = MODELS / "digits_float.onnx", MODELS / "digits.npz"


def normalized_layers(depth, width=64):
    net = Net()
    y = net.input(floats(1, 16, width), "x", ["batch", 16, width])
    for layer in range(depth):
        y = net.MatMul(y, floats(width, width, seed=layer), name=f"fc{layer}")
        y = net.LayerNormalization(y, np.ones(width, np.float32))
    return net.model()


def uneven_rows(items, seed=0):
    return {"x": floats(items, 16, 64, seed=seed) * np.float32([100, *[1] * 15])[:, None]}


def calibrated(model, data):
    return lite_mlu.load(model, precision="int8", calibration=data)


def error(loaded, model, feeds):
    (want,) = onnxruntime_outputs(model, feeds)
    return np.linalg.norm(only(loaded.run(feeds).outputs) - want) / np.linalg.norm(want)


def test_rows_of_different_sizes_get_scales_of_their_own():
    model, unseen = normalized_layers(2), uneven_rows(4, seed=1)
    loaded = calibrated(model, uneven_rows(16))
    assert "fc0" in loaded.options.token_layers
    assert loaded.run(unseen).report.macs.keys() == {"int8"}
    fixed = loaded.with_options(token_layers=())
    assert error(loaded, model, unseen) < 0.02 < 0.2 < error(fixed, model, unseen)


def test_the_held_back_error_foretells_that_of_other_data():
    model = normalized_layers(3)
    loaded = calibrated(model, {"x": floats(32, 16, 64)})
    actual = error(loaded, model, {"x": floats(8, 16, 64, seed=1)})
    assert loaded.options.held_back_error == pytest.approx(actual, rel=0.2)
    assert calibrated(model, {"x": floats(7, 16, 64)}).options.held_back_error is None


def test_the_trials_do_not_grow_with_depth(monkeypatch):
    trials, tried = [], Judge.__call__
    monkeypatch.setattr(Judge, "__call__", lambda *given: trials.append(1) or tried(*given))
    calibrated(normalized_layers(60), uneven_rows(1))
    assert 10 < len(trials) < 26


def test_inputs_that_saturate_are_reported():
    loaded = calibrated(normalized_layers(2), {"x": floats(16, 16, 64)})
    with warnings.catch_warnings(action="error"):
        loaded.run({"x": floats(3, 16, 64, seed=1)})
    with pytest.warns(UserWarning, match="saturate the calibrated ranges: layer 'fc0'"):
        loaded.run({"x": 9 * floats(2, 16, 64, seed=1)})


def test_a_scale_table_keeps_its_weights_beside_it(tmp_path):
    model, path = normalized_layers(2), tmp_path / "scales.toml"
    loaded = calibrated(model, uneven_rows(16))
    loaded.save_scales(path)
    assert "nudges" not in path.read_text()
    assert lite_mlu.load(model, precision="int8", scales=path).options == loaded.options
    (tmp_path / "scales.toml.weights").unlink()
    with pytest.raises(lite_mlu.Error, match=r"needs scales\.toml\.weights beside it"):
        lite_mlu.load(model, precision="int8", scales=path)


def test_a_table_of_version_2_has_its_weights_inside(tmp_path):
    path = tmp_path / "scales.toml"
    path.write_text(
        'version = 2\nwide_layers = ["fc1"]\n'
        'ranges = [{ layer = "fc0", operand = "x", format = "int8", low = -1.0, high = 2.0 }]\n'
        'weights = [{ layer = "fc0", operand = "w", format = "int8", checksum = 7, bias = [0.5] }]'
    )
    options = lite_mlu.load(normalized_layers(2), scales=path).options
    assert (options.roundings[0].bias, options.wide_layers) == ((0.5,), ("fc1",))


def test_a_file_of_narrow_weights_gives_the_same_values(tmp_path):
    feeds = uneven_rows(2, seed=1)
    loaded = calibrated(normalized_layers(4), uneven_rows(16))
    loaded.save(whole := tmp_path / "whole.lmlu")
    loaded.save(narrow := tmp_path / "narrow.lmlu", {"x": (2, 16, 64)}, narrow_only=True)
    assert narrow.stat().st_size < 0.4 * whole.stat().st_size
    got, want = lite_mlu.load(narrow).run(feeds), loaded.run(feeds)
    assert got.report.macs == want.report.macs
    assert_close(only(got.outputs), only(want.outputs), 1e-4)


def test_accuracy_in_several_precisions(tmp_path):
    with np.load(DIGITS_DATA) as data:
        (scores,) = onnxruntime_outputs(onnx.load(DIGITS), {"image": data["image"]})
    labels = scores.argmax(1)
    labels[:50] = (labels[:50] + 1) % 10
    (tmp_path / "labels.csv").write_text("\ufefflabel\r\n" + "\r\n".join(map(str, labels)))
    words = "compare", DIGITS, "--input", DIGITS_DATA, "--labels", tmp_path / "labels.csv"
    more = (
        "--calibration",
        DIGITS_DATA,
        "--precisions",
        "float16,int8",
        "--json",
        tmp_path / "a.json",
    )
    assert "Agreement" in lite_mlu_command(*words, *more).out
    rows = json.loads((tmp_path / "a.json").read_text())
    assert [row["precision"] for row in rows] == ["model", "float16", "int8"]
    assert rows[0]["top_1"] == pytest.approx(1 - 50 / len(labels))
    assert all(row["agreement"] > 0.98 for row in rows)


@pytest.mark.parametrize(("labels", "message"), [([1], "1 labels for 2"), ([1, 10], "from 0 to 9")])
def test_labels_that_do_not_fit(labels, message):
    with pytest.raises(lite_mlu.Error, match=message):
        lite_mlu.accuracy(lite_mlu.load(DIGITS), {"image": floats(2, 64)}, labels)


@pytest.mark.parametrize("text", ["b c.png 2\ncats/a.png 7\n", 'file,label\n"a.png",7\nb c.png;2'])
def test_labels_by_file(tmp_path, text):
    (tmp_path / "labels.txt").write_text(text)
    files = [tmp_path / "cats" / "a.png", tmp_path / "b c.png"]
    assert read_labels(tmp_path / "labels.txt", files).tolist() == [7, 2]
