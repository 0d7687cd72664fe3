"""numba's decorator, for the loops of the verifier and of the timing model."""

from collections.abc import Callable
from typing import TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., object])


def compiled(function: F) -> F:
    try:
        return cast(F, numba.njit(cache=True, nogil=True)(function))
    except RuntimeError:  # neither the installation nor the user's cache folder is writable
        return cast(F, numba.njit(nogil=True)(function))
