"""All that an operator says is implemented, or else it is refused by name."""

from unittest import mock

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, TensorProto, helper

import lite_mlu
from mlu_bridges import registry
from support.graphs import Net, assert_close, check, contrib, floats, only

X = floats(2, 3, 4, 5)


@pytest.fixture
def forgetful():
    """Converters that read nothing but their first input."""
    with mock.patch.dict(registry._users):
        lite_mlu.bridge("LeakyRelu", "Clip", "acme.Scale")(
            lambda graph, op: graph.map(lambda x: x.max(x * 0.01), op[0])
        )
        yield


@pytest.mark.usefixtures("forgetful")
def test_what_a_converter_never_reads_sends_its_operator_to_the_host():
    net = Net()
    net.Clip(net.LeakyRelu(net.input(X), alpha=0.5), None, 0.3)
    reasons = [op.reason for op in check(net, host=["LeakyRelu", "Clip"]).report.host_ops]
    assert reasons == [
        "Its attribute alpha = 0.5 is not implemented.",
        "Its input 2 is not implemented.",
    ]


@pytest.mark.usefixtures("forgetful")
def test_an_attribute_at_its_default_says_nothing():
    net = Net()
    net.LeakyRelu(net.input(X), alpha=0.01)
    check(net)


@pytest.mark.usefixtures("forgetful")
def test_without_a_host_for_it_the_operator_is_refused():
    net = Net()
    net.Scale(net.input(X), domain="acme", gain=3)
    with pytest.raises(lite_mlu.Error, match="attribute gain = 3 is not implemented"):
        lite_mlu.load(net.model()).run(net.feeds)


def test_an_expansion_is_held_to_the_same():
    net = Net()
    contrib(net, "QuickGelu", net.input(X), beta=2.0)
    with pytest.raises(lite_mlu.Error, match="beta"):
        lite_mlu.load(net.model()).run(net.feeds)


def with_empty(net, name, attribute_type=AttributeProto.INTS):
    net.nodes[-1].attribute.append(helper.make_attribute(name, [], attr_type=attribute_type))
    return net


@pytest.mark.parametrize(
    ("kind", "opset", "name", "others"),
    [
        ("ReduceSum", 11, "axes", {}),
        ("MaxPool", 21, "strides", {"kernel_shape": [2, 2]}),
        ("AveragePool", 21, "dilations", {"kernel_shape": [2, 2]}),
        ("LpPool", 21, "pads", {"kernel_shape": [2, 2]}),
    ],
)
@pytest.mark.parametrize("held", [False, True])
def test_an_empty_list_is_an_attribute_too(kind, opset, name, others, held):
    net = Net(opset)
    getattr(net, kind)(net.input(X), **others)
    if others:  # onnxruntime wants these left out, which means the same
        want = only(lite_mlu.load(net.model()).run(net.feeds).outputs)
        got = lite_mlu.load(with_empty(net, name).model()).run(net.feeds)
        assert_close(only(got.outputs), want)
    else:
        options = {"min_subgraph_size": 9, "host": [kind]} if held else {}
        check(with_empty(net, name), tolerance=1e-4, **options)


def test_no_axes_are_not_the_default_axes():
    """ONNX defines it by means over its axes, and a mean without any is over all."""
    net = Net(13)
    net.MeanVarianceNormalization(net.input(X))
    result = lite_mlu.load(with_empty(net, "axes").model()).run(net.feeds)
    assert_close(only(result.outputs), (X - X.mean()) / X.std())


def test_an_empty_constant_keeps_its_type():
    net = Net()
    nothing = net.Constant()
    with_empty(net, "value_floats", AttributeProto.FLOATS)
    net.Concat(net.input(floats(3)), nothing, axis=0)
    check(net, host=[])


@pytest.mark.parametrize(
    ("opset", "x_type", "scale_type", "attributes"),
    [
        (21, np.float16, np.float16, {}),
        (23, np.float16, np.float16, {}),
        (23, np.float32, np.float16, {}),
        (23, np.float16, np.float32, {}),
        (23, np.float16, np.float16, {"precision": TensorProto.FLOAT}),
        (23, np.float32, np.float32, {"precision": TensorProto.FLOAT16}),
    ],
)
@pytest.mark.parametrize("channels", [(), (4,)])
def test_quantize_linear_divides_in_its_precision(opset, x_type, scale_type, attributes, channels):
    net = Net(opset)
    x = net.input((floats(1000, 4) * 20).astype(x_type))
    scale = np.full(channels, 0.37, scale_type)
    net.QuantizeLinear(x, scale, np.zeros(channels, np.int8), **attributes)
    check(net, tolerance=0)


def test_a_kernel_shape_that_the_filter_lacks_is_an_error():
    net = Net()
    net.Conv(net.input(X), floats(2, 3, 3, 3), kernel_shape=[2, 2])
    with pytest.raises(lite_mlu.Error, match="kernel_shape"):
        lite_mlu.load(net.model()).run(net.feeds)


@pytest.mark.parametrize("opset", [11, 14, 17])
def test_an_operator_from_before_onnx_defined_it_is_calibrated_and_exported(opset, tmp_path):
    net = Net(opset)
    net.MatMul(net.LayerNormalization(net.input(X), floats(5), floats(5)), floats(5, 5))
    check(net, tolerance=0.05, precision="int8", calibration=[net.feeds])
    model = lite_mlu.load(net.model(), precision="int8", calibration=[net.feeds])
    model.save(tmp_path / "q.onnx", {"x": X.shape})
    onnx.checker.check_model(tmp_path / "q.onnx")
