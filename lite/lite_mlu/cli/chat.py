"""A prompt as the first message of a chat, in the model's own template."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2.sandbox

from mlu_sim.errors import Error
from mlu_sim.files import read_text, reading

_TEMPLATE_FILE, _SETTINGS_FILE = "chat_template.jinja", "tokenizer_config.json"
_TRAINING_TAGS = re.compile(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})")


def as_chat(prompt: str, folders: Sequence[Path]) -> str:
    """By the first folder that has a template."""
    for folder in folders:
        path, own_file = folder / _SETTINGS_FILE, folder / _TEMPLATE_FILE
        with reading(path, "a tokenizer's settings", ValueError, TypeError, KeyError):
            settings = dict(json.loads(read_text(path))) if path.exists() else {}
            template = read_text(own_file) if own_file.exists() else settings.get("chat_template")
            if isinstance(template, list):
                template = {own["name"]: own["template"] for own in template}["default"]
            marks = {key: _text_of(settings[key]) for key in settings if key.endswith("_token")}
        if template:
            return _rendered(str(template), prompt, marks, folder)
    raise Error(f"{folders[0]} has no chat template, so the model is not one for --chat.")


def _text_of(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) else token


def _rendered(template: str, prompt: str, marks: dict[str, Any], folder: Path) -> str:
    """With what transformers gives a template. It comes with the model, so it is sandboxed."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False} | how)
    environment.globals |= {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
    messages = [{"role": "user", "content": prompt}]
    try:
        parsed = environment.from_string(_TRAINING_TAGS.sub(r"\1with\2", template))
        return parsed.render(messages=messages, add_generation_prompt=True, tools=None, **marks)
    except (jinja2.TemplateError, TypeError, ValueError) as fault:
        raise Error(f"The chat template in {folder} fails: {fault}") from None


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
