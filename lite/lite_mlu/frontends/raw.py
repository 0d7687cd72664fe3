"""The bytes of a model's files."""

from pathlib import Path

from mlu_sim.errors import Error
from mlu_sim.files import reading

_LFS_POINTER = b"version https://git-lfs"


def check_downloaded(path: Path) -> None:
    with reading(path, "a model"), path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise Error(f"{path} is a Git LFS pointer, not the data. Fetch it with `git lfs pull`.")


def read_bytes(path: Path) -> bytes:
    check_downloaded(path)
    with reading(path, "a model"):
        return path.read_bytes()
