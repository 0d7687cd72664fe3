"""What the commands print."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lite_mlu.cli.progress import clear, note, printable
from lite_mlu.reports.units import decibels, scaled, typed
from mlu_sim.chip import PRESETS, Chip, load_chip
from mlu_sim.dtypes import is_float
from mlu_sim.files import read_text, write_text
from mlu_sim.isa.notation import lookup

if TYPE_CHECKING:
    from lite_mlu.language.generation.estimate import GenerationReport
    from lite_mlu.language.serving.results import Serving
    from lite_mlu.quantization.comparison import Comparison
    from lite_mlu.quantization.widening import Widening
    from lite_mlu.reports.report import Report
    from lite_mlu.support import Support, Verdict
    from lite_mlu.sweeping.points import Row
    from lite_mlu.sweeping.runner import Sweep
    from lite_mlu.sweeping.search import Search

_FIGURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "cycles": ("Cycles", "{:,}".format),
    "over_least": ("Over least", "{:.2f}".format),
    "seconds_per_item": ("Per item", partial(scaled, unit="s")),
    "tokens_per_second": ("Tokens a second", "{:,.1f}".format),
    "tokens_per_second_per_card": ("For each card", "{:,.1f}".format),
    "area_mm2": ("Area, mm²", "{:,.1f}".format),
    "utilization": ("Utilization", "{:.1%}".format),
    "host_ops": ("Host ops", str),
}
_LAYERS_SHOWN = 12
_WIDTH_OF_A_FILE = 220


def say(text: str = "") -> None:
    clear()
    print(printable(text))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A heading that starts with '>' is over a column of numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        numeric = heading.startswith(">")
        table.add_column(
            Text(heading.lstrip(">")),
            justify="right" if numeric else "left",
            overflow="fold",
            no_wrap=numeric,
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else _WIDTH_OF_A_FILE)
    with console.capture() as captured:
        console.print(table)
    clear()
    print(*(line.rstrip() for line in captured.get().splitlines()), "", sep="\n")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def show_outputs(outputs: Mapping[str, Any]) -> None:
    def row(name: str, value: Any) -> list[str]:
        if not isinstance(value, np.ndarray):
            return [name, f"a sequence of {len(value or ())}", ""]
        first = value.ravel()[:10].tolist()
        shown = [f"{float(item):.3g}" if is_float(value.dtype) else str(item) for item in first]
        return [
            name,
            f"{value.dtype}{list(value.shape)}",
            " ".join(shown + ["..."] * (value.size > 10)),
        ]

    table(["Output", "Type", "Values"], (row(*item) for item in outputs.items()))


def show_report(report: Report) -> None:
    data = report.to_dict()
    layers = report.layers
    for sentence in filter(None, [report.caveat, *report.notes]):
        say(f"{sentence}\n")
    longest = sorted(layers, key=lambda layer: -layer.cycles)[:_LAYERS_SHOWN]
    if layers:
        table(
            ["Layer", "Operators", ">Cycles", ">Share", "Bound by"],
            (
                [
                    layer.name,
                    " ".join(layer.ops),
                    f"{layer.cycles:,}",
                    f"{layer.cycles / report.cycles:.0%}",
                    layer.bound,
                ]
                for layer in (layers if len(layers) <= _LAYERS_SHOWN else longest)
            ),
        )
    if len(layers) > _LAYERS_SHOWN:
        say(f"These are the longest of {len(layers)} layers; --html and --json list all.\n")
    reasons = Counter((op.type, op.reason) for op in report.host_ops)
    if reasons:
        table(
            ["On the host", ">Count", "Why"],
            ([type_, n, why] for (type_, why), n in reasons.items()),
        )
    host = (
        f"{_count(len(report.host_ops), 'operator')} on the host"
        if reasons
        else "nothing on the host"
    )
    macs = ", ".join(f"{count:,} {name}" for name, count in report.macs.items()) or "no"
    say(f"Placement    {_count(len(report.timings), 'subgraph')} on {report.chip.name}, {host}")
    if report.cards > 1:
        say(f"Cards        {report.parallelism}; {_room(report)}")
    for name in report.users_passes:
        say(f"Pass         {name} took part")
    for kind, name in report.users_converters.items():
        say(f"Converter    {name}, for {kind}")
    time = scaled(report.seconds, "s") + ", without the host" * bool(reasons)
    say(f"Cycles       {report.cycles:,} ({time})")
    if report.sustained_clock_hz < report.chip.clock_hz:
        say(f"Clock        {scaled(report.sustained_clock_hz, 'Hz')}, to keep to the power limit")
    if report.least_cycles:
        distance = report.cycles / report.least_cycles
        least = f"{report.least_cycles:,} with any schedule"
        say(f"Least        {least}; this one takes {distance:.2f} times that")
    say(f"Utilization  {100 * report.utilization:.2g}% of the matrix units' peak, for {macs} MACs")
    say(f"DRAM         {scaled(data['dram_bytes'], 'B')}")
    if report.cards > 1:
        say(f"Exchanges    {_exchanges(report)}")
    there, back = scaled(report.to_card_seconds, "s"), scaled(report.from_card_seconds, "s")
    say(f"Transfers    {there} to the card and {back} back, besides the cycles")
    say(f"Energy       {scaled(report.energy_joules, 'J')}, at {scaled(report.watts, 'W')}")
    _say_what_it_stands_for(report.chip)


def _say_what_it_stands_for(chip: Chip) -> None:
    if chip.energy_caveat:
        say(f"             {chip.energy_caveat}")
    say(f"Stands for   {chip.stands_for}")


def _room(report: Report) -> str:
    return f"the fullest needs {scaled(report.dram_needed_bytes, 'B')} of DRAM"


def _exchanges(report: Report) -> str:
    sent, time = scaled(report.interconnect_bytes, "B"), scaled(report.interconnect_seconds, "s")
    return f"{sent} from the busiest card; the interconnect is in use for {time}"


def show_generation(report: GenerationReport, prompt_tokens: int) -> None:
    caveats = report.prompt.caveat, report.step.caveat
    for sentence in dict.fromkeys(filter(None, [*caveats, *report.notes])):
        say(sentence)
    prompt, step = report.prompt, report.step
    first = f"{scaled(report.first_token_seconds, 's')} for {_count(prompt_tokens, 'token')}"
    say(f"First token  {first}, at {prompt.utilization:.0%} of the peak of {prompt.chip.name}")
    say(f"Then         {report.tokens_per_second:,.1f} tokens a second, at the last one's pace")
    say(f"A token      {step.cycles:,} cycles, and at least {step.least_cycles:,}")
    if step.cards > 1:
        each = f"{report.tokens_per_second / step.cards:,.1f} tokens a second for each"
        say(f"Cards        {step.parallelism}; {each}, and {_room(step)}")
        say(f"Exchanges    {_exchanges(step)}")
    if step.parallelism.stages > 1:
        under_way = f"{step.micro_batches} of {step.parallelism.stages} micro-batches under way"
        say(f"Pipeline     {under_way}; a stage is idle for {step.bubble:.0%} of the time")
    say(f"Cache        {scaled(report.cache_bytes, 'B')}")
    say(f"Energy       {scaled(report.joules_per_token, 'J')} a token")
    _say_what_it_stands_for(step.chip)


def show_serving(served: Serving) -> None:
    for sentence in served.notes:
        say(f"{sentence}\n")
    table(
        ["Time", ">Mean", ">Median", ">90 in 100", ">99 in 100"],
        ([name, *(scaled(own, "s") for own in times)] for name, times in served.latencies.items()),
    )
    each = f", {served.tokens_per_second / served.cards:,.1f} for each of {served.cards} cards"
    requests = _count(len(served.log.requests), "request")
    say(f"Served       {requests} in {scaled(served.seconds, 's')}")
    say(f"Throughput   {served.tokens_per_second:,.1f} tokens a second{each * (served.cards > 1)}")
    say(f"Cache        {scaled(served.cache_peak_bytes, 'B')} on a card at the most")
    if served.highest_rate is not None:
        rate = f"up to {served.highest_rate:.3g} requests a second"
        say(f"Target       met {rate if served.highest_rate else 'at no rate'}")
    say(f"Energy       {scaled(served.joules_per_token, 'J')} a token")
    _say_what_it_stands_for(served.chip)


def show_chips(name: str | None, output: Path | None) -> None:
    if name:
        write = partial(write_text, output) if output else sys.stdout.write
        write(read_text(lookup(name, PRESETS, "preset chip")))
        return
    chips = list(map(load_chip, PRESETS))
    table(
        ["Chip", ">Clusters x cores", ">NRAM / WRAM / SRAM, KiB", ">Array", ">DRAM", "Formats"],
        (
            [
                chip.name,
                f"{chip.clusters} x {chip.cores_per_cluster}",
                " / ".join(
                    str(n >> 10) for n in (chip.nram_bytes, chip.wram_bytes, chip.sram_bytes)
                ),
                f"{chip.matrix.rows} x {chip.matrix.cols}",
                scaled(chip.dram_bytes_per_second, "B/s"),
                " ".join(chip.peak_macs_per_cycle),
            ]
            for chip in chips
        ),
    )
    table(["Chip", "What its times stand for"], ([own.name, own.stands_for] for own in chips))


def show_supported(rows: Sequence[Support]) -> None:
    table(
        ["Format", "Operators", "Constraints"],
        ([r.family, " ".join(r.types), " ".join(r.rules)] for r in rows),
    )


def show_placements(rows: Sequence[Verdict]) -> None:
    table(["Operator", "Type", "Place", "Why"], rows)
    places = Counter(
        "on the chip" if row.place.startswith("subgraph") else row.place for row in rows
    )
    say(
        ", ".join(
            f"{count} {place.replace('host', 'on the host')}" for place, count in places.items()
        )
    )


def show_comparison(comparison: Comparison) -> None:
    table(
        ["Layer", "Type", ">dB alone", ">Cosine", ">dB so far", ">Cosine", ">Saturated"],
        (
            [
                layer.name,
                layer.type,
                *(
                    text
                    for d in (layer.alone, layer.so_far)
                    for text in (decibels(d.sqnr_db), f"{d.cosine:.5f}")
                ),
                f"{layer.saturated:.2%}",
            ]
            for layer in comparison.layers[:_LAYERS_SHOWN]
        ),
    )
    if len(comparison.layers) > _LAYERS_SHOWN:
        say(
            f"These are the worst of {len(comparison.layers)} layers; --html and --json list all.\n"
        )
    table(
        ["Output", ">Relative error", ">SQNR, dB", ">Cosine"],
        (
            [name, f"{d.relative_error:.3g}", decibels(d.sqnr_db), f"{d.cosine:.5f}"]
            for name, d in comparison.outputs.items()
        ),
    )


def show_widening(widening: Widening) -> None:
    before, after = widening.before, widening.after
    if not widening.widened:
        note(f"The error is {after.error:.3g} already, so no layer was widened.")
        return
    note(
        f"Widening {_count(len(widening.widened), 'layer')} took the error from "
        f"{before.error:.3g} to {after.error:.3g}, and the cycles from {before.cycles:,} to "
        f"{after.cycles:,} ({after.cycles / before.cycles - 1:+.1%}):"
    )
    note("".join(f"  {name}={precision}\n" for name, precision in widening.widened.items()))


def show_sweep(sweep: Sweep, more: Mapping[str, Callable[[Any], str]] = {}) -> None:
    """With a column for each of `more` figures, which says how it is shown."""
    built = [row.figures for row in sweep.rows if row.figures]
    in_tokens = any("tokens_per_second" in own for own in built)
    has_cards = in_tokens and any(own["cards"] > 1 for own in built)
    pace = ["tokens_per_second" if in_tokens else "seconds_per_item"]
    pace += ["tokens_per_second_per_card"] * has_cards
    usual = ["cycles", "over_least", *pace, "area_mm2", "utilization", "host_ops"]
    columns = {key: _FIGURES.get(key) or (key, more[key]) for key in [*usual, *more]}

    def cells(row: Row, standing: str) -> list[object]:
        f = row.figures
        numbers = ("" if f.get(k) is None else shown(f[k]) for k, (_, shown) in columns.items())
        return [
            *map(typed, row.settings.values()),
            *numbers,
            f.get("bound", ""),
            standing or "*" * row.pareto,
        ]

    for sentence in filter(None, [sweep.caveat, *sweep.notes]):
        say(f"{sentence}\n")
    if sweep.rows:
        titles = (f">{title}" for title, _ in columns.values())
        headings = [*sweep.rows[0].settings, *titles, "Bound by", ""]
        table(headings, map(cells, sweep.rows, sweep.standings()))
        say(f"* On the Pareto front: {sweep.front_rule}.")


def show_search(found: Search) -> None:
    """Its front, or else the designs that it tried."""
    from lite_mlu.sweeping.goals import shown

    more = {key: partial(shown, key) for key in sorted(found.goal.keys)}
    show_sweep(replace(found, rows=found.front or found.rows), more)
    say(found.verdict)
