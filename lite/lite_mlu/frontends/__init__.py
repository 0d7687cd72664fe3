"""Reads a model in any of the supported formats."""

from pathlib import Path

from lite_mlu.frontends.hugging_face import CONFIG_FILE, read_folder
from lite_mlu.frontends.onnx_format import read_onnx
from lite_mlu.frontends.paddle.files import find_paddle_files, read_paddle
from lite_mlu.network import Network
from mlu_sim.errors import Error
from mlu_sim.files import reading


def read_model(path: Path, precision: str | None = None) -> Network:
    """`path` is a model file, a model's folder, or the prefix of a Paddle model's files."""
    with reading(path, "a model"):
        if path.name == CONFIG_FILE:
            return read_folder(path.parent, precision)
        if files := find_paddle_files(path):
            return read_paddle(*files)
        if not path.is_dir():
            return read_onnx(path)
        found = sorted(file for file in path.iterdir() if file.suffix.lower() == ".onnx")
    if not found and (path / CONFIG_FILE).exists():
        return read_folder(path, precision)
    if len(found) != 1:
        held = (
            f"several models ({', '.join(f.name for f in found)}); name one"
            if found
            else "no model"
        )
        raise Error(f"The folder {path} holds {held}.")
    return read_onnx(found[0])
