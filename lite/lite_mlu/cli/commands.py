"""The commands and their arguments. `actions` does the work."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from lite_mlu.cli.flags import (
    ChipFlags,
    CompileFlags,
    InputFlags,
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

Emit = Annotated[
    Literal["graph", "kernel", "asm"] | None,
    typer.Option(help="Print the MLU graph, its kernels or the program."),
]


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
    emit: Emit = None,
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

    if output and not emit and output.suffix.lower() not in (".lmlu", ".onnx"):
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
    path: ModelPath,
    vary: Annotated[
        list[str],
        typer.Option(
            metavar="KEY=V1,V2",
            help="A chip key, chip, batch, context, a format or a parallelism, and its values.",
        ),
    ],
    chip: ChipFlags,
    how: CompileFlags,
    data: InputFlags,
    reports: ReportFlags,
    csv: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the table as CSV.")
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Processes to use; by default all cores.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")
    ] = None,
) -> None:
    """Estimate a model over a grid of designs. An interrupted sweep resumes when run again."""
    from lite_mlu.cli import actions, job

    if reports.trace:
        raise typer.BadParameter("A sweep has no one timeline; use compile.", param_hint="--trace")
    actions.sweep_designs(
        job.Job(path, chip, how, data, [*reports.paths, csv]), vary, reports, csv, jobs, scheduler
    )


@app.command()
@with_groups
def step(
    path: ModelPath,
    chip: ChipFlags,
    how: CompileFlags,
    reports: ReportFlags,
    context: Annotated[
        int, typer.Option(min=1, metavar="N", help="The tokens in the cache, with the new ones.")
    ] = 4096,
    new_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="In this step.")] = 1,
    batch: Annotated[int, typer.Option(min=1, metavar="N", help="Texts side by side.")] = 1,
    emit: Emit = None,
) -> None:
    """Estimate one step of a language model, layer by layer."""
    from lite_mlu.cli import actions, job

    work = job.Job(path, chip, how, InputFlags(), reports.paths)
    actions.step(work, reports, emit, context, new_tokens, batch)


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
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write it as a page.")] = None,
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
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write it as a page.")] = None,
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
