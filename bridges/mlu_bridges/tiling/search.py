"""Chooses a kernel's tiling: a shortlist by estimate, then the fastest in the timing model."""

import functools
import math
from dataclasses import replace

from mlu_bridges.kernel import ir
from mlu_bridges.kernel.collapse import collapse
from mlu_bridges.kernel.launch import Address, Launch
from mlu_bridges.kernel.spec import fault_in
from mlu_bridges.kernel.templates import template_of
from mlu_bridges.lowering.buffer import buffer
from mlu_bridges.lowering.pipeline import pipeline
from mlu_bridges.lowering.program import lower
from mlu_bridges.tiling.cache import TilingCache
from mlu_bridges.tiling.contenders import contenders
from mlu_bridges.tiling.misfits import why_not_pinned
from mlu_bridges.tiling.shortlist import Choice, runners_up, shortlist
from mlu_bridges.tiling.skeleton import has_room_for_all, skeleton_of
from mlu_bridges.tiling.stage_costs import macs_of
from mlu_bridges.tiling.tile import Tiling, tile
from mlu_sim.chip import Chip
from mlu_sim.errors import Error
from mlu_sim.isa.index import ceil_div
from mlu_sim.isa.program import Kernel
from mlu_sim.timing.isolated import isolated_cycles
from mlu_sim.trace import Trace

_LONGEST_TIMED = 8192  # steps over all cores; the estimate is good for long kernels


@functools.lru_cache(maxsize=64)
def scheduled(kernel: ir.Kernel, tiling: Tiling) -> ir.Kernel:
    return pipeline(buffer(tile(kernel, tiling)), tiling.single)


class Tiler:
    """Answers questions about kernels that are not tiled yet, on one chip."""

    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self.cache = TilingCache(chip)
        self._skeleton_of = functools.lru_cache(256)(functools.partial(skeleton_of, chip=chip))

    def tiled(self, launch: Launch) -> Launch:
        """With loops, buffers and banks."""
        if launch.kernel.exchanges:
            return launch
        choice = self.best_choice(launch.kernel)
        if choice is None:
            self.check_pin(launch)
            raise Error(
                f"The NRAM or WRAM of {self.chip.name} is too small for the layer {launch.layer!r}."
            )
        kernel = scheduled(launch.kernel, choice.tiling)
        template = template_of(launch.kernel)
        if fault := self.cache.get("fault", template, lambda: fault_in(kernel)):
            raise AssertionError(f"The kernel of {launch.layer!r} is illegal: {fault}")
        if launch.useful_macs is None and launch.kernel.products and _is_too_long(template, choice):
            # Timing may abridge it, and would then only estimate them.
            launch = replace(launch, useful_macs=macs_of(launch.kernel))
        return replace(launch, kernel=kernel)

    def check_pin(self, launch: Launch) -> None:
        kernel = launch.kernel
        if kernel.pin and self.estimated_cycles(kernel) == math.inf:
            sizes = ", ".join(f"{role}={size}" for role, size in kernel.pin)
            reason = why_not_pinned(kernel, self.chip)
            raise Error(f"The layer {launch.layer!r} cannot have tiles of {sizes}. {reason}")

    def rivals(self, kernel: ir.Kernel, count: int) -> list[tuple[Choice, int | None]]:
        """The best few sizes of tiles, whatever is pinned, with their cycles if they are timed."""
        template = self._searched(kernel)
        choices = [
            *self._shortlist(template),
            *runners_up(replace(template, pin=()), self.chip, count),
        ]
        distinct = {repr(choice.tiling): choice for choice in choices}.values()
        return [
            (own, None if _is_too_long(template, own) else self._timed(template, own.tiling))
            for own in distinct
        ]

    def best_choice(self, kernel: ir.Kernel) -> Choice | None:
        """None if not even single elements fit."""
        template = self._searched(kernel)
        choices = self._shortlist(template)
        return choices[self._best_rank(template)] if choices else None

    def estimated_cycles(self, kernel: ir.Kernel) -> float:
        """With the best tiling, wherever its tensors are said to lie."""
        choices = self._shortlist(self._searched(collapse(kernel)))
        return min((choice.cycles for choice in choices), default=math.inf)

    def timed_cycles(self, kernel: ir.Kernel) -> float:
        """The same, but played on an idle chip if it is short enough."""
        template = self._searched(collapse(kernel))
        choice = self.best_choice(template)
        if choice is None:
            return math.inf
        if _is_too_long(template, choice):
            return choice.cycles
        return self._timing(template, self._best_rank(template))

    def _searched(self, kernel: ir.Kernel) -> ir.Kernel:
        """Its skeleton, unless the tiles of that leave no room for the rest."""
        template = template_of(kernel)
        skeleton = self._skeleton_of(template)

        def has_room() -> bool:
            tilings = (choice.tiling for choice in self._shortlist(skeleton))
            return all(has_room_for_all(template, tiling, self.chip) for tiling in tilings)

        lacks_tensors = len(skeleton.tensors) < len(template.tensors)
        is_too_tight = lacks_tensors and not self.cache.get("room", template, has_room)
        return template if is_too_tight else skeleton

    def _shortlist(self, template: ir.Kernel) -> list[Choice]:
        return self.cache.get("shortlist", template, lambda: shortlist(template, self.chip))

    def _best_rank(self, template: ir.Kernel) -> int:
        def find() -> int:
            choices = self._shortlist(template)
            has_rivals = len(choices) > 1 and template.axes_with("columns")
            if not has_rivals or any(_is_too_long(template, choice) for choice in choices):
                return 0
            timed = functools.partial(self._timing, template)
            others = contenders(template, self.chip, choices, lambda: timed(0))
            return min(0, *others, key=timed) if others else 0

        return self.cache.get("rank", template, find)

    def _timing(self, template: ir.Kernel, rank: int) -> int:
        """With a tiling of its shortlist."""
        tiling = self._shortlist(template)[rank].tiling
        return self.cache.get(f"timing {rank}", template, lambda: self._timed(template, tiling))

    def _timed(self, template: ir.Kernel, tiling: Tiling) -> int:
        """The cycles on an idle chip."""
        kernel = scheduled(template, tiling)
        addresses = {tensor.name: Address(tensor.memory, 0) for tensor in kernel.tensors}
        (lowered,) = lower([Launch(kernel, addresses, "", ())], self.chip)
        assert isinstance(lowered, Kernel)
        highest = {str(parameter.name): parameter.high for parameter in kernel.parameters}
        return isolated_cycles(Trace(lowered, self.chip, highest))


def _is_too_long(kernel: ir.Kernel, choice: Choice) -> bool:
    if kernel.listed:  # it has no table to be timed with
        return True
    tiles = (int(ceil_div(axis.size, choice.tiling.tile[axis.name])) for axis in kernel.axes)
    return math.prod(tiles) > _LONGEST_TIMED
