"""Moves a model's embedding modules to our kernels."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.nn.utils import parametrize

from ._drop_in import DropIn, Embedding, EmbeddingBag
from ._single_table import keep_gradients_coalesced

Model = TypeVar("Model", bound=torch.nn.Module)

_OURS: dict[type[torch.nn.Module], type] = {
    torch.nn.Embedding: Embedding,
    torch.nn.EmbeddingBag: EmbeddingBag,
}
_THEIRS: dict[type, type] = {ours: theirs for theirs, ours in _OURS.items()}


def convert(model: Model) -> Model:
    """Turns every torch ``Embedding`` and ``EmbeddingBag`` of a model into rowgrad's, in place.

    Only a module's class changes, so its parameters, hooks and ties stay, as do references to it. A
    module with a ``forward`` of its own is left alone. From then on, errors name a table by its
    path in the model.

    Args:
        model: Any module, which may itself be an embedding.

    Returns:
        The same model.
    """
    for name, module in model.named_modules():
        if _has_torchs_forward(module):
            module.__class__ = _changed_class(module, _converted)
        if isinstance(module, DropIn):
            module._table_name = name or module._table_name
            keep_gradients_coalesced(module)
    return model


def class_before(module: DropIn) -> type | None:
    """The class that `convert` would turn into this module's. None for a subclass of ours."""
    if parametrize.type_before_parametrizations(module) not in _THEIRS:
        return None
    return _changed_class(module, _THEIRS.__getitem__)


def _changed_class(module: torch.nn.Module, change: Callable[[type], type]) -> type:
    kind = type(module)
    if not parametrize.is_parametrized(module):
        return change(kind)
    # Torch's class for it must stay outermost: it takes that off again later.
    return type(kind.__name__, (change(kind.__bases__[0]),), dict(vars(kind)))


def _has_torchs_forward(module: torch.nn.Module) -> bool:
    return "forward" not in vars(module) and any(
        isinstance(module, theirs) and type(module).forward is theirs.forward for theirs in _OURS
    )


@functools.cache
def _converted(kind: type) -> type:
    if kind in _OURS:
        return _OURS[kind]

    def reduce(module: Any, _protocol: int) -> tuple[Any, ...]:
        # Pickle could not find the new class by name.
        return _new_converted, (kind,), module.__getstate__()

    ours = Embedding if issubclass(kind, torch.nn.Embedding) else EmbeddingBag
    converted = type(kind.__name__, (kind, ours), {"__reduce_ex__": reduce})
    _THEIRS[converted] = kind
    return converted


def _new_converted(kind: type) -> object:
    return object.__new__(_converted(kind))
