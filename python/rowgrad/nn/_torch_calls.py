"""Torch's embedding and embedding_bag on our kernels, for the drop-in modules and the functions.

Each gives None for a call that the kernels do not serve, or that has a wrong type, dtype or shape.
"""

import operator
from typing import Any, Protocol

import torch
from torch import Tensor

from .. import _core, _torch_private
from .._autograd import _lookup, _ops
from .._kernels import DTYPES, INDEX_DTYPES, Batch
from .._layout import single_table_spelling
from .._plain.single import without_gaps
from . import _direct
from ._single_table import coalesce_gradients_of, even_offsets, table_name

_PLAIN = (Tensor, torch.nn.Parameter)
_MAX_WIDTH = _core.max_width


class Options(Protocol):
    """Torch's arguments but for the tensors, as its modules hold them."""

    padding_idx: int | None
    max_norm: float | None
    norm_type: float
    scale_grad_by_freq: bool
    sparse: bool
    _table_name: str  # for errors
    _kept_spelling: tuple[Any, str | None]  # the latest, with what it was made from


class BagOptions(Options, Protocol):
    mode: str
    include_last_offset: bool


def look_up_rows(options: Options, weight: Tensor, ids: Tensor) -> Tensor | None:
    spelling = (
        spelling_of(options, weight, "none") if _is_plain(weight) and _holds_indices(ids) else None
    )
    if spelling is None:
        return None
    if _direct.finds_new_route(options, spelling, weight):
        if (found := _direct.look_up(options, weight, ids)) is not None:
            return found
    offsets = even_offsets(1, ids.numel(), ids.device)
    if ids.dim() == 1:
        return _look_up(options, spelling, weight, Batch(ids, offsets))
    rows = _look_up(options, spelling, weight, Batch(ids.flatten(), offsets))
    is_compiling = torch.compiler.is_compiling()
    reshape = _torch_private.unsafe_view if is_compiling else _torch_private.eager_unsafe_view
    output: Tensor = reshape(rows, (*ids.shape, weight.shape[1]))
    return output


def look_up_bags(
    options: BagOptions, weight: Tensor, ids: Tensor, offsets: Tensor | None, weights: Tensor | None
) -> Tensor | None:
    pooling = pooling_of(options, weights)
    spelling = (
        spelling_of(options, weight, pooling) if pooling is not None and _is_plain(weight) else None
    )
    if spelling is None:
        return None
    batch = _batch(spelling, weight.dtype, ids, offsets, weights, options.include_last_offset)
    return None if batch is None else _look_up(options, spelling, weight, batch)


def pooling_of(options: BagOptions, weights: Tensor | None) -> str | None:
    """Returns the mode, or None if torch refuses it with these options."""
    mode = options.mode
    takes_max = not (options.sparse or options.scale_grad_by_freq)
    if mode == "sum" or (weights is None and (mode == "mean" or (mode == "max" and takes_max))):
        return mode
    return None


def _batch(
    spelling: str,
    dtype: torch.dtype,
    ids: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    is_closed: bool,
) -> Batch | None:
    if _is_jagged(ids) and (
        weights is None or (_is_jagged(weights) and weights.shape == ids.shape)
    ):
        ids, weights = without_gaps(ids, weights)
        ids, offsets, is_closed = ids.values(), ids.offsets(), True  # type: ignore[attr-defined]
        weights = None if weights is None else weights.values()
    if not _holds_indices(ids):
        return None
    if weights is not None and not (
        _is_plain(weights)
        and weights.dtype in (dtype, torch.float32)
        and weights.shape == ids.shape
    ):
        return None
    if offsets is None:
        if ids.dim() != 2:
            return None
        offsets = even_offsets(ids.shape[0], ids.shape[1], ids.device)
        return Batch(ids.flatten(), offsets, None if weights is None else weights.flatten())
    if not (_holds_indices(offsets) and offsets.dim() == ids.dim() == 1):
        return None
    end = None if is_closed else ids.numel()
    return Batch(ids, _ops.closed_offsets(spelling, offsets, end), weights)


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN and not tensor.is_nested


def _is_jagged(tensor: Tensor) -> bool:
    return (
        type(tensor) is not Tensor
        and isinstance(tensor, Tensor)
        and tensor.layout == torch.jagged
        and tensor.dim() == 2
    )


def _holds_indices(tensor: Tensor) -> bool:
    return _is_plain(tensor) and tensor.dtype in INDEX_DTYPES


def spelling_of(options: Options, weight: Tensor, pooling: str) -> str | None:
    """The layout's spelling, or None where the kernels do not serve the table as it is used now."""
    if not (
        weight.dtype in DTYPES and (weight.is_cpu or weight.is_cuda) and weight.is_contiguous()
    ):
        return None
    if _torch_private.is_transformed() or _torch_private.is_in_forward_mode():
        return None
    if len(shape := weight.shape) != 2 or (options.sparse and options.scale_grad_by_freq):
        return None
    if _ops.is_traced():
        # A size that torch.compile has left symbolic is fixed here.
        return _new_spelling(options, operator.index(shape[0]), operator.index(shape[1]), pooling)
    # A file may be mapped at any address, and the kernels would need a copy of the table.
    if _torch_private.is_jit_tracing() or (
        type(weight) in _PLAIN and weight.data_ptr() % weight.itemsize
    ):
        return None
    given = (shape, pooling, options.padding_idx, options._table_name)
    if (kept := options._kept_spelling)[0] != given:
        kept = given, _new_spelling(options, shape[0], shape[1], pooling)
        vars(options)["_kept_spelling"] = kept
    return kept[1]


def _new_spelling(options: Options, rows: int, width: int, pooling: str) -> str | None:
    padding = options.padding_idx
    if not 0 < width <= _MAX_WIDTH or not (padding is None or -rows <= padding < rows):
        return None
    padding = None if padding is None else operator.index(padding) % rows
    return single_table_spelling(table_name(options), rows, width, pooling, padding)


def _look_up(options: Options, spelling: str, weight: Tensor, batch: Batch) -> Tensor:
    if options.max_norm is not None:
        _ops.renorm(spelling, weight, batch, options.max_norm, options.norm_type)
    form: _lookup.Form = "by_frequency" if options.scale_grad_by_freq else "dense"
    if options.sparse:
        form = "sparse"
        if not torch.compiler.is_compiling():
            coalesce_gradients_of(weight)
    return _lookup.lookup(spelling, weight, batch, weight.dtype, form)
