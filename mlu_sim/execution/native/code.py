"""LLVM's builder, with what vector routines need: plain numbers as operands, loops and slots."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeAlias

from llvmlite import ir

Value: TypeAlias = Any  # llvmlite has no annotations
Type: TypeAlias = Any

# LLVM splits a vector of this many lanes into the registers that the host has.
LANES = 16
I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
HALF = ir.HalfType()
FLOAT = ir.FloatType()
DOUBLE = ir.DoubleType()
POINTER = ir.PointerType()
VOID = ir.VoidType()
WORD_BYTES = 8
_ATTRIBUTES = ("nounwind", "noinline", '"min-legal-vector-width"="512"')


def vector(element: Type, lanes: int = LANES) -> Type:
    return ir.VectorType(element, lanes)


def is_vector(value: Value) -> bool:
    return isinstance(value.type, ir.VectorType)


def element_of(value: Value) -> Type:
    return value.type.element if is_vector(value) else value.type


def is_real(value: Value) -> bool:
    return element_of(value) in (FLOAT, DOUBLE)


def splat(element: Type, number: float) -> Value:
    return vector(element)(int(number) if isinstance(element, ir.IntType) else float(number))


def sequence(element: Type, numbers: Iterable[int]) -> Value:
    items = list(map(element, numbers))
    return vector(element, len(items))(items)


def mangled(type_: Type) -> str:
    """A type as it stands in the name of an intrinsic."""
    if isinstance(type_, ir.VectorType):
        return f"v{type_.count}{mangled(type_.element)}"
    return "f16" if type_ == HALF else str(type_.intrinsic_name)


def _like(model: Value, operand: Value | float) -> Value:
    if not isinstance(operand, int | float):
        return operand
    return splat(element_of(model), operand) if is_vector(model) else model.type(int(operand))


def _binary(method: Callable[..., Value]) -> Callable[..., Value]:
    """The second operand may be a plain number."""
    return lambda code, a, b, **options: method(code, a, _like(a, b), **options)


def _cast(method: Callable[..., Value]) -> Callable[..., Value]:
    """The target is the type of an element."""
    return lambda code, value, element: method(
        code, value, vector(element, value.type.count) if is_vector(value) else element
    )


_Builder: Any = ir.IRBuilder


class Code(_Builder):  # type: ignore[misc]
    """The body of one function."""

    add, sub, mul = map(_binary, (_Builder.add, _Builder.sub, _Builder.mul))
    sdiv, udiv, srem = map(_binary, (_Builder.sdiv, _Builder.udiv, _Builder.srem))
    fadd, fsub, fmul = map(_binary, (_Builder.fadd, _Builder.fsub, _Builder.fmul))
    and_, or_, shl = map(_binary, (_Builder.and_, _Builder.or_, _Builder.shl))
    lshr, ashr = map(_binary, (_Builder.lshr, _Builder.ashr))
    sext, zext, trunc = map(_cast, (_Builder.sext, _Builder.zext, _Builder.trunc))
    fpext, fptrunc, fptosi = map(_cast, (_Builder.fpext, _Builder.fptrunc, _Builder.fptosi))
    sitofp, uitofp, reinterpret = map(_cast, (_Builder.sitofp, _Builder.uitofp, _Builder.bitcast))

    def __init__(self, module: Any, name: str, *parameter_types: Type) -> None:
        function = ir.Function(module, ir.FunctionType(VOID, parameter_types), name)
        function.attributes.update(_ATTRIBUTES)
        self._slots = ir.IRBuilder(function.append_basic_block("slots"))
        self._first_block = function.append_basic_block("start")
        super().__init__(self._first_block)
        self.parameters: tuple[Value, ...] = function.args

    def finish(self) -> None:
        self._slots.branch(self._first_block)
        self.ret_void()

    def compare(self, a: Value, relation: Literal["<", "<=", ">", "==", "!="], b: Value) -> Value:
        """As in C: integers are signed, and a NaN is only ever unequal."""
        if not is_real(a):
            return self.icmp_signed(relation, a, _like(a, b))
        method = self.fcmp_unordered if relation == "!=" else self.fcmp_ordered
        return method(relation, a, _like(a, b))

    def below(self, a: Value, b: Value) -> Value:
        """Whether 0 <= a < b."""
        return self.icmp_unsigned("<", a, _like(a, b))

    def is_nan(self, value: Value) -> Value:
        return self.fcmp_unordered("uno", value, value)

    def call_llvm(self, result: Type, name: str, *args: Value) -> Value:
        name = f"llvm.{name}"
        signature = ir.FunctionType(result, [arg.type for arg in args])
        function = self.module.globals.get(name) or ir.Function(self.module, signature, name)
        return self.call(function, args)

    def intrinsic(self, name: str, *args: Value) -> Value:
        """One whose result has the type of its arguments."""
        return self.call_llvm(args[0].type, f"{name}.{mangled(args[0].type)}", *args)

    def shuffle(self, value: Value, lanes: Iterable[int]) -> Value:
        return self.shuffle_vector(value, value, sequence(I32, lanes))

    def broadcast(self, scalar: Value) -> Value:
        first = self.insert_element(vector(scalar.type)(ir.Undefined), scalar, I32(0))
        return self.shuffle(first, [0] * LANES)

    def first_lane(self, value: Value) -> Value:
        return self.extract_element(value, I32(0))

    def offset(self, pointer: Value, distance: Value) -> Value:
        """So many bytes further on. A vector of distances gives a vector of pointers."""
        moved = self.gep(pointer, [distance], source_etype=I8)
        if is_vector(distance):
            moved.type = vector(POINTER)
        return moved

    def read(self, type_: Type, pointer: Value) -> Value:
        return self.load(pointer, align=1, typ=type_)

    def first_lanes(self, count: Value) -> Value:
        """A mask of so many, or of all."""
        most = self.trunc(self.intrinsic("smin", count, I64(LANES)), I32)
        return self.compare(sequence(I32, range(LANES)), "<", self.broadcast(most))

    def read_lanes(self, element: Type, pointer: Value, mask: Value) -> Value:
        """With 0 outside the mask. `pointer` may be a vector of them."""
        type_, verb = vector(element), "gather" if is_vector(pointer) else "load"
        name = f"masked.{verb}.{mangled(type_)}.{mangled(pointer.type)}"
        return self.call_llvm(type_, name, pointer, I32(1), mask, splat(element, 0))

    def write(self, value: Value, pointer: Value) -> None:
        self.store(value, pointer, align=1)

    def prefetch(self, pointer: Value) -> None:
        """Ask for data that will be read soon. The address need not be valid."""
        for_reading, second_level, as_data = I32(0), I32(2), I32(1)
        self.call_llvm(VOID, "prefetch.p0", pointer, for_reading, second_level, as_data)

    def record(self, table: Value, index: Value | int, words: int) -> Value:
        """Where an entry starts, in a table with so many 64-bit words to an entry."""
        index = I64(int(index)) if isinstance(index, int) else index
        return self.offset(table, self.mul(index, words * WORD_BYTES))

    def word(self, table: Value, index: Value | int, type_: Type = I64) -> Value:
        """An entry of a table of 64-bit words."""
        return self.read(type_, self.record(table, index, 1))

    def variable(self, initial: Value) -> Value:
        """A slot, which LLVM turns into a register."""
        slot = self._slots.alloca(initial.type)
        self.store(initial, slot)
        return slot

    @contextlib.contextmanager
    def loop(self, count: Value, step: int = 1) -> Iterator[Value]:
        counter = self.variable(I64(0))
        head = self.append_basic_block("loop")
        self.branch(head)
        self.position_at_end(head)
        index = self.load(counter)
        with self.if_then(self.compare(index, "<", count)):
            yield index
            self.store(self.add(index, step, flags=["nsw"]), counter)
            self.branch(head)

    @contextlib.contextmanager
    def until(self) -> Iterator[Callable[[Value], None]]:
        """An endless loop. It gives a function that leaves it if a condition holds."""
        head, after = map(self.append_basic_block, ("until", "after"))

        def leave_if(condition: Value) -> None:
            with self.if_then(condition):
                self.branch(after)

        self.branch(head)
        self.position_at_end(head)
        yield leave_if
        self.branch(head)
        self.position_at_end(after)


class Routine(Code):
    """A function that the driver calls with a row of arguments and the memories' addresses."""

    SIGNATURE = ir.FunctionType(VOID, [POINTER, POINTER])

    def __init__(self, module: Any, name: str, *more_types: Type) -> None:
        super().__init__(module, name, *self.SIGNATURE.args, *more_types)
        self._row, self._memories, *self.more = self.parameters
        self._taken = itertools.count()

    def hand_on(self, place: Value, *more: Value) -> None:
        """Call the routine whose address is at that place, with the rest of the row."""
        arguments = [self.record(self._row, next(self._taken), 1), self._memories, *more]
        signature = ir.FunctionType(VOID, [argument.type for argument in arguments])
        self.call(self.read(signature.as_pointer(), place), arguments)

    def take(self, count: int) -> list[Value]:
        """The next arguments of the row."""
        return [self.word(self._row, next(self._taken)) for _ in range(count)]

    def take_pointer(self) -> Value:
        """Two arguments: a memory's number and an offset into it."""
        memory, distance = self.take(2)
        return self.offset(self.word(self._memories, memory, POINTER), distance)
