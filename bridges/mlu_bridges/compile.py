"""The pipeline from an MLU graph to a program."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mlu_bridges.cross_layer.chunking import in_chunks
from mlu_bridges.cross_layer.first_tiles import first_tiles
from mlu_bridges.cross_layer.late_loads import with_late_loads
from mlu_bridges.cross_layer.prefetching import prefetching
from mlu_bridges.graph import Graph
from mlu_bridges.kernel.launch import Launch
from mlu_bridges.lowering.program import lower
from mlu_bridges.memory.addressing import addressed
from mlu_bridges.memory.allocation import allocate
from mlu_bridges.memory.declarations import declare
from mlu_bridges.memory.placement import place
from mlu_bridges.passes import optimize, pipeline_for
from mlu_bridges.passes.repeats import merge_repeats
from mlu_bridges.pins import NO_PINS, Pins
from mlu_bridges.select.exchange_kernels import with_overlaps
from mlu_bridges.select.kernels import kernels_of
from mlu_bridges.select.merging import merged
from mlu_bridges.sharding.parallelism import ONE_CARD, Parallelism
from mlu_bridges.sharding.split import Split
from mlu_bridges.sharding.tensors import Sharded, shard
from mlu_bridges.techniques import Techniques
from mlu_bridges.tiling.search import Tiler
from mlu_bridges.tiling.tile import cores_used
from mlu_sim.chip import Chip
from mlu_sim.errors import Error
from mlu_sim.isa.program import Program


class Compiled(NamedTuple):
    graph: Graph  # after the passes
    launches: Sequence[Launch]  # the last form of each kernel before its waits
    program: Program
    splits: Mapping[str, Split]  # of the inputs and outputs that are dealt to the cards
    untiled: Sequence[Launch]  # as the search met them
    users_passes: Sequence[str]


class Compiler:
    def __init__(
        self,
        chip: Chip,
        techniques: Techniques,
        parallelism: Parallelism = ONE_CARD,
        pins: Pins = NO_PINS,
    ) -> None:
        self.chip = chip
        self.techniques = techniques
        self.parallelism = parallelism
        self.pins = pins
        self._tilers: dict[int, Tiler] = {}  # by the clusters in use

    def compile(self, graph: Graph) -> Compiled:
        tiler, techniques = self.tiler_for(graph), self.techniques
        graph, splits = self.for_one_card(graph)
        pipeline = pipeline_for(self.chip, techniques)
        graph = optimize(graph, pipeline)
        placement = place(graph)
        launches = list(kernels_of(placement, tiler, self.pins))
        if techniques.merging:
            launches = merged(launches, placement, tiler)
        launches = list(with_overlaps(launches))
        declared = declare(placement, launches)
        launches, lives = in_chunks(launches, placement.nodes, declared.memories, tiler, techniques)
        allocation = allocate(lives, tiler.chip)
        launches = with_late_loads(addressed(launches, lives, allocation), tiler.chip)
        tiled, prefetches = prefetching(launches, tiler, techniques)
        firsts = first_tiles(launches, tiled, tiler) if techniques.prefetching else []
        body = lower(tiled, tiler.chip, prefetches, firsts)
        tiler.cache.save()
        program = declared.program(self.chip, allocation, body)
        users = [own.name for own in pipeline if own.follows]
        return Compiled(graph, tiled, program, splits, launches, users)

    def graph_after(self, graph: Graph, last: str) -> Graph:
        """After the pass with that name, or before all."""
        pipeline = pipeline_for(self.chip, self.techniques)
        counts = {"start": 0} | {own.name: count for count, own in enumerate(pipeline, 1)}
        if last not in counts:
            raise Error(f"There is no pass {last!r}. They are {', '.join(counts)}.")
        return optimize(self.for_one_card(graph).graph, pipeline[: counts[last]])

    def for_one_card(self, graph: Graph) -> Sharded:
        if self.parallelism.tensor == 1:
            return Sharded(graph, {})
        return shard(merge_repeats(graph), self.parallelism, self.chip)

    def tiler_for(self, graph: Graph) -> Tiler:
        clusters = _clusters_in_use(self.chip, graph)
        if clusters not in self._tilers:
            self._tilers[clusters] = Tiler(self.chip.model_copy(update={"clusters": clusters}))
        return self._tilers[clusters]


def _clusters_in_use(chip: Chip, graph: Graph) -> int:
    """With whole items, the fewest that finish the batch as soon as all would."""
    if not chip.compiler.whole_items:
        return chip.clusters
    inputs = (graph.nodes[name] for name in graph.inputs.values())
    items = max((node.shape[0] for node in inputs if node.rank > 1), default=1)
    return int(cores_used(max(items, 1), chip.clusters))
