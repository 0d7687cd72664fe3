"""Paddle's tensor arrays, as ONNX's sequences."""

from collections.abc import Iterable, Sequence

from lite_mlu.frontends.paddle.program import PaddleOp
from lite_mlu.network import SourceOp
from lite_mlu.network.ir import SEQUENCE_WRITE

_OPSET = 11  # the last in which Unsqueeze has its axes for an attribute
_WRITE = "write_to_array"
# ONNX's twin of each, and the slots that are its inputs.
_TWINS = {
    "create_array": ("SequenceEmpty", ()),
    _WRITE: (SEQUENCE_WRITE, ("Array", "X", "I")),
    "read_from_array": ("SequenceAt", ("X", "I")),
    "lod_array_length": ("SequenceLength", ("X",)),
    "tensor_array_to_tensor": ("ConcatFromSequence", ("X",)),
}


def creations(ops: Iterable[PaddleOp]) -> list[PaddleOp]:
    """A ProgramDesc only declares its arrays."""
    arrays = dict.fromkeys(op.outputs["Out"][0] for op in ops if op.kind == _WRITE)
    return [PaddleOp("create_array", "create_array", {}, {"Out": [name]}, {}) for name in arrays]


def operands_of(op: PaddleOp) -> list[str] | None:
    """None unless it works on an array."""
    if op.kind not in _TWINS:
        return None
    slots = {"Array": op.outputs["Out"], **op.inputs}
    return [slots[slot][0] for slot in _TWINS[op.kind][1]]


def as_sequence_ops(op: PaddleOp, inputs: Sequence[str], out: str) -> list[SourceOp]:
    kind, _ = _TWINS[op.kind]

    def twin(kind: str, inputs: Sequence[str], result: str, **attributes: object) -> SourceOp:
        return SourceOp(
            op.outputs["Out"][0], op.type, kind, _OPSET, (*inputs,), (result,), attributes
        )

    if kind == "SequenceLength":
        scalar = f"{out}@scalar"
        return [twin(kind, inputs, scalar), twin("Unsqueeze", [scalar], out, axes=[0])]
    if kind == "ConcatFromSequence":
        axis, stacks = op.attributes.get("axis", 0), op.attributes.get("use_stack", False)
        return [twin(kind, inputs, out, axis=axis, new_axis=int(stacks))]
    return [twin(kind, inputs, out)]
