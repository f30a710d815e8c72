"""Checks the ids that TorchRec renumbers before a kernel sees them.

Afterwards a bad id would be reported as another number, or might even name a row.
"""

import bisect
from collections.abc import Iterable

import torch
from torchrec import KeyedJaggedTensor
from torchrec.distributed.embedding_types import ShardedEmbeddingTable

from .._errors import IdError
from ._tables import skips_bad_ids

Limits = dict[str, tuple[int, str]]  # for a feature, the rows and the name of its smallest table
_UNCHECKED = (-1, "")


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
    for shard in shards:
        parts, rows = shard.global_metadata.shards_metadata, shard.global_metadata.size[0]
        sizes = [part.shard_sizes[0] for part in parts if part.shard_offsets[1] == 0]
        block = -(-rows // len(sizes))
        even = [max(0, min(block, rows - index * block)) for index in range(len(sizes))]
        if sizes != even:
            return (
                f"table '{shard.name}': the plan's shards have {sizes} rows, but TorchRec sends "
                f"ids as if they had {even}, so they would name the wrong rows"
            )
    return None


def require_within(limits: Limits, features: KeyedJaggedTensor) -> None:
    keys, starts = features.keys(), features.offset_per_key()
    ids = features.values()[: starts[-1]]
    rows, counts = torch.tensor(
        [[limits.get(key, _UNCHECKED)[0] for key in keys], features.length_per_key()],
        dtype=torch.int64,
        device=ids.device,
    )
    rows = rows.repeat_interleave(counts, output_size=len(ids))
    is_bad = (rows >= 0) & ((ids < 0) | (ids >= rows))
    if is_bad.any():
        position = int(is_bad.nonzero()[0])
        key = keys[bisect.bisect_right(starts, position) - 1]
        raise IdError(
            f"id {int(ids[position])} at position {position} (feature '{key}') is outside table "
            f"'{limits[key][1]}', which has {limits[key][0]} rows"
        )
