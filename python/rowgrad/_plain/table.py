"""One table, and its pooling."""

import torch
from torch import Tensor
from torch.nn import functional

from .._layout import TableSpec
from . import checks


class Table(torch.nn.Module):
    """A subclass stores the rows. Ids and offsets are int64, and sample weights float32."""

    def __init__(self, spec: TableSpec, skips_bad_ids: bool) -> None:
        super().__init__()
        self.name, self.rows, self.width = spec.name, spec.rows, spec.width
        self.padding_id = -1 if spec.padding_id is None else spec.padding_id
        self.skips_bad_ids = skips_bad_ids

    def values(self) -> Tensor:
        """Returns all the rows."""
        raise NotImplementedError

    def row_dtype(self) -> torch.dtype:
        raise NotImplementedError

    def read(self, ids: Tensor) -> Tensor:
        """The rows of a vector of ids, which are not negative."""
        raise NotImplementedError

    def sum_bags(self, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        """Sums each bag in float32. The offsets go from 0 to the number of ids."""
        raise NotImplementedError

    def forward(self, ids: Tensor) -> Tensor:
        """A row for each of a vector of ids."""
        if not self.skips_bad_ids:
            return self.read(checks.in_table(self.name, ids, self.rows))
        if self.rows == 0:
            return ids.new_zeros([ids.size(0), self.width], dtype=self.row_dtype())
        nearest = ids.clamp(0, self.rows - 1)
        return self.read(nearest).masked_fill((nearest != ids).unsqueeze(1), 0)

    def rows_like(self, ids: Tensor) -> Tensor:
        """Returns a row for each of the ids, which may have any shape."""
        return self.forward(ids.flatten()).reshape(list(ids.shape) + [self.width])

    def pool(self, ids: Tensor, offsets: Tensor, weights: Tensor | None, pooling: str) -> Tensor:
        """A float32 row for each bag. The offsets go from 0 to the number of ids."""
        if not self.skips_bad_ids:
            ids = checks.in_table(self.name, ids, self.rows)
        drops_padding = self.padding_id >= 0 and pooling != "sequence"
        if drops_padding or self.skips_bad_ids:
            is_kept = self._is_kept(ids, drops_padding)
            # A weight of 0 would not do: a row that is left out may hold an infinity.
            kept = is_kept.nonzero().squeeze(1)
            before = torch.cat([offsets.new_zeros([1]), is_kept.long().cumsum(0)])
            ids, offsets = ids.index_select(0, kept), before.index_select(0, offsets)
            weights = None if weights is None else weights.index_select(0, kept)
        if pooling == "max":
            is_empty = (offsets[1:] == offsets[:-1]).unsqueeze(1)
            return _greatest(self.read(ids).float(), offsets).masked_fill(is_empty, 0)
        sums = self.sum_bags(ids, offsets, weights)
        return _means(sums, offsets[1:] - offsets[:-1]) if pooling == "mean" else sums

    def pool_even(self, ids: Tensor, weights: Tensor | None, pooling: str) -> Tensor:
        """Pools a matrix of ids that has a bag in each row."""
        bags, length = ids.size(0), ids.size(1)
        if pooling == "max" or not (checks.is_compiling() or checks.is_for_onnx()):
            offsets = torch.arange(bags + 1, device=ids.device) * length
            weights = None if weights is None else weights.flatten()
            return self.pool(ids.flatten(), offsets, weights, pooling)
        # No size depends on the data here, and nothing is scattered.
        rows = self.forward(ids.flatten()).float().reshape([bags, length, self.width])
        if weights is not None:
            rows = rows * weights.unsqueeze(2)
        is_kept = self._is_kept(ids, self.padding_id >= 0)
        if self.padding_id >= 0 or self.skips_bad_ids:
            rows = rows.masked_fill(~is_kept.unsqueeze(2), 0)
        return _means(rows.sum(1), is_kept.long().sum(1)) if pooling == "mean" else rows.sum(1)

    def _is_kept(self, ids: Tensor, drops_padding: bool) -> Tensor:
        """Whether each id counts in its bag. A bad id that is not skipped does, so it raises."""
        is_kept = (
            ids != self.padding_id if drops_padding else torch.ones_like(ids, dtype=torch.bool)
        )
        return is_kept & (ids >= 0) & (ids < self.rows) if self.skips_bad_ids else is_kept

    def extra_repr(self) -> str:
        return f"{self.name}={self.rows}x{self.width}"


class FloatTable(Table):
    def __init__(self, spec: TableSpec, skips_bad_ids: bool, weight: Tensor) -> None:
        super().__init__(spec, skips_bad_ids)
        self.weight = weight

    def values(self) -> Tensor:
        return self.weight

    def row_dtype(self) -> torch.dtype:
        return self.weight.dtype

    def read(self, ids: Tensor) -> Tensor:
        return self.weight.index_select(0, ids)

    def sum_bags(self, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        # Torch's operator rounds a sum to the table's dtype, and in ONNX it is a loop over bags.
        if self.weight.dtype != torch.float32 or checks.is_for_onnx():
            return sum_rows(self.read(ids).float(), offsets, weights)
        return functional.embedding_bag(
            ids,
            self.weight,
            offsets,
            mode="sum",
            per_sample_weights=weights,
            include_last_offset=True,
        )


def in_bags(
    ids: Tensor, offsets: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Drops the ids outside the offsets. It gathers, since a slice would need Python numbers."""
    count = offsets[-1] - offsets[0]
    places = torch.arange(count, device=offsets.device) + offsets[:1]  # type: ignore[call-overload]
    weights = None if weights is None else weights.index_select(0, places)
    return ids.index_select(0, places), offsets - offsets[:1], weights


def _means(sums: Tensor, lengths: Tensor) -> Tensor:
    return sums * lengths.clamp(min=1).float().reciprocal().unsqueeze(1)


def sum_rows(rows: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
    if weights is not None:
        rows = rows * weights.unsqueeze(1)
    zeros = rows.new_zeros([offsets.size(0) - 1, rows.size(1)])
    return zeros.scatter_add(0, _bag_of_each(rows, offsets), rows)


def _greatest(rows: Tensor, offsets: Tensor) -> Tensor:
    lowest = rows.new_full([offsets.size(0) - 1, rows.size(1)], -float("inf"))
    greatest = lowest.scatter_reduce(0, _bag_of_each(rows, offsets), rows, "amax")
    if checks.is_for_onnx():  # its maximum may pass over a NaN
        return greatest + sum_rows(rows.masked_fill(~rows.isnan(), 0), offsets, None)
    return greatest


def _bag_of_each(rows: Tensor, offsets: Tensor) -> Tensor:
    """Shaped like the rows. A row's bag is the number of bags that end at or before it."""
    ends = offsets[1:]
    ending = offsets.new_zeros([rows.size(0) + 1]).scatter_add(0, ends, torch.ones_like(ends))
    return (ending.cumsum(0).narrow(0, 0, rows.size(0))).unsqueeze(1).expand_as(rows)
