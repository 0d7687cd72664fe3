"""What can go wrong with the data while a routine runs."""

import enum

from mlu_sim.execution.native.code import I1, I8, I64, Code, Value, mangled, splat, vector


class Fault(enum.IntEnum):
    """Each is a byte among a kernel's flags."""

    FLOAT16_OVERFLOW = 0
    BAD_INDEX = 1


class Faults:
    """Collects them in registers, so that a routine's loops need no branch."""

    def __init__(self, code: Code) -> None:
        self._code = code
        self._slots = {fault: code.variable(splat(I1, 0)) for fault in Fault}

    def note(self, fault: Fault, lanes: Value, mask: Value) -> None:
        code, slot = self._code, self._slots[fault]
        code.write(code.or_(code.read(lanes.type, slot), code.and_(lanes, mask)), slot)

    def report(self, flags: Value) -> None:
        code = self._code
        for fault, slot in self._slots.items():
            lanes = code.read(vector(I1), slot)
            with code.if_then(code.call_llvm(I1, f"vector.reduce.or.{mangled(lanes.type)}", lanes)):
                code.write(I8(1), code.offset(flags, I64(fault.value)))
