"""Paddle 3's JSON program. Its operators are renamed to their ProgramDesc twins."""

import json
from typing import Any

import numpy as np

from lite_mlu.frontends.paddle.pir_names import signature_of
from lite_mlu.frontends.paddle.program import Dialect, PaddleOp, PaddleProgram
from lite_mlu.network import Input
from mlu_sim.dtypes import BFLOAT16, BOOL, UINT8, DType
from mlu_sim.errors import Error

_DIALECTS = {"0": "builtin", "1": "pd_op"}
_ELEMENTS: dict[str, DType] = {
    **{f"0.t_i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"0.t_f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "0.t_ui8": UINT8,
    "0.t_bf16": BFLOAT16,
    "0.t_bool": BOOL,
}


def parse_pir(data: bytes) -> PaddleProgram:
    program = PaddleProgram(Dialect.PIR)
    fetches = []
    # By id: the variables behind a value, which are several if it is a list.
    values: dict[int, list[str]] = {0: []}
    for op in json.loads(data)["program"]["regions"][0]["blocks"][0]["ops"]:
        if op["#"] == "p":
            values[op["O"]["%"]] = [str(op["A"][3])]
            persistable, *_ = op.get("OA", [True])
            if persistable:  # the others are in no file
                program.parameters.append(str(op["A"][3]))
            continue
        dialect, _, name = op["#"].partition(".")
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
                values[ids[0]] = [str(attributes["name"])]
                program.inputs.append(_input(str(attributes["name"]), op["O"][0]["TT"]["D"]))
            case "1.fetch":
                fetches.append((attributes["col"], str(attributes["name"]), operands[0][0]))
            case _:
                values |= {result["%"]: _variables(name, result) for result in op["O"]}
                type_ = f"{_DIALECTS.get(dialect, dialect)}.{name}"
                program.ops.append(_op(type_, name, operands, [values[i] for i in ids], attributes))
    program.outputs = [(label, variable) for _, label, variable in sorted(fetches)]
    return program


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
