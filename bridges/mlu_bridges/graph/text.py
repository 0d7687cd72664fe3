"""The MLU graph as text and back. The text holds no values, so parsed constants have none."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import lark

from mlu_bridges.graph.ir import Block, Graph, Parameter
from mlu_bridges.graph.operators import OPERATORS, Layout, Map, Node, Operator, row_major
from mlu_sim.conversion import NAMED_FUNCTIONS
from mlu_sim.errors import Error
from mlu_sim.isa.notation import (
    Arguments,
    Name,
    Values,
    coerce,
    construct,
    dtype_named,
    line_parser,
    lookup,
    read_lines,
    spell,
    spell_fields,
)

_GRAMMAR = """
start: NAME NAME ":" NAME indices layout settings -> node
     | NAME "=" NAME arguments -> operator
     | NAME STRING "=" NAME -> port
     | NAME ":" arguments -> declaration
settings: ("@" arguments)?
layout: (NAME | indices)?
"""
_NAMED_LAYOUTS: dict[str, Layout] = {"NCHW": (0, 1, 2, 3), "NHWC": (0, 2, 3, 1)}


@dataclass(frozen=True)
class _Cards:
    count: int


_DECLARATIONS: dict[str, type] = {"block": Block, "parameter": Parameter, "cards": _Cards}
_OPERATORS: dict[str, type[Operator]] = {kind.__name__.lower(): kind for kind in OPERATORS}


def print_graph(graph: Graph) -> str:
    declared = (*graph.parameters, *graph.blocks)
    lines = [f"{type(own).__name__.lower()}: {', '.join(spell_fields(own))}" for own in declared]
    lines += [f"cards: {graph.cards}"] * (graph.cards > 1)
    lines += [_spell_node(node) for node in graph.nodes.values()]
    lines += [f"input {spell(label)} = {name}" for label, name in graph.inputs.items()]
    lines += map(_spell_operator, graph.operators)
    lines += [f"output {spell(label)} = {name}" for label, name in graph.outputs.items()]
    return "\n".join(lines) + "\n"


def _spell_node(node: Node) -> str:
    names = {layout: f" {name}" for name, layout in _NAMED_LAYOUTS.items()}
    plain = "" if node.layout == row_major(node.rank) else f" {spell(node.layout)}"
    layout = names.get(node.layout, plain)
    settings = spell_fields(node, skip=("kind", "name", "dtype", "shape", "layout", "constant"))
    rest = f" @ {', '.join(settings)}" if settings else ""
    return f"{node.kind} {node.name}: {node.dtype}{spell(node.shape)}{layout}{rest}"


def _spell_operator(operator: Operator) -> str:
    mnemonic = type(operator).__name__.lower()
    origin = ("layer", "ops")
    operands = spell_fields(operator, skip=("out", *origin))
    if isinstance(operator, Map):
        for name, kind in NAMED_FUNCTIONS.items():
            if isinstance(operator.function, kind):
                mnemonic = name
                operands = operands[:1] + spell_fields(operator.function)
    operands += [f"{key}={spell(value)}" for key in origin if (value := getattr(operator, key))]
    return f"{operator.out} = {mnemonic} {', '.join(operands)}"


@dataclass(frozen=True)
class _Port:
    role: str
    label: str
    name: Name


@lark.v_args(inline=True)
class _Lines(Values):
    def layout(self, given: object = None) -> object:
        return lookup(str(given), _NAMED_LAYOUTS, "layout") if isinstance(given, str) else given

    def settings(self, given: Arguments | None = None) -> dict[str, Any]:
        return given.named if given else {}

    def declaration(self, word: str, arguments: Arguments) -> object:
        return construct(lookup(str(word), _DECLARATIONS, "declaration"), arguments)

    def node(self, kind: str, name: str, dtype: str, shape: Any, layout: Any, named: Any) -> Node:
        layout = row_major(len(shape)) if layout is None else layout
        parts = [str(kind), str(name), dtype_named(str(dtype)), shape, layout]
        node = construct(Node, Arguments(parts, named))
        if sorted(node.layout) != list(range(node.rank)):
            raise Error(f"{spell(layout)} is not an order of {node.rank} axes.")
        return node

    def operator(self, out: str, mnemonic: str, arguments: Arguments) -> Operator:
        if mnemonic not in NAMED_FUNCTIONS:
            return construct(
                lookup(str(mnemonic), _OPERATORS, "operator"), arguments, out=Name(out)
            )
        named = dict(arguments.named)
        origin: dict[str, Any] = {key: named.pop(key) for key in ("layer", "ops") if key in named}
        function = construct(NAMED_FUNCTIONS[mnemonic], Arguments([], named))
        return construct(
            Map, Arguments(arguments.positional, origin), out=Name(out), function=function
        )

    def port(self, role: str, label: str, name: str) -> _Port:
        return _Port(str(role), self.string(label), coerce(str(name), Name, "a name"))


@functools.cache
def _parser() -> Callable[[str], Any]:
    return line_parser(_GRAMMAR, _Lines())


def parse_graph(text: str, source: str = "graph") -> Graph:
    nodes: dict[Name, Node] = {}
    ports: dict[str, dict[str, Name]] = {"input": {}, "output": {}}
    operators: list[Operator] = []
    declared: dict[type, list[Any]] = {Block: [], Parameter: [], _Cards: [_Cards(1)]}

    def read(line: str) -> None:
        item = _parser()(line)
        if type(item) in declared:
            declared[type(item)].append(item)
            return
        if isinstance(item, Node):
            nodes[item.name] = item
            return
        for name in [item.name] if isinstance(item, _Port) else [item.out, *item.reads]:
            if name not in nodes:
                raise Error(f"The node {name} is not declared.")
        if isinstance(item, _Port):
            lookup(item.role, ports, "declaration")[item.label] = item.name
        else:
            operators.append(item)

    read_lines(text, source, read)
    blocks, parameters, cards = map(tuple, declared.values())
    return Graph(
        nodes,
        ports["input"],
        ports["output"],
        tuple(operators),
        blocks,
        parameters,
        cards[-1].count,
    )
