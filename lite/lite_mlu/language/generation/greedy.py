"""`lite_mlu.generate`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from lite_mlu.language.generation.estimate import (
    GenerationReport,
    decoder_of,
    estimate_generation,
    last_context,
    micro_batch_size,
    positive,
)
from lite_mlu.model import Model
from lite_mlu.network.decoder import IDS, LOGITS, MASK, POSITIONS, Decoder
from lite_mlu.planning.plan import Plan
from lite_mlu.reports.report import Report
from mlu_sim.dtypes import FLOAT32, INT64, Array
from mlu_sim.errors import Error
from mlu_sim.isa.index import ceil_div


class Text(NamedTuple):
    """A batch, as [batch, token]. Shorter items are padded at their start."""

    ids: Array
    mask: Array

    def extended(self, tokens: Array) -> "Text":
        return Text(np.c_[self.ids, tokens], np.c_[self.mask, np.ones_like(tokens)])


class Choice(NamedTuple):
    """For each item of the batch, and the step that gave it."""

    tokens: Array
    logits: Array
    plans: Sequence[Plan]
    past: int
    new: int


@dataclass(frozen=True)
class Generation:
    tokens: Array  # [batch, new tokens]
    report: GenerationReport
    logits: Array | None = None  # [batch, new tokens, vocabulary], if they were kept


def generate(
    model: Model, prompt_ids: Any, new_tokens: int = 32, keep_logits: bool = False
) -> Generation:
    """The likeliest token each time. `prompt_ids` has a list of ids for each item of the batch."""
    stream = Stream(model, prompt_ids, new_tokens)
    tokens, kept = [], []
    for choice in stream:
        tokens.append(choice.tokens)
        kept += [choice.logits] * keep_logits
    return Generation(np.stack(tokens, 1), stream.report(), np.stack(kept, 1) if kept else None)


class Stream:
    """Gives each token as soon as it is known."""

    def __init__(self, model: Model, prompt_ids: Any, new_tokens: int) -> None:
        self._prompt = _padded(prompt_ids)
        self._most = positive("new_tokens", new_tokens)
        self._model = model.runnable
        self._decoder = decoder_of(self._model)
        self._ends: list[Choice] = []  # the first and the latest
        self._count = 0
        kinds = {op.type for op in model.network.operators}
        takes_padding = POSITIONS in self._decoder.inputs and "GroupQueryAttention" not in kinds
        if not (takes_padding or self._prompt.mask.all()):
            raise Error(
                f"{model.network.source} finds its positions itself, so the prompts of a batch "
                "need the same length."
            )

    def __iter__(self) -> Iterator[Choice]:
        text, edge = self._prompt, self._model.network.restarts_after or 0
        before_restart = min(max(edge + 1 - text.ids.shape[1], 0), self._most)
        for count in filter(None, (before_restart, self._most - before_restart)):
            for choice in self._in_micro_batches(text, count):
                text = text.extended(choice.tokens)
                self._ends, self._count = [*self._ends[:1], choice], self._count + 1
                yield choice

    def report(self) -> GenerationReport:
        """Of the tokens so far, with the routing that the prompt and the last of them met."""
        model, (batch, length) = self._model, self._prompt.ids.shape
        report = estimate_generation(model, length, self._count, batch)

        def as_run(choice: Choice, estimate: Report) -> Report:
            if not any(plan.readings for plan in choice.plans):
                return estimate
            shapes = self._decoder.shapes(micro_batch_size(model, batch), choice.past, choice.new)
            taken = model.report_of(choice.plans, shapes)
            return replace(taken, keeps_cache=True, micro_batches=estimate.micro_batches)

        first, last = self._ends[0], self._ends[-1]
        step = as_run(last, report.step) if last.past else report.step
        return replace(report, prompt=as_run(first, report.prompt), step=step)

    def _in_micro_batches(self, text: Text, count: int) -> Iterator[Choice]:
        """The last is filled up with items of the first, whose plans stand for all."""
        batch = len(text.ids)
        size = micro_batch_size(self._model, batch)
        items = np.resize(np.arange(batch), (ceil_div(batch, size), size))
        courses = (self._continued(Text(text.ids[own], text.mask[own]), count) for own in items)
        for choices in zip(*courses, strict=True):
            tokens = np.concatenate([choice.tokens for choice in choices])
            logits = np.concatenate([choice.logits for choice in choices])
            yield choices[0]._replace(tokens=tokens[:batch], logits=logits[:batch])

    def _continued(self, text: Text, count: int) -> Iterator[Choice]:
        """From an empty cache."""
        model, decoder = self._model, self._decoder
        batch, seen = text.ids.shape
        empty = decoder.shapes(batch, past=0, new=seen)
        kept = {**decoder.cache, **decoder.states}
        pasts = {name: np.zeros(empty[name], decoder.inputs[name].dtype) for name in kept}
        step = None
        for past in (0, *range(seen, seen + count - 1)):
            feeds = _feeds(decoder, text, past)
            if past == seen and (
                step := model.step(decoder.shapes(batch, last_context(seen, count) - 1, 1))
            ):
                pasts = step.states(pasts)
            outcome = step.run(feeds, pasts) if step else model.outcome(feeds | pasts)
            outputs = model.network.outputs
            if not step:
                pasts = {name: outcome.values[outputs[present]] for name, present in kept.items()}
            logits = outcome.values[outputs[LOGITS]][:, -1].astype(FLOAT32)
            tokens = np.asarray(logits.argmax(-1), INT64)
            yield Choice(tokens, logits, outcome.plans, past, text.ids.shape[1] - past)
            text = text.extended(tokens)


def _padded(prompt_ids: Any) -> Text:
    try:
        rows = [np.asarray(row) for row in prompt_ids]
    except (TypeError, ValueError):
        rows = []
    are_ids = (r.ndim == 1 and r.size and r.dtype.kind in "iu" and r.min() >= 0 for r in rows)
    if not (rows and all(are_ids)):
        raise Error("A prompt is token ids from 0 on, as [batch, tokens], with at least one.")
    lengths = np.array(list(map(len, rows)))
    mask = np.arange(lengths.max())[::-1] < lengths[:, None]
    ids = np.zeros(mask.shape, INT64)
    ids[mask] = np.concatenate(rows, dtype=INT64, casting="unsafe")
    return Text(ids, mask.astype(INT64))


def _feeds(decoder: Decoder, text: Text, past: int) -> dict[str, Array]:
    """All but the cache."""
    feeds = {IDS: text.ids[:, past:], MASK: text.mask}
    if POSITIONS in decoder.inputs:
        feeds[POSITIONS] = np.maximum(text.mask.cumsum(1) - 1, 0)[:, past:]
    return {name: array.astype(decoder.inputs[name].dtype) for name, array in feeds.items()}
