"""The report of the plans that a run or an estimate has gone through."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from lite_mlu.host.macs import Macs
from lite_mlu.network import SourceOp
from lite_mlu.network.options import Options
from lite_mlu.planning.plan import ChipStep, HostStep, Plan
from lite_mlu.planning.spreading import check_spread, fewest_cards
from lite_mlu.reports.report import HostOp, Report
from mlu_sim.timing import Timing


def report_of(plans: Sequence[Plan], options: Options, context: Mapping[str, Any]) -> Report:
    check_spread(plans, options.parallelism)
    on_chip = ((plan, own) for plan in plans for own in plan.steps if isinstance(own, ChipStep))
    runs = Counter((own.build, plan.readings.get(own, ()), own.stage) for plan, own in on_chip)
    builds = [build for build, _, _ in runs]
    options.pins.check_used([launch for build in builds for launch in build.launches])
    timings = [
        build.timing_of_a_run(plans[0].arguments, readings).repeated(count)
        for (build, readings, _), count in runs.items()
    ]
    notes = dict.fromkeys(note for plan in plans for note in plan.notes)
    graphs = list({id(own): own for plan in plans for own in plan.subgraphs}.values())
    return Report(
        options.chip,
        timings,
        _host_ops(plans),
        context,
        {kind: name for plan in plans for kind, name in plan.users_converters.items()},
        [build.outline for build in builds],
        [*notes, *_assumptions(timings, options)],
        users_passes=list(dict.fromkeys(name for own in builds for name in own.users_passes)),
        parallelism=options.parallelism,
        stage_numbers=[stage for _, _, stage in runs],
        remedy=partial(fewest_cards, graphs, options.parallelism, options.chip),
    )


def _host_ops(plans: Sequence[Plan]) -> list[HostOp]:
    macs: dict[tuple[SourceOp, str], Macs] = defaultdict(Macs)
    for step in (step for plan in plans for step in plan.steps if isinstance(step, HostStep)):
        macs[step.source, step.reason] += step.macs
    return [
        HostOp(op.name, op.type, why, own.count, own.complete) for (op, why), own in macs.items()
    ]


def _assumptions(timings: Sequence[Timing], options: Options) -> Iterator[str]:
    if any(timing.assumes_tables for timing in timings):
        skew = options.expert_skew
        routing = f"routing of tokens to experts with a skew of {skew:g}"
        yield f"The estimate assumes {routing if skew else 'uniform routing of tokens to experts'}."
    if options.expert_parallel:
        kernels = (kernel for timing in timings for kernel in timing.verified.program.kernels)
        if options.tensor_parallel == 1 or not any(kernel.table for kernel in kernels):
            yield "expert_parallel changes nothing: it takes experts, and a tensor_parallel over 1."
