"""Writes tiny decoders with random weights, and what transformers computes for them.

Run it with torch and transformers installed: python tests/data/make_decoders.py
"""

import shutil
from pathlib import Path

import numpy as np
import torch
import transformers

FOLDER = Path(__file__).with_name("decoders")
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 50,
    "eos_token_id": None,
}
EXPERTS = {"moe_intermediate_size": 4, "num_experts_per_tok": 2}
GROUPS = {"n_routed_experts": 6, "n_group": 3, "topk_group": 2, "first_k_dense_replace": 1}
LATENT = {
    **EXPERTS,
    **GROUPS,
    "num_key_value_heads": 4,
    "kv_lora_rank": 12,
    "q_lora_rank": 10,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 5,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 90.0,
    "factor": 8.0,
    "original_max_position_embeddings": 32,
}
GEMMA = {
    "head_dim": 8,
    "sliding_window": 4,
    "query_pre_attn_scalar": 5,
    "tie_word_embeddings": False,
}
SETTINGS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_theta": 500.0},
    "mistral": {"sliding_window": 4, "head_dim": 6},
    "qwen2": {"tie_word_embeddings": True, "rms_norm_eps": 1e-2},
    "qwen3": {"head_dim": 16},
    "llama-scaled": {
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        }
    },
    "mistral-mixed": {
        "sliding_window": 3,
        "head_dim": 8,
        "layer_types": ["full_attention", "sliding_attention"],
        "rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 3.0},
    },
    "qwen2-windowed": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "llama-dynamic": {
        "max_position_embeddings": 10,
        "rope_parameters": {"rope_type": "dynamic", "rope_theta": 50.0, "factor": 4.0},
    },
    "mixtral": {"num_local_experts": 3, "intermediate_size": 8, "sliding_window": 5},
    "qwen3_moe": {**EXPERTS, "num_experts": 5, "mlp_only_layers": [0], "attention_bias": True},
    "qwen3_next": {
        **EXPERTS,
        **{f"linear_{role}_head_dim": size for role, size in (("key", 6), ("value", 4))},
        "num_experts": 3,
        "head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_conv_kernel_dim": 3,
        "shared_expert_intermediate_size": 8,
        "layer_types": ["linear_attention", "full_attention"],
    },
    "deepseek_v2": {
        **LATENT,
        "topk_method": "group_limited_greedy",
        "q_lora_rank": None,
        "routed_scaling_factor": 3.0,
        "rope_parameters": {**YARN, "mscale": 0.9, "mscale_all_dim": 0.6},
    },
    "deepseek_v3": {**LATENT, "attention_bias": True, "rope_interleave": False},
    "glm4_moe": {**EXPERTS, **GROUPS, "use_qk_norm": True, "norm_topk_prob": False},
    "ernie4_5": {"head_dim": 8, "use_bias": True},
    "ernie4_5_moe": {
        "moe_intermediate_size": 4,
        "moe_num_experts": 4,
        "moe_k": 2,
        "use_bias": True,
    },
    "gpt_oss": {
        "head_dim": 8,
        "intermediate_size": 8,
        "num_local_experts": 5,
        "sliding_window": 4,
        "swiglu_limit": 1.5,
        "rope_parameters": {**YARN, "truncate": False},
    },
    "gemma2": {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": {
        **GEMMA,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
            "full_attention": {"rope_type": "linear", "rope_theta": 300.0, "factor": 8.0},
        },
    },
    "phi3": {
        "pad_token_id": None,
        "max_position_embeddings": 80,
        "original_max_position_embeddings": 10,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 100.0,
            "partial_rotary_factor": 0.75,
            "short_factor": [1.0, 1.2, 1.5],
            "long_factor": [2.0, 5.0, 9.0],
        },
    },
    "gpt2": {"n_positions": 400, "n_inner": 24, "scale_attn_by_inverse_layer_idx": True},
}

for kind, settings in SETTINGS.items():
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind.split("-")[0], **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    nudges = (buffer for name, buffer in model.named_buffers() if name.endswith("correction_bias"))
    for parameter in (*model.parameters(), *nudges):
        torch.nn.init.normal_(parameter, std=0.3 if parameter.ndim > 1 else 0.8)
    folder = FOLDER / kind
    shutil.rmtree(folder, ignore_errors=True)
    model.to(torch.bfloat16).save_pretrained(
        folder, max_shard_size="20KB" if kind == "qwen3" else "1GB"
    )
    (folder / "generation_config.json").unlink(missing_ok=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    prompt = torch.randint(50, (2, 7))
    with torch.no_grad():
        logits = model(prompt).logits[:, -1:]
        ids = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=9)
    np.savez(folder / "expected.npz", prompt=prompt, logits=logits, tokens=ids[:, 7:])
