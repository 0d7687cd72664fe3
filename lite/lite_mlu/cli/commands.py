"""The commands and their arguments. `actions` does the work."""

from pathlib import Path
from typing import Annotated

import typer

from lite_mlu.cli.flags import (
    ChipFlags,
    CompileFlags,
    DesignFlags,
    EmitFlags,
    GoalFlags,
    HtmlFile,
    InputFlags,
    JsonFile,
    ReportFlags,
    ServerFlags,
    TrafficFlags,
    with_groups,
)

app = typer.Typer(
    help="Compile ONNX and Paddle models for an MLU-like accelerator; simulate values and cycles.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_MODEL_HELP = "An ONNX, Paddle or .lmlu file, a model's folder or prefix, or a name on the hub."
ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help=_MODEL_HELP)]
OutputFile = Annotated[Path | None, typer.Option(metavar="FILE.npz", help="Write the outputs.")]

NewTokens = Annotated[int, typer.Option(min=1, metavar="N", help="In this step.")]
Batch = Annotated[int, typer.Option(min=1, metavar="N", help="Texts side by side.")]


@app.command()
@with_groups
def run(
    path: ModelPath,
    chip: ChipFlags,
    how: CompileFlags,
    data: InputFlags,
    reports: ReportFlags,
    output: OutputFile = None,
) -> None:
    """Run a model on the simulator. Without --input it gets seeded random data."""
    from lite_mlu.cli import actions, job

    actions.run(job.Job(path, chip, how, data, [*reports.paths, output]), reports, output)


@app.command("compile")
@with_groups
def compile_(
    path: ModelPath,
    chip: ChipFlags,
    how: CompileFlags,
    data: InputFlags,
    reports: ReportFlags,
    emit: EmitFlags,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Write what --emit prints, or a .lmlu or .onnx file.",
        ),
    ] = None,
    narrow_only: Annotated[
        bool,
        typer.Option("--narrow-only", help="Leave the float weights out of the .lmlu file."),
    ] = False,
) -> None:
    """Partition a model and count its cycles, without computing values."""
    from lite_mlu.cli import actions, job

    if output and not emit.form and output.suffix.lower() not in (".lmlu", ".onnx"):
        raise typer.BadParameter(
            "Without --emit, the name ends in .lmlu or .onnx.", param_hint="-o"
        )
    actions.compile_model(
        job.Job(path, chip, how, data, [*reports.paths, output]), reports, emit, output, narrow_only
    )


@app.command()
@with_groups
def ops(
    chip: ChipFlags,
    how: CompileFlags,
    data: InputFlags,
    path: Annotated[Path | None, typer.Argument(metavar="[MODEL]", help=_MODEL_HELP)] = None,
    json: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the list as JSON.")
    ] = None,
) -> None:
    """List the supported operators, or the place of each one in a model and why."""
    from lite_mlu.cli import actions, job

    actions.list_operators(job.Job(path, chip, how, data, [json]) if path else None, json)


@app.command()
@with_groups
def compare(
    path: ModelPath,
    chip: ChipFlags,
    how: CompileFlags,
    data: InputFlags,
    reports: ReportFlags,
    labels: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Give the top-1 accuracy over --input, by these labels."),
    ] = None,
    precisions: Annotated[
        str | None, typer.Option(metavar="P1,P2", help="With --labels, a row for each of these.")
    ] = None,
) -> None:
    """Show each layer's error against the host reference, or the accuracy over labelled data."""
    from lite_mlu.cli import actions, job, scoring

    if labels:
        scoring.score(job.Job(path, chip, how, data, reports.paths), reports, labels, precisions)
    elif precisions:
        raise typer.BadParameter("It needs --labels.", param_hint="--precisions")
    else:
        actions.compare_layers(job.Job(path, chip, how, data, reports.paths), reports)


@app.command()
@with_groups
def sweep(
    path: ModelPath, designs: DesignFlags, chip: ChipFlags, how: CompileFlags, data: InputFlags
) -> None:
    """Estimate a model over a grid of designs. An interrupted sweep resumes when run again."""
    from lite_mlu.cli.designs import sweep_designs
    from lite_mlu.cli.job import Job

    sweep_designs(Job(path, chip, how, data, designs.paths), designs)


@app.command()
@with_groups
def search(
    paths: Annotated[list[Path], typer.Argument(metavar="MODEL...", help=_MODEL_HELP)],
    designs: DesignFlags,
    goal: GoalFlags,
    chip: ChipFlags,
    how: CompileFlags,
    data: InputFlags,
) -> None:
    """Find the best design within limits, for one model or several. It resumes as a sweep does."""
    from lite_mlu.cli.designs import search_designs
    from lite_mlu.cli.job import Job

    search_designs([Job(path, chip, how, data, designs.paths) for path in paths], designs, goal)


@app.command()
@with_groups
def step(
    path: ModelPath,
    chip: ChipFlags,
    how: CompileFlags,
    reports: ReportFlags,
    emit: EmitFlags,
    context: Annotated[
        int, typer.Option(min=1, metavar="N", help="The tokens in the cache, with the new ones.")
    ] = 4096,
    new_tokens: NewTokens = 1,
    batch: Batch = 1,
) -> None:
    """Estimate one step of a language model, layer by layer."""
    from lite_mlu.cli import actions, job

    work = job.Job(path, chip, how, InputFlags(), reports.paths)
    actions.step(work, reports, emit, context, new_tokens, batch)


