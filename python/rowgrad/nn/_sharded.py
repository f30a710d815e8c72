"""The drop-in modules' lookup in a DTensor weight. The kernels see only this rank's shard.

Each dimension of the mesh is handled by how it splits the weight:

    weight       ids                  output         weight's gradient
    Shard(0)     gathered             Partial        Shard(0)
    Shard(1)     gathered             Shard(last)    Shard(1)
    Replicate    Shard, by sample     the same       Partial
    Replicate    Replicate            Replicate      Replicate

The weight is never redistributed.
"""

import inspect
import operator
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.nn import EmbeddingBag

from .. import _torch_private
from .._autograd import _lookup, _ops
from .._errors import ArgumentError
from .._kernels import Batch
from .._layout import single_table_spelling
from ._single_table import TorchModule, even_offsets, table_name

# Before from_local had this argument, it gave a Partial output's shard only a part of the gradient.
_SUMS_GRADIENTS = "grad_placements" in inspect.signature(DTensor.from_local).parameters


def look_up(module: TorchModule, weight: DTensor, *inputs: Tensor | None) -> Tensor:
    """Looks up a DTensor weight. `inputs` are the arguments of the module's `forward`."""
    _require_supported(module, weight)
    mesh = weight.device_mesh
    ids, offsets, weights = (_as_dtensor(module, mesh, each) for each in (*inputs, None, None)[:3])
    assert ids is not None
    samples = _sample_placements(module, weight, ids if offsets is None else offsets)
    if isinstance(module, EmbeddingBag):
        batch, bags = _bags(module, weight, samples, ids, offsets, weights)
        shape, local_shape = [bags], [batch.offsets.numel() - 1]
    else:
        local = ids.redistribute(mesh, samples).to_local()
        batch = Batch(local.flatten(), even_offsets(1, local.numel(), local.device))
        shape, local_shape = [*ids.shape], [*local.shape]

    pairs = list(zip(weight.placements, samples, strict=True))
    gradient = [Partial() if sample.is_shard() else table for table, sample in pairs]
    if any(placement.is_shard(1) for placement in weight.placements):
        weight = _ContiguousGradient.apply(weight)
    rows = _look_up_in_shard(module, weight, weight.to_local(grad_placements=gradient), batch)
    placements = [
        Partial() if table.is_shard(0) else Shard(len(shape)) if table.is_shard(1) else sample
        for table, sample in pairs
    ]
    rows = rows.view(*local_shape, rows.shape[1])
    return _from_local(rows, mesh, placements, [*shape, weight.shape[1]])


def _refuse(module: TorchModule, message: str) -> ArgumentError:
    return ArgumentError(f"table '{table_name(module)}': {message}")


def _whole_spelling(module: TorchModule, weight: DTensor) -> str:
    """Describes as much of the whole table as it takes to check a batch."""
    return single_table_spelling(
        table_name(module), operator.index(weight.shape[0]), 1, "sum", None
    )


def _require_supported(module: TorchModule, weight: DTensor) -> None:
    for placement in weight.placements:
        if type(placement) is not Shard and not placement.is_replicate():
            raise _refuse(module, f"the weight is placed as {placement}, not Shard or Replicate")
    if module.max_norm is not None:
        raise _refuse(module, f"max_norm is {module.max_norm}, but a DTensor weight takes none")
    if module.sparse and weight.requires_grad and torch.is_grad_enabled():
        raise _refuse(module, "a DTensor cannot hold a sparse gradient; set sparse=False")


def _as_dtensor(module: TorchModule, mesh: DeviceMesh, given: Tensor | None) -> DTensor | None:
    if given is None:
        return None
    if not isinstance(given, DTensor):
        # Only the caller can know whether the ranks hold one batch or one each.
        if not _torch_private.allows_implicit_replication():
            raise _refuse(
                module,
                f"the weight is a DTensor, but an input is a {type(given).__name__}; say how the "
                "ranks share it with DTensor.from_local",
            )
        return DTensor.from_local(given, mesh, [Replicate()] * mesh.ndim)
    if given.device_mesh != mesh:
        raise _refuse(module, f"an input is on {given.device_mesh}, but the weight on {mesh}")
    return given


