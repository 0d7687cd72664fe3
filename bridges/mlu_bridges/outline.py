"""What a reader wants to know of each layer's schedule."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from mlu_bridges.graph import Accumulating, Graph, Operator, Product
from mlu_bridges.kernel.launch import Launch


@dataclass(frozen=True)
class TiledAxis:
    role: str
    size: int
    tile: int


@dataclass(frozen=True)
class PlacedOperand:
    role: str  # input, weights or output
    dtype: str
    memory: str  # dram, gsram, or wram for a filter that earlier layers load


@dataclass(frozen=True)
class LayerOutline:
    """The tiles and the operands are those of its largest kernel."""

    shapes: dict[str, list[list[int]]] = field(default_factory=dict)  # by role
    group: str | None = None
    tiles: list[TiledAxis] = field(default_factory=list)
    operands: list[PlacedOperand] = field(default_factory=list)
    resident_bytes: int = 0


class Outline:
    def __init__(self, graph: Graph, launches: Sequence[Launch]) -> None:
        self._graph, self._launches = graph, launches

    @cached_property
    def layers(self) -> dict[str, LayerOutline]:
        operators, launches = defaultdict(list), defaultdict(list)
        for op in self._graph.operators:
            operators[op.layer].append(op)
        for launch in self._launches:
            launches[launch.layer].append(launch)
        found = {}
        for layer, own in launches.items():
            found[layer] = outline = self._outline(operators[layer], own)
            groups = self._names_by_turn(outline.group)
            for turn, name in enumerate(self._names_by_turn(layer)):
                found[name] = replace(outline, group=groups[turn] if groups else outline.group)
        return found

    def _names_by_turn(self, layer: str | None) -> tuple[str, ...]:
        return self._graph.layers_by_turn.get(layer or "", ())

    def _outline(self, operators: Sequence[Operator], launches: Sequence[Launch]) -> LayerOutline:
        kernel = max(launches, key=_work).kernel
        return LayerOutline(
            shapes=self._shapes(operators),
            group=next((own.group for own in launches if own.group), None),
            tiles=[TiledAxis(axis.role, axis.size, axis.extent) for axis in kernel.axes],
            operands=_operands(max(launches, key=_work)),
            resident_bytes=max(own.resident_bytes for own in launches),
        )

    def _shapes(self, operators: Sequence[Operator]) -> dict[str, list[list[int]]]:
        """Without the constants of an epilogue, such as scales and biases."""
        nodes = self._graph.nodes
        made = [op.out for op in operators]
        read = dict.fromkeys(name for op in operators for name in op.reads)
        minor = {n for op in operators if isinstance(op, Accumulating) for n in op.extras}
        minor |= {n for op in operators if isinstance(op, Product) for n in op.w_parts[1:]}
        by_role = {
            "input": [name for name in read if name not in made and not nodes[name].constant],
            "weights": [name for name in read if nodes[name].constant and name not in minor],
            "output": [name for name in made if name not in read],
        }
        return {role: [list(nodes[n].shape) for n in names] for role, names in by_role.items()}


def _work(launch: Launch) -> tuple[bool, int]:
    points = math.prod(axis.size for axis in launch.kernel.axes)
    return bool(launch.kernel.axes_with("columns")), points


def _operands(launch: Launch) -> list[PlacedOperand]:
    kernel = launch.kernel
    constants = (own for own in kernel.tensors if own.constant)
    weights = max(constants, key=lambda own: math.prod(own.shape), default=None)
    by_role = {
        "input": [
            own for own in kernel.tensors if not (own.constant or own.name in kernel.written)
        ],
        "weights": [weights] if weights else [],
        "output": [own for own in kernel.tensors if own.name in kernel.written],
    }
    found = (
        PlacedOperand(role, own.dtype.name, "wram" if own.held else own.memory)
        for role, tensors in by_role.items()
        for own in tensors
    )
    return list(dict.fromkeys(found))
