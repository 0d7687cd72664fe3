"""`lite_mlu.generate`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lite_mlu.language.generation.estimate import (
    GenerationReport,
    decoder_of,
    estimate_generation,
    last_context,
    positive,
)
from lite_mlu.model import Model
from lite_mlu.network.decoder import IDS, LOGITS, MASK, POSITIONS, Decoder
from mlu_sim.dtypes import FLOAT32, INT64, Array
from mlu_sim.errors import Error


class Choice(NamedTuple):
    """For each item of the batch."""

    tokens: Array
    logits: Array


@dataclass(frozen=True)
class Generation:
    tokens: Array  # [batch, new tokens]
    report: GenerationReport
    logits: Array | None = None  # [batch, new tokens, vocabulary], if they were kept


def generate(
    model: Model, prompt_ids: Any, new_tokens: int = 32, keep_logits: bool = False
) -> Generation:
    """The likeliest token each time. `prompt_ids` is [batch, tokens]."""
    prompt = _checked(prompt_ids)
    tokens, kept = [], []
    for choice in stream_tokens(model, prompt, new_tokens):
        tokens.append(choice.tokens)
        kept += [choice.logits] * keep_logits
    report = estimate_generation(model, prompt.shape[1], new_tokens, len(prompt))
    return Generation(np.stack(tokens, 1), report, np.stack(kept, 1) if kept else None)


def _checked(prompt_ids: Any) -> Array:
    try:
        prompt = np.asarray(prompt_ids)
    except ValueError:
        raise Error("The prompts of a batch need the same length.") from None
    if prompt.ndim != 2 or not prompt.size or prompt.dtype.kind not in "iu" or prompt.min() < 0:
        raise Error("A prompt is token ids from 0 on, as [batch, tokens], with at least one.")
    return prompt


def stream_tokens(model: Model, prompt: Array, new_tokens: int) -> Iterator[Choice]:
    """Each as soon as it is known."""
    decoder = decoder_of(model)
    batch, seen = prompt.shape
    context = last_context(seen, positive("new_tokens", new_tokens))
    empty = decoder.shapes(batch, past=0, new=seen)
    cache = {name: np.zeros(empty[name], decoder.inputs[name].dtype) for name in decoder.cache}
    outputs = model.run(_feeds(decoder, prompt, past=0) | cache).outputs
    yield (choice := _likeliest(outputs[LOGITS]))
    if new_tokens == 1:
        return
    step = model.step(decoder.shapes(batch, context - 1, new=1))
    if step:
        states = step.states(_pasts(decoder, outputs))
        for past in range(seen, context):
            values = step.run(_feeds(decoder, choice.tokens[:, None], past), states).values
            yield (choice := _likeliest(values[model.network.outputs[LOGITS]]))
        return
    for past in range(seen, context):
        feeds = _feeds(decoder, choice.tokens[:, None], past) | _pasts(decoder, outputs)
        outputs = model.run(feeds).outputs
        yield (choice := _likeliest(outputs[LOGITS]))


def _pasts(decoder: Decoder, outputs: Mapping[str, Array]) -> dict[str, Array]:
    return {name: outputs[present] for name, present in decoder.cache.items()}


def _feeds(decoder: Decoder, ids: Array, past: int) -> dict[str, Array]:
    """All but the cache."""
    batch, new = ids.shape
    feeds = {IDS: ids, MASK: np.ones((batch, past + new))}
    if POSITIONS in decoder.inputs:
        feeds[POSITIONS] = np.tile(np.arange(past, past + new), (batch, 1))
    return {name: array.astype(decoder.inputs[name].dtype) for name, array in feeds.items()}


def _likeliest(logits: Array) -> Choice:
    last = logits[:, -1].astype(FLOAT32)
    return Choice(np.asarray(last.argmax(-1), INT64), last)
