"""Sharders that put rowgrad's kernels under TorchRec, and keyed tables that they can shard.

Pass the sharders to TorchRec's planner and to ``DistributedModelParallel`` in place of its own.
Importing this module needs TorchRec.
"""

try:
    import torchrec  # noqa: F401
except (ImportError, OSError) as error:
    raise ImportError(
        f"rowgrad.torchrec cannot import TorchRec ({error}). Install rowgrad[torchrec]; without "
        "NVIDIA's driver, then replace fbgemm-gpu with fbgemm-gpu-cpu"
    ) from error

from ._keyed_checkpoints import LoadPlanner, load_keyed_tables
from ._keyed_configs import KeyedEmbeddingBagConfig, KeyedEmbeddingConfig
from ._sharders import EmbeddingBagCollectionSharder, EmbeddingCollectionSharder

__all__ = [
    "EmbeddingBagCollectionSharder",
    "EmbeddingCollectionSharder",
    "KeyedEmbeddingBagConfig",
    "KeyedEmbeddingConfig",
    "LoadPlanner",
    "load_keyed_tables",
]
