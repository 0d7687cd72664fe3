"""What generation costs, from the shapes alone."""

import math
import operator
from dataclasses import dataclass
from typing import Any

from lite_mlu.model import Model
from lite_mlu.network.decoder import Decoder
from lite_mlu.planning.plan import Plan
from lite_mlu.reports.display import ShownAsPage
from lite_mlu.reports.report import REPORT_VERSION, Report
from mlu_sim.errors import Error


@dataclass(frozen=True)
class GenerationReport(ShownAsPage):
    prompt: Report
    step: Report  # of the last token, when the cache is longest
    batch: int
    cache_bytes: int
    prompt_tokens: int
    new_tokens: int

    @property
    def first_token_seconds(self) -> float:
        return self.prompt.seconds

    @property
    def tokens_per_second(self) -> float:
        """Over the whole batch. It is 0 if nothing runs on the chip."""
        return self.batch / self.step.seconds if self.step.cycles else 0.0

    @property
    def joules_per_token(self) -> float:
        return self.step.energy_joules / self.batch

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": REPORT_VERSION,
            "caveat": self.step.caveat or self.prompt.caveat,
            "first_token_seconds": self.first_token_seconds,
            "tokens_per_second": self.tokens_per_second,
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


def positive(name: str, value: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise Error(f"{name} is {value!r}, not a positive integer.")
    return operator.index(value)


def step_plan(model: Model, batch: int, context: int) -> Plan:
    """For one token, which makes the cache `context` tokens long."""
    decoder = decoder_of(model)
    shapes = model.shapes(decoder.shapes(batch, context - 1, new=1))
    known = {name: (decoder.inputs[name].dtype, shape) for name, shape in shapes.items()}
    plan = model.stateful_planner.first_plan(known)
    if plan.remainder:
        raise Error(f"{plan.remainder.cause}, so the cycles of a token cannot be estimated.")
    return plan


def step_report(model: Model, batch: int, context: int) -> Report:
    shapes = decoder_of(model).shapes(batch, context - 1, new=1)
    return model.report_of([step_plan(model, batch, context)], shapes)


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
    full = decoder.shapes(batch, context, new=0)
    sizes = (math.prod(full[name]) * decoder.inputs[name].dtype.itemsize for name in decoder.cache)
    prompt = model.estimate(decoder.shapes(batch, 0, prompt_tokens))
    step = step_report(model, batch, context)
    return GenerationReport(prompt, step, batch, sum(sizes), prompt_tokens, new_tokens)
