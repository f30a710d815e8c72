"""The compute kernel of keyed tables.

Their rows move when they grow, so TorchRec gets no view of them. Each table's parameter is empty,
and its rows and state reach a checkpoint through _keyed_checkpoints.py.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor, PoolingType
from torchrec.distributed.batched_embedding_kernel import EmbeddingFusedOptimizer
from torchrec.distributed.embedding_types import GroupedEmbeddingConfig
from torchrec.distributed.types import ShardingType
from torchrec.distributed.utils import append_prefix
from torchrec.optim.fused import FusedOptimizerModule
from torchrec.optim.keyed import KeyedOptimizer

from .._errors import ArgumentError
from .._kernels import Batch
from .._layout import Layout
from ..fbgemm import _options
from ._kernel import _Kernel
from ._keyed_configs import KeyedConfig
from ._tables import ShardTables


class KeyedTables(ShardTables):
    """One rank's shards of keyed tables."""

    # If it is set, each bag's sum is divided by the number of its keys that have a row on any rank.
    mean_group: dist.ProcessGroup | None = None

    def __init__(
        self, configs: Mapping[str, KeyedConfig], options: _options.Options, plain: Layout
    ) -> None:
        specs = [configs[t.name]._spec(t.rows)._replace(table_id=t.table_id) for t in plain.tables]
        super().__init__(options, plain.replace(tables=specs))

    def _see_slots(self, batch: Batch) -> None:
        if self.mean_group is not None:
            kept = torch.constant_pad_nd((batch.ids != 0).cumsum(0, dtype=torch.int32), (1, 0))
            self._kept_in_bags = kept[batch.offsets].diff()

    def _lookup(self, batch: Batch, dtype: torch.dtype | None) -> Tensor:
        sums = super()._lookup(batch, dtype)
        if self.mean_group is None:
            return sums
        counts, widths = vars(self).pop("_kept_in_bags"), self._layout.feature_widths
        dist.all_reduce(counts, group=self.mean_group)
        counts = counts.clamp_(min=1).split(batch.sizes or len(counts) // len(widths))
        parts = [own[:, None].expand(-1, w) for own, w in zip(counts, widths, strict=True)]
        if batch.sizes is None:
            return sums / torch.cat(parts, dim=1)
        return sums / torch.cat([part.flatten() for part in parts])


def empty_parameter(config: KeyedConfig, device: torch.device | None) -> nn.Parameter:
    return nn.Parameter(torch.empty(0, config.embedding_dim, device=device))


class _Optimizer(EmbeddingFusedOptimizer):
    """What TorchRec sees of the tables' optimizer. It passes settings on, and has no state."""

    def __init__(self, tables: KeyedTables, parameters: dict[str, nn.Parameter]) -> None:
        self._emb_module = tables
        group = {"params": [*parameters.values()], "lr": tables.get_learning_rate()}
        KeyedOptimizer.__init__(self, parameters, {}, [group])


class KeyedKernel(_Kernel, FusedOptimizerModule):
    _emb_module: KeyedTables

    def __init__(
        self,
        config: GroupedEmbeddingConfig,
        group: dist.ProcessGroup | None,
        device: torch.device | None,
        sharding_type: ShardingType | None,
        configs: Mapping[str, KeyedConfig],
    ) -> None:
        device, make = device or torch.device("cpu"), functools.partial(KeyedTables, configs)
        super().__init__(config, group, device, sharding_type, False, make)
        tables, self._is_trusting = self._emb_module, False
        if sharding_type is ShardingType.ROW_WISE and config.pooling is PoolingType.MEAN:
            tables.mean_group = group
        own = {name: empty_parameter(configs[name], device) for name in config.table_names()}
        for parameter in own.values():
            vars(parameter)["_in_backward_optimizers"] = [_Optimizer(tables, {"": parameter})]
        self._optim = _Optimizer(tables, {f"{name}.weight": each for name, each in own.items()})
        self._param_per_table = own

    def init_parameters(self) -> None:
        assert self._emb_module._slots is not None
        self._emb_module._slots.clear()

    def trust_senders(self) -> None:
        self._is_trusting = True

    def forward(self, features: KeyedJaggedTensor) -> Tensor:
        if not self._is_trusting:
            raise ArgumentError(
                f"table '{self._config.table_names()[0]}' is keyed, but something else has sent "
                "its keys to the ranks; it cannot be behind managed collisions, and needs none"
            )
        return super().forward(features)

    @property
    def fused_optimizer(self) -> _Optimizer:
        return self._optim

    def named_parameters(
        self, prefix: str = "", *_: Any, **__: Any
    ) -> Iterator[tuple[str, nn.Parameter]]:
        for name, parameter in self._param_per_table.items():
            yield append_prefix(prefix, f"{name}.weight"), parameter

    def state_dict(self, destination: Any = None, *_: Any, **__: Any) -> Any:
        return {} if destination is None else destination
