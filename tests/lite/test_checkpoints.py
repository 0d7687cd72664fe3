"""Quantized checkpoints, the hub, chat templates and users' families."""

import json
import shutil
from dataclasses import replace

import huggingface_hub
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import lite_mlu
from lite_mlu.cli.chat import as_chat
from lite_mlu.frontends.weight_file import WeightFile
from lite_mlu.language import registry
from lite_mlu.language.families.llama import Llama
from support.decoders import DECODERS, changed
from support.graphs import assert_close

PROMPT = [[3, 14, 15, 9, 26], [5, 35, 8, 9, 7]]
FLOAT4 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])


def in_words(fields, bits, order=None):
    """Those along the last axis, the first in the lowest bits."""
    count = 32 // bits
    fields = np.pad(fields, [(0, 0), (0, -fields.shape[1] % count)]).reshape(len(fields), -1, count)
    fields = fields[..., order] if order else fields
    return (fields << bits * np.arange(count)).sum(-1).astype(np.uint32).view(np.int32)


def in_groups(shape, config, random):
    """The tensors of an AWQ or GPTQ matrix, and the weights that they stand for."""
    (outputs, inputs), bits = shape, config["bits"]
    groups = np.arange(inputs) // (inputs if config["group_size"] < 0 else config["group_size"])
    groups = random.permutation(groups) if config.get("desc_act") else groups
    codes = random.integers(0, 1 << bits, (inputs, outputs))
    zeros = random.integers(0, 1 << bits, (groups.max() + 1, outputs))
    scales = (random.random(zeros.shape) / (1 << bits)).astype(np.float16)
    weights = ((codes - zeros[groups]) * scales[groups].astype(float)).T.astype(np.float32)
    if config["quant_method"] == "awq":
        qweight, qzeros = (in_words(x, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for x in (codes, zeros))
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales}, weights
    zeros = (zeros - (config.get("checkpoint_format") != "gptq_v2")) % (1 << bits)
    packed = {"qweight": in_words(codes.T, bits).T, "qzeros": in_words(zeros, bits)}
    return packed | {"scales": scales, "g_idx": groups.astype(np.int32)}, weights


def in_float8(shape, config, random):
    codes = random.standard_normal(shape).astype(ml_dtypes.float8_e4m3fn)
    by_channel = config["quant_method"] != "fp8"
    block = config.get("weight_block_size") or (1 if by_channel else shape[0], shape[1])
    scales = random.random(-(-np.array(shape) // block), np.float32) / 2
    spread = scales.repeat(block[0], 0).repeat(block[1], 1)[: shape[0], : shape[1]]
    name = "weight_scale_inv" if "weight_block_size" in config else "weight_scale"
    stored = scales if scales.size > 1 or name != "weight_scale" else scales.reshape(())
    return {"weight": codes, name: stored}, codes.astype(np.float32) * spread


def twins(tmp_path, kind, config):
    """A quantized folder, and one with the weights that it stands for."""
    stored, random = {}, np.random.default_rng(0)
    plain = safetensors.numpy.load_file(DECODERS / kind / "model.safetensors")
    for name, array in plain.items():
        if array.ndim == 2 and ("_proj" in name or ".experts." in name):
            make = in_groups if "bits" in config else in_float8
            parts, plain[name] = make(array.shape, config, random)
            stored |= {name.removesuffix("weight") + suffix: parts[suffix] for suffix in parts}
        else:
            stored[name] = array
    return saved(tmp_path / "narrow", kind, stored, quantization_config=config), saved(
        tmp_path / "wide", kind, plain
    )


def saved(folder, kind, tensors, **settings):
    folder.mkdir()
    dense = {name: np.array(array, order="C") for name, array in tensors.items()}
    safetensors.numpy.save_file(dense, changed(folder, kind, **settings) / "model.safetensors")
    return folder


def logits_of(path):
    model = lite_mlu.load(path, precision="float32")
    return lite_mlu.generate(model, PROMPT, 2, keep_logits=True).logits


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 16}
BY_CHANNEL = {"weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}
COMPRESSED = {"format": "float-quantized", "config_groups": {"group_0": BY_CHANNEL}}


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("llama", {"quant_method": "awq", "bits": 4, "group_size": 16}),
        ("phi3", GPTQ | {"desc_act": True}),
        ("mixtral", GPTQ | {"desc_act": True, "group_size": 4}),
        ("llama", GPTQ | {"bits": 8, "group_size": -1}),
        ("llama", GPTQ | {"bits": 2, "checkpoint_format": "gptq_v2"}),
        ("qwen3_moe", {"quant_method": "fp8"}),
        ("deepseek_v3", {"quant_method": "fp8", "weight_block_size": [6, 8]}),
        ("glm4_moe", {"quant_method": "fbgemm_fp8"}),
        ("qwen3_next", {"quant_method": "compressed-tensors", **COMPRESSED}),
    ],
)
def test_a_quantized_checkpoint_gives_the_values_of_its_weights(tmp_path, kind, config):
    narrow, wide = twins(tmp_path, kind, config)
    lite_mlu.load(narrow).save(tmp_path / "m.lmlu")
    want = logits_of(wide)
    for path in (narrow, tmp_path / "m.lmlu"):
        assert_close(logits_of(path), want, 1e-4)


