"""Finds the results that can stay narrow between layers."""

from collections.abc import Mapping

from mlu_bridges.graph import (
    Accumulating,
    Conv,
    Graph,
    Map,
    Operator,
    Pool,
    Product,
    Reduce,
    keeps_scale,
)
from mlu_bridges.graph.fillers import holding_fillers
from mlu_bridges.passes import simplify
from mlu_bridges.passes.fusion import fuse
from mlu_bridges.passes.narrowing import narrow_early, narrows
from mlu_bridges.passes.repeats import merge_repeats
from mlu_bridges.precision import Precision
from mlu_sim.dtypes import FLOAT32
from mlu_sim.isa.notation import Name


def narrow_results(
    whole: Graph, layers: Mapping[Name, str], precision: Precision
) -> dict[str, int | None]:
    """The layers, each with the axis along which its readers can take a factor for each channel.

    These are the float32 tensors that fusion leaves in memory, if they lie between products in the
    default format, and are feature maps or are rounded for a product anyway.
    """
    graph = fuse(narrow_early(merge_repeats(simplify(whole))))
    users = graph.users()
    operators = {op.out: op for op in graph.operators}
    reaches_narrow = _reaching_narrow_products(graph, precision) - holding_fillers(graph)
    feature_maps: set[Name] = set()
    found: dict[str, int | None] = {}
    for op in graph.operators:
        node = graph.nodes[op.out]
        follows = not isinstance(op, Product | Reduce) and not feature_maps.isdisjoint(op.reads)
        if (isinstance(op, Conv) or follows) and max(node.shape[2:], default=1) > 1:
            feature_maps.add(op.out)
        if not (node.dtype == FLOAT32 and op.out in layers and op.out in reaches_narrow):
            continue
        readers = [operators[name] for name in users[op.out] if name]
        is_operand = any(isinstance(own, Map) and narrows(graph.nodes, own) for own in readers)
        is_computed = isinstance(op, Map | Accumulating) and not keeps_scale(op, 1)
        takes_codes = all(_widens_as_it_reads(own) or keeps_scale(own, 1) for own in readers)
        is_wanted = op.out in feature_maps or (is_operand and len(readers) > 1)
        if is_computed and takes_codes and is_wanted and not _is_wide(op, precision):
            axis = 1 if op.out in feature_maps else node.rank - 1
            found[layers[op.out]] = axis if all(map(_widens_as_it_reads, readers)) else None
    return found


def _widens_as_it_reads(op: Operator) -> bool:
    return isinstance(op, Map | Accumulating) and not isinstance(op, Pool)


def _is_wide(op: Operator, precision: Precision) -> bool:
    return isinstance(op, Product) and precision.of(op.layer) is not precision.default


def _reaching_narrow_products(graph: Graph, precision: Precision) -> set[Name]:
    """The tensors from which each path meets a product in the default format, before any output."""
    users = graph.users()
    found: set[Name] = set()
    passing: set[Name | None] = set()  # the operators that may read them, by their results
    for op in reversed(graph.operators):
        if users[op.out] <= passing:
            found.add(op.out)
        if not _is_wide(op, precision) and (isinstance(op, Product) or op.out in found):
            passing.add(op.out)
    return found
