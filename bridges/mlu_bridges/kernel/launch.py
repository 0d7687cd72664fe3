"""A kernel in its place in a program."""

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from mlu_bridges.kernel.ir import Kernel, Tensor
from mlu_sim.isa.index import Expression, Index
from mlu_sim.isa.notation import Name

TABLE = Name("table")  # among the addresses of a kernel with a listed axis


class Address(NamedTuple):
    """Until memory is allocated, `memory` is the graph's node that owns it."""

    memory: str
    offset: Index  # in bytes


class Turns(NamedTuple):
    """Neighbouring launches that name the same turns run together, so many times over."""

    variable: str
    times: int


class Alone(enum.Enum):
    """Why a kernel is in no group."""

    LEFT_OUT = "The technique `groups` is left out."
    NO_NEED = "What it passes on or is passed stays in SRAM even without chunks."
    NO_WAY = "It shares no axis with its neighbours along which a chunk would fit in SRAM."
    DEARER = "By the estimate, chunks would cost more in kernels and halos than they save in DRAM."


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    addresses: Mapping[Name, Address]  # of its tensors
    layer: str
    ops: tuple[str, ...]

    repeats: tuple[Turns, ...] = ()  # the outer first; addresses may grow with their variables
    block: Turns | None = None  # which is outside those
    by_turn: tuple[str, ...] = ()  # its layer in each turn of the block
    useful_macs: Index | None = None  # if it also pads or recomputes
    merged: tuple[str, ...] = ()  # the other layers whose work it does
    group: str | None = None  # the first layer of those with which it runs in chunks
    why_alone: Alone | None = None
    resident_bytes: int = 0  # of the activations that are in gsram meanwhile
    loads_late: bool = False  # whether even its constants wait for the kernel before
    overlaps: bool = False  # whether it has no barriers, and so runs beside the exchange before it

    @property
    def layers(self) -> tuple[str, ...]:
        """The rows of the report that it counts for."""
        return self.by_turn or (self.layer,)

    @property
    def owners(self) -> list[str]:
        return list(dict.fromkeys(address.memory for address in self.addresses.values()))

    @property
    def written_owners(self) -> set[str]:
        return {own.memory for name, own in self.addresses.items() if name in self.kernel.written}

    @property
    def read_owners(self) -> set[str]:
        written = self.kernel.written
        return {own.memory for name, own in self.addresses.items() if name not in written}

    def only_tensor_at(self, address: Address) -> Tensor | None:
        """The one that starts there, unless another has the same owner."""
        tensors = self.kernel.tensors
        found = [own for own in tensors if self.addresses[own.name].memory == address.memory]
        return found[0] if len(found) == 1 and self.addresses[found[0].name] == address else None

    def kernel_if_near(self, is_near: Callable[[str], bool]) -> Kernel:
        """As it would be with the activations of those owners in gsram."""
        activations = (own.name for own in self.kernel.tensors if not own.constant)
        near = [name for name in activations if is_near(self.addresses[name].memory)]
        return self.kernel.with_in_gsram(near)

    def standing_for(self, *launches: "Launch") -> "Launch":
        """With the operators and the layers of them all."""
        types = dict.fromkeys(op for own in launches for op in own.ops)
        layers = dict.fromkeys(name for own in launches for name in (own.layer, *own.merged))
        others = tuple(name for name in layers if name != self.layer)
        return replace(self, ops=tuple(types), merged=others)

    @property
    def nest(self) -> tuple[Turns, ...]:
        """All the repeats round it."""
        return (self.block, *self.repeats) if self.block else self.repeats

    @property
    def is_fixed(self) -> bool:
        """Whether it does the same work, at the same offsets, whenever it runs."""
        offsets = (address.offset for address in self.addresses.values())
        is_settled = self.kernel.is_settled and not (self.repeats or self.overlaps)
        is_settled &= not isinstance(self.useful_macs, Expression)
        return is_settled and all(isinstance(offset, int) for offset in offsets)
