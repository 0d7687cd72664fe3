"""Where the views go whose offsets or tensors change with a repeat or a parameter."""

from collections.abc import Mapping, Sequence

import numpy as np

from mlu_sim.dtypes import Array
from mlu_sim.execution.native.dispatcher import MoveField
from mlu_sim.execution.tables.memories import Memories
from mlu_sim.isa.index import evaluate, variables_of
from mlu_sim.isa.program import Program, Stack


class Moves:
    """The rows that the dispatcher applies before each phase."""

    def __init__(
        self, variables: Sequence[Mapping[str, int]], memories: Memories, program: Program
    ) -> None:
        """`variables` has those of each phase."""
        stacks = {stack.memory: stack for stack in program.stacks}
        needs = {
            (memory, offset): variables_of(offset) | {s.variable for s in [stacks.get(memory)] if s}
            for memory, offset in memories.moving
        }
        lowest = {parameter.name: parameter.low for parameter in program.parameters}
        rows, steps = [], []
        self.counts = np.zeros(len(variables), np.int64)
        before: Mapping[str, int] = {}
        for phase, known in enumerate(variables):
            changed = {name for name, _ in known.items() - before.items()}
            before, at_lowest = known, {**known, **lowest}
            for (memory, offset), view in memories.moving.items() if changed else ():
                names = needs[memory, offset]
                if names <= known.keys() and not names.isdisjoint(changed):
                    start = evaluate(offset, at_lowest)
                    nudged = (at_lowest | {name: low + 1} for name, low in lowest.items())
                    steps.append([evaluate(offset, values) - start for values in nudged])
                    rows.append((view, memories.numbers[_tensor(memory, stacks, known)], start))
                    self.counts[phase] += 1
        self._lowest = lowest
        self._rows = np.array(rows, np.int64).reshape(len(rows), len(MoveField))
        self._steps = np.array(steps, np.int64).reshape(len(rows), len(lowest))

    def rows_for(self, arguments: Mapping[str, int]) -> Array:
        """An offset grows evenly with each parameter, as the verifier has shown."""
        if not self._lowest:
            return self._rows
        above = np.array([arguments[name] - low for name, low in self._lowest.items()], np.int64)
        rows = self._rows.copy()
        rows[:, MoveField.OFFSET] += self._steps @ above
        return rows


def _tensor(memory: str, stacks: Mapping[str, Stack], variables: Mapping[str, int]) -> str:
    """A longer repeat may have the same variable, but does not use the stack."""
    stack = stacks.get(memory)
    return stack.members[variables[stack.variable] % len(stack.members)] if stack else memory
