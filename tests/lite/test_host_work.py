"""What the host does is counted, or said to be uncounted, and our faults are not the model's."""

import numpy as np
import pytest
from onnx import TensorProto

import lite_mlu
from lite_mlu.network.options import HostRule
from lite_mlu.pages.rendering import report_page
from lite_mlu.pages.sweep import sweep_page
from mlu_bridges.builder import Builder
from support.commands import lite_mlu_command
from support.control_flow import ONE_PRODUCT, X, branching, looping, scanning
from support.graphs import Net, check, floats, integers

MS = {"domain": "com.microsoft"}


def held_back(net):
    rules = [HostRule(type=kind) for kind in ("If", "Loop", "Scan", "FusedConv")]
    return lite_mlu.load(net.model()).with_options(host_rules=rules)


def fused_conv():
    net = Net()
    net.Neg(
        net.FusedConv(net.input(floats(1, 2, 5, 5)), floats(3, 2, 3, 3), activation="Relu", **MS)
    )
    return net


def packed_product():
    net, sizes = Net(), {"K": 32, "N": 4, "bits": 4, "block_size": 32}
    codes = integers(np.uint8, 4, 1, 16)
    net.Neg(net.MatMulNBits(net.input(floats(3, 32)), codes, net.input(floats(4)), **sizes, **MS))
    return net


@pytest.mark.parametrize(
    ("net", "macs", "all_counted"),
    [
        (branching(lambda net: np.array(True)), 3 * ONE_PRODUCT, True),
        (branching(lambda net: net.input(np.array(True))), ONE_PRODUCT, False),
        (looping(lambda net: np.int64(5)), 5 * ONE_PRODUCT, True),
        (looping(lambda net: net.input(np.array(5))), ONE_PRODUCT, False),
        (scanning(), 2 * ONE_PRODUCT, True),
        (fused_conv(), 27 * 18, True),
        (packed_product(), 3 * 32 * 4, True),
    ],
)
def test_the_hosts_macs_are_counted(net, macs, all_counted):
    model = held_back(net)
    report = model.run(net.feeds).report
    assert (report.host_macs, report.host_ops[0].all_counted) == (macs, all_counted)
    assert "100% of the" in report.caveat
    assert ("cannot be counted" in report.caveat) != all_counted
    shapes = {name: x.shape for name, x in net.feeds.items()}
    assert model.estimate(shapes).to_dict() == report.to_dict()


def test_summaries_and_pages_lead_with_it(tmp_path):
    model, shapes = held_back(fused_conv()), {"x": (1, 2, 5, 5)}
    model.save(path := tmp_path / "m.lmlu", shapes)
    lead = "The cycles leave out what the host runs: 100% of the MACs."
    assert lite_mlu_command("compile", path).out.startswith(lead)
    assert lite_mlu_command("sweep", path, "--vary", "clusters=1,2").out.startswith(lead)
    sweep = lite_mlu.sweep(model, {"clusters": [1]}, shapes)
    for page in (report_page(model.estimate(shapes)), sweep_page(sweep)):
        assert page.split("<p ")[1].split(">")[1].startswith(lead)


def test_shapes_that_onnxruntime_takes_and_onnx_does_not():
    net = Net()
    x = net.input(floats(2, 64))
    ramp = net.Range(np.int64(0), net.Shape(x, start=1), np.int64(1))
    signal = net.Add(x, net.Cast(ramp, to=TensorProto.FLOAT))
    net.Neg(net.STFT(signal, np.int64(8), floats(16)))
    check(net, chip="mlu270", host=["STFT"])
    assert lite_mlu.load(net.model(), "mlu270").estimate({"x": (2, 64)}).cycles


@pytest.mark.parametrize(
    ("kind", "x", "attributes", "message"),
    [
        ("Concat", X, {}, "'axis' is missing"),
        ("Softmax", X, {"axis": "last"}, "Mismatched attribute type"),
        ("DepthToSpace", X, {"blocksize": 2}, "4-dimensional"),
        ("Exp", np.arange(3), {}, "not defined for int64"),
        ("Not", np.arange(3), {}, "not defined for int64"),
    ],
)
def test_an_invalid_operator_is_refused_with_the_cause(kind, x, attributes, message):
    net = Net()
    getattr(net, kind)(net.input(x), **attributes)
    with pytest.raises(lite_mlu.Error, match=message):
        lite_mlu.load(net.model()).run(net.feeds)


@pytest.mark.parametrize("fault", [AttributeError, TypeError, KeyError])
def test_a_fault_of_ours_is_not_blamed_on_the_model(fault, monkeypatch):
    def broken(*_):
        raise fault

    monkeypatch.setattr(Builder, "map", broken)
    net = Net()
    net.Relu(net.input(X))
    with pytest.raises(RuntimeError, match="is valid, but") as caught:
        lite_mlu.load(net.model()).run(net.feeds)
    assert isinstance(caught.value.__cause__, fault)
