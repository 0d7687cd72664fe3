"""The families, by the `model_type` of their configurations."""

import functools
import importlib
import pkgutil
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import TypeVar

from lite_mlu.language.settings import Settings
from mlu_bridges.registry import converters
from mlu_sim.errors import Error

Family = TypeVar("Family", bound=type[Settings])
_PACKAGE = "lite_mlu.language.families"
_built_in: dict[str, type[Settings]] = {}
_users: dict[str, type[Settings]] = {}


def family(*model_types: str) -> Callable[[Family], Family]:
    """Register a subclass of `Settings`. A user's family takes the place of a built-in one."""
    if not model_types or not all(isinstance(name, str) for name in model_types):
        raise Error('Name the model_type, as in @family("olmo2").')

    def register(settings: Family) -> Family:
        table = _built_in if settings.__module__.startswith(_PACKAGE) else _users
        table.update(dict.fromkeys(model_types, settings))
        return settings

    return register


@functools.cache
def families() -> Mapping[str, type[Settings]]:
    """Ours, those of installed packages, and any that are registered later."""
    for module in pkgutil.iter_modules(importlib.import_module(_PACKAGE).__path__):
        importlib.import_module(f"{_PACKAGE}.{module.name}")
    converters()  # which loads the entry points
    return ChainMap(_users, _built_in)


def users_families() -> list[type[Settings]]:
    return list(_users.values())
