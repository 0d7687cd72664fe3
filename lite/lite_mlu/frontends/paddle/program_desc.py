"""The protobuf program of `.pdmodel`, `__model__` and Paddle-Lite's `model` files."""

from typing import Any

from lite_mlu.frontends.paddle.messages import DATA_TYPES, message_class
from lite_mlu.frontends.paddle.program import Dialect, PaddleOp, PaddleProgram
from lite_mlu.network import Input

_TENSOR_KIND = 7
_PADDLE_3 = 3_000_000
_FIELDS = {
    **dict(enumerate(("i", "f", "s", "ints", "floats", "strings", "b", "bools"))),
    **{9: "l", 11: "longs", 12: "doubles", 15: "d", 16: "scalar", 17: "scalars"},
}
_VARIABLE, _VARIABLES = 13, 14


def parse_program_desc(data: bytes) -> PaddleProgram:
    message = message_class("Program").FromString(data)
    if not message.blocks:
        raise ValueError("it has no block.")
    dialect = Dialect.DESC_3 if message.version.number >= _PADDLE_3 else Dialect.DESC
    block = message.blocks[0]
    program = PaddleProgram(dialect)
    variables = {var.name: var for var in block.vars}
    program.parameters = [
        v.name for v in block.vars if v.persistable and v.type.kind == _TENSOR_KIND
    ]
    ops = list(map(_op, block.ops))
    program.ops = [op for op in ops if op.kind not in ("feed", "fetch")]
    for op in sorted(ops, key=lambda op: op.attributes.get("col", 0)):
        if op.kind == "feed":
            name = op.outputs["Out"][0]
            tensor = variables[name].type.dense.tensor
            shape = tuple(size if size >= 0 else None for size in tensor.dims)
            program.inputs.append(
                Input(name, DATA_TYPES[tensor.data_type], shape or None, binding=False)
            )
        elif op.kind == "fetch":
            program.outputs.append((op.inputs["X"][0],) * 2)
    return program


def _op(op: Any) -> PaddleOp:
    inputs, outputs = (
        {slot.name: list(slot.variables) for slot in slots if slot.variables}
        for slots in (op.inputs, op.outputs)
    )
    attributes = {}
    for attr in op.attrs:
        if attr.type in (_VARIABLE, _VARIABLES):  # an attribute that is computed
            inputs[attr.name] = [attr.variable] if attr.type == _VARIABLE else list(attr.variables)
        elif attr.name != "op_callstack":
            field = _FIELDS.get(attr.type)  # a block has none, and no importer takes one
            attributes[attr.name] = _plain(getattr(attr, field)) if field else None
    inputs = {slot: names for slot, names in inputs.items() if names}
    return PaddleOp(op.type, op.type, inputs, outputs, attributes)


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, int | float):
        return value
    if hasattr(value, "ListFields"):  # a scalar, of which one field is set
        return next((item for _, item in value.ListFields()), 0)
    return [_plain(item) for item in value]
