"""One subgraph, compiled for the shapes that reach it."""

import threading
from collections.abc import Mapping

import numpy as np

from lite_mlu.planning.garbage import without_collections
from mlu_bridges.compile import Compiler
from mlu_bridges.graph import Graph
from mlu_bridges.outline import Outline
from mlu_sim.dtypes import Array
from mlu_sim.execution import Executable, Ran, Readings
from mlu_sim.timing import Timing, measure
from mlu_sim.verifier import verify


class Build:
    """It is timed as soon as it has its arguments. Weights are bound for the first run."""

    def __init__(
        self, graph: Graph, compiler: Compiler, like: "Build | None", packs_ahead: bool
    ) -> None:
        """Kernels that it shares with the build `like` are not verified and timed again."""
        self.source, self.compiler = graph, compiler
        compiled = compiler.compile(graph)
        self.graph, self.launches, self.program = (
            compiled.graph,
            compiled.launches,
            compiled.program,
        )
        self.untiled, self.users_passes = compiled.untiled, compiled.users_passes
        self._splits = compiled.splits
        self.outline = Outline(self.graph, self.launches)
        self._like, self._packs_ahead = like, packs_ahead
        self._latest: Timing | None = None
        self._executable: Executable | None = None
        self._lock = threading.RLock()
        if not self.program.parameters:
            self.timing()

    def timing(self, arguments: Mapping[str, int] = {}) -> Timing:
        """Only the kernels that a changed argument shapes are verified and played again."""
        program = self.program.with_arguments(arguments) if arguments else self.program
        with self._lock, without_collections():
            latest = self._latest
            if latest is None:
                like = self._like._latest if self._like else None
                latest = measure(verify(program, like=like.verified if like else None), like=like)
                self._like = None
            elif latest.verified.program.parameters != program.parameters:
                latest = measure(latest.verified.with_arguments(program.arguments), like=latest)
            self._latest = latest
        return latest

    def timing_of_a_run(self, arguments: Mapping[str, int], readings: Readings) -> Timing:
        """With the routing that the run has met, if it has experts."""
        assumed = self.timing(arguments)
        return measure(assumed.verified, like=assumed, readings=readings) if readings else assumed

    def run(self, inputs: Mapping[str, Array], arguments: Mapping[str, int] = {}) -> Ran:
        """The inputs and the outputs are whole, however the cards hold them."""
        with self._lock:
            if self._executable is None:
                self._executable = Executable(self.timing(arguments).verified, self._packs_ahead)
            executable = self._executable
        splits = self._splits
        if not splits:
            return executable.run_noting(inputs, arguments=arguments)
        kept = [buffer for buffer in self.program.outputs if buffer.kept and buffer.name in inputs]
        dealt = [buffer.name for buffer in (*self.program.inputs, *kept) if buffer.dealt]
        parts = {name: splits[name].dealt(inputs[name]) for name in dealt}
        outputs, readings = executable.run_noting({**inputs, **parts}, arguments=arguments)
        for name in outputs.keys() & splits.keys():
            split, given = splits[name], outputs[name]
            outputs[name] = inputs[name] if name in dealt else np.empty(split.shape, given.dtype)
            split.join(given, outputs[name])
        return Ran(outputs, readings)

    @property
    def host_bytes(self) -> int:
        executable = self._executable
        return executable.host_bytes if executable else 0

    def release(self) -> None:
        """Give back the host's memory. The next run prepares it again."""
        self._executable = None
