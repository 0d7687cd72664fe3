"""Pinned tiles, a user's pass, `explain` and `diff`."""

import json
from dataclasses import replace

import numpy as np
import pytest

import lite_mlu
from mlu_bridges import graph as ops
from mlu_bridges import passes
from mlu_bridges.kernel.launch import Alone
from mlu_sim.formula import Formula
from support.commands import lite_mlu_command as command
from support.graphs import MODELS, ROOT, Net, assert_close, floats, mlp, only, onnxruntime_outputs

DIGITS = MODELS / "digits_int8.onnx"
DECODER = next((ROOT / "tests" / "data" / "decoders").glob("llama*"))


def tiles_of(layer):
    roles = {axis.role for axis in layer.tiles} - {"whole"}
    return {role: int(np.prod([a.tile for a in layer.tiles if a.role == role])) for role in roles}


def convolution():
    net = Net()
    net.Conv(net.input(floats(2, 24, 12, 10)), floats(40, 24, 3, 3), pads=[1] * 4, name="fc0")
    return net


def attention():
    net = Net()
    q, k, v = (
        net.input(floats(2, 96, 32, seed=n), name, [2, 96, 32]) for n, name in enumerate("qkv")
    )
    scores = net.MatMul(q, net.Transpose(k, perm=[0, 2, 1]), name="scores")
    net.MatMul(net.Softmax(scores, name="softmax"), v, name="mix")
    return net


@pytest.mark.parametrize("seed", range(12))
def test_any_pin_that_fits_is_kept_and_gives_the_same_values(seed):
    random = np.random.default_rng(seed)
    net = [mlp((100, 70), batch=50), convolution()][seed % 2]
    sizes = {"rows": 10 * random.integers(1, 5), "columns": random.integers(1, 40)}
    sizes["sum"] = random.integers(1, 24)
    pin = {role: int(sizes[role]) for role in random.permutation(list(sizes))[: 1 + seed % 3]}
    result = lite_mlu.load(net.model(), tilings={"fc0": pin}).run(net.feeds)
    layer = next(own for own in result.report.layers if own.name == "fc0")
    assert tiles_of(layer).items() >= pin.items()
    assert_close(only(result.outputs), onnxruntime_outputs(net.model(), net.feeds)[0])


def test_fused_attention_takes_a_pin():
    net = attention()
    result = lite_mlu.load(net.model(), tilings={"*": {"rows": 24, "sum": 40}}).run(net.feeds)
    (layer,) = result.report.layers
    assert tiles_of(layer).items() >= {"rows": 24, "sum": 40}.items()
    assert_close(only(result.outputs), onnxruntime_outputs(net.model(), net.feeds)[0])


def test_a_pin_on_every_layer_leaves_a_mixture_of_experts_its_values():
    def logits(**options):
        model = lite_mlu.load(DECODER.with_name("mixtral"), precision="float32", **options)
        return lite_mlu.generate(model, [[1, 2, 3, 4, 5, 6, 7]], 2, keep_logits=True).logits

    assert_close(logits(tilings={"*": {"rows": 3}}), logits())


@pytest.mark.parametrize(("pattern", "count"), [("fc*", 12), ("fc7", 1)])
def test_a_pin_reaches_all_turns_of_a_block_or_one(pattern, count, tmp_path):
    model = lite_mlu.load(mlp((64,) * 13).model(), tilings={pattern: {"columns": 7}})
    model.save(tmp_path / "a.lmlu")
    layers = lite_mlu.load(tmp_path / "a.lmlu").estimate().layers
    assert sum(tiles_of(own).get("columns") == 7 for own in layers) == count


@pytest.mark.parametrize(
    ("chip", "tilings", "message"),
    [
        ("mlu370", {"fc9": {"rows": 8}}, "match no layer on the chip. Did you mean 'fc0'"),
        ("mlu370", {"fc0": {"row": 8}}, "'rows', 'columns' or 'sum'"),
        ("mlu370", {"fc0": {"rows": 0}}, "greater than or equal to 1"),
        ("mlu370", {"fc0": {"rows": 512, "sum": 1024}}, "bytes of NRAM, where a core has 786,432"),
        ("mlu370", {"fc0": {"columns": 512, "sum": 1024}}, "bytes of WRAM"),
        ("mlu290", {"fc0": {"columns": 40}}, "in panels, so columns has to be a multiple of"),
    ],
)
def test_a_pin_that_cannot_hold_is_refused(chip, tilings, message):
    with pytest.raises(lite_mlu.Error, match=message):
        proto = mlp((1024, 4096)).model()
        model = lite_mlu.load(proto, chip, {"matrix.rate.float32": 1}, tilings=tilings)
        model.estimate({"x": (512, 1024)})


def test_the_tiles_that_explain_lists_can_be_pinned():
    found = lite_mlu.explain(lite_mlu.load(DIGITS), "fc1", {"image": (200, 64)})
    (kernel,) = found.kernels
    assert [own.tiles for own in kernel.candidates if own.is_chosen] == [tiles_of(found.layer)]
    assert found.array_fill == pytest.approx(200 * 64 * 64 / (3 * 4096 * found.layer.matrix_cycles))
    loser = kernel.candidates[-1]
    pin = ",".join(f"{role}={size}" for role, size in loser.tiles.items())
    outcome = command("explain", DIGITS, "fc1", "--shape", "image=200,64", "--tile", f"fc1:{pin}")
    (chosen,) = (line.split() for line in outcome.out.splitlines() if line.endswith("*"))
    assert chosen[:3] == list(map(str, loser.tiles.values()))


