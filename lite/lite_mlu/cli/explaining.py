"""The work of `lite-mlu explain` and `lite-mlu diff`."""

from pathlib import Path

from lite_mlu.cli.outputs import check_outputs, write_json
from lite_mlu.cli.tables import say, table
from lite_mlu.explaining.difference import diff
from lite_mlu.explaining.explanation import Explanation, KernelAccount
from lite_mlu.pages.difference import difference_page, shown_totals
from lite_mlu.reports.advice import BOUNDS
from mlu_sim.files import write_text
from mlu_sim.sources import note_source

_LAYERS_SHOWN = 20


def show_explanation(found: Explanation, json: Path | None) -> None:
    write_json(json, found.to_dict())
    layer = found.layer
    say(f"Layer      {layer.name}: {', '.join(layer.ops)}")
    say(f"Cycles     {layer.cycles:,}, and at least {layer.least_cycles:,}")
    say(f"Bound by   {BOUNDS[layer.bound]}. {layer.reason or ''}".rstrip())
    if found.array_fill is not None:
        say(f"Array      {found.array_fill:.1%} at work while it is busy, on {layer.cores} cores")
    say(f"Fusion     {found.fusion}")
    say(f"Group      {found.grouping}")
    for kernel in found.kernels:
        _show_kernel(kernel)
    say("* Chosen. Each is timed alone on an idle chip, so its cycles differ from the layer's.")


def _show_kernel(kernel: KernelAccount) -> None:
    sizes = ", ".join(f"{role} {size:,}" for role, size in kernel.sizes.items())
    runs = f", {kernel.runs:,} times" * (kernel.runs > 1)
    say(f"\nKernel     {', '.join(kernel.stages)} over {sizes or 'one element'}{runs}\n")
    table(
        [*(f">{role.capitalize()}" for role in kernel.sizes), "Cores", ">Estimated", ">Timed", ""],
        (
            [
                *own.tiles.values(),
                own.cores,
                f"{own.estimated_cycles:,}",
                "" if own.timed_cycles is None else f"{own.timed_cycles:,}",
                "*" * own.is_chosen,
            ]
            for own in kernel.candidates
        ),
    )


def show_difference(before: Path, after: Path, json: Path | None, html: Path | None) -> None:
    note_source(before)
    note_source(after)
    check_outputs(json, html)
    found = diff(before, after)
    write_json(json, found.to_dict())
    if html:
        write_text(html, difference_page(found))
    for sentence in found.notes:
        say(f"{sentence}\n")
    if found.settings:
        table(["Setting", "Before", "After"], ([k, *pair] for k, pair in found.settings.items()))
    table(["Total", ">Before", ">After", ">Change"], shown_totals(found))
    changed = [own for own in found.layers if own.change]
    rows = (
        [own.title, *(f"{n:,}" for n in own.cycles), f"{own.change:+,}", own.bound_text]
        for own in changed[:_LAYERS_SHOWN]
    )
    if changed:
        table(["Layer", ">Before", ">After", ">Change", "Bound by"], rows)
    shown = f" These are the {_LAYERS_SHOWN} largest changes." * (len(changed) > _LAYERS_SHOWN)
    say(f"{len(changed):,} of {len(found.layers):,} layers take other cycles.{shown}")
