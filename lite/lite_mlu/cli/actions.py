"""What each command does."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lite_mlu.cli import tables
from lite_mlu.cli.emitting import emit
from lite_mlu.cli.flags import ChipFlags, EmitFlags, InputFlags, ReportFlags
from lite_mlu.cli.forks import forked_map
from lite_mlu.cli.job import Job, given_feeds, seeded_feeds
from lite_mlu.cli.outputs import check_outputs, write_json
from lite_mlu.cli.progress import note
from lite_mlu.language.generation.estimate import estimate_step, planned_step
from lite_mlu.model import Model
from lite_mlu.network import Input
from lite_mlu.pages.comparison import comparison_page
from lite_mlu.pages.rendering import report_page
from lite_mlu.pages.wording import Origin
from lite_mlu.quantization.comparison import compare
from lite_mlu.reports.advice import Change, is_mostly_on_the_host, try_changes
from lite_mlu.reports.chrome_trace import write_trace
from lite_mlu.reports.report import Report
from lite_mlu.support import placements, supported
from mlu_bridges.sharding.parallelism import Parallelism
from mlu_sim.chip import Chip, load_chip
from mlu_sim.dtypes import Array, Shape
from mlu_sim.errors import Error
from mlu_sim.execution import Executable
from mlu_sim.files import write_arrays, write_text
from mlu_sim.isa.text import load_program
from mlu_sim.timing import measure
from mlu_sim.verifier import verify

_GUESSED_SIZE = 64
_WORTH_PROCESSES = 32  # layers


def _write_reports(
    flags: ReportFlags, report: Report, trials: Callable[[], list[Change]] | None, origin: Origin
) -> None:
    write_json(flags.json, flags.json and report.to_dict())
    if flags.trace:
        write_trace(flags.trace, report)
    if flags.html:
        changes = trials() if trials and not is_mostly_on_the_host(report) else ()
        write_text(flags.html, report_page(report, changes, origin))


def _trials(
    model: Model,
    report: Report,
    shapes: Mapping[str, Shape],
    feeds: Mapping[str, Array] | None = None,
) -> Callable[[], list[Change]]:
    def again(chip: Chip) -> Report:
        other = model.with_options(chip=chip)
        if feeds and other.plan(shapes, or_part=True).need_for_data:
            return other.run(feeds).report
        return other.estimate(shapes)

    def changes() -> list[Change]:
        # A plan that needs data takes a run for each chip, which uses all cores by itself.
        in_turn = (
            len(report.layers) < _WORTH_PROCESSES or model.plan(shapes, or_part=True).need_for_data
        )
        return try_changes(report, again, map if in_turn else forked_map)

    return changes


def _tensors(outputs: Mapping[str, Any]) -> Iterator[tuple[str, Array]]:
    """A sequence is stored as `name/0`, `name/1` and so on, and a map likewise by its keys."""
    for name, value in outputs.items():
        if isinstance(value, list | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from _tensors({f"{name}/{key}": item for key, item in items})
        elif value is not None:
            yield name, np.asarray(value)


def run(job: Job, reports: ReportFlags, output: Path | None) -> None:
    model = job.model
    feeds = job.feeds()
    result = model.run(feeds)
    shapes = {name: array.shape for name, array in feeds.items()}

    if output:
        write_arrays(output, dict(_tensors(result.outputs)))
    trials = _trials(model, result.report, shapes, feeds)
    _write_reports(reports, result.report, trials, job.origin(is_random=not job.data.files))
    tables.show_outputs(result.outputs)
    tables.show_report(result.report)


def step(
    job: Job, reports: ReportFlags, printing: EmitFlags, context: int, new_tokens: int, batch: int
) -> None:
    def estimated(model: Model) -> Report:
        return estimate_step(model, context, new_tokens, batch)

    def changes() -> list[Change]:
        return try_changes(report, lambda chip: estimated(job.model.with_options(chip=chip)), map)

    report = estimated(job.model)
    _write_reports(reports, report, changes, job.origin())
    if printing.form:
        emit(planned_step(job.model, context, new_tokens, batch)[0], printing, output=None)
    else:
        tables.show_report(report)


def compile_model(
    job: Job, reports: ReportFlags, printing: EmitFlags, output: Path | None, narrow_only: bool
) -> None:
    model = job.model
    if output and not printing.form:
        shaped = job.data.files or job.data.shapes or model.has_default_shapes
        plan = model.plan(job.shapes, or_part=True) if shaped else None
        model.save(output, job.shapes if shaped else None, narrow_only)
        if plan is None or plan.need_for_data:
            note(f"Saved {output}. Its cycles are known only once it has its inputs.")
            return
    report = model.estimate(job.shapes)
    if printing.form == "asm" and output:
        model.check_calibrated()
    if printing.form:
        emit(model.plan(job.shapes), printing, output)
    _write_reports(reports, report, _trials(model, report, job.shapes), job.origin())
    if output or not printing.form:
        tables.show_report(report)


def list_operators(job: Job | None, json_file: Path | None) -> None:
    if job is None:
        support = supported()
        write_json(json_file, [row._asdict() for row in support])
        tables.show_supported(support)
        return
    model = job.model
    if job.data.files:
        plans = model.plans(job.feeds())
    else:
        shapes = model.shapes(job.data.given_shapes, _GUESSED_SIZE)
        if not job.data.shapes and not model.has_default_shapes:
            note(f"No --shape was given, so free sizes are taken as {_GUESSED_SIZE}.")
        plans = [model.plan(shapes, or_part=True)]
    rows = placements(model, plans)
    write_json(json_file, [row._asdict() for row in rows])
    tables.show_placements(rows)


def compare_layers(job: Job, reports: ReportFlags) -> None:
    comparison = compare(job.model, job.feeds(or_calibration=True))
    write_json(reports.json, comparison.to_dict())
    if reports.trace:
        write_trace(reports.trace, comparison.report)
    if reports.html:
        origin = job.origin(is_random=not (job.data.files or job.how.calibration))
        write_text(reports.html, comparison_page(comparison, origin))
    tables.show_comparison(comparison)


def simulate(
    path: Path, chip: ChipFlags, data: InputFlags, reports: ReportFlags, output: Path | None
) -> None:
    program = load_program(path)
    program = replace(program, chip=load_chip(chip.chip or program.chip, chip.overrides))
    shapes = {buffer.name: program.shape_on_host(buffer) for buffer in program.inputs}
    inputs = [Input(buffer.name, buffer.dtype, shapes[buffer.name]) for buffer in program.inputs]
    try:
        verified = verify(program)
    except Error as fault:
        raise Error(f"{path}: {fault}") from None
    feeds = given_feeds(data, inputs) if data.files else seeded_feeds(inputs, shapes)
    check_outputs(*reports.paths, output)
    outputs, readings = Executable(verified).run_noting(feeds)
    timing = measure(verified, readings=readings)
    context = {"model": str(path), "shapes": shapes}
    report = Report(program.chip, [timing], context=context, parallelism=Parallelism(program.cards))
    if output:
        write_arrays(output, outputs)
    _write_reports(reports, report, None, Origin(is_random=not data.files))
    tables.show_outputs(outputs)
    tables.show_report(report)
