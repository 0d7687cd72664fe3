"""The one exception that users need to catch."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """A refusal. The message names the file, operator or input at fault."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choices nearest to a mistyped word."""
    known = list(choices)
    if close := difflib.get_close_matches(word, known, n=3):
        return f"Did you mean {' or '.join(map(repr, close))}?"
    return f"Choose from {', '.join(map(repr, known[:12]))}{', ...' if len(known) > 12 else '.'}"
