"""Models on several cards: their values, their memory and their time."""

import json

import numpy as np
import pytest

import lite_mlu
from mlu_bridges.graph.text import parse_graph, print_graph
from mlu_bridges.kernel.text import parse_kernel, print_kernel
from mlu_sim import isa
from mlu_sim.execution import Executable
from mlu_sim.reference.clock import PlainClock
from mlu_sim.reference.machine import run_plainly
from mlu_sim.verifier import verify
from support.commands import lite_mlu_command
from support.decoders import DECODERS
from support.graphs import MODELS, Net, assert_close, floats, mlp, only, onnxruntime_outputs

FAST = {"interconnect": {"bytes_per_second": 400e9, "latency_seconds": 1e-6, "cards_per_server": 0}}
LLAMA = MODELS / "llama-8b"
LAYERS, WIDTH, KEY_WIDTH = 32, 4096, 1024


def expected(net):
    (output,) = onnxruntime_outputs(net.model(), net.feeds)
    return output


def exchanges(report):
    """Each that runs, by its mnemonic."""
    activities = (own for timing in report.timings for own in timing.activities())
    return [own.mnemonic for own in activities if own.queue == "exchange" for _ in own.starts]


def transformer(random):
    """An encoder as exporters write it, with its heads, those of its keys, and its layers."""
    shared, group, depth = (int(random.choice(own)) for own in ([1, 2, 4], [1, 2, 3], [4, 8]))
    heads, width, hidden = shared * group, int(random.integers(8, 40)), int(random.integers(9, 70))
    layers = int(random.integers(2, 5))
    is_fused, norms_first = random.random(2) < 0.5
    net = Net()

    def linear(x, inputs, outputs):
        seed = len(net.weights)
        product = net.MatMul(x, floats(inputs, outputs, seed=seed) / inputs**0.5)
        return net.Add(product, floats(outputs, seed=seed))

    def attention(x):
        sizes = [heads * depth, shared * depth, shared * depth]
        if is_fused:
            parts = net.Split(linear(x, width, sum(sizes)), sizes, axis=2, outputs=3)
        else:
            parts = [linear(x, width, size) for size in sizes]
        by_head = (net.Reshape(part, [0, 0, shared, -1, depth]) for part in parts)
        q, k, v = (net.Transpose(part, perm=[0, 2, 3, 1, 4]) for part in by_head)
        scores = net.MatMul(q, net.Transpose(k, perm=[0, 1, 2, 4, 3]))
        mixed = net.Transpose(net.MatMul(net.Softmax(scores), v), perm=[0, 3, 1, 2, 4])
        return linear(net.Reshape(mixed, [0, 0, -1]), heads * depth, width)

    def feed_forward(x):
        return linear(net.Gelu(linear(x, width, hidden)), hidden, width)

    x = net.input(floats(int(random.integers(1, 4)), int(random.integers(1, 12)), width))
    for block in [attention, feed_forward] * layers:
        scale = floats(width, seed=len(net.weights))
        if norms_first:
            x = net.Add(x, block(net.LayerNormalization(x, scale)))
        else:
            x = net.LayerNormalization(net.Add(x, block(x)), scale)
    return net, shared, group, layers


@pytest.mark.parametrize("seed", range(16))
def test_a_random_transformer_that_is_sharded_at_random_has_one_cards_values(seed):
    random = np.random.default_rng(seed)
    net, shared, group, layers = transformer(random)
    sizes = [
        n
        for n in (2, 3, 4, 6, 8)
        if shared % n == 0 or (n % shared == 0 and shared * group % n == 0)
    ]
    options = {
        "tensor_parallel": int(random.choice(sizes or [2])),
        "pipeline_parallel": int(random.integers(1, layers + 1)),
        "without": ["blocks"] * int(random.integers(2)),
    }
    result = lite_mlu.load(net.model(), None, FAST, **options).run(net.feeds)
    assert_close(only(result.outputs), expected(net), 2e-4)
    assert exchanges(result.report).count("send") >= options["pipeline_parallel"] - 1
    assert len(exchanges(result.report)) >= layers


@pytest.mark.parametrize(("seed", "folder"), list(enumerate(sorted(DECODERS.iterdir()))), ids=str)
def test_each_family_generates_one_cards_logits_in_any_format(seed, folder):
    random = np.random.default_rng(seed)
    formats = [{}, {"weights": "int4"}, {"cache": "int8"}, {"weights": "int8", "sparsity": "2:4"}]
    model = lite_mlu.load(folder, None, FAST, precision="float32", **formats[seed % len(formats)])
    spread = model.with_options(
        tensor_parallel=2,
        pipeline_parallel=int(random.integers(1, 3)),
        expert_parallel=bool(seed % 3),
    )
    prompt = random.integers(0, 40, (int(random.integers(1, 4)), 5))
    one, several = (lite_mlu.generate(own, prompt, 3, keep_logits=True) for own in (model, spread))
    assert_close(several.logits, one.logits, 1e-4)
    assert several.report.step.dram_needed_bytes < one.report.step.dram_needed_bytes


