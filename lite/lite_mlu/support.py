"""Which operators lite-mlu takes, read from the registries. This also writes docs/operators.md."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from lite_mlu.expansions import expansions
from lite_mlu.expansions.paddle.importer import ON_THE_HOST
from lite_mlu.model import Model
from lite_mlu.network import SourceOp
from lite_mlu.network.ir import all_operators, inside
from lite_mlu.planning.build import Build
from lite_mlu.planning.plan import ChipStep, HostStep, Plan
from mlu_bridges.registry import converters

_PREAMBLE = """\
# Operators

`python -m lite_mlu.support > docs/operators.md` writes this page from the registries.
`lite-mlu ops MODEL` says where each operator of a model runs, and why.

Operators that ONNX defines as functions of these, such as `Attention`,
run on the chip too, and so do the bodies of `If`, `Loop` and `Scan`. An operator that breaks a
constraint runs on the host, and so does any other ONNX or onnxruntime operator. One whose inputs
are all known at build time, such as shape arithmetic, is folded. These constraints hold for all:

- Tensors are bool, int8, uint8, int16, uint16, int32, int64, float16, bfloat16 or float32.
- The matrix unit has the format of a product (see [quantization](quantization.md)).
- An input may be empty only if the result is.
"""


class Support(NamedTuple):
    family: str
    types: list[str]
    rules: list[str]


class Verdict(NamedTuple):
    name: str
    type: str
    place: str
    reason: str = ""


def supported() -> list[Support]:
    groups: dict[tuple[str, tuple[str, ...]], list[str]] = defaultdict(list)
    for kind, bridge in converters().items():
        if not kind.startswith("lite."):
            family = "ONNX" if bridge.is_built_in else f"From {bridge.converter.__module__}"
            groups[family, tuple(needed.rule for needed in bridge.constraints)].append(kind)
    for kind in expansions():
        domain, _, name = kind.rpartition(".")
        if domain == "paddle":
            groups[
                "Paddle", ("Some or all of it may run on the host.",) * (name in ON_THE_HOST)
            ].append(name)
        elif domain != "lite" and kind not in converters():
            groups["onnxruntime" if domain else "ONNX", ()].append(name)
    rows = (
        Support(family, sorted(types), list(rules)) for (family, rules), types in groups.items()
    )
    return sorted(rows, key=lambda row: (row.family, bool(row.rules), row.types))


def placements(model: Model, plans: list[Plan]) -> list[Verdict]:
    """Where each operator ran. One that is in no step was folded, or changes nothing."""
    places: dict[str, tuple[str, str]] = {}
    subgraphs: dict[Build, int] = {}
    for step in (step for plan in dict.fromkeys(plans) for step in plan.steps):
        if isinstance(step, ChipStep):
            number = subgraphs.setdefault(step.build, len(subgraphs))
            places |= dict.fromkeys(step.layers, (f"subgraph {number}", ""))
        elif isinstance(step, HostStep):
            places[step.source.name] = "host", step.reason
    if remainder := plans[-1].remainder:
        waiting = all_operators(remainder.operators)
        places |= {op.name: ("decided at run time", f"{remainder.cause}.") for op in waiting}
    return list(_verdicts(model.network.operators, places))


def _verdicts(
    operators: Iterable[SourceOp], places: Mapping[str, tuple[str, str]]
) -> Iterator[Verdict]:
    """With those operators of a body that ran."""
    for op in operators:
        inner = (own for body in op.bodies for own in body.operators)
        ran = [
            row
            for row in _verdicts((inside(op, own) for own in inner), places)
            if row.place != "folded"
        ]
        otherwise = ("opened", "The operators of its body follow.") if ran else ("folded", "")
        yield Verdict(op.name, op.type, *places.get(op.name, otherwise))
        yield from ran


def operators_page() -> str:
    lines = [_PREAMBLE.rstrip()]
    family = None
    for row in supported():
        if row.family != family:
            family = row.family
            lines += ["", f"## {family}", "", "| Operators | Constraints |", "|---|---|"]
        lines.append(f"| {', '.join(f'`{name}`' for name in row.types)} | {' '.join(row.rules)} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(operators_page(), end="")
