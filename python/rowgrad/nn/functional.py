"""Replacements for ``embedding`` and ``embedding_bag`` of :mod:`torch.nn.functional`.

They differ from torch's functions as :class:`rowgrad.nn.Embedding` differs from torch's module, and
leave the same calls to torch.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from .. import _torch_private
from .._plain.single import without_gaps
from . import _direct, _torch_calls

__all__ = ["embedding", "embedding_bag"]


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Looks up a row of ``weight`` for each id in ``input``.

    The arguments are those of :func:`torch.nn.functional.embedding`. The gradient is summed in
    float32, and a sparse gradient has each row once.

    Returns:
        The rows, in the shape ``(*input.shape, weight.shape[1])``.
    """
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        if isinstance(weight, Tensor):
            settings = (padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
            options = _options(weight, *settings)
            output = _direct.look_up(options, weight, input)
            if output is None:
                output = _torch_calls.look_up_rows(options, weight, input)
            if output is not None:
                return output
    return torch.nn.functional.embedding(
        input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse
    )


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """Pools the rows of ``weight`` for each bag of ids in ``input``.

    The arguments are those of :func:`torch.nn.functional.embedding_bag`. Bags and gradients are
    summed in float32, and a sparse gradient has each row once.

    Returns:
        A row for each bag. An empty bag gives zeros.
    """
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        if isinstance(weight, Tensor):
            settings = (padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
            options = _options(weight, *settings, mode, include_last_offset)
            output = _torch_calls.look_up_bags(options, weight, input, offsets, per_sample_weights)
            if output is not None:
                return output
            input, per_sample_weights = without_gaps(input, per_sample_weights)
    return torch.nn.functional.embedding_bag(
        input,
        weight,
        offsets,
        max_norm,
        float(norm_type),
        scale_grad_by_freq,
        mode,
        sparse,
        per_sample_weights,
        include_last_offset,
        padding_idx,
    )


class _Options:
    """Stands in for a drop-in module, and like one keeps the kernels that it last used."""

    _table_name = "weight"
    _kept_spelling: tuple[Any, str | None] = (None, None)
    _route = ()

    def __init__(
        self,
        padding_idx: int | None,
        max_norm: float | None,
        norm_type: float,
        scale_grad_by_freq: bool,
        sparse: bool,
        mode: str = "none",
        include_last_offset: bool = False,
    ) -> None:
        self.padding_idx, self.max_norm, self.norm_type = padding_idx, max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self.mode, self.include_last_offset = mode, include_last_offset


def _options(weight: Tensor, *settings: Any) -> _Options:
    if _torch_private.is_watched() or weight.is_nested:
        return _Options(*settings)
    return _kept_options(weight.shape, weight.dtype, *settings)


@functools.lru_cache(maxsize=256)
def _kept_options(_shape: torch.Size, _dtype: torch.dtype, *settings: Any) -> _Options:
    return _Options(*settings)
