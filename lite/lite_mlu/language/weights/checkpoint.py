"""The tensors of a checkpoint. Each stays in its file until a run needs it."""

import functools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from lite_mlu.frontends.weight_file import WeightFile
from mlu_bridges.graph.constants import Constant
from mlu_sim.dtypes import (
    BFLOAT16,
    E4M3,
    FLOAT16,
    FLOAT32,
    FLOATS,
    INT32,
    INT64,
    UINT8,
    Array,
    DType,
    Shape,
    zeros,
)
from mlu_sim.errors import Error
from mlu_sim.files import read_text, reading

WEIGHTS_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_OUTLINE_FILE = "tensor_types.json"  # which a sweep gives its workers in the place of the weights
_TYPES = {
    "F32": FLOAT32,
    "F16": FLOAT16,
    "BF16": BFLOAT16,
    "F8_E4M3": E4M3,
    "U8": UINT8,
    "I32": INT32,
    "I64": INT64,
}
_DAMAGE = safetensors.SafetensorError, ValueError, KeyError, TypeError, AttributeError
_LENGTH_BYTES = 8  # with which a file starts: the length of its header
# These depend on which class has saved the model.
_PREFIXES = re.compile(r"^((model|transformer|language_model)\.)*")


class Tensor(NamedTuple):
    dtype: DType
    shape: Shape
    read: Callable[[], Array]


class Checkpoint:
    def __init__(self, folder: Path, assumed: DType, reads_tensors: bool = True) -> None:
        """Without any files, the weights are taken to have the `assumed` type."""
        self._folder = folder
        self.assumed = assumed
        shards = shards_in(folder) if reads_tensors else []
        self.has_weights = bool(shards)
        listed = [own for path in shards for own in listed_in(path)] or _outlined(folder)
        self._stored = {_PREFIXES.sub("", name): (name, tensor) for name, tensor in listed}
        self._used: dict[str, Tensor] = {}
        self._floats: dict[str, Constant] = {}

    @property
    def lists_tensors(self) -> bool:
        return bool(self._stored)

    def find(self, name: str) -> Tensor | None:
        found = self._stored.get(_PREFIXES.sub("", name))
        return found and found[1]

    def tensor(self, name: str, shape: Shape, dtypes: tuple[DType, ...] = FLOATS) -> Tensor:
        own, found = self._stored.get(_PREFIXES.sub("", name), (name, None))
        if found is None or found.dtype not in dtypes:
            kind = "floats" if dtypes == FLOATS else dtypes[0]
            raise Error(f"The checkpoint in {self._folder} has no tensor of {kind} {name!r}.")
        if found.shape != shape:
            raise Error(
                f"In {self._folder}, {own!r} has the shape {list(found.shape)}, "
                f"and the configuration gives {list(shape)}."
            )
        self._used[own] = found
        return found

    def floats(self, name: str, shape: Shape, or_else: str | None = None) -> Constant:
        """`or_else` is the tensor to which it is tied. One that is stored itself is not tied."""
        if not self.lists_tensors:
            return Constant.stored(zeros(self.assumed, shape))
        name = or_else if or_else and not self.find(name) and self.find(or_else) else name
        dtype, _, read = self.tensor(name, shape)
        return self._floats.setdefault(name, self.constant(dtype, shape, read, is_kept=True))

    def constant(
        self, dtype: DType, shape: Shape, read: Callable[[], Array], is_kept: bool = False
    ) -> Constant:
        """Unless it `is_kept`, only what is made of it stays in memory."""
        if not self.has_weights:
            return Constant.stored(zeros(dtype, shape))
        if is_kept:
            return Constant.deferred(dtype, shape, read)
        return Constant(dtype, shape, (Constant.stored(np.zeros(0)), lambda _: read()))

    def files(self) -> dict[str, bytes]:
        arrays = {name: own.read() for name, own in self._used.items() if self.has_weights}
        return {WEIGHTS_FILE: safetensors.numpy.save(arrays)} if arrays else {}

    def outline(self) -> dict[str, bytes]:
        names = {dtype: name for name, dtype in _TYPES.items()}
        listed = {name: [names[own.dtype], own.shape] for name, own in self._used.items()}
        return {_OUTLINE_FILE: json.dumps(listed).encode()}


def listed_in(path: Path) -> Iterator[tuple[str, Tensor]]:
    """The library checks the file, but does not say where each tensor lies."""
    file = WeightFile(path)
    with reading(path, "safetensors", *_DAMAGE), safetensors.safe_open(path, "numpy") as checked:
        length = int.from_bytes(file.read(0, _LENGTH_BYTES).tobytes(), "little")
        header = json.loads(file.read(_LENGTH_BYTES, length).tobytes())
        for name in list(checked.keys()):
            entry = header[name]
            if entry["dtype"] in _TYPES:
                start = _LENGTH_BYTES + length + entry["data_offsets"][0]
                form = _TYPES[entry["dtype"]], tuple(entry["shape"])
                yield name, Tensor(*form, functools.partial(file.array, start, *form))


def _outlined(folder: Path) -> list[tuple[str, Tensor]]:
    path = folder / _OUTLINE_FILE
    if not path.exists():
        return []
    with reading(path, "a list of tensors", *_DAMAGE):
        listed = json.loads(read_text(path)).items()
        forms = ((name, (_TYPES[dtype], tuple(shape))) for name, (dtype, shape) in listed)
        return [(name, Tensor(*form, functools.partial(zeros, *form))) for name, form in forms]


def shards_in(folder: Path) -> list[Path]:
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
