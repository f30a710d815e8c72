"""Replacements for FBGEMM's table-batched training modules, on rowgrad's kernels.

The arguments have FBGEMM's names, order and defaults, so a program only changes its import. The
modules take FBGEMM's enums as well as those defined here, and FBGEMM need not be installed. The
manual's page on moving from FBGEMM lists where the behaviour differs.
"""

from ._dense import DenseTableBatchedEmbeddingBagsCodegen
from ._enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    ComputeDevice,
    EmbeddingLocation,
    EmbOptimType,
    OptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
)
from ._module import SplitTableBatchedEmbeddingBagsCodegen

__all__ = [
    "BoundsCheckMode",
    "CacheAlgorithm",
    "ComputeDevice",
    "DenseTableBatchedEmbeddingBagsCodegen",
    "EmbOptimType",
    "EmbeddingLocation",
    "OptimType",
    "PoolingMode",
    "SparseType",
    "SplitTableBatchedEmbeddingBagsCodegen",
    "WeightDecayMode",
]
