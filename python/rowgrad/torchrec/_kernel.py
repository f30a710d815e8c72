"""What TorchRec calls a compute kernel: the module that looks up a rank's shards of some tables.

With a pooling of NONE, these serve sequences too.
"""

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
from ..fbgemm._split_tables import SplitTables
from . import _ids
from ._cached_parameter import CachedParameter
from ._optimizer import FusedOptimizer, optimizers_by_table
from ._tables import ShardTables, TablesClass, is_dense, make_tables, skips_bad_ids


def make_kernel(
    config: GroupedEmbeddingConfig,
    group: ProcessGroup | None,
    device: torch.device | None,
    sharding_type: ShardingType | None,
    senders_check: bool,
) -> "_Kernel":
    """`senders_check` says that ids are normally checked before they come here, as in _ids.py."""
    device = device or torch.device("cpu")
    if is_dense(config) and device.type == "meta":
        # As in TorchRec: DistributedDataParallel wraps it at once, and needs real weights.
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    make = _DenseKernel if is_dense(config) else _FusedKernel
    return make(config, group, device, sharding_type, senders_check and device.type == "cuda")


class _UnlessRewritten(torch.autograd.Function):
    """Passes an output on. Its backward fails if `witness` has been written since."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, witness: Tensor) -> Tensor:
        ctx.mark_dirty(output)  # or the result would be a view, which nobody may change
        ctx.save_for_backward(witness)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        _ = ctx.saved_tensors
        return gradient, None


class _Kernel(BaseBatchedEmbeddingBag):
    """The base of our kernels.

    With `skips` the tables leave bad ids out, since the rank that sent those has reported them.
    """

    def __init__(
        self,
        config: GroupedEmbeddingConfig,
        group: ProcessGroup | None,
        device: torch.device,
        sharding_type: ShardingType | None,
        skips: bool,
        tables_class: TablesClass = ShardTables,
    ) -> None:
        super().__init__(config, group, device, sharding_type)
        self._emb_module = make_tables(config, self._pooling, device, skips, tables_class)
        # It checks the ids itself until `trust_senders` is called. Behind managed collisions that
        # never happens, since they send the ids without our checks.
        self._own_limits = [
            (shard.local_rows, shard.name)
            for shard in config.embedding_tables
            if skips and not skips_bad_ids(shard)
            for _ in shard.feature_names
        ]
        self._is_pooled = config.pooling is not PoolingType.NONE
        self.init_parameters()

    @property
    def emb_module(self) -> SplitTables:
        return self._emb_module

    def trust_senders(self) -> None:
        self._own_limits = []

    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        if self._own_limits:
            features = _ids.checked(self._own_limits, features)
        weights = features.weights_or_none()
        is_variable = self._is_pooled and features.variable_stride_per_key()
        output: Tensor = self._emb_module(
            _ids.as_indices(features.values()),
            _ids.as_indices(features.offsets()),
            # TorchRec also carries integers there, which are not weights.
            weights if weights is not None and weights.is_floating_point() else None,
            None,
            features.stride_per_key_per_rank() if is_variable else None,
        )
        return output

    def flush(self) -> None:
        self._emb_module.flush()

    def purge(self) -> None:
        self._emb_module.reset_cache_states()

    def named_buffers(self, *_: Any, **__: Any) -> Iterator[tuple[str, Tensor]]:
        yield from ()

    def init_raw_id_tracker(self, *_: Any, **__: Any) -> None:
        raise ArgumentError("raw_id_tracker_config is set, but rowgrad does not support it")

    def _slices_of(self, flat: Tensor) -> dict[str, TableBatchedEmbeddingSlice]:
        """Returns a parameter for each table, whose shards on this rank are adjacent and alike."""
        layout = self._emb_module._layout.at_home
        starts: dict[str, int] = {}
        spans = {}
        for table, start in zip(layout.tables, layout.weights.offsets, strict=True):
            end = start + table.rows * table.width
            spans[table.name] = starts.setdefault(table.name, start), end, -1, table.width
        make = CachedParameter if self._emb_module._layout.cached else TableBatchedEmbeddingSlice
        return {name: make(flat, *span) for name, span in spans.items()}


class _FusedKernel(_Kernel, FusedOptimizerModule):
    """Tables that their own optimizer updates during backward."""

    _emb_module: ShardTables

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        tables = self._emb_module
        self._optim = FusedOptimizer(
            self._config, tables, self._pg, range(len(tables.embedding_specs))
        )
        # `data` has a version counter of its own, so the witness sees writes to the tables'
        # parameters, and not our updates of the weight.
        flat = tables.weight.data if tables._homes is None else tables.weights_uvm
        self._witness = flat[:0]
        self._param_per_table = self._slices_of(flat)
        for parameter, optimizer in optimizers_by_table(
            self._config, tables, self._pg, self._param_per_table
        ):
            vars(parameter)["_in_backward_optimizers"] = [optimizer]
            if isinstance(parameter, CachedParameter):
                parameter._tables = tables

    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        output = super().forward(features)
        if output.requires_grad and not torch.compiler.is_compiling():
            # An eviction rewrites rows for other ids, which this gradient must not train.
            output = _UnlessRewritten.apply(output, self._witness)
        return output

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
    """Data-parallel tables, which get an ordinary gradient."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._param_per_table = self._slices_of(self._emb_module.weight)

    def named_parameters(
        self, prefix: str = "", *_: Any, **__: Any
    ) -> Iterator[tuple[str, nn.Parameter]]:
        names = "/".join(self._param_per_table)
        yield append_prefix(prefix, f"{names}.weight"), self._emb_module.weight
