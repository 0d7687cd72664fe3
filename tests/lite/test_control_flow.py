"""Branches and loops run on the chip, and the report prices the path that was taken."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import lite_mlu
from lite_mlu.support import placements
from mlu_sim import limits
from support.control_flow import ONE_PRODUCT, X, branching, looping, scanning
from support.graphs import Net, assert_close, check, floats, only

FLOAT, BOOL, INT64 = TensorProto.FLOAT, TensorProto.BOOL, TensorProto.INT64
COUNTERS = {"i": (INT64, []), "go": (BOOL, [])}


def subgraph(inputs, *steps):
    """A step is `Kind inputs > output`, or a node. The last names the outputs."""

    def node(step):
        kind, *names = step.replace(">", "").split()
        return helper.make_node(kind, names[:-1], names[-1:])

    nodes = [node(step) if isinstance(step, str) else step for step in steps[:-1]]
    declared = [helper.make_tensor_value_info(name, *spec) for name, spec in inputs.items()]
    results = map(helper.make_empty_tensor_value_info, steps[-1].split())
    return helper.make_graph(nodes, "body", declared, list(results))


@pytest.mark.parametrize(
    ("net", "products", "subgraphs"),
    [
        (branching(lambda net: np.array(True)), 3, 1),
        (branching(lambda net: net.Equal(net.Size("x"), np.int64(5))), 1, 1),
        (branching(lambda net: net.Equal(net.input(np.array(8000)), np.int64(8000))), 3, 1),
        (branching(lambda net: net.Less(net.ReduceMax("x", keepdims=0), 0.0)), 1, 2),
        (looping(lambda net: np.int64(5)), 5, 1),
        (looping(lambda net: net.input(np.array(5))), 5, 2),
        (looping(lambda net: net.input(np.array(0))), 0, 1),
        (scanning(), 2, 1),
    ],
)
def test_the_path_that_is_taken_is_priced(net, products, subgraphs):
    report = check(net).report
    assert (sum(report.macs.values()), len(report.timings)) == (products * ONE_PRODUCT, subgraphs)
    assert report.cycles == sum(layer.cycles for layer in report.layers)


def test_each_value_of_a_small_input_is_built_once():
    model = lite_mlu.load(branching(lambda net: net.input(np.array(True), "on")).model())
    for on, builds in [(True, 1), (False, 2), (True, 2)]:
        report = model.run({"x": X, "on": np.array(on)}).report
        assert (report.macs["float32"], model.builds) == ((1 + 2 * on) * ONE_PRODUCT, builds)


def test_an_estimate_leaves_to_the_host_a_path_that_it_cannot_know():
    model = lite_mlu.load(branching(lambda net: net.input(np.array(True), "on")).model())
    (refused,) = model.estimate({"x": X.shape, "on": ()}).host_ops
    assert (refused.type, refused.reason) == (
        "If",
        "Data decides its path, and an estimate has none.",
    )


def test_axes_pads_and_sizes_may_be_inputs():
    net = Net()
    x = net.Pad(net.Relu(net.input(X)), net.input(np.int64([1, 0, 0, 2])))
    x = net.ReduceSum(net.Reshape(x, net.input(np.int64([2, 4, 5]))), net.input(np.int64([1])))
    x = net.Resize(x, None, net.input(np.float32([1, 1, 2])))
    ramp = net.Range(np.int64(0), net.input(np.array(10)), np.int64(1))
    net.Add(x, net.Cast(ramp, to=FLOAT))
    check(net)


def halving(limit):
    """Halves its input until that is below the limit, and stacks the greatest values."""
    net = Net()
    half, bound = net.weight(0.5), net.weight(limit)
    top = helper.make_node("ReduceMax", ["next"], ["top"], keepdims=0)
    steps = f"Mul h {half} > next", top, f"Greater top {bound} > more", "more next top"
    body = subgraph(COUNTERS | {"h": (FLOAT, None)}, *steps)
    last, tops = net.Loop(None, np.array(True), net.input(np.abs(X)), body=body, outputs=2)
    net.Add(net.ReduceSum(last), tops)
    return net


def test_a_loop_that_data_ends_launches_its_body_in_each_trip():
    report = check(halving(0.01)).report
    trips = int(np.ceil(np.log2(np.abs(X).max() / 0.01)))
    body, after = report.to_dict()["subgraphs"]
    assert (body["launches"], after["launches"]) == (trips, 1)
    assert report.from_card_seconds > 3 * trips * report.chip.link.receive_seconds
    with pytest.raises(lite_mlu.Error, match="are counted as it runs, so the cycles cannot be"):
        lite_mlu.load(halving(0.01).model()).estimate({"x": X.shape})


def test_a_loop_that_does_not_end_meets_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "TRIPS", 50)
    net = halving(-1.0)
    with pytest.raises(lite_mlu.Error, match="does not end within 50 trips"):
        lite_mlu.load(net.model()).run(net.feeds)


@pytest.mark.parametrize("most", [2048, 0])
def test_a_scan_along_other_axes_and_backwards(most, monkeypatch):
    monkeypatch.setattr("lite_mlu.planning.control.splicing.MOST_UNROLLED", most)
    net = Net()
    inputs = dict.fromkeys("sab", (FLOAT, [3]))
    body = subgraph(inputs, "Mul s a > p", "Add p b > next", "Tanh next > y", "next y")
    axes = {"scan_input_axes": [1, 0], "scan_output_axes": [-1]}
    directions = {"scan_input_directions": [0, 1], "scan_output_directions": [1]}
    sequences = net.input(X), net.input(floats(8, 3))
    net.Scan(floats(3), *sequences, body=body, num_scan_inputs=2, outputs=2, **axes, **directions)
    check(net)


def test_bodies_nest_and_read_values_from_far_outside():
    net = Net()
    x, one = net.Relu(net.input(X)), net.weight(np.int64(1))
    branches = subgraph({}, f"Add h {x} > y", "y"), subgraph({}, "Neg h > y", "y")
    choice = helper.make_node(
        "If", ["late"], ["next"], then_branch=branches[0], else_branch=branches[1]
    )
    steps = f"Greater i {one} > late", choice, "Identity go > on", "on next"
    net.Loop(np.int64(4), np.array(True), x, body=subgraph(COUNTERS | {"h": (FLOAT, None)}, *steps))
    assert len(check(net).report.timings) == 1


def test_a_loop_may_carry_a_sequence():
    net = Net()
    x = net.input(X)
    body = subgraph(
        COUNTERS, f"Gather {x} i > row", "Tanh row > y", "SequenceInsert s y > more", "go more"
    )
    body.input.append(helper.make_tensor_sequence_value_info("s", FLOAT, None))
    rows = net.Loop(np.int64(3), np.array(True), net.SequenceEmpty(), body=body)
    net.Neg(net.ConcatFromSequence(rows, axis=0))
    check(net)


def test_a_branch_that_calibration_never_took_stays_in_floats(tmp_path):
    net = branching(lambda net: net.input(np.array(True), "on"))
    lite_mlu.load(net.model(), precision="int8", calibration=[net.feeds]).save(tmp_path / "m.lmlu")
    model = lite_mlu.load(tmp_path / "m.lmlu")
    assert model.run(net.feeds).report.macs == {"int8": 3 * ONE_PRODUCT}
    assert model.run({"x": X, "on": np.array(False)}).report.macs.keys() == {"float32"}


def test_the_list_of_operators_has_those_of_the_branch_that_ran():
    net = branching(lambda net: np.array(False))
    model = lite_mlu.load(net.model())
    rows = [(row.type, row.place) for row in placements(model, model.plans(net.feeds))]
    assert rows == [("Relu", "subgraph 0"), ("If", "opened"), ("MatMul", "subgraph 0")]


def test_calibration_sees_every_trip_of_an_unrolled_loop():
    net = Net()
    w = net.Identity(np.eye(X.shape[1], dtype=np.float32) / 4)
    body = subgraph(COUNTERS | {"h": (FLOAT, None)}, f"MatMul h {w} > next", "go next")
    net.Loop(np.int64(2), np.array(True), net.input(X), body=body)
    model = lite_mlu.load(net.model(), precision="int8", calibration=[net.feeds])
    assert_close(only(model.run(net.feeds).outputs), X / 16, tolerance=0.05)


def nested(counts):
    """Loops within loops, the outermost first, round x = tanh(x + 1)."""
    steps = ["Add x0 one > sum", "Tanh sum > y0"]
    for depth in range(len(counts)):
        inputs = {f"i{depth}": (INT64, []), f"go{depth}": (BOOL, []), f"x{depth}": (FLOAT, None)}
        body = subgraph(inputs, *steps, f"go{depth} y{depth}")
        given = [f"count{depth}", "", f"x{depth + 1}"]
        steps = [helper.make_node("Loop", given, [f"y{depth + 1}"], body=body)]
    net = Net()
    net.input(X, f"x{len(counts)}")
    net.nodes += steps
    net.weights |= {f"count{depth}": np.int64(n) for depth, n in enumerate(counts[::-1])}
    net.weights["one"] = np.float32(1)
    return net


@pytest.mark.parametrize(
    ("counts", "launches"), [([5, 6], 1), ([60, 70], 60), ([20, 30, 8], 20), ([3, 700], 2100)]
)
def test_nested_loops_are_unrolled_only_as_far_as_all_their_trips_are_few(counts, launches):
    report = check(nested(counts)).report
    assert [timing.launches for timing in report.timings] == [launches]
