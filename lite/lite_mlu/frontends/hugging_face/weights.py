"""The tensors of a checkpoint. Each stays in its file until a run needs it."""

import functools
import json
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from lite_mlu.frontends.raw import check_downloaded
from mlu_bridges.graph.constants import Constant
from mlu_sim.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, DType, Shape
from mlu_sim.errors import Error
from mlu_sim.files import read_text, reading

WEIGHTS_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_TYPES = {"F32": FLOAT32, "F16": FLOAT16, "BF16": BFLOAT16}
_DAMAGE = safetensors.SafetensorError, ValueError, KeyError, TypeError, AttributeError


class Checkpoint:
    def __init__(self, folder: Path, assumed: DType) -> None:
        """Without any files, the weights are taken to have the `assumed` type."""
        self._folder = folder
        self._assumed = assumed
        self._stored: dict[str, Constant] = {}
        self._used: dict[str, Constant] = {}
        shards = _shards(folder)
        self.has_weights = bool(shards)
        for path in shards:
            self._list(path)

    def _list(self, path: Path) -> None:
        check_downloaded(path)
        with reading(path, "safetensors", *_DAMAGE), safetensors.safe_open(path, "numpy") as file:
            for name in list(file.keys()):
                entry = file.get_slice(name)
                if entry.get_dtype() in _TYPES:
                    dtype, shape = _TYPES[entry.get_dtype()], tuple(entry.get_shape())
                    read = functools.partial(_read, path.absolute(), name, dtype, shape)
                    self._stored[name] = Constant.deferred(dtype, shape, read)

    def tensor(self, name: str, shape: Shape) -> Constant:
        if not self.has_weights:
            zeros = np.broadcast_to(np.zeros((), self._assumed), shape)
            return Constant.stored(zeros)
        if name not in self._stored:
            raise Error(f"The checkpoint in {self._folder} has no tensor of floats {name!r}.")
        if self._stored[name].shape != shape:
            raise Error(
                f"In {self._folder}, {name!r} has the shape {list(self._stored[name].shape)}, "
                f"and the configuration gives {list(shape)}."
            )
        return self._used.setdefault(name, self._stored[name])

    def files(self) -> dict[str, bytes]:
        arrays = {name: constant.array() for name, constant in self._used.items()}
        return {WEIGHTS_FILE: safetensors.numpy.save(arrays)} if arrays else {}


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


def _read(path: Path, name: str, dtype: DType, shape: Shape) -> Array:
    with reading(path, "safetensors", *_DAMAGE), safetensors.safe_open(path, "numpy") as file:
        array: Array = file.get_tensor(name)
    if (array.dtype, array.shape) != (dtype, shape):
        raise Error(f"{path} has changed since the model was loaded.")
    return array
