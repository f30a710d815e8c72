"""TableBatchedEmbedding, which looks up many named tables in one call."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

import torch
from torch import Tensor

from .. import _kernels, _torch_private
from .._errors import ArgumentError, IdError
from .._features._named_inputs import Feature, read_features, read_packed
from .._features._named_outputs import NamedOutputs, split_output
from .._features._packing import pack, with_feature_named
from .._gradient import _backward
from .._gradient._owner import owner_of
from .._layout import TableSpec
from .._mapped._slot_lookup import refuse_export
from .._mapped._slots import Slots
from .._on_disk import _files
from .._optim._optimizer import Optimizer
from .._parameters import traceable
from .._plain.batched import views_of
from .._plain.checks import is_for_onnx
from .._plain.named import NamedTables
from . import _keyed, _keyed_state_dict
from ._arguments import AnyFeature, Table, layout_of  # pickles from release 0.1 look for Table here
from ._cached import CachedTable
from ._flat_tables import FlatTables
from ._in_files import InFiles, require_storable
from ._keyed import Changes, KeyedTable, Mark


class TableBatchedEmbedding(FlatTables):
    """Named tables of any widths, which are looked up in one call and updated in another.

    The tables lie in one flat parameter. Give the module's parameters to an optimizer as usual. One
    from :mod:`rowgrad.optim` steps straight from the ids and the output's gradient, so the tables'
    gradient is never built, and any other optimizer gets a dense gradient.

    Example::

        tables = TableBatchedEmbedding({"user": (1000, 16), "item": (5000, 32)})
        optimizer = rowgrad.optim.RowwiseAdagrad(tables.parameters(), lr=0.05)
        out = tables({"user": torch.tensor([7, 42]), "item": torch.tensor([[3, 8], [9, 4]])})
        out.pooled.square().sum().backward()  # out.pooled is 2 x 48
        optimizer.step()

    Args:
        tables: Maps each table's name to ``(rows, width)``, a :class:`Table`, a :class:`KeyedTable`
            or a :class:`CachedTable`.
        features: Maps each feature's name to ``(table, pooling)``, or just to its table's name.
            Features may share a table. If it is a list, each feature is named after its table. By
            default each table has one feature.
        pooling: The pooling of the features that name none: ``"sum"``, ``"mean"`` or ``"max"``, or
            ``"none"`` for a sequence, which gives a row for each id.
        optimizer: A class from :mod:`rowgrad.optim`, which makes the module update its tables
            itself, once in each backward pass. That takes the least memory, but it cannot know of
            loss scaling or of clipping by a global norm.
        output_dtype: The dtype of the outputs. By default it is that of the tables.
        bad_ids: ``"fail"`` raises for an id outside its table, and ``"skip"`` leaves it out.
        device: The device of the tables.
        dtype: The dtype of the tables: float32, float16 or bfloat16.
        path: A folder whose files hold the tables and their optimizer's state, so that they may be
            larger than memory. It needs the CPU. If the folder has tables already, training goes on
            from them.
        recover: Opens that folder even if its last writer died without closing it.
        **settings: The arguments of ``optimizer``, such as ``lr``.

    Attributes:
        weight: The flat parameter that holds all the tables. :meth:`table` gives a view of one.
        gradient_norm: A parameter of one unused element. While the tables' gradient is not built,
            ``gradient_norm.grad`` stands in for it and reads as its L2 norm, so that clipping and
            ``GradScaler`` work as usual.
        optimizer: The module's own optimizer, which a scheduler can take, or ``None``.
        output_dtype: The constructor's argument of that name.
    """

    _given_names: tuple[str, ...] | None = None  # a module pickled by an earlier release has none
    _files: InFiles | None = None  # with a path

    def __init__(
        self,
        tables: Mapping[str, Table | KeyedTable | CachedTable | tuple[int, int]],
        features: Mapping[str, AnyFeature] | Sequence[AnyFeature] | None = None,
        *,
        pooling: str = "sum",
        optimizer: Callable[..., Optimizer] | None = None,
        output_dtype: torch.dtype | None = None,
        bad_ids: str = "fail",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        path: str | os.PathLike[str] | None = None,
        recover: bool = False,
        **settings: Any,
    ) -> None:
        if optimizer is None and settings:
            raise TypeError(f"got {', '.join(settings)}, but no optimizer to take that")
        if recover and path is None:
            raise TypeError("got recover, but no path to recover")
        for given in (dtype, output_dtype):
            if given is not None:
                _kernels.require_dtype(given)
        layout = layout_of(tables, [*tables] if features is None else features, pooling, bad_ids)
        make = None if optimizer is None else lambda params: optimizer(params, **settings)
        if path is not None:
            require_storable(layout, device)
        super().__init__(layout, make, device if path is None else "meta", dtype)
        self.output_dtype = output_dtype
        if layout.keyed:
            vars(self)["keyed"] = _keyed_state_dict.NoAttributes()
        if isinstance(features, Mapping):
            self._given_names = tuple(map(str, features))
        if path is None:
            self.reset_parameters()
        else:
            self._files = InFiles(self, path, recover)

    def reset_parameters(self) -> None:
        """Draws each table uniformly within ±1/√rows, and resets the module's own optimizer.

        Padding rows become zeros, and a keyed table loses all its keys.
        """
        if self._files is None:
            return self._draw_afresh()
        with self._files.folder.rewriting(["weight", *self._state_names()]):
            self._draw_afresh()

    def _draw_afresh(self) -> None:
        tables = self._layout.without_caches.tables
        views = [(each, self._to_draw(k)) for k, each in enumerate(tables) if not each.is_keyed]
        if self._slots is not None:
            self._slots.clear()
        for tensor in (self.weight, self.gradient_norm):
            _files.fill(tensor.detach(), 0)
        if self.optimizer is not None:
            self.optimizer._reset(self._state(), self._layout)
        for table, view in views:
            draw_rows(view, table)
            if table.padding_id is not None:
                view[table.padding_id] = 0
        if self._homes is not None:
            self._homes.guard.accept(self.weight)

    def _to_draw(self, index: int) -> Tensor:
        """Returns a view on the device, so that a cached table gets a plain one's first values."""
        if self._homes is None:
            return self._table_view(index)
        if index in self._layout.cached:
            return self._homes.view(None, "weight", index, "watched", on_device=True)
        return self._layout.weights.view(self.weight.detach(), index)

    @overload
    def forward(
        self,
        ids: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        batch_sizes: Sequence[int] | None = None,
    ) -> Tensor: ...

    @overload
    def forward(self, ids: Any) -> NamedOutputs: ...

    def forward(
        self,
        ids: Any,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        batch_sizes: Sequence[int] | None = None,
    ) -> Tensor | NamedOutputs:
        """Looks up every feature, either by name or from ids that are already packed.

        Args:
            ids: For a call by name, a ``KeyedJaggedTensor``, or a mapping that gives each feature
                1-D ids (one a sample), 2-D ids (a bag a sample), a jagged nested tensor or
                :class:`Bags`. For a packed call, the 1-D ids of all the bags, ordered by feature
                and then by sample.
            offsets: Makes the call a packed one. Bag ``k`` is ``ids[offsets[k]:offsets[k + 1]]``,
                so there is one more offset than there are bags.
            per_sample_weights: A factor for each packed id.
            batch_sizes: The number of samples of each feature in a packed call, if they differ.
                It is also needed, with a bag for each id of a sequence, if the module mixes pooled
                features with sequences, or has named sequences of different widths.

        Returns:
            A call by name returns :class:`NamedOutputs`. A packed call returns a tensor with a row
            for each sample and the features side by side. With ``batch_sizes`` that tensor is flat
            instead, and holds each feature's ``size * width`` elements in turn. Without it, and if
            no feature is pooled, it has a row for each id, as wide as the widest table.

        Raises:
            IdError: An id lies outside its table. A GPU raises it later: see :meth:`check`.
            ArgumentError: A feature is missing, or an input has a wrong device, dtype, shape or
                offset.
            CapacityError: The rows in use do not fit in a keyed table or a cache.
        """
        if offsets is not None:
            batch = _kernels.Batch(ids, offsets, per_sample_weights, None, batch_sizes)
            return self._lookup(batch, self.output_dtype)
        if per_sample_weights is not None or batch_sizes is not None:
            raise TypeError(
                "per_sample_weights and batch_sizes go with packed ids and their offsets; by name, "
                "give a feature rowgrad.nn.Bags(ids, weights=...)"
            )
        return self._look_up_by_name(ids)

    @property
    def _feature_names(self) -> tuple[str, ...] | None:
        """The features' names, or None if two that were given none share a table."""
        if self._given_names is not None:
            return self._given_names
        names = [self._layout.tables[feature.table].name for feature in self._layout.features]
        return tuple(names) if len(set(names)) == len(names) else None

    def _names_for_call(self) -> tuple[str, ...]:
        if (names := self._feature_names) is None:
            raise ArgumentError(
                f"{self._layout.label}: features that share a table need names for a call without "
                "offsets; give the module features={name: (table, pooling)}"
            )
        return names

    def _read(self, names: Sequence[str], given: Any) -> list[Feature]:
        poolings = [feature.pooling for feature in self._layout.features]
        packed = read_packed(names, poolings, given)
        return read_features(names, poolings, given) if packed is None else [packed]

    def _look_up_by_name(self, given: Any) -> NamedOutputs:
        layout, names = self._layout, self._names_for_call()
        if is_for_onnx():
            if self._slots is not None:
                raise refuse_export(layout)
            tables = NamedTables(layout, views_of(layout, self.weight), self.output_dtype, names)
            outputs: NamedOutputs = tables.look_up_by_name(given)
            return outputs
        features = self._read(names, given)
        batch = pack(layout, features, traceable(self.weight).device)
        try:
            output = self._lookup(batch, self.output_dtype)
        except IdError as error:
            error.args = (with_feature_named(str(error), names, features),)
            raise
        return split_output(layout, names, features, output)

    def prefetch(
        self,
        ids: Any,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        batch_sizes: Sequence[int] | None = None,
    ) -> None:
        """Starts to fetch a coming batch's rows, for cached tables and for tables in files.

        It takes the arguments that :meth:`forward` will get, and affects only speed. On a GPU, call
        it after the present batch's ``forward``, so that it runs beside that batch's backward pass.
        """
        if offsets is not None:
            self._prefetch(_kernels.Batch(ids, offsets, None, None, batch_sizes))
        else:
            features = self._read(self._names_for_call(), ids)
            self._prefetch(pack(self._layout, features, self.weight.device))

    def flush(self) -> None:
        """Copies the newest rows of cached tables to host memory, which waits for a GPU.

        With a ``path``, it returns once all the steps so far are on the disk.
        """
        if self._homes is not None:
            self._homes.open()
        if self._files is not None:
            self._files.flush(self)

    def close(self) -> None:
        """Flushes tables that have a ``path`` and unlocks their folder. They are then unusable.

        This also happens when the module or the program ends. Without a ``path`` it does
        nothing.
        """
        if self._files is not None:
            self._files.close(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if self._files is not None:
            self._files.require_no_change(self.weight, fn)
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        """Puts the files first, so that they refuse a copy before the weight has been copied."""
        return ({} if self._files is None else {"_files": self._files}) | super().__getstate__()

    def _prefetch(self, batch: _kernels.Batch) -> None:
        if self._files is None:
            return super()._prefetch(batch)
        self._files.prefetch(self, batch)

    # Keyed tables. These wait for a GPU.

    def keys(self, name: str) -> Tensor:
        """Returns the keys that have a row in a keyed table, in ascending order.

        Args:
            name: The name of a :class:`KeyedTable`.
        """
        return _keyed.keys_of(*self._keyed_table(name))

    def rows(self, name: str, keys: Tensor | Sequence[int]) -> Tensor:
        """Returns a copy of some keys' rows. This does not count as a lookup.

        Args:
            name: The name of a :class:`KeyedTable`.
            keys: The keys, in a tensor of any shape or in a list.

        Raises:
            IdError: One of the keys has no row.
        """
        return _keyed.rows_of(*self._keyed_table(name), keys)

    def statistics(self, name: str) -> dict[str, int]:
        """Returns the size of a keyed or cached table, and counts of what has happened to it.

        Args:
            name: The name of a :class:`KeyedTable` or a :class:`CachedTable`.

        Returns:
            A dict with ``capacity``, ``size``, ``hits``, ``misses``, ``insertions`` and
            ``evictions``. A cached table adds ``write_backs``. A keyed table adds ``candidates``,
            which wait for admission, and ``forgotten``, which were dropped while they waited. Hits
            and misses count lookups, and the rest count keys.
        """
        index = self._layout.index_of(name)
        if self._slots is None or self._layout.tables[index].mapping is None:
            raise ArgumentError(f"table '{name}' is neither keyed nor cached")
        return _keyed.statistics_of(self._slots, index)

    def mark(self) -> Mark:
        """Returns a record of this point in training, to pass to :meth:`changes` later.

        The record holds a copy of the keys of every keyed table.
        """
        if self._slots is None or not self._layout.keyed:
            raise ArgumentError(f"{self._layout.label}: there is no KeyedTable to mark")
        return _keyed.mark_of(self._slots)

    def changes(self, name: str, since: Mark) -> Changes:
        """Tells which keys have changed since a mark, as for updating a served copy of a table.

        Args:
            name: The name of a :class:`KeyedTable`.
            since: The result of an earlier :meth:`mark`.

        Returns:
            A named tuple of two tensors of ascending keys. ``changed`` has those that are new or
            may have been trained, and ``removed`` those that have lost their row.
        """
        return _keyed.changes_of(*self._keyed_table(name), since)

    def _keyed_table(self, name: str) -> tuple[Slots, int]:
        if (index := self._layout.index_of(name)) not in self._layout.keyed or self._slots is None:
            raise ArgumentError(f"table '{name}' is not a KeyedTable")
        return self._slots, index

    def trainable_table(self, name: str) -> Tensor:
        """Returns a whole table as a tensor that gets a gradient, for a tied head or a penalty.

        Ask for it anew in each step. It counts as a lookup of every row, so a fused step stays
        fused and reads no other table. The padding row and frozen rows get no gradient. To write
        rows, use :meth:`table`.

        Args:
            name: The name of a plain table.

        Raises:
            ArgumentError: The table is keyed or cached.
        """
        layout = self._layout
        index = layout.index_of(name)
        if index in layout.cached:
            raise ArgumentError(f"table '{name}' is cached, so it cannot be on the device whole")
        table, rows = layout.tables[index], self._table_view(index)
        if not torch.compiler.is_compiling() and (owner := owner_of(self.weight)) is not None:
            _backward.note_lookup(owner)  # since some returns below make no lookup
        if not (torch.is_grad_enabled() and traceable(self.weight).requires_grad):
            return rows
        if table.frozen:
            return rows.clone()  # the module's own step may come before backward has read them
        readers = [place for place, each in enumerate(layout.features) if each.table == index]
        if not readers or _torch_private.is_exporting():
            return self._view_with_gradient(index)
        # One feature looks up a bag for each row, and the others have no samples.
        sizes = [table.rows if place == readers[0] else 0 for place in range(len(layout.features))]
        offsets = torch.arange(table.rows + 1, device=rows.device)
        starts = [0] * len(sizes) if layout.has_sequences else None
        found = self._lookup(_kernels.Batch(offsets[:-1], offsets, None, None, sizes, starts), None)
        if not layout.unpooled:
            found = found.view(table.rows, table.width)
        elif table.width != layout.output_width:
            found = found[:, : table.width].contiguous()
        if table.padding_id is not None:  # pooling leaves it out, and it need not be zeros
            found[table.padding_id] = rows[table.padding_id]
        return found

    def _view_with_gradient(self, index: int) -> Tensor:
        """Returns a view of a table, whose gradient is a dense one for the whole weight."""
        table = self._layout.tables[index]
        rows = self._layout.weights.view(traceable(self.weight), index)
        if table.padding_id is None and not table.frozen_rows:
            return rows
        ids = torch.arange(table.rows, device=rows.device)[:, None]
        is_trained = ids >= table.frozen_rows
        if table.padding_id is not None:
            is_trained = is_trained & (ids != table.padding_id)
        return torch.where(is_trained, rows, rows.detach())


def draw_rows(rows: Tensor, table: TableSpec) -> None:
    """Gives some or all of a table's rows their first values."""
    bound = 1 / math.sqrt(max(table.rows, 1))
    for chunk in _files.chunks(rows):
        chunk.uniform_(-bound, bound)
