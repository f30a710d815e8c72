"""What FBGEMM's two modules share: the call, and the views of the tables."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from .._errors import ArgumentError
from .._kernels import Batch
from .._layout import Layout
from . import _batches, _options


class FbgemmModule(torch.nn.Module):
    """A subclass holds the weights, and gives `_lookup` and `_table_view`."""

    _layout: Layout
    output_dtype: torch.dtype

    def _lookup(self, batch: Batch, dtype: torch.dtype | None) -> Tensor:
        raise NotImplementedError

    def _table_view(self, index: int) -> Tensor:
        raise NotImplementedError

    def _look_up_by_feature(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None,
        feature_requires_grad: Tensor | None,
        by_rank: _batches.RankSizes | None,
    ) -> Tensor:
        layout = self._layout
        sizes = None if by_rank is None else _batches.feature_sizes(layout, by_rank, offsets)
        weights = None if layout.unpooled else per_sample_weights
        if weights is not None and feature_requires_grad is not None:
            weights = _batches.mask_gradient(layout, weights, feature_requires_grad, offsets, sizes)
        return self._lookup(Batch(indices, offsets, weights, None, sizes), self.output_dtype)

    def split_embedding_weights(self) -> list[Tensor]:
        """Returns a detached view of each table, through which its rows can be read and written."""
        return [self._table_view(index) for index in range(len(self._layout.tables))]

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        """Fills every table with uniform random values from ``min_val`` to ``max_val``."""
        for table in self.split_embedding_weights():
            table.uniform_(min_val, max_val)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The gate belongs to the process, not to the pickle.
        layout = state["_layout"].replace(hip_backward=_options.hip_backward())
        super().__setstate__({**state, "_layout": layout})  # type: ignore[no-untyped-call]

    def __prepare_scriptable__(self) -> NoReturn:
        raise ArgumentError(
            f"{type(self).__name__} cannot be scripted; for inference, script the result of "
            "rowgrad.nn.to_torch(model), and for training use torch.compile"
        )