def test_mxfp4_experts(tmp_path):
    random = np.random.default_rng(0)
    plain = safetensors.numpy.load_file(DECODERS / "gpt_oss" / "model.safetensors")
    stored = {name: array for name, array in plain.items() if not name.endswith("_proj")}
    for name in plain.keys() - stored.keys():
        outputs = 64 if "gate_up" in name else 32
        codes = random.integers(0, 16, (5, outputs, 1, 32), np.uint8)
        exponents = random.integers(121, 126, (5, outputs, 1), np.uint8)
        stored[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        stored[f"{name}_scales"] = exponents
        stored[f"{name}_bias"] = plain[f"{name}_bias"] = random.random((5, outputs), np.float32)
        plain[name] = (FLOAT4[codes[:, :, 0]] * np.exp2(exponents - np.float32(127))).swapaxes(1, 2)
    config = {"quant_method": "mxfp4"}
    narrow = saved(
        tmp_path / "a", "gpt_oss", stored, intermediate_size=32, quantization_config=config
    )
    assert_close(
        logits_of(narrow), logits_of(saved(tmp_path / "b", "gpt_oss", plain, intermediate_size=32))
    )


@pytest.mark.parametrize(
    ("config", "bits"),
    [
        ({"quant_method": "awq"}, 4.2),
        ({"quant_method": "gptq", "desc_act": True}, 4.2),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 8.25),
        ({"quant_method": "fp8", "modules_to_not_convert": ["model.layers.*.mlp"]}, 16),
        ({"quant_method": "compressed-tensors", "ignore": ["re:.*mlp.gate$"], **COMPRESSED}, 8),
    ],
)
def test_the_configuration_alone_says_how_many_bits_a_weight_takes(tmp_path, config, bits):
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 1024, "num_hidden_layers": 4}
    model = lite_mlu.load(changed(tmp_path, "qwen3_moe", quantization_config=config, **sizes))
    layers = lite_mlu.estimate_step(model, 1).layers
    last = [own for own in layers if ".3." in own.name and ".experts." in own.name and own.macs]
    moved = 8 * sum(own.dram_bytes for own in last) / sum(own.macs for own in last)
    assert moved == pytest.approx(bits, rel=0.02)


def test_an_estimate_and_a_sweep_read_no_matrix(tmp_path, monkeypatch):
    narrow, _ = twins(tmp_path, "mixtral", GPTQ)
    model = lite_mlu.load(narrow)
    monkeypatch.delattr(WeightFile, "read")
    cycles = lite_mlu.estimate_step(model, 40).cycles
    for jobs in (1, 2):
        rows = lite_mlu.sweep(model, {"context": [40], "expert_skew": [0, 1]}, jobs=jobs).rows
        assert rows[0].figures["cycles"] == cycles


def test_of_a_model_on_the_hub_an_estimate_fetches_only_the_configuration(tmp_path, monkeypatch):
    def download(name, allow_patterns):
        if name != "someone/tiny":
            raise OSError("404")
        for path in (path for own in allow_patterns for path in (DECODERS / "llama").glob(own)):
            shutil.copy(path, tmp_path)
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    model = lite_mlu.load("someone/tiny", precision="float32")
    assert lite_mlu.estimate_step(model, 9).context["model"] == "someone/tiny"
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]
    got = lite_mlu.generate(model, PROMPT, 2, keep_logits=True).logits
    np.testing.assert_array_equal(got, logits_of(DECODERS / "llama"))
    with pytest.raises(lite_mlu.Error, match=r"no folder someone/else, and the hub .* 404"):
        lite_mlu.load("someone/else")
    with pytest.raises(lite_mlu.Error, match="Cannot read"):  # a mistyped path is sent nowhere
        lite_mlu.load("someone/model.onnx")


def test_chat_templates(tmp_path):
    turn = "{% generation %}<{{ m.role }}>{{ m.content }}{% endgeneration %}"
    template = f"{{{{ bos_token }}}}{{% for m in messages %}}\n{turn}{{% endfor %}}"
    settings = {"bos_token": {"content": "<s>"}, "chat_template": template}
    with pytest.raises(lite_mlu.Error, match="no chat template"):
        as_chat("Hi", [tmp_path])
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert as_chat("{{ 1 + 1 }}", [tmp_path]) == "<s><user>{{ 1 + 1 }}"
    (tmp_path / "chat_template.jinja").write_text("{{ ''.__class__.__mro__ }}")
    with pytest.raises(lite_mlu.Error, match="unsafe"):
        as_chat("Hi", [tmp_path])


def test_a_user_adds_a_family(tmp_path, request):
    request.addfinalizer(lambda: registry.families().pop("capped"))

    @lite_mlu.family("capped")
    class Capped(Llama):
        soft_limit: float

        def model(self):
            return replace(super().model(), cap=self.soft_limit)

    shutil.copy(DECODERS / "llama" / "model.safetensors", tmp_path)
    got = logits_of(changed(tmp_path, model_type="capped", soft_limit=2))
    assert_close(got, 2 * np.tanh(logits_of(DECODERS / "llama") / 2))


def test_gemma3_beside_a_vision_model(tmp_path):
    text = json.loads((DECODERS / "gemma3_text" / "config.json").read_text())
    outer = {"model_type": "gemma3", "text_config": text, "vision_config": {"patch_size": 14}}
    (tmp_path / "config.json").write_text(json.dumps(outer))
    stored = safetensors.numpy.load_file(DECODERS / "gemma3_text" / "model.safetensors")
    renamed = {f"language_model.{name}": array for name, array in stored.items()}
    safetensors.numpy.save_file(renamed, tmp_path / "model.safetensors")
    np.testing.assert_array_equal(logits_of(tmp_path), logits_of(DECODERS / "gemma3_text"))
