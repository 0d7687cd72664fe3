"""Sequences whose length is known stay on the chip, and others reach the host whole."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import lite_mlu
from support.graphs import Net, assert_close, check, floats, only, onnxruntime_outputs

X = floats(7, 4)


@pytest.mark.parametrize(
    ("split", "settings"),
    [
        ((), {}),
        ((), {"keepdims": 0, "axis": -1}),
        ((np.array(3),), {}),
        ((np.int64([1, 4, 2]),), {"keepdims": 0}),
    ],
)
@pytest.mark.parametrize("position", [0, 2, -1])
def test_a_part_of_a_split(split, settings, position):
    net = Net()
    parts = net.SplitToSequence(net.Relu(net.input(X)), *split, **settings)
    check(net, net.Neg(net.SequenceAt(parts, np.array(position))))


@pytest.mark.parametrize("new_axis", [0, 1])
@pytest.mark.parametrize("position", [(), (np.array(0),), (np.array(-1),)])
def test_insertions_and_erasures(new_axis, position):
    net = Net()
    x = net.input(X)
    members = net.SequenceConstruct(x, net.Neg(x), net.Relu(x))
    members = net.SequenceErase(net.SequenceInsert(members, net.Tanh(x), *position), np.array(1))
    check(net, net.ConcatFromSequence(members, axis=-1, new_axis=new_axis))


def test_a_position_that_data_gives():
    net = Net()
    parts = net.SplitToSequence(net.Relu(net.input(X)))
    net.Neg(net.SequenceAt(parts, net.input(np.array(5))))
    (want,) = onnxruntime_outputs(net.model(), net.feeds)
    assert_close(only(lite_mlu.load(net.model()).run(net.feeds).outputs), want)


def test_a_sequence_that_is_an_output():
    net = Net()
    net.SequenceInsert(net.SequenceEmpty(), net.Relu(net.input(X)))
    (member,) = only(lite_mlu.load(net.model()).run(net.feeds).outputs)
    assert_close(member, np.maximum(X, 0))


def test_a_loop_that_appends():
    nodes = [
        helper.make_node("Tanh", ["h"], ["next"]),
        helper.make_node("SequenceInsert", ["all", "next"], ["more"]),
    ]
    inputs = [
        helper.make_tensor_value_info("i", TensorProto.INT64, []),
        helper.make_tensor_value_info("go", TensorProto.BOOL, []),
        helper.make_tensor_value_info("h", TensorProto.FLOAT, X.shape),
        helper.make_tensor_sequence_value_info("all", TensorProto.FLOAT, None),
    ]
    outputs = list(map(helper.make_empty_tensor_value_info, ["go", "next", "more"]))
    net = Net()
    start = np.array(3), np.array(True), net.input(X), net.SequenceEmpty()
    _, members = net.Loop(*start, body=helper.make_graph(nodes, "body", inputs, outputs), outputs=2)
    check(net, net.ConcatFromSequence(members, axis=0))


def test_a_position_outside_is_refused():
    net = Net()
    net.SequenceAt(net.SplitToSequence(net.input(X)), np.array(7))
    with pytest.raises(lite_mlu.Error, match="outside the sequence"):
        lite_mlu.load(net.model()).run(net.feeds)
