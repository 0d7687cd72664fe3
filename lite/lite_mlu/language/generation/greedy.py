"""`lite_mlu.generate`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lite_mlu.language.generation.cache import WindowedCache
from lite_mlu.language.generation.estimate import (
    GenerationReport,
    decoder_of,
    estimate_generation,
    last_context,
    positive,
    step_plan,
)
from lite_mlu.model import Model
from lite_mlu.network.decoder import IDS, LOGITS, MASK, POSITIONS, Decoder
from lite_mlu.planning.padded_steps import agree
from mlu_sim.dtypes import FLOAT32, INT64, Array
from mlu_sim.errors import Error


@dataclass(frozen=True)
class Generation:
    tokens: Array  # [batch, new tokens]
    report: GenerationReport


def generate(model: Model, prompt_ids: Any, new_tokens: int = 32) -> Generation:
    """The likeliest token each time. `prompt_ids` is [batch, tokens]."""
    prompt = _checked(prompt_ids)
    tokens = np.stack(list(stream_tokens(model, prompt, new_tokens)), 1)
    return Generation(tokens, estimate_generation(model, prompt.shape[1], new_tokens, len(prompt)))


def _checked(prompt_ids: Any) -> Array:
    try:
        prompt = np.asarray(prompt_ids)
    except ValueError:
        raise Error("The prompts of a batch need the same length.") from None
    if prompt.ndim != 2 or not prompt.size or prompt.dtype.kind not in "iu" or prompt.min() < 0:
        raise Error("A prompt is token ids from 0 on, as [batch, tokens], with at least one.")
    return prompt


def stream_tokens(model: Model, prompt: Array, new_tokens: int) -> Iterator[Array]:
    """One for each item of the batch, as soon as it is known."""
    decoder = decoder_of(model)
    batch, seen = prompt.shape
    context = last_context(seen, positive("new_tokens", new_tokens))
    empty = decoder.shapes(batch, past=0, new=seen)
    cache = {name: np.zeros(empty[name], decoder.inputs[name].dtype) for name in decoder.cache}
    outputs = model.run(_feeds(decoder, prompt, 0, seen) | cache).outputs
    yield (tokens := _likeliest(outputs))
    window = None
    for past in range(seen, seen + new_tokens - 1):
        ids = tokens[:, None]
        if window:
            outputs = _in_window(model, window, _feeds(decoder, ids, past, context))
        else:
            cache = {name: outputs[present] for name, present in decoder.cache.items()}
            if past == seen and decoder.takes_positions:
                window = WindowedCache(decoder, step_plan(model, batch, context), outputs, context)
            outputs = model.run(_feeds(decoder, ids, past, past + 1) | cache).outputs
            if window and not _confirms(
                model, window, _feeds(decoder, ids, past, context), outputs
            ):
                window = None
        yield (tokens := _likeliest(outputs))


def _feeds(decoder: Decoder, ids: Array, past: int, length: int) -> dict[str, Array]:
    """All but the cache. The mask is `length` long, and hides what comes before the real tokens."""
    batch, new = ids.shape
    mask = np.arange(length) >= length - past - new
    feeds = {IDS: ids, MASK: np.tile(mask, (batch, 1))}
    if POSITIONS in decoder.inputs:
        feeds[POSITIONS] = np.tile(np.arange(past, past + new), (batch, 1))
    return {name: array.astype(decoder.inputs[name].dtype) for name, array in feeds.items()}


def _in_window(model: Model, window: WindowedCache, feeds: dict[str, Array]) -> dict[str, Array]:
    values = window.plan.run(feeds | window.feeds()).values
    outputs = {label: values[name] for label, name in model.network.outputs.items()}
    window.advance(outputs)
    return outputs


def _confirms(
    model: Model, window: WindowedCache, feeds: dict[str, Array], exact: Mapping[str, Array]
) -> bool:
    """Take a step in the window. A model that ignores its mask gives other results there."""
    logits = _in_window(model, window, feeds)[LOGITS]
    results = window.newest() | {LOGITS: logits}
    return agree({name: exact[name][..., -1:, :] for name in results}, results)


def _likeliest(outputs: Mapping[str, Array]) -> Array:
    return np.asarray(outputs[LOGITS][:, -1].astype(FLOAT32).argmax(-1), INT64)
