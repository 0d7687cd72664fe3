"""A Hugging Face folder of a decoder: its config.json, with or without safetensors."""

import functools
from pathlib import Path

from lite_mlu.frontends.hugging_face.config import CONFIG_FILE, read_config
from lite_mlu.frontends.hugging_face.decoder import decoder_network
from lite_mlu.frontends.hugging_face.weights import Checkpoint
from lite_mlu.frontends.raw import read_bytes
from lite_mlu.network import Network
from mlu_sim.dtypes import FLOATS, STORED

__all__ = ["CONFIG_FILE", "read_folder"]


def read_folder(folder: Path, precision: str | None) -> Network:
    """A float `precision` is that of the activations and the cache too."""
    config = read_config(folder / CONFIG_FILE)
    checkpoint = Checkpoint(folder, STORED[config.dtype])
    wanted = STORED.get(precision or "")
    dtype = wanted if wanted is not None and wanted in FLOATS else STORED[config.dtype]
    files = functools.partial(_files, read_bytes(folder / CONFIG_FILE), checkpoint)
    return decoder_network(str(folder), config, checkpoint, dtype, files)


def _files(config: bytes, checkpoint: Checkpoint) -> dict[str, bytes]:
    return {CONFIG_FILE: config, **checkpoint.files()}
