"""Flat tensors of a layout that has keyed tables, in the form that a state dict has them.

Slots differ between capacities and back ends, so a keyed table's values are listed by key. The
flat tensor keeps the other tables, and each keyed one's row 0, from which new keys start.
"""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .._devices import allocate_zeros
from .._errors import ArgumentError
from .._layout import Layout, Parts
from .._optim import _optimizer_state
from .._optim._optimizer_state import State

if TYPE_CHECKING:
    from .._optim._optimizer_base import OptimizerBase
    from ._slots import Slots

PartsOf = Callable[[Layout], Parts]
Keys = Mapping[int, Tensor]  # of each keyed table, on the CPU, in the order of the slots


class ByKey(NamedTuple):
    """A flat tensor, split into its keyed tables and all the rest."""

    rest: Tensor
    tables: dict[int, tuple[Tensor, Tensor]]  # keys on the CPU, and their values


def entry_name(layout: Layout, index: int, name: str) -> str:
    return f"keyed.{layout.tables[index].name}.{name}"


def parts_for(optimizer: "OptimizerBase | None", name: str) -> PartsOf:
    if optimizer is None or name == "weight":
        return lambda layout: layout.weights
    return functools.partial(_optimizer_state.parts_of, optimizer, name=name)


def with_values(layout: Layout, parts: Parts) -> list[int]:
    """Lists the keyed tables that have a part here. A frozen one has none in a state."""
    return [index for index in layout.keyed if parts.shapes[index][0]]


def keys_in(slots: "Slots") -> Keys:
    return {index: slots.read(index).rows[0] for index in slots.layout.keyed}


def listed(flat: Tensor, parts: Parts, index: int, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Returns one table's keys in ascending order, and a copy of their values."""
    keys, order = keys.sort()
    return keys, parts.view(flat.detach(), index).index_select(0, (order + 1).to(flat.device))


def rest_of(flat: Tensor, layout: Layout, parts_of: PartsOf) -> Tensor:
    """Returns a copy of a flat tensor in which each keyed table has only its row 0."""
    parts, smaller = parts_of(layout), parts_of(layout.without_keys)
    rest = allocate_zeros([smaller.size], flat.dtype, flat.device)
    for index, shape in enumerate(smaller.shapes):
        smaller.view(rest, index).copy_(parts.view(flat.detach(), index)[: shape[0]])
    return rest


def by_key(flat: Tensor, layout: Layout, parts_of: PartsOf, keys: Keys) -> ByKey:
    parts = parts_of(layout)
    tables = {k: listed(flat, parts, k, keys[k]) for k in with_values(layout, parts)}
    return ByKey(rest_of(flat, layout, parts_of), tables)


def by_slot(given: ByKey, layout: Layout, parts_of: PartsOf, keys: Keys, like: Tensor) -> Tensor:
    """Undoes by_key, for tables whose slots hold `keys`.

    A key that has no values gets those of row 0, and values for other keys are left out.
    """
    parts = parts_of(layout)
    flat = allocate_zeros([parts.size], like.dtype, like.device)
    _optimizer_state.copy_tables(flat, parts, given.rest.detach(), parts_of(layout.without_keys))
    for index, (own_keys, values) in given.tables.items():
        view = parts.view(flat, index)
        view[1:] = view[0].clone()
        if torch.equal(own_keys, keys[index]):
            view[1 : len(values) + 1].copy_(values.detach())
        elif len(own_keys):
            ordered, order = own_keys.sort()
            places = torch.searchsorted(ordered, keys[index]).clamp_(max=len(ordered) - 1)
            found = (ordered[places] == keys[index]).nonzero()[:, 0]
            picked = values.detach()[order[places[found]].to(values.device)]
            view[(found + 1).to(flat.device)] = picked.to(view)
    return flat


def require_entry(
    name: str, given: object, shape: tuple[int | None, ...], is_float: bool
) -> Tensor:
    """Checks and returns one entry of a checkpoint. None in `shape` stands for any length."""
    if isinstance(given, Tensor) and not given.is_meta and given.dim() == len(shape):
        fits = all(size in (None, found) for size, found in zip(shape, given.shape, strict=True))
        if fits and (given.is_floating_point() if is_float else given.dtype is torch.int64):
            return given if is_float else given.cpu()
    found = f"a {type(given).__name__}"
    if isinstance(given, Tensor):
        found = f"{given.dtype} of shape {tuple(given.shape)} on {given.device}"
    sizes = ", ".join("any" if size is None else str(size) for size in shape)
    raise ArgumentError(
        f"the checkpoint's {name} is {found}, but must be "
        f"{'floating point' if is_float else 'int64'} of shape ({sizes})"
    )


# An optimizer's state


def _flat_names(state: Mapping[str, Tensor]) -> list[str]:
    return [name for name in state if name != "step" and not name.startswith("keyed.")]


def saved_state(slots: "Slots", optimizer: "OptimizerBase", state: State) -> State:
    if (waiting := slots.states.waiting.get(optimizer)) is not None:
        return dict(waiting)
    slots.states.require_current(optimizer, slots.owner)
    saved, layout = dict(state), slots.layout
    with slots.owner.lock:
        keys = keys_in(slots)
        for name in _flat_names(state):
            saved[name], tables = by_key(state[name], layout, parts_for(optimizer, name), keys)
            for index, (own_keys, values) in tables.items():
                saved[entry_name(layout, index, "keys")] = own_keys
                saved[entry_name(layout, index, name)] = values
    return saved


def read_state(layout: Layout, optimizer: "OptimizerBase", saved: State) -> dict[str, ByKey]:
    found = {}
    for name in _flat_names(saved):
        if name not in _optimizer_state.known_names(optimizer):
            raise ArgumentError(
                f"{type(optimizer).__name__}: the saved state of {layout.label} has {name}, which "
                "this optimizer lacks"
            )
        parts, tables = parts_for(optimizer, name)(layout.without_keys), {}
        for index in with_values(layout, parts):
            of_keys, of_values = (entry_name(layout, index, each) for each in ("keys", name))
            keys = require_entry(of_keys, saved.get(of_keys), (None,), False)
            shape = (len(keys), *parts.shapes[index][1:])
            tables[index] = keys, require_entry(of_values, saved.get(of_values), shape, True)
        found[name] = ByKey(require_entry(name, saved[name], (parts.size,), True), tables)
    return found


def lacks_keys(state: Mapping[str, ByKey], keys: Keys) -> bool:
    tables = next((each.tables for each in state.values()), {})
    return any(not torch.isin(own, keys[index]).all() for index, (own, _) in tables.items())


def loaded_state(slots: "Slots", optimizer: "OptimizerBase", saved: State) -> tuple[State, bool]:
    """Returns saved state by slot, and whether some must wait until the module loads its keys."""
    layout, keys = slots.layout, keys_in(slots)
    given = read_state(layout, optimizer, saved)
    state = {name: value for name, value in saved.items() if name == "step"}
    like = slots.map.new_empty(0, dtype=torch.float32)
    for name, each in given.items():
        state[name] = by_slot(each, layout, parts_for(optimizer, name), keys, like)
    return state, lacks_keys(given, keys)
