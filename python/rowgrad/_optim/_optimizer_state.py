"""An optimizer's state for one weight: its shapes, its first values, and its growth."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .. import _core
from .._devices import allocate
from .._distributed import is_dtensor
from .._errors import ArgumentError
from .._layout import Layout, Parts
from .._on_disk import _files
from . import _table_groups
from ._table_groups import Group

if TYPE_CHECKING:
    from ._optimizer_base import OptimizerBase

FORMAT = 1  # the version of the state dicts
# A state dict's metadata has Layout.state_mark under MARK, and each table's rows under ROWS.
MARK = "rowgrad_tables"
ROWS = "rowgrad_rows"

State = dict[str, Tensor]


def require_format(version: object, what: str) -> None:
    if version != FORMAT:
        hint = "; it is not one that rowgrad has saved" if version is None else ""
        raise ArgumentError(
            f"{what} has the format {version}, but rowgrad {_core.version} reads only {FORMAT}"
            + hint
        )


def require_same_tables(mark: object, layout: Layout) -> None:
    """Refuses flat state that is for other tables, whatever its size. Older state has no mark."""
    if mark is not None and mark != layout.state_mark:
        raise ArgumentError(
            f"{layout.label}: the saved state is for tables that differ in name, order or shape, "
            "or in which of them are frozen"
        )


def is_one_row(shape: torch.Size) -> bool:
    """Rows lie along the first dimension. A vector is one row, unless it is too wide."""
    return len(shape) < 2 and shape.numel() <= _core.max_width


def shapes_of(
    optimizer: "OptimizerBase", weight: Tensor, layout: Layout, names: Iterable[str]
) -> dict[str, tuple[int, ...]]:
    """Returns each state's shape. That is the weight's if it has a value for each element."""
    shapes = {}
    for name in names:
        parts = parts_of(optimizer, layout, name)
        is_alike = parts.size == weight.numel() and len(parts.shapes[0]) == 2
        shapes[name] = tuple(weight.shape) if is_alike else (parts.size,)
    return shapes


def parts_of(optimizer: "OptimizerBase", layout: Layout, name: str) -> Parts:
    """Returns where each table's part of the named state lies."""
    kinds = (optimizer._kind, *optimizer._other_kinds)
    kind = next(each for each in kinds if name in optimizer._names_of(each))
    return layout.state(kind, optimizer._names_of(kind).index(name))


def new_state(optimizer: "OptimizerBase", weight: Tensor, layout: Layout) -> State:
    """Makes the state of a new module's own optimizer, with its first values."""
    _table_groups.require_tables(optimizer.param_groups, [layout])
    state = allocate_state(optimizer, weight, layout, optimizer._state_names)
    optimizer._reset(state, layout)
    return state


def allocate_state(
    optimizer: "OptimizerBase", weight: Tensor, layout: Layout, names: Iterable[str]
) -> State:
    """Allocates the step count and the named states, and leaves them uninitialised."""
    folder = _files.folder_drafting(weight)
    with torch.inference_mode(False):
        state = {"step": torch.empty((), dtype=torch.int64, device=weight.device)}
        for name, shape in shapes_of(optimizer, weight, layout, names).items():
            if folder is not None:
                state[name] = folder.draft(name, shape)
            elif is_dtensor(weight):
                from . import _sharded_parameter

                state[name] = _sharded_parameter.new_state(weight, shape, is_one_row(weight.shape))
            else:
                state[name] = allocate(shape, torch.float32, weight.device)
    return state


def reset(
    optimizer: "OptimizerBase", state: State, layout: Layout, group: Group, tables: Sequence[Group]
) -> None:
    """Gives the state its first values, which are zeros except for Adagrad's sums.

    `tables` has each table's settings, if any differ.
    """
    key = "initial_accumulator_value"
    for name, tensor in state.items():
        if name != "sum" or key not in optimizer.defaults:
            _files.fill(tensor, 0)
            continue
        _files.fill(tensor, optimizer._setting(group, key))
        for index, own in enumerate(tables):
            part = parts_of(optimizer, layout, name).view(tensor, index)
            _files.fill(part, optimizer._setting(own, key))


