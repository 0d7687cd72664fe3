"""Generation from a checkpoint, beside llama.cpp, whose programs must be on the PATH."""

import os
from pathlib import Path

import networks
import numpy as np
from huggingface_hub import snapshot_download
from measuring import Table, in_a_new_process, ms, peer, race

import lite_mlu

PROMPT_TOKENS, NEW_TOKENS = 128, 32
LIKE_FORMATS = {"model": "BF16", "int8": "Q8_0", "int4": "Q4_0"}


def _ours(folder: str, weights: str, threads: int) -> dict[str, float]:
    os.environ["LITE_MLU_THREADS"] = str(threads)
    model, prompt = lite_mlu.load(folder, weights=weights), np.arange(PROMPT_TOKENS)[None] + 1000
    whole, start, onward = race(
        lambda: lite_mlu.generate(model, prompt, 1),
        lambda: lite_mlu.generate(model, prompt[:, :1], 1),
        lambda: lite_mlu.generate(model, prompt[:, :1], 1 + NEW_TOKENS),
        rounds=4,
    )
    return {"prompt": whole, "token": (onward - start) / NEW_TOKENS}


def generation(_: Path) -> Table:
    """SmolLM2-135M: a prompt of 128 tokens, and a token at the start of a text."""
    yield "Weights", "Threads", "A prompt", "llama.cpp", "Ratio", "A token", "llama.cpp", "Ratio"
    folder = snapshot_download(networks.SMOLLM2, allow_patterns=["*.json", "*.safetensors"])
    needs = ["gguf", "safetensors", "ml_dtypes"]
    for weights, kind in LIKE_FORMATS.items():
        for threads in (1, 2):
            ours = in_a_new_process(_ours, folder, weights, threads)
            theirs = peer("run_llama_cpp.py", needs, folder, kind, threads, PROMPT_TOKENS)
            cells = ((ms(ours[n]), ms(theirs[n]), f"{ours[n] / theirs[n]:.2f}") for n in ours)
            yield f"{weights}, {kind}", threads, *next(cells), *next(cells)
