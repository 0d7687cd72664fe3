"""Programs as text: one instruction a line, with the constants in an .npz file beside it."""

import functools
import json
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from mlu_sim import isa, limits
from mlu_sim.chip import BASIC_KEYS, DEFAULT_CHIP, Chip, chip_from_settings, load_chip, overridden
from mlu_sim.conversion import NAMED_FUNCTIONS
from mlu_sim.dtypes import STORED, Array
from mlu_sim.errors import Error
from mlu_sim.files import DAMAGED_ARCHIVE, read_arrays, read_text, write_arrays, write_text
from mlu_sim.isa.notation import (
    Arguments,
    Values,
    construct,
    line_parser,
    lookup,
    read_lines,
    spell,
    spell_fields,
)
from mlu_sim.isa.program import (
    Buffer,
    Kernel,
    Let,
    Loop,
    Parameter,
    Program,
    Repeat,
    Stack,
    Statement,
    Table,
)

FORMAT_VERSION = 1
_INSTRUCTIONS: dict[str, type[isa.Instruction]] = {
    kind.__name__.lower(): kind for kind in isa.Instruction.__args__ if kind is not isa.Collective
}
_INSTRUCTIONS |= dict.fromkeys(get_args(isa.Pattern), isa.Collective)
_DECLARATIONS: dict[str, type] = {
    "parameter": Parameter,
    **dict.fromkeys(("input", "output", "constant"), Buffer),
    "stack": Stack,
}
_GRAMMAR = "start: NAME arguments\n"


@dataclass(frozen=True)
class _Version:
    number: int


@dataclass(frozen=True)
class _Cards:
    count: int


@dataclass(frozen=True)
class _Setting:
    key: str
    value: str | float


@dataclass(frozen=True)
class _Scratch:
    dram: int = 0
    gsram: int = 0


def spell_instruction(instruction: isa.Instruction) -> str:
    mnemonic = isa.mnemonic_of(instruction)
    operands = spell_fields(instruction, skip=("pattern",))
    if isinstance(instruction, isa.Map):
        for name, kind in NAMED_FUNCTIONS.items():
            if isinstance(instruction.function, kind):
                mnemonic = name
                operands = operands[:2] + spell_fields(instruction.function)
    if isinstance(instruction, isa.Sync):
        operands[0] = instruction.queue
    return f"{mnemonic} {', '.join(operands)}"


def disassemble(program: Program) -> str:
    lines = [f"version {FORMAT_VERSION}"]
    lines += [f"chip {spell(k)}, {spell(v)}" for k, v in program.chip.stated_settings().items()]
    lines += [f"cards {program.cards}"] * (program.cards > 1)
    for word in _DECLARATIONS:
        for declared in getattr(program, f"{word}s"):
            name, *_ = vars(declared).values()
            lines.append(f"{word} {', '.join([name, *spell_fields(declared)[1:]])}")
    lines.append(f"scratch dram={program.dram_bytes}, gsram={program.gsram_bytes}")
    return "\n".join([*lines, *_spell_kernels(program.body, "")]) + "\n"


def _spell_kernels(body: Sequence[Kernel | Repeat], indent: str) -> Iterator[str]:
    for part in body:
        yield ""
        if isinstance(part, Repeat):
            yield f"{indent}repeat {part.variable}, {part.count}"
            yield from _spell_kernels(part.body, indent + "  ")
        else:
            layer, ops, cores, *rest = spell_fields(part, skip=("body", "table"))
            yield f"{indent}kernel {', '.join([layer, ops, f'cores={cores}', *rest])}"
            if part.table:
                place = part.table.memory, *spell_fields(part.table)[1:]
                yield f"{indent}  table {', '.join(place)}"
            yield from _spell_block(part.body, indent + "  ")
        yield f"{indent}end"


def _spell_block(body: Sequence[Statement], indent: str) -> Iterator[str]:
    for statement in body:
        if isinstance(statement, Loop):
            yield f"{indent}loop {statement.variable}, {statement.count}"
            yield from _spell_block(statement.body, indent + "  ")
            yield f"{indent}end"
        elif isinstance(statement, Let):
            yield f"{indent}let {statement.name}, {statement.value}"
        else:
            yield indent + spell_instruction(statement)


@functools.cache
def _parser() -> Callable[[str], Any]:
    return line_parser(_GRAMMAR, Values())


