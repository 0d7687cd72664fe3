"""A program prepared once for the host, to be run many times and from any thread."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from mlu_sim import limits
from mlu_sim.dtypes import Array
from mlu_sim.errors import Error
from mlu_sim.execution.card import Card, Meeting
from mlu_sim.execution.exchanges import carry_out
from mlu_sim.execution.threads import host_threads
from mlu_sim.isa.program import Buffer, Program
from mlu_sim.timing.isolated import isolated_cycles
from mlu_sim.trace import Trace, check_issued
from mlu_sim.verifier import Verified
from mlu_sim.verifier.declarations import check_arguments

Readings: TypeAlias = tuple[Trace, ...]  # each run of a kernel with a table, as it turned out


class Ran(NamedTuple):
    outputs: dict[str, Array]  # by name
    readings: Readings  # on the card that took longest


class Executable:
    def __init__(self, verified: Verified, packs_ahead: bool = True) -> None:
        """Unless it `packs_ahead`, it keeps no copy of a filter, and each run packs its tiles."""
        self.program = program = verified.program
        if sum(program.memory_sizes.values()) * program.cards > limits.MEMORY_BYTES:
            raise Error(f"A run needs more DRAM than the limit of {limits.MEMORY_BYTES >> 30} GiB.")
        check_issued(verified.issued)
        whole = verified.whole()
        self._cards = [Card(whole.on_card(number), packs_ahead) for number in range(program.cards)]

    @property
    def host_bytes(self) -> int:
        """Roughly what it holds of the host's memory, besides the program's constants."""
        return sum(card.host_bytes for card in self._cards)

    def run(
        self,
        inputs: Mapping[str, Array],
        threads: int | None = None,
        arguments: Mapping[str, int] = {},
    ) -> dict[str, Array]:
        """The outputs by name. Inputs have exactly the declared types and shapes.

        An output that is kept may be among them, and is then changed in place.
        """
        return self.run_noting(inputs, threads, arguments).outputs

    def run_noting(
        self,
        inputs: Mapping[str, Array],
        threads: int | None = None,
        arguments: Mapping[str, int] = {},
    ) -> Ran:
        """The same, with what timing needs to know of this run."""
        program = self.program.with_arguments(arguments) if arguments else self.program
        check_arguments(program)
        arrays = {own.memory: _room_for(own, inputs, program) for own in program.outputs}
        arrays |= {own.memory: _given(own, inputs, program) for own in program.inputs}
        threads = threads or host_threads()
        courses = [
            card.run(_on_card(arrays, number, program), program.arguments, threads)
            for number, card in enumerate(self._cards)
        ]
        readings = []
        for stops in zip(*courses, strict=True):
            if traces := [stop for stop in stops if isinstance(stop, Trace)]:
                readings.append(_slowest(traces))
            else:
                carry_out([stop for stop in stops if isinstance(stop, Meeting)])
        outputs = {buffer.name: arrays[buffer.memory] for buffer in program.outputs}
        return Ran(outputs, tuple(readings))


def _given(buffer: Buffer, inputs: Mapping[str, Array], program: Program) -> Array:
    given, shape = inputs.get(buffer.name), program.shape_on_host(buffer)
    if given is None or (given.dtype, given.shape) != (buffer.dtype, shape):
        raise Error(f"The input {buffer.name!r} is {buffer.dtype}{list(shape)}.")
    return np.require(given, requirements="C")


def _room_for(output: Buffer, inputs: Mapping[str, Array], program: Program) -> Array:
    given, shape = inputs.get(output.name) if output.kept else None, program.shape_on_host(output)
    if given is None:
        return np.zeros(shape, output.dtype)
    if (given.dtype, given.shape) != (output.dtype, shape) or not given.flags.carray:
        raise Error(f"The state {output.name!r} is a writable {output.dtype}{list(shape)}.")
    return given


def _on_card(arrays: Mapping[str, Array], card: int, program: Program) -> dict[str, Array]:
    """Of an output that is not dealt, the host gets the first card's."""
    found = dict(arrays)
    for buffer in program.inputs + program.outputs:
        if buffer.dealt:
            found[buffer.memory] = arrays[buffer.memory][card, ...]
    for buffer in program.outputs if card else ():
        if not buffer.dealt:
            found[buffer.memory] = arrays[buffer.memory].copy()
    return found


def _slowest(traces: Sequence[Trace]) -> Trace:
    """The other cards wait for it at the next exchange."""
    distinct = list({trace.kernel.table: trace for trace in traces}.values())
    if len(distinct) == 1:
        return distinct[0]
    return max(distinct, key=isolated_cycles)
