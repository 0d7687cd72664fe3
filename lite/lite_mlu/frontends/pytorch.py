"""A PyTorch module as an ONNX model, through PyTorch's own exporter."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from mlu_sim.errors import Error


def is_module(model: object) -> bool:
    """Whoever has one has imported PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module)


def as_array(value: Any) -> Any:
    """A tensor's values, whatever its type, device and gradient. Anything else stays as it is."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    widened = value.float() if value.dtype == torch.bfloat16 else value  # NumPy lacks that type
    return widened.numpy(force=True)


def exported(module: Any, examples: object) -> onnx.ModelProto:
    """As it behaves after eval(). The module's own modes are put back."""
    torch = sys.modules["torch"]
    if examples is None:
        raise Error("A PyTorch module needs example_inputs=, from which its graph is traced.")

    def tensor(value: Any) -> object:
        """A copy, since the exporter takes a tensor that it meets twice for one input."""
        if isinstance(value, Mapping):
            return {key: tensor(own) for key, own in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(tensor, value))
        if isinstance(value, torch.Tensor):
            return value.detach().clone()
        return torch.tensor(value) if isinstance(value, np.ndarray) else value

    named = examples if isinstance(examples, Mapping) else {}
    listed = () if named else examples if isinstance(examples, tuple | list) else (examples,)
    modes = {part: part.training for part in module.modules()}
    try:
        program = torch.onnx.export(
            module.eval(),
            tuple(map(tensor, listed)),
            kwargs={name: tensor(value) for name, value in named.items()},
            dynamo=True,
            verbose=False,
        )
    except ImportError as fault:
        raise Error(f"PyTorch's exporter needs a package: pip install {fault.name}.") from fault
    except RuntimeError as fault:
        raise Error(f"PyTorch could not export the module: {fault.__cause__ or fault}") from fault
    finally:
        for part, training in modes.items():
            part.training = training
    proto: onnx.ModelProto = program.model_proto
    return proto
