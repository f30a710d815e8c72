"""An optimizer's state for a weight in a file, which is kept in the weight's folder."""

import gc
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch import Tensor

from .._errors import ArgumentError
from .._gradient._owner import owner_of
from .._optim import _optimizer_state, _table_groups
from .._optim._optimizer_state import State
from . import _files
from ._folder import Folder

if TYPE_CHECKING:
    from .._optim._optimizer_base import OptimizerBase


def folder_of(weight: Tensor) -> Folder | None:
    """Returns a table-batched weight's folder. A Parameter made from a view of one has none."""
    return None if (owner := owner_of(weight)) is None else owner.tables.folder


def _name_of(optimizer: "OptimizerBase") -> str:
    return next(c.__name__ for c in type(optimizer).__mro__ if c.__module__.startswith("rowgrad."))


def take(optimizer: "OptimizerBase", weight: Tensor, folder: Folder, kind: str) -> State:
    """Gives the optimizer the folder's state, and makes what else the kind needs."""
    folder.require_in_place(weight)
    _require_free(optimizer, weight, folder)
    if stored := folder.manifest["optimizer"]:
        optimizer._adopt_kind(stored["kind"])
    optimizer._adopt_kind(kind)
    names, layout = optimizer._state_names, optimizer._layout_of(weight, 0)
    shapes = {"step": (), **_optimizer_state.shapes_of(optimizer, weight, layout, names)}
    for name, shape in shapes.items():
        folder.require_shape(name, shape)
    if missing := [name for name in shapes if name not in folder.files]:
        with folder.drafting():
            _reset(optimizer, weight, {name: folder.draft(name, shapes[name]) for name in missing})
            described = {"name": _name_of(optimizer), "kind": optimizer._kind, "state": names}
            folder.commit(optimizer=described)
    folder.stepper = weakref.ref(optimizer)
    held = optimizer.state.get(weight) or {}
    folder.require_in_place(weight, *held.values())
    state = {name: held[name] if name in held else folder.files[name].tensor() for name in shapes}
    optimizer.state[weight] = state
    return state


def take_stored(optimizer: "OptimizerBase") -> None:
    """Gives an optimizer the state that its weights' folders hold, even before its first step."""
    for weight in optimizer._parameters():
        if (folder := folder_of(weight)) is None or optimizer.state.get(weight):
            continue
        if _is_for(optimizer, weight, folder):
            take(optimizer, weight, folder, optimizer._kind)


def _is_for(optimizer: "OptimizerBase", weight: Tensor, folder: Folder) -> bool:
    """Whether the folder's state is this optimizer's. One may hold the weight and never step it."""
    owner = owner_of(weight)
    may_step = owner is not None and owner.own_optimizer() in (None, optimizer)
    return may_step and folder.manifest["optimizer"].get("name") == _name_of(optimizer)


def refuse_sharing(optimizer: "OptimizerBase") -> None:
    for folder in filter(None, map(folder_of, optimizer._parameters())):
        raise ArgumentError(f"the state in '{folder.path}' cannot be put in shared memory")


def _require_free(optimizer: "OptimizerBase", weight: Tensor, folder: Folder) -> None:
    if (stored := folder.manifest["optimizer"]) and stored["name"] != _name_of(optimizer):
        raise ArgumentError(
            f"'{folder.path}' holds the state of {stored['name']}, not of {_name_of(optimizer)}; "
            "to change optimizers, load the rows into a module with another path"
        )
    if folder.stepper() not in (None, optimizer):
        gc.collect()
    if (other := folder.stepper()) not in (None, optimizer) and other.state.get(weight):
        raise ArgumentError(
            f"'{folder.path}' holds one optimizer's state, and another has it; delete that first"
        )


def _reset(optimizer: "OptimizerBase", weight: Tensor, state: State) -> None:
    layout, named = optimizer._layout_of(weight, 0), _table_groups.by_name(optimizer.param_groups)
    group = _table_groups.holding(optimizer.param_groups, weight)[0]
    tables = _table_groups.of_each(named, group, layout)
    _optimizer_state.reset(optimizer, state, layout, group, tables)


class Loading:
    """The part of an optimizer's load_state_dict that goes into files."""

    def __init__(self, optimizer: "OptimizerBase") -> None:
        self.optimizer = optimizer
        self.loads: list[tuple[Tensor, State, State]] = []  # a weight, its state, and the saved one

    def takes(self, weight: Tensor, given: Mapping[str, Tensor], kind: str | None = None) -> bool:
        if (folder := folder_of(weight)) is None:
            return False
        if given or _is_for(self.optimizer, weight, folder):
            state = take(self.optimizer, weight, folder, kind or self.optimizer._kind)
            self.loads.append((weight, state, dict(given)))
        return True

    def finish(self) -> None:
        """Copies the state in, once the groups are loaded. What was not saved starts afresh."""
        for weight, state, given in self.loads:
            self.optimizer.state[weight] = state
            folder = folder_of(weight)
            assert folder is not None
            with folder.rewriting(state):
                _reset(self.optimizer, weight, {k: v for k, v in state.items() if k not in given})
                for name, value in given.items():
                    _files.copy(state[name], value)
