"""What the drop-in modules' plain and sharded lookups share."""

import functools

import torch
from torch import Tensor

from .. import _ops

TorchModule = torch.nn.Embedding | torch.nn.EmbeddingBag
_CPU = torch.device("cpu")


def table_name(module: TorchModule) -> str:
    kind = "Embedding" if isinstance(module, torch.nn.Embedding) else "EmbeddingBag"
    name: str = module._table_name  # type: ignore[assignment]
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
