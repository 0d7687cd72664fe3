"""Dataclasses as lines of text and back. The assembly and the MLU graph's text share this."""

import dataclasses
import functools
import json
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import lark
import numpy as np

from mlu_sim.dtypes import STORED, DType
from mlu_sim.errors import Error, suggestion
from mlu_sim.formula import Formula, Ref, Step
from mlu_sim.isa.index import Expression, Index, Variable, combine, entry
from mlu_sim.isa.operands import Box, Tile, View

T = TypeVar("T")
_WORDS: dict[str, bool | None] = {"true": True, "false": False, "none": None}
_LONGEST_LINE = 100_000
_DEEPEST_EXPRESSION = 100


class Name(str):
    """An identifier, which is written without quotes."""

    __slots__ = ()


def renamed(value: Any, rename: Callable[[Name], Name]) -> Any:
    """A field's value, with the names in it changed."""
    if isinstance(value, tuple):
        return tuple(renamed(item, rename) for item in value)
    return rename(value) if isinstance(value, Name) else value


class Arguments(NamedTuple):
    positional: list[Any]
    named: dict[str, Any]


def spell(value: object) -> str:
    match value:
        case bool() | None:
            return str(value).lower()
        case Name():
            return value
        case str():
            return json.dumps(value, ensure_ascii=not value.isprintable())
        case tuple() | list():
            return f"[{', '.join(map(spell, value))}]"
        case Tile() | View():
            where = f"{value.memory}[{value.offset}]:{value.dtype}"
            return f"{where}{spell(value.shape)} by {spell(value.strides)}"
        case Box(view, origin):
            return f"{spell(view)} @ {spell(origin)}"
        case Formula():
            return _spell_formula(value)
    return str(value)


def _spell_formula(formula: Formula) -> str:
    names = [f"x{i}" for i in range(formula.arity)] + [f"s{i}" for i in range(len(formula.steps))]
    steps = []
    for name, step in zip(names[formula.arity :], formula.steps, strict=True):
        args = (names[arg.position] if isinstance(arg, Ref) else spell(arg) for arg in step.args)
        suffix = "" if step.dtype is None else f".{step.dtype}"
        steps.append(f"{name} = {step.op}{suffix}({', '.join(args)})")
    return f"{{{', '.join(names[: formula.arity])} -> {'; '.join(steps)}}}"


def spell_fields(record: Any, skip: Sequence[str] = ()) -> list[str]:
    """Required fields by position, then those that differ from their default by name."""
    positional = []
    named = []
    for field in dataclasses.fields(record):
        value = getattr(record, field.name)
        if field.name in skip:
            continue
        if field.default is dataclasses.MISSING and not field.kw_only:
            positional.append(spell(value))
        elif value != field.default:
            named.append(f"{field.name}={spell(value)}")
    return positional + named


def construct(kind: type[T], arguments: Arguments, **given: object) -> T:
    """Build a dataclass from parsed arguments, which must have the types that it declares."""
    hints = _hints(typing.cast(Any, kind))
    fields = dataclasses.fields(typing.cast(Any, kind))
    order = [field.name for field in fields if not field.kw_only and field.name not in given]
    if len(arguments.positional) > len(order):
        raise Error(f"There are too many operands; it takes {', '.join(order)}.")
    values = dict(zip(order, arguments.positional, strict=False)) | arguments.named
    for name, value in values.items():
        if name not in hints or name in given:
            raise Error(f"There is no operand {name!r}. {suggestion(name, hints)}")
        values[name] = coerce(value, hints[name], name)
    for field in fields:
        if field.default is dataclasses.MISSING and field.name not in values | given:
            raise Error(f"The operand {field.name!r} is missing.")
    return kind(**values, **given)