@pytest.mark.parametrize("cards", [2, 3, 4])
def test_a_single_token_leaves_some_cards_without_an_expert(cards):
    model = lite_mlu.load(DECODERS / "mixtral", precision="float32")
    spread = model.with_options(tensor_parallel=cards, expert_parallel=True)
    if cards == 3:
        with pytest.raises(lite_mlu.Error, match=r"The 4 heads .* to 3 cards.* can be 1, 2, 4\."):
            lite_mlu.generate(spread, [[3]], 1)
        return
    one, several = (lite_mlu.generate(own, [[3]], 6, keep_logits=True) for own in (model, spread))
    assert_close(several.logits, one.logits, 1e-4)


@pytest.mark.parametrize(
    "options", [{"tensor_parallel": 3}, {"tensor_parallel": 2, "pipeline_parallel": 2}]
)
def test_a_quantized_model_keeps_its_exact_sums(options):
    feeds = dict(np.load(MODELS / "digits.npz"))
    model = lite_mlu.load(MODELS / "digits_int8.onnx")
    result = model.with_options(**options).run(feeds)
    np.testing.assert_array_equal(only(result.outputs), only(model.run(feeds).outputs))


def test_scales_for_each_token_are_those_of_the_whole_row():
    net = mlp((24, 50, 16), batch=5)
    model = lite_mlu.load(net.model(), precision="int8", per_token=True)
    result = model.with_options(tensor_parallel=4).run(net.feeds)
    np.testing.assert_array_equal(only(result.outputs), only(model.run(net.feeds).outputs))
    assert exchanges(result.report) == ["all_reduce", "all_reduce"]


def test_chunks_that_overlap_their_exchanges_agree_with_the_reference():
    net = mlp((16, 128, 64), batch=256)
    slow = {"clusters": 1, "cores_per_cluster": 1, "interconnect.latency_seconds": 1e-7}
    slow |= {"matrix.rows": 16, "matrix.cols": 16, "interconnect.bytes_per_second": 2e9}
    model = lite_mlu.load(net.model(), None, slow, tensor_parallel=2)
    (build,) = model.plans(net.feeds)[0].builds
    program, timing = build.program, build.timing()
    assert sum(launch.overlaps for launch in build.launches) == 3
    assert timing.ends == PlainClock(program).run()
    busy = sum(own.usage.matrix_cycles + own.usage.interconnect_cycles for own in timing.kernels)
    assert timing.cycles < busy
    want = expected(net)
    assert_close(only(run_plainly(program, net.feeds)), want)
    assert_close(only(Executable(verify(program)).run(net.feeds)), want)
    assert print_graph(parse_graph(print_graph(build.graph))) == print_graph(build.graph)
    assert all(parse_kernel(print_kernel(own.kernel)) == own.kernel for own in build.launches)


@pytest.mark.parametrize(
    ("rows", "together", "steps"),
    [
        (1, 0, [("all_reduce", 8, 1)]),
        (512, 0, [("reduce_scatter", 8, 1), ("all_gather", 8, 1)]),
        (512, 4, [("reduce_scatter", 4, 1), ("all_reduce", 2, 4), ("all_gather", 4, 1)]),
    ],
)
def test_the_algorithm_follows_the_size_and_the_servers(rows, together, steps):
    net = mlp((16, 64, 256), batch=rows)
    link = FAST | {"interconnect.cards_per_server": together}
    model = lite_mlu.load(net.model(), None, link, tensor_parallel=8)
    (build,) = model.plans(net.feeds)[0].builds
    found = [own for kernel in build.program.kernels for own in kernel.exchanges]
    assert [(own.pattern, own.cards, own.spacing) for own in found] == steps
    assert all(isinstance(own, isa.Collective) for own in found)
    assert_close(only(model.run(net.feeds).outputs), expected(net))


@pytest.fixture(scope="module")
def llama():
    return lite_mlu.load(LLAMA, None, FAST)


@pytest.mark.parametrize(("cards", "key_heads"), [(4, 2), (16, 1)])
def test_a_card_holds_its_share_of_the_weights_and_at_least_one_head_of_keys(
    llama, cards, key_heads
):
    context, batch = 8192, 4
    one = lite_mlu.estimate_step(llama, context, batch=batch)
    report = lite_mlu.estimate_step(llama.with_options(tensor_parallel=cards), context, batch=batch)
    (stage,) = report.stages
    assert stage.port_bytes == pytest.approx(
        2 * 2 * LAYERS * key_heads * 128 * context * batch, rel=0.02
    )
    repeated = 2 * 2 * LAYERS * WIDTH * (key_heads * 128 * cards - KEY_WIDTH)
    assert stage.weight_bytes * cards == pytest.approx(
        one.stages[0].weight_bytes + repeated, rel=0.001
    )
    # Two sums in each layer, in 16 bits. Each card sends at least 2 (n - 1) / n of one.
    least = 2 * LAYERS * batch * WIDTH * 2 * 2 * (cards - 1) / cards
    assert least <= report.interconnect_bytes <= least * cards / 2 * 1.01
    assert report.energy_joules > one.energy_joules
    assert report.to_dict()["cards"] == cards


