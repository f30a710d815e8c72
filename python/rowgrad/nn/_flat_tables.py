"""What the modules with many tables share: one flat weight, its Owner and its checkpoints."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import _lookup, _opacus, _ops, _optimizer_state, _replicas, _table_groups, _torch_private
from .._devices import allocate
from .._distributed import is_dtensor, is_in_ddp_forward, refuse_queue
from .._errors import ArgumentError
from .._home import Purpose
from .._homes import Homes
from .._kernels import Batch, Tables
from .._layout import Layout
from .._optimizer import Optimizer
from .._optimizer_state import FORMAT, MARK, ROWS, State, require_format, require_same_tables
from .._owner import Owner, owner_of
from .._parameters import Norm, Weight, legible, set_own_gradient, values_of
from .._slot_lookup import look_up_keys_outside_graphs
from .._slots import Slots
from . import _cached, _keyed_state_dict

_PARAMETERS = ("weight", "gradient_norm")
_SAVED_SETTINGS = {"seed": torch.int64, "lr": torch.float64}
_alive: "weakref.WeakValueDictionary[int, FlatTables]" = weakref.WeakValueDictionary()

_replicas.watch()


def holders_of(weight: Tensor) -> list["FlatTables"]:
    """With tied modules and shallow copies, which a parameter does not know of."""
    return [each for each in [*_alive.values()] if each._parameters.get("weight") is weight]


def _entry_attribute(name: str, doc: str) -> property:
    """Some loaders expect every key of a state dict to be an attribute."""

    def read(module: "FlatTables") -> Any:
        if name in vars(module):
            return vars(module)[name]
        members = (module._parameters, module._buffers, module._modules)
        if name not in module._saved_names() or any(name in each for each in members):
            raise AttributeError(name)
        return module._extra_entries()[name]

    def write(module: "FlatTables", value: Any) -> None:
        """A subclass may use the name for something else. __setattr__ takes a loaded entry."""
        vars(module)[name] = value

    return property(read, write, doc=doc)


class FlatTables(torch.nn.Module):
    """A Layout's weights. A subclass adds `forward`."""

    optimizer: Optimizer | None
    _slots: Slots | None = None  # if some table is keyed or cached
    # Of the views of cached tables: who keeps them right, and whether a GPU's are its tensors.
    _view_purpose: Purpose = "live"
    _views_are_on_device = False
    format = _entry_attribute(
        "format", "The state dict's format version, and a hash of the tables' names and shapes."
    )
    seed = _entry_attribute(
        "seed", "The rounding seed of the module's own optimizer, as the state dict has it."
    )
    lr = _entry_attribute(
        "lr", "The learning rate of the module's own optimizer, as the state dict has it."
    )
    table_lr = _entry_attribute(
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
        """After anything that may have replaced the parameters or buffers."""
        _alive[id(self)] = self
        weight, norm = (self._parameters.get(name) for name in _PARAMETERS)
        if weight is None or norm is None:
            return
        found = owner_of(weight)
        self._is_sharded |= is_dtensor(weight)
        if self._is_sharded and self._slots is not None:
            raise ArgumentError(
                f"{self._layout.label}: keyed and cached tables cannot be under FSDP; leave them "
                "out of it, or shard them with rowgrad.torchrec"
            )
        if self._is_sharded:
            _refuse_files(self._owner, "sharded")
            # FSDP puts its own parameters in place. An optimizer must know the sharded one.
            self._owner.detach()
            if is_dtensor(weight) and found is None:
                Owner(self._layout).attach(weight, None)
            return
        if found is not None and found.norm is norm:  # a shallow copy shares the original's
            self._owner = found if found.layout.key == self._layout.key else self._owner
        elif found is not None and found is not self._owner and found.norm is not None:
            return self._tie(found)
        if found is not None and found is not self._owner:
            self._owner.claim = found.claim
        if self.optimizer is not None:
            self._owner.own_optimizer = weakref.ref(self.optimizer)
            self.optimizer.param_groups[0]["params"] = [weight]
            self.optimizer.state.clear()
            self.optimizer.state[weight] = self._state()
        if self._slots is not None:
            self._slots.attach(self._owner)
        self._owner.attach(weight, norm)
        if self._slots is not None and self._slots.origin is not None:
            self._slots.origin.watch(weight)
        if self._homes is not None:
            self._homes.guard.accept(weight, *self._state().values())

    def _take_layout(self, layout: Layout) -> None:
        """The weight has grown, and so has its optimizer's state."""
        self._layout = layout
        self._owner.take_layout(layout)
        if self.optimizer is not None:
            self._buffers.update(self.optimizer.state[self.weight])

    def _take_slots(self, layout: Layout, map: Tensor) -> None:
        """Likewise for keyed and cached tables, and for every shallow copy."""
        assert self._slots is not None
        layout = self._layout if layout.key == self._layout.key else layout
        for each in holders_of(self.weight):
            each._take_layout(layout)
        self._slots.take_map(layout, map)

    def _tie(self, owner: Owner) -> None:
        """The weight is another module's too."""
        for each in (self._owner, owner):
            _refuse_files(each, "shared between modules")
        if self._slots is not None or owner.slots is not None:
            raise ArgumentError(
                f"{self._layout.label}: modules cannot share the weight of keyed or cached tables; "
                "let features share a table"
            )
        if self.optimizer is not None:
            if owner.own_optimizer() not in (None, self.optimizer):
                raise ArgumentError(
                    f"{self._layout.label}: modules that share a weight cannot each have an "
                    "optimizer; let features share a table"
                )
            owner.detach()
            owner.norm = None
            self._connect()
            owner = self._owner
        else:
            self._owner.detach()
        # Only one module's gradient_norm could stand in for the gradient.
        owner.retains_grad = owner.wants_dense = True

    def __setattr__(self, name: str, value: Any) -> None:
        if "_owner" not in vars(self):  # it is being built
            return super().__setattr__(name, value)
        if name in self._saved_names() and isinstance(value, Tensor):
            return self._load_entries({name: value})
        if name == "weight" and isinstance(value, Tensor):
            _keep_in_files(self._owner, value)
        super().__setattr__(name, value)
        if name in _PARAMETERS or name in self._state_names():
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
        parameters, key = self._parameters, self._layout.key
        weight = parameters["weight"] if "weight" in parameters else self.weight
        norm = parameters["gradient_norm"]
        assert weight is not None and norm is not None
        is_compiling = torch.compiler.is_compiling()
        seen = legible(weight) if is_compiling else weight
        dtype = seen.dtype if dtype is None else dtype
        owner = owner_of(weight)
        if owner is None or owner.norm is None or owner.layout.key != key:
            owner = self._owner_of_substitute(weight)
        if not (torch.is_grad_enabled() and seen.requires_grad):
            return _lookup.lookup(key, weight, batch, dtype, "dense", owner)
        seen = legible(norm) if is_compiling else norm
        if not seen.requires_grad and isinstance(norm, torch.nn.Parameter):
            norm.requires_grad_()
        if owner is not None and is_in_ddp_forward(weight) and owner.is_stepped():
            raise refuse_queue(self._layout.label, "this DistributedDataParallel")
        return _lookup.lookup(key, weight, batch, dtype, "dense", owner, norm)

    def _prefetch(self, batch: Batch) -> None:
        if self._slots is not None and self._homes is not None:
            self._homes.prefetches.start(self._slots, batch)

    def _see_slots(self, batch: Batch) -> None:
        """Shows a subclass each batch once it has slots for its keys. Slot 0 is left out."""

    def _owner_of_substitute(self, weight: Tensor) -> Owner | None:
        """Something has put another tensor in the weight's place, and not by assignment."""
        if not isinstance(weight, torch.nn.Parameter) or _torch_private.is_exporting():
            return None  # as functional_call does: it gets its own gradient
        if self._is_sharded:
            if weight.requires_grad and (self.optimizer is not None or self._owner.is_stepped()):
                raise refuse_queue(self._layout.label, "FSDP")
            return None
        if not torch.compiler.is_compiling() and owner_of(weight) is None:
            earlier = self._owner.weight()
            if earlier is None or earlier.is_meta or type(weight) is Weight:  # as loaders do
                self._connect()
                return owner_of(weight)
            if self.optimizer is None:
                Owner(self._layout).attach(weight, None)
        if self.optimizer is not None and weight.requires_grad:
            raise ArgumentError(
                f"{self._layout.label}: the module's optimizer does not know the Parameter that is "
                "in its weight's place; assign it to `weight`, or pass a plain tensor"
            )
        return None

    def check(self) -> int:
        """Waits for a GPU, and raises any bad id or offset that this module has met on it.

        Returns:
            The number of bad ids that were skipped since the last check, if the module skips them.
        """
        tables = self._tables()
        tables.flush()
        return tables.take_skipped()

    def _tables(self) -> Tables:
        return _ops.tables_for(self._layout.key, self.weight)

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
        """Not in the middle of a growth, when the map still has the earlier layout."""
        if self._homes is not None and self._homes.slots.layout.key == self._layout.key:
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
            name: self._layout.state(optimizer._kind, slot).view(state[name], index)
            for slot, name in enumerate(optimizer._state_names)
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
        parts = [
            f"{name}={f'keyed {rows - 1}' if table.is_keyed else rows}x{width}"
            + (f" (cache of {table.rows - 1})" if table != table.uncached() else "")
            for table in self._layout.tables
            for name, rows, width in [table.uncached()[:3]]
        ]
        parts = parts if len(parts) <= 8 else [*parts[:6], f"and {len(parts) - 6} more"]
        if self.optimizer is not None:
            parts.append(f"optimizer={type(self.optimizer).__name__}")
        return ", ".join(parts)

    # Checkpoints

    def _saved_names(self) -> tuple[str, ...]:
        if self.optimizer is None:
            return ("format",)
        has_table_groups = _table_groups.by_name(self.optimizer.param_groups)
        return ("format", *_SAVED_SETTINGS, *(["table_lr"] if has_table_groups else []))

    def _extra_entries(self) -> State:
        """Tensors, so that tools which expect nothing else can store them."""
        # In small numbers, which survive an average over state dicts.
        entries = {"format": torch.tensor([FORMAT, *self._layout.shape_mark], device="cpu")}
        if self.optimizer is not None:
            group = self.optimizer.param_groups[0]
            for name, dtype in _SAVED_SETTINGS.items():
                value = group[name] if name == "seed" else float(group[name])
                entries[name] = torch.tensor(value, dtype=dtype, device="cpu")
            if "table_lr" in self._saved_names():
                groups = self.optimizer.param_groups
                entries["table_lr"] = _table_groups.saved_rates(groups, self._layout)
        return entries

    def _require_format(self, saved: Tensor) -> None:
        version, *mark = saved.double().round().long().tolist()
        require_format(version, f"{self._layout.label}: the checkpoint")
        if mark != self._layout.shape_mark:
            raise ArgumentError(
                "the checkpoint's tables differ in name, order or shape from this module's: "
                + self.extra_repr()
            )

    def _settings_in(self, entries: State) -> list[tuple[dict[str, Any], str, Any]]:
        """Checks the entries. Returns the groups that they change, each with a key and a value."""
        groups = [] if self.optimizer is None else self.optimizer.param_groups
        settings = []
        for name, saved in entries.items():
            if saved.is_meta:
                continue
            if name == "format":
                self._require_format(saved)
            elif name == "table_lr":
                rates = _table_groups.match_rates(groups, self._layout, saved)
                settings += [(group, "lr", lr) for group, lr in rates]
            elif groups:
                settings.append((groups[0], name, saved.item()))
        return settings

    def _load_entries(self, entries: State) -> None:
        for group, name, value in self._settings_in(entries):
            if isinstance(group[name], Tensor):
                group[name].fill_(value)
            else:
                group[name] = value

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._layout.keyed:
            _keyed_state_dict.save(self, destination, prefix)
        if self._homes is not None:
            _cached.save(self, self._homes, destination, prefix)
        destination.update({prefix + key: value for key, value in self._extra_entries().items()})
        metadata = _torch_private.metadata_of(destination).get(prefix[:-1], {})
        metadata[MARK] = self._layout.state_mark
        tables = self._layout.without_caches.tables
        metadata[ROWS] = {each.name: each.rows for each in tables if not each.is_keyed}

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *more: Any,
    ) -> None:
        names = self._saved_names()
        saved = {key: state_dict.pop(prefix + key) for key in names if prefix + key in state_dict}
        missing_keys.extend(prefix + key for key in names if key not in saved)
        if "format" in saved:
            self._require_format(saved["format"])
        self._settings_in(saved)
        if any(prefix + name in state_dict for name in self._state_names()[1:]):
            require_same_tables(local_metadata.get(MARK), self._layout)
        assigns, at_home = local_metadata.get("assign_to_params_buffers", False), None
        if self._homes is not None:
            at_home = _cached.start_loading(self, self._homes, state_dict, prefix, assigns)
        if self._layout.keyed:
            _keyed_state_dict.load(self, state_dict, prefix, assigns, missing_keys)
        for key in (prefix + name for name in _PARAMETERS if prefix + name in state_dict):
            state_dict[key] = state_dict[key].detach()  # or assigning would take another's Owner
        if self.optimizer is not None:
            pairs = ((state_dict.get(prefix + key), own) for key, own in self._state().items())
            given = [(a, b) for a, b in pairs if a is not None]
            self.optimizer._lent.call_in([*given, *(at_home.in_place if at_home else ())])
        with self._owner.let_go():
            super()._load_from_state_dict(
                state_dict, prefix, local_metadata, strict, missing_keys, *more
            )
        self._load_entries(saved)
        if at_home is not None and self._slots is not None:
            self._slots.follow(lambda probe: self.weight.new_empty(0))  # which may be another now
        self._connect()
        if at_home is not None:
            at_home.commit()


def _keep_in_files(owner: Owner, weight: Tensor) -> None:
    """Before the assignment, so that a refusal leaves both modules as they were."""
    if is_dtensor(weight):
        _refuse_files(owner, "sharded")
    elif (other := owner_of(weight)) is not None and other is not owner and other.norm is not None:
        for each in (owner, other):
            _refuse_files(each, "shared between modules")


def _refuse_files(owner: Owner, what: str) -> None:
    if (folder := owner.tables.folder) is not None:
        raise ArgumentError(f"the tables are in '{folder.path}', so they cannot be {what}")


def _moved(state: Tensor, fn: Callable[[Tensor], Tensor]) -> Tensor:
    probe = fn(state.new_empty(0))
    return fn(state) if probe.dtype is state.dtype else state.to(probe.device)


def _placed(norm: torch.nn.Parameter, new: torch.nn.Parameter) -> torch.nn.Parameter:
    """The same Parameter if it can be, since an optimizer may hold it."""
    if norm.is_meta or new.is_meta:
        return new
    norm.data = new.data
    return norm
