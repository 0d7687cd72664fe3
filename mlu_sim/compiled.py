"""numba's decorator, for the loops of the verifier and of the timing model."""

import hashlib
import logging
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import caching, event, serialize
from numba.core.compiler import CompileResult

from mlu_sim.cache import keep, recall

F = TypeVar("F", bound=Callable[..., object])


# Counting references would take most of a loop's time, and numba's runtime is slow to start.
_OPTIONS = {"_nrt": False, "no_cfunc_wrapper": True}


class _Announcer(event.Listener):  # type: ignore[misc]
    def on_start(self, _: object) -> None:
        logging.getLogger(__name__).info("Compiling kernels for this processor")

    def on_end(self, _: object) -> None:
        pass


event.register("numba:compile", _Announcer())


class _CheckedCache(caching.NullCache):  # type: ignore[misc]
    """numba's own cache trusts its files, and fails on a full disk or a read-only install."""

    def __init__(self, function: Callable[..., object]) -> None:
        source = Path(function.__code__.co_filename).read_bytes()
        self._identity = (
            f"{function.__qualname__}{numba.__version__}{sys.version}".encode() + source
        )

    def _name(self, signature: object, codegen: Any) -> str:
        key = self._identity + f"{signature}{codegen.magic_tuple()}".encode()
        return f"loop_{hashlib.sha256(key).hexdigest()[:32]}"

    def load_overload(self, signature: object, context: Any) -> Any:
        stored = recall(self._name(signature, context.codegen()))
        return stored and CompileResult._rebuild(context, *pickle.loads(stored))

    def save_overload(self, signature: object, result: Any) -> None:
        keep(self._name(signature, result.codegen), serialize.dumps(result._reduce()))


def compiled(function: F) -> F:
    """Compiled at its first call, and cached on disk where that works. It must not allocate."""
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    dispatcher._cache = _CheckedCache(function)
    return cast(F, dispatcher)


def compiled_part(function: F) -> F:
    """For one that only compiled code calls. An entry for Python takes long to compile."""
    return cast(F, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))
