"""Sends each key of a row-wise keyed table to the rank that a hash gives it."""

import itertools
from collections.abc import Collection
from typing import Any

from torch import Tensor
from torchrec import KeyedJaggedTensor
from torchrec.distributed.embedding_sharding import bucketize_kjt_before_all2all
from torchrec.distributed.sharding.rw_sharding import BaseRwEmbeddingSharding, RwSparseFeaturesDist

from ._ids import with_ids

_FACTORS = (0xFF51AFD7ED558CCD - (1 << 64), 0xC4CEB9FE1A85EC53 - (1 << 64))


def shard_of(keys: Tensor, shards: int) -> Tensor:
    """Returns each key's shard. Each shard has one range of a hash, and checkpoints depend on it.

    The hash is the high half of MurmurHash3's finalizer. With the map's own hash, a shard's keys
    would crowd into one range of its buckets.
    """
    mixed = keys.long()
    for factor in _FACTORS:
        mixed = (mixed ^ (mixed >> 33 & 0x7FFFFFFF)) * factor
    return (mixed >> 32 & 0xFFFFFFFF) * shards >> 32


def overlapping(shard: int, shards: int, others: int) -> range:
    """Returns the shards that may have this one's keys if the table is divided into `others`."""
    return range(shard * others // shards, -(-(shard + 1) * others // shards))


class KeyDist(RwSparseFeaturesDist):
    """TorchRec's row-wise distribution, for features of which some have keys.

    TorchRec gives each rank a range of ids. So it is shown each key's rank, as an id in a table
    with one row on each rank, and the keys are put back afterwards.
    """

    def __init__(
        self, sharding: BaseRwEmbeddingSharding, keyed: Collection[str], is_sequence: bool
    ) -> None:
        tables = [table for table in sharding.embedding_tables() for _ in table.feature_names]
        super().__init__(
            sharding._pg,
            len(tables),
            [sharding._world_size if t.name in keyed else t.num_embeddings for t in tables],
            device=sharding._device,
            is_sequence=is_sequence,
            has_feature_processor=sharding._has_feature_processor,
            need_pos=sharding._need_pos and not is_sequence,
        )
        neighbours = itertools.groupby(
            range(len(tables)), lambda index: tables[index].name in keyed
        )
        keyed_ranges = [[*features] for is_keyed, features in neighbours if is_keyed]
        self._keyed_ranges = [(each[0], each[-1] + 1) for each in keyed_ranges]

    def forward(self, features: KeyedJaggedTensor) -> Any:
        keys, starts = features.values(), features.offset_per_key()
        spans = [slice(starts[first], starts[end]) for first, end in self._keyed_ranges]
        shown = keys.clone()
        for span in spans:
            shown[span] = shard_of(keys[span], self._world_size)
        has_weights = features.weights_or_none() is not None
        divided, places = bucketize_kjt_before_all2all(
            with_ids(features, shown),
            self._world_size,
            self._feature_block_sizes_tensor,
            output_permute=True,
            bucketize_pos=self._need_pos if has_weights else self._has_feature_processor,
        )
        for span in spans:
            divided.values()[places[span]] = keys[span]
        self.unbucketize_permute_tensor = places if self._is_sequence else None
        return self._dist(divided)
