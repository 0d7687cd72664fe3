"""Paddle-Lite's predictors and their tensors."""

import importlib.metadata
import math
from collections.abc import Sequence
from functools import partialmethod
from typing import Any, overload

import numpy as np

from lite_mlu.frontends.archive import NAIVE_BUFFER
from lite_mlu.model import Model
from lite_mlu.paddlelite.config import Config, CxxConfig, MobileConfig
from lite_mlu.paddlelite.places import (
    PrecisionType,
    TargetType,
)
from lite_mlu.reports.report import Report
from mlu_sim.dtypes import Array
from mlu_sim.errors import Error
from mlu_sim.isa.notation import lookup


class Tensor:
    def __init__(self, name: str) -> None:
        self._name = name
        self._shape: tuple[int, ...] = ()
        self._array: Array | None = None

    def resize(self, shape: Sequence[int]) -> None:
        self._shape = tuple(shape)

    def shape(self) -> list[int]:
        return list(self._shape)

    def from_numpy(self, array: Array, place: TargetType = TargetType.Host) -> None:
        self._array = np.array(array)
        self._shape = self._array.shape

    def numpy(self) -> Array:
        if self._array is None:
            raise Error(f"The tensor {self._name!r} has no data yet.")
        if self._array.size != math.prod(self._shape):
            raise Error(
                f"The tensor {self._name!r} has {self._array.size} values "
                f"and the shape {self.shape()}."
            )
        return self._array.reshape(self._shape)

    def target(self) -> TargetType:
        return TargetType.Host

    def precision(self) -> PrecisionType:
        name = self._array.dtype.name if self._array is not None else ""
        return PrecisionType.__members__.get(name.replace("float", "fp").upper(), PrecisionType.Unk)

    def _set_data(
        self, dtype: str, data: Sequence[float], type: TargetType = TargetType.Host
    ) -> None:
        self._array = np.array(data, dtype)

    def _data(self, dtype: str) -> list[Any]:
        return list(self.numpy().astype(dtype).ravel().tolist())

    set_float_data = partialmethod(_set_data, "float32")
    float_data = partialmethod(_data, "float32")
    set_int8_data, int8_data = partialmethod(_set_data, "int8"), partialmethod(_data, "int8")
    set_uint8_data, uint8_data = partialmethod(_set_data, "uint8"), partialmethod(_data, "uint8")
    set_int32_data, int32_data = partialmethod(_set_data, "int32"), partialmethod(_data, "int32")
    set_int64_data, int64_data = partialmethod(_set_data, "int64"), partialmethod(_data, "int64")


class LightPredictor:
    """`model` and `report`, that of the latest run, are lite-mlu's additions."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.report: Report | None = None
        self._inputs = {spec.name: Tensor(spec.name) for spec in model.inputs}
        self._outputs = {name: Tensor(name) for name in model.output_names}

    def get_input_names(self) -> list[str]:
        return list(self._inputs)

    def get_output_names(self) -> list[str]:
        return list(self._outputs)

    def get_input(self, index: int) -> Tensor:
        return _at(self._inputs, index, "inputs")

    def get_output(self, index: int) -> Tensor:
        return _at(self._outputs, index, "outputs")

    def get_input_by_name(self, name: str) -> Tensor:
        return lookup(name, self._inputs, "input")

    def get_output_by_name(self, name: str) -> Tensor:
        return lookup(name, self._outputs, "output")

    def get_version(self) -> str:
        return f"lite-mlu {importlib.metadata.version('lite-mlu')}"

    def run(self) -> None:
        result = self.model.run({name: tensor.numpy() for name, tensor in self._inputs.items()})
        for name, array in result.outputs.items():
            self._outputs[name].from_numpy(array)
        self.report = result.report


class CxxPredictor(LightPredictor):
    def save_optimized_model(self, path: str) -> None:
        """Paddle-Lite adds the suffix too. The file is a .lmlu, which only lite-mlu reads."""
        self.model.save(f"{path}{NAIVE_BUFFER}")


def _at(tensors: dict[str, Tensor], index: int, kind: str) -> Tensor:
    if not 0 <= index < len(tensors):
        raise Error(f"The model has {len(tensors)} {kind}, so there is none at index {index}.")
    return list(tensors.values())[index]


@overload
def create_paddle_predictor(config: CxxConfig) -> CxxPredictor: ...
@overload
def create_paddle_predictor(config: MobileConfig) -> LightPredictor: ...
def create_paddle_predictor(config: Config) -> LightPredictor:
    kind = CxxPredictor if isinstance(config, CxxConfig) else LightPredictor
    return kind(config.load())
