"""Partitions, folding and rebuilds."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import TensorProto, helper

import lite_mlu
from lite_mlu.planning import build, planner
from support.graphs import Net, assert_close, check, floats, mlp, only, onnxruntime_outputs


def test_a_diamond_through_the_host_is_two_subgraphs():
    net = Net()
    y = net.MatMul(net.input(floats(2, 3, 3)), floats(3, 3))
    net.Mul(y, net.Unsqueeze(net.Det(y), [1, 2]))
    assert len(check(net, host=["Det"]).report.timings) == 2


def test_work_beside_a_host_operator_stays_in_one_subgraph():
    net = Net()
    x = net.input(floats(3, 3))
    net.Add(net.Relu(x), net.EyeLike(x))
    assert len(check(net, host=["EyeLike"]).report.timings) == 1


def test_shape_arithmetic_is_folded_for_each_shape():
    net = Net()
    x = net.input(floats(2, 3, 4))
    length = net.Gather(net.Shape(x), np.int64(1))
    ramp = net.Cast(net.Range(np.int64(0), length, np.int64(1)), to=TensorProto.FLOAT)
    net.Reshape(net.Add(x, net.Unsqueeze(ramp, [1])), net.Concat(net.Shape(x, end=1), [-1], axis=0))
    model = lite_mlu.load(net.model())
    for shape in [(2, 3, 4), (1, 5, 2)]:
        result = model.run({"x": floats(*shape)})
        assert_close(
            only(result.outputs),
            (floats(*shape) + np.arange(shape[1], dtype="f")[:, None]).reshape(shape[0], -1),
        )
        assert not result.report.host_ops


def selection():
    net = Net()
    picked = net.Squeeze(net.NonZero(net.input(np.zeros(6, bool), "keep"), name="pick"), [0])
    net.MatMul(net.Gather(net.Relu(net.input(floats(6, 4), "x")), picked), floats(4, 2))
    return net


def test_shapes_that_depend_on_data_are_built_at_run_time():
    model, x = lite_mlu.load(selection().model()), floats(6, 4)
    for keep, builds in [("110100", 2), ("001110", 2), ("100000", 3), ("000000", 3)]:
        mask = np.array(list(keep)) == "1"
        assert_close(
            only(model.run({"x": x, "keep": mask}).outputs), np.maximum(x, 0)[mask] @ floats(4, 2)
        )
        assert model.builds == builds


def test_estimate_names_the_operator_whose_shape_depends_on_data():
    with pytest.raises(lite_mlu.Error, match="NonZero 'pick' depend on data"):
        lite_mlu.load(selection().model()).estimate({"x": (6, 4), "keep": (6,)})


def test_outputs_that_are_inputs_constants_or_repeats_have_their_own_memory():
    for host in ([], ["EyeLike"]):
        net = Net()
        x, w = net.input(floats(2, 3)), net.weight(floats(3))
        y = net.EyeLike(x) if host else net.Relu(x)
        arrays = list(check(net, x, w, y, net.Identity(y), host=host).outputs.values())
        assert all(array.flags.writeable for array in arrays)
        for i, array in enumerate([*arrays, net.feeds[x]]):
            assert not any(np.shares_memory(array, other) for other in arrays[:i])


def test_unnamed_and_repeated_names_are_told_apart():
    net = Net()
    x = net.input(floats(2, 3))
    for name in ("", "same", "same", "same#2"):
        x = net.MatMul(x, floats(3, 3), name=name)
    layers = lite_mlu.load(net.model()).run(net.feeds).report.layers
    assert [layer.name for layer in layers] == [
        "matmul0",
        "same",
        "same#3",
        "same#2",
    ]


def test_nodes_in_any_order_and_local_functions():
    net = Net()
    net.Relu(net.Twice(net.input(floats(2, 3)), domain="mine"))
    proto = net.model()
    add, opsets = helper.make_node("Add", ["a", "a"], ["b"]), list(proto.opset_import)
    proto.functions.append(helper.make_function("mine", "Twice", ["a"], ["b"], [add], opsets))
    proto.opset_import.append(helper.make_opsetid("mine", 1))
    proto.graph.node.reverse()
    assert_close(only(lite_mlu.load(proto).run(net.feeds).outputs), np.maximum(2 * floats(2, 3), 0))


def test_old_files_list_weights_as_inputs():
    net = mlp()
    proto = net.model()
    for weight in proto.graph.initializer:
        proto.graph.input.append(
            helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
        )
    assert [spec.name for spec in lite_mlu.load(proto).inputs] == ["x"]


def test_a_chain_of_5000_nodes():
    net = Net()
    x = net.input(floats(2, 3))
    for _ in range(5000):
        x = net.Neg(x)
    assert np.array_equal(only(lite_mlu.load(net.model()).run(net.feeds).outputs), floats(2, 3))


def test_a_new_shape_builds_once_and_estimate_shares_the_build():
    model = lite_mlu.load(mlp().model())
    estimate = model.estimate({"x": (3, 16)}).to_dict()
    for batch, builds in [(3, 1), (5, 2), (3, 2), (5, 2)]:
        report = model.run({"x": floats(batch, 16)}).report
        assert model.builds == builds
    assert estimate == model.run({"x": floats(3, 16)}).report.to_dict() != report.to_dict()


def test_builds_for_old_shapes_are_freed():
    net = Net()
    net.Add(net.input(floats(1, 4)), floats(4))
    model, builds = lite_mlu.load(net.model()), []
    for batch in range(1, 101):
        model.run({"x": np.zeros((batch, 4), np.float32)})
        builds += map(weakref.ref, model.plan({"x": (batch, 4)}).builds)
    gc.collect()
    assert sum(alive() is not None for alive in builds) == planner.CACHED_SHAPES


def test_threads_share_one_model():
    net = mlp(batch=9)
    model, (want,) = lite_mlu.load(net.model()), onnxruntime_outputs(net.model(), net.feeds)
    with ThreadPoolExecutor(6) as pool:
        sizes = [1, 4, 9, 9, 9] * 40
        results = pool.map(lambda rows: model.run({"x": net.feeds["x"][:rows]}), sizes)
    for rows, result in zip(sizes, results, strict=True):
        assert_close(only(result.outputs), want[:rows])
    assert model.builds == 3


@pytest.mark.parametrize("stage", ["verify", "Executable"])
def test_an_interrupted_build_leaves_the_model_usable(stage, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    net = mlp()
    model = lite_mlu.load(net.model())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(build, stage, interrupt)
        model.run(net.feeds)
    assert_close(only(model.run(net.feeds).outputs), onnxruntime_outputs(net.model(), net.feeds)[0])


def test_a_build_leaves_nothing_for_the_collector():
    lite_mlu.load(mlp().model()).estimate()  # imports leave garbage
    proto = mlp((52, 300, 11), batch=70).model()
    gc.collect()
    gc.disable()
    try:
        lite_mlu.load(proto).estimate()
        assert gc.collect() == 0
    finally:
        gc.enable()
