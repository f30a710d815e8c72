"""The sharders, which tell TorchRec's planner what rowgrad offers and build the sharded modules.

The tables keep TorchRec's labels, such as FUSED, so its planner and checkpoints need no change.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed import embedding, embeddingbag
from torchrec.distributed.embedding_types import EmbeddingComputeKernel
from torchrec.distributed.memory_stashing import MemoryStashingManager
from torchrec.distributed.types import ParameterSharding, ShardingEnv, ShardingEnv2D
from torchrec.modules.embedding_configs import BaseEmbeddingConfig

from .._errors import ArgumentError
from ..fbgemm import _options
from . import _keyed_configs
from ._modules import ShardedEmbeddingBagCollection, ShardedEmbeddingCollection

_KERNELS = tuple(
    EmbeddingComputeKernel[name].value
    for name in ("FUSED", "FUSED_UVM", "FUSED_UVM_CACHING", "DENSE")
)


def _require_support(
    tables: Iterable[BaseEmbeddingConfig], plan: dict[str, ParameterSharding], env: ShardingEnv
) -> None:
    if isinstance(env, ShardingEnv2D):
        raise ArgumentError(
            "DMPCollection is not supported: it keeps only FBGEMM's tables in step across replicas"
        )
    for table in tables:
        kernel = plan[table.name].compute_kernel
        if kernel not in _KERNELS and not isinstance(table, _keyed_configs.KeyedConfig):
            raise ArgumentError(
                f"table '{table.name}': the compute kernel is '{kernel}', but rowgrad supports "
                f"only {', '.join(_KERNELS)}"
            )
        flags = {
            "use_virtual_table": table.use_virtual_table,
            "enable_embedding_update": table.enable_embedding_update,
            "stash_weights": MemoryStashingManager.resolve_stash_weights(table.name, table),
        }
        _options.refuse(**{f"table '{table.name}': {flag}": flags[flag] for flag in flags})


class _Parameters(dict[str, torch.nn.Parameter]):
    """The tables' weights, which tell the sharder when the planner has come to a keyed table.

    The planner asks a sharder what it offers without naming a table, but does so as it goes through
    these items.
    """

    def __init__(self, every: Mapping[str, Any], keyed: Iterable[str], sharder: "_Sharder") -> None:
        super().__init__(every)
        self._keyed, self._sharder = {*keyed}, sharder

    def items(self) -> Iterator[tuple[str, torch.nn.Parameter]]:  # type: ignore[override]
        try:
            for name, parameter in super().items():
                self._sharder._is_asked_for_keyed = name in self._keyed
                yield name, parameter
        finally:
            self._sharder._is_asked_for_keyed = False


class _Sharder:
    """What both sharders add to TorchRec's, before which it comes among the bases."""

    _is_asked_for_keyed = False

    def shardable_parameters(self, module: Any) -> dict[str, torch.nn.Parameter]:
        """Returns the weight of each of the collection's tables by name, for TorchRec's planner."""
        every: dict[str, Any] = super().shardable_parameters(module)  # type: ignore[misc]
        is_pooled = isinstance(self, embeddingbag.EmbeddingBagCollectionSharder)
        configs = module.embedding_bag_configs() if is_pooled else module.embedding_configs()
        keyed = _keyed_configs.keyed_among(configs)
        return _Parameters(every, keyed, self) if keyed else every

    def sharding_types(self, compute_device_type: str) -> list[str]:
        """Returns the ways to shard that the planner may choose from.

        They are TorchRec's own, but a keyed table is sharded only table-wise or row-wise.
        """
        offered: list[str] = super().sharding_types(compute_device_type)  # type: ignore[misc]
        if self._is_asked_for_keyed:
            return [kind for kind in offered if kind in _keyed_configs.SHARDING_TYPES]
        return offered

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        """Returns the compute kernels that the planner may choose from.

        They are those of TorchRec's ``fused``, ``fused_uvm``, ``fused_uvm_caching`` and ``dense``
        that suit the sharding and the device. A keyed table takes only ``fused``.
        """
        offered = super().compute_kernels(sharding_type, compute_device_type)  # type: ignore[misc]
        allowed = (_keyed_configs.KERNEL,) if self._is_asked_for_keyed else _KERNELS
        return [kernel for kernel in offered if kernel in allowed]


class EmbeddingBagCollectionSharder(_Sharder, embeddingbag.EmbeddingBagCollectionSharder):
    """Shards an ``EmbeddingBagCollection`` onto rowgrad's kernels.

    It takes the arguments of TorchRec's sharder of this name. Its ``fused_params`` are arguments of
    :class:`rowgrad.fbgemm.SplitTableBatchedEmbeddingBagsCodegen`, but an id outside its table
    raises unless they set another ``bounds_check_mode``.
    """

    def shard(
        self,
        module: EmbeddingBagCollection,
        params: dict[str, ParameterSharding],
        env: ShardingEnv,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> ShardedEmbeddingBagCollection:
        """Returns this rank's sharded module. ``DistributedModelParallel`` calls this.

        Args:
            module: The collection to shard.
            params: The plan of each table, by name.
            env: The process group, and this rank's place in it.
            device: The device of this rank's shards.
            module_fqn: The collection's path in the model.

        Raises:
            ArgumentError: The plan, a table or a fused parameter asks for something that rowgrad
                lacks.
        """
        _require_support(module.embedding_bag_configs(), params, env)
        return ShardedEmbeddingBagCollection(
            module,
            _keyed_configs.labelled(module.embedding_bag_configs(), params),
            env,
            self.fused_params,
            device,
            qcomm_codecs_registry=self.qcomm_codecs_registry,
            module_fqn=module_fqn,
            sharded_module_order_overwrite=self._sharded_module_order_overwrite,
        )

    @property
    def sharded_module_type(self) -> type[ShardedEmbeddingBagCollection]:
        """The class of the modules that :meth:`shard` returns."""
        return ShardedEmbeddingBagCollection


class EmbeddingCollectionSharder(_Sharder, embedding.EmbeddingCollectionSharder):
    """Shards an ``EmbeddingCollection``, whose features are sequences, onto rowgrad's kernels.

    It takes the arguments of TorchRec's sharder of this name, and reads ``fused_params`` as
    :class:`EmbeddingBagCollectionSharder` does.
    """

    def shard(
        self,
        module: EmbeddingCollection,
        params: dict[str, ParameterSharding],
        env: ShardingEnv,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> ShardedEmbeddingCollection:
        """Returns this rank's sharded module. See :meth:`EmbeddingBagCollectionSharder.shard`."""
        _require_support(module.embedding_configs(), params, env)
        return ShardedEmbeddingCollection(
            module,
            _keyed_configs.labelled(module.embedding_configs(), params),
            env,
            self.fused_params,
            device,
            qcomm_codecs_registry=self.qcomm_codecs_registry,
            use_index_dedup=self._use_index_dedup,
            module_fqn=module_fqn,
        )

    @property
    def sharded_module_type(self) -> type[ShardedEmbeddingCollection]:
        """The class of the modules that :meth:`shard` returns."""
        return ShardedEmbeddingCollection
