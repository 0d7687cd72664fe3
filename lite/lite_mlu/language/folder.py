"""A Hugging Face folder of a decoder: its config.json, with or without safetensors."""

import functools
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from lite_mlu.frontends.raw import read_bytes
from lite_mlu.language.registry import families
from lite_mlu.language.weights.checkpoint import Checkpoint
from lite_mlu.language.weights.quantized import read_quantization
from lite_mlu.language.writer import Writer
from lite_mlu.network import Network
from mlu_sim.dtypes import STORED, DType
from mlu_sim.errors import Error
from mlu_sim.files import read_text, reading

CONFIG_FILE = "config.json"


def is_of_a_family(folder: Path) -> bool:
    """Whether it holds a decoder that lite-mlu puts together itself."""
    given = read_json(folder / CONFIG_FILE)
    kind, names = given.get("model_type"), given.get("architectures")
    names = names if isinstance(names, list) else []
    is_decoder = all(str(name).endswith(("ForCausalLM", "Model")) for name in names)
    return isinstance(kind, str) and kind in families() and is_decoder


def read_folder(folder: Path, reads_tensors: bool = True) -> Network:
    """In the type that its configuration names. `in_floats` gives it in another."""
    path = folder / CONFIG_FILE
    given = read_json(path)
    try:
        settings = families()[given["model_type"]].read(given)
        model, quantization = settings.model(), settings.quantization
    except Error as fault:
        raise Error(f"{path}: {fault}") from None
    checkpoint = Checkpoint(folder, STORED[settings.dtype], reads_tensors)
    config = {CONFIG_FILE: read_bytes(path)}

    @functools.cache
    def in_floats(dtype: DType) -> Network:
        writer = Writer(checkpoint, dtype, quantization)
        model.write(writer)
        network = writer.network(str(folder), lambda: config | checkpoint.files())
        return replace(network, restarts_after=model.restarts_after)

    network = in_floats(STORED[settings.dtype])
    return replace(network, in_floats=in_floats, outline=lambda: config | checkpoint.outline())


def drop_unknown_settings(path: Path) -> None:
    given = read_json(path)
    unknown = families()[given["model_type"]].unknown_keys(given)
    try:
        read_quantization(dict(given.get("quantization_config") or {}))
    except Error:
        unknown.append("quantization_config")
    path.write_text(json.dumps({key: given[key] for key in given if key not in unknown}))


def read_json(path: Path) -> dict[str, Any]:
    with reading(path, "a model's configuration", ValueError, TypeError):
        return dict(json.loads(read_text(path)))
