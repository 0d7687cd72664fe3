"""The order in which a program's kernels run, as arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlu_sim import limits
from mlu_sim.dtypes import Array
from mlu_sim.isa.program import Kernel, Repeat
from mlu_sim.verifier.signatures import expect


class Order(NamedTuple):
    """Both have an entry for each run."""

    kernels: Array  # its kernel's number, in the order of the text
    turns: Array  # that of the outermost repeat round it, or 0

    @property
    def neighbours(self) -> list[tuple[int, int]]:
        """The pairs of kernels of which one runs straight after the other."""
        base = len(self.kernels)
        pairs = np.unique(self.kernels[:-1] * base + self.kernels[1:])
        return [divmod(pair, base) for pair in pairs.tolist()]


def order_of(body: Sequence[Kernel | Repeat]) -> Order:
    expect(_count(body) <= limits.KERNEL_RUNS, f"At most {limits.KERNEL_RUNS:,} kernels run.")
    kernels, turns = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    first = 0
    for part in body:
        once = order_of(part.body).kernels if isinstance(part, Repeat) else np.zeros(1, np.int64)
        count = part.count if isinstance(part, Repeat) else 1
        kernels.append(np.tile(once + first, count))
        turns.append(np.arange(count).repeat(len(once)))
        first += int(once[-1]) + 1
    return Order(np.concatenate(kernels), np.concatenate(turns))


def _count(body: Sequence[Kernel | Repeat]) -> int:
    return sum(part.count * _count(part.body) if isinstance(part, Repeat) else 1 for part in body)
