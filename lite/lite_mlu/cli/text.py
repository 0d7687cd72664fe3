"""Text to tokens and back, by the files that lie beside a model."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mlu_sim.errors import Error
from mlu_sim.files import read_text, reading

_TOKENIZER_FILE = "tokenizer.json"
_CONFIG_FILES = "config.json", "generation_config.json"


def folders_of(model: Path) -> list[Path]:
    """Repositories keep an exported model in a folder such as onnx/, below their other files."""
    folder = model.absolute() if model.is_dir() else model.absolute().parent
    return [folder, folder.parent]


def find_tokenizer(model: Path) -> Path:
    paths = [folder / _TOKENIZER_FILE for folder in folders_of(model)]
    return next(filter(Path.exists, paths), paths[0])


def stop_tokens(folders: Sequence[Path]) -> set[int]:
    """Those of the first folder that names any."""
    stops: set[int] = set()
    for folder in folders:
        for path in filter(Path.exists, (folder / name for name in _CONFIG_FILES)):
            with reading(path, "a configuration", ValueError, AttributeError):
                named = json.loads(read_text(path)).get("eos_token_id")
            stops.update([] if named is None else np.ravel(named).tolist())
        if stops:
            break
    return stops


class Tokenizer:
    """transformers installs version 0.2x of the library, whose interface 1.0 has changed."""

    def __init__(self, path: Path) -> None:
        try:
            import tokenizers
        except ImportError:
            raise Error(
                "Text needs the tokenizers library: pip install 'lite-mlu[text]'."
            ) from None
        if not path.exists():
            raise Error(f"There is no {path}. Name one with --tokenizer, or use --prompt-tokens.")
        text = read_text(path)
        with reading(path, "a tokenizer", Exception):  # 0.2x raises no narrower class
            unbounded = json.loads(text) | {"padding": None, "truncation": None}
            tokenizer: Any = tokenizers.Tokenizer.from_str(json.dumps(unbounded))
        self._is_compiled = hasattr(tokenizer, "compile")
        self._tokenizer = tokenizer.compile() if self._is_compiled else tokenizer

    def encode(self, text: str, adds_marks: bool = True) -> list[int]:
        """The marks are special tokens, such as that for the start of a text."""
        return list(self._tokenizer.encode(text, add_special_tokens=adds_marks).ids)

    def continuing(self, prompt: list[int]) -> Callable[[int], str]:
        """Gives the text that each further token adds. Part of a character adds none yet."""
        if self._is_compiled:
            stream = self._tokenizer.decode_stream(prompt, skip_special_tokens=True)
            return lambda token: stream.step(token) or ""
        from tokenizers.decoders import DecodeStream

        stream = DecodeStream(ids=prompt, skip_special_tokens=True)
        return lambda token: stream.step(self._tokenizer, token) or ""
