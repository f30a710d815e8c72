"""What the drop-in modules' plain, direct and sharded lookups share."""

import functools
from typing import Any

import torch
from torch import Tensor

from .. import _core, _torch_private
from .._autograd import _ops

TorchModule = torch.nn.Embedding | torch.nn.EmbeddingBag
_CPU = torch.device("cpu")


def table_name(module: Any) -> str:
    kind = "Embedding" if isinstance(module, torch.nn.Embedding) else "EmbeddingBag"
    name: str = module._table_name
    return name or f"{kind}({module.num_embeddings}, {module.embedding_dim})"


def _new_even_offsets(bags: int, length: int, device: torch.device) -> Tensor:
    return torch.arange(bags + 1, device=device) * length


@functools.lru_cache(maxsize=32)
def _kept_even_offsets(bags: int, length: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return _new_even_offsets(bags, length, device)


def even_offsets(bags: int, length: int, device: torch.device) -> Tensor:
    # On a GPU, a kept tensor would pass between streams and into captured graphs.
    if _ops.is_traced() or device != _CPU:
        return _new_even_offsets(bags, length, device)
    return _kept_even_offsets(bags, length, device)


def keep_gradients_coalesced(module: TorchModule) -> None:
    """Adds a hook that marks a sparse gradient as coalesced, since autograd drops that mark."""
    if module.sparse and not torch.compiler.is_compiling():
        coalesce_gradients_of(module._parameters.get("weight"))


def coalesce_gradients_of(weight: Tensor | None) -> None:
    if type(weight) is torch.nn.Parameter and weight.requires_grad:
        if not _torch_private.has_hook_after(weight, _coalesce):
            weight.register_post_accumulate_grad_hook(_coalesce)  # type: ignore[no-untyped-call]


def _coalesce(weight: Tensor) -> None:
    gradient = weight.grad
    if gradient is None or not gradient.is_sparse or gradient.is_coalesced():
        return
    indices = _torch_private.sparse_indices(gradient)
    if indices.is_cpu and not _torch_private.is_watched():
        ascend = _core.has_ascending_rows(indices)
    elif indices.is_meta:
        return
    else:
        ascend = bool((indices[0, 1:] > indices[0, :-1]).all())
    if ascend and not gradient.requires_grad:
        _torch_private.set_coalesced(gradient, True)
    else:
        weight.grad = gradient.coalesce()
