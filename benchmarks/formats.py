"""Prints the table of SmolLM2's perplexity, bytes and cycles in each format.

uv run --group models python benchmarks/formats.py
"""

import pydoc_data.topics
from pathlib import Path
from typing import Any

import numpy as np
import scipy.special
from huggingface_hub import snapshot_download

import lite_mlu
from lite_mlu.cli.text import Tokenizer

PASSAGE = 256  # tokens
CHIP = {
    "matrix.rate.float8": 1,
    "matrix.rate.mxfp4": 2,
    "matrix.sparse_speedup": 2,
    "matrix.widened_per_cycle": 256,
}
CALIBRATED = {"calibration": True}
COMBINATIONS: list[dict[str, Any]] = [
    {},
    {"cache": "int8"},
    {"cache": "float8"},
    {"weights": "int8"},
    {"weights": "float8"},
    {"weights": "int4"},
    {"weights": "int4", **CALIBRATED},
    {"weights": "mxfp4"},
    {"precision": "int8"},
    {"precision": "float8"},
    {"precision": "float8", "cache": "float8"},
    {"precision": "int8", "weights": "int4", "cache": "int8", "per_token": True, **CALIBRATED},
    {"precision": "mxfp4"},
    {"precision": "int8", "sparsity": "2:4"},
]


def feeds_for(model: lite_mlu.Model, ids: Any, before: dict[str, Any]) -> dict[str, Any]:
    """`before` has the outputs of the last step, if there was one."""
    feeds = {}
    for spec in model.inputs[3:]:
        empty = np.zeros((len(ids), spec.shape[1], 0, spec.shape[3]), spec.dtype)
        feeds[spec.name] = before.get(spec.name.replace("past_key_values", "present"), empty)
    past = feeds[spec.name].shape[2]
    places = np.tile(np.arange(past, past + ids.shape[1]), (len(ids), 1))
    mask = np.ones((len(ids), past + ids.shape[1]), np.int64)
    return {"input_ids": ids, "attention_mask": mask, "position_ids": places, **feeds}


def perplexity(model: lite_mlu.Model, passages: Any) -> float:
    """One token at a time, through the cache."""
    outputs: dict[str, Any] = {}
    surprises = []
    for place in range(PASSAGE - 1):
        outputs = model.run(feeds_for(model, passages[:, place : place + 1], outputs)).outputs
        odds = scipy.special.log_softmax(outputs["logits"][:, -1], -1)
        surprises.append(-odds[np.arange(len(passages)), passages[:, place + 1]])
    return float(np.exp(np.mean(surprises)))


def main() -> None:
    """On Python's own help text: 16 passages to calibrate, and 8 from its other half to test."""
    files = ["*.json", "*.safetensors"]
    folder = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    ids = np.array(Tokenizer(folder / "tokenizer.json").encode(text))
    halves = np.array_split(ids[: len(ids) // PASSAGE * PASSAGE].reshape(-1, PASSAGE), 2)
    seen, unseen = (half[:: len(half) // n][:n] for half, n in zip(halves, (16, 8), strict=True))
    for options in COMBINATIONS:
        model = lite_mlu.load(folder, overrides=CHIP, **options | {"calibration": None})
        if options.get("calibration"):
            batches = (feeds_for(model, passage[None], {}) for passage in seen)
            model = lite_mlu.load(folder, overrides=CHIP, **options | {"calibration": batches})
        token = lite_mlu.estimate_step(model, context=4096).to_dict()
        prompt = lite_mlu.estimate_step(model, context=1024, new_tokens=1024)
        names = [options.get(key, "") for key in ("precision", "weights", "cache", "sparsity")]
        names[1] += ", calibrated" if options.get("calibration") else ""
        figures = (
            f"{perplexity(model, unseen):,.2f}",
            f"{token['dram_bytes'] / 1e6:.0f}",
            f"{token['cycles'] / 1000:,.0f}",
            f"{prompt.cycles / 1000:,.0f}",
        )
        print(f"| {' | '.join([*names, *figures])} |", flush=True)


if __name__ == "__main__":
    main()
