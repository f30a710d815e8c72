"""What a sharded collection does for its keyed tables."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torchrec.distributed.embedding_sharding import EmbeddingSharding
from torchrec.distributed.types import ShardingEnv, ShardingType
from torchrec.optim.fused import EmptyFusedOptimizer

from .._cached._write_counter import WriteCounter
from .._errors import ArgumentError
from ..nn._keyed import statistics_of
from . import _keyed_checkpoints
from ._key_dist import KeyDist
from ._keyed_checkpoints import ShardId
from ._keyed_configs import KeyedConfig, keyed_among
from ._keyed_kernel import KeyedKernel, empty_parameter


class WithKeyedTables:
    """A mixin, which comes before one of TorchRec's sharded modules among the bases."""

    _stem: str  # the name of the ModuleDict that has a module for each table
    _env: ShardingEnv
    _device: torch.device | None
    _lookups: list[Any]
    _input_dists: list[torch.nn.Module]
    _table_name_to_config: dict[str, Any]
    module_sharding_plan: dict[str, Any]

    def _shardings(self) -> Iterable[tuple[str, EmbeddingSharding]]:
        raise NotImplementedError

    @functools.cached_property
    def _keyed(self) -> dict[str, KeyedConfig]:
        return keyed_among(self._table_name_to_config.values())

    @functools.cached_property
    def _entry_writes(self) -> WriteCounter:
        """Counts writes to the keyed entries of state dicts, which are only copies."""
        return WriteCounter()

    def _kernels(self) -> Iterator[Any]:
        """Yields the kernels, except those of a data-parallel lookup that DDP has wrapped."""
        return (each for lookup in self._lookups for each in getattr(lookup, "_emb_modules", ()))

    def _keyed_kernels(self) -> Iterator[KeyedKernel]:
        return (kernel for kernel in self._kernels() if isinstance(kernel, KeyedKernel))

    def _own_shard_of(self, name: str) -> ShardId:
        if self.module_sharding_plan[name].sharding_type == ShardingType.ROW_WISE.value:
            return ShardId(self._env.rank, self._env.world_size)
        return ShardId(0, 1)

    def _create_input_dist(self, *arguments: Any, **options: Any) -> None:
        super()._create_input_dist(*arguments, **options)  # type: ignore[misc]
        for index, (kind, sharding) in enumerate(self._shardings()):
            if kind == ShardingType.ROW_WISE.value:
                if any(table.name in self._keyed for table in sharding.embedding_tables()):
                    is_sequence = self._stem == "embeddings"
                    self._input_dists[index] = KeyDist(sharding, self._keyed, is_sequence)

    def reset_parameters(self) -> None:
        """Draws the plain tables again, and removes all keys from the keyed ones."""
        for name, config in self._keyed.items():
            if not hasattr(table := getattr(self, self._stem)[name], "weight"):
                table.weight = empty_parameter(config, self._device)
                vars(table.weight)["_in_backward_optimizers"] = [EmptyFusedOptimizer()]
        for kernel in self._keyed_kernels():
            kernel.init_parameters()
        super().reset_parameters()  # type: ignore[misc]

    def statistics(self, name: str) -> dict[str, int]:
        """Returns the statistics of this rank's shard of a keyed table, or {} if it has none."""
        if name not in self._keyed:
            raise ArgumentError(f"table '{name}' is not among the keyed ones, {[*self._keyed]}")
        for kernel in self._keyed_kernels():
            if name in kernel.config.table_names():
                tables = kernel._emb_module
                assert tables._slots is not None
                return statistics_of(tables._slots, tables._layout.index_of(name))
        return {}

    def _entry_key(self, prefix: str, name: str) -> str:
        """Returns the entry's name, one under which torch's tools accept more than a tensor."""
        return f"{prefix}{self._stem}.{name}._extra_state"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)  # type: ignore[misc]
        for name in self._keyed:
            entry = _keyed_checkpoints.bare_entry(self._own_shard_of(name).shards)
            destination[self._entry_key(prefix, name)] = entry
        for kernel in self._keyed_kernels():
            for name in kernel.config.table_names():
                entry = _keyed_checkpoints.entry_of(
                    kernel._emb_module, name, self._own_shard_of(name)
                )
                destination[self._entry_key(prefix, name)] = entry
        for name in self._keyed:
            entry = destination[self._entry_key(prefix, name)]
            entry["shards"] = self._entry_writes.lend(entry["shards"])

    def _require_whole_load(self) -> None:
        """Raises if a program read a checkpoint into the state dict and did not load that.

        Plain tables load in place, so a program that was written for them may stop there.
        """
        if self._keyed and self._entry_writes.take_written():
            raise ArgumentError(
                "a checkpoint has been read into this model's state dict, but its keyed tables "
                f"{[*self._keyed]} have not changed; pass that state dict to load_state_dict"
            )

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *more: Any,
    ) -> None:
        keys = {name: self._entry_key(prefix, name) for name in self._keyed}
        entries = {name: state_dict.pop(key) for name, key in keys.items() if key in state_dict}
        self._entry_writes.take_written()
        missing_keys += [key for name, key in keys.items() if name not in entries]
        for kernel in self._keyed_kernels():
            if names := [name for name in kernel.config.table_names() if name in entries]:
                own = {name: (entries[name], self._own_shard_of(name)) for name in names}
                for name, states in _keyed_checkpoints.load(kernel._emb_module, own).items():
                    missing_keys += [f"{keys[name]}.{state}" for state in states]
        super()._load_from_state_dict(  # type: ignore[misc]
            state_dict, prefix, local_metadata, strict, missing_keys, *more
        )
