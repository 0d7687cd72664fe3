"""Paddle 3's JSON program. Its operators are renamed to their ProgramDesc twins."""

import json
from dataclasses import replace
from typing import Any

import numpy as np

from lite_mlu.frontends.paddle.pir_names import signature_of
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
from mlu_sim.dtypes import BFLOAT16, BOOL, UINT8, DType
from mlu_sim.errors import Error

_DIALECTS = {"0": "builtin", "1": "pd_op"}
_IN_PLACE = {"array_write_": 0, "increment_": 0, "assign_out_": 1}  # the operand that changes
_ELEMENTS: dict[str, DType] = {
    **{f"0.t_i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"0.t_f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "0.t_ui8": UINT8,
    "0.t_bf16": BFLOAT16,
    "0.t_bool": BOOL,
}


def parse_pir(data: bytes) -> PaddleProgram:
    reader = _Reader()
    program = reader.program
    program.statements += reader.block(json.loads(data)["program"]["regions"][0]).statements
    program.outputs = [(label, variable) for _, label, variable in sorted(reader.fetches)]
    return program


class _Reader:
    def __init__(self) -> None:
        self.program = PaddleProgram(Dialect.PIR)
        self.fetches: list[tuple[int, str, str]] = []
        # By id: the variables behind a value, which are several if it is a list.
        self._values: dict[int, list[str]] = {0: []}
        self._overwritten: list[str] = []

    def block(self, region: dict[str, Any]) -> Block:
        block = region["blocks"][0]
        arguments = {
            argument["#"]: f"argument{argument['#']}" for argument in block.get("args", [])
        }
        self._values |= {i: [variable] for i, variable in arguments.items()}
        statements = []
        results = []
        for op in block["ops"]:
            if op["#"] == "p":
                self._parameter(op)
            elif op["#"] == "2.yield":
                results = [self._values[operand["%"]][0] for operand in op["I"]]
            elif statement := self._statement(op):
                statements.append(statement)
        return Block(list(arguments.values()), statements, results)

    def _parameter(self, op: dict[str, Any]) -> None:
        self._values[op["O"]["%"]] = [str(op["A"][3])]
        persistable, *_ = op.get("OA", [True])
        if persistable:  # the others are in no file
            self.program.parameters.append(str(op["A"][3]))

    def _statement(self, op: dict[str, Any]) -> Statement | None:
        """None for what only names values."""
        values = self._values
        operands = [values[operand["%"]] for operand in op["I"]]
        attributes = {item["N"]: _attribute(item["AT"]) for item in op.get("A", [])}
        ids = [result["%"] for result in op["O"]]
        match op["#"]:
            case "0.combine":
                values[ids[0]] = [variable for operand in operands for variable in operand]
            case "0.split":
                values |= {i: [variable] for i, variable in zip(ids, operands[0], strict=True)}
            case "0.slice":
                values[ids[0]] = [operands[0][attributes["index"]]]
            case "1.data" | "1.feed":
                name = str(attributes["name"])
                values[ids[0]] = [name]
                self.program.inputs.append(_input(name, op["O"][0]["TT"]["D"]))
            case "1.fetch":
                self.fetches.append((attributes["col"], str(attributes["name"]), operands[0][0]))
            case _:
                return self._computing(op, operands, attributes)
        return None

    def _computing(
        self, op: dict[str, Any], operands: list[list[str]], attributes: dict[str, Any]
    ) -> Statement:
        dialect, _, name = op["#"].partition(".")
        type_ = f"{_DIALECTS.get(dialect, dialect)}.{name}"
        results = {result["%"]: _variables(name, result) for result in op["O"]}
        if name in _IN_PLACE:
            target = operands[_IN_PLACE[name]]
            results = dict.fromkeys(results, target)
            operands = operands[:1] if name == "assign_out_" else operands
            self._overwritten += target
        self._values |= results
        if name not in ("if", "while"):
            return _op(type_, name, operands, list(results.values()), attributes)
        condition, *carried = (variable for (variable,) in operands)
        outside = {variable for variables in self._values.values() for variable in variables}
        start = len(self._overwritten)
        blocks = list(map(self.block, op["regions"]))
        # What a block changes in place leaves it as a further result.
        changed = [own for own in dict.fromkeys(self._overwritten[start:]) if own in outside]
        outputs = [*(variable for (variable,) in results.values()), *changed]
        blocks = [replace(block, outputs=[*block.outputs, *changed]) for block in blocks]
        if name == "while":
            body = replace(blocks[0], inputs=[*blocks[0].inputs, *changed])
            return while_loop(type_, condition, [*carried, *changed], body, outputs)
        true, false = blocks
        return Control(type_, "If", [condition], outputs, [true, false])


def _op(
    type_: str,
    name: str,
    operands: list[list[str]],
    results: list[list[str]],
    attributes: dict[str, Any],
) -> PaddleOp:
    kind, input_slots, output_slots, renames = signature_of(name.removesuffix("_"))
    if any(operands[len(input_slots) :]):  # an operand that no importer would read
        kind = f"{kind} with {len(operands)} operands"
    # Results that no importer computes still get a slot, so that reading one is refused by name.
    output_slots += [f"result {i}" for i in range(len(output_slots), len(results))]
    inputs = {slot: names for slot, names in zip(input_slots, operands, strict=False) if names}
    inputs.pop("DropoutState", None)  # an rnn's, which only training gives a value
    outputs = dict(zip(output_slots, results, strict=False))
    attributes = {renames.get(key, key): value for key, value in attributes.items()}
    return PaddleOp(type_, kind, inputs, outputs, attributes)


def _variables(op_name: str, result: dict[str, Any]) -> list[str]:
    stem = f"{op_name.removesuffix('_')}_{result['%']}"
    if result["TT"]["#"] == "0.t_vec":
        return [f"{stem}.{i}" for i in range(len(result["TT"]["D"]))]
    return [stem]


def _input(name: str, description: list[Any]) -> Input:
    element, sizes, *_ = description
    if element["#"] not in _ELEMENTS:
        raise Error(f"The input {name!r} has the type {element['#']}, which lite-mlu lacks.")
    shape = tuple(int(size) if size >= 0 else None for size in sizes)
    return Input(name, _ELEMENTS[element["#"]], shape, binding=False)


def _attribute(attribute: dict[str, Any]) -> Any:
    if attribute["#"] == "0.a_array":
        return list(map(_attribute, attribute["D"]))
    if "VD" in attribute:  # what JSON has no number for: "INF", "-INF" or "NaN"
        return float(attribute["VD"])
    value: Any = attribute.get("D")
    return value[1] if attribute["#"] == "1.a_scalar" else value
