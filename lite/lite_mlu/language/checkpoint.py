"""The tensors of a checkpoint. Each stays in its file until a run needs it."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from lite_mlu.frontends.weight_file import WeightFile
from mlu_bridges.graph.constants import Constant
from mlu_sim.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType, Shape
from mlu_sim.errors import Error
from mlu_sim.files import read_text, reading

WEIGHTS_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_TYPES = {"F32": FLOAT32, "F16": FLOAT16, "BF16": BFLOAT16}
_DAMAGE = safetensors.SafetensorError, ValueError, KeyError, TypeError, AttributeError
_LENGTH_BYTES = 8  # with which a file starts: the length of its header
_BASE_PREFIX = "model."  # which a checkpoint of the model without its head lacks


class Checkpoint:
    def __init__(self, folder: Path, assumed: DType) -> None:
        """Without any files, the weights are taken to have the `assumed` type."""
        self._folder = folder
        self._assumed = assumed
        shards = _shards(folder)
        self.has_weights = bool(shards)
        self._stored = {name: constant for path in shards for name, constant in _listed(path)}
        self._used: dict[str, Constant] = {}

    def tensor(self, name: str, shape: Shape, or_else: str | None = None) -> Constant:
        """`or_else` is the tensor to which it is tied. One that is stored itself is not tied."""
        if not self.has_weights:
            return Constant.stored(np.broadcast_to(np.zeros((), self._assumed), shape))
        wanted = filter(None, (name, or_else))
        spellings = (own for each in wanted for own in (each, each.removeprefix(_BASE_PREFIX)))
        found = next((own for own in spellings if own in self._stored), None)
        if found is None:
            raise Error(f"The checkpoint in {self._folder} has no tensor of floats {name!r}.")
        if self._stored[found].shape != shape:
            raise Error(
                f"In {self._folder}, {found!r} has the shape {list(self._stored[found].shape)}, "
                f"and the configuration gives {list(shape)}."
            )
        return self._used.setdefault(found, self._stored[found])

    def files(self) -> dict[str, bytes]:
        arrays = {name: np.ascontiguousarray(own.array()) for name, own in self._used.items()}
        return {WEIGHTS_FILE: safetensors.numpy.save(arrays)} if arrays else {}


def _listed(path: Path) -> Iterator[tuple[str, Constant]]:
    """The library checks the file, but does not say where each tensor lies."""
    file = WeightFile(path)
    with reading(path, "safetensors", *_DAMAGE), safetensors.safe_open(path, "numpy") as checked:
        length = int.from_bytes(file.read(0, _LENGTH_BYTES).tobytes(), "little")
        header = json.loads(file.read(_LENGTH_BYTES, length).tobytes())
        for name in list(checked.keys()):
            entry = header[name]
            if entry["dtype"] in _TYPES:
                start = _LENGTH_BYTES + length + entry["data_offsets"][0]
                yield name, file.constant(start, _TYPES[entry["dtype"]], tuple(entry["shape"]))


def _shards(folder: Path) -> list[Path]:
    index = folder / _INDEX_FILE
    if (folder / WEIGHTS_FILE).exists():
        return [folder / WEIGHTS_FILE]
    if not index.exists():
        return []
    with reading(index, "an index of safetensors", *_DAMAGE):
        names = sorted(set(json.loads(read_text(index))["weight_map"].values()))
        if outside := [name for name in names if Path(name).name != name]:
            raise Error(f"{index} names a file outside its folder: {outside[0]}.")
    shards = [folder / name for name in names]
    # A download of the JSON files alone brings the index too.
    return shards if any(path.exists() for path in shards) else []
