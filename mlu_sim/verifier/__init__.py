"""Rejects a program that is malformed, overflows a memory, races or deadlocks.

Execution relies on it: a verified program touches only simulated memory, and gives the same
values in every order that its waits allow.
"""

from dataclasses import dataclass

from mlu_sim.errors import Error
from mlu_sim.isa.program import Kernel, Program
from mlu_sim.isa.text import spell_instruction
from mlu_sim.trace import Trace, check_issued
from mlu_sim.verifier.bounds import check_bounds, check_declarations
from mlu_sim.verifier.races import Footprint, check_races
from mlu_sim.verifier.signatures import check_signature
from mlu_sim.verifier.written import check_written


@dataclass(frozen=True)
class Verified:
    program: Program
    traces: tuple[Trace, ...]


def verify(program: Program) -> Verified:
    check_declarations(program)
    sizes = program.memory_sizes
    traces = []
    issued = 0
    footprint: Footprint = []
    for kernel in program.kernels:
        try:
            trace = _checked_trace(kernel, program, sizes)
            footprint = check_races(trace, footprint)
            check_written(trace)
        except Error as fault:
            raise Error(f"In kernel {kernel.layer!r}: {fault}") from None
        issued += trace.length * kernel.cores
        check_issued(issued)
        traces.append(trace)
    return Verified(program, tuple(traces))


def _checked_trace(kernel: Kernel, program: Program, sizes: dict[str, int]) -> Trace:
    if not 1 <= kernel.cores <= program.chip.cores:
        raise Error(f"It needs {kernel.cores} cores, and the chip has {program.chip.cores}.")
    trace = Trace(kernel, program.chip)
    if not trace.length:
        raise Error("It issues no instruction.")
    for site in trace.work:
        try:
            check_signature(site.work, site.scope, program.chip)
            check_bounds(site, program, sizes)
        except Error as fault:
            raise Error(f"{fault} The instruction is: {spell_instruction(site.work)}") from None
    return trace
