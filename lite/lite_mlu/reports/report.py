"""Where the operators ran and where the cycles went."""

from __future__ import annotations

import copy
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from lite_mlu.network.decoder import PAST_STATE, PRESENT_STATE
from lite_mlu.reports.display import ShownAsPage
from lite_mlu.reports.layers import WIDENING_BOUNDS_IT, Layer, layers_of
from lite_mlu.reports.stages import Stage
from lite_mlu.reports.units import scaled
from mlu_bridges.outline import Outline
from mlu_bridges.sharding.parallelism import ONE_CARD, Parallelism
from mlu_sim.chip import Chip
from mlu_sim.isa.program import Buffer, Program
from mlu_sim.timing import Timing
from mlu_sim.timing.energy import sustained_clock_hz, switching_joules

REPORT_VERSION = 1
_REAL_SHARE = 0.01  # of the MACs


@dataclass(frozen=True)
class HostOp:
    name: str
    type: str
    reason: str
    macs: int
    all_counted: bool  # False if it may multiply more than that


@dataclass(frozen=True, repr=False)
class Report(ShownAsPage):
    chip: Chip
    timings: Sequence[Timing]  # one for each subgraph
    host_ops: Sequence[HostOp] = ()
    context: Mapping[str, Any] | None = None  # the model, the shapes and the options
    users_converters: Mapping[str, str] = field(default_factory=dict)  # by operator type
    outlines: Sequence[Outline] = ()  # one for each subgraph, unless it is bare assembly
    remarks: Sequence[str] = ()  # where it departs from the options, and what it assumes
    users_passes: Sequence[str] = ()
    keeps_cache: bool = False  # on the card, so that it does not cross the link
    parallelism: Parallelism = ONE_CARD
    stage_numbers: Sequence[int] = ()  # of each subgraph, if they are not all in the first
    micro_batches: int = 1  # that a pipeline has under way; the cycles are those of one
    # The cards that would hold the model, from the bytes of a card's ports and scratch.
    remedy: Callable[[int, int], Parallelism | None] = lambda ports, scratch: None

    def __repr__(self) -> str:
        return f"<Report: {self.cycles:,} cycles on {self.chip.name}>"

    @property
    def cycles(self) -> int:
        return sum(timing.cycles for timing in self.timings)

    @property
    def least_cycles(self) -> int:
        """What no schedule can beat: the MACs at peak, or the weights, inputs and outputs."""
        return sum(timing.least_cycles for timing in self.timings)

    @property
    def cards(self) -> int:
        return self.parallelism.cards

    @cached_property
    def stages(self) -> list[Stage]:
        by_stage: list[list[Timing]] = [[] for _ in range(self.parallelism.stages)]
        for timing, number in itertools.zip_longest(self.timings, self.stage_numbers):
            by_stage[number or 0].append(timing)
        return [Stage.of(timings, self.micro_batches) for timings in by_stage]

    @property
    def interconnect_bytes(self) -> int:
        """What the busiest card sends."""
        return max(stage.interconnect_bytes for stage in self.stages)

    @property
    def interconnect_seconds(self) -> float:
        """Of all stages. The cards may compute during some of them."""
        return sum(stage.interconnect_cycles for stage in self.stages) / self.sustained_clock_hz

    @property
    def slowest_stage_seconds(self) -> float:
        return max(stage.cycles for stage in self.stages) / self.sustained_clock_hz

    @property
    def period_seconds(self) -> float:
        """In which each micro-batch passes once, if it starts again as soon as it is through."""
        return max(self.seconds, self.micro_batches * self.slowest_stage_seconds)

    @property
    def bubble(self) -> float:
        """The share of that period in which a stage has nothing to do, on average."""
        busy = self.micro_batches * self.seconds / self.parallelism.stages
        return max(1 - busy / self.period_seconds, 0) if self.cycles else 0.0

    @cached_property
    def _switching_joules(self) -> float:
        """On one card of each stage."""
        return sum(switching_joules(timing.of_the_text, self.chip) for timing in self.timings)

    @property
    def sustained_clock_hz(self) -> float:
        """The chip's own, unless its limit on power holds it back."""
        return sustained_clock_hz(self.chip, self.cycles, self._switching_joules)

    @property
    def seconds(self) -> float:
        return self.cycles / self.sustained_clock_hz

    @property
    def energy_joules(self) -> float:
        """Of all cards, as are the watts."""
        return self._switching_joules * self.parallelism.tensor + self._static_watts * self.seconds

    @property
    def period_joules(self) -> float:
        switching = self._switching_joules * self.parallelism.tensor * self.micro_batches
        return switching + self._static_watts * self.period_seconds

    @property
    def _static_watts(self) -> float:
        return self.chip.static_watts * self.cards

    @property
    def watts(self) -> float:
        return self.energy_joules / self.seconds if self.cycles else self._static_watts

    @property
    def to_card_seconds(self) -> float:
        """For the inputs of every subgraph."""
        return self._on_the_link(lambda program: program.inputs, self.chip.link.send_seconds)

    @property
    def from_card_seconds(self) -> float:
        def results(program: Program) -> list[Buffer]:
            return [buffer for buffer in program.outputs if not buffer.kept]

        return self._on_the_link(results, self.chip.link.receive_seconds)

    def _on_the_link(self, crossing: Callable[[Program], Iterable[Buffer]], fixed: float) -> float:
        """A cache that the caller holds goes both ways."""
        seconds = []
        for timing in self.timings:
            program = timing.verified.program
            cache = [buffer for buffer in program.outputs if buffer.kept and not self.keeps_cache]
            for buffer in (own for own in (*crossing(program), *cache) if not own.remote):
                if self.keeps_cache and buffer.name.startswith((PAST_STATE, PRESENT_STATE)):
                    continue
                once = fixed + program.useful_bytes(buffer) / self.chip.link.bytes_per_second
                seconds.append(timing.launches * once)
        return math.fsum(seconds)

    @property
    def macs(self) -> dict[str, int]:
        return dict(sum((timing.macs for timing in self.timings), Counter()))

    @property
    def host_macs(self) -> int:
        return sum(op.macs for op in self.host_ops)

    @property
    def dram_needed_bytes(self) -> int:
        """On the card that needs the most."""
        return max(stage.dram_needed_bytes for stage in self.stages)

    @property
    def fits(self) -> bool | None:
        """Whether each card's memory holds its part. None if the chip states no capacity."""
        return self.holds(self.dram_needed_bytes)

    def holds(self, needed_bytes: int) -> bool | None:
        capacity = self.chip.dram.capacity_bytes
        return needed_bytes <= capacity if capacity else None

    @cached_property
    def cards_that_fit(self) -> Parallelism | None:
        """If these do not: more cards that would."""
        if self.fits is not False:
            return None
        fullest = max(self.stages, key=lambda stage: stage.dram_needed_bytes)
        return self.remedy(fullest.port_bytes, fullest.scratch_bytes)

    @property
    def caveat(self) -> str | None:
        """What a reader must know before the cycles."""
        return " ".join(filter(None, [self.work_left_out, self._lack_of_room])) or None

    @property
    def notes(self) -> list[str]:
        """What was refused or widened, and any guess about the chip that the cycles hang on."""
        matrix = self.chip.matrix
        if matrix.states_widening or all(own.reason != WIDENING_BOUNDS_IT for own in self._layers):
            return list(self.remarks)
        guess = (
            "Widening narrow operands bounds some layers, at an assumed rate: the chip does not "
            f"state matrix.widened_per_cycle, which is {matrix.widened_per_cycle:g} by default."
        )
        return [*self.remarks, guess]

    @property
    def _lack_of_room(self) -> str | None:
        if self.fits is not False:
            return None
        needed, capacity = self.dram_needed_bytes, self.chip.dram.capacity_bytes
        where = "" if self.cards == 1 else f" on each of {self.cards} cards"
        lack = (
            f"The model does not fit: it needs {scaled(needed, 'B')} of DRAM{where}, "
            f"{scaled(needed - capacity, 'B')} more than the chip has."
        )
        if enough := self.cards_that_fit:
            sizes = {"tensor_parallel": enough.tensor, "pipeline_parallel": enough.stages}
            how = " and ".join(f"{name} = {size}" for name, size in sizes.items() if size > 1)
            return f"{lack} {enough.cards} cards would hold it, with {how}."
        return lack

    @property
    def host_share(self) -> float:
        """Of the MACs."""
        return self.host_macs / max(self.host_macs + sum(self.macs.values()), 1)

    @property
    def work_left_out(self) -> str | None:
        share = self.host_share
        uncounted = dict.fromkeys(op.type for op in self.host_ops if not op.all_counted)
        parts = []
        if share >= _REAL_SHARE:
            parts.append(f"{share:.0%} of the {'counted ' * bool(uncounted)}MACs")
        if uncounted:
            parts.append(f"work in {', '.join(uncounted)} that cannot be counted")
        if self.host_ops and not self.timings:
            parts = ["the whole model"]
        return (
            f"The cycles leave out what the host runs: {', and '.join(parts)}." if parts else None
        )

    @property
    def utilization(self) -> float:
        """The share of the matrix units' peak that does useful MACs, while their stage runs."""
        return self.chip.cycles_at_peak(self.macs) / max(self.cycles, 1)

    @property
    def origins(self) -> list[int]:
        """When each subgraph starts, if the host takes no time."""
        return list(itertools.accumulate((own.cycles for own in self.timings), initial=0))[:-1]

    @property
    def layers(self) -> list[Layer]:
        return list(self._layers)

    @cached_property
    def _layers(self) -> list[Layer]:
        clock_hz = self.sustained_clock_hz
        parts = itertools.zip_longest(self.timings, self.outlines, self.origins)
        return [
            layer
            for subgraph, (timing, outline, origin) in enumerate(parts)
            for layer in layers_of(timing, outline, subgraph, origin, clock_hz)
        ]

    def to_dict(self) -> dict[str, Any]:
        chip, layers = self.chip, self.layers
        derived = {
            "peak_macs_per_cycle": chip.peak_macs_per_cycle,
            "dram_bytes_per_cycle": chip.dram.bytes_per_cycle,
        }
        return {
            "version": REPORT_VERSION,
            **copy.deepcopy(dict(self.context or {})),
            "chip": chip.model_dump() | derived,
            "cycles": self.cycles,
            "least_cycles": self.least_cycles,
            "seconds": self.seconds,
            "sustained_clock_hz": self.sustained_clock_hz,
            "to_card_seconds": self.to_card_seconds,
            "from_card_seconds": self.from_card_seconds,
            "utilization": self.utilization,
            "dram_bytes": max(stage.dram_bytes for stage in self.stages),
            "energy_joules": self.energy_joules,
            "watts": self.watts,
            "static_watts": chip.static_watts,
            "energy_caveat": chip.energy_caveat,
            "area_mm2": chip.area_mm2,
            "dram_needed_bytes": self.dram_needed_bytes,
            "fits": self.fits,
            "cards": self.cards,
            "cards_that_fit": self.cards_that_fit and self.cards_that_fit.cards,
            "interconnect_bytes": self.interconnect_bytes,
            "interconnect_seconds": self.interconnect_seconds,
            "stages": [self._described(stage) for stage in self.stages],
            "macs": self.macs,
            "host_macs": self.host_macs,
            "caveat": self.caveat,
            "notes": self.notes,
            "subgraphs": [_subgraph(timing) for timing in self.timings],
            "host_ops": [asdict(op) for op in self.host_ops],
            "users_converters": dict(self.users_converters),
            "users_passes": list(self.users_passes),
            "layers": [layer.to_dict() for layer in layers],
        }

    def _described(self, stage: Stage) -> dict[str, Any]:
        needed = stage.dram_needed_bytes
        return asdict(stage) | {"dram_needed_bytes": needed, "fits": self.holds(needed)}


def _subgraph(timing: Timing) -> dict[str, Any]:
    program = timing.verified.program
    return {
        "inputs": [buffer.name for buffer in program.inputs],
        "outputs": [buffer.name for buffer in program.outputs],
        "layers": list(dict.fromkeys(kernel.layer for kernel in timing.kernels)),
        "launches": timing.launches,
        "cycles": timing.cycles,
        "dram_scratch_bytes": program.dram_bytes,
        "gsram_bytes": program.gsram_bytes,
    }
