"""The module, with FBGEMM's arguments and members."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from .. import _kernels
from .._errors import ArgumentError
from .._optimizer import Optimizer
from ..nn._flat_tables import FlatTables
from . import _batches, _checkpoint, _options
from ._enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    EmbeddingLocation,
    OptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
    pick,
)


class SplitTableBatchedEmbeddingBagsCodegen(FlatTables):
    """Tables that are updated during backward, described as for FBGEMM's module of this name.

    The enums may be FBGEMM's or those of rowgrad.fbgemm. docs/fbgemm.md lists the options that are
    refused, those that have no effect, and where the behaviour differs.
    """

    optimizer: Optimizer

    def __init__(
        self,
        embedding_specs: Sequence[_options.Spec],
        feature_table_map: Sequence[int] | None = None,
        cache_algorithm: Enum = CacheAlgorithm.LRU,
        cache_load_factor: float = 0.2,
        cache_sets: int = 0,
        cache_reserved_memory: float = 0.0,
        cache_precision: Enum | None = None,
        weights_precision: Enum = SparseType.FP32,
        output_dtype: Enum = SparseType.FP32,
        enforce_hbm: bool = False,
        optimizer: Enum = OptimType.EXACT_SGD,
        record_cache_metrics: Sequence[bool] | None = None,
        gather_uvm_cache_stats: bool | None = False,
        stochastic_rounding: bool = True,
        gradient_clipping: bool = False,
        max_gradient: float = 1.0,
        max_norm: float = 0.0,
        learning_rate: float = 0.01,
        eps: float = 1e-8,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        weight_decay_mode: Enum = WeightDecayMode.NONE,
        ar_alpha: float = 0.0,
        ema_beta: float = 0.99,
        min_shrinkage: float = 0.1,
        eta: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        ensemble_mode: object = None,
        emainplace_mode: object = None,
        counter_based_regularization: object = None,
        cowclip_regularization: object = None,
        pooling_mode: Enum = PoolingMode.SUM,
        device: str | int | torch.device | None = None,
        bounds_check_mode: Enum = BoundsCheckMode.WARNING,
        uvm_non_rowwise_momentum: bool = False,
        use_experimental_tbe: bool = False,
        prefetch_pipeline: bool = False,
        stats_reporter_config: object = None,
        table_names: Sequence[str] | None = None,
        optimizer_state_dtypes: Mapping[str, Enum] | None = None,
        multipass_prefetch_config: object = None,
        global_weight_decay: object = None,
        uvm_host_mapped: bool = False,
        extra_optimizer_config: object = None,
        tbe_input_multiplexer_config: object = None,
        embedding_table_index_type: torch.dtype = torch.int64,
        embedding_table_offset_type: torch.dtype = torch.int64,
        embedding_shard_info: Sequence[tuple[int, int, int, int]] | None = None,
        enable_raw_embedding_streaming: bool = False,
        res_params: object = None,
        is_qr_tbe: bool = False,
        preallocated_host_buffers: Mapping[str, Tensor] | None = None,
        *,
        ftrl_l1_reg: float = 0.0,
        ftrl_l2_reg: float = 0.0,
        ftrl_beta: float = 0.0,
    ) -> None:
        location = _options.common_location(embedding_specs)
        settings = {
            "lr": float(learning_rate),
            "eps": eps,
            "betas": (beta1, beta2),
            "weight_decay": weight_decay,
            "max_norm": max_norm,
            "momentum": momentum,
            "trust": eta,
            "l1": ftrl_l1_reg,
            "l2": ftrl_l2_reg,
            "beta": ftrl_beta,
            "max_gradient": max_gradient if gradient_clipping else None,
            "stochastic_rounding": stochastic_rounding,
        }
        make_optimizer = _options.optimizer_maker(optimizer, weight_decay_mode, settings)
        _options.refuse(
            record_cache_metrics=any(record_cache_metrics or ()),
            gather_uvm_cache_stats=gather_uvm_cache_stats,
            ensemble_mode=ensemble_mode,
            emainplace_mode=emainplace_mode,
            counter_based_regularization=counter_based_regularization,
            cowclip_regularization=cowclip_regularization,
            uvm_non_rowwise_momentum=uvm_non_rowwise_momentum,
            stats_reporter_config=stats_reporter_config,
            global_weight_decay=global_weight_decay,
            tbe_input_multiplexer_config=tbe_input_multiplexer_config,
            enable_raw_embedding_streaming=enable_raw_embedding_streaming,
            preallocated_host_buffers=preallocated_host_buffers or None,
        )
        for name, flag in (vars(extra_optimizer_config) if extra_optimizer_config else {}).items():
            _options.refuse(**{f"extra_optimizer_config.{name}": flag})
        for name, precision in (optimizer_state_dtypes or {}).items():
            pick(f"optimizer_state_dtypes['{name}']", precision, [SparseType.FP32])
        dtype = _options.dtype_of("weights_precision", weights_precision)
        result_dtype = _options.dtype_of("output_dtype", output_dtype)
        bounds = _options.bounds_mode(bounds_check_mode)
        given = range(len(embedding_specs)) if feature_table_map is None else feature_table_map
        feature_tables = [int(table) for table in given]
        layout = _options.describe(
            embedding_specs,
            feature_tables,
            pooling_mode,
            table_names,
            embedding_shard_info,
            bounds,
        )
        device = _options.default_device(location) if device is None else torch.device(device)
        super().__init__(layout, make_optimizer, device, dtype)

        # These keep the caller's own enums, which it may compare with others of its own.
        self.embedding_specs = list(embedding_specs)
        self.pooling_mode = pooling_mode
        is_enum = isinstance(weights_precision, Enum)
        self._precisions = type(weights_precision) if is_enum else SparseType
        self.feature_table_map = feature_tables
        self.table_names = table_names
        self.output_dtype = result_dtype
        self.weights_physical_offsets = [*layout.weights.offsets]
        self.weights_physical_placements = [spec[2] for spec in embedding_specs]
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

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *more: Any) -> None:
        if _checkpoint.is_fbgemms(state_dict, prefix):
            kind, names = self.optimizer._kind, self.optimizer._state_names
            found = _checkpoint.take(state_dict, prefix, self._layout, kind, names)
            device = found["weight"].device
            # What FBGEMM does not save stays as it is. It saves the step where the update reads it.
            kept = self._extra_entries()
            kept["gradient_norm"] = torch.zeros(1, dtype=torch.float32, device=device)
            if "betas" not in self.optimizer.param_groups[0]:
                step = self._state()["step"]
                kept["step"] = torch.zeros_like(step, device=device) if step.is_meta else step
            state_dict.update({prefix + key: value for key, value in {**kept, **found}.items()})
        super()._load_from_state_dict(state_dict, prefix, *more)
