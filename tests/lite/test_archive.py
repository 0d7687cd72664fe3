import json
import zipfile

import numpy as np
import pytest

import lite_mlu
from support.commands import lite_mlu_command as command
from support.graphs import MODELS, ROOT, Net, floats, only, save_with_external_data
from support.paddle_programs import unpack

DIGITS = dict(np.load(MODELS / "digits.npz"))


def assert_same(first, second, feeds):
    a, b = first.run(feeds), second.run(feeds)
    np.testing.assert_equal(a.outputs, b.outputs)
    assert a.report.to_dict() | {"model": ""} == b.report.to_dict() | {"model": ""}


def test_a_file_holds_host_parts_and_options_and_rebuilds(tmp_path):
    net = Net()
    y = net.Conv(net.input(floats(1, 3, 5, 5), shape=["n", 3, "h", "w"]), floats(4, 3, 3, 3))
    net.Tanh(net.CumSum(y, np.int64(1)))
    save_with_external_data(net, tmp_path)
    (tmp_path / "config").write_text("Tanh")
    pixels = {"x": np.full((1, 3, 5, 5), 9, np.uint8)}
    options = {"partition_config": tmp_path / "config", "image_input": lite_mlu.ImageInput(std=[9])}
    source = lite_mlu.load(
        tmp_path / "m.onnx", "mlu270", {"clusters": 3}, "int8", [pixels], **options
    )
    for file in list(tmp_path.iterdir()):
        file.unlink()
    source.save(tmp_path / "m.lmlu", {"x": (2, 3, 9, 9)})
    loaded = lite_mlu.load(tmp_path / "m.lmlu")
    for feeds in (pixels, {"x": np.full((2, 3, 6, 8), 5, np.uint8)}):
        assert_same(source, loaded, feeds)
    assert loaded.estimate().to_dict()["shapes"] == {"x": [2, 3, 9, 9]}
    assert lite_mlu.load(tmp_path / "m.lmlu", chip="mlu220").estimate().chip.name == "mlu220"


@pytest.mark.parametrize(("form", "case"), [("pdmodel", "recurrent"), ("pir", "norms")])
def test_paddle_models(form, case, tmp_path):
    feeds, _ = unpack(form, case, tmp_path)
    command("compile", tmp_path, "-o", tmp_path / "m.lmlu")
    assert_same(lite_mlu.load(tmp_path), lite_mlu.load(tmp_path / "m.lmlu"), feeds)


@pytest.mark.parametrize("version", [1, 2])
def test_the_fixture_of_each_version_opens_whole(version):
    model = lite_mlu.load(ROOT / "tests" / "data" / f"version{version}.lmlu")
    assert bool(model.options.roundings) == model.options.narrow_activations == (version > 1)
    result = model.run(DIGITS)
    assert np.mean(only(result.outputs).argmax(1) == np.load(MODELS / "digits_labels.npy")) > 0.95
    assert [layer.format for layer in result.report.layers if layer.format] == [
        "int8",
        "int16",
        "int8",
    ]
    assert (result.report.chip.name, result.report.chip.clusters, model.shapes()) == (
        "mlu270",
        2,
        {"image": (8, 64)},
    )


def rewritten(path, **changes):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["manifest.json"] = json.dumps(json.loads(members["manifest.json"]) | changes)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-40]), "is damaged"),
        (
            lambda path: path.write_bytes(
                path.read_bytes()[:-900] + b"?" * 9 + path.read_bytes()[-891:]
            ),
            "CRC",
        ),
        (lambda path: rewritten(path, version=4), "version 4.*newer"),
        (lambda path: rewritten(path, files=["../model.onnx"]), "damaged manifest"),
        (lambda path: rewritten(path, options={}), "damaged manifest"),
    ],
)
def test_damaged_and_newer_files_are_refused(damage, message, tmp_path):
    lite_mlu.load(MODELS / "digits_int8.onnx").save(path := tmp_path / "m.lmlu")
    damage(path)
    with pytest.raises(lite_mlu.Error, match=f"m.lmlu.*{message}"):
        lite_mlu.load(path)


def test_weights_that_an_integer_precision_once_ignored_stay_ignored(tmp_path):
    path = tmp_path / "m.lmlu"
    released = lite_mlu.load(ROOT / "tests" / "data" / "version2.lmlu")
    released.with_options(weights="int4").save(path)
    assert lite_mlu.load(path).options.weights == "int4"
    rewritten(path, version=2)
    assert_same(lite_mlu.load(path), released, DIGITS)
