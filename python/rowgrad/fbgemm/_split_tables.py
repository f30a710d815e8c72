"""Flat tables with the members of FBGEMM's, which its users and TorchRec both call."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from .._errors import ArgumentError
from .._kernels import Batch
from .._layout import Layout
from .._optim._optimizer import Optimizer
from ..nn._flat_tables import FlatTables
from . import _batches, _eviction, _optimizer_args, _options
from ._enums import EmbeddingLocation
from ._optimizer_args import OptimizerArgs
from ._tables import FbgemmModule

# The views of uncached tables that callers hold: for each module's Owner, by table, name and id().
_views: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class SplitTables(FlatTables, FbgemmModule):
    """FBGEMM's module, with or without an optimizer. `options` are its constructor's arguments."""

    __prepare_scriptable__ = FbgemmModule.__prepare_scriptable__
    _views_are_on_device = True  # as those of managed memory are

    def __init__(
        self,
        options: _options.Options,
        layout: Layout,
        make_optimizer: Callable[[list[Tensor]], Optimizer] | None,
    ) -> None:
        specs, precision = options.embedding_specs, options.weights_precision
        location = _options.common_location(specs)
        dtype = _options.dtype_of("weights_precision", precision)
        output_dtype = _options.dtype_of("output_dtype", options.output_dtype)
        device = _options.default_device(location) if options.device is None else options.device
        super().__init__(layout, make_optimizer, torch.device(device), dtype)

        # These keep the caller's own enums, which it may compare with others of its own.
        self.embedding_specs = list(specs)
        self.pooling_mode = options.pooling_mode
        self._precisions = _options.precisions_like(precision)
        self.feature_table_map = [feature.table for feature in layout.features]
        self.table_names = options.table_names
        self.output_dtype = output_dtype
        self._place_tables()
        self.prefetch_pipeline = options.prefetch_pipeline
        self.cache_algorithm = options.cache_algorithm
        if self._slots is not None:
            self._slots.grows_caches = True  # where FBGEMM would fall back on host memory
        self.weights_physical_placements = [spec[2] for spec in specs]
        self._location = location
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Sets the tables and the optimizer's state to zero, which is how they start."""
        if self._homes is not None:
            self._home_view(None, "weight", None).zero_()
        for tensor in (self.weight, self.gradient_norm, *self._state().values()):
            tensor.detach().zero_()
        if self._homes is not None:
            self._homes.guard.accept(self.weight)
            if self.optimizer is not None:
                self.optimizer._reset(self._state(), self._layout)

    def _place_tables(self) -> None:
        """Sets the tables' offsets, which count in `weights_uvm` for a cached table."""
        layout = self._layout
        self.weights_physical_offsets = [
            (layout if table.mapping is None else layout.at_home).weights.offsets[index]
            for index, table in enumerate(layout.tables)
        ]

    # The tables on the device move when a cache grows, and the views that a caller has go along.

    def _table_view(self, index: int) -> Tensor:
        return self._followed(index, {"weight": super()._table_view(index)})["weight"]

    def _state_views(self, index: int) -> dict[str, Tensor]:
        return self._followed(index, super()._state_views(index))

    def _followed(self, index: int, views: dict[str, Tensor]) -> dict[str, Tensor]:
        if self._layout.cached and index not in self._layout.cached:
            known = _views.setdefault(self._owner, weakref.WeakValueDictionary())
            known.update({(index, name, id(view)): view for name, view in views.items()})
        return views

    def _take_layout(self, layout: Layout) -> None:
        super()._take_layout(layout)
        self._place_tables()
        for (index, name, _), view in [*_views.get(self._owner, {}).items()]:
            moved = {"weight": FlatTables._table_view(self, index)}
            view.data = (moved | FlatTables._state_views(self, index))[name]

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
        """Looks up a batch. The backward pass through its output updates the tables.

        Args:
            indices: The ids of all the bags, ordered by feature and then by sample.
            offsets: Where each bag starts in ``indices``, followed by where the last one ends.
            per_sample_weights: A factor for each id. It is ignored without pooling.
            feature_requires_grad: For each feature, whether its sample weights get a gradient.
            batch_size_per_feature_per_rank: For each feature, the number of samples from each rank,
                if the features' batch sizes differ.
            total_unique_indices: Has no effect.
            hash_zch_identities: Has no effect.
            hash_zch_runtime_meta: Has no effect.
            vbe_output: A tensor into which the output of variable batch sizes is written.
            vbe_output_offsets: Where the output for each ``[rank, feature]`` starts in that tensor.

        Returns:
            A row for each sample with the features side by side, or without pooling a row for each
            id. With variable batch sizes the result is flat, ordered by rank, feature and sample,
            or it is ``vbe_output`` if that was given.
        """
        layout, by_rank = self._layout, batch_size_per_feature_per_rank
        if vbe_output is not None or vbe_output_offsets is not None:
            if vbe_output is None or vbe_output_offsets is None or by_rank is None:
                raise ArgumentError(
                    f"{layout.label}: vbe_output and vbe_output_offsets need each other, and "
                    "batch_size_per_feature_per_rank"
                )
        output = self._look_up_by_feature(
            indices, offsets, per_sample_weights, feature_requires_grad, by_rank
        )
        if by_rank is None:
            return output
        if vbe_output is None or vbe_output_offsets is None:
            return _batches.by_rank(layout, output, by_rank)
        return _batches.write_into(layout, output, by_rank, vbe_output, vbe_output_offsets)

    @property
    def weights_precision(self) -> Enum:
        """The tables' present dtype, as a member of the enum that the constructor was given."""
        return _options.precision_of(self.weight.dtype, self._precisions)

    @property
    def weights_host(self) -> Tensor:
        """A flat view of the tables if their location is ``HOST``, or else an empty tensor."""
        return self._weights_in(EmbeddingLocation.HOST)

    @property
    def weights_dev(self) -> Tensor:
        """A flat view of the tables on the GPU, or an empty tensor for ``HOST`` tables.

        It holds any caches too, so with those ask for it anew after each step.
        """
        if self._homes is None:
            return self._weights_in(EmbeddingLocation.DEVICE)
        self._homes.open()  # the caches lie there too, and must not keep a write
        return self._homes.guard.lend_whole(self._weights_in(EmbeddingLocation.DEVICE))

    @property
    def weights_uvm(self) -> Tensor:
        """A flat view of the ``MANAGED`` and ``MANAGED_CACHING`` tables, or an empty tensor.

        It has unused room for the module's other tables.
        """
        if self._homes is None:
            return self.weight.new_empty(0)
        return self._home_view(None, "weight", None)

    def _weights_in(self, location: EmbeddingLocation) -> Tensor:
        return self.weight.detach() if location is self._location else self.weight.new_empty(0)

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        """Returns for each table a dict of views of its state, or an empty list under SGD."""
        states = map(self._state_views, range(len(self.embedding_specs)))
        return [state for state in states if state]

    def split_optimizer_states(self) -> list[list[Tensor]]:
        """Returns the views of :meth:`get_optimizer_state`, in a list for each table."""
        return [list(state.values()) for state in self.get_optimizer_state()]

    def flush(self) -> None:
        """Copies cached rows to host memory, waits for a GPU, and reports any bad id it has met."""
        self.reset_cache_states()
        self._tables().flush()

    def reset_cache_states(self) -> None:
        """Copies cached rows to host memory, from where the next call reads them again.

        Unlike FBGEMM's method, it loses no update.
        """
        if self._homes is not None:
            self._homes.open()

    def prefetch(self, *arguments: Any, **keywords: Any) -> None:
        """Starts to fetch a coming batch's rows into the caches. Without a cache it does nothing.

        It takes FBGEMM's arguments: ``indices``, ``offsets``, ``forward_stream`` and
        ``batch_size_per_feature_per_rank``. It orders the streams itself, so ``forward_stream`` has
        no effect.
        """
        if self._homes is not None:
            self._prefetch_indices(*arguments, **keywords)

    def _prefetch_indices(
        self,
        indices: Tensor,
        offsets: Tensor,
        forward_stream: torch.cuda.Stream | None = None,
        batch_size_per_feature_per_rank: _batches.RankSizes | None = None,
    ) -> None:
        layout, by_rank = self._layout, batch_size_per_feature_per_rank
        sizes = None if by_rank is None else _batches.feature_sizes(layout, by_rank, offsets)
        self._prefetch(Batch(indices, offsets, None, None, sizes))