def _sample_placements(module: TorchModule, weight: DTensor, samples: DTensor) -> list[Placement]:
    """Samples stay split where that leaves each bag whole, and each rank with all its rows."""
    dims = range(1 if isinstance(module, EmbeddingBag) else samples.dim())
    # Written just so, torch 2.10 can trace this even for ids that are made within the graph.
    return [
        sample
        if table.is_replicate()
        and type(sample).__name__ == "Shard"
        and any(sample.is_shard(dim) for dim in dims)
        and not module.scale_grad_by_freq  # which counts over the whole batch
        else Replicate()
        for table, sample in zip(weight.placements, samples.placements, strict=True)
    ]


def _bags(
    module: EmbeddingBag,
    weight: DTensor,
    samples: Sequence[Placement],
    ids: DTensor,
    offsets: DTensor | None,
    weights: DTensor | None,
) -> tuple[Batch, int]:
    """This rank's bags, and the number of all ranks' bags."""
    mesh = weight.device_mesh
    dims = (ids.dim(), None if offsets is None else offsets.dim())
    if dims not in ((2, None), (1, 1)) or (weights is not None and weights.shape != ids.shape):
        shapes = [None if each is None else tuple(each.shape) for each in (ids, offsets, weights)]
        raise _refuse(
            module,
            f"the ids, offsets and per_sample_weights have the shapes {shapes}; give 2-D ids, or "
            "1-D ones with offsets, and any weights in the shape of the ids",
        )
    # Offsets count from the start of all ids, and DTensor cuts those without regard to bags.
    placements = samples if offsets is None else [Replicate()] * mesh.ndim
    own = ids.redistribute(mesh, placements).to_local()
    own_weights = None
    if weights is not None:
        gradient = [
            Partial()
            if table.is_shard() or sample.is_shard() != placement.is_shard()
            else placement
            for table, sample, placement in zip(weight.placements, samples, placements, strict=True)
        ]
        own_weights = weights.redistribute(mesh, placements).to_local(grad_placements=gradient)
        own_weights = own_weights.flatten()
    if offsets is None:
        ends = even_offsets(own.shape[0], own.shape[1], own.device)
        return Batch(own.flatten(), ends, own_weights), ids.shape[0]
    end = None if module.include_last_offset else ids.numel()
    ends = _ops.closed_offsets(_whole_spelling(module, weight), offsets.full_tensor(), end)
    bags = ends.numel() - 1
    first, count = _span(bags, mesh, samples, 0)
    return Batch(own, ends[first : first + count + 1], own_weights), bags


def _span(
    size: int, mesh: DeviceMesh, placements: Sequence[Placement], dim: int
) -> tuple[int, int]:
    """The start and length of this rank's part of a dimension. torch.compile can trace this."""
    start = 0
    for index, placement in enumerate(placements):
        if placement.is_shard(dim):
            chunk = (size + mesh.size(index) - 1) // mesh.size(index)
            before = min(size, chunk * mesh.get_local_rank(index))
            start, size = start + before, min(chunk, size - before)
    return start, size


