"""The tensors of an ONNX file: inline, sparse, or in a file beside it."""

import functools
import math
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper

from lite_mlu.frontends.weight_file import WeightFile
from mlu_bridges.graph.constants import Constant
from mlu_sim import limits
from mlu_sim.dtypes import Array, DType
from mlu_sim.errors import Error
from mlu_sim.isa.index import ceil_div

_WORTH_DEFERRING = 1 << 20  # bytes


class Tensors:
    """Those of one model. Without a `folder` it can have no external data."""

    def __init__(self, source: str = "the model", folder: Path | None = None) -> None:
        self._source = source
        self._folder = folder
        self._open = functools.cache(WeightFile)

    def array(self, tensor: TensorProto) -> Array:
        return self.constant(tensor).array()

    def constant(self, tensor: TensorProto) -> Constant:
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        name = f"In {self._source}, the tensor {tensor.name!r}"
        limits.check_tensor(name, tensor.dims, dtype.itemsize)
        if tensor.data_location != TensorProto.EXTERNAL:
            return Constant.stored(onnx.numpy_helper.to_array(tensor))
        where: dict[str, str] = {entry.key: entry.value for entry in tensor.external_data}
        file = self._file(tensor.name, Path(where.get("location", "")))
        size = math.prod(tensor.dims)
        start = int(where.get("offset", 0))
        length = int(where["length"]) if "length" in where else ceil_div(size * _bits_of(dtype), 8)
        if start < 0 or not 0 <= length <= file.size - start:
            raise Error(f"{file.path} is cut short: the tensor {tensor.name!r} is missing from it.")
        if length == size * dtype.itemsize >= _WORTH_DEFERRING:
            return file.constant(start, dtype, tuple(tensor.dims))
        data = file.read(start, length).tobytes()
        inline = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
        return Constant.stored(onnx.numpy_helper.to_array(inline))

    def dense(self, sparse: onnx.SparseTensorProto) -> Array:
        values, indices = self.array(sparse.values), self.array(sparse.indices)
        limits.check_tensor(f"In {self._source}, a sparse tensor", sparse.dims, values.itemsize)
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        flat = np.ravel_multi_index(tuple(indices.T), dense.shape) if indices.ndim == 2 else indices
        dense.ravel()[flat] = values
        return dense

    def _file(self, tensor: str, location: Path) -> WeightFile:
        if self._folder is None:
            raise Error(f"The tensor {tensor!r} is external data. Load the model by its path.")
        path = self._folder / location
        if location.is_absolute() or not _belongs(path, Path(self._source)):
            raise Error(f"{self._source} names external data outside its folder: {location}.")
        return self._open(path)


def _bits_of(dtype: DType) -> int:
    """ONNX packs the types that are narrower than a byte."""
    if dtype.type.__module__ == "numpy":
        return dtype.itemsize * 8
    info = ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo
    return int(info(dtype).bits)


def _belongs(data: Path, model: Path) -> bool:
    """A download cache links each file to a blob. Where the model's lies, its data's may too."""
    homes = [model.parent.resolve(), model.resolve().parent]
    if model.is_symlink():
        homes += [folder for folder in model.resolve().parents if folder.name == "blobs"][:1]
    return any(map(data.resolve().is_relative_to, homes))
