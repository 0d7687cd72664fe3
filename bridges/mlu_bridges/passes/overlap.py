"""Cuts a product into chunks, so that the cards add each up while the next is made."""

import math
from dataclasses import replace
from functools import partial

from mlu_bridges.graph import AllReduce, Concat, Graph, MatMul, Operator, Reshape, Slice
from mlu_bridges.passes.rewriting import Rewriter, rewrite
from mlu_bridges.sharding.algorithms import fastest_all_reduce
from mlu_sim.chip import Chip
from mlu_sim.formats import product_format
from mlu_sim.isa.notation import Name
from mlu_sim.timing.costs import launch_cycles

_CHUNKS = (2, 4)
_WORTH_IT = 0.98  # of the cycles; smaller products also use the cores less well


def overlap_exchanges(graph: Graph, chip: Chip) -> Graph:
    if graph.cards == 1:
        return graph
    users = graph.users()

    def rule(rewriter: Rewriter, op: Operator) -> list[Operator] | None:
        if not isinstance(op, AllReduce):
            return None
        maker: Operator | None = op
        while isinstance(maker, Reshape) or maker is op:
            assert isinstance(maker, Reshape | AllReduce)
            maker = rewriter.producers.get(maker.x) if len(users[maker.x]) == 1 else None
        if not isinstance(maker, MatMul) or rewriter.nodes[maker.w].rank > 1 + maker.depth_axes:
            return None
        count = _chunks_for(maker, rewriter, graph.cards, chip)
        return _in_chunks(maker, op, count, rewriter) if count > 1 else None

    return rewrite(graph, rule)


def _axis_of_rows(shape: tuple[int, ...]) -> int:
    """Counted from the end."""
    return max(range(-len(shape), -1), key=shape.__getitem__)


def _chunks_for(op: MatMul, graph: Rewriter, cards: int, chip: Chip) -> int:
    x, out = graph.nodes[op.x], graph.nodes[op.out]
    number_format = product_format(x.dtype, op.wide_type or graph.nodes[op.w].dtype)
    assert number_format
    multiplying = chip.cycles_at_peak({number_format.name: out.size * x.shape[-1]})
    weights = sum(graph.nodes[name].size * graph.nodes[name].dtype.itemsize for name in op.w_parts)

    def cycles(count: int) -> float:
        product = max(multiplying / count, weights / chip.dram.streamed_per_cycle)
        exchange = fastest_all_reduce(out.size // count, out.dtype.itemsize, cards, chip).cycles
        waits = launch_cycles(chip) + 2 * chip.dram.latency
        first = product + exchange + waits + launch_cycles(chip)
        # A further product has no barrier, since it runs beside an exchange.
        return first + (count - 1) * (max(product, exchange) + waits)

    rows = out.shape[_axis_of_rows(out.shape)]
    best = min((count for count in _CHUNKS if count <= rows), key=cycles, default=1)
    return best if cycles(best) < _WORTH_IT * cycles(1) else 1


def _in_chunks(product: MatMul, total: AllReduce, count: int, graph: Rewriter) -> list[Operator]:
    out = graph.nodes[product.out]
    axis = _axis_of_rows(out.shape)
    size, each = out.shape[axis], math.ceil(out.shape[axis] / count)
    operators: list[Operator] = []
    sums = []

    def chunk_of(name: Name, rows: range) -> Name:
        node = graph.nodes[name]
        if name in product.w_parts or node.rank < -axis or node.shape[axis] != size:
            return name
        shape, starts = list(node.shape), [0] * node.rank
        shape[axis], starts[axis] = len(rows), rows.start
        part = graph.tensor(node.dtype, tuple(shape))
        if name != product.out:
            operators.append(Slice(part, name, tuple(starts), (1,) * node.rank, **product.origin))
        return part

    for start in range(0, size, each):
        rows = range(start, min(start + each, size))
        chunk = product.renamed(partial(chunk_of, rows=rows))
        sums.append(graph.tensor(out.dtype, graph.nodes[chunk.out].shape))
        operators += [chunk, replace(total, out=sums[-1], x=chunk.out)]
    joined = graph.tensor(out.dtype, out.shape)
    operators.append(Concat(joined, tuple(sums), out.rank + axis, **total.origin))
    return [*operators, Reshape(total.out, joined, **total.origin)]
