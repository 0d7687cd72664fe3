"""The protobuf program of `.pdmodel`, `__model__` and Paddle-Lite's `model` files."""

from typing import Any

from lite_mlu.frontends.paddle.arrays import creations
from lite_mlu.frontends.paddle.messages import DATA_TYPES, TENSOR_KIND, message_class
from lite_mlu.frontends.paddle.program import (
    Block,
    Control,
    Dialect,
    PaddleOp,
    PaddleProgram,
    Statement,
    while_loop,
)
from lite_mlu.network import Input

_PADDLE_3 = 3_000_000
_FIELDS = {
    **dict(enumerate(("i", "f", "s", "ints", "floats", "strings", "b", "bools", "block"))),
    **{9: "l", 11: "longs", 12: "doubles", 15: "d", 16: "scalar", 17: "scalars"},
}
_VARIABLE, _VARIABLES = 13, 14


def parse_program_desc(data: bytes) -> PaddleProgram:
    return from_message(message_class("Program").FromString(data))


def from_message(message: Any) -> PaddleProgram:
    if not message.blocks:
        raise ValueError("it has no block.")
    dialect = Dialect.DESC_3 if message.version.number >= _PADDLE_3 else Dialect.DESC
    program = PaddleProgram(dialect)
    variables = {var.name: var for var in message.blocks[0].vars}
    program.parameters = [
        v.name for v in variables.values() if v.persistable and v.type.kind == TENSOR_KIND
    ]
    blocks = {number: list(map(_op, block.ops)) for number, block in enumerate(message.blocks)}
    ops = creations(op for block in blocks.values() for op in block) + blocks.pop(0)
    program.statements = _statements(ops, blocks, set(program.parameters))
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


def _statements(
    ops: list[PaddleOp], unused: dict[int, list[PaddleOp]], written: set[str]
) -> list[Statement]:
    """`written` has the variables with a value so far. A block can be used once."""

    def inner(op: PaddleOp, own: set[str]) -> list[Statement]:
        return _statements(unused.pop(op.attributes["sub_block"]), unused, own)

    statements: list[Statement] = []
    for op in ops:
        results = op.outputs.get("Out", [])
        match op.kind:
            case "feed" | "fetch":
                pass
            case "subgraph":  # what Paddle-Lite gave to an accelerator
                statements += inner(op, written)
            case "while":
                (condition,) = op.inputs["Condition"]
                carried = [name for name in results if name in written]
                body = Block(carried, inner(op, set(written)), [condition, *carried])
                statements.append(while_loop(op.type, condition, carried, body, carried))
            case "conditional_block" if op.attributes.get("is_scalar_condition"):
                (condition,) = op.inputs["Cond"]
                # Nothing reads what a skipped block leaves unset, so any value will do.
                kept = [name if name in written else condition for name in results]
                branches = Block([], inner(op, set(written)), results), Block([], [], kept)
                statements.append(Control(op.type, "If", [condition], results, branches))
            case "select_input" if len(op.inputs["X"]) == 2:
                choices = [Block([], [], [name]) for name in reversed(op.inputs["X"])]
                statements.append(Control(op.type, "If", op.inputs["Mask"], results, choices))
            case _:
                statements.append(op)
        written.update(*op.outputs.values())
    return statements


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
            field = _FIELDS.get(attr.type)  # a list of blocks has none, and nothing takes one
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
