"""The configs that make a collection's table keyed, and the plans that such a table can have."""

import copy
import dataclasses
from collections.abc import Iterable, Mapping

from torch import Tensor
from torchrec import EmbeddingBagConfig, EmbeddingConfig
from torchrec.distributed.embedding_types import EmbeddingComputeKernel
from torchrec.distributed.types import ParameterSharding, ShardingType
from torchrec.modules.embedding_configs import BaseEmbeddingConfig

from .._errors import ArgumentError
from .._layout import TableSpec
from ..nn._keyed import KeyedTable, keyed_spec

SHARDING_TYPES = (ShardingType.TABLE_WISE.value, ShardingType.ROW_WISE.value)
KERNEL = EmbeddingComputeKernel.FUSED.value
# With this label TorchRec gives the tables kernels of their own, and keeps no views of their rows.
LABEL = EmbeddingComputeKernel.CUSTOMIZED_KERNEL


def _refuse_rows(weight: Tensor) -> None:
    """Is the config's init_fn, and so is called by whatever takes the table for a plain one."""
    if weight.numel() and not weight.is_meta:
        raise ArgumentError(
            "a keyed table has no rows to draw; build its collection on the meta device, and shard "
            "it with a sharder from rowgrad.torchrec"
        )


@dataclasses.dataclass(kw_only=True)
class KeyedConfig(BaseEmbeddingConfig):
    """The fields that both keyed configs add to TorchRec's."""

    eviction: str | None = None
    admit_after: int = 1
    seed: int = 0  # not drawn, since the ranks must agree
    candidates: int | None = None

    def __post_init__(self) -> None:
        if self.init_fn not in (None, _refuse_rows):  # type: ignore[has-type]
            raise ArgumentError(
                f"table '{self.name}': init_fn is set, but a keyed table's rows come from its keys"
            )
        self.init_fn = _refuse_rows
        self._spec(self.num_embeddings)

    def _spec(self, capacity: int) -> TableSpec:
        """Describes a shard that has this much of the table's capacity."""
        most, least = self.weight_init_max, self.weight_init_min
        # TorchRec's default would make the rows depend on the capacity.
        bound = KeyedTable._field_defaults["initial_bound"] if most is None else most
        if (least is None) != (most is None) or least not in (None, -bound):
            raise ArgumentError(
                f"table '{self.name}': weight_init_min is {least} and weight_init_max is {most}, "
                "but a keyed table's rows are drawn evenly about zero"
            )
        whole = KeyedTable(
            self.num_embeddings,
            self.embedding_dim,
            self.eviction,
            self.admit_after,
            initial_bound=bound,
            seed=self.seed,
            candidates=self.candidates,
        )
        spec = keyed_spec(self.name, whole)
        capacity = max(capacity, 1)  # the hash sends keys to an empty shard too
        candidates = -(-spec.candidates * capacity // self.num_embeddings)
        return spec._replace(rows=capacity + 1).with_mapping(candidates=candidates)


@dataclasses.dataclass
class KeyedEmbeddingBagConfig(KeyedConfig, EmbeddingBagConfig):
    """Describes a table of an ``EmbeddingBagCollection`` whose ids are any int64 keys.

    It is the sharded form of :class:`rowgrad.nn.KeyedTable`. Build the collection on the meta
    device, and shard it with :class:`EmbeddingBagCollectionSharder`.

    It has the fields of TorchRec's ``EmbeddingBagConfig``, among which ``num_embeddings`` is the
    capacity of all the shards together. New rows are uniform between ``weight_init_min`` and
    ``weight_init_max``, which must be opposite numbers, and are ±0.05 by default.

    Attributes:
        eviction: As for :class:`rowgrad.nn.KeyedTable`. Each shard evicts on its own.
        admit_after: As for :class:`rowgrad.nn.KeyedTable`.
        seed: The seed of new rows. It is not drawn at random, since the ranks must agree.
        candidates: How many keys all the shards together count while they wait for admission.
        init_fn: Must be left out, since a new row is computed from its key.
    """


@dataclasses.dataclass
class KeyedEmbeddingConfig(KeyedConfig, EmbeddingConfig):
    """Describes a table of an ``EmbeddingCollection`` whose ids are any int64 keys.

    It has the fields of TorchRec's ``EmbeddingConfig``, and otherwise works as
    :class:`KeyedEmbeddingBagConfig` does. Shard it with :class:`EmbeddingCollectionSharder`.

    Attributes:
        eviction: As for :class:`KeyedEmbeddingBagConfig`.
        admit_after: As for :class:`KeyedEmbeddingBagConfig`.
        seed: As for :class:`KeyedEmbeddingBagConfig`.
        candidates: As for :class:`KeyedEmbeddingBagConfig`.
        init_fn: Must be left out.
    """


def keyed_among(configs: Iterable[BaseEmbeddingConfig]) -> dict[str, KeyedConfig]:
    return {config.name: config for config in configs if isinstance(config, KeyedConfig)}


def labelled(
    configs: Iterable[BaseEmbeddingConfig], plan: Mapping[str, ParameterSharding]
) -> dict[str, ParameterSharding]:
    """Checks the plan of each keyed table, and returns a copy in which those have LABEL."""
    result = dict(plan)
    for name in keyed_among(configs):
        kind, kernel = plan[name].sharding_type, plan[name].compute_kernel
        if kind not in SHARDING_TYPES or kernel not in (KERNEL, LABEL.value):
            raise ArgumentError(
                f"table '{name}': the plan is {kind} with the {kernel} kernel, but a keyed table "
                f"must be {' or '.join(SHARDING_TYPES)}, and {KERNEL}"
            )
        result[name] = copy.copy(plan[name])
        result[name].compute_kernel = LABEL.value
    return result
