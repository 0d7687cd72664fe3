"""Decoders with a narrow cache, and with scales for each token."""

import numpy as np
import pytest

import lite_mlu
from support import formats
from support.commands import lite_mlu_command
from support.decoders import DECODERS, Export, changed, feeds_at, written_out
from support.formats import ALL_FORMATS
from support.graphs import MODELS, TINY_CHIP, assert_close, onnxruntime_outputs

CACHES = ["int8", "float8"]
PROMPT = np.array([[3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5]])
WIDE = {"hidden_size": 512, "num_attention_heads": 8, "head_dim": 128, "num_hidden_layers": 4}


def rounded(x, cache):
    return formats.ROUNDINGS[cache](x, scale_type=formats.BFLOAT16)


def narrow_feeds(model, plain, cache):
    """The same step, with codes and scales for a past whose values they hold exactly."""
    top, feeds = {"int8": 127, "float8": 448}[cache], dict(plain)
    for spec in model.inputs[3::2]:
        plain[spec.name] = rounded(plain[spec.name], cache)
        scales = (np.abs(feeds[spec.name]).max(-1, keepdims=True) / top).astype(formats.BFLOAT16)
        codes = plain[spec.name] / scales.astype(np.float32)
        codes = np.rint(codes) if cache == "int8" else codes
        feeds |= {spec.name: codes.astype(spec.dtype), f"{spec.name}_scale": scales}
    return feeds


def with_rounding(cache):
    """The oracle's attention, which reads the new keys and values as the cache will hold them."""

    def attend(net, q, k, v, pasts, presents, seen):
        def round_rows(x):
            top = np.float32({"int8": 127, "float8": 448}[cache])
            steps = net.Div(net.ReduceMax(net.Abs(x), [-1]), top)
            steps = net.Cast(net.Cast(steps, to=16), to=1)
            zero = np.zeros((), np.int8 if cache == "int8" else formats.E4M3)
            codes = net.QuantizeLinear(net.Div(x, steps), 1.0, zero)
            return net.Mul(net.DequantizeLinear(codes, 1.0, zero), steps)

        return written_out(net, q, round_rows(k), round_rows(v), pasts, presents, seen)

    return attend


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("overrides", [None, TINY_CHIP])
@pytest.mark.parametrize(("past", "new"), [(0, 9), (37, 1), (300, 3)])
def test_attention_reads_what_the_codes_stand_for(cache, overrides, past, new):
    proto, oracle = (
        Export(lambda net: net.causal, attend).proto() for attend in (None, with_rounding(cache))
    )
    model = lite_mlu.load(proto, overrides=overrides, cache=cache)
    plain = feeds_at(lite_mlu.load(proto), past, new)
    feeds = narrow_feeds(model, plain, cache)
    logits, key, _ = onnxruntime_outputs(oracle, plain)
    result = model.run(feeds)
    codes, scales = (
        result.outputs[f"present.0.key{end}"].astype(np.float32) for end in ("", "_scale")
    )
    assert_close(result.outputs["logits"], logits)
    assert_close(codes * scales, key)
    assert not result.report.host_ops
    assert_close(model.host_twin().run(feeds).values["logits"], logits)


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_steps_give_the_logits_of_one_long_prompt(kind, cache):
    model = lite_mlu.load(DECODERS / kind, precision="float32", cache=cache)
    steps = lite_mlu.generate(model, PROMPT, 6, keep_logits=True)
    whole = np.hstack([PROMPT, steps.tokens[:, :-1]])
    assert_close(
        steps.logits[:, -1], lite_mlu.generate(model, whole, 1, keep_logits=True).logits[:, 0], 1e-3
    )


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("window", [None, 3000])
def test_a_step_reads_the_cache_as_it_lies(tmp_path, cache, window):
    folder = changed(tmp_path, "mistral", sliding_window=window, **WIDE)
    model = lite_mlu.load(folder, cache=cache, without=["prefetching"])
    report = lite_mlu.estimate_generation(model, 4000, 2, batch=3)
    cached = 3 * 2 * 2 * (128 + 2) * (window or 4001)
    rows = [row for row in report.step.layers if row.name.endswith("self_attn")]
    assert all(
        cached <= row.dram_bytes < 1.1 * cached for row in rows[1:]
    )  # the first has the mask
    assert not any("widen" in row.name for row in report.step.layers)
    assert report.cache_bytes == 4 * cached


