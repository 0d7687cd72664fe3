"""numba's decorator, for the loops of the verifier and of the timing model."""

import contextlib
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
    """Cached on disk where that works. Otherwise it only takes longer."""
    dispatcher = numba.njit(nogil=True)(function)
    with contextlib.suppress(RuntimeError):  # no folder is writable
        dispatcher.enable_caching()
        cache = dispatcher._cache  # numba has no option to carry on after a full disk
        save = cache.save_overload

        def save_if_possible(*args: object) -> None:
            with contextlib.suppress(OSError):
                save(*args)

        cache.save_overload = save_if_possible
    return cast(F, dispatcher)
