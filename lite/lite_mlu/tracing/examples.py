"""Inputs on which to trace a model of transformers, found from its configuration."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from lite_mlu.tracing.needs import imported
from mlu_sim.errors import Error

# They differ, so that the tracer takes no two for the same.
_BATCH, _TOKENS, _DECODED_TOKENS = 2, 16, 5
_SAMPLES = 16000  # a second of speech
_USUAL_SIDE = 224


def examples_for(module: Any, preprocessor: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The likeliest first. They differ in the size of the image."""
    torch = imported("torch")
    config = module.config
    takes = inspect.signature(module.forward).parameters
    main = module.main_input_name
    others: dict[str, Any] = {}
    if main == "input_ids":
        names = ["input_ids", "attention_mask"]
        names += ["token_type_ids"] * (getattr(config, "type_vocab_size", 0) > 1)
        tokens = torch.ones(_BATCH, _TOKENS, dtype=torch.int64)
        others = {name: tokens for name in names if name in takes}
    elif main == "input_values":
        others[main] = torch.zeros(_BATCH, _SAMPLES, dtype=module.dtype)
    elif main == "input_features" and hasattr(config, "max_source_positions"):
        frames = 2 * config.max_source_positions
        others[main] = torch.zeros(_BATCH, config.num_mel_bins, frames, dtype=module.dtype)
    elif main != "pixel_values":
        raise Error(f"Its input {main} is of no known kind. Load the module with example_inputs=.")
    if config.is_encoder_decoder and "decoder_input_ids" in takes:
        others["decoder_input_ids"] = torch.ones(_BATCH, _DECODED_TOKENS, dtype=torch.int64)
    is_paired = hasattr(config, "vision_config") and hasattr(config, "projection_dim")
    if main != "pixel_values" and not is_paired:
        yield others
        return
    vision = getattr(config, "vision_config", config)
    stated = preprocessor.get("crop_size"), _USUAL_SIDE, getattr(vision, "image_size", None)
    for size in dict.fromkeys(_height_and_width(own) for own in stated if own):
        shape = _BATCH, getattr(vision, "num_channels", 3), *size
        yield {"pixel_values": torch.zeros(shape, dtype=module.dtype), **others}


def _height_and_width(size: Any) -> tuple[int, ...]:
    if isinstance(size, Mapping):
        return size["height"], size["width"]
    return (size, size) if isinstance(size, int) else tuple(size)
