"""TorchRec's lookups, each of which runs one rank's kernels for one type of sharding."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor
from torchrec.distributed.embedding_lookup import (
    GroupedEmbeddingsLookup,
    GroupedPooledEmbeddingsLookup,
)

from ._kernel import make_kernel
from ._keyed_configs import LABEL, KeyedConfig
from ._keyed_kernel import KeyedKernel


class _Lookup:
    """A mixin that chooses our kernels. It comes before one of TorchRec's lookups as a base."""

    def __init__(
        self, *arguments: Any, senders_check: bool, keyed: Mapping[str, KeyedConfig], **options: Any
    ) -> None:
        self._senders_check, self._keyed = senders_check, keyed
        super().__init__(*arguments, **options)

    def _kernel_for(self, config: Any, pg: Any, device: Any, sharding_type: Any) -> Any:
        if config.compute_kernel is LABEL:
            return KeyedKernel(config, pg, device, sharding_type, self._keyed)
        return make_kernel(config, pg, device, sharding_type, self._senders_check)


class SequenceLookup(_Lookup, GroupedEmbeddingsLookup):
    def _create_embedding_kernel(self, config: Any, pg: Any, device: Any, *_: Any) -> Any:
        self._need_prefetch = True  # a kernel with no cache ignores it
        return self._kernel_for(config, pg, device, None)


class PooledLookup(_Lookup, GroupedPooledEmbeddingsLookup):
    def _create_embedding_kernel(
        self, config: Any, device: Any, pg: Any, sharding_type: Any, *_: Any
    ) -> Any:
        return self._kernel_for(config, pg, device, sharding_type)

    def _forward_with_vbe_merging(
        self, features_by_group: list[KeyedJaggedTensor], device: torch.device
    ) -> Tensor:
        """Several kernels' outputs for variable batch sizes, by rank and then by kernel."""
        parts = []
        outputs = self._forward(features_by_group)
        for config, features, output in zip(
            self.grouped_configs, features_by_group, outputs, strict=True
        ):
            widths = config.embedding_dims()
            lengths = [
                sum(size * width for size, width in zip(sizes, widths, strict=True))
                for sizes in zip(*features.stride_per_key_per_rank(), strict=True)
            ]
            parts.append(output.split_with_sizes(lengths))
        return torch.cat([part for of_rank in zip(*parts, strict=True) for part in of_rank])
