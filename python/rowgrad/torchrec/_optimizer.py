"""TorchRec's view of the fused optimizer, whose state dict also has the step where it matters."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torchrec.distributed.batched_embedding_kernel import EmbeddingFusedOptimizer
from torchrec.distributed.embedding_types import GroupedEmbeddingConfig

from ._tables import Tables


class FusedOptimizer(EmbeddingFusedOptimizer):
    """`only` narrows it to one table and its parameter."""

    def __init__(
        self,
        config: GroupedEmbeddingConfig,
        tables: Tables,
        group: ProcessGroup | None,
        weights: list[Tensor],
        states: list[dict[str, Tensor]],
        only: tuple[str, Tensor] | tuple[None, None] = (None, None),
    ) -> None:
        # TorchRec takes a later state of one element for a scalar, even in a shard of one row. It
        # never does so with the first, so each is described as if it were that.
        def arguments(name: str | None) -> tuple[Any, ...]:
            alone = [{name: state[name]} for state in states if name]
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


def _reads_step(tables: Tables) -> bool:
    settings = tables.optimizer.param_groups[0]
    is_rounded = tables.weight.dtype is not torch.float32 and settings["stochastic_rounding"]
    return "betas" in settings or is_rounded
