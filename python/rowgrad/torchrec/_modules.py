"""TorchRec's sharded modules, with our lookups in place of its own."""

import warnings
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torchrec import KeyedJaggedTensor, PoolingType
from torchrec.distributed import embedding, embeddingbag
from torchrec.distributed.embedding_sharding import EmbeddingSharding
from torchrec.distributed.embedding_types import GroupedEmbeddingConfig, ShardedEmbeddingTable
from torchrec.distributed.types import ShardingType
from torchrec.modules.embedding_configs import pooling_type_to_pooling_mode
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from .._errors import ArgumentError
from ..fbgemm import SparseType, _options
from . import _ids, _repairs
from ._cached_shards import made_live
from ._keyed_configs import LABEL
from ._keyed_module import WithKeyedTables
from ._lookups import PooledLookup, SequenceLookup
from ._tables import is_dense, make_tables, skips_bad_ids, split_by_memory

# The shardings that split a table's rows, each with the type that its kernels are told. Such a
# kernel only sums, and a mean is taken once the ranks' sums have been added.
_SPLIT_BY_ROWS = {
    ShardingType.ROW_WISE.value: ShardingType.ROW_WISE,
    ShardingType.TABLE_ROW_WISE.value: ShardingType.TABLE_ROW_WISE,
    ShardingType.GRID_SHARD.value: ShardingType.TABLE_ROW_WISE,
}


def _warn_of_unfused(configs: Iterable[GroupedEmbeddingConfig]) -> None:
    names = {
        shard.name
        for config in configs
        if is_dense(config) and {"optimizer", "learning_rate"} & {*(config.fused_params or {})}
        for shard in config.embedding_tables
    }
    if names:
        warnings.warn(
            f"the plan gives {sorted(names)} TorchRec's dense kernel, which has no fused "
            "optimizer: they are trained by the optimizer of the model's other parameters",
            stacklevel=2,
        )


def _without_padding(ctx: Any, awaitable: Any) -> Any:
    # A module that wraps this one may have distributed the input itself.
    if getattr(ctx, "is_padded", False):
        awaitable.callbacks.append(_repairs.unpadded)
    return awaitable


def _groups_in(sharding: EmbeddingSharding) -> list[GroupedEmbeddingConfig]:
    """Lists the groups of tables of every rank."""
    return [config for each in sharding._grouped_embedding_configs_per_rank for config in each]


def _shards_in(shardings: Iterable[EmbeddingSharding]) -> list[ShardedEmbeddingTable]:
    """Lists the shards, except keyed ones, which take any id and count for their own means."""
    groups = [c for each in shardings for c in _groups_in(each) if c.compute_kernel is not LABEL]
    return [shard for config in groups for shard in config.embedding_tables]


def _make_shards_live(module: "_ShardedModule", destination: Any, prefix: str, _: Any) -> None:
    """Makes cached tables' entries live. It runs after TorchRec's hooks have filled them in."""
    for kernel in module._kernels():
        if (homes := kernel.emb_module._homes) is not None:
            for name in {*kernel.config.table_names()}:
                key = f"{prefix}{module._stem}.{name}.weight"
                destination[key] = made_live(destination[key], homes)


class _ShardedModule(WithKeyedTables):
    """What both sharded modules add to TorchRec's, before which it comes among the bases."""

    _id_limits: _ids.Limits
    _uneven_cut: str | None
    _wary_kernels: list[Any]  # which have yet to learn that the ids they get are checked

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.register_state_dict_post_hook(_make_shards_live)  # type: ignore[attr-defined]

    def _choose_checks(self, dedups: bool) -> None:
        """If TorchRec renumbers any ids, all are checked before they are sent."""
        pairs = [*self._shardings()]
        split = _shards_in(sharding for kind, sharding in pairs if kind in _SPLIT_BY_ROWS)
        checked = _shards_in(sharding for _, sharding in pairs) if split or dedups else []
        self._id_limits = _ids.limits_of(checked)
        self._uneven_cut = _ids.uneven_cut(split)
        self._wary_kernels = []

    def _add_lookup(self, sharding: EmbeddingSharding, lookup_class: type, **options: Any) -> None:
        of_all_ranks = _groups_in(sharding)
        # What one rank would refuse, all do, so that none is left waiting for it.
        for config in split_by_memory(of_all_ranks):
            make_tables(config, pooling_type_to_pooling_mode(config.pooling), torch.device("meta"))
        _warn_of_unfused(of_all_ranks)
        own = split_by_memory(sharding._grouped_embedding_configs_per_rank[self._env.rank])
        lookup = lookup_class(
            own,
            pg=self._env.process_group,
            device=self._device,
            env=self._env,
            senders_check=bool(self._id_limits),
            keyed=self._keyed,
            **options,
        )
        self._wary_kernels += lookup._emb_modules
        # A rank with no table sends this, and sizes by it what it receives.
        precision = (of_all_ranks[0].fused_params or {}).get("output_dtype", SparseType.FP32)
        dtype = _options.dtype_of("output_dtype", precision)
        lookup._dummy_embs_tensor = lookup._dummy_embs_tensor.detach().to(dtype).requires_grad_()
        self._lookups.append(lookup)

    def _prepared(self, ctx: Any, features: Any) -> Any:
        """Checks a batch before its ids are sent, and pads an empty one."""
        # The constructor cannot raise this, since managed collisions send the ids themselves and
        # may cut unevenly.
        if self._uneven_cut:
            raise ArgumentError(self._uneven_cut)
        if not torch.compiler.is_compiling():
            self._require_whole_load()
            ctx.is_padded = isinstance(features, KeyedJaggedTensor) and _repairs.is_empty(features)
            features = _repairs.padded(features) if ctx.is_padded else features
        while self._wary_kernels:
            self._wary_kernels.pop().trust_senders()
        if self._id_limits:
            features = maybe_td_to_kjt(features)
            features = _ids.checked(_ids.limits_for(self._id_limits, features), features)
        return features

    def output_dist(self, ctx: Any, output: Any) -> Any:
        return _without_padding(ctx, super().output_dist(ctx, output))  # type: ignore[misc]

    def compute_and_output_dist(self, ctx: Any, input: Any) -> Any:
        return _without_padding(ctx, super().compute_and_output_dist(ctx, input))  # type: ignore[misc]

    def reset_parameters(self) -> None:
        for lookup in self._lookups:
            getattr(lookup, "module", lookup).purge()  # or cached rows would hide the new ones
        super().reset_parameters()

    def update_shards(self, *_: Any, **__: Any) -> None:
        raise ArgumentError(
            "reshard is not supported, as TorchRec would move only the optimizer's first state; "
            "save a checkpoint, and load it under the new plan"
        )


