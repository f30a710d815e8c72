"""A DTensor parameter, of which each rank changes its own shard."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, distribute_tensor

from .._devices import allocate_zeros
from .._torch_private import arrived, local_part


class Part(NamedTuple):
    weight: Tensor
    gradient: Tensor
    state: dict[str, Tensor]
    start: Sequence[int]  # in the whole parameter


def _split_dim(placement: Placement) -> int | None:
    # Where FSDP splits a shard again, the placement has a `dim` but is no Shard.
    return getattr(placement, "dim", None)


def splits_rows_apart(parameter: DTensor) -> bool:
    sizes = parameter.device_mesh.shape
    return any(
        _split_dim(placement) and size > 1
        for placement, size in zip(parameter.placements, sizes, strict=True)
    )


def new_state(parameter: DTensor, shape: Sequence[int], is_one_row: bool) -> DTensor:
    """Returns zeros for each element or each row, sharded as those are."""
    placements, local_shape = parameter.placements, parameter.to_local().shape
    if shape != parameter.shape:
        placements = tuple(
            each if _split_dim(each) == 0 and not is_one_row else Replicate() for each in placements
        )
        local_shape = torch.Size(shape) if is_one_row else local_shape[:1]
    return DTensor.from_local(
        allocate_zeros(local_shape, torch.float32, parameter.device),
        parameter.device_mesh,
        placements,
        shape=torch.Size(shape),
        stride=torch.empty(shape, device="meta").stride(),
    )


def _local(tensor: Tensor, placements: Sequence[Placement] | None) -> Tensor:
    if not isinstance(tensor, DTensor):
        return tensor
    if placements is not None and tensor.placements != placements:
        tensor = tensor.redistribute(placements=placements)
    return arrived(tensor.to_local())


def load(target: DTensor, saved: Tensor) -> None:
    if not isinstance(saved, DTensor):
        saved = distribute_tensor(saved, target.device_mesh, target.placements, src_data_rank=None)
    target.to_local().copy_(_local(saved, target.placements))


def zero_row(parameter: DTensor, row: int) -> None:
    """Zeroes a row on the rank that has it. Indexing would gather the table and clear a copy."""
    place = parameter.shape, parameter.device_mesh, parameter.placements
    shape, start = local_part(*place)
    if 0 <= (own := row % len(parameter) - start[0]) < shape[0]:
        parameter.to_local()[own].zero_()


@contextlib.contextmanager
def own_part(
    parameter: DTensor, gradient: Tensor, state: Mapping[str, Tensor], gathers: bool
) -> Iterator[Part]:
    """Yields plain tensors to step.

    With `gathers`, which is for a parameter that is one row, each rank steps a copy of the whole
    and then keeps its own shard of the result.
    """
    mesh = parameter.device_mesh
    whole = (Replicate(),) * mesh.ndim if gathers else None
    placements = whole or parameter.placements
    _, start = local_part(parameter.shape, mesh, placements)
    local_state = {name: _local(each, whole) for name, each in state.items()}
    part = Part(_local(parameter, whole), _local(gradient, placements), local_state, (*start,))
    yield part
    if gathers:
        pairs = zip((parameter, *state.values()), (part.weight, *local_state.values()), strict=True)
        for target, value in pairs:
            if isinstance(target, DTensor):
                load(target, DTensor.from_local(value, mesh, whole))
    torch.autograd.graph.increment_version(parameter)


def has_nonzero(gradient: DTensor) -> bool:
    """Whether any element is not zero, with the same answer on every rank."""
    mesh = gradient.device_mesh
    found = _local(gradient, None).any().float()
    return bool(DTensor.from_local(found, mesh, [Partial()] * mesh.ndim).full_tensor())
