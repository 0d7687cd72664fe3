"""Results that are slow to compute, kept on disk. Losing one only costs the time."""

import contextlib
import functools
import hashlib
import importlib
import os
from pathlib import Path

import platformdirs

from mlu_sim.errors import Error
from mlu_sim.files import replacing

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    return Path(os.environ.get("LITE_MLU_CACHE") or platformdirs.user_cache_dir("lite-mlu"))


@functools.cache
def code_digest(*packages: str) -> bytes:
    """Of their sources. What other code has computed is not to be trusted."""
    folders = (Path(importlib.import_module(package).__path__[0]) for package in packages)
    sources = sorted(path for folder in folders for path in folder.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()


def recall(name: str) -> bytes | None:
    """What was kept under this name, unless it is missing or damaged."""
    with contextlib.suppress(OSError):
        stored = (cache_folder() / name).read_bytes()
        digest, content = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if hashlib.sha256(content).digest() == digest:
            return content
    return None


def keep(name: str, content: bytes) -> None:
    with contextlib.suppress(OSError, Error):
        cache_folder().mkdir(parents=True, exist_ok=True)
        with replacing(cache_folder() / name) as file:
            file.write(hashlib.sha256(content).digest() + content)
