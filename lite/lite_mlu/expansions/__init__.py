"""Operators that are written in terms of ONNX's standard ones.

An expansion runs when the shapes of its inputs are known. What it emits goes to the chip as a
whole or to the host as a whole, under the name of the user's operator.
"""

import functools
import importlib
import pkgutil
from collections.abc import Mapping

from lite_mlu.expansions.emitter import EXPANSIONS, Expansion


@functools.cache
def expansions() -> Mapping[str, Expansion]:
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)
    return EXPANSIONS
