"""The .lmlu file: a zip of the model in its own format and a manifest of how to compile it.

It holds no program, which is built again in moments for whatever shape comes. The format thus
does not depend on the compiler's insides, and old files gain from better schedules.
"""

import json
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from lite_mlu.frontends.raw import check_downloaded
from lite_mlu.network import Network
from lite_mlu.network.options import Options
from mlu_sim import limits
from mlu_sim.chip import describe_invalid
from mlu_sim.dtypes import Shape
from mlu_sim.errors import Error
from mlu_sim.files import DAMAGED_ARCHIVE, reading, replacing

SUFFIX = ".lmlu"
NAIVE_BUFFER = ".nb"
FORMAT_VERSION = 3
_MANIFEST = "manifest.json"
_MANIFEST_BYTES = 1 << 28


class _Manifest(BaseModel):
    version: int
    files: list[
        Literal[
            "model.onnx",
            "weights.bin",
            "model.pdmodel",
            "model.json",
            "model.pdiparams",
            "model.nb",
            "config.json",
            "model.safetensors",
            "tensor_types.json",
        ]
    ]
    options: Options
    shapes: dict[str, Shape]


def write_archive(
    path: Path, network: Network, options: Options, shapes: Mapping[str, Shape]
) -> None:
    files = network.files()
    described = {
        "version": FORMAT_VERSION,
        "files": list(files),
        "options": options,
        "shapes": shapes,
    }
    guessed = set() if options.chip.matrix.states_widening else {"widened_per_cycle"}
    guess: dict[str, Any] = {"options": {"chip": {"matrix": guessed}}}
    manifest = _Manifest.model_validate(described).model_dump_json(indent=1, exclude=guess).encode()
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in {_MANIFEST: manifest, **files}.items():
            archive.writestr(zipfile.ZipInfo(name), data)  # with a fixed date, so that it repeats


def is_archive(path: Path) -> bool:
    """`save_optimized_model` writes one under the name that Paddle-Lite's scripts expect."""
    if path.suffix.lower() == NAIVE_BUFFER and path.is_file():
        with reading(path, "a model"), path.open("rb") as file:
            return file.read(2) == b"PK"
    return path.suffix.lower() == SUFFIX


def read_archive(
    path: Path, read_model: Callable[[Path], Network]
) -> tuple[Network, Options, dict[str, Shape]]:
    check_downloaded(path)
    with (
        reading(path, "a .lmlu file", *DAMAGED_ARCHIVE, LookupError, TypeError, OverflowError),
        zipfile.ZipFile(path) as archive,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
    ):
        too_large = archive.getinfo(_MANIFEST).file_size > _MANIFEST_BYTES
        if (
            too_large
            or sum(member.file_size for member in archive.infolist()) > limits.MEMORY_BYTES
        ):
            raise Error(
                f"{path} unpacks to more than the limit of {limits.MEMORY_BYTES >> 30} GiB."
            )
        manifest = _manifest(json.loads(archive.read(_MANIFEST)), path)
        for name in manifest.files:
            with archive.open(name) as member, Path(folder, name).open("wb") as file:
                shutil.copyfileobj(member, file)
        try:
            network = read_model(Path(folder, manifest.files[0]))
        except Error as fault:
            raise Error(f"{path} is damaged: {str(fault).replace(folder, str(path))}") from None
    return replace(network, source=str(path)), manifest.options, manifest.shapes


def _manifest(content: dict[str, Any], path: Path) -> _Manifest:
    if content["version"] not in (1, 2, FORMAT_VERSION):
        raise Error(
            f"{path} has format version {content['version']}, and this lite-mlu reads up to "
            f"version {FORMAT_VERSION}. A newer lite-mlu wrote it: upgrade to open it."
        )
    if content["version"] == 1:  # which narrowed only the products
        content["options"] = {"narrow_activations": False} | content["options"]
    if content["version"] < 3 and dict(content["options"]).get("precision") in ("int8", "int16"):
        content["options"]["weights"] = "model"  # another format for them had no effect then
    try:
        return _Manifest.model_validate(content)
    except ValidationError as invalid:
        raise Error(f"{path} has a damaged manifest: {describe_invalid(invalid)}") from None
    except Error as fault:
        raise Error(f"{path} has a damaged manifest: {fault}") from None
