"""The module, with FBGEMM's arguments and checkpoints."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from ..nn import _state_dict
from . import _caches, _checkpoint, _options
from ._enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    OptimType,
    PoolingMode,
    SparseType,
    WeightDecayMode,
)
from ._split_tables import FusedTables


class SplitTableBatchedEmbeddingBagsCodegen(FusedTables):
    """Tables that update themselves in the backward pass, as FBGEMM's module of this name does.

    The tables start at zero. ``load_state_dict`` also takes FBGEMM's state dicts, but
    ``state_dict`` is in rowgrad's own format. As in FBGEMM, an optimizer ignores the settings that
    it lacks.

    These arguments are accepted and have no effect: ``cache_reserved_memory``, ``cache_precision``,
    ``enforce_hbm``, ``use_experimental_tbe``, ``prefetch_pipeline``, ``multipass_prefetch_config``,
    ``uvm_host_mapped``, ``embedding_table_index_type``, ``embedding_table_offset_type``,
    ``res_params``, ``is_qr_tbe``, ``ar_alpha``, ``ema_beta`` and ``min_shrinkage``.

    These are refused if they are set: ``gather_uvm_cache_stats``, ``ensemble_mode``,
    ``emainplace_mode``, ``counter_based_regularization``, ``cowclip_regularization``,
    ``uvm_non_rowwise_momentum``, ``stats_reporter_config``, ``global_weight_decay``,
    ``tbe_input_multiplexer_config``, ``enable_raw_embedding_streaming`` and
    ``preallocated_host_buffers``.

    Args:
        embedding_specs: For each table its rows, its width, its :class:`EmbeddingLocation` and its
            :class:`ComputeDevice`.
        feature_table_map: The index of the table that each feature reads. By default each table has
            one feature.
        cache_algorithm: The :class:`CacheAlgorithm` of ``MANAGED_CACHING`` tables.
        cache_load_factor: The fraction of such a table's rows that its cache holds at first.
        cache_sets: If it is above zero, the caches together hold 32 times this many rows instead.
        weights_precision: The :class:`SparseType` of the tables.
        output_dtype: The :class:`SparseType` of the output.
        optimizer: The :class:`EmbOptimType` that updates the tables.
        record_cache_metrics: If any of its flags is set, :meth:`get_cache_miss_counter` counts, and
            each call waits for a GPU.
        stochastic_rounding: Rounds 16-bit tables stochastically, with ``torch.initial_seed()`` as
            the seed.
        gradient_clipping: Clamps each element of the output's gradient to ``max_gradient``.
        max_gradient: The magnitude for ``gradient_clipping``.
        max_norm: The longest that row-wise Adagrad lets an updated row be, or 0 for no limit.
        learning_rate: The learning rate.
        eps: The term that keeps Adagrad, Adam and LAMB from dividing by zero.
        momentum: The momentum of LARS.
        weight_decay: The strength of weight decay, for row-wise Adagrad, Adam, LAMB and LARS.
        weight_decay_mode: The :class:`WeightDecayMode` of row-wise Adagrad.
        eta: The ``trust`` of LARS.
        beta1: The decay of the first moment, for Adam and LAMB.
        beta2: The decay of the second moment, for Adam and LAMB.
        pooling_mode: The :class:`PoolingMode` of all the features.
        device: The module's device. By default it follows from the tables' locations.
        bounds_check_mode: The :class:`BoundsCheckMode`. The environment variable
            ``FBGEMM_TBE_BOUNDS_CHECK_MODE`` overrides it.
        table_names: A name for each table, which errors and :meth:`table` use. By default a table's
            name is its index, as a string.
        optimizer_state_dtypes: May name only ``FP32``.
        extra_optimizer_config: An object whose ``use_rowwise_bias_correction`` turns on that
            setting of Adam. Its other flags must be off.
        embedding_shard_info: For each table that is a shard, the whole table's rows and width and
            the shard's first row and column, so that it rounds as the whole table would.
        ftrl_l1_reg: The ``l1`` of FTRL.
        ftrl_l2_reg: The ``l2`` of FTRL.
        ftrl_beta: The ``beta`` of FTRL.

    Attributes:
        weight: The flat parameter that holds all the tables on the device.
        gradient_norm: As for :class:`rowgrad.nn.TableBatchedEmbedding`.
        optimizer: The optimizer from :mod:`rowgrad.optim`, which a scheduler can take. FBGEMM has
            an enum here.
        output_dtype: The torch dtype of the output. FBGEMM has an integer here.
        feature_table_map: The index of the table that each feature reads.
        weights_physical_offsets: Where each table starts in :attr:`weights_host`,
            :attr:`weights_dev` or :attr:`weights_uvm`, whichever holds it.
        weights_physical_placements: The location of each table.
        embedding_specs: The constructor's argument of that name.
        cache_algorithm: The constructor's argument of that name.
        pooling_mode: The constructor's argument of that name.
        prefetch_pipeline: The constructor's argument of that name.
        table_names: The constructor's argument of that name.

    Raises:
        ArgumentError: An argument is wrong, or asks for something that rowgrad lacks.
    """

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
        options = _options.Options(**locals())
        super().__init__(options, _caches.with_caches(_options.describe(options), options))

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *more: Any) -> None:
        if _checkpoint.is_fbgemms(state_dict, prefix):
            kind, names = self.optimizer._kind, self.optimizer._state_names
            device = _checkpoint.device_of(state_dict, prefix)
            found = _checkpoint.take(state_dict, prefix, self._layout.at_home, kind, names)
            if not self._layout.cached:  # with assign=True these become the module's own tensors
                found = {name: each.to(device) for name, each in found.items()}
            # What FBGEMM does not save stays as it is. That includes the step, except for the
            # optimizers with betas, whose checkpoints must have one.
            kept = _state_dict.extra_entries(self)
            kept["gradient_norm"] = torch.zeros(1, dtype=torch.float32, device=device)
            if "betas" not in self.optimizer.param_groups[0]:
                step = self._state()["step"]
                kept["step"] = torch.zeros_like(step, device=device) if step.is_meta else step
            state_dict.update({prefix + key: value for key, value in {**kept, **found}.items()})
        super()._load_from_state_dict(state_dict, prefix, *more)