def _look_up_in_shard(module: TorchModule, weight: DTensor, shard: Tensor, batch: Batch) -> Tensor:
    """A row for each bag or id. Summed over the shards of rows, they are the whole table's."""
    mesh, all_rows = weight.device_mesh, operator.index(weight.shape[0])
    first, rows = _span(all_rows, mesh, weight.placements, 0)
    _, width = _span(operator.index(weight.shape[1]), mesh, weight.placements, 1)
    if width == 0:  # The kernels need a column, and this rank must still check and take part.
        shard = torch.constant_pad_nd(shard, (0, 1))
    pooling = module.mode if isinstance(module, EmbeddingBag) else "none"
    padding = None if module.padding_idx is None else module.padding_idx % all_rows
    own_padding = padding - first if padding is not None and 0 <= padding - first < rows else None
    form: _lookup.Form = "by_frequency" if module.scale_grad_by_freq else "dense"
    is_split = any(placement.is_shard(0) for placement in weight.placements)

    own, dtype = batch, shard.dtype
    if is_split:
        ids = _ops.shard_ids_op(_whole_spelling(module, weight), batch.ids, batch.offsets, first)
        own = batch._replace(ids=ids)
    is_split_mean = is_split and pooling == "mean"
    if is_split_mean:
        pooling, dtype = "sum", torch.float32
    spelling = single_table_spelling(
        table_name(module), rows, max(width, 1), pooling, own_padding, is_split
    )
    if is_split and pooling == "max":
        output, winners, _ = _ops.lookup_op(spelling, shard, dtype, form, None, None, *own)
        output = torch.where(_wins(weight, output.detach(), winners), output, 0)
    else:
        output = _lookup.lookup(spelling, shard, own, dtype, form)
    if is_split_mean:
        output = (output / _lookups_per_bag(batch, padding)[:, None]).to(shard.dtype)
    return output if width else output[:, :0]


def _lookups_per_bag(batch: Batch, padding: int | None) -> Tensor:
    """How many ids of each bag count, or 1 if none does."""
    ends = batch.offsets.long()
    if padding is not None:
        counted = torch.constant_pad_nd((batch.ids != padding).cumsum(0), (1, 0))
        ends = counted[ends.clamp(0, batch.ids.numel())]  # the lookup reports bad offsets
    return (ends[1:] - ends[:-1]).clamp(min=1)


def _wins(weight: DTensor, peaks: Tensor, positions: Tensor) -> Tensor:
    """Where this shard's maximum is the whole table's: the first NaN, or else the first greatest.

    Value and position go in one integer of that order, so that one reduction breaks ties too.
    """
    bits = peaks.float().view(torch.int32).long()
    magnitude = bits & 0x7FFFFFFF
    order = torch.where(peaks.isnan(), 0x7FFFFFFF, torch.where(bits < 0, -magnitude, magnitude))
    is_found = positions >= 0
    scores = torch.where(is_found, order * 2**32 - positions, torch.iinfo(torch.int64).min)
    # Only ranks with the same bags and columns meet, so the rest of the mesh need not be described.
    mesh = weight.device_mesh
    placements = [Partial("max") if each.is_shard(0) else Replicate() for each in weight.placements]
    return is_found & (scores == DTensor.from_local(scores, mesh, placements).full_tensor())


def _from_local(
    local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]
) -> DTensor:
    strides: list[Any] = [1]
    for size in shape[:0:-1]:
        strides.insert(0, strides[0] * max(size, 1))
    output = DTensor.from_local(
        local, mesh, placements, shape=torch.Size(shape), stride=tuple(strides)
    )
    return output if _SUMS_GRADIENTS else cast(DTensor, _SummedGradient.apply(output))


class _Identity(torch.autograd.Function):
    """A subclass changes the gradient. A hook could too, but torch.compile would not trace it."""

    @staticmethod
    def forward(_ctx: Any, tensor: DTensor) -> Tensor:
        return tensor.detach()


class _SummedGradient(_Identity):
    @staticmethod
    def backward(_ctx: Any, gradient: DTensor) -> DTensor:
        summed = [Replicate() if each.is_partial() else each for each in gradient.placements]
        return gradient.redistribute(gradient.device_mesh, summed)


class _ContiguousGradient(_Identity):
    """Torch 2.10 gives the gradient of uneven shards of columns the wrong strides, and would
    gather it to put them right."""

    @staticmethod
    def backward(_ctx: Any, gradient: DTensor) -> Tensor:
        return gradient.contiguous()
