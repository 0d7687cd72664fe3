"""Keeps the garbage collector out of a build, and lets the build reuse the memory that it frees."""

import contextlib
import gc
from collections.abc import Iterator

import numpy as np

# Once it has freed a block of some size, glibc keeps up to twice as much. Until then each of the
# search's arrays is fresh memory, which takes longer to map than to fill.
np.empty(8 << 20, np.uint8)


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """A build makes many small objects and few cycles, so looking for those only costs time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
