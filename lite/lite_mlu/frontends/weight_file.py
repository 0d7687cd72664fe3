"""A file whose weights are read when they are first needed, as they were when it was opened."""

import functools
import math
import os
import time
import weakref
from pathlib import Path

import numpy as np

from lite_mlu.frontends.raw import check_downloaded
from mlu_bridges.graph.constants import Constant
from mlu_sim.dtypes import UINT8, Array, DType, Shape
from mlu_sim.errors import Error
from mlu_sim.files import reading

_TICK_SECONDS = 0.01  # of the clock that stamps files


class WeightFile:
    """It stays open, so it can be replaced or deleted. If it is written over, reads are refused."""

    def __init__(self, path: Path) -> None:
        check_downloaded(path)
        self.path = path
        with reading(path, "a model"):
            self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.size, modified = self._stamp = self._present_stamp()
        if 0 <= time.time_ns() - modified < _TICK_SECONDS * 1e9:
            time.sleep(_TICK_SECONDS)  # a write within the same tick would leave no trace

    def _present_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def read(self, start: int, length: int) -> Array:
        """Those bytes. They are copied, since a map would show later writes."""
        data = np.empty(length, UINT8)
        filled = 0
        with reading(self.path, "a model"):
            while count := os.preadv(self._descriptor, [data[filled:].data], start + filled):
                filled += count
        if self._present_stamp() != self._stamp:
            raise Error(f"{self.path} has changed since the model was loaded. Load it again.")
        if filled < length:
            raise Error(f"{self.path} is cut short.")
        return data

    def constant(self, start: int, dtype: DType, shape: Shape) -> Constant:
        return Constant.deferred(dtype, shape, functools.partial(self.array, start, dtype, shape))

    def array(self, start: int, dtype: DType, shape: Shape) -> Array:
        return self.read(start, math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)
