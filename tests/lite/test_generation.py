"""Decoders from Hugging Face folders, against what transformers computes."""

import json
import shutil
import tracemalloc
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from onnx import TensorProto

import lite_mlu
from lite_mlu.language.generation.estimate import decoder_of
from support.commands import lite_mlu_command
from support.decoders import DECODERS, changed
from support.graphs import (
    TINY_CHIP,
    Net,
    assert_close,
    floats,
    mlp,
    only,
    onnxruntime_outputs,
    save_with_external_data,
)

KINDS = sorted(folder.name for folder in DECODERS.iterdir())


def expected(kind):
    return np.load(DECODERS / kind / "expected.npz")


def feeds_for(model, ids, outputs=None):
    kept = decoder_of(model)
    empty = kept.shapes(len(ids), past=0, new=1)
    cache = {
        name: outputs[present] if outputs else np.zeros(empty[name], kept.inputs[name].dtype)
        for name, present in (kept.cache | kept.states).items()
    }
    past = cache[next(iter(kept.cache))].shape[2]
    places = np.tile(np.arange(past, past + ids.shape[1]), (len(ids), 1))
    mask = np.ones((len(ids), past + ids.shape[1]), np.int64)
    return {"input_ids": ids, "attention_mask": mask, "position_ids": places} | cache


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 2e-5), (None, 0.1)])
def test_logits(kind, precision, tolerance):
    model = lite_mlu.load(DECODERS / kind, precision=precision)
    result = model.run(feeds_for(model, expected(kind)["prompt"]))
    assert_close(result.outputs["logits"], expected(kind)["logits"], tolerance)
    assert not result.report.host_ops and result.report.macs.keys() == {precision or "bfloat16"}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("overrides", [None, TINY_CHIP])
def test_tokens(kind, overrides):
    model = lite_mlu.load(DECODERS / kind, overrides=overrides, precision="float32")
    result = lite_mlu.generate(model, expected(kind)["prompt"], new_tokens=9)
    np.testing.assert_array_equal(result.tokens, expected(kind)["tokens"])
    restarts = bool(model.network.restarts_after)
    assert overrides or model.builds == 2 + restarts  # the prompt, and one for all steps
    estimate = lite_mlu.estimate_generation(model, 7, 9, batch=2)
    if not any("routing" in note for note in estimate.notes):
        assert result.report.to_dict() == estimate.to_dict()
    assert result.report.prompt.macs == estimate.prompt.macs and not result.report.notes


@pytest.mark.parametrize("kind", ["mistral", "qwen3_next", "gpt_oss", "deepseek_v3", "gpt2"])
def test_prompts_of_a_batch_may_differ_in_length(kind):
    model = lite_mlu.load(DECODERS / kind, precision="float32")
    prompt, tokens = expected(kind)["prompt"], expected(kind)["tokens"]
    got = lite_mlu.generate(model, [prompt[0], [*prompt[1], *tokens[1, :4]]], 5).tokens
    np.testing.assert_array_equal(got, [tokens[0, :5], tokens[1, 4:]])


@pytest.mark.parametrize("kind", ["qwen3_next", "deepseek_v2", "gpt_oss"])
def test_a_long_prompt_gives_the_same_at_once_in_parts_and_on_the_host(kind):
    model = lite_mlu.load(DECODERS / kind, precision="float32")
    ids, outputs = np.random.default_rng(0).integers(0, 50, (2, 300)), None
    whole = model.run(feeds_for(model, ids)).outputs["logits"]
    for part in np.split(ids, [70, 71, 73, 299], 1):
        outputs = model.run(feeds_for(model, part, outputs)).outputs
    assert_close(outputs["logits"], whole, 1e-4)
    assert_close(model.host_twin().run(feeds_for(model, ids)).values["logits"], whole, 1e-4)


