"""TorchRec's view of the fused optimizer, whose state dict also has the step where it matters."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torchrec.distributed.batched_embedding_kernel import EmbeddingFusedOptimizer
from torchrec.distributed.embedding_types import GroupedEmbeddingConfig

from ._cached_shards import made_live
from ._tables import ShardTables


class _CachedState(dict[str, Any]):
    """One table's state, which is up to date for as long as a reader keeps it.

    TorchRec's wrappers of optimizers save and load it without telling the optimizer.
    """

    def __init__(self, entries: Mapping[str, Any], tables: ShardTables) -> None:
        super().__init__(entries)
        self._tables = tables

    def _live(self) -> dict[str, Any]:
        homes = self._tables._homes
        assert homes is not None
        homes.open()
        return {key: made_live(entry, homes) for key, entry in super().items()}

    def __getitem__(self, key: str) -> Any:
        return self._live()[key]

    def __iter__(self) -> Iterator[str]:
        """Makes dict() and copy() use __getitem__, which they skip if this is dict's own method."""
        return super().__iter__()

    def get(self, key: str, default: Any = None) -> Any:
        return self._live().get(key, default)

    def items(self) -> Any:
        return self._live().items()

    def values(self) -> Any:
        return self._live().values()


class FusedOptimizer(EmbeddingFusedOptimizer):
    """Describes the shards at `indices`. If they are one table's, `only` may give its parameter."""

    def __init__(
        self,
        config: GroupedEmbeddingConfig,
        tables: ShardTables,
        group: ProcessGroup | None,
        indices: Sequence[int],
        only: tuple[str, Tensor] | tuple[None, None] = (None, None),
    ) -> None:
        # TorchRec goes through all the shards that it is shown, even for one table.
        shards = [config.embedding_tables[index] for index in indices]
        config = dataclasses.replace(config, embedding_tables=shards)
        weights, states = [*map(tables._table_view, indices)], [*map(tables._state_views, indices)]

        # TorchRec takes a later state of one element for a scalar, even in a shard of one row. It
        # never does so with the first, so each is described as if it were that.
        def arguments(name: str | None) -> tuple[Any, ...]:
            alone = [{name: state[name]} if name else {} for state in states]
            return config, tables, group, *only, weights, alone

        first, *later = tables.optimizer._state_names or (None,)
        super().__init__(*arguments(first))
        for name in later:
            described = EmbeddingFusedOptimizer(*arguments(name)).state.values()
            for entries, more in zip(self.state.values(), described, strict=True):
                ((key, value),) = more.items()
                entries[f"{key.removesuffix('.momentum1')}.{name}"] = value

        # Elsewhere the keys stay TorchRec's own, so that checkpoints pass both ways unchanged.
        if _reads_step(tables):
            for key, parameter in self.params.items():
                table = only[0] or key.removesuffix(".weight")
                self.state[parameter][f"{table}.step"] = tables._state()["step"]
        if tables._homes is not None:
            self.state: Any = {key: _CachedState(each, tables) for key, each in self.state.items()}


def optimizers_by_table(
    config: GroupedEmbeddingConfig,
    tables: ShardTables,
    group: ProcessGroup | None,
    parameters: Mapping[str, Tensor],
) -> Iterator[tuple[Tensor, FusedOptimizer]]:
    indices = collections.defaultdict(list)
    for index, shard in enumerate(config.embedding_tables):
        indices[shard.name].append(index)
    for name, parameter in parameters.items():
        yield parameter, FusedOptimizer(config, tables, group, indices[name], (name, parameter))


def _reads_step(tables: ShardTables) -> bool:
    settings = tables.optimizer.param_groups[0]
    is_rounded = tables.weight.dtype is not torch.float32 and settings["stochastic_rounding"]
    return "betas" in settings or is_rounded