class ShardedEmbeddingBagCollection(_ShardedModule, embeddingbag.ShardedEmbeddingBagCollection):
    _stem = "embedding_bags"
    _embedding_bag_configs: list[Any]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        pairs = self._shardings()
        split = _shards_in(sharding for kind, sharding in pairs if kind in _SPLIT_BY_ROWS)
        means = {
            output: _repairs.Mean(feature, shard.num_embeddings if skips_bad_ids(shard) else None)
            for shard in split
            if shard.pooling is PoolingType.MEAN
            for output, feature in zip(shard.embedding_names, shard.feature_names, strict=True)
        }
        self._means = [means.get(output) for output in self._embedding_names]
        self._has_mean_pooling_callback = bool(means)

    def _shardings(self) -> Iterable[tuple[str, EmbeddingSharding]]:
        return zip(self._sharding_types, self._embedding_shardings, strict=True)

    def _create_lookups(self) -> None:
        self._choose_checks(dedups=False)
        for kind, sharding in self._shardings():
            self._add_lookup(
                sharding,
                PooledLookup,
                scale_weight_gradients=kind != ShardingType.DATA_PARALLEL.value,
                sharding_type=_SPLIT_BY_ROWS.get(kind),
            )

    def input_dist(self, ctx: Any, features: Any) -> Any:
        features = self._prepared(ctx, features)
        configs = self._embedding_bag_configs
        if self._has_uninitialized_input_dist:  # TorchRec would log that the keys are out of range
            self._embedding_bag_configs = [c for c in configs if c.name not in self._keyed]
        try:
            awaitable = super().input_dist(ctx, features)
        finally:
            if self._embedding_bag_configs is not configs:
                self._embedding_bag_configs = configs
        if self._has_mean_pooling_callback:
            widths = self._dim_per_key, sum(self._embedding_dims)
            ctx.divisor = _repairs.divisor(maybe_td_to_kjt(features), self._means, *widths)
        return awaitable


class ShardedEmbeddingCollection(_ShardedModule, embedding.ShardedEmbeddingCollection):
    _stem = "embeddings"

    def _shardings(self) -> Iterable[tuple[str, EmbeddingSharding]]:
        return self._sharding_type_to_sharding.items()  # type: ignore[no-any-return]

    def _create_lookups(self) -> None:
        if self._use_index_dedup and self._keyed:
            raise ArgumentError(
                f"use_index_dedup is set, but it would renumber the keys of {[*self._keyed]}"
            )
        self._choose_checks(self._use_index_dedup)
        for sharding in self._sharding_type_to_sharding.values():
            self._add_lookup(sharding, SequenceLookup)

    # To deduplicate ids, TorchRec numbers all tables' rows in turn, so a bad id would name a row of
    # another table. Each table gets one spare number, which stands for all its bad ids.

    def _create_hash_size_info(self, feature_names: list[str], ctx: Any = None) -> None:
        shardings = [each.embedding_tables() for each in self._sharding_type_to_sharding.values()]
        rows = getattr(ctx, "table_name_to_unpruned_hash_sizes", None) or {
            table.name: table.num_embeddings for tables in shardings for table in tables
        }
        self._spare_ids = [
            [rows[table.name] for table in tables for _ in table.feature_names]
            for tables in shardings
        ]
        sizes = {name: count + 1 for name, count in rows.items()}
        super()._create_hash_size_info(
            feature_names, SimpleNamespace(table_name_to_unpruned_hash_sizes=sizes)
        )

    def _dedup_indices(self, ctx: Any, splits: list[KeyedJaggedTensor]) -> Any:
        return super()._dedup_indices(ctx, [*map(_ids.bounded, self._spare_ids, splits)])

    def input_dist(self, ctx: Any, features: Any) -> Any:
        is_variable = isinstance(features, KeyedJaggedTensor) and features.variable_stride_per_key()
        if is_variable and features.values().is_cpu:
            features = _repairs.expanded(features)
        return super().input_dist(ctx, self._prepared(ctx, features))
