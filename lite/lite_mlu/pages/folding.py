"""Folds the layers that repeat in a deep model into one row each."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from lite_mlu.reports.layers import Layer

_NUMBER = re.compile(r"(\d+)")
_FEWEST_LAYERS = 100  # a shorter table is read as it is
_FEWEST_EQUAL = 4
_SUMS = (
    *("cycles", "least_cycles", "matrix_cycles", "vector_cycles", "interconnect_cycles"),
    *("macs", "dram_bytes", "gsram_bytes", "interconnect_bytes", "energy_joules"),
)


class Folded(NamedTuple):
    layers: list[Layer]  # with the sums of their members
    members: list[list[int]]  # the positions of each one's, among the report's layers


def fold(layers: Sequence[Layer]) -> Folded:
    """Equal layers do the same work, and their names differ only in numbers."""
    kinds: dict[Hashable, list[int]] = defaultdict(list)
    for position, own in enumerate(layers):
        work = own.macs, own.matrix_cycles, own.vector_cycles, own.bound, *own.ops
        kinds[_NUMBER.sub("0", own.name), repr(own.shapes), work].append(position)
    members: list[list[int]] = []
    for kind in kinds.values():
        is_folded = len(layers) >= _FEWEST_LAYERS and len(kind) >= _FEWEST_EQUAL
        members += [kind] if is_folded else [[position] for position in kind]
    members.sort()
    return Folded([_summed([layers[position] for position in own]) for own in members], members)


def _summed(equals: Sequence[Layer]) -> Layer:
    if len(equals) == 1:
        return equals[0]
    parts = zip(*(_NUMBER.split(own.name) for own in equals), strict=True)
    name = "".join(own[0] if len(set(own)) == 1 else "*" for own in parts)
    sums: dict[str, Any] = {key: sum(getattr(own, key) for own in equals) for key in _SUMS}
    return replace(equals[0], name=name, end=equals[-1].end, **sums)
