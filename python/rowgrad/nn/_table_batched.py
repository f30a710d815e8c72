"""Many tables in one call."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _kernels
from .._errors import ArgumentError
from .._layout import FeatureSpec, Layout, TableSpec, no_such_table
from .._optimizer import Optimizer
from ._flat_tables import FlatTables

_POOLINGS = ("sum", "mean", "max", "none")
# Each table starts on a cache line. Checkpoints depend on this.
_ALIGNMENT = 32


class Table(NamedTuple):
    rows: int
    width: int
    padding_idx: int | None = None  # left out of bags and means, and never trained
    frozen: bool = False  # never trained, and has no optimizer state


class TableBatchedEmbedding(FlatTables):
    """Named tables of any widths, looked up in one call.

    Args:
        tables: for each name a Table, or just (rows, width).
        features: for each column of bags the name of its table, or (name, pooling). By default
            each table has one. Features may share a table.
        pooling: "sum", "mean" or "max"; or "none" for all features, which gives a row for each id.
        optimizer: a class from rowgrad.optim, with its `settings`. The tables are then updated
            once in each backward pass, and `self.optimizer` takes a scheduler. Without one, give
            the module's parameters to an optimizer as usual: one from rowgrad.optim steps straight
            from the ids and the output's gradient, and any other gets a dense gradient.
        output_dtype: by default that of the tables.
        bad_ids: "fail", or "skip" to leave out the ids that are outside their table.
    """

    def __init__(
        self,
        tables: Mapping[str, Table | tuple[int, int]],
        features: Sequence[str | tuple[str, str]] | None = None,
        *,
        pooling: str = "sum",
        optimizer: Callable[..., Optimizer] | None = None,
        output_dtype: torch.dtype | None = None,
        bad_ids: str = "fail",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **settings: Any,
    ) -> None:
        if optimizer is None and settings:
            raise TypeError(f"got {', '.join(settings)}, but no optimizer to take that")
        if bad_ids not in ("fail", "skip"):
            raise ArgumentError(f"bad_ids is '{bad_ids}', but must be 'fail' or 'skip'")
        for given in (dtype, output_dtype):
            if given is not None and given not in _kernels.DTYPES:
                raise ArgumentError(f"a dtype is {given}, but must be float32, float16 or bfloat16")
        layout = _describe(tables, tables if features is None else features, pooling, bad_ids)
        make = None if optimizer is None else lambda params: optimizer(params, **settings)
        super().__init__(layout, make, device, dtype)
        self.output_dtype = output_dtype
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws each table uniformly within ±1/√rows, and clears the optimizer's state."""
        views = [self._table_view(index) for index in range(len(self._layout.tables))]
        for tensor in (self.weight, self.gradient_norm, *self._state().values()):
            tensor.detach().zero_()
        for table, view in zip(self._layout.tables, views, strict=True):
            bound = 1 / math.sqrt(max(table.rows, 1))
            view.uniform_(-bound, bound)
            if table.padding_id is not None:
                view[table.padding_id] = 0

    def forward(
        self,
        ids: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        batch_sizes: Sequence[int] | None = None,
    ) -> Tensor:
        """Bags go by feature, then sample; bag k is ids[offsets[k]:offsets[k + 1]].

        Returns a row for each sample, with the features side by side. With a batch size for each
        feature, it is flat instead: a block of size × width values for each in turn. Without
        pooling it has a row for each id, as wide as the widest table.
        """
        batch = _kernels.Batch(ids, offsets, per_sample_weights, None, batch_sizes)
        return self._lookup(batch, self.output_dtype)


def _describe(
    tables: Mapping[str, Table | tuple[int, int]],
    features: Mapping[str, Any] | Sequence[str | tuple[str, str]],
    pooling: str,
    bad_ids: str,
) -> Layout:
    specs = []
    for name, given in tables.items():
        rows, width, padding, frozen = Table(*given)
        if padding is not None and -rows <= padding < 0:
            padding += rows
        padding = None if padding is None else int(padding)
        specs.append(TableSpec(str(name), int(rows), int(width), padding, bool(frozen)))
    indices = {spec.name: index for index, spec in enumerate(specs)}
    pairs = []
    for feature in features:
        name, mode = (feature, pooling) if isinstance(feature, str) else feature
        if mode not in _POOLINGS:
            raise ArgumentError(f"the pooling is '{mode}', but must be one of {_POOLINGS}")
        if name not in indices:
            raise no_such_table(name, [*indices])
        pairs.append(FeatureSpec(indices[name], mode))
    if not pairs:
        raise ArgumentError("there must be at least one table and one feature")
    return Layout(specs, pairs, _ALIGNMENT, bad_ids)
