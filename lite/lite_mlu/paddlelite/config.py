"""Paddle-Lite's settings, as lite-mlu's options."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lite_mlu.frontends.host_rules import parse_host_rules, read_host_rules
from lite_mlu.frontends.paddle.files import read_paddle
from lite_mlu.loading import from_network, read_with_options
from lite_mlu.model import Model
from lite_mlu.network.options import HostRule, ImageInput, Options
from lite_mlu.paddlelite.places import (
    DataLayoutType,
    MLUCoreVersion,
    Place,
    PowerMode,
    PrecisionType,
    TargetType,
)
from mlu_sim.chip import DEFAULT_CHIP, Chip, load_chip
from mlu_sim.errors import Error
from mlu_sim.formats import FORMATS


class Config:
    """What both kinds of config have."""

    def __init__(self) -> None:
        self._model_dir = self._model_file = self._param_file = self._partition_path = ""
        self._partition_rules: tuple[HostRule, ...] = ()
        self._chip: str | None = None
        self._cores: int | None = None
        self._half = self._first_conv = False
        self._image: dict[str, Any] = {}
        self._threads = 1
        self._power_mode = PowerMode.LITE_POWER_NO_BIND
        self._devices: list[str] = []
        self._properties = self._cache_dir = ""

    def set_model_dir(self, path: str) -> None:
        self._model_dir = path

    def model_dir(self) -> str:
        return self._model_dir

    def set_threads(self, count: int) -> None:
        self._threads = count

    def threads(self) -> int:
        return self._threads

    def set_power_mode(self, mode: PowerMode) -> None:
        self._power_mode = mode

    def power_mode(self) -> PowerMode:
        return self._power_mode

    def set_mlu_core_version(self, version: MLUCoreVersion) -> None:
        self._chip = version.value

    def set_mlu_core_number(self, count: int) -> None:
        self._cores = count

    def set_mlu_input_layout(self, layout: DataLayoutType) -> None:
        self._image["layout"] = layout.name

    def set_mlu_use_first_conv(self, use: bool) -> None:
        self._first_conv = use

    def set_mlu_first_conv_mean(self, mean: Sequence[float]) -> None:
        self._image["mean"] = mean

    def set_mlu_first_conv_std(self, std: Sequence[float]) -> None:
        self._image["std"] = std

    def set_mlu_firstconv_param(self, mean: Sequence[float], std: Sequence[float]) -> None:
        self._first_conv = True
        self._image |= {"mean": mean, "std": std}

    def set_nnadapter_device_names(self, names: Sequence[str]) -> None:
        self._devices = list(names)

    def nnadapter_device_names(self) -> list[str]:
        return self._devices

    def set_nnadapter_context_properties(self, properties: str) -> None:
        self._properties = properties

    def nnadapter_context_properties(self) -> str:
        return self._properties

    def set_nnadapter_model_cache_dir(self, path: str) -> None:
        self._cache_dir = path

    def nnadapter_model_cache_dir(self) -> str:
        return self._cache_dir

    def set_nnadapter_subgraph_partition_config_path(self, path: str) -> None:
        self._partition_path = path

    def set_nnadapter_subgraph_partition_config_buffer(self, text: str) -> None:
        self._partition_rules = parse_host_rules(text, "the partition config")

    def _selected_chip(self, otherwise: Chip) -> Chip:
        chip = load_chip(self._chip or otherwise)
        cores = self._cores
        if cores is None:
            return chip
        size = min(cores, chip.cores_per_cluster)
        if not 1 <= cores <= chip.cores or cores % size:
            raise Error(
                f"{chip.name} runs on part of one cluster or on whole ones, "
                f"up to {chip.cores} cores; not on {cores}."
            )
        return load_chip(chip, {"clusters": cores // size, "cores_per_cluster": size})

    def load(self) -> Model:
        """The lite-mlu model that this configuration describes."""
        if self._model_file and self._param_file:
            network = read_paddle(Path(self._model_file), Path(self._param_file))
            saved = Options(chip=load_chip(DEFAULT_CHIP))
        elif path := self._model_file or self._model_dir:
            network, saved, _ = read_with_options(path)
        else:
            raise Error(
                "The config names no model: call set_model_dir, set_model_file or "
                "set_model_from_file."
            )
        image = ImageInput(**self._image) if self._first_conv else None
        if not image and self._image.get("layout") == "NHWC":
            image = ImageInput(layout="NHWC", uint8=False)
        chip = self._selected_chip(saved.chip)
        rules = self._partition_rules or read_host_rules(self._partition_path)
        options = saved.changed(
            chip=chip,
            precision="float16"
            if self._half and chip.rate(FORMATS["float16"])
            else saved.precision,
            host_rules=rules or saved.host_rules,
            image_input=image or saved.image_input,
        )
        return from_network(network, options)


class CxxConfig(Config):
    def set_model_file(self, path: str) -> None:
        self._model_file = path

    def set_param_file(self, path: str) -> None:
        self._param_file = path

    def model_file(self) -> str:
        return self._model_file

    def param_file(self) -> str:
        return self._param_file

    def set_valid_places(self, places: Sequence[Place]) -> None:
        """The model goes to the chip whatever they are. A first MLU place in FP16 selects that."""
        own = [place.percision for place in places if place.target == TargetType.MLU]
        self._half = own[:1] == [PrecisionType.FP16]

    def set_passes_internal(self, passes: Sequence[str]) -> None:
        """lite-mlu has none of Paddle-Lite's passes to add."""

    def add_discarded_pass(self, name: str) -> None:
        """lite-mlu has none of Paddle-Lite's passes to leave out."""


class MobileConfig(Config):
    def set_model_from_file(self, path: str) -> None:
        self._model_file = path
