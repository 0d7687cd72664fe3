"""A kernel in its place in a program."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from mlu_bridges.kernel.ir import Kernel
from mlu_sim.isa.index import Index
from mlu_sim.isa.notation import Name


class Address(NamedTuple):
    """Until memory is allocated, `memory` is the graph's node that owns it."""

    memory: str
    offset: Index  # in bytes


class Turns(NamedTuple):
    """Neighbouring launches that name the same turns run together, so many times over."""

    variable: str
    times: int


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    addresses: Mapping[Name, Address]  # of its tensors
    layer: str
    ops: tuple[str, ...]

    repeats: tuple[Turns, ...] = ()  # the outer first; addresses may grow with their variables
    useful_macs: Index | None = None  # if it also pads or recomputes
    group: str | None = None  # the first layer of those with which it runs in chunks
    resident_bytes: int = 0  # of the activations that are in gsram meanwhile

    @property
    def owners(self) -> list[str]:
        return list(dict.fromkeys(address.memory for address in self.addresses.values()))
