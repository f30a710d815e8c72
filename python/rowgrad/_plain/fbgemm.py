"""Many tables, with the call of FBGEMM's modules."""

import torch
from torch import Tensor

from .._errors import ArgumentError
from .._layout import find_layout
from .batched import Tables


class SplitTables(Tables):
    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
        total_unique_indices: int | None = None,
        hash_zch_identities: Tensor | None = None,
        hash_zch_runtime_meta: Tensor | None = None,
        vbe_output: Tensor | None = None,
        vbe_output_offsets: Tensor | None = None,
    ) -> Tensor:
        by_rank = batch_size_per_feature_per_rank
        weights = None if self.unpooled else per_sample_weights
        if vbe_output is not None or vbe_output_offsets is not None:
            if vbe_output is None or vbe_output_offsets is None or by_rank is None:
                raise ArgumentError(
                    f"{self.label}: vbe_output and vbe_output_offsets need each other, and "
                    "batch_size_per_feature_per_rank"
                )
            output = self._look_up(indices, offsets, weights, self._feature_sizes(by_rank))
            return self._write_into(output, by_rank, vbe_output, vbe_output_offsets)
        if by_rank is None:
            return self._look_up(indices, offsets, weights, None)
        parts = self._parts(indices, offsets, weights, self._feature_sizes(by_rank))
        of_ranks = [part.split_with_sizes(by_rank[index]) for index, part in enumerate(parts)]
        flat: list[Tensor] = []
        for rank in range(len(by_rank[0])):
            flat.extend([each[rank].flatten() for each in of_ranks])
        return torch.cat(flat)

    def _feature_sizes(self, by_rank: list[list[int]]) -> list[int]:
        what = f"{self.label}: batch_size_per_feature_per_rank"
        if self.unpooled:
            raise ArgumentError(f"{what} needs pooling, but the mode is NONE")
        for sizes in by_rank:
            if len(sizes) == 0 or len(sizes) != len(by_rank[0]):
                raise ArgumentError(f"{what} is {by_rank}, but needs every rank for every feature")
        return [sum(sizes) for sizes in by_rank]

    @torch.jit.unused
    def _write_into(
        self, output: Tensor, by_rank: list[list[int]], target: Tensor, starts: Tensor
    ) -> Tensor:
        from ..fbgemm._batches import write_into

        return write_into(find_layout(self.key), output, by_rank, target, starts)

    @torch.jit.export
    def split_embedding_weights(self) -> list[Tensor]:
        return [table.values() for table in self.tables]
