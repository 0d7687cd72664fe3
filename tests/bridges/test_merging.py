"""Kernels that merge, because what passes between them is large."""

import math

import numpy as np
import pytest

import lite_mlu
from lite_mlu.language.generation.estimate import planned_step
from mlu_bridges.kernel.text import parse_kernel, print_kernel
from mlu_bridges.select import merging
from mlu_sim.execution import Executable
from mlu_sim.reference.clock import PlainClock
from mlu_sim.reference.machine import run_plainly
from mlu_sim.timing import measure
from mlu_sim.verifier import verify
from support.decoders import DECODERS, changed
from support.graphs import TINY_CHIP, Net, assert_close, check, floats, onnxruntime_outputs
from support.random_graphs import RandomNet, random_chip


@pytest.fixture
def always(monkeypatch):
    """Whatever can merge does, however small it is."""
    estimate = merging._Merger._cycles

    def count(merger, launches, *rest):
        launches = list(launches)
        return len(launches) if estimate(merger, launches, *rest) < math.inf else math.inf

    monkeypatch.setattr(merging, "_WORTH_A_SEARCH", 0)
    monkeypatch.setattr(merging._Merger, "_cycles", count)


def build_of(net, *outputs, **options):
    model = lite_mlu.load(net.model(*outputs), **options)
    (build,) = model.plan({name: x.shape for name, x in net.feeds.items()}).builds
    return build


def picks(*shape):
    return np.random.default_rng(0).integers(-30, 30, shape)


def mixture_of_rows(net):
    rows = net.Gather(net.input(floats(30, 20)), net.input(picks(11, 3)))
    return rows, net.ReduceSum(net.Mul(rows, net.input(floats(11, 3, 1))), [1])


def test_a_gather_becomes_the_loads_of_its_reader(always):
    net = Net()
    mixture_of_rows(net)
    check(net)
    (launch,) = build_of(net).launches
    assert launch.ops == ("Gather", "Mul", "ReduceSum")


def test_gathered_rows_that_are_an_output_are_still_stored(always):
    net = Net()
    outputs = mixture_of_rows(net)
    check(net, *outputs)
    assert len(build_of(net, *outputs).launches) == 2


def test_a_row_that_does_not_exist_is_still_an_error(always):
    net = Net()
    mixture_of_rows(net)
    with pytest.raises(lite_mlu.Error, match="out of range"):
        lite_mlu.load(net.model()).run(net.feeds | {"x1": picks(11, 3) + 5})


@pytest.mark.parametrize(("is_an_output", "kernels"), [(True, 1), (False, 2)])
def test_a_norm_that_has_to_be_stored_starts_the_product_that_reads_it(
    always, is_an_output, kernels
):
    net = Net()
    normed = net.LayerNormalization(net.input(floats(3, 7, 12)), floats(12), floats(12, seed=1))
    outputs = [net.MatMul(normed, floats(12, 5)), *[normed] * is_an_output]
    check(net, *outputs)
    assert len(build_of(net, *outputs).launches) == kernels


@pytest.mark.parametrize("interleaved", [0, 1])
def test_a_norm_starts_the_rotation_that_splits_its_rows(always, interleaved):
    net = Net(opset=23)
    angles, outputs = [net.input(floats(2, 5, 4, seed=seed)) for seed in (0, 1)], []
    for heads in (3, 2):
        normed = net.RMSNormalization(net.input(floats(2, heads, 5, 8)), floats(8))
        outputs.append(net.RotaryEmbedding(normed, *angles, interleaved=interleaved))
    check(net, *outputs)
    assert build_of(net, *outputs).launches[-1].ops == ("RMSNormalization", "RotaryEmbedding")


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("qwen3_moe", None),
        ("qwen3_next", None),
        ("gemma3_text", None),
        ("glm4_moe", TINY_CHIP),
        ("deepseek_v3", TINY_CHIP),
        ("gpt_oss", TINY_CHIP),
    ],
)
def test_merged_decoders_give_transformers_tokens(always, kind, overrides):
    expected = np.load(DECODERS / kind / "expected.npz")
    model = lite_mlu.load(DECODERS / kind, overrides=overrides, precision="float32")
    result = lite_mlu.generate(model, expected["prompt"], new_tokens=2)
    np.testing.assert_array_equal(result.tokens, expected["tokens"][:, :2])


@pytest.mark.parametrize("seed", range(600, 625))
def test_merged_random_networks_give_onnxruntimes_values(always, seed):
    grown = RandomNet(seed)
    proto, feeds = grown.net.model(*grown.outputs), grown.net.feeds
    result = lite_mlu.load(proto, overrides=random_chip(seed)).run(feeds)
    for got, want in zip(result.outputs.values(), onnxruntime_outputs(proto, feeds), strict=True):
        assert_close(got, want, 1e-4)


def test_the_reference_agrees_on_a_gated_pair_of_gathered_rows(always):
    model = lite_mlu.load(DECODERS / "mixtral", overrides=TINY_CHIP, precision="float32")
    (build,) = planned_step(model, context=6, new_tokens=6, batch=1)[0].builds
    kernels = [launch.kernel for launch in build.launches]
    assert any(len(own.products) == 2 and own.listed and own.tensor("x").indices for own in kernels)
    assert all(parse_kernel(print_kernel(own)) == own for own in kernels)
    inputs = {own.name: np.ones(own.shape, own.dtype) for own in build.program.inputs}
    verified = verify(build.program)
    outputs, readings = Executable(verified).run_noting(inputs)
    for name, want in run_plainly(build.program, inputs).items():
        assert_close(outputs[name], want, 1e-4)
    entries = [trace.kernel.table.assumed for trace in readings]
    assert measure(verified, readings=readings).ends == PlainClock(build.program, entries).run()


@pytest.mark.parametrize(("tokens", "width", "hidden"), [(4096, 2048, 768), (5000, 1536, 1024)])
def test_the_experts_of_a_long_prompt_move_each_tensor_once(tmp_path, tokens, width, hidden):
    sizes = {"hidden_size": width, "moe_intermediate_size": hidden, "mlp_only_layers": []}
    folder = changed(tmp_path, "qwen3_moe", num_local_experts=64, num_experts_per_tok=6, **sizes)
    report = lite_mlu.estimate_step(lite_mlu.load(folder), context=tokens, new_tokens=tokens)
    rows = [own for own in report.to_dict()["layers"] if ".1.mlp." in own["name"]]
    # Each routed row is read, leaves a hidden row that is read back, and a result that is too.
    routed = 6 * tokens * (3 * width + 2 * hidden)
    least = 2 * (64 * 3 * width * hidden + routed + 2 * tokens * width)
    assert sum(row["dram_bytes"] for row in rows) < 1.08 * least


def test_a_merged_layer_says_so_and_gets_its_row_back_without_the_technique(tmp_path):
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "mlp_only_layers": []}
    model = lite_mlu.load(changed(tmp_path, "qwen3_moe", num_local_experts=16, **sizes))
    step = {"context": 4096, "new_tokens": 4096}
    gate, up = (f"model.layers.1.mlp.experts.{role}_proj" for role in ("gate", "up"))
    assert lite_mlu.explain(model, gate, **step).fusion.startswith("It shares a kernel with")
    assert up in lite_mlu.explain(model, gate, **step).fusion
    merged, apart = (
        lite_mlu.estimate_step(own, **step)
        for own in (model, model.with_options(without=["merging"]))
    )
    assert up in {row.name for row in apart.layers} - {row.name for row in merged.layers}
    assert merged.macs == apart.macs and merged.cycles < apart.cycles
