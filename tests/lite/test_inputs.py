"""Arrays and ONNX files as people bring them."""

import numpy as np
import onnx
import pytest

import lite_mlu
from mlu_sim import limits
from support.commands import lite_mlu_command
from support.graphs import (
    Net,
    assert_close,
    floats,
    mlp,
    only,
    onnxruntime_outputs,
    save_with_external_data,
)

NET = mlp()
X, (WANT,) = NET.feeds["x"], onnxruntime_outputs(NET.model(), NET.feeds)


@pytest.mark.parametrize(
    "x",
    [
        X.astype(np.float64),
        np.asfortranarray(X),
        np.repeat(X, 2, 1)[:, ::2],
        X.astype(">f4"),
        np.broadcast_to(X, X.shape),
        X.tolist(),
        np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape),
        X[:0],
    ],
)
def test_arrays_in_any_form(x):
    before = np.array(x)
    assert_close(only(lite_mlu.load(NET.model()).run({"x": x}).outputs), WANT[: len(x)])
    np.testing.assert_array_equal(x, before)


def test_an_empty_batch_through_a_reshape():
    net = Net()
    net.Reshape(net.input(floats(0, 6, 4)), [0, 3, -1])
    assert only(lite_mlu.load(net.model()).run(net.feeds).outputs).shape == (0, 3, 8)


def test_an_empty_sequence_is_refused():
    net = Net()
    net.GRU(net.input(floats(0, 2, 3)), floats(1, 6, 3), floats(1, 6, 2), hidden_size=2, outputs=2)
    with pytest.raises(lite_mlu.Error, match=r"GRU.*empty"):
        lite_mlu.load(net.model()).run(net.feeds)


def test_outputs_of_an_earlier_run_stay():
    model = lite_mlu.load(NET.model())
    first = only(model.run({"x": X}).outputs)
    model.run({"x": -X})
    assert_close(first, WANT)


def taking(dtype, shape=None):
    net = Net()
    net.Abs(net.input(np.zeros(shape or (2,), dtype), shape=shape))
    return lite_mlu.load(net.model())


@pytest.mark.parametrize("given", [np.int32([5, -7]), [5.0, -7.0], np.int8([5, -7])])
def test_integers_are_converted_when_they_stay_the_same(given):
    assert_close(only(taking(np.int64).run({"x": given}).outputs), np.int64([5, 7]))


@pytest.mark.parametrize(
    ("dtype", "given", "message"),
    [
        (np.int64, [1.5, 2], "holds 1.5"),
        (np.int64, [np.nan, 2], "holds nan"),
        (np.int32, [2**40, 0], "holds 1099511627776"),
        (np.uint8, np.int8([-1, 0]), "holds -1"),
        (np.float32, [2**24 + 1, 0], "holds 16777217"),
        (np.float16, [1e5, 0], "holds 100000"),
        (np.float32, ["a", "b"], "holds <U1"),
        (np.float32, [1j, 0], "complex"),
        (np.float32, [[1], [1, 2]], "not an array"),
    ],
)
def test_values_that_would_change_are_refused(dtype, given, message):
    with pytest.raises(lite_mlu.Error, match=f"'x'.*{message}"):
        taking(dtype).run({"x": given})


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"x": floats(1, 8, 8, 3)}, "NHWC given for NCHW"),
        ({"x": floats(3, 8, 8)}, "Add a batch axis"),
        ({"x": floats(1, 3, 8, 9)}, r"\[1, 3, 8, 9\].*\[1, 3, 8, 8\]"),
        ({"y": floats(1, 3, 8, 8)}, "no input 'y'"),
        ({}, "'x'.*is missing"),
        (floats(1, 3, 8, 8), "as a dict"),
    ],
)
def test_wrong_feeds(feeds, message):
    with pytest.raises(lite_mlu.Error, match=message):
        taking(np.float32, [1, 3, 8, 8]).run(feeds)


def test_external_data_also_behind_a_download_caches_links(tmp_path):
    save_with_external_data(NET, tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "m.data"):
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)
    for folder in ("blobs", "snapshot"):
        assert_close(only(lite_mlu.load(tmp_path / folder).run({"x": X}).outputs), WANT)


