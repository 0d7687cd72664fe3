"""A kernel in its place in a program."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from mlu_bridges.kernel.ir import Kernel
from mlu_sim.isa.index import Index
from mlu_sim.isa.notation import Name


class Address(NamedTuple):
    """Until memory is allocated, `memory` is the graph's node that owns it."""

    memory: str
    offset: Index  # in bytes


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    addresses: Mapping[Name, Address]  # of its tensors
    layer: str
    ops: tuple[str, ...]
    arguments: Mapping[Name, int] = field(default_factory=dict)  # for its parameters
