"""The ways in which the compiler works across layers. Each can be left out, to see its gain."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Technique: TypeAlias = Literal["attention", "merging", "groups", "staging", "prefetching", "blocks"]


@dataclass(frozen=True)
class Techniques:
    attention: bool = True  # as one kernel, whose scores are never stored
    merging: bool = True  # of neighbouring kernels whose tensors are large
    groups: bool = True  # of kernels that run chunk by chunk
    staging: bool = True  # of a large product's rows in gsram
    prefetching: bool = True  # of weights, by earlier kernels
    blocks: bool = True  # layers that repeat are compiled once
