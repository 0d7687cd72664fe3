"""The tensors of an ONNX file: inline, sparse, or in a file beside it."""

import math
import weakref
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from lite_mlu.frontends.raw import check_downloaded
from mlu_sim import limits
from mlu_sim.dtypes import Array
from mlu_sim.errors import Error

_WORTH_MAPPING = 1 << 20  # bytes
_MAPS = weakref.WeakValueDictionary[tuple[int, ...], Array]()


def read_tensor(tensor: TensorProto, source: str, folder: Path | None) -> Array:
    itemsize = helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    limits.check_tensor(f"In {source}, the tensor {tensor.name!r}", tensor.dims, itemsize)
    if tensor.data_location != TensorProto.EXTERNAL:
        return onnx.numpy_helper.to_array(tensor)
    where = {entry.key: entry.value for entry in tensor.external_data}
    if folder is None:
        raise Error(f"The tensor {tensor.name!r} is external data. Load the model by its path.")
    location = Path(where.get("location", ""))
    start = int(where.get("offset", 0))
    path = folder / location
    if location.is_absolute() or not _belongs(path, Path(source)):
        raise Error(f"{source} names external data outside its folder: {location}.")
    check_downloaded(path)
    length = int(where.get("length", math.prod(tensor.dims) * itemsize))
    if start < 0 or not 0 <= length <= path.stat().st_size - start:
        raise Error(f"{path} is cut short: the tensor {tensor.name!r} is missing from it.")
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    if length == math.prod(tensor.dims) * itemsize >= _WORTH_MAPPING:
        return _mapped(path)[start : start + length].view(dtype).reshape(tensor.dims)
    with path.open("rb") as file:
        file.seek(start)
        inline = TensorProto(
            dims=tensor.dims, data_type=tensor.data_type, raw_data=file.read(length)
        )
    return onnx.numpy_helper.to_array(inline)


def _mapped(path: Path) -> Array:
    """One map for all the tensors of a file, since each map holds a descriptor."""
    status = path.stat()
    key = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
    whole = _MAPS.get(key)
    if whole is None:
        whole = _MAPS[key] = np.memmap(path, np.uint8, "r")
    return np.asarray(whole)


def _belongs(data: Path, model: Path) -> bool:
    """A download cache links both files into one other folder, which also counts as the model's."""
    return any(
        data.resolve().is_relative_to(home)
        for home in (model.parent.resolve(), model.resolve().parent)
    )


def read_sparse(sparse: onnx.SparseTensorProto, source: str, folder: Path | None) -> Array:
    values, indices = (
        read_tensor(part, source, folder) for part in (sparse.values, sparse.indices)
    )
    limits.check_tensor(f"In {source}, a sparse tensor", sparse.dims, values.itemsize)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    flat = np.ravel_multi_index(tuple(indices.T), dense.shape) if indices.ndim == 2 else indices
    dense.ravel()[flat] = values
    return dense
