"""Compiles routines for the host, and keeps them in memory and on disk."""

import ctypes
import functools
import hashlib
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import llvmlite.binding as llvm
from llvmlite import ir

from mlu_sim.cache import keep, recall
from mlu_sim.execution.native.code import (
    I64,
    POINTER,
    WORD_BYTES,
    Code,
    Routine,
    Value,
)
from mlu_sim.execution.native.processor import processor

_LOCK = threading.Lock()
_log = logging.getLogger(__name__)


class Specification(Protocol):
    """A hashable description of a routine, whose repr tells it from all others."""

    def define(self, module: ir.Module, name: str) -> None: ...

    def __hash__(self) -> int: ...


@functools.cache
def _compiler() -> tuple[Any, Any]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu, features = processor()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    machine = target.create_target_machine(cpu, features, opt=2, jit=True)
    return machine, llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


@functools.cache
def _generator_digest() -> bytes:
    """Changes whenever a specification could give other code."""
    here = Path(__file__).parent
    sources = [*sorted(here.glob("*.py")), here.parents[1] / "formula.py"]
    host = f"{llvm.llvm_version_info}{processor()}".encode()
    return hashlib.sha256(host + b"".join(path.read_bytes() for path in sources)).digest()


def _compile(source: str) -> bytes:
    machine, _ = _compiler()
    parsed = llvm.parse_assembly(source)
    parsed.triple = machine.triple
    parsed.data_layout = str(machine.target_data)
    parsed.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = False  # a product's loop would run out of registers
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(parsed, builder)
    return bytes(machine.emit_object(parsed))


def _object_code(specification: Specification, name: str) -> bytes:
    code = recall(name)
    if code is None:
        _log.info("Compiling kernels for this processor")
        module = ir.Module()
        specification.define(module, name)
        code = _compile(str(module))
        keep(name, code)
    return code


_addresses: dict[Specification, int] = {}


def address_of(specification: Specification) -> int:
    with _LOCK:
        if specification not in _addresses:
            digest = hashlib.sha256(_generator_digest() + repr(specification).encode())
            name = f"routine_{digest.hexdigest()[:32]}"
            _, engine = _compiler()
            engine.add_object_file(llvm.ObjectFileRef.from_data(_object_code(specification, name)))
            engine.finalize_object()
            _addresses[specification] = engine.get_function_address(name)
        return _addresses[specification]


def call_row(code: Code, rows: Value, position: Value, memories: Value) -> None:
    """`rows` points to addresses of rows. A row is a routine's address and its arguments."""
    row = code.word(rows, position, POINTER)
    routine = code.read(Routine.SIGNATURE.as_pointer(), row)
    code.call(routine, [code.offset(row, I64(WORD_BYTES)), memories])


@dataclass(frozen=True)
class _Driver:
    def define(self, module: ir.Module, name: str) -> None:
        code = Code(module, name, POINTER, I64, POINTER)
        rows, count, memories = code.parameters
        with code.loop(count) as position:
            call_row(code, rows, position, memories)
        code.finish()


@functools.cache
def driver() -> Callable[[int, int, int], None]:
    """Takes the addresses of some rows, their count and the memories. Frees the GIL."""
    pointer = ctypes.c_void_p
    return ctypes.CFUNCTYPE(None, pointer, ctypes.c_int64, pointer)(address_of(_Driver()))