# Growth


def is_smaller(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether these are the shapes of a table before and after it has gained rows."""
    return len(first) == len(second) > 0 and first[0] < second[0] and first[1:] == second[1:]


def copy_tables(target: Tensor, parts: Parts, source: Tensor, source_parts: Parts) -> None:
    """Copies each table of a flat tensor to the start of the same table in a larger one."""
    for index, shape in enumerate(source_parts.shapes):
        _files.copy(parts.view(target, index)[: shape[0]], source_parts.view(source, index))


def enlarged(
    optimizer: "OptimizerBase",
    state: Mapping[str, Tensor],
    weight: Tensor,
    layout: Layout,
    group: Group,
    smaller: Layout | None = None,
    groups: Sequence[Group] = (),
) -> State:
    """A copy of the state for `weight`, whose new rows start afresh.

    `smaller` is the layout that the state is for, if it is a table-batched weight's. Its tables'
    own settings are among `groups`.
    """
    names = [name for name in state if name != "step"]
    result = allocate_state(optimizer, weight, layout, names)
    named = {} if smaller is None else _table_groups.by_name(groups)
    reset(optimizer, result, layout, group, _table_groups.of_each(named, group, layout))
    for name, old in state.items():
        if name == "step":
            result[name].copy_(old)
        elif smaller is None:
            result[name][: len(old)].copy_(old)
        else:
            parts, old_parts = (parts_of(optimizer, each, name) for each in (layout, smaller))
            copy_tables(result[name], parts, old, old_parts)
        if old.is_cpu and old.is_shared():  # type: ignore[no-untyped-call]
            result[name].share_memory_()  # type: ignore[no-untyped-call]
    return {name: result[name] for name in state}


def require_fit(optimizer: "OptimizerBase", state: Mapping[str, Tensor], layout: Layout) -> None:
    """Checks that a table-batched weight's state has the shapes that the layout needs."""
    needed = {name: (parts_of(optimizer, layout, name).size,) for name in known_names(optimizer)}
    for name, tensor in state.items():
        if tensor.shape != (needed | {"step": ()}).get(name):
            raise ArgumentError(
                f"{layout.label}: {type(optimizer).__name__} has no {name} of the shape "
                f"{tuple(tensor.shape)} for them"
            )


def has_fewer_rows(
    optimizer: "OptimizerBase", state: Mapping[str, Tensor], weight: Tensor, layout: Layout
) -> bool:
    """Whether it is an ordinary parameter's state from before it gained rows."""
    sizes = {each.shape[:1] for name, each in state.items() if name != "step"}
    if sizes <= {weight.shape[:1]} or is_dtensor(weight):
        return False
    if weight.dim() == 1 and not is_one_row(weight.shape) and (1,) in sizes:
        return False  # it was one row, whose state fits none of the rows that it has now
    names = [name for name in known_names(optimizer) if name in state]
    pairs = [(state[k].shape, v) for k, v in shapes_of(optimizer, weight, layout, names).items()]
    changed = [(old, new) for old, new in pairs if old != new]
    return len(names) == len(state) - 1 and any(changed) and all(is_smaller(*p) for p in changed)


def follow_growth(optimizer: "OptimizerBase", weight: Tensor, layout: Layout, group: Group) -> None:
    """Enlarges the state if rows were appended to a parameter's `.data`, as Hugging Face does."""
    if has_fewer_rows(optimizer, state := optimizer.state[weight], weight, layout):
        state.update(enlarged(optimizer, state, weight, layout, group))


def known_names(optimizer: "OptimizerBase") -> tuple[str, ...]:
    """Returns the names of all the state that the optimizer's settings could ask for."""
    return max((optimizer._state_names, *optimizer._other_kinds.values()), key=len)


def kind_with(optimizer: "OptimizerBase", state: State) -> str:
    """Returns the optimizer's kind that keeps exactly this state, or else its present kind."""
    kinds = (type(optimizer)._kind, *optimizer._other_kinds)
    fits = (each for each in kinds if {"step", *optimizer._names_of(each)} == state.keys())
    return next(fits, optimizer._kind)
