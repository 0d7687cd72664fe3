"""Lays filters out in the order of their tiles, where DRAM would lose time on short runs.

A panel is as wide as the array, or half, and holds the whole sum, so any tile is a few long runs.
"""

import math
from dataclasses import replace

from mlu_bridges.graph import ExpertMatMul, Graph, MatMul, Node, Product, TileField
from mlu_bridges.lowering.pipeline import BANKS
from mlu_bridges.tiling.candidates import leaves_cores_idle
from mlu_sim.chip import Chip
from mlu_sim.dtypes import FLOAT32
from mlu_sim.isa.operands import DRAM
from mlu_sim.timing.costs import kind_of

_SHALLOW = 8  # blocks of the array; a tile is seldom deeper, unless it takes the whole sum
_MOST_IN_A_BYTE = 4
_SPARE = 4  # times its least tile, for what goes with it


def lay_in_panels(graph: Graph, chip: Chip) -> Graph:
    kind, width = kind_of(chip, DRAM), chip.matrix.cols
    depth = _SHALLOW * chip.matrix.rows
    if not (kind and depth < kind.opening):
        return graph
    nodes = dict(graph.nodes)
    for op in (op for op in graph.operators if isinstance(op, MatMul | ExpertMatMul)):
        w = nodes[op.w]
        axis = int(isinstance(op, ExpertMatMul))  # of its columns
        columns, terms = w.shape[axis], math.prod(w.shape[axis + 1 :])
        is_matrix = w.kind == "filter" and w.rank == axis + 1 + op.depth_axes
        if is_matrix and columns > width and terms >= depth and _has_room(op, w, axis, chip):
            rows = nodes[op.out].size // columns
            if isinstance(op, ExpertMatMul):  # each tile of rows takes the array by itself
                rows = op.assumed[TileField.TILES] * chip.matrix.rows
            is_halved = width % 2 == 0 and leaves_cores_idle(rows, columns, chip)
            panel = width // 2 if is_halved else width
            for part in (nodes[name] for name in op.w_parts):
                if part.shape[axis] == columns and part.size > columns:
                    layout = (*(own for own in range(part.rank) if own != axis), axis)
                    nodes[part.name] = replace(part, layout=layout, panel=panel)
    return replace(graph, nodes=nodes)


def _has_room(op: Product, w: Node, axis: int, chip: Chip) -> bool:
    """A tile takes whole panels, and whole blocks of narrow weights."""
    weights = chip.matrix.cols * math.prod(w.shape[axis + 2 :])
    stored = BANKS * weights * w.dtype.itemsize
    widened = weights * FLOAT32.itemsize * _MOST_IN_A_BYTE if op.widen else 0
    return _SPARE * (stored + widened) <= min(chip.nram_bytes, chip.wram_bytes)
