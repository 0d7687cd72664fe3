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
}

for kind, settings in SETTINGS.items():
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind.split("-")[0], **SIZES, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3 if parameter.ndim > 1 else 0.8)
    folder = FOLDER / kind
    shutil.rmtree(folder, ignore_errors=True)
    model.to(torch.bfloat16).save_pretrained(
        folder, max_shard_size="20KB" if kind == "qwen3" else "1GB"
    )
    (folder / "generation_config.json").unlink(missing_ok=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = prompt = torch.randint(50, (2, 7))
    with torch.no_grad():
        logits = model(prompt).logits[:, -1:]
        for _ in range(9):
            ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], 1)
    np.savez(folder / "expected.npz", prompt=prompt, logits=logits, tokens=ids[:, 7:])
