"""Writes an ONNX model, with its weights in a file beside it if one file cannot hold them."""

from collections.abc import Mapping
from pathlib import Path
from typing import IO, NamedTuple

import onnx
from onnx import external_data_helper, numpy_helper

from mlu_sim.dtypes import Array
from mlu_sim.files import replacing, weights_beside

MOST_INLINE_BYTES = 2**31 - 2**26  # a protobuf message holds 2 GiB, the operators included
_SMALL_BYTES = 1024  # shape inference reads small tensors, and only inline ones


class Unwritten(NamedTuple):
    """A model without its initializers, and those by name."""

    model: onnx.ModelProto
    weights: Mapping[str, Array]


def write_onnx(path: Path, parts: Unwritten) -> None:
    model, weights = parts
    with replacing(path) as file:
        if sum(array.nbytes for array in weights.values()) <= MOST_INLINE_BYTES:
            model.graph.initializer.extend(map(numpy_helper.from_array, weights.values(), weights))
        else:
            beside = weights_beside(path, ".data")
            with replacing(beside) as data:
                store_apart(parts, data, beside.name, _SMALL_BYTES)
        file.write(model.SerializeToString())


def store_apart(parts: Unwritten, data: IO[bytes], location: str, inline_bytes: int = 0) -> None:
    """Give the model its initializers. Those over `inline_bytes` go to `data`."""
    for name, array in parts.weights.items():
        tensor = numpy_helper.from_array(array, name)
        if len(raw := tensor.raw_data) > inline_bytes:
            external_data_helper.set_external_data(tensor, location, data.tell(), len(raw))
            tensor.ClearField("raw_data")
            data.write(raw)
        parts.model.graph.initializer.append(tensor)