def test_a_slow_link_bounds_the_layers_that_use_it():
    model = lite_mlu.load(LLAMA, None, {"interconnect.bytes_per_second": 1e9}, tensor_parallel=2)
    layers = lite_mlu.estimate_step(model, 256, 256).layers
    bound = {layer.name.rpartition(".")[2] for layer in layers if layer.bound == "interconnect"}
    assert bound == {"embed_tokens", "o_proj", "down_proj"}


def test_a_pipeline_is_full_only_with_a_micro_batch_for_each_stage(llama):
    staged = llama.with_options(pipeline_parallel=4)
    alone = lite_mlu.estimate_generation(llama, 64, 2, batch=2)
    half, full = (lite_mlu.estimate_generation(staged, 64, 2, batch=n) for n in (2, 8))
    assert (half.step.micro_batches, full.step.micro_batches) == (2, 4)
    assert half.step.bubble == pytest.approx(0.5, abs=0.01)
    assert half.tokens_per_second == pytest.approx(alone.tokens_per_second, rel=0.02)
    assert 3.5 < full.tokens_per_second / alone.tokens_per_second <= 4
    assert 1.7 < full.first_token_seconds / alone.first_token_seconds < 1.9
    caches = sum(stage.port_bytes for stage in full.step.stages)
    assert caches == pytest.approx(full.cache_bytes, rel=0.03)


@pytest.mark.parametrize(("gigabytes", "tensor", "stages"), [(9, 2, 1), (4.3, 4, 1), (1.3, 8, 2)])
def test_the_cards_that_are_said_to_hold_a_model_do(gigabytes, tensor, stages):
    model = lite_mlu.load(LLAMA, None, {"dram.capacity_bytes": int(gigabytes * 1e9)})
    report = lite_mlu.estimate_step(model, 4096)
    assert (
        f"{tensor * stages} cards would hold it, with tensor_parallel = {tensor}" in report.caveat
    )
    spread = model.with_options(tensor_parallel=tensor, pipeline_parallel=stages)
    assert lite_mlu.estimate_step(spread, 4096).fits


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pipeline_parallel": 3}, "among 3 stages. pipeline_parallel can be at most 2"),
        ({"tensor_parallel": 3, "pipeline_parallel": 4}, "a divisor or a multiple of 8"),
        ({"tensor_parallel": 1024, "pipeline_parallel": 2}, "the limit is 1,024"),
        ({"tensor_parallel": 0}, "tensor_parallel = 0"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(options, message):
    with pytest.raises(lite_mlu.Error, match=message):
        lite_mlu.load(mlp().model(), **options).estimate()


def test_a_model_without_weights_has_nothing_to_share():
    net = Net()
    net.Relu(net.input(floats(4, 4)))
    with pytest.raises(lite_mlu.Error, match="no weights that 2 cards could share"):
        lite_mlu.load(net.model(), tensor_parallel=2).run(net.feeds)


def test_a_sweep_compares_by_the_card(llama):
    rows = lite_mlu.sweep(llama, {"context": [64], "tensor_parallel": [1, 2, 3]}, jobs=1).rows
    one, two = (row.figures for row in rows[:2])
    assert two["area_mm2"] == 2 * one["area_mm2"]
    assert two["tokens_per_second_per_card"] == two["tokens_per_second"] / 2
    assert 0.9 < two["tokens_per_second_per_card"] / one["tokens_per_second_per_card"] < 1
    assert "32 heads" in rows[2].error


def test_the_command_line_saves_runs_and_shows_several_cards(tmp_path):
    digits, images = MODELS / "digits_float.onnx", MODELS / "digits.npz"
    names = "cards.lmlu", "cards.asm", "report.json", "page.html", "trace.json", "out.npz"
    saved, program, report, page, trace, out = (tmp_path / name for name in names)
    lite_mlu_command("compile", digits, "--tp", "2", "--pp", "2", "-o", saved)
    shown = lite_mlu_command("run", saved, "--json", report, "--html", page, "--trace", trace)
    assert "Cards        4 (2 stages, 2 to a layer)" in shown.out
    assert len(json.loads(report.read_text())["stages"]) == 2
    assert 'id="cards"' in page.read_text()
    assert '"cat": "send"' in trace.read_text()
    lite_mlu_command(
        "compile", digits, "--tp", "2", "--input", images, "--emit", "asm", "-o", program
    )
    lite_mlu_command("sim", program, "--input", images, "--output", out)
    want = only(lite_mlu.load(digits).run(dict(np.load(images))).outputs)
    assert_close(only(dict(np.load(out))), want)
