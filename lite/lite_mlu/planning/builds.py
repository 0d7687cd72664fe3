"""The builds that a model's plans share."""

import threading
import weakref
from typing import TypeAlias

from lite_mlu.planning.build import Build
from mlu_bridges.compile import Compiler
from mlu_bridges.graph import Graph
from mlu_sim.dtypes import Shape

# The kinds and shapes of a graph's results. Graphs with many in common are likely to share kernels.
_Results: TypeAlias = frozenset[tuple[type, Shape]]


class Builds:
    """Equal graphs share one, for as long as any plan has it."""

    def __init__(self, compiler: Compiler) -> None:
        self.count = 0
        self._compiler = compiler
        self._known: weakref.WeakValueDictionary[Graph, Build] = weakref.WeakValueDictionary()
        self._results: weakref.WeakKeyDictionary[Build, _Results] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def get(self, graph: Graph, packs_ahead: bool) -> Build:
        with self._lock:
            build = self._known.get(graph)
            if build is None:
                results = frozenset((type(op), graph.nodes[op.out].shape) for op in graph.operators)
                build = Build(graph, self._compiler, self._nearest(results), packs_ahead)
                self._known[graph], self._results[build] = build, results
                self.count += 1
            return build

    def _nearest(self, wanted: _Results) -> Build | None:
        latest_first = reversed(list(self._results))
        return max(latest_first, key=lambda build: len(self._results[build] & wanted), default=None)
