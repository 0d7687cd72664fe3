"""The sizes of tiles that a user has chosen for some layers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from mlu_bridges.kernel import ir
from mlu_bridges.kernel.launch import Launch
from mlu_sim.errors import Error, suggestion


def matches(layer: str, pattern: str) -> bool:
    """A name may itself hold brackets."""
    return layer == pattern or fnmatchcase(layer, pattern)


@dataclass(frozen=True)
class Pins:
    by_pattern: Mapping[str, ir.Pin] = field(default_factory=dict)

    def of(self, layer: str) -> ir.Pin:
        """That of the last pattern that matches."""
        patterns = reversed(list(self.by_pattern))
        return next((self.by_pattern[own] for own in patterns if matches(layer, own)), ())

    def agree_on(self, layers: Sequence[str]) -> bool:
        return not self.by_pattern or len(set(map(self.of, layers))) == 1

    def applied(self, launch: Launch) -> Launch:
        """Unchanged, unless its kernel has all the roles of its layer's pin."""
        pin = self.of(launch.layer)
        if not pin or not _has_roles(launch.kernel, pin):
            return launch
        return replace(launch, kernel=replace(launch.kernel, pin=pin))

    def check_used(self, launches: Sequence[Launch]) -> None:
        for pattern, pin in self.by_pattern.items():
            named = [(name, own) for own in launches for name in own.layers]
            found = [launch for name, launch in named if matches(name, pattern)]
            if not found:
                advice = suggestion(pattern, [name for name, _ in named])
                raise Error(f"The tiles for {pattern!r} match no layer on the chip. {advice}")
            if not any(_has_roles(launch.kernel, pin) for launch in found):
                roles = " and ".join(role for role, _ in pin)
                raise Error(f"No kernel of {pattern!r} has {roles} that could be cut into tiles.")


NO_PINS = Pins()


def _has_roles(kernel: ir.Kernel, pin: ir.Pin) -> bool:
    return all(kernel.axes_with(role) for role, _ in pin)
