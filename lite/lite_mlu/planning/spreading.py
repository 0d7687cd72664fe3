"""Whether plans use the cards that were asked for, and how many cards a model would need."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lite_mlu.planning.plan import ChipStep, Plan
from mlu_bridges.compile import Compiler
from mlu_bridges.graph import Graph
from mlu_bridges.sharding.flow import constant_bytes
from mlu_bridges.sharding.parallelism import Parallelism
from mlu_bridges.sharding.stages import in_stages
from mlu_bridges.sharding.tensors import can_shard
from mlu_bridges.techniques import Techniques
from mlu_sim import limits
from mlu_sim.chip import Chip
from mlu_sim.errors import Error

_USUAL_SERVER = 8  # cards
_MOST_TRIED = 6


def check_spread(plans: Sequence[Plan], parallelism: Parallelism) -> None:
    if parallelism.cards == 1:
        return
    steps = [step for plan in plans for step in plan.steps if isinstance(step, ChipStep)]
    stages = max((step.stage + 1 for step in steps), default=1)
    if stages < parallelism.stages:
        raise Error(
            f"The model's layers cannot be shared among {parallelism.stages} stages. "
            f"pipeline_parallel can be at most {stages}."
        )
    if parallelism.tensor > 1 and not any(step.build.program.dealt_data for step in steps):
        raise Error(
            f"The model has no weights that {parallelism.tensor} cards could share. "
            "tensor_parallel can only be 1."
        )


class _Held(NamedTuple):
    """Bytes on the busiest card, with any cache at its capacity."""

    weights: int
    ports: int


def fewest_cards(
    graphs: Sequence[Graph], now: Parallelism, chip: Chip, ports: int, scratch: int
) -> Parallelism | None:
    """A card `now` needs so many bytes for `ports` and `scratch`. Only the first are shared out."""
    held, room = _held(graphs, now, chip), chip.dram.capacity_bytes - scratch
    least = (held.weights + ports) * now.cards / max(room, 1)
    for tried in itertools.islice(_candidates(graphs, now, chip, least), _MOST_TRIED):
        weights, own_ports = _held(graphs, tried, chip)
        if weights + ports * own_ports / held.ports <= room:
            return tried
    return None


def _candidates(
    graphs: Sequence[Graph], now: Parallelism, chip: Chip, least: float
) -> Iterator[Parallelism]:
    """The cards of a server share each layer, and further servers are further stages."""
    widest = 1
    together = chip.interconnect.cards_per_server or _USUAL_SERVER
    for count in (count for count in range(together, 1, -1) if together % count == 0):
        if all(can_shard(graph, Parallelism(count), chip) for graph in graphs):
            widest = count
            break
    shapes = [(count, 1) for count in range(2, widest) if widest % count == 0]
    shapes += [(widest, stages) for stages in range(1, limits.CARDS // widest + 1)]
    for tensor, stages in shapes:
        if tensor * stages > now.cards and tensor * stages >= least:
            yield Parallelism(tensor, stages, now.deals_experts)


def _held(graphs: Sequence[Graph], parallelism: Parallelism, chip: Chip) -> _Held:
    compiler = Compiler(chip, Techniques(), parallelism)
    weights, ports = Counter[int](), Counter[int]()
    for stage, whole in itertools.chain(*in_stages(graphs, parallelism)):
        graph = compiler.for_one_card(whole).graph
        weights[stage] += sum(map(constant_bytes, graph.nodes.values()))
        for label, name in {**graph.inputs, **graph.outputs}.items():
            node = graph.nodes[name]
            ports[stage] += node.size * node.dtype.itemsize * len(graph.labels_by_turn(label))
    return _Held(max(weights.values()), max(ports.values()))
