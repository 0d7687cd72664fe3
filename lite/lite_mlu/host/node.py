"""One operator for the host, and its form as an ONNX node."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import helper

from lite_mlu.network.ir import EmptyList
from mlu_sim.errors import Error


@dataclass(frozen=True, eq=False)
class HostNode:
    kind: str
    version: int
    attributes: Mapping[str, Any]
    given: tuple[bool, ...]  # which inputs are present
    wanted: tuple[bool, ...]  # and which outputs
    captured: tuple[str, ...] = ()  # outer values of its subgraphs, passed after the inputs

    @property
    def domain(self) -> str:
        return self.kind.rpartition(".")[0]

    @property
    def type(self) -> str:
        return self.kind.rpartition(".")[2]

    @property
    def has_subgraphs(self) -> bool:
        return any(isinstance(value, onnx.GraphProto) for value in self.attributes.values())

    @property
    def input_names(self) -> list[str]:
        return [f"<input {i}>" for i, given in enumerate(self.given) if given] + list(self.captured)

    @cached_property
    def schema(self) -> onnx.defs.OpSchema | None:
        if not onnx.defs.has(self.type, self.version, self.domain):
            return None
        return onnx.defs.get_schema(self.type, self.version, self.domain)

    def is_default(self, name: str) -> bool:
        """Whether the attribute has the value that ONNX gives it when it is absent."""
        declared = self.schema.attributes.get(name) if self.schema else None
        if not (declared and declared.default_value.type):
            return False
        given = next(attribute for attribute in self.proto.attribute if attribute.name == name)
        return bool(
            helper.get_attribute_value(given) == helper.get_attribute_value(declared.default_value)
        )

    @cached_property
    def proto(self) -> onnx.NodeProto:
        inputs = [f"<input {i}>" * given for i, given in enumerate(self.given)]
        outputs = [f"<output {i}>" * wanted for i, wanted in enumerate(self.wanted)]
        attributes = {name: _encoded(value) for name, value in self.attributes.items()}
        proto = helper.make_node(self.type, inputs, outputs, domain=self.domain)
        for name, value in sorted(attributes.items()):
            if value is None:
                raise Error(f"The attribute {name!r} has no value.")
            kind = value.attribute_type if isinstance(value, EmptyList) else None
            proto.attribute.append(helper.make_attribute(name, value, attr_type=kind))
        return proto

    @cached_property
    def key(self) -> bytes:
        """Equal for nodes that compute the same function."""
        return self.version.to_bytes(8, "big", signed=True) + bytes(self.proto.SerializeToString())


def _encoded(value: Any) -> Any:
    if isinstance(value, np.dtype):
        return helper.np_dtype_to_tensor_dtype(value)
    return onnx.numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
