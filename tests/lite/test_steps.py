"""One program serves many lengths of a cache, where the graph shows that this is exact."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from onnx import TensorProto

import lite_mlu
from mlu_bridges.graph.text import parse_graph, print_graph
from mlu_sim.isa.text import assemble, disassemble
from mlu_sim.reference.clock import PlainClock
from mlu_sim.reference.machine import run_plainly
from support.commands import lite_mlu_command
from support.decoders import DECODERS, ONE, ZERO, Export, changed, feeds_at, written_out
from support.graphs import TINY_CHIP, assert_close, floats, onnxruntime_outputs
from support.programs import written_out as without_repeats


def plain(net):
    return net.And(net.causal, net.kept)


def chunked(net):
    return net.And(plain(net), net.Equal(net.Div(net.keys, [16]), net.Div(net.queries, [16])))


def sinks_and_a_window(net):
    near = net.Less(net.Sub(net.queries, net.keys), [5])
    return net.And(plain(net), net.Or(near, net.Less(net.keys, [2])))


def flattened(net):
    """As Optimum has it: the mask is read through one index for the item and the key."""
    items = net.Unsqueeze(net.Range(ZERO, net.size(net.ids, 0), ONE), [1, 2, 3])
    places = net.Add(net.keys, net.Mul(items, net.size(net.mask, 1)))
    picked = net.Gather(net.Flatten(net.Cast(net.mask, to=TensorProto.BOOL), axis=2), places)
    return net.And(net.causal, net.Reshape(net.Reshape(picked, [-1]), net.Shape(places)))


def paired(net):
    items = net.Unsqueeze(net.Range(ZERO, net.size(net.ids, 0), ONE), [1, 2, 3])
    backwards = net.Sub(net.keys, net.total)
    shape = net.Shape(net.Add(items, net.keys))
    pairs = (net.Unsqueeze(net.Expand(own, shape), [4]) for own in (items, backwards))
    picked = net.GatherND(net.mask, net.Concat(*pairs, axis=4))
    return net.And(net.causal, net.Cast(picked, to=TensorProto.BOOL))


def from_a_buffer(size):
    def visible(net):
        past, total = (net.Unsqueeze(own, [0]) for own in (net.past, net.total))
        starts, ends = net.Concat(past, [0], axis=0), net.Concat(total, total, axis=0)
        return net.And(net.Slice(np.tri(size, dtype=bool), starts, ends), net.kept)

    return visible


def by_counting(net):
    counts = net.Unsqueeze(net.CumSum(net.mask, ONE), [1, 2])
    newest = net.Slice(counts, [-1], [1 << 40], [3])
    return net.And(plain(net), net.Less(net.Sub(newest, counts), [7]))


def by_distance(net, scores):
    return net.Sub(scores, net.Mul(net.Cast(net.Sub(net.total, net.keys), to=1), 0.05))


def by_length(net, scores):
    return net.Mul(scores, net.Log(net.Cast(net.Add(net.total, ONE), to=1)))


def spelled_out(net, scores):
    powers = net.Exp(net.Sub(scores, net.ReduceMax(scores, [-1])))
    return net.Div(powers, net.ReduceSum(powers, [-1]))


def with_a_sink_logit(net, scores):
    weights = net.Softmax(net.Concat(scores, net.ReduceMax(scores, [-1]), axis=-1))
    return net.Slice(weights, [0], [-1], [3])


def centred(net, scores):
    return net.Mul(scores, net.ReduceMean(scores, [-1]))


def reversed_keys(net, scores):
    return net.Slice(scores, [-1], [-(1 << 40)], [3], [-1])


def onnxs_operator(net, q, k, v, pasts, presents, seen):
    net.Attention(q, k, v, seen, *pasts, outputs=3)
    net.nodes[-1].output[1:] = presents
    return net.nodes[-1].output[0]


def whole_mask(net):
    shape = net.Concat([1, 1], net.Unsqueeze(net.size(net.ids, 1), [0]), [1], axis=0)
    return net.Expand(plain(net), shape)


# Each with whether one program serves all the lengths.
EXPORTS = {
    "plain": (partial(Export, plain), True),
    "a block": (partial(Export, flattened, layers=3), True),
    "chunked": (partial(Export, chunked), True),
    "sinks and a window": (partial(Export, sinks_and_a_window), True),
    "no mask": (partial(Export, lambda net: net.causal), True),
    "pairs of indices": (partial(Export, paired), True),
    "a buffer": (partial(Export, from_a_buffer(512)), True),
    "a short buffer": (partial(Export, from_a_buffer(50)), False),
    "counted": (partial(Export, by_counting), True),
    "distances": (partial(Export, plain, partial(written_out, adjust=by_distance)), True),
    "length": (partial(Export, plain, partial(written_out, adjust=by_length)), True),
    "ONNX's operator": (partial(Export, whole_mask, onnxs_operator), True),
    "spelled out": (partial(Export, plain, partial(written_out, normalize=spelled_out)), False),
    "sink logit": (
        partial(Export, plain, partial(written_out, normalize=with_a_sink_logit)),
        False,
    ),
    "a mean": (partial(Export, plain, partial(written_out, adjust=centred)), False),
    "reversed": (partial(Export, plain, partial(written_out, adjust=reversed_keys)), False),
}


@pytest.mark.parametrize(("export", "is_bounded"), EXPORTS.values(), ids=EXPORTS)
@pytest.mark.parametrize("new", [1, 3])
def test_each_length_gives_what_onnxruntime_gives(export, is_bounded, new):
    proto = export().proto()
    model = lite_mlu.load(proto)
    pasts = (1, 2, 15, 16, 33, 47)
    for past in pasts:
        feeds = feeds_at(model, past, new)
        result = model.run(feeds)
        for pair in zip(result.outputs.values(), onnxruntime_outputs(proto, feeds), strict=True):
            assert_close(*pair)
        assert not result.report.host_ops
        shapes = {name: array.shape for name, array in feeds.items()}
        assert result.report.to_dict() == model.estimate(shapes).to_dict()
    assert model.builds == (1 if is_bounded else len(pasts))


@pytest.mark.parametrize("options", [{}, {"without": ["attention"]}, {"overrides": TINY_CHIP}])
def test_lengths_on_both_sides_of_a_capacity(options):
    proto = Export(flattened, layers=3).proto()
    model = lite_mlu.load(proto, **options)
    for past in (63, 64, 255, 256, 31):
        feeds = feeds_at(model, past, 1, batch=3)
        for pair in zip(
            model.run(feeds).outputs.values(), onnxruntime_outputs(proto, feeds), strict=True
        ):
            assert_close(*pair)


@pytest.mark.parametrize("name", ["chunked", "a block", "a mean"])
def test_generate_gives_the_tokens_of_a_loop_over_onnxruntime(name):
    proto = EXPORTS[name][0]().proto()
    model = lite_mlu.load(proto)
    feeds = feeds_at(model, 0, 13)
    prompt, want = feeds["input_ids"], []
    for past in range(13, 21):
        logits, *presents = onnxruntime_outputs(proto, feeds)
        want.append(logits[:, -1:].argmax(-1))
        tokens = want[-1], np.ones((2, past + 1), int), np.full((2, 1), past)
        feeds = dict(zip(feeds, [*tokens, *presents], strict=True))
    np.testing.assert_array_equal(lite_mlu.generate(model, prompt, 8).tokens, np.hstack(want))


def test_an_index_past_the_real_length_is_still_a_fault():
    model = lite_mlu.load(
        Export(lambda net: net.Cast(net.Gather(net.mask, net.positions, axis=1), to=9)).proto()
    )
    feeds = feeds_at(model, 5, 1, batch=1)
    model.run(feeds)
    with pytest.raises(lite_mlu.Error, match="out of range"):
        model.run(feeds | {"position_ids": np.array([[6]])})


@pytest.mark.parametrize("kind", ["llama", "mistral", "mistral-mixed"])
@pytest.mark.parametrize(("past", "new"), [(1, 1), (2, 5), (9, 1), (40, 4), (20, 70), (300, 1)])
def test_a_checkpoints_step_is_the_end_of_a_longer_prompt(kind, past, new):
    """A prompt has no state, ring or parameter, and is held to transformers elsewhere."""
    model = lite_mlu.load(DECODERS / kind, precision="float32")
    whole = feeds_at(model, 0, past + new)
    want = model.run(whole).outputs
    feeds = whole | {name: whole[name][:, past:] for name in ("input_ids", "position_ids")}
    for name in list(whole)[3:]:
        feeds[name] = want[name.replace("past_key_values", "present")][:, :, :past]
    for name, got in model.run(feeds).outputs.items():
        assert_close(got, want[name], 1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_a_step_gives_the_values_and_cycles_of_itself_written_out(seed):
    random = np.random.default_rng(seed)
    source = [Export(flattened, layers=3).proto(), DECODERS / "mistral-mixed"][seed % 2]
    model = lite_mlu.load(source, overrides=TINY_CHIP | {"nram_bytes": 8192, "wram_bytes": 4096})
    past, new = int(random.integers(20, 200)), int(random.integers(1, 4))
    step = model.step({name: x.shape for name, x in feeds_at(model, past, new).items()})
    (build,) = step.plan.builds
    arguments = step.bounds.arguments(past)
    flat = without_repeats(build.program.with_arguments(arguments))
    assert build.program.parameters and not flat.parameters
    assert build.timing(arguments).ends == PlainClock(flat).run()

    feeds = {own.name: np.ones(own.shape, own.dtype) for own in flat.inputs}
    feeds["past_length"] = np.array(past, np.int32)
    states = {own.name: floats(*own.shape).astype(own.dtype) for own in flat.outputs if own.kept}
    before = {name: state.copy() for name, state in states.items()}
    want = run_plainly(flat, feeds | before)
    for name, got in build.run(feeds | states, arguments).outputs.items():
        assert_close(
            got.astype(np.float32), want[name].astype(np.float32), 0.02 if seed % 2 else 2e-5
        )
    for name, state in states.items():
        assert (state != before[name]).any((0, 1, 3)).sum() == new


def test_the_texts_of_a_step_parse_back():
    model = lite_mlu.load(DECODERS / "mistral-mixed", precision="float32")
    (build,) = model.step({n: x.shape for n, x in feeds_at(model, 9, 1).items()}).plan.builds
    valueless = {name: replace(node, constant=None) for name, node in build.graph.nodes.items()}
    assert parse_graph(print_graph(build.graph)) == replace(build.graph, nodes=valueless)
    constants = {name: get() for name, get in build.program.data.items()}
    assert assemble(disassemble(build.program), constants) == build.program


WIDE = {"hidden_size": 512, "head_dim": 64, "num_attention_heads": 8, "num_hidden_layers": 4}


@pytest.mark.parametrize("window", [None, 700])
@pytest.mark.parametrize(("context", "new"), [(300, 1), (702, 5), (5000, 1), (5000, 4), (900, 200)])
def test_a_step_does_the_work_of_its_own_length(tmp_path, window, context, new):
    folder = changed(tmp_path, "mistral", sliding_window=window, **WIDE)
    model = lite_mlu.load(folder, without=["prefetching"])
    report = lite_mlu.estimate_step(model, context, new, batch=3)
    rows = [row for row in report.layers if row.name.endswith("self_attn")]
    pairs = sum(min(seen, window or seen) for seen in range(context - new + 1, context + 1))
    assert [row.macs for row in rows] == [3 * 2 * 512 * pairs] * 4
    cached = 3 * 2 * 2 * 64 * 2 * min(context, (window or context) + new - 1)
    if new < 64:
        assert all(cached <= row.dram_bytes <= 1.25 * cached for row in rows)
    assert report.least_cycles <= report.cycles
    assert report.to_card_seconds < model.estimate(report.context["shapes"]).to_card_seconds


def test_a_length_takes_the_same_cycles_whatever_was_asked_before(tmp_path):
    folder = changed(tmp_path, **WIDE)
    warm = lite_mlu.load(folder)
    for context in (1024, 513, 700, 701, 2000, 700):
        afresh = lite_mlu.estimate_step(lite_mlu.load(folder), context)
        assert lite_mlu.estimate_step(warm, context).to_dict() == afresh.to_dict()
    assert warm.builds == 2


@pytest.mark.parametrize("options", [{"precision": "int8"}, {"without": ["attention"]}])
def test_an_estimate_has_no_padding_where_attention_is_not_fused(tmp_path, options):
    model = lite_mlu.load(changed(tmp_path, **WIDE), **options)
    rows = lite_mlu.estimate_step(model, 300).layers
    assert sum(row.macs for row in rows if row.name.endswith("self_attn")) == 4 * 2 * 512 * 300


def test_the_cache_of_a_window_stops_growing(tmp_path):
    model = lite_mlu.load(changed(tmp_path, "mistral", sliding_window=64, **WIDE))
    assert lite_mlu.estimate_generation(model, 16, 5000).cache_bytes == 4 * 2 * 2 * 64 * 2 * 64


def test_the_command_and_a_sweep_give_the_same_step(tmp_path):
    folder, path = changed(tmp_path), tmp_path / "report.json"
    model = lite_mlu.load(folder)
    lite_mlu_command("step", folder, "--context", 90, "--new-tokens", 4, "--json", path)
    (step,) = lite_mlu.sweep(model, {"context": [90], "new_tokens": [4]}, jobs=1).rows
    (prompt,) = lite_mlu.sweep(model, {"prompt_tokens": [90]}, jobs=1).rows
    want = lite_mlu.estimate_step(model, 90, 4)
    assert json.loads(path.read_text())["cycles"] == step.figures["cycles"] == want.cycles
    assert step.figures["tokens_per_second"] == 4 / want.seconds
    assert prompt.figures["cycles"] == lite_mlu.estimate_generation(model, 90, 1).prompt.cycles


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [((0,), "context is 0"), ((4, 5), "include the 5 new"), ((4, 1, 0), "batch")],
)
def test_a_step_that_cannot_be(arguments, cause):
    with pytest.raises(lite_mlu.Error, match=cause):
        lite_mlu.estimate_step(lite_mlu.load(DECODERS / "llama"), *arguments)


@pytest.mark.parametrize("past", [0, 2600])
def test_attention_grows_evenly_with_a_chunk_of_a_prompt(tmp_path, past):
    sizes = {
        "hidden_size": 1024,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 128,
    }
    model = lite_mlu.load(changed(tmp_path, max_position_embeddings=8192, **sizes))

    def cycles(new):
        report = lite_mlu.estimate_step(model, past + new, new)
        return max(row.cycles for row in report.layers if row.name.endswith("self_attn"))

    for fewer, more in ((60, 64), (64, 68), (252, 256)):
        assert 0.9 < cycles(more) / cycles(fewer) < 1.25
