"""numba's decorator, for the loops of the verifier and of the timing model."""

import logging
from collections.abc import Callable
from typing import TypeVar, cast

import numba
from numba.core import event

F = TypeVar("F", bound=Callable[..., object])


class _Announcer(event.Listener):  # type: ignore[misc]
    def on_start(self, _: object) -> None:
        logging.getLogger(__name__).info("Compiling kernels for this processor")

    def on_end(self, _: object) -> None:
        pass


event.register("numba:compile", _Announcer())


def compiled(function: F) -> F:
    try:
        return cast(F, numba.njit(cache=True, nogil=True)(function))
    except RuntimeError:  # neither the installation nor the user's cache folder is writable
        return cast(F, numba.njit(nogil=True)(function))
