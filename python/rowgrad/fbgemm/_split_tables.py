"""Flat tables with the members of FBGEMM's, which its users and TorchRec both call."""

from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from .. import _kernels
from .._errors import ArgumentError
from .._layout import Layout
from .._optimizer import Optimizer
from ..nn._flat_tables import FlatTables
from . import _batches, _options
from ._enums import EmbeddingLocation, SparseType


class SplitTables(FlatTables):
    """`layout` and `make_optimizer` are what _options makes of `options`."""

    def __init__(
        self,
        options: _options.Options,
        layout: Layout,
        make_optimizer: Callable[[list[Tensor]], Optimizer] | None,
    ) -> None:
        specs, precision, device = (
            options.embedding_specs,
            options.weights_precision,
            options.device,
        )
        location = _options.common_location(specs)
        dtype = _options.dtype_of("weights_precision", precision)
        output_dtype = _options.dtype_of("output_dtype", options.output_dtype)
        device = _options.default_device(location) if device is None else torch.device(device)
        super().__init__(layout, make_optimizer, device, dtype)

        # These keep the caller's own enums, which it may compare with others of its own.
        self.embedding_specs = list(specs)
        self.pooling_mode = options.pooling_mode
        self._precisions = type(precision) if isinstance(precision, Enum) else SparseType
        self.feature_table_map = [feature.table for feature in layout.features]
        self.table_names = options.table_names
        self.output_dtype = output_dtype
        self.weights_physical_offsets = [*layout.weights.offsets]
        self.weights_physical_placements = [spec[2] for spec in specs]
        self._location = location
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Clears the tables and the optimizer's state. FBGEMM's tables start at zero too."""
        for tensor in (self.weight, self.gradient_norm, *self._state().values()):
            tensor.detach().zero_()

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: _batches.RankSizes | None = None,
        total_unique_indices: int | None = None,
        hash_zch_identities: Tensor | None = None,
        hash_zch_runtime_meta: Tensor | None = None,
        vbe_output: Tensor | None = None,
        vbe_output_offsets: Tensor | None = None,
    ) -> Tensor:
        """Returns a row for each sample with the features side by side, or else one for each id.

        With `batch_size_per_feature_per_rank` it is flat: by rank, then feature, then sample. Or
        each such block is written into `vbe_output` at `vbe_output_offsets[rank, feature]`, and
        that tensor is returned.
        """
        _options.refuse(
            hash_zch_identities=hash_zch_identities, hash_zch_runtime_meta=hash_zch_runtime_meta
        )
        layout, by_rank = self._layout, batch_size_per_feature_per_rank
        if vbe_output is not None or vbe_output_offsets is not None:
            if vbe_output is None or vbe_output_offsets is None or by_rank is None:
                raise ArgumentError(
                    f"{layout.label}: vbe_output and vbe_output_offsets need each other, and "
                    "batch_size_per_feature_per_rank"
                )
        sizes = None if by_rank is None else _batches.feature_sizes(layout, by_rank, offsets)
        weights = None if layout.unpooled else per_sample_weights
        if weights is not None and feature_requires_grad is not None:
            weights = _batches.mask_gradient(layout, weights, feature_requires_grad, offsets, sizes)
        batch = _kernels.Batch(indices, offsets, weights, None, sizes)
        output = self._lookup(batch, self.output_dtype)
        if by_rank is None:
            return output
        if vbe_output is None or vbe_output_offsets is None:
            return _batches.by_rank(layout, output, by_rank)
        return _batches.write_into(layout, output, by_rank, vbe_output, vbe_output_offsets)

    @property
    def weights_precision(self) -> Enum:
        names = {dtype: member.name for member, dtype in _options.DTYPES.items()}
        return self._precisions[names[self.weight.dtype]]

    @property
    def weights_host(self) -> Tensor:
        """All tables in one flat tensor if their location is HOST, and otherwise empty."""
        return self._weights_in(EmbeddingLocation.HOST)

    @property
    def weights_dev(self) -> Tensor:
        """The same for DEVICE."""
        return self._weights_in(EmbeddingLocation.DEVICE)

    def _weights_in(self, location: EmbeddingLocation) -> Tensor:
        return self.weight.detach() if location is self._location else self.weight.new_empty(0)

    def split_embedding_weights(self) -> list[Tensor]:
        """Detached views, through which the tables can be written."""
        return [self._table_view(index) for index in range(len(self.embedding_specs))]

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        for table in self.split_embedding_weights():
            table.uniform_(min_val, max_val)

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        """Live views for each table, or an empty list for SGD."""
        states = map(self._state_views, range(len(self.embedding_specs)))
        return [state for state in states if state]

    def split_optimizer_states(self) -> list[list[Tensor]]:
        return [list(state.values()) for state in self.get_optimizer_state()]

    def flush(self) -> None:
        """There is no cache. This waits for a GPU, and reports the bad data that it has met."""
        self._tables().flush()

    def reset_cache_states(self) -> None:
        """There is no cache."""

    def prefetch(self, *_: object, **__: object) -> None:
        """There is no cache."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The gate belongs to the process, not to the pickle.
        layout = state["_layout"].replace(hip_backward=_options.hip_backward())
        super().__setstate__({**state, "_layout": layout})


class FusedTables(SplitTables):
    """With an optimizer, which updates them during backward."""

    optimizer: Optimizer

    def __init__(self, options: _options.Options, layout: Layout) -> None:
        _options.refuse_lacking(options)
        super().__init__(options, layout, _options.optimizer_maker(options))

    def get_learning_rate(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    def set_learning_rate(self, lr: float) -> None:
        if lr != self.get_learning_rate():  # TorchRec sets it twice in every step
            self.update_hyper_parameters({"lr": lr})

    def update_hyper_parameters(self, params_dict: Mapping[str, float]) -> None:
        """Sets all of them or none. As in FBGEMM, those that the optimizer lacks have no effect."""
        known = ("lr", "eps", "beta1", "beta2", "weight_decay", "lower_bound")
        for name in params_dict:
            if name not in known:
                raise ArgumentError(f"the hyper-parameter '{name}' is not one of {known}")
        group = self.optimizer.param_groups[0]
        values = {name: float(value) for name, value in params_dict.items()}
        changes: dict[str, Any] = {name: values[name] for name in values if name in group}
        if "betas" in group:
            beta1, beta2 = group["betas"]
            changes["betas"] = values.get("beta1", beta1), values.get("beta2", beta2)
        self.optimizer._validate({**group, **changes})
        group.update(changes)

    def set_optimizer_step(self, step: int) -> None:
        """Sets the number of steps taken so far."""
        if step < 0:
            raise ArgumentError(f"the step is {step}, but must not be negative")
        self._state()["step"].fill_(step)
