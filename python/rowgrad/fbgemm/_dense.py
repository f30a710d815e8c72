"""FBGEMM's module without an optimizer."""

from collections.abc import Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from .._autograd import _lookup
from .._devices import allocate
from .._kernels import Batch
from . import _batches, _checkpoint, _options
from ._enums import EmbeddingLocation, PoolingMode, SparseType
from ._tables import FbgemmModule


class DenseTableBatchedEmbeddingBagsCodegen(FbgemmModule):
    """Tables without an optimizer, which get an ordinary dense gradient.

    The arguments and the state dict are those of FBGEMM's module of this name, so checkpoints pass
    both ways. An id outside its table always raises. The arguments that are not listed here are
    those of :class:`SplitTableBatchedEmbeddingBagsCodegen`.

    Args:
        embedding_specs: The ``(rows, width)`` of each table.
        use_cpu: Puts the tables on the CPU. Otherwise they are on the current GPU.
        use_mtia: Must be ``False``.

    Attributes:
        weights: The flat parameter that holds all the tables.
        weights_physical_offsets: Where each table starts in ``weights``, and where the last ends.
        total_D: The sum of the features' widths, which is the width of a pooled output.
        max_D: The width of the widest table.
        output_dtype: The torch dtype of the output.
        embedding_specs: The constructor's argument of that name.
        pooling_mode: The constructor's argument of that name.
        use_cpu: The constructor's argument of that name.
    """

    def __init__(
        self,
        embedding_specs: Sequence[tuple[int, int]],
        feature_table_map: Sequence[int] | None = None,
        weights_precision: Enum = SparseType.FP32,
        pooling_mode: Enum = PoolingMode.SUM,
        use_cpu: bool = False,
        output_dtype: Enum = SparseType.FP32,
        use_mtia: bool = False,
    ) -> None:
        super().__init__()
        _options.refuse(use_mtia=use_mtia)
        self._layout = _options.layout_of(embedding_specs, feature_table_map, pooling_mode)
        self.output_dtype = _options.dtype_of("output_dtype", output_dtype)
        dtype = _options.dtype_of("weights_precision", weights_precision)
        location = EmbeddingLocation.HOST if use_cpu else EmbeddingLocation.DEVICE
        device, parts = _options.default_device(location), self._layout.weights
        self.weights = torch.nn.Parameter(allocate([parts.size], dtype, device))

        self.embedding_specs = list(embedding_specs)
        self.pooling_mode, self.use_cpu = pooling_mode, use_cpu
        self._precisions = _options.precisions_like(weights_precision)
        self.weights_physical_offsets = [*parts.offsets, parts.size]
        self.total_D = sum(self._layout.feature_widths)
        self.max_D = max(table.width for table in self._layout.tables)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws the tables from the standard normal distribution, as FBGEMM does."""
        self.weights.detach().normal_()

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: _batches.RankSizes | None = None,
    ) -> Tensor:
        """Looks up a batch, as :meth:`SplitTableBatchedEmbeddingBagsCodegen.forward` does."""
        by_rank = batch_size_per_feature_per_rank
        output = self._look_up_by_feature(
            indices, offsets, per_sample_weights, feature_requires_grad, by_rank
        )
        return output if by_rank is None else _batches.by_rank(self._layout, output, by_rank)

    @property
    def weights_precision(self) -> Enum:
        """The tables' present dtype, as a member of the enum that the constructor was given."""
        return _options.precision_of(self.weights.dtype, self._precisions)

    def _lookup(self, batch: Batch, dtype: torch.dtype | None) -> Tensor:
        return _lookup.lookup(
            self._layout.spelling, self.weights, batch, dtype or self.weights.dtype
        )

    def _table_view(self, index: int) -> Tensor:
        return self._layout.weights.view(self.weights.detach(), index)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key, tensor in _checkpoint.dense_shapes(self._layout).items():
            destination[prefix + key] = tensor

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *more: Any) -> None:
        shapes = _checkpoint.dense_shapes(self._layout)
        _checkpoint.take_shapes(state_dict, prefix, self._layout, shapes)
        super()._load_from_state_dict(state_dict, prefix, *more)
