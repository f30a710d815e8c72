"""The module that holds one rank's shards of a group of tables, and what it refuses."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torchrec.distributed.embedding_types import (
    EmbeddingComputeKernel,
    GroupedEmbeddingConfig,
    ShardedEmbeddingTable,
)
from torchrec.modules.embedding_configs import data_type_to_sparse_type

from .. import _kernels
from .._autograd import _lookup
from .._errors import ArgumentError
from .._layout import Layout
from ..fbgemm import (
    BoundsCheckMode,
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
    _caches,
    _optimizer_args,
    _options,
)
from ..fbgemm._split_tables import FusedTables, SplitTables

_LOCATIONS = {
    "cpu": (EmbeddingLocation.HOST, ComputeDevice.CPU),
    "meta": (EmbeddingLocation.HOST, ComputeDevice.CPU),
    "cuda": (EmbeddingLocation.DEVICE, ComputeDevice.CUDA),
}
_IN_HOST_MEMORY = {
    EmbeddingComputeKernel.FUSED_UVM: EmbeddingLocation.MANAGED,
    EmbeddingComputeKernel.FUSED_UVM_CACHING: EmbeddingLocation.MANAGED_CACHING,
}
# `fused_params` are the arguments of FBGEMM's module, but a bad id fails unless they say otherwise.
_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(
        SplitTableBatchedEmbeddingBagsCodegen
    ).parameters.items()
} | {"bounds_check_mode": BoundsCheckMode.FATAL}
_DENSE_OPTIONS = ("output_dtype", "bounds_check_mode")


class ShardTables(FusedTables):
    """The fused tables of one kernel, which are this rank's shards."""

    _view_purpose = "watched"  # TorchRec keeps them for ever, and flushes before it saves or loads

    def _logical_tables(self) -> Sequence[int]:
        """TorchRec's managed collision modules evict ids by table, where FBGEMM counts features."""
        return range(len(self.embedding_specs))


TablesClass = Callable[[_options.Options, Layout], ShardTables]


class DenseTables(SplitTables):
    """Backward leaves a gradient in the weight, for an all-reduce and the caller's optimizer."""

    def __init__(self, options: _options.Options, layout: Layout) -> None:
        super().__init__(options, layout, None)
        self.gradient_norm.requires_grad_(False)  # or DistributedDataParallel would wait for it

    def _lookup(self, batch: _kernels.Batch, dtype: torch.dtype | None) -> Tensor:
        return _lookup.lookup(self._layout.spelling, self.weight, batch, dtype or self.weight.dtype)

    def _connect(self) -> None:
        """Attaches no Owner, so the weight stays an ordinary parameter."""


def is_dense(config: GroupedEmbeddingConfig) -> bool:
    return config.compute_kernel is EmbeddingComputeKernel.DENSE


def split_by_memory(configs: Sequence[GroupedEmbeddingConfig]) -> list[GroupedEmbeddingConfig]:
    """Splits the groups, in order, so that no cached table shares a kernel with a plain one.

    The plain one would take room in host memory too, and would move whenever a cache grows.
    """
    return [
        dataclasses.replace(config, embedding_tables=[*shards])
        for config in configs
        for _, shards in itertools.groupby(
            config.embedding_tables, lambda shard: shard.compute_kernel in _IN_HOST_MEMORY
        )
    ]


def make_tables(
    config: GroupedEmbeddingConfig,
    pooling: Enum,
    device: torch.device,
    skips: bool = False,
    tables_class: TablesClass = ShardTables,
) -> SplitTables:
    """Builds a group's tables. With `skips` they leave bad ids out, for another to report."""
    try:
        return _make_tables(config, pooling, device, skips, tables_class)
    except ArgumentError as error:
        raise ArgumentError(f"table '{config.embedding_tables[0].name}': {error}") from None


def _make_tables(
    config: GroupedEmbeddingConfig,
    pooling: Enum,
    device: torch.device,
    skips: bool,
    tables_class: TablesClass,
) -> SplitTables:
    if device.type not in _LOCATIONS:
        raise ArgumentError(f"the device is {device}, but must be one of {', '.join(_LOCATIONS)}")
    shards = config.embedding_tables
    described = {
        "embedding_specs": [(s.local_rows, s.local_cols, *_location_of(s, device)) for s in shards],
        "feature_table_map": [i for i, s in enumerate(shards) for _ in s.feature_names],
        "pooling_mode": pooling,
        "weights_precision": data_type_to_sparse_type(config.data_type),
        "device": device,
        "table_names": [shard.name for shard in shards],
        "embedding_shard_info": [_place_of(shard) for shard in shards],
    }
    given = config.fused_params or {}
    if is_dense(config):
        given = {name: given[name] for name in _DENSE_OPTIONS if name in given}
    for name in given:
        if name not in _DEFAULTS or name in described:
            raise ArgumentError(f"the fused parameter '{name}' is not supported")
    options = _options.Options(**_DEFAULTS | given | described)
    layout = _options.describe(options)
    if skips and layout.bad_ids == "fail":
        layout = layout.replace(bad_ids="skip")
    if is_dense(config):
        return DenseTables(options, layout)
    # The planner has counted on each table's own load factor, where the group has only their mean.
    load_factors = [(_DEFAULTS | (s.fused_params or {}))["cache_load_factor"] for s in shards]
    tables = tables_class(options, _caches.with_caches(layout, options, load_factors))
    read = _optimizer_args.read_by(tables.optimizer)
    _refuse_unread(given, read, type(tables.optimizer).__name__)
    # Each rank seeds torch in its own way, but the shards of a table must round alike.
    tables.optimizer.param_groups[0]["seed"] = 0
    return tables


def _location_of(shard: ShardedEmbeddingTable, device: torch.device) -> tuple[Enum, Enum]:
    if (location := _IN_HOST_MEMORY.get(shard.compute_kernel)) is not None:
        return location, ComputeDevice.CUDA
    return _LOCATIONS[device.type]


def _place_of(shard: ShardedEmbeddingTable) -> tuple[int, int, int, int]:
    row, column = shard.local_metadata.shard_offsets if shard.local_metadata else (0, 0)
    return shard.num_embeddings, shard.embedding_dim, row, column


def _refuse_unread(options: Mapping[str, Any], group: Mapping[str, Any], optimizer: str) -> None:
    """The module ignores these, so a model would train as if they had not been asked for."""
    settings = {name: name for name in ("momentum", "weight_decay", "max_norm")}
    settings.update(ftrl_l1_reg="l1", ftrl_l2_reg="l2", ftrl_beta="beta")
    for name, setting in settings.items():
        if options.get(name) and setting not in group:
            raise ArgumentError(f"{name} is {options[name]}, but the fused {optimizer} has none")
    if options.get("weight_decay") and group.get("decay") == "none":
        raise ArgumentError(
            f"weight_decay is {options['weight_decay']}, but {optimizer} applies it only with a "
            "weight_decay_mode"
        )


def skips_bad_ids(shard: ShardedEmbeddingTable) -> bool:
    given = (shard.fused_params or {}).get("bounds_check_mode", _DEFAULTS["bounds_check_mode"])
    return _options.bad_ids(given) != "fail"