@pytest.mark.parametrize("location", ["../m.data", "{folder}/m.data", "link"])
def test_external_data_outside_the_folder_is_refused(location, tmp_path):
    proto = onnx.load(save_with_external_data(NET, tmp_path), load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = location.format(folder=tmp_path)
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "link").symlink_to(tmp_path / "m.data")
    (tmp_path / "inner" / "m.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(lite_mlu.Error, match="outside its folder"):
        lite_mlu.load(tmp_path / "inner" / "m.onnx")


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("m.onnx", lambda data: data[:99], "m.onnx is damaged"),
        ("m.onnx", lambda data: b"", "m.onnx is not an ONNX model"),
        (
            "m.onnx",
            lambda data: b"version https://git-lfs.github.com/spec/v1",
            "m.onnx is a Git LFS pointer",
        ),
        ("m.data", lambda data: data[:99], "m.data is cut short"),
        ("m.data", lambda data: None, "Cannot read .*m.data"),
    ],
)
def test_damaged_files(name, damage, message, tmp_path):
    path = save_with_external_data(NET, tmp_path)
    data = damage((tmp_path / name).read_bytes())
    (tmp_path / name).unlink() if data is None else (tmp_path / name).write_bytes(data)
    with pytest.raises(lite_mlu.Error, match=message):
        lite_mlu.load(path)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda net, x: net.Relu(net.Add(x, "relu1")), "has a cycle"),
        (lambda net, x: net.Add(x, "ghost"), "nothing computes the value 'ghost'"),
        (lambda net, x: net.Blur(net.Warp(x)), "does not know: Blur, Warp"),
        (
            lambda net, x: net.Add(x, floats(5), name="sum"),
            r"Add 'sum'.*\[4, 16\] and \[5\] do not broadcast",
        ),
        (lambda net, x: net.Add(x, np.int32(1)), "different types"),
        (lambda net, x: net.Reshape(x, [7, -1]), "Cannot reshape"),
        (lambda net, x: net.Softmax(x, axis=5), "no axis 5"),
        (lambda net, x: net.Concat(x, x), "Concat 'concat0'"),
        (lambda net, x: net.Expand(x, [10**6, 10**6, 1, 1]), "too large"),
        (lambda net, x: net.Add(x, net.ConstantOfShape([10**7, 10**7, 1, 1])), "too large"),
        (lambda net, x: net.Add(x, net.Range(0.0, 1e12, 1.0)), "too large"),
    ],
)
def test_invalid_models(build, message):
    net = Net()
    build(net, net.input(X))
    with pytest.raises(lite_mlu.Error, match=message):
        lite_mlu.load(net.model()).run(net.feeds)


def test_an_opset_that_is_too_old():
    net = Net(opset=6)
    net.Add(net.input(X), X)
    with pytest.raises(lite_mlu.Error, match="opset 6"):
        lite_mlu.load(net.model())


def test_the_newest_opset_runs_on_the_host_too():
    net = Net(opset=onnx.defs.onnx_opset_version())
    net.CumSum(net.Cast(net.input(X), to=onnx.TensorProto.DOUBLE), np.int64(1))
    assert_close(only(lite_mlu.load(net.model()).run(net.feeds).outputs), X.astype(float).cumsum(1))


def test_too_many_operators(monkeypatch):
    monkeypatch.setattr(limits, "NODES", 3)
    with pytest.raises(lite_mlu.Error, match="over 3 operators"):
        lite_mlu.load(NET.model())


def test_an_input_with_a_default_may_be_fed(tmp_path):
    net = Net()
    net.Div(net.input(floats(2, 3), shape=[2, 3]), net.input(np.float32([2]), "heat", [1]))
    net.weights["heat"] = np.float32([4])
    onnx.save(net.model(), path := tmp_path / "m.onnx")
    model, x = lite_mlu.load(path), floats(2, 3)
    assert [spec.name for spec in model.inputs] == ["x"]
    for feeds, heat in ((net.feeds, 2), ({"x": x}, 4)):
        assert_close(only(model.run(feeds).outputs), x / heat)
        np.savez(tmp_path / "in.npz", **feeds)
        lite_mlu_command(
            "run", path, "--input", tmp_path / "in.npz", "--output", tmp_path / "y.npz"
        )
        assert_close(only(dict(np.load(tmp_path / "y.npz"))), x / heat)