def test_a_users_own_loop_is_not_built_for_each_token():
    model = lite_mlu.load(DECODERS / "mistral", precision="float32")
    ids, outputs, tokens = expected("mistral")["prompt"], None, []
    for _ in range(9):
        outputs = model.run(feeds_for(model, ids, outputs)).outputs
        tokens.append(ids := outputs["logits"].argmax(-1))
    np.testing.assert_array_equal(np.hstack(tokens), expected("mistral")["tokens"])
    assert outputs["present.0.key"].shape == (2, 2, 15, 6) and model.builds == 2


def test_a_model_that_ignores_its_mask_is_never_padded():
    net = Net()
    ids = net.input(np.zeros((1, 1), np.int64), "input_ids")
    for name in ("attention_mask", "position_ids"):
        net.input(np.zeros((1, 1), np.int64), name)
    past = net.input(floats(1, 1, 0, 5), "past_key_values.0.key", [None, 1, None, 5])
    table = floats(5, 5)
    net.Concat(past, net.Unsqueeze(net.Gather(table, ids), [1]), axis=2)
    net.nodes[-1].output[0] = "present.0.key"
    net.Add(net.ReduceMean("present.0.key", [2], keepdims=0), np.float32([0, 0.3, 0.2, 0.1, 0.4]))
    net.nodes[-1].output[0] = "logits"
    model = lite_mlu.load(net.model("logits", "present.0.key"))
    seen, outputs = [2], None
    for _ in range(6):
        outputs = model.run(feeds_for(model, np.array([seen[-1:]]), outputs)).outputs
        logits = table[seen].mean(0) + np.float32([0, 0.3, 0.2, 0.1, 0.4])
        assert_close(outputs["logits"][0, 0], logits)
        seen.append(logits.argmax())
    assert lite_mlu.generate(model, [[2]], 6).tokens.tolist() == [seen[1:]]


def test_a_configuration_alone_estimates_but_does_not_run(tmp_path):
    whole, bare = (lite_mlu.load(folder) for folder in (DECODERS / "llama", changed(tmp_path)))
    full, report = (
        lite_mlu.estimate_generation(model, 100, 29, batch=3) for model in (whole, bare)
    )
    assert report.step.cycles == full.step.cycles and report.prompt.cycles == full.prompt.cycles
    assert report.cache_bytes == 3 * 128 * (2 * 2 * 2 * 8) * 2
    assert report.tokens_per_second == 3 / report.step.seconds
    with pytest.raises(lite_mlu.Error, match="has no weights"):
        lite_mlu.generate(bare, [[1]])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_type": "gemma"}, "model_type 'gemma'.*torch"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ({"rope_parameters": {"rope_type": "default", "mrope_section": [1]}}, "mrope_section"),
        ({"attention_chunk_size": 8}, "attention_chunk_size = 8"),
        ({"sliding_window": 4}, "sliding_window = 4"),
        ({"rope_interleaved": True}, "rope_interleaved = true"),
        ({"rope_parameters": {"rope_type": "axial"}}, "rope scaling 'axial'"),
        ({"hidden_act": "relu2"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method 'hqq'"),
        ({"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "version"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"num_key_value_heads": 3}, "do not form groups"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"vocab_size": 51}, r"shape \[50, 32\], and the configuration gives \[51, 32\]"),
        ({"num_hidden_layers": 3}, "no tensor of floats 'model.layers.2"),
    ],
)
def test_what_is_not_implemented_or_does_not_fit_is_refused(tmp_path, settings, cause):
    shutil.copy(DECODERS / "llama" / "model.safetensors", tmp_path)
    with pytest.raises(lite_mlu.Error, match=cause):
        lite_mlu.load(changed(tmp_path, **settings))


def logits_of(folder, kind):
    model = lite_mlu.load(folder, precision="float32")
    return model.run(feeds_for(model, expected(kind)["prompt"])).outputs["logits"]


def test_keys_that_say_nothing_are_passed_over(tmp_path):
    shutil.copy(DECODERS / "llama" / "model.safetensors", tmp_path)
    settings = {"hidden_act": "swish", "_name_or_path": "a/b", "sliding_window": None}
    settings |= {"rope_interleaved": False, "image_token_id": 3, "torch_dtype": "bfloat16"}
    assert_close(logits_of(changed(tmp_path, **settings), "llama"), expected("llama")["logits"])


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.removeprefix("model."),
        lambda name: name.replace("model.embed_tokens", "lm_head"),
    ],
    ids=["without the prefix", "the table as the head"],
)
def test_a_tied_checkpoint_under_other_names(tmp_path, rename):
    stored = safetensors.numpy.load_file(DECODERS / "qwen2" / "model.safetensors")
    renamed = {rename(name): array for name, array in stored.items()}
    safetensors.numpy.save_file(renamed, changed(tmp_path, "qwen2") / "model.safetensors")
    lite_mlu.load(tmp_path).save(tmp_path / "m.lmlu")
    for path in (tmp_path, tmp_path / "m.lmlu"):
        assert_close(logits_of(path, "qwen2"), expected("qwen2")["logits"])


