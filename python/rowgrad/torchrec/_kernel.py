"""What TorchRec calls a compute kernel. With a pooling of NONE, these serve sequences too."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torchrec import KeyedJaggedTensor, PoolingType
from torchrec.distributed.batched_embedding_kernel import BaseBatchedEmbeddingBag
from torchrec.distributed.composable.table_batched_embedding_slice import TableBatchedEmbeddingSlice
from torchrec.distributed.embedding_types import GroupedEmbeddingConfig
from torchrec.distributed.types import ShardingType
from torchrec.distributed.utils import append_prefix
from torchrec.optim.fused import EmptyFusedOptimizer, FusedOptimizerModule

from .._errors import ArgumentError
from ._optimizer import FusedOptimizer
from ._tables import Tables, is_dense, make_tables


def make_kernel(
    config: GroupedEmbeddingConfig,
    group: ProcessGroup | None,
    device: torch.device | None,
    sharding_type: ShardingType | None = None,
) -> "_Kernel":
    kind = _DenseKernel if is_dense(config) else _FusedKernel
    return kind(config, group, device or torch.device("cpu"), sharding_type)


def _as_indices(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype is torch.int32 else tensor.long()


class _Kernel(BaseBatchedEmbeddingBag):
    def __init__(
        self,
        config: GroupedEmbeddingConfig,
        group: ProcessGroup | None,
        device: torch.device,
        sharding_type: ShardingType | None,
    ) -> None:
        super().__init__(config, group, device, sharding_type)
        self._emb_module = make_tables(config, self._pooling, device)
        self._is_pooled = config.pooling is not PoolingType.NONE
        self.init_parameters()

    @property
    def emb_module(self) -> Tables:
        return self._emb_module

    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        weights = features.weights_or_none()
        is_variable = self._is_pooled and features.variable_stride_per_key()
        output: Tensor = self._emb_module(
            _as_indices(features.values()),
            _as_indices(features.offsets()),
            # TorchRec also carries integers there, which are not weights.
            weights if weights is not None and weights.is_floating_point() else None,
            None,
            features.stride_per_key_per_rank() if is_variable else None,
        )
        return output

    def flush(self) -> None:
        self._emb_module.flush()

    def named_buffers(self, *_: Any, **__: Any) -> Iterator[tuple[str, Tensor]]:
        yield from ()

    def init_raw_id_tracker(self, *_: Any, **__: Any) -> None:
        raise ArgumentError("raw_id_tracker_config is set, but rowgrad does not support it")

    def _slices_of(self, flat: Tensor) -> dict[str, TableBatchedEmbeddingSlice]:
        """One for each table. Its shards on this rank are adjacent, and equally wide."""
        layout = self._emb_module._layout
        starts: dict[str, int] = {}
        spans = {}
        for table, start in zip(layout.tables, layout.weights.offsets, strict=True):
            end = start + table.rows * table.width
            spans[table.name] = starts.setdefault(table.name, start), end, -1, table.width
        return {name: TableBatchedEmbeddingSlice(flat, *span) for name, span in spans.items()}


class _FusedKernel(_Kernel, FusedOptimizerModule):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        tables = self._emb_module
        views = tables.split_embedding_weights(), tables.get_optimizer_state()
        self._optim = FusedOptimizer(self._config, tables, self._pg, *views)
        self._param_per_table = self._slices_of(tables.weight.detach())
        for name, parameter in self._param_per_table.items():
            parameter._in_backward_optimizers = [
                FusedOptimizer(self._config, tables, self._pg, *views, only=(name, parameter))
            ]

    @property
    def fused_optimizer(self) -> FusedOptimizer:
        return self._optim

    def named_parameters(
        self, prefix: str = "", *_: Any, **__: Any
    ) -> Iterator[tuple[str, nn.Parameter]]:
        for name, table in self.named_split_embedding_weights(prefix):
            parameter = nn.Parameter(table)
            vars(parameter)["_in_backward_optimizers"] = [EmptyFusedOptimizer()]
            yield name, parameter


class _DenseKernel(_Kernel):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._param_per_table = self._slices_of(self._emb_module.weight)

    def named_parameters(
        self, prefix: str = "", *_: Any, **__: Any
    ) -> Iterator[tuple[str, nn.Parameter]]:
        names = "/".join(self._param_per_table)
        yield append_prefix(prefix, f"{names}.weight"), self._emb_module.weight
