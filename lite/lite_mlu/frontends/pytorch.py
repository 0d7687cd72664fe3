"""PyTorch's objects, told apart without importing it: whoever has one has done that."""

import sys
from typing import Any


def is_module(model: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module)


def is_program(model: object) -> bool:
    export = sys.modules.get("torch.export")
    return export is not None and isinstance(model, export.ExportedProgram)


def as_array(value: Any) -> Any:
    """A tensor's values, whatever its type, device and gradient. Anything else stays as it is."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    widened = value.float() if value.dtype == torch.bfloat16 else value  # NumPy lacks that type
    return widened.numpy(force=True)
