"""The groups of options that several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

import typer

from mlu_bridges.techniques import Technique

T = TypeVar("T")
# As in the table of formats, which is not imported here since NumPy would slow `--help` down.
_Precision = Literal["model", "float32", "float16", "bfloat16", "int16", "int8", "float8", "mxfp4"]
_Weights = Literal["model", "int8", "float8", "mxfp4", "int4"]
_Cache = Literal["model", "int8", "float8"]


def _option(panel: str) -> Callable[..., Any]:
    def option(flag: str, metavar: str | None, text: str, **more: Any) -> Any:
        return typer.Option(flag, metavar=metavar, help=text, rich_help_panel=panel, **more)

    return option


_chip, _cards, _precision = map(_option, ("Chip", "Several cards", "Precision"))
_data, _report = map(_option, ("Inputs", "Reports"))
_traffic, _server, _designs, _goal = map(_option, ("Requests", "Server", "Designs", "Goal"))

JsonFile = Annotated[Path | None, _report("--json", "FILE", "Write the report as JSON.")]
HtmlFile = Annotated[
    Path | None, _report("--html", "FILE", "Write it as a page that opens offline.")
]


@dataclass(frozen=True)
class ChipFlags:
    chip: Annotated[
        str | None, _chip("--chip", "NAME|FILE", "A preset or a TOML file; by default mlu370.")
    ] = None
    settings: Annotated[
        list[str] | None, _chip("--set", "KEY=VALUE", "Change a key of the chip.")
    ] = None

    @property
    def overrides(self) -> dict[str, object]:
        return {key: literal(value) for key, value in pairs(self.settings, "--set").items()}


@dataclass(frozen=True)
class CompileFlags:
    precision: Annotated[
        _Precision | None,
        _precision("--precision", None, "The format of the products; by default the model's own."),
    ] = None
    calibration: Annotated[
        Path | None,
        _precision("--calibration", "PATH", "An .npz file, or a folder of them or of images."),
    ] = None
    method: Annotated[
        Literal["mse", "percentile", "abs-max"] | None,
        _precision("--calibration-method", None, "How ranges are chosen; by default mse."),
    ] = None
    scales: Annotated[Path | None, _precision("--scales", "FILE", "Use a saved scale table.")] = (
        None
    )
    save_scales: Annotated[
        Path | None, _precision("--save-scales", "FILE", "Write the scale table.")
    ] = None
    weights: Annotated[
        _Weights | None, _precision("--weights", None, "Store the weights in fewer bits.")
    ] = None
    cache: Annotated[
        _Cache | None, _precision("--cache", None, "The format of a decoder's cache.")
    ] = None
    sparsity: Annotated[
        Literal["model", "2:4"] | None,
        _precision("--sparsity", None, "Keep only the two largest of each four weights."),
    ] = None
    per_token: Annotated[
        bool | None,
        _precision("--per-token/--no-per-token", None, "Integers find their scales at run time."),
    ] = None
    per_tensor: Annotated[
        bool, _precision("--per-tensor", None, "One scale for each filter, not for each channel.")
    ] = False
    wide_activations: Annotated[
        bool, _precision("--wide-activations", None, "Narrow only the products' operands.")
    ] = False
    layers: Annotated[
        list[str] | None, _precision("--layer", "NAME=PRECISION", "The format of one layer.")
    ] = None
    max_error: Annotated[
        float | None,
        _precision("--max-error", "E", "Widen layers until the relative error is within E."),
    ] = None
    partition_config: Annotated[
        Path | None, _chip("--partition-config", "FILE", "Operators to keep on the host.")
    ] = None
    no_grouping: Annotated[
        bool, _chip("--no-grouping", None, "Schedule each layer alone, to see what groups give.")
    ] = False
    without: Annotated[
        list[str] | None,
        _chip("--without", "TECHNIQUE", f"Leave out one of: {', '.join(get_args(Technique))}."),
    ] = None
    tiles: Annotated[
        list[str] | None,
        _chip(
            "--tile", "LAYER:rows=N,columns=N,sum=N", "Pin the tiles of layers; * is a wildcard."
        ),
    ] = None
    expert_skew: Annotated[
        float | None,
        _chip(
            "--expert-skew", "S", "An estimate's n-th expert gets n ** -S of the first's tokens."
        ),
    ] = None
    min_subgraph_size: Annotated[
        int | None, _chip("--min-subgraph-size", "N", "Leave smaller subgraphs to the host.", min=1)
    ] = None
    tensor_parallel: Annotated[
        int | None, _cards("--tp", "N", "Share each layer among so many cards.", min=1)
    ] = None
    pipeline_parallel: Annotated[
        int | None, _cards("--pp", "N", "Share the layers out among so many stages.", min=1)
    ] = None
    expert_parallel: Annotated[
        bool | None, _cards("--ep/--no-ep", None, "Deal whole experts to the cards of --tp.")
    ] = None


@dataclass(frozen=True)
class InputFlags:
    files: Annotated[
        list[str] | None, _data("--input", "[NAME=]FILE", "An .npz, .npy or image file.")
    ] = None
    shapes: Annotated[
        list[str] | None, _data("--shape", "NAME=1,3,224,224", "The shape of an input.")
    ] = None
    size: Annotated[str | None, _data("--size", "HEIGHT,WIDTH", "Resize images to this.")] = None
    mean: Annotated[
        str, _data("--mean", "R,G,B", "Subtract this from images, on a scale of 0 to 1.")
    ] = "0"
    std: Annotated[str, _data("--std", "R,G,B", "Then divide them by this.")] = "1"
    bgr: Annotated[
        bool, _data("--bgr", None, "The model takes blue first, as do mean and std.")
    ] = False
    first_conv: Annotated[
        Literal["NCHW", "NHWC"] | None,
        _data(
            "--first-conv",
            None,
            "Feed uint8 pixels in this layout, and normalize them on the chip.",
        ),
    ] = None

    @property
    def given_shapes(self) -> dict[str, tuple[int, ...]]:
        named = pairs(self.shapes, "--shape")
        return {
            name: numbers(text.replace("x", ","), int, "--shape") for name, text in named.items()
        }


@dataclass(frozen=True)
class ReportFlags:
    json: JsonFile = None
    html: HtmlFile = None
    trace: Annotated[Path | None, _report("--trace", "FILE", "Write a timeline for Perfetto.")] = (
        None
    )

    @property
    def paths(self) -> list[Path | None]:
        return [self.json, self.html, self.trace]


@dataclass(frozen=True)
class EmitFlags:
    form: Annotated[
        Literal["graph", "kernel", "asm"] | None,
        _report("--emit", None, "Print the MLU graph, its kernels or the program."),
    ] = None
    after: Annotated[
        str | None, _report("--after", "PASS", "Print the graph as it is after this pass.")
    ] = None
    only: Annotated[
        list[str] | None, _report("--only", "LAYER", "Print only layers with this name or pattern.")
    ] = None

    def __post_init__(self) -> None:
        if self.after and self.form != "graph":
            raise typer.BadParameter("It goes with --emit graph.", param_hint="--after")
        if self.only and self.form not in ("graph", "kernel"):
            raise typer.BadParameter("It goes with --emit graph or kernel.", param_hint="--only")


@dataclass(frozen=True)
class DesignFlags:
    vary: Annotated[
        list[str],
        _designs(
            "--vary",
            "KEY=V1,V2",
            "A chip key, chip, batch, context, a format or a parallelism, and its values.",
        ),
    ]
    jobs: Annotated[
        int | None, _designs("--jobs", "N", "Processes to use; by default all cores.", min=1)
    ] = None
    scheduler: Annotated[
        str | None, _designs("--scheduler", "ADDRESS", "Run on this Dask cluster.")
    ] = None
    csv: Annotated[Path | None, _report("--csv", "FILE", "Write the table as CSV.")] = None
    json: JsonFile = None
    html: HtmlFile = None

    @property
    def paths(self) -> list[Path | None]:
        return [self.csv, self.json, self.html]


@dataclass(frozen=True)
class GoalFlags:
    minimize: Annotated[
        list[str] | None, _goal("--minimize", "FIGURE", "By default seconds_per_item.")
    ] = None
    maximize: Annotated[
        list[str] | None, _goal("--maximize", "FIGURE", "Two objectives give their front.")
    ] = None
    limits: Annotated[
        list[str] | None, _goal("--limit", "FIGURE=N", "The most of a cost, or the least pace.")
    ] = None
    weights: Annotated[
        list[float] | None, _goal("--weight", "W", "How often a model runs; one for each.")
    ] = None
    trials: Annotated[int, _goal("--trials", "N", "The most designs to compile.", min=1)] = 60
    seed: Annotated[int, _goal("--seed", "N", "Another gives other designs.", min=0)] = 0


@dataclass(frozen=True)
class TrafficFlags:
    requests: Annotated[
        Path | None, _traffic("--requests", "FILE.csv", "Each request's arrival and sizes.")
    ] = None
    input_tokens: Annotated[
        int | None, _traffic("--input-tokens", "N", "Of equal requests, instead.", min=1)
    ] = None
    output_tokens: Annotated[int | None, _traffic("--output-tokens", "N", "Likewise.", min=1)] = (
        None
    )
    prefix_tokens: Annotated[
        int | None, _traffic("--prefix-tokens", "N", "The start that their inputs share.", min=0)
    ] = None
    count: Annotated[
        int | None, _traffic("--count", "N", "How many; by default 4 a client, or 200.", min=1)
    ] = None
    rate: Annotated[
        float | None, _traffic("--rate", "R", "They come at random, so many a second.")
    ] = None
    clients: Annotated[
        int | None, _traffic("--clients", "N", "The most requests under way at once.", min=1)
    ] = None


@dataclass(frozen=True)
class ServerFlags:
    """They are named as the options of `lite_mlu.serve`."""

    max_batch: Annotated[
        int | None, _server("--max-batch", "N", "Requests in a step; by default 256.", min=1)
    ] = None
    max_step_tokens: Annotated[
        int | None, _server("--max-step-tokens", "N", "Tokens in a step; by default 8192.", min=1)
    ] = None
    speculative_tokens: Annotated[
        int | None, _server("--speculative-tokens", "N", "Proposed for each step.", min=0)
    ] = None
    acceptance: Annotated[
        float | None, _server("--acceptance", "SHARE", "Of a proposed token, from 0 to 1.")
    ] = None
    draft: Annotated[Path | None, _server("--draft", "MODEL", "The model that proposes.")] = None
    ttft_target: Annotated[
        float | None, _server("--ttft-target", "SECONDS", "For the first token of 99 in 100.")
    ] = None
    tpot_target: Annotated[
        float | None, _server("--tpot-target", "SECONDS", "For each later token, likewise.")
    ] = None
    exact: Annotated[
        bool, _server("--exact", None, "Compile each size of step, and do not interpolate.")
    ] = False


def pairs(items: Sequence[str] | None, flag: str) -> dict[str, str]:
    """A model's names may hold '=', and so may a chip's values."""
    cut = str.partition if flag in ("--set", "--vary") else str.rpartition
    split = [cut(item, "=") for item in items or ()]
    for name, sign, value in split:
        if not (name and sign):
            raise typer.BadParameter(f"{name or value!r} is not NAME=VALUE.", param_hint=flag)
    return {name.strip(): value.strip() for name, _, value in split}


def tilings(items: Sequence[str] | None) -> dict[str, dict[str, Any]]:
    found = {}
    for item in items or ():
        layer, _, sizes = item.rpartition(":")
        if not layer:
            raise typer.BadParameter(f"{item!r} is not LAYER:ROLE=N,ROLE=N.", param_hint="--tile")
        found[layer] = {k: literal(v) for k, v in pairs(sizes.split(","), "--tile").items()}
    return found


def numbers(text: str, kind: Callable[[str], T], flag: str) -> tuple[T, ...]:
    try:
        return tuple(kind(item) for item in text.strip("[]() ").replace(",", " ").split())
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a list of numbers.", param_hint=flag) from None


def literal(text: str) -> object:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return {"true": True, "false": False}.get(text.strip().lower(), text.strip())


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Spread each parameter that is a dataclass of flags into options of the command."""
    parameters = []
    groups = {}
    for parameter in inspect.signature(command).parameters.values():
        if not (
            isinstance(parameter.annotation, type)
            and dataclasses.is_dataclass(parameter.annotation)
        ):
            parameters.append(parameter)
            continue
        groups[parameter.name] = parameter.annotation
        for own in inspect.signature(parameter.annotation).parameters.values():
            parameters.append(own.replace(name=f"{parameter.name}_{own.name}"))

    @functools.wraps(command, assigned=("__name__", "__doc__"))
    def spread(**values: Any) -> None:
        for name, group in groups.items():
            fields = (field.name for field in dataclasses.fields(group))
            values[name] = group(**{field: values.pop(f"{name}_{field}") for field in fields})
        command(**values)

    keyword_only = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    vars(spread)["__signature__"] = inspect.Signature(keyword_only)
    spread.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return spread
