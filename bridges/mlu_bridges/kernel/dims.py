"""How an axis of an operand follows the axes of its kernel."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from mlu_sim.errors import Error
from mlu_sim.isa.index import Ints, Operation, Variable, entry
from mlu_sim.isa.notation import Name
from mlu_sim.isa.operands import window_span
from mlu_sim.lazy import lazy

PICK = Name("pick")  # among the starts of a tile


@dataclass(frozen=True)
class Dim:
    """The position is axis * stride + tap * dilation + start. With a tap, it is a window.

    Along a listed axis, one that is `picked` stands at the expert of the present item. One that
    lies `within` a listed axis counts from that item's first row.
    """

    axis: Name
    stride: int = 1
    tap: Name | None = None
    dilation: int = 1
    start: int = 0
    picked: bool = False
    within: Name | None = None

    @lazy
    def axes(self) -> tuple[Name, ...]:
        return (self.axis, *filter(None, (self.tap, self.within)))

    @property
    def is_plain(self) -> bool:
        """Whether its position is that of its axis."""
        return self.stride == 1 and not (self.tap or self.start or self.picked or self.within)

    def extent(self, tile: Mapping[Name, Ints]) -> Ints:
        """How many positions a tile covers."""
        if self.tap is None:
            return tile[self.axis]
        return window_span(tile[self.axis], tile[self.tap], self.stride, self.dilation)

    def origin(self, starts: Mapping[Name, Ints]) -> Ints:
        """The first position of the tile that has these starts."""
        if self.picked:
            return starts[PICK]
        first = starts[self.axis] * self.stride
        if self.tap:
            first = first + starts[self.tap] * self.dilation
        return first - -self.start if self.start < 0 else first + self.start

    def __str__(self) -> str:
        if self.picked:
            return str(entry(Variable(self.axis)))
        if self.within:
            return str(Variable(self.axis) + entry(Variable(self.within)))
        return str(self.origin({name: Variable(name) for name in self.axes}))

    @staticmethod
    def from_notation(index: object) -> Dim:
        match index:
            case Variable(name):
                return Dim(Name(name))
            case Operation("entry", _, Variable(name)):
                return Dim(Name(name), picked=True)
            case Operation("+", Variable(name), Operation("entry", _, Variable(listed))):
                return Dim(Name(name), within=Name(listed))
            case Operation("*", int(stride), Variable(name)):
                return Dim(Name(name), stride)
            case Operation("+" | "-" as sign, rest, int(start)):
                return replace(Dim.from_notation(rest), start=start if sign == "+" else -start)
            case Operation("+", slide, taps):
                tap = Dim.from_notation(taps)
                return replace(Dim.from_notation(slide), tap=tap.axis, dilation=tap.stride)
        raise Error(f"{index} is not of the form axis*stride + tap*dilation + start.")
