"""A small writer of LLVM IR."""

import contextlib
import itertools
import struct
from collections.abc import Iterator
from typing import NamedTuple

# LLVM splits a vector of this many lanes into the registers that the host has.
LANES = 16


class Value(NamedTuple):
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def element(self) -> str:
        return self.type.removesuffix(">").split()[-1]


def vector(element: str, lanes: int = LANES) -> str:
    return f"<{lanes} x {element}>"


def i64(value: int) -> Value:
    return Value("i64", str(value))


def splat(element: str, number: float) -> Value:
    text = str(int(number)) if element.startswith("i") else _float_text(element, number)
    return Value(vector(element), f"splat ({element} {text})")


def sequence(element: str, numbers: range) -> Value:
    items = ", ".join(f"{element} {number}" for number in numbers)
    return Value(vector(element, len(numbers)), f"<{items}>")


def _float_text(element: str, number: float) -> str:
    if element == "float":
        (number,) = struct.unpack("f", struct.pack("f", number))
    return "0x" + struct.pack(">d", number).hex()


def mangled(type_: str) -> str:
    """A type as it stands in the name of an intrinsic."""
    names = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}
    *lanes, element = type_.strip("<>").split(" x ")
    return "".join(f"v{count}" for count in lanes) + names.get(element, element)


class Code:
    """The body of one function."""

    def __init__(self, name: str, *parameter_types: str) -> None:
        self.name = name
        self.parameters = [Value(type_, f"%p{i}") for i, type_ in enumerate(parameter_types)]
        self.declarations: set[str] = set()
        self._variables: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def __str__(self) -> str:
        head = f"define void @{self.name}({', '.join(map(str, self.parameters))}) #0 {{"
        return "\n".join([head, *self._variables, *self._lines, "ret void", "}"])

    def emit(self, type_: str, text: str) -> Value:
        value = Value(type_, f"%v{next(self._numbers)}")
        self._lines.append(text if type_ == "void" else f"{value.name} = {text}")
        return value

    def op(self, opcode: str, a: Value, b: Value | float) -> Value:
        """A binary operation or a comparison. A plain number takes the type of `a`."""
        scalar = a.type == a.element
        if not isinstance(b, Value):
            b = Value(a.type, str(b)) if scalar else splat(a.element, b)
        type_ = ("i1" if scalar else vector("i1")) if "cmp" in opcode else a.type
        return self.emit(type_, f"{opcode} {a}, {b.name}")

    def convert(self, opcode: str, value: Value, element: str) -> Value:
        type_ = element if value.type == value.element else vector(element)
        return value if type_ == value.type else self.emit(type_, f"{opcode} {value} to {type_}")

    def select(self, condition: Value, yes: Value, no: Value) -> Value:
        return self.emit(yes.type, f"select {condition}, {yes}, {no}")

    def call(self, type_: str, name: str, *args: Value) -> Value:
        if name.startswith("llvm."):
            self.declarations.add(f"declare {type_} @{name}({', '.join(a.type for a in args)})")
        return self.emit(type_, f"call {type_} @{name}({', '.join(map(str, args))})")

    def intrinsic(self, name: str, *args: Value) -> Value:
        return self.call(args[0].type, f"llvm.{name}.{mangled(args[0].type)}", *args)

    def shuffle(self, value: Value, lanes: Value) -> Value:
        type_ = lanes.type.replace("i32", value.element)
        return self.emit(type_, f"shufflevector {value}, {value.type} poison, {lanes}")

    def broadcast(self, scalar: Value) -> Value:
        type_ = vector(scalar.type)
        first = self.emit(type_, f"insertelement {type_} poison, {scalar}, i32 0")
        return self.shuffle(first, Value(vector("i32"), "zeroinitializer"))

    def offset(self, pointer: Value, distance: Value) -> Value:
        type_ = "ptr" if distance.type == distance.element else vector("ptr")
        return self.emit(type_, f"getelementptr i8, {pointer}, {distance}")

    def load(self, type_: str, pointer: Value) -> Value:
        return self.emit(type_, f"load {type_}, {pointer}, align 1")

    def store(self, value: Value, pointer: Value) -> None:
        self.emit("void", f"store {value}, {pointer}, align 1")

    def prefetch(self, pointer: Value) -> None:
        """Ask for data that will be read soon. The address need not be valid."""
        self.call("void", "llvm.prefetch.p0", pointer, *(Value("i32", flag) for flag in "031"))

    def word(self, table: Value, index: Value) -> Value:
        """An entry of a table of 64-bit integers."""
        return self.load("i64", self.offset(table, self.op("mul", index, 8)))

    def variable(self, initial: Value) -> Value:
        """A slot, which LLVM turns into a register."""
        slot = Value("ptr", f"%v{next(self._numbers)}")
        self._variables.append(f"{slot.name} = alloca {initial.type}")
        self.store(initial, slot)
        return slot

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        label = f"b{next(self._numbers)}"
        self._lines += [f"br {condition}, label %{label}, label %{label}.end", f"{label}:"]
        yield
        self._lines += [f"br label %{label}.end", f"{label}.end:"]

    @contextlib.contextmanager
    def loop(self, count: Value, step: int = 1) -> Iterator[Value]:
        counter, label = self.variable(i64(0)), f"b{next(self._numbers)}"
        self._lines += [f"br label %{label}", f"{label}:"]
        index = self.load("i64", counter)
        with self.when(self.op("icmp slt", index, count)):
            yield index
            self.store(self.op("add nsw", index, step), counter)
            self._lines += [f"br label %{label}", f"{label}.unreachable:"]


class Routine(Code):
    """A function that the driver calls with a row of arguments and the memories' addresses."""

    def __init__(self, name: str) -> None:
        super().__init__(name, "ptr", "ptr")
        self._taken = itertools.count()

    def take(self, count: int) -> list[Value]:
        """The next arguments of the row."""
        return [self.word(self.parameters[0], i64(next(self._taken))) for _ in range(count)]

    def take_pointer(self) -> Value:
        """Two arguments: a memory's number and an offset into it."""
        memory, distance = self.take(2)
        base = self.load("ptr", self.offset(self.parameters[1], self.op("mul", memory, 8)))
        return self.offset(base, distance)


def module(*functions: Code) -> str:
    declarations = sorted(set().union(*(function.declarations for function in functions)))
    attributes = 'attributes #0 = { nounwind noinline "min-legal-vector-width"="512" }'
    return "\n".join([*map(str, functions), *declarations, attributes])
