"""What generation costs, from the shapes alone."""

import math
import operator
from dataclasses import dataclass, replace
from typing import Any

from lite_mlu.model import Model
from lite_mlu.network.decoder import Decoder
from lite_mlu.planning.plan import Plan
from lite_mlu.reports.display import ShownAsPage
from lite_mlu.reports.report import REPORT_VERSION, Report
from mlu_sim.dtypes import Shape
from mlu_sim.errors import Error
from mlu_sim.isa.index import ceil_div


@dataclass(frozen=True)
class GenerationReport(ShownAsPage):
    """In a pipeline, `prompt` and `step` are those of one micro-batch."""

    prompt: Report
    step: Report  # of the last token, when the cache is longest
    batch: int
    cache_bytes: int
    prompt_tokens: int
    new_tokens: int

    @property
    def first_token_seconds(self) -> float:
        """For the last micro-batch, which the others are ahead of."""
        prompt = self.prompt
        return prompt.seconds + (prompt.micro_batches - 1) * prompt.slowest_stage_seconds

    @property
    def tokens_per_second(self) -> float:
        """Over the whole batch. It is 0 if nothing runs on the chip."""
        return self.batch / self.step.period_seconds if self.step.cycles else 0.0

    @property
    def joules_per_token(self) -> float:
        return self.step.period_joules / self.batch

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys([*self.prompt.remarks, *self.step.notes]))

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": REPORT_VERSION,
            "caveat": self.step.caveat or self.prompt.caveat,
            "notes": self.notes,
            "first_token_seconds": self.first_token_seconds,
            "tokens_per_second": self.tokens_per_second,
            "tokens_per_second_per_card": self.tokens_per_second / self.step.cards,
            "cards": self.step.cards,
            "micro_batches": self.step.micro_batches,
            "bubble": self.step.bubble,
            "joules_per_token": self.joules_per_token,
            "cache_bytes": self.cache_bytes,
            "prompt": self.prompt.to_dict(),
            "step": self.step.to_dict(),
        }


def decoder_of(model: Model) -> Decoder:
    decoder = Decoder.of(model.network)
    if decoder is None:
        raise Error(
            f"{model.network.source} cannot generate. That needs the inputs input_ids, "
            "attention_mask and past_key_values.* of any length, and the outputs logits and "
            "present.*."
        )
    if name := decoder.open_size:
        raise Error(
            f"{model.network.source} does not declare the heads and the width of {name!r}, "
            "so its cache cannot be made. Call run in a loop of your own."
        )
    return decoder


def positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise Error(f"{name} is {value!r}, not a positive integer.")
    return operator.index(value)


def estimate_step(model: Model, context: int, new_tokens: int = 1, batch: int = 1) -> Report:
    """One step, with the cache on the card. The `context` includes the new tokens."""
    plan, shapes = planned_step(model, context, new_tokens, batch)
    return replace(model.report_of([plan], shapes), keeps_cache=True)


def micro_batch_size(model: Model, batch: int) -> int:
    """So that each stage of a pipeline can have one to work on."""
    return int(ceil_div(batch, model.options.pipeline_parallel))


def estimate_in_flight(model: Model, context: int, new_tokens: int, batch: int) -> Report:
    """One step of a micro-batch, with as many under way as make up the batch."""
    size = micro_batch_size(model, positive("batch", batch))
    report = estimate_step(model, context, new_tokens, size)
    return replace(report, micro_batches=int(ceil_div(batch, size)))


def planned_step(
    model: Model, context: int, new_tokens: int, batch: int
) -> tuple[Plan, dict[str, Shape]]:
    context, new = positive("context", context), positive("new_tokens", new_tokens)
    if new > context:
        raise Error(f"The context of {context:,} tokens has to include the {new:,} new ones.")
    shapes = model.shapes(decoder_of(model).shapes(positive("batch", batch), context - new, new))
    step = model.step(shapes)
    if new < context and not (step and step.skips_its_padding):
        step = model.step_for_one_length(shapes)
    return (step.plan_at(context - new) if step else model.plan(shapes)), shapes


def cache_bytes(decoder: Decoder, batch: int, context: int) -> int:
    """A window keeps only the tokens that it sees."""
    total = 0
    shapes = decoder.shapes(batch, past=1, new=0)
    for name in decoder.cache:
        spec = decoder.inputs[name]
        one_token = math.prod(shapes[name]) * spec.dtype.itemsize
        total += one_token * min(context, spec.window or context)
    states = (
        math.prod(shapes[name]) * decoder.inputs[name].dtype.itemsize for name in decoder.states
    )
    return total + sum(states)


def last_context(prompt_tokens: int, new_tokens: int) -> int:
    """The prompt gives the first new token, and the last is never fed back."""
    return prompt_tokens + max(new_tokens - 1, 1)


def estimate_generation(
    model: Model, prompt_tokens: int, new_tokens: int, batch: int = 1
) -> GenerationReport:
    """The report that `generate` would give, without weights or arithmetic."""
    decoder = decoder_of(model)
    batch = positive("batch", batch)
    prompt_tokens = positive("prompt_tokens", prompt_tokens)
    context = last_context(prompt_tokens, positive("new_tokens", new_tokens))
    prompt = estimate_in_flight(model, prompt_tokens, prompt_tokens, batch)
    step = estimate_in_flight(model, context, 1, batch)
    size = cache_bytes(decoder, batch, context)
    return GenerationReport(prompt, step, batch, size, prompt_tokens, new_tokens)
