"""A Paddle program in the terms that both of its formats share."""

import enum
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lite_mlu.network import Input, Network, SourceOp, checked, distinct
from mlu_bridges.graph.constants import Constant
from mlu_sim.dtypes import INT8, Array
from mlu_sim.errors import Error

WIRING = "@wiring"  # the attribute of a SourceOp that holds its Wiring
_REWRITTEN = "@write"
MAIN_RESULTS = ("Out", "Output", "Y")
_FAKE_DEQUANTIZERS = ("fake_dequantize_max_abs", "fake_channel_wise_dequantize_max_abs")


class Dialect(enum.Enum):
    DESC = "a ProgramDesc of Paddle 1 or 2, or of Paddle-Lite"
    DESC_3 = "a ProgramDesc of Paddle 3"
    PIR = "Paddle 3's JSON"


@dataclass(frozen=True)
class PaddleOp:
    type: str  # as in the file
    kind: str  # as ProgramDesc calls it
    inputs: Mapping[str, Sequence[str]]
    outputs: Mapping[str, Sequence[str]]
    attributes: Mapping[str, Any]


@dataclass(frozen=True)
class Wiring:
    """What an importer needs to know besides an operator's values and attributes."""

    inputs: Mapping[str, int]  # how many values each slot has, as for the outputs
    outputs: Mapping[str, int]
    weight_steps: Mapping[str, Sequence[float]]  # for the slots that hold integer codes
    halved: frozenset[str]  # slots whose float32 weights Paddle-Lite casts to float16
    dialect: Dialect

    @property
    def paddle3(self) -> bool:
        """Paddle 3 changed what some operators mean."""
        return self.dialect is not Dialect.DESC


@dataclass
class PaddleProgram:
    dialect: Dialect
    inputs: list[Input] = field(default_factory=list)
    outputs: list[tuple[str, str]] = field(default_factory=list)  # each one's name and variable
    parameters: list[str] = field(default_factory=list)
    ops: list[PaddleOp] = field(default_factory=list)


def variable_of(value: str) -> str:
    """The name that the program has for a value."""
    return value.partition(_REWRITTEN)[0]


def to_network(
    program: PaddleProgram,
    parameters: Mapping[str, Array],
    source: str,
    files: Callable[[], dict[str, bytes]],
) -> Network:
    """A variable can be written many times. Each write becomes a value of its own."""
    weights = dict(parameters)
    operators = []
    writes = Counter([*weights, *(spec.name for spec in program.inputs)])
    dequantized = {
        n for op in program.ops if op.kind in _FAKE_DEQUANTIZERS for n in op.inputs.get("X", ())
    }

    def value(variable: str) -> str:
        return variable if writes[variable] <= 1 else f"{variable}{_REWRITTEN}{writes[variable]}"

    for op in program.ops:
        results = [name for names in op.outputs.values() for name in names]
        steps = _weight_steps(op, weights, not dequantized.isdisjoint(results))
        inputs = tuple(value(name) for names in op.inputs.values() for name in names)
        outputs = []
        for name in results:
            writes[name] += 1
            outputs.append(value(name))
        wiring = Wiring(
            inputs={slot: len(names) for slot, names in op.inputs.items()},
            outputs={slot: len(names) for slot, names in op.outputs.items()},
            weight_steps=steps,
            halved=frozenset(
                slot for slot, names in op.inputs.items() if f"{names[0]}_fp16" in op.attributes
            ),
            dialect=program.dialect,
        )
        notes = {_steps_attribute(op.inputs[slot][0]) for slot in steps}
        notes |= {f"{op.inputs[slot][0]}_fp16" for slot in wiring.halved}
        attributes = {name: v for name, v in op.attributes.items() if name not in notes}
        attributes[WIRING] = wiring
        main = [name for slot in MAIN_RESULTS for name in op.outputs.get(slot, ())] + results
        operators.append(
            SourceOp(
                main[0] if main else "",
                op.type,
                f"paddle.{op.kind}",
                1,
                inputs,
                tuple(outputs),
                attributes,
            )
        )
    if not program.inputs:
        raise Error(f"{source} has no inputs. Export an inference model with paddle.jit.save.")
    labels = distinct(label for label, _ in program.outputs)
    fetched = {label: value(pair[1]) for label, pair in zip(labels, program.outputs, strict=True)}
    constants = {name: Constant.stored(array) for name, array in weights.items()}
    return checked(
        Network(source, tuple(program.inputs), fetched, constants, tuple(operators), files)
    )


def _steps_attribute(weight: str) -> str:
    """opt renames a weight that it moves to another device, but not the attribute."""
    return f"{weight.partition('/target_trans')[0]}_quant_scale"


def _weight_steps(op: PaddleOp, weights: dict[str, Array], dequantized: bool) -> dict[str, Any]:
    """The slots that hold codes. Codes that sit in a float tensor are moved to an int8 one."""
    steps = {}
    for slot, names in op.inputs.items():
        if len(names) != 1 or names[0] not in weights:
            continue
        array = weights[names[0]]
        if given := op.attributes.get(_steps_attribute(names[0])):
            steps[slot] = np.ravel(given).astype(float).tolist()
        elif dequantized and slot in ("Filter", "Y", "W") and holds_int8(array):
            weights[names[0]] = array.astype(INT8)
            steps[slot] = [1.0]
    return steps


def holds_int8(array: Array) -> bool:
    return bool((np.clip(np.rint(array), -128, 127) == array).all())
