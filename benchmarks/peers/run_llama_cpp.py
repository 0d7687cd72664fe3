"""llama.cpp on a Llama checkpoint. Prints the seconds of a prompt and of a token, as JSON.

python run_llama_cpp.py FOLDER TYPE THREADS PROMPT_TOKENS, with its programs on the PATH
"""

import json
import subprocess
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (gives NumPy the checkpoint's bfloat16)
import numpy as np
from safetensors.numpy import load_file

NEW_TOKENS = 32


def write(folder: Path, target: str) -> None:
    """Without a tokenizer, and with the rows of q and k in the checkpoint's order: it is timed."""
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weights in load_file(folder / "model.safetensors").items():
        writer.add_tensor(names.get_name(name, (".weight",)), weights.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def output_of(*words: object) -> bytes:
    return subprocess.run(list(map(str, words)), capture_output=True, check=True).stdout


folder, kind, threads, tokens = sys.argv[1:]
write(Path(folder), "wide.gguf")
output_of("llama-quantize", "--pure", "wide.gguf", "model.gguf", kind)
sizes = "-t", threads, "-p", tokens, "-n", NEW_TOKENS
prompt, new = json.loads(output_of("llama-bench", "-m", "model.gguf", *sizes, "-o", "json"))
best = min(prompt["samples_ns"]) / 1e9, min(new["samples_ns"]) / 1e9 / NEW_TOKENS
print(json.dumps(dict(zip(("prompt", "token"), best, strict=True))))
