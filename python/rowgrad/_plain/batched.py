"""Many tables in one call, from packed ids and offsets."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch_private
from .._errors import ArgumentError
from .._kernels import Batch
from .._layout import Layout
from . import checks
from .keyed import KeyedTable
from .quantized import QuantizedTable
from .table import FloatTable, Table, in_bags


class Tables(torch.nn.Module):
    """What takes the place of a FlatTables in a copy for serving. A subclass adds `forward`."""

    def __init__(
        self, layout: Layout, tables: Sequence[Table], output_dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        # `key` is the layout's spelling. It keeps the name under which modules have been pickled.
        self.label, self.key = layout.label, layout.spelling
        self.tables: Any = torch.nn.ModuleList(tables)
        self.output_dtype = output_dtype
        self.unpooled, self.output_width = layout.unpooled, layout.output_width
        self.feature_tables = [feature.table for feature in layout.features]
        pairs = zip(layout.features, layout.is_sequence, strict=True)
        self.poolings = ["sequence" if is_sequence else each.pooling for each, is_sequence in pairs]
        self.has_sequences = layout.has_sequences
        self.takes_weights = self.has_sequences or not (layout.unpooled or layout.has_max)

    @torch.jit.export
    def table(self, name: str) -> Tensor:
        """A table's rows. Quantised ones are decoded into a new tensor."""
        found: list[Tensor] = []
        for table in self.tables:
            if table.name == name:
                found.append(table.values())
        if len(found) == 0:
            raise ArgumentError(f"{self.label}: there is no table '{name}'")
        return found[0]

    def fbgemm_weights(self) -> list[tuple[Tensor, Tensor]]:
        """For `assign_embedding_weights` of FBGEMM's IntNBitTableBatchedEmbeddingBagsCodegen."""
        if any(isinstance(table, KeyedTable) for table in self.tables):
            raise ArgumentError(f"{self.label}: FBGEMM's inference module has no keyed tables")
        if not isinstance(self.tables[0], QuantizedTable):
            raise ArgumentError(f"{self.label}: the tables are not quantised; give to_torch `bits`")
        return [table.fbgemm_weights() for table in self.tables]

    def _dtype(self) -> torch.dtype:
        given = self.output_dtype
        return self.tables[0].row_dtype() if given is None else given

    def _look_up(
        self, ids: Tensor, offsets: Tensor, weights: Tensor | None, sizes: list[int] | None
    ) -> Tensor:
        """What FlatTables._lookup gives."""
        parts = self._parts(ids, offsets, weights, sizes)
        if self.unpooled:
            return self._row_for_each_id(parts, ids, offsets)
        if sizes is None:
            return torch.cat(parts, 1)
        if not self.has_sequences:
            return torch.cat([part.flatten() for part in parts])
        pooled: list[Tensor] = []
        flat: list[Tensor] = []
        for feature, part in enumerate(parts):
            if self.poolings[feature] == "sequence":
                flat.append(part.flatten())
            else:
                pooled.append(part)
        if len(pooled) > 0:
            flat.insert(0, torch.cat(pooled, 1).flatten())
        return torch.cat(flat)

    def _parts(
        self, ids: Tensor, offsets: Tensor, weights: Tensor | None, sizes: list[int] | None
    ) -> list[Tensor]:
        """Returns each feature's part of the output."""
        label, features = self.label, len(self.poolings)
        ids = checks.as_vector(label, "ids", checks.as_indices(label, "ids", ids))
        offsets = checks.as_vector(label, "offsets", checks.as_indices(label, "offsets", offsets))
        if sizes is None:
            if self.has_sequences:
                raise ArgumentError(f"{label}: sequences need a batch size for each feature")
            shared = (offsets.size(0) - 1) // features
            if not torch.jit.is_scripting():  # type: ignore[attr-defined]
                shared = _as_unknown(shared, offsets)
            sizes = [shared for _ in range(features)]
        elif len(sizes) != features:
            raise ArgumentError(f"{label}: there are {len(sizes)} sizes for {features} features")
        first_bags = [0]
        for size in sizes:
            if not checks.is_recorded() and size < 0:
                raise ArgumentError(f"{label}: a batch size is {size}, but must not be negative")
            first_bags.append(first_bags[-1] + size)
        offsets = checks.counted(label, "offsets", offsets.size(0), first_bags[-1] + 1, offsets)
        if weights is not None:
            if not self.takes_weights:
                raise ArgumentError(f"{label}: sample weights need the pooling 'sum' or 'mean'")
            ids, weights = checks.shaped_alike(label, weights, ids), weights.float()
        offsets = checks.ordered(label, offsets, ids.size(0))

        parts = [ids for _ in range(features)]  # each is replaced
        for index, table in enumerate(self.tables):
            for feature, pooling in enumerate(self.poolings):
                if self.feature_tables[feature] == index:
                    own = offsets.narrow(0, first_bags[feature], sizes[feature] + 1)
                    if pooling == "sequence":
                        is_long = own[1:] - own[:-1] > 1
                        own = checks.without(
                            label, "a sequence's bag has several ids", is_long, own
                        )
                    own_ids, own, scales = in_bags(ids, own, weights)
                    if pooling == "none":
                        parts[feature] = table.forward(own_ids)
                    else:
                        parts[feature] = table.pool(own_ids, own, scales, pooling)
        return [part.to(self._dtype()) for part in parts]

    def _row_for_each_id(self, parts: list[Tensor], ids: Tensor, offsets: Tensor) -> Tensor:
        """Narrow tables, and the ids that are in no bag, are filled up with zeros."""
        width = self.output_width
        wide = [torch.constant_pad_nd(part, [0, width - part.size(1)]) for part in parts]
        rows = torch.cat([parts[0].new_zeros([1, width])] + wide)
        places = torch.arange(ids.size(0), device=ids.device)
        is_outside = (places < offsets[:1]) | (places >= offsets[-1:])
        return rows.index_select(0, (places - offsets[:1] + 1).masked_fill(is_outside, 0))


def _as_unknown(size: Any, like: Tensor) -> Any:
    """Hides a size from torch.export, whose program would otherwise refuse a batch of one."""
    is_symbolic = isinstance(size, torch.SymInt) and _torch_private.is_exporting()
    return like.new_full([], size).item() if is_symbolic and not checks.is_for_onnx() else size


def views_of(layout: Layout, weight: Tensor) -> list[Table]:
    """Returns tables over a flat weight, for use while a module of ours is exported to ONNX."""
    flat, skips = weight.flatten(), layout.bad_ids != "fail"
    return [
        FloatTable(spec, skips, layout.weights.view(flat, index))
        for index, spec in enumerate(layout.tables)
    ]


def look_up(layout: Layout, weight: Tensor, batch: Batch, dtype: torch.dtype) -> Tensor:
    """Does the kernels' lookup with torch's operators, for ONNX."""
    module = Tables(layout, views_of(layout, weight), dtype)
    sizes = None if batch.sizes is None else [*batch.sizes]
    if batch.starts is None:
        return module._look_up(*batch[:3], sizes)
    placed = zip(batch.starts, module._parts(*batch[:3], sizes), strict=True)
    return torch.cat([part.flatten() for _, part in sorted(placed, key=lambda pair: pair[0])])
