"""The state dict entries of tables in host memory, which follow the training as plain ones do.

That is slow, so it should last only while a user holds an entry. TorchRec hands out the same
sharded tensors every time and never frees them, so each state dict gets new ones instead.
"""

from typing import Any

from torch.distributed.tensor import DTensor
from torchrec.distributed.shards_wrapper import LocalShardsWrapper
from torchrec.distributed.types import Shard, ShardedTensor

from .. import _torch_private
from .._cached._homes import Homes


def made_live(entry: Any, homes: Homes) -> Any:
    """Returns the entry with live views of the same memory. The homes must be open."""
    if isinstance(entry, ShardedTensor):
        shards = [Shard(homes.made_live(s.tensor), s.metadata) for s in entry.local_shards()]
        return _torch_private.with_local_shards(entry, shards)
    if isinstance(entry, DTensor):
        local: Any = entry.to_local()
        tensors = [*map(homes.made_live, local.local_shards())]
        return DTensor.from_local(
            LocalShardsWrapper(tensors, local.local_offsets()),
            entry.device_mesh,
            entry.placements,
            shape=entry.shape,
            stride=entry.stride(),
        )
    return entry