def test_a_model_without_a_cache_is_refused():
    with pytest.raises(lite_mlu.Error, match="has no cache that could be kept in int8"):
        lite_mlu.load(MODELS / "digits_float.onnx", cache="int8")


@pytest.mark.parametrize(("precision", "most"), [("int8", 0.1), ("float8", 0.3), ("mxfp4", 0.9)])
def test_a_decoder_needs_no_calibration(precision, most):
    exact, narrow = (
        lite_mlu.generate(
            lite_mlu.load(DECODERS / "llama", None, ALL_FORMATS, name), PROMPT, 2, True
        )
        for name in ("float32", precision)
    )
    first, wanted = narrow.logits[:, 0], exact.logits[:, 0]
    assert 0 < np.linalg.norm(first - wanted) / np.linalg.norm(wanted) < most
    assert narrow.report.step.macs.keys() == {precision, "bfloat16"}
    assert narrow.report.notes == [
        f"Attention, routers and recurrences are in bfloat16 and not {precision}."
    ]


def test_attention_is_in_integers_on_a_chip_without_floats():
    lacking = {f"matrix.rate.{name}": 0 for name in ("float16", "bfloat16", "float32")}
    model = lite_mlu.load(DECODERS / "llama", overrides=lacking, precision="int8")
    got, want = (
        lite_mlu.generate(own, PROMPT, 2, True)
        for own in (model, lite_mlu.load(DECODERS / "llama"))
    )
    assert_close(got.logits[:, 0], want.logits[:, 0], 0.2)
    assert list(got.report.step.macs) == ["int8"] and not got.report.step.host_ops


def test_the_formats_are_saved(tmp_path):
    options = {"precision": "float8", "weights": "int4", "cache": "int8", "sparsity": "2:4"}
    model = lite_mlu.load(DECODERS / "llama", **options)
    model.save(tmp_path / "m.lmlu")
    got, want = (
        lite_mlu.generate(own, PROMPT, 3, True)
        for own in (lite_mlu.load(tmp_path / "m.lmlu"), model)
    )
    np.testing.assert_array_equal(got.logits, want.logits)


def test_a_sweep_varies_each_format(tmp_path):
    model = lite_mlu.load(changed(tmp_path, **WIDE))
    vary = {"context": [2000], "precision": ["model", "float8"], "weights": ["model", "mxfp4"]}
    vary |= {"cache": ["model", "int8"], "sparsity": ["model", "2:4"]}
    rows = lite_mlu.sweep(model, vary, jobs=1).rows
    for row in rows[5::5]:
        options = {key: value for key, value in row.settings.items() if key != "context"}
        alone = lite_mlu.estimate_step(lite_mlu.load(tmp_path, **options), 2000)
        assert (row.figures["cycles"], row.figures["notes"]) == (alone.cycles, alone.notes)
    assert len({row.figures["cycles"] for row in rows}) == 16


def test_the_command_line_takes_them_and_shows_the_notes():
    flags = "--precision float8 --weights mxfp4 --cache float8 --sparsity 2:4 --context 50"
    outcome = lite_mlu_command("step", str(DECODERS / "llama"), *flags.split())
    assert "mlu370 has no float8" in outcome.out and "no mode for 2:4" in outcome.out


@pytest.mark.parametrize("kind", ["deepseek_v3", "gpt_oss", "qwen3_next"])
@pytest.mark.parametrize(
    "options",
    [
        {"precision": "int8", "cache": "int8"},
        {"precision": "float8", "weights": "int4", "cache": "float8"},
        {"precision": "mxfp4"},
        {"precision": "float32", "sparsity": "2:4", "weights": "int8"},
    ],
)
def test_experts_and_other_attentions_take_each_format(kind, options):
    """On a tiny chip all is tiled differently, so the two agree only if both are right."""
    got, other = (
        lite_mlu.generate(
            lite_mlu.load(DECODERS / kind, overrides=ALL_FORMATS | sizes, **options),
            PROMPT,
            2,
            True,
        )
        for sizes in ({}, {**TINY_CHIP, "nram_bytes": 16384, "wram_bytes": 8192})
    )
    assert_close(got.logits[:, 0], other.logits[:, 0], 0.1)
    assert not got.report.step.host_ops
    experts = (own for own in got.report.step.layers if ".experts." in own.name and own.macs)
    assert {own.format for own in experts} == {options["precision"]}
