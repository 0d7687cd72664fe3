"""One subgraph, compiled for the shapes that reach it."""

import threading
from collections.abc import Mapping

from mlu_bridges.compile import Compiler
from mlu_bridges.graph import Graph
from mlu_bridges.outline import Outline
from mlu_sim.dtypes import Array
from mlu_sim.execution import Executable
from mlu_sim.timing import measure
from mlu_sim.verifier import verify


class Build:
    """Timing is done at once. Weights are bound, and host code prepared, for the first run."""

    def __init__(self, graph: Graph, compiler: Compiler, states: Mapping[str, str]) -> None:
        self.graph, self.launches, self.program = compiler.compile(graph, states)
        self.outline = Outline(self.graph, self.launches)
        self.timing = measure(verify(self.program))
        self._executable: Executable | None = None
        self._lock = threading.Lock()

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        with self._lock:
            executable = self._executable = self._executable or Executable(self.timing.verified)
        return executable.run(inputs)

    @property
    def host_bytes(self) -> int:
        executable = self._executable
        return executable.host_bytes if executable else 0

    def release(self) -> None:
        """Give back the host's memory. The next run prepares it again."""
        self._executable = None
