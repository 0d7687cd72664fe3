"""Sizes past which lite-mlu refuses at once, before it allocates."""

import math
from collections.abc import Sequence

from mlu_sim.errors import Error

CORES = 4096
CARDS = 1024
TENSOR_BYTES = 16 << 30
MEMORY_BYTES = 64 << 30
ESTIMATED_BYTES = 4 << 40  # of a program that is only timed
RANK = 24
NODES = 200_000
KERNEL_RUNS = 5_000_000
NESTING = 16
TRIPS = 100_000  # of a loop that the host drives
HOLD = 64  # kernels, from the first load of a held tile to its use
INDEX = 1 << 40  # the value of an index
TERMS = 1 << 42  # that one instruction sums
FORMULA_STEPS = 1024
ISSUED_INSTRUCTIONS = 60_000_000  # of a program that is run or traced, summed over its cores


def check_tensor(name: str, shape: Sequence[int], itemsize: int) -> None:
    if len(shape) > RANK:
        raise Error(f"{name} has {len(shape)} axes; the limit is {RANK}.")
    if shape and min(shape) < 0:
        raise Error(f"{name} has a negative size: {list(shape)}.")
    size = math.prod(filter(None, shape)) * itemsize
    if size > TENSOR_BYTES:
        raise Error(
            f"{name} is too large: shape {list(shape)} takes {size >> 30:,} GiB, "
            f"and the limit for one tensor is {TENSOR_BYTES >> 30} GiB."
        )