def test_explain_says_why_a_layer_stands_alone():
    def explained(batch, **options):
        model = lite_mlu.load(DIGITS, overrides={"sram_bytes": 262144}, **options)
        return lite_mlu.explain(model, "fc1", {"image": (batch, 64)})

    assert explained(1).grouping == Alone.NO_NEED.value
    assert explained(100_000, without="groups").grouping == Alone.LEFT_OUT.value
    assert "in chunks with fc1.quantize, fc2" in explained(100_000).grouping
    assert "no rule fuses matmul with matmul" in explained(1).fusion
    net = Net()
    x = net.MatMul(net.input(floats(4, 8), "x", [4, 8]), floats(8, 8), name="twice")
    net.Add(net.MatMul(x, floats(8, 8), name="last"), net.MatMul(x, floats(8, 8, seed=1)))
    model = lite_mlu.load(net.model())
    assert "2 readers" in lite_mlu.explain(model, "twice").fusion
    assert "an output" in lite_mlu.explain(model, model.estimate().layers[-1].name).fusion


@pytest.mark.parametrize("options", [{}, {"tensor_parallel": 2}, {"weights": "int4"}])
def test_every_layer_of_a_decoder_can_be_explained(options):
    model = lite_mlu.load(DECODER, **options)
    for layer in lite_mlu.estimate_step(model, context=40).layers:
        found = lite_mlu.explain(model, layer.name, context=40)
        assert found.fusion and found.grouping and json.dumps(found.to_dict())
        assert all(sum(own.is_chosen for own in kernel.candidates) == 1 for kernel in found.kernels)


def test_explain_names_what_is_no_layer():
    assert "Did you mean 'fc1'" in command("explain", DIGITS, "fc11", status=1).err
    on_host = command("explain", MODELS / "digits_float.onnx", "fc1", "--chip", "mlu270", status=1)
    assert "runs on the host" in on_host.err


def test_the_graph_is_printed_after_any_pass_and_for_some_layers():
    def printed(*flags):
        return command("compile", DIGITS, "--emit", "graph", *flags).out

    before, after = (printed("--after", name, "--only", "fc2") for name in ("start", "fuse"))
    assert "epilogue={" in after and "Relu" in after and "Relu" not in before
    assert "fc1" not in after and printed("--after", "hoist-invariants") == printed()
    for flags, message in [
        (("--after", "x"), "start, merge-repeats"),
        (("--only", "x"), "No layer"),
    ]:
        assert message in command("compile", DIGITS, "--emit", "graph", *flags, status=1).err


@pytest.fixture
def no_passes(monkeypatch):
    monkeypatch.setattr(passes, "_users", {})


def test_a_users_pass_runs_and_is_named(no_passes):
    @lite_mlu.graph_pass(after="merge-repeats")
    def negate(graph):
        negation = Formula.of(lambda x: -x, 1)
        changed = (
            replace(o, function=negation) if isinstance(o, ops.Map) else o for o in graph.operators
        )
        return graph.with_operators(changed)

    net = Net()
    net.Relu(net.input(floats(3, 5), "x", [3, 5]))
    model = lite_mlu.load(net.model())
    result = model.run(net.feeds)
    assert_close(only(result.outputs), -only(net.feeds))
    assert [own.rpartition(".")[2] for own in result.report.to_dict()["users_passes"]] == ["negate"]
    with pytest.raises(lite_mlu.Error, match="Workers would lack"):
        lite_mlu.sweep(model, {"clusters": [1]}, scheduler="nowhere")


@pytest.mark.parametrize(
    ("rewrite", "message"),
    [
        (lambda graph: None, "has to return a graph"),
        (lambda graph: replace(graph, operators=graph.operators[::-1]), "made an illegal graph"),
        (lambda graph: replace(graph, outputs={}), "changed the inputs or the outputs"),
    ],
)
def test_a_users_pass_that_breaks_the_graph_is_named(no_passes, rewrite, message):
    lite_mlu.graph_pass()(rewrite)
    with pytest.raises(lite_mlu.Error, match=f"<lambda> {message}"):
        lite_mlu.load(mlp().model()).estimate()


def test_diff_lines_up_layers_that_only_one_report_fuses():
    proto = attention().model()
    fused, apart = (lite_mlu.load(proto, without=own).estimate() for own in ([], ["attention"]))
    found = lite_mlu.diff(fused, apart)
    (row,) = found.layers
    assert row.names.after == ["scores", "softmax", "mix"]
    assert row.cycles == (fused.cycles, apart.cycles)
    assert found.settings == {"options.without": ([], ["attention"])}


def test_diff_accounts_for_every_cycle(tmp_path):
    a, b = tmp_path / "a.json", tmp_path / "b.json"
    command("compile", MODELS / "digits_float.onnx", "--json", a)
    command(
        "compile",
        MODELS / "digits_float.onnx",
        "--precision",
        "int8",
        "--set",
        "clusters=1",
        "--json",
        b,
    )
    found = lite_mlu.diff(a, b)
    before, after = found.totals["cycles"]
    assert sum(own.change for own in found.layers) == after - before != 0
    assert found.settings == {"options.precision": ("model", "int8"), "clusters": (8, 1)}
    assert found.layers[0].title in command("diff", a, b).out
    assert "0 of " in command("diff", a, a).out
    command("diff", a, b, "--json", b, status=1)


@pytest.mark.parametrize(("text", "message"), [("[1]", "not the report"), ("{", "not JSON")])
def test_diff_refuses_other_files(text, message, tmp_path):
    (tmp_path / "a.json").write_text(text)
    assert message in command("diff", tmp_path / "a.json", tmp_path / "a.json", status=1).err
