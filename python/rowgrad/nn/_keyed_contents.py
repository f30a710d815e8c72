"""Takes keyed tables out of a module and puts them in, as a checkpoint does.

One table's contents are tensors by name. In the first five, entry k belongs to key k:

    keys        int64, ascending when saved, and in any order when loaded
    weight      the rows
    sum, ...    each state of the module's own optimizer, unless the table is frozen
    last_used   the clock after the last call that had the key
    lookups     under LFU, and otherwise zeros
    candidates  three rows: the keys that await admission, their last uses and their lookups
    counts      the fields of _slots.Counts
    seed        of new rows
    most_ids    a bound on the batches so far, for which a table that evicts keeps candidates
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _torch_private
from .._errors import ArgumentError
from .._interrupts import Uninterrupted
from .._kernels import Tables
from .._layout import TableSpec
from .._mapped import _by_key
from .._mapped._by_key import ByKey, Keys, entry_name, parts_for, require_entry
from .._mapped._room import MOST_SLOTS, doubled
from .._mapped._slots import Counts, MapContents, Slots, maps_of, new_map
from .._optim import _optimizer_base
from .._optim._optimizer_state import State
from .._parameters import own_gradient, replace_values, set_own_gradient

if TYPE_CHECKING:
    from ._flat_tables import FlatTables

OF_THE_MAP = ("keys", "last_used", "lookups", "candidates", "counts", "seed", "most_ids")


def _slots_of(module: "FlatTables") -> Slots:
    assert module._slots is not None
    return module._slots


def flat_tensors(module: "FlatTables") -> State:
    state = {name: each for name, each in module._state().items() if name != "step"}
    return {"weight": module.weight.detach(), **state}


def value_names(module: "FlatTables", index: int) -> list[str]:
    return ["weight"] if module._layout.tables[index].frozen else [*flat_tensors(module)]


def _in_order(entries: Tensor) -> Tensor:
    return entries[:, entries[0].argsort()]


def keys_and_rows(module: "FlatTables", index: int) -> tuple[Tensor, Tensor]:
    with module._owner.lock:
        _slots_of(module).require_own_rows()
        keys = _slots_of(module).read(index).rows[0]
        return _by_key.listed(module.weight, module._layout.weights, index, keys)


def export_table(module: "FlatTables", index: int) -> State:
    """Copies a table's contents: rows and state on the module's device, the rest on the CPU."""
    slots, flats = _slots_of(module), flat_tensors(module)
    with slots.owner.lock:
        slots.require_own_rows()
        layout, (rows, candidates, counts) = slots.layout, slots.read(index)
        contents = dict(zip(OF_THE_MAP, map(Tensor.clone, _in_order(rows)), strict=False))
        for name in value_names(module, index):
            parts = parts_for(module.optimizer, name)(layout)
            contents[name] = _by_key.listed(flats[name], parts, index, rows[0])[1]
    mapping = layout.tables[index].mapping
    assert mapping is not None
    numbers = {"counts": counts, "seed": mapping.seed, "most_ids": slots.room.most_ids}
    contents["candidates"] = _in_order(candidates)
    return contents | {name: torch.tensor(each, device="cpu") for name, each in numbers.items()}


def import_tables(
    module: "FlatTables",
    tables: Mapping[int, State],
    rest: Mapping[str, Tensor] | None = None,
    assigns: bool = False,
) -> None:
    """Replaces these keyed tables, all or none. One that does not evict grows if it must.

    Every optimizer keeps its state for the keys that stay, where none is given.

    Args:
        rest: the flat tensors that are to be replaced too, as `_by_key.rest_of` gives them.
        assigns: whether the module takes a new Parameter, of the dtype and device of `rest`.
    """
    with torch.inference_mode(module.weight.is_inference()), torch.no_grad(), module._owner.lock:
        _Import(module, tables, rest or {}, assigns).commit()


class _Import:
    """One import. Its constructor checks and allocates everything, so `commit` cannot fail."""

    def __init__(
        self,
        module: "FlatTables",
        tables: Mapping[int, State],
        rest: Mapping[str, Tensor],
        assigns: bool,
    ) -> None:
        self.module, self.slots, self.assigns = module, _slots_of(module), assigns
        self.before, self.weight = self.slots.layout, module.weight
        if any(queue.entries for queue in module._owner.open_queues()):
            raise ArgumentError(
                f"{self.before.label}: a gradient is waiting for its step; load keyed tables after "
                "step() or zero_grad()"
            )
        mapped = [k for k, table in enumerate(self.before.tables) if table.mapping is not None]
        maps = {index: self.slots.read(index) for index in mapped}
        self.old_keys = {index: maps[index].rows[0] for index in self.before.keyed}
        is_whole = len(tables) == len(self.before.keyed)
        bounds = [int(self._entry(k, each, "most_ids", ())) for k, each in tables.items()]
        self.most_ids = min(max([*bounds, 0 if is_whole else self.slots.room.most_ids]), MOST_SLOTS)
        specs = [*self.before.tables]
        for index, contents in tables.items():
            specs[index], maps[index] = self._fitted(index, contents)
        self.layout = self.before.replace(tables=specs)
        self.keys: Keys = {index: maps[index].rows[0] for index in self.layout.keyed}

        like = rest["weight"] if assigns and "weight" in rest else self.weight
        self.map = new_map(self.layout, like.device)
        writer = maps_of(Tables(self.layout), self.map)
        for index, each in maps.items():
            writer.write(self.map, index, *each)

        self.states: dict[Any, State] = {}
        self.unmatched: list[Any] = []  # optimizers that have loaded keys which are still missing
        self.values = self._placed(None, "weight", self.weight, like, tables, rest)
        for index in self.layout.keyed:
            self.layout.weights.view(self.values, index)[0] = 0
        self.gradient = None if assigns else own_gradient(self.weight)
        if self.gradient is not None:
            self.gradient = self._placed(None, "weight", self.gradient, like, {}, {})
        for optimizer in _optimizer_base.alive:
            if optimizer is module.optimizer:
                self._place_state(optimizer, like, tables, rest)
            elif optimizer.state.get(self.weight) and not assigns:
                self._place_state(optimizer, like, {}, {})

    def _entry(
        self, index: int, contents: State, name: str, shape: Any, is_float: bool = False
    ) -> Tensor:
        full_name = entry_name(self.before, index, name)
        return require_entry(full_name, contents.get(name), shape, is_float)

    def _fitted(self, index: int, contents: State) -> tuple[TableSpec, MapContents]:
        """The table that holds the contents, and its part of the map."""
        keys = self._entry(index, contents, "keys", (None,))
        scores = [
            self._entry(index, contents, name, keys.shape) for name in ("last_used", "lookups")
        ]
        candidates = self._entry(index, contents, "candidates", (3, None))
        counts = Counts(*self._entry(index, contents, "counts", (len(Counts._fields),)).tolist())
        table = self.slots.room.with_candidates(self.before, self.most_ids)[index]
        table = table.with_mapping(seed=int(self._entry(index, contents, "seed", ())))
        if table.grows:
            table = table._replace(rows=doubled(table.rows - 1, len(keys)) + 1)
            if 0 < table.candidates < candidates.shape[1]:
                table = table.with_mapping(
                    candidates=doubled(table.candidates, candidates.shape[1])
                )
        elif len(keys) >= table.rows:
            raise ArgumentError(
                f"table '{table.name}': the checkpoint has {len(keys)} keys, but the capacity is "
                f"{table.rows - 1}; nothing has changed"
            )
        if (extra := candidates.shape[1] - table.candidates) > 0:  # the oldest are dropped
            candidates = _in_order(candidates)
            candidates = candidates[:, candidates[1].argsort(stable=True)[extra:]]
            counts = counts._replace(forgotten=counts.forgotten + extra * bool(table.candidates))
        return table, MapContents(torch.stack([keys, *scores]), candidates, counts)

    def _placed(
        self,
        optimizer: Any,
        name: str,
        current: Tensor | ByKey,
        like: Tensor,
        tables: Mapping[int, State],
        rest: Mapping[str, Tensor],
    ) -> Tensor:
        """A flat tensor for the new layout. What is not given comes from the current one."""
        parts_of, values = parts_for(optimizer, name), {}
        parts = parts_of(self.before)
        for index in _by_key.with_values(self.before, parts):
            if name in tables.get(index, ()) or (index in tables and name == "weight"):
                shape = (len(self.keys[index]), *parts.shapes[index][1:])
                given = self._entry(index, tables[index], name, shape, True)
                values[index] = self.keys[index], given
            elif isinstance(current, ByKey):
                values[index] = current.tables[index]
            else:
                values[index] = _by_key.listed(current, parts, index, self.old_keys[index])
        if name in rest:
            flat = require_entry(name, rest[name], (parts_of(self.before.without_keys).size,), True)
        elif isinstance(current, ByKey):
            flat = current.rest
        else:
            flat = _by_key.rest_of(current, self.before, parts_of)
        return _by_key.by_slot(ByKey(flat, values), self.layout, parts_of, self.keys, like)

    def _place_state(
        self, optimizer: Any, like: Tensor, tables: Mapping[int, State], rest: Mapping[str, Tensor]
    ) -> None:
        like = like.new_empty(0, dtype=torch.float32)
        current: dict[str, Any] = dict(optimizer.state[self.weight])
        del current["step"]
        if (waiting := self.slots.states.waiting.get(optimizer)) is not None:
            current = _by_key.read_state(self.before, optimizer, waiting)
            if not current.keys() <= rest.keys() and _by_key.lacks_keys(current, self.keys):
                self.unmatched.append(optimizer)
        self.states[optimizer] = {
            name: self._placed(optimizer, name, each, like, tables, rest)
            for name, each in current.items()
        }

    def commit(self) -> None:
        module, slots, weight = self.module, self.slots, self.weight
        with Uninterrupted():
            for optimizer, new in self.states.items():
                state = optimizer.state[weight]
                for name, each in new.items():  # in place if it fits, as for a captured graph
                    fits = each.shape == state[name].shape and not self.assigns
                    state[name] = state[name].copy_(each) if fits else each
                if optimizer in slots.states.waiting and optimizer not in self.unmatched:
                    slots.states.note_loaded(optimizer, None)
            if self.values.shape == weight.shape and not self.assigns:
                weight.copy_(self.values)
            elif not self.assigns:
                replace_values(self.layout.label, weight, self.values)
                _torch_private.increment_versions([weight])
            if slots.homes is not None:
                slots.homes.guard.accept(weight)
                for optimizer in self.states:
                    slots.homes.accept_state(optimizer)
            set_own_gradient(weight, self.gradient)
            module._owner.clear()
            module._take_slots(self.layout, self.map)
            slots.room.most_ids = self.most_ids
            earlier = slots.in_use
            slots.begin_era()
            if self.gradient is not None:
                slots.in_use.take_over(earlier)
            if self.assigns:
                module.weight = torch.nn.Parameter(self.values, weight.requires_grad)
