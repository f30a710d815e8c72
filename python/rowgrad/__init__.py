"""Kernels that train embedding tables. See rowgrad.nn, rowgrad.optim and rowgrad.fbgemm."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from . import _core
from ._build_flags import get_include
from ._errors import ArgumentError, Error, IdError

if TYPE_CHECKING:
    from . import fbgemm, nn, optim

__all__ = ["ArgumentError", "Error", "IdError", "fbgemm", "get_include", "nn", "optim"]
__version__ = _core.version


def __getattr__(name: str) -> ModuleType:
    # These import torch, which a build script that only asks for flags can do without.
    if name in ("fbgemm", "nn", "optim", "torchrec"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module 'rowgrad' has no attribute '{name}'")