def test_a_stored_head_counts_whatever_the_configuration_says(tmp_path):
    shutil.copy(DECODERS / "llama" / "model.safetensors", tmp_path)
    folder = changed(tmp_path, tie_word_embeddings=True)
    assert_close(logits_of(folder, "llama"), expected("llama")["logits"])


def test_an_archive_with_a_key_that_is_now_refused_still_opens(tmp_path):
    lite_mlu.load(DECODERS / "llama").save(tmp_path / "new.lmlu")
    with zipfile.ZipFile(tmp_path / "new.lmlu") as new:
        files = {name: new.read(name) for name in new.namelist()}
    files["config.json"] = json.dumps(json.loads(files["config.json"]) | {"trained_by": "me"})
    with zipfile.ZipFile(tmp_path / "old.lmlu", "w") as old:
        for name, data in files.items():
            old.writestr(name, data)
    assert_close(logits_of(tmp_path / "old.lmlu", "llama"), expected("llama")["logits"])


def test_scores_are_not_rounded_to_float16(tmp_path):
    stored = safetensors.numpy.load_file(DECODERS / "qwen2" / "model.safetensors")
    for name in (name for name in stored if name.endswith(("q_proj.bias", "k_proj.bias"))):
        stored[name] = np.where(np.arange(stored[name].size) % 8 == 3, 272, 0).astype(np.float16)
        weights = stored[name.replace("bias", "weight")]
        weights[stored[name] > 0] = 0  # so that only the scores, and not the operands, need bits
    folder = changed(tmp_path, "qwen2", rope_parameters={"rope_theta": 1e12})
    safetensors.numpy.save_file(stored, folder / "model.safetensors")
    model = lite_mlu.load(folder, precision="float16")
    got = model.run(feeds_for(model, expected("qwen2")["prompt"])).outputs["logits"]
    assert np.isfinite(got).all()
    assert_close(got, logits_of(folder, "qwen2"), tolerance=0.02)


def test_a_missing_shard_and_a_damaged_file_are_named(tmp_path):
    folder = shutil.copytree(DECODERS / "qwen3", tmp_path / "model")
    first, *_, last = sorted(folder.glob("*.safetensors"))
    last.unlink()
    with pytest.raises(lite_mlu.Error, match=f"Cannot read .*{last.name}"):
        lite_mlu.load(folder)
    first.write_bytes(first.read_bytes()[:-9])
    with pytest.raises(lite_mlu.Error, match=f"{first.name} is damaged"):
        lite_mlu.load(folder)


@pytest.mark.parametrize("prompt", [[], [[]], [1, 2], [[1], []], [[0.5]], [[-1]], [[50]]])
def test_bad_prompts(prompt):
    with pytest.raises(lite_mlu.Error, match=r"prompt|out of range"):
        lite_mlu.generate(lite_mlu.load(DECODERS / "qwen2"), prompt)


def test_another_kind_of_model_is_told_what_it_lacks():
    with pytest.raises(lite_mlu.Error, match="needs the inputs input_ids"):
        lite_mlu.estimate_generation(lite_mlu.load(mlp().model()), 1, 1)


