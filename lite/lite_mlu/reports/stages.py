"""What each card of a pipeline's stage holds and does. Without a pipeline there is one stage."""

from collections.abc import Sequence
from dataclasses import dataclass

from lite_mlu.network.decoder import PRESENT, PRESENT_STATE
from mlu_sim.isa.program import Program
from mlu_sim.timing import Timing


@dataclass(frozen=True)
class Stage:
    cycles: int
    dram_bytes: int
    interconnect_bytes: int
    interconnect_cycles: int  # some may pass while the card computes
    # Its memory holds all weights, and the rest for the subgraph that has the most.
    weight_bytes: int
    port_bytes: int  # the inputs and outputs
    cache_bytes: int  # of those
    scratch_bytes: int

    @property
    def dram_needed_bytes(self) -> int:
        return self.weight_bytes + self.port_bytes + self.scratch_bytes

    @staticmethod
    def of(timings: Sequence[Timing], micro_batches: int) -> "Stage":
        def total(name: str) -> int:
            kernels = (kernel for timing in timings for kernel in timing.of_the_text)
            return sum(kernel.runs * getattr(kernel.usage, name) for kernel in kernels)

        programs = [timing.verified.program for timing in timings]
        # Each micro-batch that is under way has a cache of its own.
        cache = sum(map(_cache_bytes, programs))
        rests = ((_port_bytes(own) - _cache_bytes(own), own.dram_bytes) for own in programs)
        ports, scratch = max(rests, key=sum, default=(0, 0))
        return Stage(
            sum(timing.cycles for timing in timings),
            total("dram_bytes"),
            total("interconnect_bytes"),
            total("interconnect_cycles"),
            weight_bytes=sum(buffer.bytes for own in programs for buffer in own.constants),
            port_bytes=ports + micro_batches * cache,
            cache_bytes=micro_batches * cache,
            scratch_bytes=scratch,
        )


def _port_bytes(program: Program) -> int:
    return sum(map(program.useful_bytes, program.inputs + program.outputs))


def _cache_bytes(program: Program) -> int:
    cache = (own for own in program.outputs if own.name.startswith((PRESENT, PRESENT_STATE)))
    return sum(map(program.useful_bytes, cache))