@dataclass
class _Reader:
    """Collects a program line by line."""

    settings: dict[str, object] = field(default_factory=dict)
    declared: defaultdict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    scratch: _Scratch = field(default_factory=_Scratch)
    cards: int = 1
    body: list[Kernel | Repeat] = field(default_factory=list)
    open_blocks: list[tuple[Any, list[Any]]] = field(default_factory=list)

    def read(self, line: str) -> None:
        token, arguments = _parser()(line).children
        word = str(token)
        if word == "end" and self.open_blocks:
            self._close()
        elif self.open_blocks and not isinstance(self.open_blocks[-1][0], Repeat):
            self._read_statement(word, arguments)
        elif word in ("kernel", "repeat"):
            self._open(Kernel if word == "kernel" else Repeat, arguments)
        elif word == "version":
            if (number := construct(_Version, arguments).number) != FORMAT_VERSION:
                raise Error(f"This lite-mlu reads assembly version {FORMAT_VERSION}, not {number}.")
        elif word == "chip":
            setting = construct(_Setting, arguments)
            self.settings[setting.key] = setting.value
        elif word == "cards":
            self.cards = construct(_Cards, arguments).count
        elif word == "scratch":
            self.scratch = construct(_Scratch, arguments)
        elif word in _DECLARATIONS:
            self.declared[word].append(construct(_DECLARATIONS[word], arguments))
        else:
            raise Error(f"{word!r} cannot stand outside a kernel.")

    def _open(self, kind: type[Repeat | Kernel | Loop], arguments: Arguments) -> None:
        if len(self.open_blocks) > limits.NESTING:
            raise Error(f"Loops nest more than {limits.NESTING} deep, which is the limit.")
        self.open_blocks.append((construct(kind, arguments, body=()), []))

    def _close(self) -> None:
        block, body = self.open_blocks.pop()
        outer: list[Any] = self.open_blocks[-1][1] if self.open_blocks else self.body
        outer.append(replace(block, body=tuple(body)))

    def _read_statement(self, word: str, arguments: Arguments) -> None:
        block, body = self.open_blocks[-1]
        if word == "loop":
            self._open(Loop, arguments)
        elif word == "table":
            if body or not isinstance(block, Kernel) or block.table:
                raise Error("A table is the first line of its kernel.")
            self.open_blocks[-1] = replace(block, table=construct(Table, arguments)), body
        elif word == "let":
            body.append(construct(Let, arguments))
        elif word in get_args(isa.Pattern):
            body.append(construct(isa.Collective, arguments, pattern=word))
        elif word in NAMED_FUNCTIONS:
            function = construct(NAMED_FUNCTIONS[word], Arguments([], arguments.named))
            body.append(construct(isa.Map, Arguments(arguments.positional, {}), function=function))
        else:
            body.append(construct(lookup(word, _INSTRUCTIONS, "instruction"), arguments))


def assemble(
    text: str, constants: Mapping[str, Array] | None = None, source: str = "assembly"
) -> Program:
    """Parse a program. Its `chip` lines change keys of the default chip."""
    program = _parse(text, source)
    return _with_data(program, constants or {}, "the constants")


def _parse(text: str, source: str) -> Program:
    reader = _Reader()
    read_lines(text, source, reader.read)
    if reader.open_blocks:
        raise Error(f"{source} stops inside a kernel or a loop: an 'end' is missing.")
    if not reader.declared["output"]:
        raise Error(f"{source} declares no output.")
    return Program(
        _chip_with(reader.settings),
        dram_bytes=reader.scratch.dram,
        gsram_bytes=reader.scratch.gsram,
        body=tuple(reader.body),
        inputs=tuple(reader.declared["input"]),
        outputs=tuple(reader.declared["output"]),
        constants=tuple(reader.declared["constant"]),
        stacks=tuple(reader.declared["stack"]),
        parameters=tuple(reader.declared["parameter"]),
        cards=reader.cards,
    )


def _chip_with(settings: Mapping[str, object]) -> Chip:
    """A program that names its chip means what a chip file would by a key that it leaves out."""
    default = load_chip(DEFAULT_CHIP)
    if "name" not in settings:
        return load_chip(default, settings)
    needed = {key: value for key, value in default.settings().items() if key in BASIC_KEYS}
    return chip_from_settings(overridden(needed, settings), str(settings["name"]))


def _with_data(program: Program, arrays: Mapping[str, Array], source: str) -> Program:
    data: dict[str, Callable[[], Array]] = {}
    dealt: dict[str, Callable[[int], Array]] = {}
    for buffer in program.constants:
        array, shape = arrays.get(buffer.memory), program.shape_on_host(buffer)
        if array is None or array.shape != shape or not _holds_numbers(array):
            spelt = json.dumps(shape)
            raise Error(f"In {source} there are no numbers {buffer.memory!r} of shape {spelt}.")
        if buffer.dealt:
            dealt[buffer.memory] = functools.partial(_part_of, array, buffer)
        else:
            data[buffer.memory] = functools.partial(array.astype, buffer.dtype, order="C")
    return replace(program, data=data, dealt_data=dealt)


def _part_of(parts: Array, buffer: Buffer, card: int) -> Array:
    return parts[card, ...].astype(buffer.dtype, order="C")


def _holds_numbers(array: Array) -> bool:
    return array.dtype.kind in "biuf" or array.dtype in STORED.values()


def constants_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.npz")


def save_program(program: Program, path: Path) -> None:
    """The constants replace no file but those of an earlier program at the same path."""
    beside = constants_path(path)
    if program.constants:
        if beside.exists() and not _holds_constants_of(path, beside):
            raise Error(f"The constants would replace {beside}. Remove it, or name another file.")
        arrays = {name: get() for name, get in program.data.items()}
        for name, on_card in program.dealt_data.items():
            arrays[name] = np.stack([on_card(card) for card in range(program.cards)])
        write_arrays(beside, arrays)
    write_text(path, disassemble(program))


def _holds_constants_of(program: Path, beside: Path) -> bool:
    try:
        with zipfile.ZipFile(beside) as archive:
            stored = {name.removesuffix(".npy") for name in archive.namelist()}
        declared = re.findall(r"^\s*constant (\w+)", program.read_text("utf-8-sig"), re.MULTILINE)
    except (OSError, *DAMAGED_ARCHIVE):
        return False
    return stored == set(declared)


def load_program(path: Path) -> Program:
    program = _parse(read_text(path), str(path))
    beside = constants_path(path)
    return _with_data(program, read_arrays(beside) if program.constants else {}, str(beside))
