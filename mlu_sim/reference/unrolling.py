"""The instructions of a kernel, in the order in which its cores issue them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from mlu_sim import isa
from mlu_sim.isa.index import CORE, Ints, evaluate
from mlu_sim.isa.program import Kernel, Let, Loop, Program, Statement, runs_of

Variables: TypeAlias = dict[str, Ints]


class Issue(NamedTuple):
    instruction: isa.Instruction
    cores: Sequence[Variables | None]  # None for a core whose loop has ended


def issues_of(kernel: Kernel, arguments: Variables) -> Iterator[Issue]:
    known = arguments | kernel.table_variables
    return _unrolled(kernel.body, [known | {CORE.name: core} for core in range(kernel.cores)])


def kernels_in_turn(program: Program) -> Iterator[tuple[Kernel, Mapping[str, int]]]:
    """Each with the values of the repeats around it, and of the parameters."""
    kernels = program.kernels
    return ((kernels[number], variables) for number, variables in runs_of(program))


def _unrolled(body: Sequence[Statement], cores: Sequence[Variables | None]) -> Iterator[Issue]:
    for statement in body:
        match statement:
            case Let(name, value):
                cores = [own and own | {name: int(evaluate(value, own))} for own in cores]
            case Loop(variable, count, inner):
                counts = [evaluate(count, own) if own else 0 for own in cores]
                for turn in range(max(counts)):
                    taking_part = [
                        own | {variable: turn} if own and turn < own_count else None
                        for own, own_count in zip(cores, counts, strict=True)
                    ]
                    yield from _unrolled(inner, taking_part)
            case _:
                yield Issue(statement, cores)
