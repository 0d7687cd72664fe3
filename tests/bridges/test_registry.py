"""Users' converters, from a script and from an installed package."""

import json
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import onnx
import pytest

import lite_mlu
from mlu_bridges import registry
from support.graphs import Net, floats, only

X = floats(2, 3)


@pytest.fixture(autouse=True)
def no_converter_outlives_its_test():
    with mock.patch.dict(registry._users):
        yield


def negate(graph, op):
    return graph.map(lambda x: -x, op[0])


def relu():
    net = Net()
    net.Relu(net.input(X, shape=[2, 3]))
    return net.model()


def test_an_operator_of_your_own_can_be_calibrated_and_compared():
    net, w = Net(), floats(3, 5)
    net.MatMul(net.Negate(net.input(X, shape=[2, 3])), w, name="fc")
    proto = net.model()
    proto.graph.node[0].domain = "own"
    proto.opset_import.append(onnx.helper.make_opsetid("own", 1))
    lite_mlu.bridge("own.Negate")(negate)
    model = lite_mlu.load(proto, precision="int8", calibration={"x": X})
    np.testing.assert_allclose(only(model.run({"x": X}).outputs), -X @ w, atol=0.05)
    comparison = lite_mlu.compare(model, {"x": X})
    assert comparison.layers[0].name == "fc"
    assert 30 < only(comparison.outputs).sqnr_db < 60


def test_it_takes_the_place_of_a_built_in_one_and_the_report_says_so():
    lite_mlu.bridge("Relu")(negate)
    model = lite_mlu.load(relu())
    result = model.run({"x": X})
    np.testing.assert_array_equal(only(result.outputs), -X)
    assert result.report.to_dict()["users_converters"] == {"Relu": f"{__name__}.negate"}
    with pytest.raises(lite_mlu.Error, match="Workers would lack"):
        lite_mlu.sweep(model, {"clusters": [1]}, scheduler="unused")


def test_two_for_one_operator_are_an_error():
    for _ in range(2):
        lite_mlu.bridge("Relu")(negate)
    with pytest.raises(lite_mlu.Error, match=r"Relu has two converters: .*negate and .*lambda"):
        lite_mlu.bridge("Relu")(lambda graph, op: op[0])


def test_an_operator_that_only_its_converter_knows():
    lite_mlu.bridge("acme.Negate", needs=[registry.attribute("k", "k must be 1.", (1).__eq__)])(
        negate
    )
    net = Net()
    net.Add(net.Negate(net.input(X), domain="acme"), net.Negate(X, domain="acme"))
    np.testing.assert_array_equal(only(lite_mlu.load(net.model()).run(net.feeds).outputs), -2 * X)
    net.Negate("x", k=2, domain="acme")
    with pytest.raises(lite_mlu.Error, match=r"host cannot run it.*k must be 1\. Here k is 2"):
        lite_mlu.load(net.model()).run(net.feeds)


def test_the_command_line_finds_an_entry_point(tmp_path):
    (tmp_path / "acme.py").write_text(
        "import lite_mlu\n@lite_mlu.bridge('Relu')\n"
        "def same(graph, op): return graph.map(abs, op[0])"
    )
    (package := tmp_path / "acme-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[lite_mlu.bridges]\nacme = acme\n")
    onnx.save(relu(), tmp_path / "m.onnx")
    words = [sys.executable, "-m", "lite_mlu", "compile", "m.onnx", "--json", "r.json"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    shown = subprocess.check_output(words, cwd=tmp_path, env=environment, text=True)
    assert "acme.same, for Relu" in shown
    assert json.loads((tmp_path / "r.json").read_text())["users_converters"] == {
        "Relu": "acme.same"
    }
