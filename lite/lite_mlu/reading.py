"""Reads a model in any of the supported formats."""

from pathlib import Path

from lite_mlu.frontends import archive
from lite_mlu.frontends.archive import NAIVE_BUFFER
from lite_mlu.frontends.lookalikes import refuse_lookalike
from lite_mlu.frontends.onnx_format import read_onnx
from lite_mlu.frontends.paddle.files import find_paddle_files, read_naive_buffer, read_paddle
from lite_mlu.language.folder import CONFIG_FILE, drop_unknown_settings, is_of_a_family, read_folder
from lite_mlu.network import Network
from lite_mlu.network.options import Options
from lite_mlu.tracing.export import PROGRAM_SUFFIX, read_program
from lite_mlu.tracing.pretrained import read_pretrained
from mlu_sim.dtypes import Shape
from mlu_sim.errors import Error
from mlu_sim.files import reading


def read_model(path: Path) -> Network:
    """`path` is a model file, a model's folder, or the prefix of a Paddle model's files."""
    with reading(path, "a model"):
        if path.name == CONFIG_FILE:
            return read_configured(path.parent)
        if files := find_paddle_files(path):
            return read_paddle(*files)
        if not path.is_dir():
            return _read_file(path)
        entries = sorted(path.iterdir())
    found = _named(entries, ".onnx") or _named(entries, NAIVE_BUFFER)
    if len(found) > 1:
        names = ", ".join(file.name for file in found)
        raise Error(f"The folder {path} holds several models ({names}); name one.")
    if found:
        return _read_file(found[0])
    if (path / CONFIG_FILE).exists():
        return read_configured(path)
    for file in entries:
        refuse_lookalike(file)
    raise Error(f"The folder {path} holds no model.")


def read_configured(folder: Path, reads_tensors: bool = True) -> Network:
    """A Hugging Face folder."""
    read = read_folder if is_of_a_family(folder) else read_pretrained
    return read(folder, reads_tensors)


def read_archive(path: Path) -> tuple[Network, Options, dict[str, Shape]]:
    return archive.read_archive(path, _read_unpacked)


def _read_unpacked(path: Path) -> Network:
    if path.name == CONFIG_FILE and is_of_a_family(path.parent):
        drop_unknown_settings(path)  # released versions stored any key that they did not know
    return read_model(path)


def _named(files: list[Path], suffix: str) -> list[Path]:
    return [file for file in files if file.suffix.lower() == suffix]


def _read_file(path: Path) -> Network:
    refuse_lookalike(path)
    readers = {NAIVE_BUFFER: read_naive_buffer, PROGRAM_SUFFIX: read_program}
    return readers.get(path.suffix.lower(), read_onnx)(path)
