"""The base of the modules that have many tables: one flat weight, its lookup, and views of it.

_ownership.py keeps the weight's Owner attached, and _state_dict.py saves and loads the module.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import _opacus
from .._autograd import _lookup, _ops
from .._cached._home import Purpose
from .._cached._homes import Homes
from .._ddp import _replicas
from .._devices import allocate
from .._distributed import is_dtensor, is_in_ddp_forward, refuse_queue
from .._errors import ArgumentError
from .._gradient._grad_attributes import Norm
from .._gradient._owner import Owner, owner_of
from .._kernels import Batch, Tables
from .._layout import Layout, TableSpec
from .._mapped._slot_lookup import look_up_keys_outside_graphs
from .._mapped._slots import Slots
from .._optim import _optimizer_state
from .._optim._optimizer import Optimizer
from .._optim._optimizer_state import State
from .._parameters import set_own_gradient, traceable, values_of
from . import _ownership, _state_dict
from ._state_dict import entry_attribute

_replicas.watch()


class FlatTables(torch.nn.Module):
    """Holds a Layout's weights, and an optimizer if it has its own. A subclass adds `forward`."""

    optimizer: Optimizer | None
    _slots: Slots | None = None  # if some table is keyed or cached
    # These say who keeps a view of a cached table up to date, and whether it is on the device.
    _view_purpose: Purpose = "live"
    _views_are_on_device = False
    format = entry_attribute(
        "format", "The state dict's format version, and a hash of the tables' names and shapes."
    )
    seed = entry_attribute(
        "seed", "The rounding seed of the module's own optimizer, as the state dict has it."
    )
    lr = entry_attribute(
        "lr", "The learning rate of the module's own optimizer, as the state dict has it."
    )
    table_lr = entry_attribute(
        "table_lr", "Each table's own rate from ``table_settings``, or -1 if it has none."
    )

    def __init__(
        self,
        layout: Layout,
        make_optimizer: Callable[[list[Tensor]], Optimizer] | None,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self._layout = layout
        self._is_sharded = False
        self.weight = torch.nn.Parameter(allocate([layout.weights.size], dtype, device))
        self.gradient_norm = self._new_norm()
        self.optimizer = None
        if make_optimizer is not None:
            self.optimizer = make_optimizer([self.weight])
            if not isinstance(self.optimizer, Optimizer):
                raise ArgumentError(
                    f"{layout.label}: the optimizer is a {type(self.optimizer).__name__} from "
                    "outside rowgrad.optim; leave it out here, and give it the parameters"
                )
            for name, state in _optimizer_state.new_state(
                self.optimizer, self.weight, layout
            ).items():
                self.register_buffer(name, state)
        if layout.map_bytes:
            self._slots = Slots(layout, self.weight.device)
            self._slots.homes = Homes(layout, self.weight) if layout.cached else None
        self._owner = Owner(layout)
        self._connect()
        if self._homes is not None and self.optimizer is not None:
            for name in self.optimizer._state_names:  # reset_parameters fills them
                self._homes.make(self.optimizer, name)

    @property
    def _homes(self) -> Homes | None:
        return None if self._slots is None else self._slots.homes

    def _new_norm(self) -> torch.nn.Parameter:
        data = torch.zeros(1, dtype=torch.float32, device=self.weight.device)
        return Norm(data, self.weight.requires_grad)

    def _state_names(self) -> tuple[str, ...]:
        return () if self.optimizer is None else ("step", *self.optimizer._state_names)

    def _state(self) -> State:
        return {name: self._buffers[name] for name in self._state_names()}  # type: ignore[misc]

    def parameters(self, recurse: bool = True) -> Iterator[torch.nn.Parameter]:
        """Iterates over the parameters, which are ``weight`` and ``gradient_norm``.

        An optimizer from :mod:`rowgrad.optim` needs both.
        """
        _opacus.introduce_as_unsupported(type(self))
        return super().parameters(recurse)

    # Keeping the Owner with the parameters

    def _connect(self) -> None:
        _ownership.connect(self)

    def _take_layout(self, layout: Layout) -> None:
        """Follows a weight that has grown, and whose optimizer's state has grown with it."""
        self._layout = layout
        self._owner.take_layout(layout)
        if self.optimizer is not None:
            self._buffers.update(self.optimizer.state[self.weight])

    def _take_slots(self, layout: Layout, map: Tensor) -> None:
        """Does the same for keyed and cached tables, in this module and its shallow copies."""
        assert self._slots is not None
        layout = self._layout if layout.spelling == self._layout.spelling else layout
        for each in _ownership.holders_of(self.weight):
            each._take_layout(layout)
        self._slots.take_map(layout, map)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_owner" not in vars(self):  # it is being built
            return super().__setattr__(name, value)
        if name in _state_dict.extra_names(self) and isinstance(value, Tensor):
            return _state_dict.load_extra_entries(self, {name: value})
        if name == "weight" and isinstance(value, Tensor):
            # Before the assignment, so that a refusal leaves both modules as they were.
            _ownership.require_no_files(self._owner, value)
        super().__setattr__(name, value)
        if name in _ownership.PARAMETERS or name in self._state_names():
            self._connect()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if self._is_sharded:  # FSDP must find its parameters again
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
            self._connect()
            return self
        if self._homes is not None:
            self._homes.open()
        # State and norm are moved, but never cast.
        weight, norm = self._parameters.get("weight"), self._parameters.pop("gradient_norm")
        for name in (state := self._state()):
            del self._buffers[name]
        if self._slots is not None and self._slots.origin is not None:
            self._slots.origin.pause(self.weight)
        with self._owner.let_go():
            try:
                super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
                state = {name: _moved(each, fn) for name, each in state.items()}
                if self._slots is not None:
                    self._slots.follow(fn)
            finally:
                self._buffers.update(state)
                if norm is None or self._parameters.get("weight") is not weight:
                    norm = self._new_norm()
                elif norm.device != self.weight.device:
                    set_own_gradient(norm, None)
                    norm = _placed(norm, self._new_norm())
                self._parameters["gradient_norm"] = norm
        self._connect()
        if self._homes is not None:
            self._homes.follow()
        return self

    def __getstate__(self) -> dict[str, Any]:
        if self._homes is not None:
            self._homes.open()
        return {k: v for k, v in super().__getstate__().items() if k != "_owner"}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._owner = Owner(self._layout)
        self._connect()

    # The lookup

    def _lookup(self, batch: Batch, dtype: torch.dtype | None) -> Tensor:
        if self._slots is not None:
            return look_up_keys_outside_graphs(self, batch, dtype)
        # Module.__getattr__ costs a microsecond. A parametrization makes the weight a property.
        parameters, spelling = self._parameters, self._layout.spelling
        weight = parameters["weight"] if "weight" in parameters else self.weight
        norm = parameters["gradient_norm"]
        assert weight is not None and norm is not None
        is_compiling = torch.compiler.is_compiling()
        seen = traceable(weight) if is_compiling else weight
        dtype = seen.dtype if dtype is None else dtype
        owner = owner_of(weight)
        if owner is None or owner.norm is None or owner.layout.spelling != spelling:
            owner = self._owner_of_substitute(weight)
        if not (torch.is_grad_enabled() and seen.requires_grad):
            return _lookup.lookup(spelling, weight, batch, dtype, "dense", owner)
        seen = traceable(norm) if is_compiling else norm
        if not seen.requires_grad and isinstance(norm, torch.nn.Parameter):
            norm.requires_grad_()
        if owner is not None and is_in_ddp_forward(weight) and owner.is_stepped():
            raise refuse_queue(self._layout.label, "this DistributedDataParallel")
        return _lookup.lookup(spelling, weight, batch, dtype, "dense", owner, norm)

    def _prefetch(self, batch: Batch) -> None:
        if self._slots is not None and self._homes is not None:
            self._homes.prefetches.start(self._slots, batch)

    def _see_slots(self, batch: Batch) -> None:
        """Lets a subclass see each batch once its keys are slots.

        Lookups of slot 0 are left out.
        """

    def _owner_of_substitute(self, weight: Tensor) -> Owner | None:
        return _ownership.owner_of_substitute(self, weight)

    def check(self) -> int:
        """Waits for a GPU, and raises any bad id or offset that this module has met on it.

        Returns:
            The number of bad ids that were skipped since the last check, if the module skips them.
        """
        tables = self._tables()
        tables.flush()
        return tables.take_skipped()

    def _tables(self) -> Tables:
        return _ops.tables_for(self._layout.spelling, self.weight)

    # Views

    def _require_ids(self, index: int) -> None:
        if (table := self._layout.tables[index]).is_keyed:
            raise ArgumentError(
                f"table '{table.name}' is keyed, so its rows lie in no order and have no view; use "
                "keys() and rows(), or the state dict"
            )

    def _table_view(self, index: int) -> Tensor:
        self._require_ids(index)
        if is_dtensor(self.weight):
            raise ArgumentError(
                f"table '{self._layout.tables[index].name}': the flat weight is sharded, so there "
                "is no view to read or write; do that before sharding, or load a checkpoint"
            )
        if index in self._layout.cached:
            return self._home_view(None, "weight", index)
        self._merge_plain_tables()
        flat = self.weight.detach()
        if self._homes is not None:
            flat = self._homes.guard.plain_tables.lend(flat)
        return self._layout.weights.view(flat, index)

    def _merge_plain_tables(self) -> None:
        """Brings in writes through a state dict, unless a growth has left the map a step behind."""
        if self._homes is not None and self._homes.slots.layout.spelling == self._layout.spelling:
            self._homes.merge_plain_tables()

    def _home_view(self, optimizer: Optimizer | None, name: str, index: int | None) -> Tensor:
        assert self._homes is not None
        how = self._view_purpose, self._views_are_on_device
        return self._homes.view(optimizer, name, index, *how)

    def _state_views(self, index: int) -> State:
        optimizer, owner = self.optimizer, owner_of(self.weight)
        if optimizer is None and owner is not None:
            optimizer = owner.optimizer()
        if optimizer is None or self._layout.tables[index].frozen:
            return {}
        state = optimizer.state.get(self.weight) or {}
        if index in self._layout.cached:
            names = [name for name in optimizer._state_names if name in state]
            return {name: self._home_view(optimizer, name, index) for name in names}
        if self._homes is not None:  # the guard counts the writes to the flat tensors
            self._merge_plain_tables()
            state = {name: values_of(flat) for name, flat in state.items()}
        return {
            name: self._layout.state(optimizer._kind, state_index).view(state[name], index)
            for state_index, name in enumerate(optimizer._state_names)
            if name in state
        }

    def table(self, name: str) -> Tensor:
        """Returns a view of one table, through which its rows can be read and written.

        The view is detached, so it gets no gradient.

        Args:
            name: The table's name.

        Raises:
            ArgumentError: There is no such table, it is keyed, or the weight is sharded.
        """
        return self._table_view(self._layout.index_of(name))

    def optimizer_state(self, name: str) -> dict[str, Tensor]:
        """Returns views of one table's optimizer state, by the name of each state.

        The state is that of the module's own optimizer, or else of the latest from
        :mod:`rowgrad.optim` that was given the parameters, which has none before its first step. A
        frozen table has none either.

        Args:
            name: The table's name.

        Raises:
            ArgumentError: There is no such table, or it is keyed.
        """
        self._require_ids(index := self._layout.index_of(name))
        return self._state_views(index)

    def extra_repr(self) -> str:
        """Lists the tables' shapes and the module's own optimizer, for ``repr``."""
        parts = [*map(_in_words, self._layout.tables)]
        if len(parts) > 8:
            parts[6:] = [f"and {len(parts) - 6} more"]
        if self.optimizer is not None:
            parts.append(f"optimizer={type(self.optimizer).__name__}")
        return ", ".join(parts)

    # Checkpoints

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        _state_dict.complete(self, destination, prefix)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *more: Any,
    ) -> None:
        arguments = (state_dict, prefix, local_metadata, strict, missing_keys, *more)
        load_tensors = functools.partial(super()._load_from_state_dict, *arguments)
        _state_dict.load(self, state_dict, prefix, local_metadata, missing_keys, load_tensors)


def _in_words(table: TableSpec) -> str:
    if table.mapping is None:
        return f"{table.name}={table.rows}x{table.width}"
    capacity = table.rows - 1
    if table.is_keyed:
        return f"{table.name}=keyed {capacity}x{table.width}"
    return f"{table.name}={table.mapping.home_rows}x{table.width} (cache of {capacity})"


def _moved(state: Tensor, fn: Callable[[Tensor], Tensor]) -> Tensor:
    """Moves state as `fn` would, but keeps its dtype."""
    probe = fn(state.new_empty(0))
    return fn(state) if probe.dtype is state.dtype else state.to(probe.device)


def _placed(norm: torch.nn.Parameter, new: torch.nn.Parameter) -> torch.nn.Parameter:
    """Moves gradient_norm, and keeps the same Parameter if it can, as an optimizer may hold it."""
    if norm.is_meta or new.is_meta:
        return new
    norm.data = new.data
    return norm
