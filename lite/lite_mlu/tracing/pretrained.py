"""A Hugging Face folder of any architecture that transformers itself has.

Its export is kept in the cache without the weights, which are read from the folder's own files.
"""

import contextlib
import hashlib
import importlib.metadata
import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from lite_mlu.frontends.onnx_format import with_weights
from lite_mlu.frontends.raw import read_bytes
from lite_mlu.language.folder import CONFIG_FILE, read_json
from lite_mlu.language.weights.checkpoint import Tensor, listed_in, shards_in
from lite_mlu.network import Network
from lite_mlu.tracing.examples import examples_for
from lite_mlu.tracing.export import Export, export_module
from lite_mlu.tracing.needs import ADVICE, imported
from mlu_bridges.graph.constants import Constant
from mlu_sim.cache import code_digest, keep, recall
from mlu_sim.dtypes import Array
from mlu_sim.errors import Error

PREPROCESSOR_FILE = "preprocessor_config.json"
_PACKAGES = "torch", "transformers", "onnxscript"
_log = logging.getLogger(__name__)


def read_pretrained(folder: Path, reads_tensors: bool = True) -> Network:
    shards = shards_in(folder) if reads_tensors else []
    stored = {name: tensor for path in shards for name, tensor in listed_in(path)}
    name = f"export-{_identity(folder, shards)}"
    content = recall(name)
    if content is None:
        _log.info("Exporting %s with PyTorch", folder)
        try:
            content = _without_stored(_export(folder, bool(shards)), stored)
        except Error as fault:
            raise Error(f"{folder / CONFIG_FILE}: {fault}") from fault.__cause__
        keep(name, content)
    proto = onnx.ModelProto.FromString(content)
    places, shapes = json.loads(proto.doc_string)
    weights = {name: place and _constant(stored[place]) for name, place in places.items()}
    network = with_weights(proto, weights, str(folder))
    one_item = {name: (1, *shape[1:]) for name, shape in shapes.items()}
    network = replace(network, example_shapes=one_item)
    config = {CONFIG_FILE: read_bytes(folder / CONFIG_FILE)}
    return network if shards else replace(network, has_weights=False, files=lambda: config)


def _constant(tensor: Tensor) -> Constant:
    return Constant.deferred(*tensor)


def _identity(folder: Path, shards: list[Path]) -> str:
    try:
        versions = list(map(importlib.metadata.version, _PACKAGES))
    except importlib.metadata.PackageNotFoundError:
        config = read_json(folder / CONFIG_FILE)
        kind, names = config.get("model_type"), config.get("architectures")
        raise Error(
            f"{folder / CONFIG_FILE}: No built-in family has the model_type {kind!r} and the "
            f"architectures {names}, so it is read through transformers: {ADVICE}"
        ) from None
    files = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in shards]
    settings = read_json(folder / CONFIG_FILE), _preprocessor(folder)
    described = repr((versions, files, settings, code_digest("lite_mlu.tracing")))
    return hashlib.sha256(described.encode()).hexdigest()


def _preprocessor(folder: Path) -> dict[str, Any]:
    path = folder / PREPROCESSOR_FILE
    return read_json(path) if path.exists() else {}


def _export(folder: Path, has_weights: bool) -> Export:
    module = _module(folder, has_weights)
    *likelier, last = examples_for(module, _preprocessor(folder))

    def exported(examples: Mapping[str, Any]) -> Export:
        return export_module(module, {name: x.to(module.device) for name, x in examples.items()})

    for examples in likelier:
        with contextlib.suppress(Error):
            return exported(examples)
    return exported(last)


def _module(folder: Path, has_weights: bool) -> Any:
    torch, transformers = imported("torch"), imported("transformers")
    given = read_json(folder / CONFIG_FILE)
    kind = given.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise Error(
            f"Neither lite-mlu nor transformers {transformers.__version__} knows its model_type "
            f"{kind!r}, and code from a folder is never run."
        )
    if given.get("quantization_config"):
        raise Error(f"A quantization_config is not read for the model_type {kind!r}.")
    with _loading(transformers):
        config = transformers.CONFIG_MAPPING[kind].from_dict(given)
        names = config.architectures or [transformers.MODEL_MAPPING[type(config)].__name__]
        architecture = getattr(transformers, names[0])
        if not has_weights:
            with torch.device("meta"):
                return architecture(config).to(config.dtype or torch.float32)
        module, found = architecture.from_pretrained(
            folder,
            config=config,
            use_safetensors=True,
            local_files_only=True,
            output_loading_info=True,
        )
    for name in sorted(found["missing_keys"]):
        # Transformers has drawn it at random. Only training reads what stands in for masked input.
        if "mask" not in name.rpartition(".")[2]:
            raise Error(f"The checkpoint has no tensor {name!r}.")
    return module


@contextlib.contextmanager
def _loading(transformers: Any) -> Iterator[None]:
    had_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except Exception as fault:  # each architecture checks its settings in its own way
        raise Error(f"Transformers cannot load it: {fault}") from fault
    finally:
        if had_bars:
            transformers.logging.enable_progress_bar()


def _without_stored(export: Export, stored: Mapping[str, Tensor]) -> bytes:
    """Transformers renames tensors as it loads them, so the folder's are found by their values."""
    by_content = {_fingerprint(tensor.read()): name for name, tensor in stored.items()}
    places: dict[str, str | None] = {}
    graph = export.proto.graph
    for name, array in export.weights.items():
        place = None if array is None else by_content.get(_fingerprint(array))
        if array is None or place:
            places[name] = place
        else:
            graph.initializer.append(onnx.numpy_helper.from_array(array, name))
            graph.input.remove(next(info for info in graph.input if info.name == name))
    export.proto.doc_string = json.dumps([places, export.shapes])
    return bytes(export.proto.SerializeToString())


def _fingerprint(array: Array) -> tuple[object, ...]:
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
