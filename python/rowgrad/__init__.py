"""Kernels that train embedding tables, with the same bits on the CPU and on GPUs.

:mod:`rowgrad.nn` has the modules and :mod:`rowgrad.optim` the optimizers. :mod:`rowgrad.fbgemm`
replaces FBGEMM's training modules, and :mod:`rowgrad.torchrec` puts the kernels under TorchRec. The
errors that all of them raise are defined here.
"""

import importlib.util
from types import ModuleType
from typing import TYPE_CHECKING

from . import _core, _moved
from ._build_flags import get_include
from ._errors import ArgumentError, CapacityError, Error, IdError

if TYPE_CHECKING:
    from . import fbgemm, nn, optim

_moved.register()

# An exported program needs the operators. A build script that only asks for flags needs no torch.
if importlib.util.find_spec("torch") is not None:
    for _name in ("._autograd._lookup", "._features._named_outputs", "._features._packing"):
        importlib.import_module(_name, __name__)

__all__ = [
    "ArgumentError",
    "CapacityError",
    "Error",
    "IdError",
    "check",
    "fbgemm",
    "get_include",
    "nn",
    "optim",
]
__version__ = _core.version


def check() -> None:
    """Waits for the GPUs, and raises any error that a lookup has met on them.

    A lookup on a GPU does not wait for its kernel, so a bad id or offset is reported later. Call
    this after an evaluation, and now and then if you replay a CUDA graph. Each error is raised only
    once. The CPU raises at the lookup itself, so there this does nothing.

    Raises:
        IdError: A lookup had an id outside its table.
        ArgumentError: A lookup had bad offsets.
        CapacityError: A batch did not fit in a keyed table or a cache.
    """
    importlib.import_module("._faults", __name__).check()


def __getattr__(name: str) -> ModuleType:
    if name in ("fbgemm", "nn", "optim", "torchrec"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module 'rowgrad' has no attribute '{name}'")
