"""Paddle-Lite's Python interface: replace `from paddlelite.lite import *` by this module."""

from __future__ import annotations

from lite_mlu.paddlelite.config import CxxConfig, MobileConfig
from lite_mlu.paddlelite.opt import Opt
from lite_mlu.paddlelite.places import (
    DataLayoutType,
    MLUCoreVersion,
    Place,
    PowerMode,
    PrecisionType,
    TargetType,
)
from lite_mlu.paddlelite.predictor import (
    CxxPredictor,
    LightPredictor,
    Tensor,
    create_paddle_predictor,
)

__all__ = [
    "CxxConfig",
    "CxxPredictor",
    "DataLayoutType",
    "LightPredictor",
    "MLUCoreVersion",
    "MobileConfig",
    "Opt",
    "Place",
    "PowerMode",
    "PrecisionType",
    "TargetType",
    "Tensor",
    "create_paddle_predictor",
]
