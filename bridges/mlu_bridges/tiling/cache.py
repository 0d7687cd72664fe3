"""Keeps what the search has found on disk, since another build will meet the same kernels."""

import functools
import hashlib
import pickle
import threading
from collections.abc import Callable
from typing import TypeVar, cast

from mlu_bridges.kernel import ir
from mlu_sim.cache import code_digest, keep, recall
from mlu_sim.chip import Chip

T = TypeVar("T")
_FILES = 64  # a chip takes over the file of another, so a sweep cannot fill the disk
_MOST_ENTRIES = 8192


class TilingCache:
    """For one chip, and for this very code."""

    def __init__(self, chip: Chip) -> None:
        code = code_digest("mlu_bridges", "mlu_sim")
        self._identity = hashlib.sha256(code + chip.model_dump_json().encode()).digest()
        self._name = f"tilings_{self._identity[0] % _FILES}"
        self._lock = threading.Lock()
        self._is_saved = True
        stored = recall(self._name) or b""
        is_ours = stored.startswith(self._identity)
        self._entries: dict[tuple[str, bytes], bytes] = (
            pickle.loads(stored[len(self._identity) :]) if is_ours else {}
        )

    def get(self, key: tuple[str, bytes], find: Callable[[], T]) -> T:
        if known := self._entries.get(key):
            return cast(T, pickle.loads(known))
        found = find()
        with self._lock:
            self._entries[key] = pickle.dumps(found)
            self._is_saved = False
        return found

    def save(self) -> None:
        with self._lock:
            if not self._is_saved:
                self._entries = dict(list(self._entries.items())[-_MOST_ENTRIES:])
                keep(self._name, self._identity + pickle.dumps(self._entries))
                self._is_saved = True


notebook_for = functools.lru_cache(maxsize=8)(TilingCache)


@functools.lru_cache(maxsize=2048)
def _digest(template: ir.Kernel) -> bytes:
    return hashlib.sha256(repr(template).encode()).digest()


def remembered(search: Callable[[ir.Kernel, Chip], T]) -> Callable[[ir.Kernel, Chip], T]:
    """For a function of a template and a chip."""

    @functools.lru_cache(maxsize=2048)
    def recalled(template: ir.Kernel, chip: Chip) -> T:
        key = search.__name__, _digest(template)
        return notebook_for(chip).get(key, lambda: search(template, chip))

    return recalled