@app.command()
@with_groups
def explain(
    path: ModelPath,
    layer: Annotated[str, typer.Argument(metavar="LAYER", help="Its name in the report.")],
    chip: ChipFlags,
    how: CompileFlags,
    data: InputFlags,
    context: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="For a decoder's step, as in `step`.")
    ] = None,
    new_tokens: NewTokens = 1,
    batch: Batch = 1,
    json: JsonFile = None,
) -> None:
    """Show a layer's kernels, the tilings that lost, and why it was not fused or grouped."""
    from lite_mlu.cli import explaining, job
    from lite_mlu.explaining.explanation import explain

    if context is None and max(new_tokens, batch) > 1:
        raise typer.BadParameter("--new-tokens and --batch need it.", param_hint="--context")
    work = job.Job(path, chip, how, data, [json])
    shapes = None if context else work.shapes
    found = explain(work.model, layer, shapes, context=context, new_tokens=new_tokens, batch=batch)
    explaining.show_explanation(found, json)


@app.command()
def diff(
    before: Annotated[Path, typer.Argument(metavar="A.json", help="A report from --json.")],
    after: Annotated[Path, typer.Argument(metavar="B.json", help="Another.")],
    json: JsonFile = None,
    html: HtmlFile = None,
) -> None:
    """Show what changed between two reports: the chip, the options and each layer's cycles."""
    from lite_mlu.cli import explaining

    explaining.show_difference(before, after, json, html)


@app.command()
@with_groups
def generate(
    path: ModelPath,
    chip: ChipFlags,
    how: CompileFlags,
    prompt: Annotated[str | None, typer.Option(help="The text to continue.")] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Put it in the model's chat template.")
    ] = False,
    prompt_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Only estimate, for a prompt this long.")
    ] = None,
    new_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="The most to add.")] = 32,
    batch: Annotated[int, typer.Option(min=1, metavar="N", help="Prompts, in an estimate.")] = 1,
    tokenizer: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default, the model's tokenizer.json.")
    ] = None,
    json: JsonFile = None,
    html: HtmlFile = None,
) -> None:
    """Generate text with a language model, or estimate how fast the chip would."""
    from lite_mlu.cli import generation, job
    from lite_mlu.language.generation.estimate import estimate_generation

    if (prompt is None) == (prompt_tokens is None):
        raise typer.BadParameter("Give either it or --prompt-tokens.", param_hint="--prompt")
    if prompt is not None and batch > 1:
        raise typer.BadParameter("It goes with --prompt-tokens.", param_hint="--batch")
    if chat and prompt is None:
        raise typer.BadParameter("It goes with --prompt.", param_hint="--chat")
    work = job.Job(path, chip, how, InputFlags(), [json, html])
    if prompt is None:
        report = estimate_generation(work.model, prompt_tokens or 0, new_tokens, batch)
    else:
        report = generation.write_on(work, prompt, new_tokens, tokenizer, chat)
    generation.show(work, report, json, html)


@app.command()
@with_groups
def serve(
    path: ModelPath,
    traffic: TrafficFlags,
    server: ServerFlags,
    chip: ChipFlags,
    how: CompileFlags,
    json: JsonFile = None,
    html: HtmlFile = None,
) -> None:
    """Simulate a server of a language model: its throughput, latencies and energy."""
    from lite_mlu.cli import job, serving

    serving.simulate(
        job.Job(path, chip, how, InputFlags(), [json, html]), traffic, server, json, html
    )


@app.command()
@with_groups
def fit(
    paths: Annotated[
        list[Path], typer.Argument(metavar="TIMES.csv...", help="What was measured on a card.")
    ],
    free: Annotated[list[str], typer.Option(metavar="KEY,KEY", help="Chip keys that may move.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="Write the fitted chip file.")
    ],
    chip: ChipFlags,
    json: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write each run's times.")
    ] = None,
    card: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whose rows, if a file has several cards.")
    ] = None,
) -> None:
    """Fit a chip to measured times, and say how well it predicts a network that is left out."""
    from lite_mlu.cli import fitting

    fitting.fit_chip(paths, free, chip, card, output, json)


@app.command()
def chips(
    name: Annotated[str | None, typer.Argument(help="A preset to print as TOML.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write it to a file.")
    ] = None,
) -> None:
    """List the preset chips, or print one as a file to copy."""
    from lite_mlu.cli.tables import show_chips

    if output and not name:
        raise typer.BadParameter("Name the preset to write.", param_hint="-o")
    show_chips(name, output)


@app.command()
@with_groups
def sim(
    path: Annotated[
        Path, typer.Argument(metavar="FILE.asm", help="A program, as compile --emit asm writes it.")
    ],
    chip: ChipFlags,
    reports: ReportFlags,
    files: Annotated[
        list[str] | None,
        typer.Option("--input", metavar="[NAME=]FILE", help="An .npz or .npy file."),
    ] = None,
    output: OutputFile = None,
) -> None:
    """Verify a program and run it, by default on the chip that it names."""
    from lite_mlu.cli import actions

    actions.simulate(path, chip, InputFlags(files), reports, output)
