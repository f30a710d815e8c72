"""Lets pickles of whole modules and optimizers find classes that have moved within the package."""

import importlib
import sys
from types import ModuleType
from typing import Any

# For each module that a pickle may name, its class and where that is now.
_MOVES = {
    "_combined": ("Combined", "._optim._combined"),
    "_home": ("Home", "._cached._home"),
    "_homes": ("Homes", "._cached._homes"),
    "_room": ("Room", "._mapped._room"),
    "_slots": ("Slots", "._mapped._slots"),
}


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        moved, module = _MOVES[self.__name__.rpartition(".")[2]]
        if name != moved:
            raise AttributeError(name)
        return getattr(importlib.import_module(module, __package__), name)


def register() -> None:
    for module in _MOVES:
        name = f"{__package__}.{module}"
        sys.modules[name] = _MovedModule(name)
