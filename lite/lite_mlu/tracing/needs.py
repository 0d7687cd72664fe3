"""The packages of the `torch` extra, which are imported only when a model needs them."""

import importlib
from typing import Any

from mlu_sim.errors import Error

ADVICE = "pip install 'lite-mlu[torch]'"


def imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as fault:
        raise Error(f"It needs {fault.name or name}: {ADVICE}") from None
