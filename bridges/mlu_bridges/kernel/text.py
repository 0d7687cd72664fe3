"""A kernel as text and back: one declaration or statement a line."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, get_args

from mlu_bridges.graph import Parameter
from mlu_bridges.kernel import ir
from mlu_sim import isa
from mlu_sim.conversion import NAMED_FUNCTIONS
from mlu_sim.errors import Error
from mlu_sim.isa.notation import (
    Arguments,
    Values,
    construct,
    line_parser,
    lookup,
    read_lines,
    spell_fields,
)
from mlu_sim.isa.text import spell_instruction

_DECLARATIONS = (Parameter, ir.Axis, ir.Tensor, ir.Buffer)
_STAGES = (ir.Copy, ir.Map, ir.Gather, ir.Reduce, ir.MatMul, ir.Conv, ir.Collective, ir.Send)
_KINDS: dict[str, type] = {
    kind.__name__.lower(): kind for kind in (*_DECLARATIONS, *_STAGES, ir.Loop, *get_args(isa.Sync))
}


def print_kernel(kernel: ir.Kernel) -> str:
    return "\n".join([*map(_spell, kernel.declarations), *_spell_block(kernel.body, "")]) + "\n"


def _spell(item: object) -> str:
    if isinstance(item, isa.Sync):
        return spell_instruction(item)
    word = type(item).__name__.lower()
    fields = spell_fields(item, skip=("body",))
    if isinstance(item, ir.Map):
        for name, kind in NAMED_FUNCTIONS.items():
            if isinstance(item.function, kind):
                word = name
                fields = fields[:2] + spell_fields(item.function)
    return f"{word} {', '.join(fields)}"


def _spell_block(body: Sequence[ir.Statement], indent: str) -> Iterator[str]:
    for statement in body:
        yield indent + _spell(statement)
        if isinstance(statement, ir.Loop):
            yield from _spell_block(statement.body, indent + "  ")
            yield f"{indent}end"


@functools.cache
def _parser() -> Callable[[str], Any]:
    return line_parser("start: NAME arguments\n", Values())


def parse_kernel(text: str, source: str = "kernel") -> ir.Kernel:
    declared: dict[type, list[Any]] = {kind: [] for kind in _DECLARATIONS}
    blocks: list[list[ir.Statement]] = [[]]  # the open ones; a loop is the last of that before

    def read(line: str) -> None:
        word, arguments = _parser()(line).children
        if word == "end":
            if len(blocks) == 1:
                raise Error("There is no loop to end.")
            body = blocks.pop()
            loop = blocks[-1].pop()
            assert isinstance(loop, ir.Loop)
            blocks[-1].append(replace(loop, body=tuple(body)))
            return
        item = _item(str(word), arguments)
        declared.get(type(item), blocks[-1]).append(item)
        if isinstance(item, ir.Loop):
            blocks.append([])

    read_lines(text, source, read)
    if len(blocks) > 1:
        raise Error(f"{source} stops inside a loop: an 'end' is missing.")
    parameters, axes, tensors, buffers = map(tuple, declared.values())
    return ir.Kernel(axes, tensors, buffers, tuple(blocks[0]), parameters)


def _item(word: str, arguments: Arguments) -> Any:
    if word not in NAMED_FUNCTIONS:
        return construct(lookup(word, _KINDS, "declaration or statement"), arguments)
    function = construct(NAMED_FUNCTIONS[word], Arguments([], arguments.named))
    return construct(ir.Map, Arguments(arguments.positional, {}), function=function)
