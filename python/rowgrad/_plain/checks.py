"""Checks of the input, which also work in a recorded graph, where there are no branches.

Each check returns a tensor that it was given. The caller must go on with that result, since a
recorded graph would drop a check whose result nothing uses.
"""

import torch
from torch import Tensor

from .. import _torch_private
from .._errors import ArgumentError, IdError


def is_compiling() -> bool:
    if torch.jit.is_scripting():  # type: ignore[attr-defined]
        return False
    else:  # TorchScript skips this branch, but not code after the `if`
        return torch.compiler.is_compiling()


def is_recorded() -> bool:
    if torch.jit.is_scripting():  # type: ignore[attr-defined]
        return False
    else:
        return is_compiling() or _torch_private.is_jit_tracing()


def is_for_onnx() -> bool:
    if torch.jit.is_scripting():  # type: ignore[attr-defined]
        return False
    else:
        return is_recorded() and torch.onnx.is_in_onnx_export()


def unless_any(faults: Tensor, values: Tensor) -> Tensor:
    """The integer `values`. ONNX has no assertion, so a fault makes an index leave its range."""
    return values + values.new_zeros([1]).index_select(0, faults.long().sum().reshape([1]))


def as_indices(label: str, what: str, given: Tensor) -> Tensor:
    if given.dtype != torch.int64 and given.dtype != torch.int32:
        raise ArgumentError(f"{label}: the {what} are {given.dtype}, but must be int32 or int64")
    return given.long()


def as_vector(label: str, what: str, given: Tensor) -> Tensor:
    if given.dim() != 1:
        raise ArgumentError(f"{label}: the {what} have {given.dim()} dimensions, but must have 1")
    return given


def counted(label: str, what: str, found: int, wanted: int, values: Tensor) -> Tensor:
    """The integer `values`, provided that there are as many of something as are wanted."""
    if is_recorded():
        return unless_any(values.new_full([1], found - wanted) != 0, values)
    if found != wanted:
        raise ArgumentError(f"{label}: there are {found} {what}, but there must be {wanted}")
    return values


def shaped_alike(label: str, weights: Tensor, ids: Tensor) -> Tensor:
    """The ids, provided that each has one of the sample weights."""
    if weights.dim() != ids.dim():
        raise ArgumentError(f"{label}: the sample weights are {weights.shape}, the ids {ids.shape}")
    for dim in range(ids.dim()):
        ids = counted(label, "sample weights", weights.size(dim), ids.size(dim), ids)
    return ids


def without(label: str, problem: str, faults: Tensor, values: Tensor) -> Tensor:
    """The integer `values`, provided that none of the `faults` is true."""
    if is_recorded():
        return unless_any(faults, values)
    if bool(faults.any()):
        raise ArgumentError(f"{label}: {problem}")
    return values


def ordered(label: str, offsets: Tensor, id_count: int) -> Tensor:
    bounded = torch.cat([offsets.new_zeros([1]), offsets, offsets.new_full([1], id_count)])
    falls = bounded[1:] < bounded[:-1]
    if is_recorded():
        return unless_any(falls, offsets)
    if bool(falls.any()):
        place = min(int(falls.nonzero()[0]), offsets.size(0) - 1)
        raise ArgumentError(
            f"{label}: offset {place} is {int(offsets[place])}, but offsets must not decrease, "
            f"and must be from 0 to the number of ids, {id_count}"
        )
    return offsets


def in_table(name: str, ids: Tensor, rows: int) -> Tensor:
    if is_recorded():
        # The lookup refuses an id past the end, but ONNX would count a negative one from there.
        return ids.masked_fill(ids < 0, rows)
    if ids.numel() > 0:
        least, most = torch.aminmax(ids)
        if int(least) < 0 or int(most) >= rows:
            bad = int(least) if int(least) < 0 else int(most)
            raise IdError(f"table '{name}': id {bad} is outside its {rows} rows")
    return ids
