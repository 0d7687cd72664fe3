"""Models that are named as on the Hugging Face hub. Only what is needed is fetched."""

import functools
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from lite_mlu.language.folder import CONFIG_FILE
from lite_mlu.network import Network
from mlu_sim.errors import Error

TEXT_FILES = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "*config.json"
_WEIGHT_FILES = CONFIG_FILE, "model*.safetensors", "model.safetensors.index.json"
_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = ".onnx", ".lmlu", ".nb", ".json", ".pdmodel", ".pdiparams", ".pt2", ".safetensors"


def name_in(model: str | os.PathLike[str]) -> str | None:
    """None if it could be a mistyped path, which should not be sent anywhere."""
    path = Path(model)
    is_local = path.suffix.lower() in _FILE_SUFFIXES or os.path.lexists(path.parent)
    return path.as_posix() if _NAME.fullmatch(path.as_posix()) and not is_local else None


def fetched(name: str, *patterns: str) -> Path:
    """The folder of the hub's cache, with the files that match."""
    try:
        import huggingface_hub
    except ImportError:
        raise Error(
            f"There is no folder {name}. A model of the hub needs: pip install 'lite-mlu[text]'."
        ) from None
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as fault:  # its HTTP client, whose errors pass through, differs by version
        cause = " ".join(str(fault).split())[:300]
        raise Error(f"There is no folder {name}, and the hub does not give it: {cause}") from None


def read_from_hub(name: str, read_folder: Callable[[Path, bool], Network]) -> Network:
    """From its configuration alone, so the estimates do not depend on what the cache holds."""

    @functools.cache
    def with_weights() -> Network:
        return replace(read_folder(fetched(name, *_WEIGHT_FILES), True), source=name)

    network = read_folder(fetched(name, CONFIG_FILE), False)
    return replace(network, source=name, with_weights=with_weights)
