"""Saves and loads an optimizer's state dict.

The state of keyed tables is saved by key, that of cached tables whole, and that of tables in files
is loaded into the files. A load checks every parameter's state before it changes any.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .. import _torch_private
from .._cached import _home_checkpoints
from .._distributed import is_dtensor
from .._errors import ArgumentError
from .._gradient._owner import owner_of
from .._mapped import _by_key
from .._on_disk import _stored_state
from . import _torch_state
from ._optimizer_state import (
    MARK,
    State,
    allocate_state,
    kind_with,
    require_format,
    require_same_tables,
    shapes_of,
)

if TYPE_CHECKING:
    from ._optimizer_base import OptimizerBase


class Lent:
    """The tensors in state dicts that share the state's memory.

    Loading writes the state in place, since views and captured graphs point into it. That would
    change earlier state dicts too, so those that are still alive first get memory of their own.
    """

    def __init__(self) -> None:
        self._aliases: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def lend(self, tensor: Tensor) -> Tensor:
        if is_dtensor(tensor):
            return tensor
        alias = tensor.detach()
        self._aliases[id(alias)] = alias
        return alias

    def copy_before_load(self, but: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Gives the lent tensors memory of their own, before a load overwrites the state.

        `but` pairs each tensor to be loaded with its target. One that is its own target can stay.
        """
        same = {id(a) for a, b in but if id(a) in self._aliases and a.is_set_to(b)}
        for key, alias in [*self._aliases.items()]:
            if key not in same:
                alias.data = alias.clone()
                del self._aliases[key]


def saved(
    optimizer: "OptimizerBase", parameters: list[Tensor], state_dict: dict[str, Any]
) -> dict[str, Any]:
    """Completes the state dict that torch has made for `parameters`.

    Under Combined, some of those parameters are the other optimizer's, and are left as they are.
    """
    others = {index for index, each in enumerate(parameters) if each not in optimizer.state}
    lend = functools.partial(_torch_private.map_only, Tensor, optimizer._lent.lend)
    result = collections.OrderedDict(state_dict)
    states = result["state"] = {
        key: state if key in others else lend(state) for key, state in state_dict["state"].items()
    }
    owners = [*map(owner_of, parameters)]
    for index, owner in enumerate(owners):
        if owner is None or index in others or index not in states:
            continue
        if owner.slots and owner.layout.keyed:
            states[index] = _by_key.saved_state(owner.slots, optimizer, states[index])
        if owner.layout.cached:
            states[index] = _home_checkpoints.saved_state(owner, optimizer, states[index])
    marks = {index: owner.layout.state_mark for index, owner in enumerate(owners) if owner}
    if not marks:
        return dict(result)
    _torch_private.set_metadata(result, {MARK: marks})
    return result


def marks_of(state_dict: dict[str, Any]) -> dict[int, Any]:
    """Returns the saved state_mark of each table-batched weight, by its index."""
    marks: dict[int, Any] = _torch_private.metadata_of(state_dict).get(MARK, {})
    return marks


def load(
    optimizer: "OptimizerBase", state_dict: dict[str, Any], load_groups: Callable[[Any], None]
) -> None:
    """Loads the state here, and leaves the groups to `load_groups`, which is torch's method."""
    name = type(optimizer).__name__
    if _torch_state.is_torchs(optimizer, state_dict):
        state_dict = _torch_state.converted(optimizer, state_dict)
    for group in state_dict["param_groups"]:
        require_format(group.get("format"), f"{name}: the state dict")
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    marks = marks_of(state_dict)
    in_files = _stored_state.Loading(optimizer)
    loaded = []  # each parameter, the state to write, and the saved values
    restarted = []  # the state of a module's own optimizer, if the state dict has none for it
    at_home = []  # the loads of cached tables' state
    kinds = set()
    # For each keyed module's Slots, any saved state whose keys the module has yet to load.
    waiting: dict[Any, State | None] = {}
    for index, (key, parameter) in enumerate(zip(keys, optimizer._parameters(), strict=False)):
        owner, state = owner_of(parameter), optimizer.state.get(parameter)
        is_own = owner is not None and owner.own_optimizer() is optimizer
        slots = owner.slots if owner is not None and owner.layout.keyed else None
        if slots is not None:
            waiting[slots] = None
        if not (given := state_dict["state"].get(key)):
            # A module's own optimizer cannot do without its state, which is the module's buffers.
            if not in_files.takes(parameter, {}) and owner and is_own and state:
                restarted.append((parameter, state, owner.layout))
            continue
        layout = optimizer._layout_of(parameter, index)
        if owner is not None and owner.layout.cached and len(given) > 1:
            require_same_tables(marks.get(index), layout)
            at_home.append(_home_checkpoints.start_loading(owner, optimizer, given))
            given = {**given, **at_home[-1].flats}
        if slots is not None:
            if len(given) > 1:
                require_same_tables(marks.get(index), layout)
            by_slot, waits = _by_key.loaded_state(slots, optimizer, given)
            waiting[slots] = {k: v.clone() for k, v in given.items()} if waits else None
            given = by_slot
        kind = optimizer._kind if is_own else kind_with(optimizer, given)
        names = optimizer._names_of(kind)
        needed = {"step": (), **shapes_of(optimizer, parameter, layout, names)}
        found = {entry: tuple(value.shape) for entry, value in given.items()}
        if found != needed:
            raise ArgumentError(
                f"{name}: the saved state of {layout.label} is {found}, not {needed}"
            )
        if names:
            require_same_tables(marks.get(index), layout)
        if in_files.takes(parameter, given, kind):
            continue
        if not (state and _can_take(state, parameter, needed)):
            state = allocate_state(optimizer, parameter, layout, names)
        loaded.append((parameter, state, dict(given)))
        kinds.add(kind)

    # Torch checks the groups, and only then is any state written.
    load_groups({**state_dict, "state": {}})
    pairs = [(given[k], state[k]) for _, state, given in (*loaded, *in_files.loads) for k in given]
    optimizer._lent.copy_before_load(
        [*pairs, *(pair for each in at_home for pair in each.in_place)]
    )
    in_files.finish()
    for parameter, state, given in loaded:
        for key, value in state.items():
            if is_dtensor(value):
                from . import _sharded_parameter

                _sharded_parameter.load(value, given[key])
            else:
                value.copy_(given[key])
        optimizer.state[parameter] = state
    for each in at_home:
        each.commit()
    for kind in kinds:
        optimizer._adopt_kind(kind)
    for parameter, state, layout in restarted:
        optimizer.state[parameter] = state
        optimizer._reset(state, layout)
    for slots, early in waiting.items():
        slots.states.note_loaded(optimizer, early)


def _can_take(state: State, parameter: Tensor, shapes: dict[str, tuple[int, ...]]) -> bool:
    """Whether the state can be loaded in place. It cannot after a move, or for a DTensor."""
    return (
        not is_dtensor(parameter)
        and state.keys() == shapes.keys()
        and all(
            state[key].shape == shape and state[key].device == parameter.device
            for key, shape in shapes.items()
        )
    )
