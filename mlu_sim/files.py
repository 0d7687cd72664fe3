"""Reading and writing users' files, with failures as `Error`."""

import contextlib
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

import numpy as np

from mlu_sim.dtypes import Array, is_float
from mlu_sim.errors import Error
from mlu_sim.sources import check_not_a_source, note_source

DAMAGED_ARCHIVE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    ValueError,
    NotImplementedError,
    RuntimeError,
    MemoryError,
)


@contextlib.contextmanager
def reading(path: Path, kind: str, *damage: type[BaseException]) -> Iterator[None]:
    """Turn a failure to read `path`, or one of the exceptions in `damage`, into an Error."""
    note_source(path)
    try:
        yield
    except OSError as fault:
        raise Error(f"Cannot read {path}: {fault.strerror or fault}.") from None
    except damage as fault:
        raise Error(f"{path} is damaged or is not {kind}: {fault}") from None


def read_text(path: Path) -> str:
    with reading(path, "text"):
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeError:
            raise Error(
                f"{path} is not UTF-8 text. Save it as UTF-8: PowerShell's > writes UTF-16."
            ) from None


def check_numpy_file(path: Path) -> None:
    """NumPy would take any other file for a pickle, and advise loading it unsafely."""
    with reading(path, "data"), path.open("rb") as file:
        if not file.read(8).startswith((np.lib.format.MAGIC_PREFIX, b"PK")):
            raise Error(f"{path} is not a NumPy .npy or .npz file, nor named as a known image.")


def read_arrays(path: Path) -> dict[str, Array]:
    """The arrays of an .npz file, or that of an .npy file under the name ''."""
    check_numpy_file(path)
    with reading(path, "a NumPy .npy or .npz file", *DAMAGED_ARCHIVE), path.open("rb") as file:
        loaded = np.load(file)
        return {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is written whole."""
    check_not_a_source(path)
    try:
        if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
            with path.open("wb") as file:
                yield file
            return
        target = path.resolve()
        draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            with draft.open("xb") as file:
                yield file
            if target.exists():
                draft.chmod(target.stat().st_mode)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as fault:
        raise Error(f"Cannot write {path}: {fault.strerror or fault}.") from None


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write an .npz file. The floats that NumPy lacks are widened to float32."""
    # np.savez takes names as keywords, so it cannot store a tensor called "file".
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            is_foreign = is_float(array.dtype) and not issubclass(array.dtype.type, np.floating)
            plain = array.astype(np.float32) if is_foreign else array
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, plain.astype(str) if plain.dtype == object else plain)


def weights_beside(path: Path, suffix: str) -> Path:
    """Where its weights go. A file that is there without `path` is someone else's."""
    beside = path.with_name(f"{path.name}{suffix}")
    if beside.exists() and not path.exists():
        raise Error(f"The weights would replace {beside}. Remove it, or name another file.")
    return beside
