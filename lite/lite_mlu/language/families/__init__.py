"""One file for each `model_type`, which puts the shared blocks together as its keys say."""

from collections.abc import Mapping
from typing import Any

from lite_mlu.language.families.llama import Llama
from lite_mlu.language.families.mistral import Mistral
from lite_mlu.language.families.qwen2 import Qwen2
from lite_mlu.language.families.qwen3 import Qwen3
from lite_mlu.language.settings import ADVICE, Settings
from mlu_sim.errors import Error

_FAMILIES: dict[str, type[Settings]] = {
    "llama": Llama,
    "ministral": Mistral,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
}


def family_of(config: Mapping[str, Any]) -> type[Settings]:
    kind = config.get("model_type")
    if not (isinstance(kind, str) and kind in _FAMILIES):
        raise Error(f"Its model_type {kind!r} is not one of {', '.join(_FAMILIES)}. {ADVICE}")
    return _FAMILIES[kind]
