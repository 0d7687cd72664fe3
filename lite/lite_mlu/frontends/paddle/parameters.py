"""Paddle's parameter files: tensors one after another, without names."""

import math
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from lite_mlu.frontends.paddle.messages import DATA_TYPES, message_class
from mlu_sim.dtypes import Array
from mlu_sim.errors import Error
from mlu_sim.files import reading

_PICKLE = b"\x80"


class _Cursor:
    def __init__(self, data: bytes) -> None:
        self.rest = memoryview(data)

    def take(self, size: int) -> memoryview:
        if not 0 <= size <= len(self.rest):
            raise ValueError("it ends in the middle of a tensor.")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken

    def number(self, layout: str) -> int:
        return int(struct.unpack(layout, self.take(struct.calcsize(layout)))[0])

    def tensor(self) -> Array:
        version = self.number("<I")
        for _ in range(self.number("<Q")):  # levels of detail, which only sequences have
            self.take(self.number("<Q"))
        if version or self.number("<I"):
            raise ValueError("a tensor's version is not 0.")
        description = message_class("Tensor").FromString(bytes(self.take(self.number("<i"))))
        if description.data_type not in DATA_TYPES:
            raise ValueError(f"a tensor has the unknown data type {description.data_type}.")
        dtype = DATA_TYPES[description.data_type]
        shape = tuple(description.dims)
        data = self.take(math.prod(shape) * dtype.itemsize)
        return np.frombuffer(data, dtype).reshape(shape).copy()


def parse_parameters(data: bytes, names: Sequence[str], path: Path) -> dict[str, Array]:
    if data.startswith(_PICKLE):
        raise Error(checkpoint_advice(path))
    cursor = _Cursor(data)
    with reading(path, "this model's parameter file", ValueError, DecodeError):
        tensors = {name: cursor.tensor() for name in sorted(names)}
        if cursor.rest:
            raise ValueError(f"it holds more than the {len(names)} tensors that the program names.")
    return tensors


def checkpoint_advice(path: Path) -> str:
    return (
        f"{path} is a training checkpoint, which has weights but no program. Export an inference "
        "model with paddle.jit.save or your toolkit's export_model.py."
    )
