"""`lite_mlu.serve`."""

import math
from collections import Counter
from collections.abc import Sequence

from lite_mlu.language.generation.estimate import positive
from lite_mlu.language.serving.cache import Room
from lite_mlu.language.serving.costs import StepCosts
from lite_mlu.language.serving.engine import NO_SPECULATION, Server, Speculation, play
from lite_mlu.language.serving.requests import Request, Requests, read_requests
from lite_mlu.language.serving.results import Serving, Target
from lite_mlu.language.serving.scheduler import Limits
from lite_mlu.model import Model
from lite_mlu.reports.units import scaled
from mlu_sim.errors import Error

MAX_BATCH = 256
MAX_STEP_TOKENS = 8192
_USUAL_SHARE = 0.2  # of the requests, from which on their length gets a step of its own


def serve(
    model: Model,
    requests: Requests,
    max_batch: int = MAX_BATCH,
    max_step_tokens: int = MAX_STEP_TOKENS,
    concurrency: int | None = None,
    *,
    speculative_tokens: int = 0,
    acceptance: float | None = None,
    draft: Model | None = None,
    ttft_target: float | None = None,
    tpot_target: float | None = None,
    exact: bool = False,
) -> Serving:
    """Play requests through continuous batching. docs/serving.md describes the options."""
    given, target = read_requests(requests), Target(ttft_target, tpot_target)
    if any(seconds is not None and not 0 < seconds < math.inf for seconds in target):
        raise Error("A target is a positive number of seconds.")
    clients = None if concurrency is None else positive("concurrency", concurrency)
    usual = usual_lengths(given, positive("max_step_tokens", max_step_tokens))
    drafts = StepCosts(_beside(model, draft), usual, exact) if draft else None
    speculation = _speculation(speculative_tokens, acceptance, drafts)
    server = server_for(
        StepCosts(model, usual, exact), given, max_batch, max_step_tokens, speculation
    )
    settings = {
        "max_batch": server.limits.max_batch,
        "max_step_tokens": server.limits.max_step_tokens,
        "concurrency": clients,
        "speculative_tokens": speculation.tokens,
        "acceptance": acceptance,
        "draft": draft and draft.network.source,
        "ttft_target": ttft_target,
        "tpot_target": tpot_target,
        "exact": exact,
    }
    context = {key: own for key, own in model.describe({}).items() if key != "shapes"}
    return Serving(server, play(server, given, clients), context | {"serving": settings}, target)


def usual_lengths(requests: Sequence[Request], max_step_tokens: int) -> list[int]:
    counts = Counter(min(request.input_tokens, max_step_tokens) for request in requests)
    return [length for length, count in counts.items() if count >= _USUAL_SHARE * len(requests)]


def _beside(model: Model, draft: Model) -> Model:
    """It shares the cards of the last stage."""
    options = model.options
    return draft.with_options(
        chip=options.chip, tensor_parallel=options.tensor_parallel, pipeline_parallel=1
    )


def _speculation(tokens: int, acceptance: float | None, draft: StepCosts | None) -> Speculation:
    if not tokens:
        if acceptance is not None or draft:
            raise Error("An acceptance and a draft go with speculative_tokens.")
        return NO_SPECULATION
    if acceptance is None or not 0 <= acceptance <= 1:
        raise Error("Speculative tokens need an acceptance from 0 to 1.")
    return Speculation(positive("speculative_tokens", tokens), acceptance, draft)


def server_for(
    costs: StepCosts,
    requests: Sequence[Request],
    max_batch: int = MAX_BATCH,
    max_step_tokens: int = MAX_STEP_TOKENS,
    speculation: Speculation = NO_SPECULATION,
) -> Server:
    """Refuses a request that could not fit even alone."""
    options, new = costs.model.options, 1 + speculation.tokens
    limits = Limits(
        positive("max_batch", max_batch), max_step_tokens, options.pipeline_parallel, new
    )
    if new > max_step_tokens:
        raise Error(f"A step of {max_step_tokens} tokens has no room for the speculative ones.")
    # Scratch memory is set aside for the largest step.
    tokens = min(max_step_tokens, sum(request.input_tokens for request in requests))
    steps = [own.largest(tokens) for own in (costs, speculation.draft) if own]
    room = Room.beside(steps)
    if room.capacity <= 0:
        raise Error(f"No memory is left for the cache. {steps[0].report.caveat or ''}".strip())
    for request in requests:
        longest = request.input_tokens + request.output_tokens - 1 + speculation.tokens
        if (size := room.fixed + room.for_tokens(longest)) > room.capacity:
            raise Error(
                f"{request.place}: Its {longest:,} tokens need {scaled(size, 'B')} of cache on a "
                f"card, and there are {scaled(room.capacity, 'B')} beside the model."
            )
    return Server(costs, room, limits, options.chip.engine, speculation)
