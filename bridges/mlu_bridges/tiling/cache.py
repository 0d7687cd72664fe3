"""Keeps what the search has found on disk, since another build will meet the same kernels."""

import hashlib
import pickle
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from mlu_bridges.kernel import ir
from mlu_sim.cache import code_digest, keep, recall
from mlu_sim.chip import Chip

T = TypeVar("T")
_FILES = 64  # a chip takes over the file of another, so a sweep cannot fill the disk
_MOST_ENTRIES = 8192
_MOST_TEMPLATES = 2048  # in memory


class TilingCache:
    """For one chip, and for this very code."""

    def __init__(self, chip: Chip) -> None:
        code = code_digest("mlu_bridges", "mlu_sim")
        self._identity = hashlib.sha256(code + chip.model_dump_json().encode()).digest()
        self._name = f"tilings_{self._identity[0] % _FILES}"
        self._lock = threading.Lock()
        self._is_saved = True
        self._recent: dict[ir.Kernel, tuple[bytes, dict[str, Any]]] = {}  # with their digests
        stored = recall(self._name) or b""
        is_ours = stored.startswith(self._identity)
        self._entries: dict[tuple[str, bytes], bytes] = (
            pickle.loads(stored[len(self._identity) :]) if is_ours else {}
        )

    def get(self, question: str, template: ir.Kernel, find: Callable[[], T]) -> T:
        recent = self._recent.get(template)
        if recent is None:
            recent = hashlib.sha256(repr(template).encode()).digest(), {}
            self._recent[template] = recent
        digest, answers = recent
        if question not in answers:
            answers[question] = self._stored_or_found((question, digest), find)
        return cast(T, answers[question])

    def _stored_or_found(self, key: tuple[str, bytes], find: Callable[[], object]) -> object:
        if known := self._entries.get(key):
            return pickle.loads(known)
        found = find()
        with self._lock:
            self._entries[key] = pickle.dumps(found)
            self._is_saved = False
        return found

    def save(self) -> None:
        with self._lock:
            if len(self._recent) > _MOST_TEMPLATES:
                self._recent = {}
            if not self._is_saved:
                self._entries = dict(list(self._entries.items())[-_MOST_ENTRIES:])
                keep(self._name, self._identity + pickle.dumps(self._entries))
                self._is_saved = True
