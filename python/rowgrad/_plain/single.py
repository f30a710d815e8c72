"""Torch's Embedding and EmbeddingBag over one of these tables.

Torch's own quantised modules do not export to ONNX, and have no mean, maximum or padding.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _torch_private
from .._errors import ArgumentError
from .._layout import TableSpec
from . import checks
from .quantized import QuantizedTable
from .table import FloatTable, Table, in_bags


class _Single(torch.nn.Module):
    __jit_unused_properties__ = ("weight",)

    def __init__(self, table: Table) -> None:
        super().__init__()
        self.table, self.label = table, f"table '{table.name}'"
        self.num_embeddings, self.embedding_dim = table.rows, table.width
        self.padding_idx = None if table.padding_id < 0 else table.padding_id

    @property
    def weight(self) -> Tensor:
        """Quantised rows are decoded into a new tensor."""
        return self.table.values()

    def fbgemm_weights(self) -> list[tuple[Tensor, Tensor]]:
        """For `assign_embedding_weights` of FBGEMM's IntNBitTableBatchedEmbeddingBagsCodegen."""
        assert isinstance(self.table, QuantizedTable)
        return [self.table.fbgemm_weights()]


class Embedding(_Single):
    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            if input.is_nested:
                return self._look_up_jagged(input)
        return self._look_up(input)

    @torch.jit.unused
    def _look_up_jagged(self, input: Any) -> Tensor:
        rows = self._look_up(input.values())
        return torch.nested.nested_tensor_from_jagged(rows, input.offsets(), input.lengths())

    def _look_up(self, input: Tensor) -> Tensor:
        ids = checks.as_indices(self.label, "ids", input)
        return self.table.rows_like(ids).to(self.table.row_dtype())


class EmbeddingBag(_Single):
    def __init__(self, table: Table, mode: str, include_last_offset: bool) -> None:
        super().__init__(table)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        label, weights, is_closed = self.label, per_sample_weights, self.include_last_offset
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            if input.is_nested:
                if weights is not None and weights.shape != input.shape:
                    raise ArgumentError(f"{label}: the sample weights must share the ids' offsets")
                input, weights = without_gaps(input, weights)
                input, offsets, is_closed = input.values(), input.offsets(), True  # type: ignore[attr-defined]
                weights = None if weights is None else weights.values()
        ids = checks.as_indices(label, "ids", input)
        if weights is not None:
            if self.mode != "sum":
                raise ArgumentError(f"{label}: sample weights need the mode 'sum'")
            ids, weights = checks.shaped_alike(label, weights, ids), weights.float()
        if offsets is None:
            if ids.dim() != 2:
                raise ArgumentError(f"{label}: without offsets, the ids must have 2 dimensions")
            return self.table.pool_even(ids, weights, self.mode).to(self.table.row_dtype())
        checks.as_vector(label, "ids", ids)
        offsets = checks.as_vector(label, "offsets", checks.as_indices(label, "offsets", offsets))
        offsets = checks.without(label, "the first offset must be 0", offsets[:1] != 0, offsets)
        if not is_closed:
            offsets = torch.cat([offsets, offsets.new_full([1], ids.size(0))])
        offsets = checks.ordered(label, offsets, ids.size(0))
        ids, offsets, weights = in_bags(ids, offsets, weights)
        return self.table.pool(ids, offsets, weights, self.mode).to(self.table.row_dtype())


def without_gaps(ids: Any, weights: Any) -> tuple[Tensor, Tensor | None]:
    """Closes any gaps between the bags of jagged ids, since torch would pool the ids there too."""
    if not _torch_private.is_jagged(ids) or ids.lengths() is None:
        return ids, weights
    packed = ids.contiguous()
    if _torch_private.is_jagged(weights) and weights.shape == ids.shape:
        values = weights.contiguous().values()
        weights = torch.nested.nested_tensor_from_jagged(values, packed.offsets())
    return packed, weights


def spec_of(name: str, weight: Tensor, padding_idx: int | None) -> TableSpec:
    rows, width = map(int, weight.shape)
    return TableSpec(name, rows, width, None if padding_idx is None else padding_idx % rows)


def pool_for_onnx(name: str, bags: Any, weight: Tensor, *inputs: Any) -> Tensor:
    """Pools without torch's operator, which ONNX has only as a loop over the bags."""
    table = FloatTable(spec_of(name, weight, bags.padding_idx), False, weight)
    return EmbeddingBag(table, bags.mode, bags.include_last_offset).forward(*inputs)