def test_a_saved_checkpoint_gives_the_same_tokens(tmp_path):
    lite_mlu.load(DECODERS / "qwen3", precision="float32").save(tmp_path / "m.lmlu")
    tokens = lite_mlu.generate(
        lite_mlu.load(tmp_path / "m.lmlu"), expected("qwen3")["prompt"], 3
    ).tokens
    np.testing.assert_array_equal(tokens, expected("qwen3")["tokens"][:, :3])


@pytest.mark.parametrize("below", [False, True])
def test_the_command_streams_text_up_to_the_stop_token(tmp_path, below):
    shutil.copy(DECODERS / "llama" / "model.safetensors", tmp_path)
    prompt, tokens = expected("llama")["prompt"][0], expected("llama")["tokens"][0].tolist()
    words = {f"w{number}": number for number in range(50)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    path = changed(tmp_path, eos_token_id=[tokens[4]])
    tokenizer.save(str(path / "tokenizer.json"))
    if below:
        (tmp_path / "exported").mkdir()
        lite_mlu.load(tmp_path).save(path := tmp_path / "exported" / "model.lmlu")
    text = " ".join(f"w{number}" for number in prompt)
    outcome = lite_mlu_command("generate", path, "--prompt", text, "--precision", "float32")
    added = tokens[: tokens.index(tokens[4]) + 1]
    assert outcome.out.splitlines()[0] == " ".join([text, *(f"w{number}" for number in added)])
    assert "tokens a second" in outcome.out


def test_a_damaged_tokenizer_is_named(tmp_path):
    (changed(tmp_path) / "tokenizer.json").write_text('{"model": 3}')
    outcome = lite_mlu_command("generate", tmp_path, "--prompt", "a", status=1)
    assert "tokenizer.json is damaged" in outcome.err


def test_a_sweep_over_the_context_and_the_weights(tmp_path):
    model = lite_mlu.load(changed(tmp_path, hidden_size=512, intermediate_size=2048))
    vary = {"context": [16, 4096], "weights": ["model", "int4"], "batch": [2]}
    speeds = [row.figures["tokens_per_second"] for row in lite_mlu.sweep(model, vary, jobs=1).rows]
    assert speeds[0] == lite_mlu.estimate_generation(model, 10, 7, batch=2).tokens_per_second
    assert speeds[2] < speeds[0] < speeds[1] and speeds[2] < speeds[3] < speeds[1]


def test_a_model_that_does_not_fit_is_told_by_how_much():
    net = Net()
    net.MatMul(net.input(floats(1, 1000)), floats(1000, 500))
    report = (
        lite_mlu.load(net.model(), overrides={"dram.capacity_bytes": 1_500_000})
        .run(net.feeds)
        .report
    )
    assert report.dram_needed_bytes == 4 * (1000 * 500 + 1000 + 500)
    assert "2.01 MB of DRAM, 506 kB more than the chip has" in report.caveat


def test_an_estimate_does_not_read_external_weights(tmp_path):
    net = Net()
    w = floats(1024, 8192)
    net.MatMul(net.input(floats(1, 1024)), w)
    path = save_with_external_data(net, tmp_path)
    lite_mlu.load(path).estimate({"x": (1, 1024)})  # for what the first estimate imports
    tracemalloc.start()
    model = lite_mlu.load(path)
    model.estimate({"x": (1, 1024)})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < w.nbytes / 4
    assert_close(only(model.run(net.feeds).outputs), net.feeds["x"] @ w)


def test_a_decoder_with_fixed_sizes_keeps_them_as_its_defaults():
    net = Net()
    for name in ("input_ids", "attention_mask"):
        net.input(np.zeros((1, 1), np.int64), name, [1, 1])
    past = net.input(floats(1, 1, 3, 5), "past_key_values.0.key", [1, 1, 3, 5])
    for name in ("logits", "present.0.key"):
        net.Neg(past)
        net.nodes[-1].output[0] = name
    assert lite_mlu.load(net.model("logits", "present.0.key")).shapes()[past] == (1, 1, 3, 5)


def test_a_loop_over_group_query_attention_is_not_built_for_each_token():
    net = Net()
    ids, mask = (net.input(np.zeros((1, 1), np.int64), n) for n in ("input_ids", "attention_mask"))
    names = [f"past_key_values.0.{kind}" for kind in ("key", "value")]
    cache = [net.input(floats(1, 1, 0, 8), name, [None, 1, None, 8]) for name in names]
    last = net.Sub(net.ReduceSum(mask, [1], keepdims=0), [1])
    lengths = (
        net.Cast(n, to=TensorProto.INT32) for n in (last, net.Gather(net.Shape(mask), np.int64(1)))
    )
    heads = {"domain": "com.microsoft", "num_heads": 2, "kv_num_heads": 1, "outputs": 3}
    net.GroupQueryAttention(net.Gather(floats(16, 32), ids), None, None, *cache, *lengths, **heads)
    net.nodes[-1].output[:] = "logits", "present.0.key", "present.0.value"
    model = lite_mlu.load(net.model())
    feeds = net.feeds | {ids: np.array([[3, 1]]), mask: np.ones((1, 2), np.int64)}
    for token in range(8):
        got, want = model.run(feeds).outputs.values(), onnxruntime_outputs(net.model(), feeds)
        for pair in zip(got, want, strict=True):
            assert_close(*pair)
        feeds = {ids: np.array([[token]]), mask: np.ones((1, token + 3), np.int64)}
        feeds |= zip(names, want[1:], strict=True)
    assert model.builds <= 3


def test_a_precision_means_the_same_in_a_sweep_and_for_a_saved_model(tmp_path):
    folder = changed(tmp_path, hidden_size=256, dtype="float32")
    model, narrow = lite_mlu.load(folder), lite_mlu.load(folder, precision="float16")
    model.save(tmp_path / "m.lmlu")
    opened = lite_mlu.load(tmp_path / "m.lmlu", precision="float16")
    (row,) = lite_mlu.sweep(model, {"precision": ["float16"], "context": [512]}, jobs=1).rows
    steps = (lite_mlu.estimate_generation(own, 511, 2).step for own in (narrow, opened))
    assert {step.cycles for step in steps} == {row.figures["cycles"]}


def test_a_sweep_of_a_decoder_needs_to_know_what_to_time(tmp_path):
    outcome = lite_mlu_command("sweep", changed(tmp_path), "--vary", "clusters=1,2", status=1)
    assert "--vary context=" in outcome.err


def test_a_point_that_does_not_fit_is_not_on_the_front(tmp_path):
    model = lite_mlu.load(changed(tmp_path), overrides={"dram.capacity_bytes": 1 << 20})
    rows = lite_mlu.sweep(model, {"context": [2048], "batch": [1, 64]}, jobs=1).rows
    assert [(row.figures["fits"], row.pareto) for row in rows] == [(True, True), (False, False)]
    assert rows[1].figures["seconds_per_item"] < rows[0].figures["seconds_per_item"]


def test_a_prompt_keeps_no_copy_of_the_weights(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 4}
    config = {"model_type": "llama", "num_hidden_layers": 3, "vocab_size": 64} | sizes
    (tmp_path / "config.json").write_text(json.dumps(config))
    shapes = {"embed_tokens": (64, 512), "norm": (512,)}
    for layer in (f"layers.{number}" for number in range(3)):
        shapes |= {f"{layer}.self_attn.{role}_proj": (512, 512) for role in "qkvo"}
        shapes |= {f"{layer}.mlp.{role}_proj": (2048, 512) for role in ("gate", "up")}
        shapes |= {f"{layer}.mlp.down_proj": (512, 2048)}
        shapes |= {f"{layer}.{own}_layernorm": (512,) for own in ("input", "post_attention")}
    weights = {f"model.{name}.weight": floats(*shape) / 20 for name, shape in shapes.items()}
    weights["lm_head.weight"] = floats(64, 512)
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    model = lite_mlu.load(tmp_path)
    plans = model.outcome(feeds_for(model, np.arange(24)[None])).plans
    held = sum(build.host_bytes for plan in plans for build in plan.builds)
    assert 0 < held < sum(own.nbytes for own in weights.values()) / 4
