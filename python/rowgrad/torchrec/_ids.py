"""Checks the ids that TorchRec renumbers before a kernel sees them.

Afterwards a bad id would be reported as another number, or might even name a row.

A GPU cannot stop at one. It records the fault, to be raised as _faults.py describes, and replaces
the batch's ids with one that is in no table. The kernels that receive them leave those out.
"""

import array
import copy
import functools
import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor
from torchrec.distributed.embedding_types import ShardedEmbeddingTable

from .._autograd import _ops
from .._devices import upload
from .._kernels import Batch, Tables
from .._layout import FeatureSpec, Layout, TableSpec
from ._tables import skips_bad_ids

Limit = tuple[int, str]  # a table's rows and name
Limits = dict[str, Limit]  # for a feature, that of its smallest table
_UNCHECKED = (-1, "")
# TorchRec divides ids among the ranks as unsigned numbers, so this stays outside every shard.
_NO_ROW = -1


def as_indices(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype is torch.int32 else tensor.long()


def limits_of(shards: Iterable[ShardedEmbeddingTable]) -> Limits:
    largest_first = sorted(shards, key=lambda shard: -shard.num_embeddings)
    return {
        feature: (shard.num_embeddings, shard.name)
        for shard in largest_first
        if not skips_bad_ids(shard)
        for feature in shard.feature_names
    }


def uneven_cut(shards: Iterable[ShardedEmbeddingTable]) -> str | None:
    """What is wrong with the first of these tables that is not cut where TorchRec cuts its ids."""
    for shard in {each.name: each for each in shards}.values():
        parts, rows = shard.global_metadata.shards_metadata, shard.global_metadata.size[0]
        sizes = [part.shard_sizes[0] for part in parts if part.shard_offsets[1] == 0]
        shard_rows = -(-rows // len(sizes))
        even = [max(0, min(shard_rows, rows - index * shard_rows)) for index in range(len(sizes))]
        if sizes != even:
            return (
                f"table '{shard.name}': the plan's shards have {sizes} rows, but TorchRec sends "
                f"ids as if they had {even}, so they would name the wrong rows"
            )
    return None


def limits_for(limits: Limits, features: KeyedJaggedTensor) -> list[Limit]:
    return [limits.get(key, _UNCHECKED) for key in features.keys()]


def checked(limits: Sequence[Limit], features: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """Checks the ids against `limits`, which has one for each feature. The CPU raises at once."""
    ids = (_checked_ids_op if _ops.is_traced() else _checked_ids)(
        [rows for rows, _ in limits],
        [name for _, name in limits],
        as_indices(features.values()),
        as_indices(features.offsets()),
        features.stride_per_key(),
    )
    return with_ids(features, ids)


def bounded(rows: list[int], features: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """Replaces each id outside its feature's table by that table's number of `rows`."""
    ids = features.values()
    limits = _for_each_id(rows, ids, features.offsets(), features.stride_per_key())
    return with_ids(features, ids.where((ids >= 0) & (ids < limits), limits))


def with_ids(features: KeyedJaggedTensor, ids: Tensor) -> KeyedJaggedTensor:
    result = copy.copy(features)  # which keeps the lengths that the host already knows
    result._values, result._jt_dict = ids.to(features.values().dtype), None
    return result


def _for_each_id(rows: list[int], ids: Tensor, offsets: Tensor, sizes: list[int]) -> Tensor:
    """Returns for each id its feature's element of `rows`, or -1 after the last bag."""
    numbers = array.array("q", [*itertools.accumulate(sizes), *rows, -1])
    on_device = upload(numbers.tobytes(), ids.device).view(torch.int64)
    ends, limits = offsets[on_device[: len(sizes)]].long(), on_device[len(sizes) :]
    if ids.is_cpu:  # quicker than a search, but a GPU would have to wait to judge the counts
        counts = ends.diff(prepend=ends.new_zeros(1), append=ends.new_tensor([len(ids)]))
        return limits.repeat_interleave(counts)
    return limits[torch.bucketize(torch.arange(len(ids), device=ids.device), ends, right=True)]


@functools.lru_cache(maxsize=256)
def _checker(limits: tuple[Limit, ...]) -> Tables:
    """Describes as much of the whole tables as it takes to check a batch."""
    indices = {limit: index for index, limit in enumerate(dict.fromkeys(limits))}
    tables = [TableSpec(name, 1 if rows < 0 else rows, 1) for rows, name in indices]
    return Tables(Layout(tables, [FeatureSpec(indices[limit], "sum") for limit in limits]))


def _checked_ids(
    rows: list[int], names: list[str], ids: Tensor, offsets: Tensor, sizes: list[int]
) -> Tensor:
    limits = _for_each_id(rows, ids, offsets, sizes)
    is_checked = limits >= 0
    is_faulty = (is_checked & ((ids < 0) | (ids >= limits))).any()
    if ids.is_cpu and not is_faulty:
        return ids
    checker = _checker(tuple(zip(rows, names, strict=True)))
    if not ids.is_cpu:
        # A rank that holds no table has no lookup to raise for it. This comes before the launch, as
        # in a lookup, or the GPU's speed would decide which call raises.
        checker.kernels(ids, torch.float32)
        checker.status.before_gpu_lookup(torch.is_grad_enabled())
    checker.validate(Batch(ids * is_checked, offsets, sizes=sizes))
    return ids.masked_fill(is_checked & is_faulty, _NO_ROW)


_checked_ids_op = _ops.define(
    "checked_ids(int[] rows, str[] names, Tensor ids, Tensor offsets, SymInt[] sizes) -> Tensor",
    lambda *arguments: _checked_ids(*arguments).clone(),
    lambda _rows, _names, ids, *_: torch.empty_like(ids),
)