class FusedTables(SplitTables):
    """SplitTables with an optimizer, which updates them during backward."""

    optimizer: Optimizer
    _given_args = OptimizerArgs()  # for a pickle from before they were kept
    _counts_misses = False
    _misses = (0, 0)  # the calls that have missed, and the rows that they fetched

    def __init__(self, options: _options.Options, layout: Layout) -> None:
        _options.refuse_lacking(options)
        super().__init__(options, layout, _optimizer_args.optimizer_maker(options))
        self._given_args = _optimizer_args.given_in(options)
        self._counts_misses = any(options.record_cache_metrics or ())

    def _see_slots(self, batch: Batch) -> None:
        if self._counts_misses:
            total = int(self._fetched_rows().sum())
            calls, before = self._misses
            self._misses = calls + (total > before), total

    def _fetched_rows(self) -> Tensor:
        fetched = torch.zeros(len(self._layout.tables), dtype=torch.int64, device="cpu")
        for index, location in enumerate(_options.locations_in(self.embedding_specs)):
            if location is EmbeddingLocation.MANAGED_CACHING and index in self._layout.cached:
                assert self._slots is not None
                fetched[index] = self._slots.counts(index).insertions
        return fetched

    def get_cache_miss_counter(self) -> Tensor:
        """Returns two counts: the calls that have missed the cache, and the rows that they fetched.

        Both stay zero unless the module was made with ``record_cache_metrics``.
        """
        return torch.tensor(self._misses, device=self.weight.device)

    def get_table_wise_cache_miss(self) -> Tensor:
        """Returns for each feature the number of rows that its table has fetched into its cache.

        It waits for a GPU.
        """
        return self._fetched_rows()[self.feature_table_map].to(self.weight.device)

    @property
    def optimizer_args(self) -> OptimizerArgs:
        """The optimizer's present settings, in a named tuple with FBGEMM's fields.

        To change some, assign the result of its ``_replace``.
        """
        rows = sum(table.rows for table in self._layout.at_home.tables)
        given = self._given_args._replace(total_hash_size=rows)
        return _optimizer_args.in_use(given, self.optimizer)

    @optimizer_args.setter
    def optimizer_args(self, arguments: OptimizerArgs) -> None:
        self._set_settings(OptimizerArgs(**arguments._asdict()))

    def _set_settings(self, arguments: OptimizerArgs, **changes: Any) -> None:
        """Changes all the settings or none. Those that the optimizer lacks have no effect."""
        if arguments.use_rowwise_bias_correction != self._given_args.use_rowwise_bias_correction:
            raise ArgumentError("use_rowwise_bias_correction cannot change once a module is built")
        read, group = _optimizer_args.read_by(self.optimizer), self.optimizer.param_groups[0]
        settings = _optimizer_args.settings_of(arguments)
        changes.update({name: settings[name] for name in settings if name in read})
        self.optimizer._validate({**group, **changes})
        group.update(changes)
        self._given_args = arguments

    @property
    def iter(self) -> Tensor:
        """The number of updates so far, as a view of one element that can be written."""
        return self._state()["step"].view(1)

    @iter.setter
    def iter(self, step: Tensor) -> None:
        self.set_optimizer_step(int(step))

    def get_learning_rate(self) -> float:
        """Returns the optimizer's present learning rate."""
        return float(self.optimizer.param_groups[0]["lr"])

    def set_learning_rate(self, lr: float) -> None:
        """Sets the learning rate of the following updates to ``lr``."""
        if lr != self.get_learning_rate():  # TorchRec sets it twice in every step
            self.update_hyper_parameters({"lr": lr})

    def update_hyper_parameters(self, params_dict: Mapping[str, float]) -> None:
        """Changes several settings at once. If one is wrong, none changes.

        Args:
            params_dict: New values for any of ``lr``, ``eps``, ``beta1``, ``beta2``,
                ``weight_decay`` and ``lower_bound``. As in FBGEMM, those that the optimizer lacks
                have no effect.
        """
        known = ("lr", "eps", "beta1", "beta2", "weight_decay", "lower_bound")
        for name in params_dict:
            if name not in known:
                raise ArgumentError(f"the hyper-parameter '{name}' is not one of {known}")
        values: dict[str, Any] = {name: float(value) for name, value in params_dict.items()}
        values.pop("lower_bound", None)  # of global weight decay
        rate = {"lr": values.pop("lr")} if "lr" in values else {}
        self._set_settings(self.optimizer_args._replace(**values), **rate)

    def set_optimizer_step(self, step: int) -> None:
        """Sets the number of updates so far, which bias correction and rounding read."""
        if step < 0:
            raise ArgumentError(f"the step is {step}, but must not be negative")
        self._state()["step"].fill_(step)

    def reset_embedding_weight_momentum(
        self,
        pruned_indices: Tensor,
        pruned_indices_offsets: Tensor,
        logical_table_ids: Tensor,
        buffer_ids: Tensor,
    ) -> None:
        """Sets some rows and their optimizer state to zero, so that other ids can take them.

        Args:
            pruned_indices: The rows, in several lists that follow one another.
            pruned_indices_offsets: Where each list starts, followed by where the last one ends.
            logical_table_ids: Some features, whose tables the rows belong to.
            buffer_ids: For each of those features, the index of its list of rows.

        Raises:
            IdError: A row lies outside its table. Nothing has changed.
            ArgumentError: Another argument is wrong. Nothing has changed.
        """
        arguments = (pruned_indices, pruned_indices_offsets, logical_table_ids, buffer_ids)
        for table, rows in _eviction.rows_to_reset(
            self._layout.at_home, self._logical_tables(), *arguments
        ):
            for tensor in (self._table_view(table), *self._state_views(table).values()):
                tensor.index_fill_(0, rows.to(tensor.device), 0)

    def _logical_tables(self) -> Sequence[int]:
        """Returns the table that each value of `logical_table_ids` stands for."""
        return self.feature_table_map