@functools.cache
def _hints(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def coerce(value: Any, hint: Any, name: str) -> Any:
    """The value as the type `hint`. A bare word can stand for a string or a number format."""
    origin = typing.get_origin(hint)
    options = typing.get_args(hint)
    word = value.name if isinstance(value, Variable) else value
    if origin in (types.UnionType, typing.Union):
        for option in options:
            try:
                return coerce(value, option, name)
            except Error:
                continue
    elif origin is tuple and isinstance(value, tuple):
        return tuple(coerce(item, options[0], name) for item in value)
    elif origin is np.dtype:
        return dtype_named(str(word))
    elif origin is typing.Literal and word in options:
        return word
    elif hint in (str, Name) and isinstance(word, str):
        return hint(word)
    elif hint is View and isinstance(value, Tile):  # they are written alike
        return construct(View, Arguments([], dict(vars(value))))
    elif hasattr(hint, "from_notation"):
        return hint.from_notation(value)
    elif origin is None and isinstance(value, int | float if hint is float else hint):
        return value
    raise Error(f"{spell(value)} does not fit as {name!r}.")


def dtype_named(name: str) -> DType:
    if name not in STORED:
        raise Error(f"There is no type {name!r}. {suggestion(name, STORED)}")
    return STORED[name]


def _index(value: object) -> Index:
    checked: Index = coerce(value, int | Expression, "an index")
    if isinstance(checked, int) and abs(checked) >> 40:
        raise Error(f"The index {checked} is too large.")
    return checked


@lark.v_args(inline=True)
class Values(lark.Transformer[lark.Token, Any]):
    """Turns the rules of notation.lark into values."""

    def arguments(self, *items: Any) -> Arguments:
        named = {key: v for item in items if isinstance(item, dict) for key, v in item.items()}
        return Arguments([item for item in items if not isinstance(item, dict)], named)

    def keyword(self, name: str, value: object) -> dict[str, object]:
        return {str(name): value}

    def string(self, text: str) -> str:
        try:
            return str(json.loads(text))
        except ValueError:
            raise Error(f"{text} is not a valid string.") from None

    def sequence(self, *items: object) -> tuple[object, ...]:
        return items

    step_arguments = sequence

    def indices(self, *items: object) -> tuple[Index, ...]:
        return tuple(map(_index, items))

    def number(self, *tokens: str) -> float:
        text = "".join(tokens)
        if not tokens[-1].isdigit():
            return float(text)
        if len(text) > 20 or not -(2**63) <= int(text) < 2**63:
            raise Error(f"{text[:30]} does not fit in 64 bits.")
        return int(text)

    def variable(self, name: str) -> object:
        return _WORDS.get(name, Variable(str(name)))

    def operation(self, left: object, symbol: str, right: object) -> Index:
        result = combine(str(symbol), _index(left), _index(right))
        if sum(map(str(result).count, [*"+-*/%,", "entry("])) > _DEEPEST_EXPRESSION:
            raise Error(f"An expression is over the limit of {_DEEPEST_EXPRESSION} operations.")
        return result

    def minimum(self, left: object, right: object) -> Index:
        return self.operation(left, "min", right)

    def call(self, name: str, position: object) -> Index:
        found = lookup(str(name), {"entry": entry}, "function")(_index(position))
        return self.operation(found, "+", 0)  # which checks its depth

    def tile(self, memory: str, offset: object, dtype: str, shape: Any, strides: Any) -> Tile:
        if len(shape) != len(strides):
            raise Error(f"The shape {spell(shape)} does not have {len(strides)} axes.")
        steps = coerce(strides, tuple[int, ...], "strides")
        return Tile(str(memory), _index(offset), dtype_named(str(dtype)), shape, steps)

    def box(self, tile: Tile, origin: tuple[Index, ...]) -> Box:
        return Box(coerce(tile, View, "a view"), origin)

    def step(self, *parts: Any) -> tuple[Any, ...]:
        return parts

    def formula(self, *parts: Any) -> Formula:
        inputs = [str(part) for part in parts if isinstance(part, str)]
        known: dict[str, Any] = {"true": True, "false": False}
        known |= {name: Ref(position) for position, name in enumerate(inputs)}
        steps: list[Step] = []
        for name, op, *suffix, args in parts[len(inputs) :]:
            if unknown := [str(arg) for arg in args if isinstance(arg, str) and arg not in known]:
                raise Error(f"The formula does not define {unknown[0]!r}.")
            resolved = tuple(known[arg] if isinstance(arg, str) else arg for arg in args)
            known[str(name)] = Ref(len(inputs) + len(steps))
            steps.append(Step(str(op), resolved, dtype_named(str(suffix[0])) if suffix else None))
        return Formula(len(inputs), tuple(steps))


def line_parser(grammar: str, values: Values) -> Callable[[str], Any]:
    """A parser for one line. `grammar` defines `start` from the rules of notation.lark."""
    shared = Path(__file__).with_suffix(".lark").read_text(encoding="utf-8")
    parser = lark.Lark(grammar + shared, parser="lalr", transformer=values)

    def parse(line: str) -> Any:
        if len(line) > _LONGEST_LINE:
            raise Error(f"The line is over the limit of {_LONGEST_LINE:,} characters.")
        try:
            return parser.parse(line)
        except lark.UnexpectedInput as fault:
            raise Error(f"Cannot read what stands at column {fault.column}.") from None

    return parse


def read_lines(text: str, source: str, read: Callable[[str], None]) -> None:
    """Pass each line that says something to `read`, and put its number on any refusal."""
    for number, line in _numbered(text):
        try:
            read(line)
        except Error as fault:
            raise Error(f"{source}, line {number}: {fault}") from None
        except RecursionError:
            raise Error(f"{source}, line {number}: The brackets nest too deep.") from None


def _numbered(text: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            yield number, line


def lookup(word: str, table: Mapping[str, T], kind: str) -> T:
    if word not in table:
        raise Error(f"There is no {kind} {word!r}. {suggestion(word, table)}")
    return table[word]
