"""`lite_mlu.load`."""

import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import onnx

from lite_mlu.data.batches import stream_feeds
from lite_mlu.data.images import ImageFormat
from lite_mlu.expansions import expansion_of
from lite_mlu.frontends import archive, pytorch
from lite_mlu.frontends.host_rules import read_host_rules, unmatched
from lite_mlu.frontends.onnx_format import from_proto
from lite_mlu.frontends.scale_table import read_scales
from lite_mlu.host.runner import can_run
from lite_mlu.language import hub
from lite_mlu.model import Model
from lite_mlu.network import Network
from lite_mlu.network.ir import all_operators
from lite_mlu.network.options import ImageInput, Options
from lite_mlu.quantization.calibration import DEFAULT_METHOD, calibrate
from lite_mlu.reading import read_archive, read_configured, read_model
from lite_mlu.tracing.export import export_module, export_program
from mlu_bridges.registry import converters
from mlu_sim.chip import DEFAULT_CHIP, Chip, load_chip
from mlu_sim.dtypes import Shape
from mlu_sim.errors import Error, suggestion

PathLike: TypeAlias = str | os.PathLike[str]


class TorchModule(Protocol):
    training: bool


class TorchProgram(Protocol):
    @property
    def graph_signature(self) -> object: ...


def load(
    model: PathLike | onnx.ModelProto | TorchModule | TorchProgram,
    chip: PathLike | Chip | None = None,
    overrides: Mapping[str, object] | None = None,
    precision: str | None = None,
    calibration: Iterable[Mapping[str, Any]] | PathLike | None = None,
    *,
    calibration_method: str | None = None,
    calibration_images: ImageFormat | None = None,
    scales: PathLike | None = None,
    layer_precision: Mapping[str, str] | None = None,
    per_channel: bool | None = None,
    partition_config: PathLike | None = None,
    min_subgraph_size: int | None = None,
    image_input: ImageInput | None = None,
    grouping: bool | None = None,
    without: Iterable[str] | None = None,
    weights: str | None = None,
    cache: str | None = None,
    sparsity: str | None = None,
    per_token: bool | None = None,
    expert_skew: float | None = None,
    tensor_parallel: int | None = None,
    pipeline_parallel: int | None = None,
    expert_parallel: bool | None = None,
    tilings: Mapping[str, Mapping[str, int]] | None = None,
    narrow_activations: bool | None = None,
    example_inputs: object = None,
    dynamic_shapes: object = None,
) -> Model:
    """Read a model for a chip. docs/api.md describes the options.

    An option that is None takes its default, or for a .lmlu file the value that was saved.
    """
    traced = None
    if pytorch.is_module(model):
        traced = export_module(model, example_inputs, dynamic_shapes).network()
    elif example_inputs is not None or dynamic_shapes is not None:
        raise Error(
            "example_inputs is for a PyTorch module, as is dynamic_shapes. "
            "Give other models' shapes to `estimate`."
        )
    network, saved, shapes = read_with_options(traced or model)
    chosen = {
        "chip": load_chip(chip or saved.chip, overrides),
        "precision": precision,
        **(read_scales(Path(scales))._asdict() if scales else {}),
        "narrow_activations": narrow_activations,
        "layer_precision": layer_precision,
        "per_channel": per_channel,
        "host_rules": read_host_rules(partition_config) or None,
        "min_subgraph_size": min_subgraph_size,
        "image_input": image_input,
        "grouping": grouping,
        "without": (without,) if isinstance(without, str) else without,
        "weights": weights,
        "cache": cache,
        "sparsity": sparsity,
        "per_token": per_token,
        "expert_skew": expert_skew,
        "tensor_parallel": tensor_parallel,
        "pipeline_parallel": pipeline_parallel,
        "expert_parallel": expert_parallel,
        "tilings": tilings,
    }
    options = saved.changed(**{key: value for key, value in chosen.items() if value is not None})
    loaded = from_network(network, options, shapes)
    if calibration is not None:
        loaded = loaded.runnable
        if isinstance(calibration, str | os.PathLike):
            calibration = stream_feeds(Path(calibration), loaded.network.inputs, calibration_images)
        table = calibrate(loaded, calibration, calibration_method or DEFAULT_METHOD)
        loaded = loaded.with_options(**table._asdict())
        if loaded.lacks_scales:  # it has no product to round
            loaded = loaded.with_options(precision="model", layer_precision={})
    return loaded


def read_with_options(model: object) -> tuple[Network, Options, dict[str, Shape]]:
    if isinstance(model, Network):
        network = model
    elif isinstance(model, onnx.ModelProto):
        network = from_proto(model)
    elif pytorch.is_program(model):
        network = export_program(model).network()
    elif not isinstance(model, str | os.PathLike):
        raise Error(
            "A model is a path, an onnx.ModelProto or a PyTorch module, "
            f"not {type(model).__name__}."
        )
    elif archive.is_archive(Path(model)):
        return read_archive(Path(model))
    elif name := hub.name_in(model):
        network = hub.read_from_hub(name, read_configured)
    else:
        network = read_model(Path(model))
    return network, Options(chip=load_chip(DEFAULT_CHIP)), {}


def from_network(
    network: Network, options: Options, shapes: Mapping[str, Shape] | None = None
) -> Model:
    """Check that every operator is known, and that the options name things that exist."""
    operators = list(all_operators(network.operators))
    unknown = {
        op.type
        for op in operators
        if not (op.kind in converters() or expansion_of(op.kind) or can_run(op.kind, op.version))
    }
    if unknown:
        listed = ", ".join(sorted(unknown))
        raise Error(f"{network.source} has operators that lite-mlu does not know: {listed}.")
    layers = [op.name for op in operators]
    named = {
        *options.layer_precision,
        *options.wide_layers,
        *options.token_layers,
        *(entry.layer for entry in options.scales),
    }
    for name in sorted(named - set(layers)):
        raise Error(f"The model has no layer {name!r}. {suggestion(name, layers)}")
    for line in unmatched(options.host_rules, operators):
        warnings.warn(f"The partition config's line {line!r} matches no operator.", stacklevel=3)
    return Model(network, options, shapes)
