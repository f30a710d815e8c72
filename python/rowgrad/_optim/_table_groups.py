"""Settings for one table of a table-batched weight.

The tables share a parameter, so each that has settings of its own gets a parameter group with no
parameters, which names it. Schedulers and state dicts treat that as any other group.
"""

import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._devices import upload
from .._errors import ArgumentError
from .._layout import Layout, no_such_table

Group = dict[str, Any]

# One update serves all the tables, so they take these from their weight's group.
SHARED = ("max_gradient", "nesterov", "rowwise_bias_correction", "seed", "stochastic_rounding")
_NO_RATE = -1.0  # is saved for a table that has no group


def assign(group: Group, name: str, value: Any) -> None:
    """Changes a setting. A tensor is written in place, since a captured graph may point to it."""
    if isinstance(group[name], Tensor):
        group[name].fill_(value)
    else:
        group[name] = value


def holding(groups: Sequence[Group], weight: Tensor) -> list[Group]:
    """Returns the groups that have this parameter. `in` would compare the tensors' values."""
    return [group for group in groups if any(each is weight for each in group["params"])]


def is_for_table(group: Group) -> bool:
    """Whether it is a table's own group. One with parameters may use "table" as a mere label."""
    return "table" in group and isinstance(own := group.get("params", []), list) and not own


def by_name(groups: Sequence[Group]) -> dict[str, Group]:
    return {group["table"]: group for group in groups if "table" in group and is_for_table(group)}


def complete(group: Group, weights_group: Group, settings: Sequence[str]) -> None:
    """Fills in the settings that a table's group lacks from the group of its weight."""
    _require_shared(group, weights_group)
    group["params"] = []
    if "param_names" in weights_group:
        group["param_names"] = []
    for name in settings:
        if name not in SHARED and name not in group:
            value = weights_group[name]
            # A scheduler writes a tensor in place.
            group[name] = value.clone() if isinstance(value, Tensor) else value


def _require_shared(group: Group, weights_group: Group) -> None:
    for name in SHARED:
        if name in group and (group[name] or None) != (weights_group.get(name) or None):
            raise ArgumentError(
                f"table '{group['table']}': {name} is {group[name]}, but the tables of a module "
                f"share one, which is {weights_group.get(name)}"
            )


def require_tables(groups: Sequence[Group], layouts: Sequence[Layout]) -> None:
    names = [table.name for layout in layouts for table in layout.tables]
    for name in by_name(groups).keys() - set(names):
        if names:
            raise no_such_table(name, names)
        raise ArgumentError(
            f"table '{name}' has settings, but the optimizer steps no table-batched module; give "
            "any other table a parameter group"
        )


def of_each(named: dict[str, Group], weights_group: Group, layout: Layout) -> list[Group]:
    """Every setting of each table, or an empty list if no table has a group."""
    if not named:
        return []
    own = [named.get(table.name) for table in layout.tables]
    for group in filter(None, own):
        _require_shared(group, weights_group)
    return [weights_group | each if each else weights_group for each in own] if any(own) else []


def rates(groups: Sequence[Group], layout: Layout, device: torch.device) -> Tensor:
    """Returns each table's rate in float32 on the device, without waiting for it."""
    given = [group["lr"] for group in groups]
    on_gpu = {k: lr for k, lr in enumerate(given) if isinstance(lr, Tensor) and not lr.is_cpu}
    numbers = [0.0 if k in on_gpu else float(lr) for k, lr in enumerate(given)]
    for table, lr in zip(layout.tables, numbers, strict=True):
        if not 0 <= lr <= torch.finfo(torch.float32).max:
            raise ArgumentError(f"table '{table.name}': lr is {lr}, but must be finite and >= 0")
    result = upload(struct.pack(f"{len(numbers)}f", *numbers), device).view(torch.float32)
    for index, rate in on_gpu.items():
        result[index].copy_(rate.reshape(()))
    return result


# In the state dict of a module that has its own optimizer


def saved_rates(groups: Sequence[Group], layout: Layout) -> Tensor:
    named = by_name(groups)
    own = [float(named[t.name]["lr"]) if t.name in named else _NO_RATE for t in layout.tables]
    return torch.tensor(own, dtype=torch.float64, device="cpu")


def match_rates(
    groups: Sequence[Group], layout: Layout, saved: Tensor
) -> list[tuple[Group, float]]:
    """Pairs each table's group with its rate in `saved`."""
    named, pairs = by_name(groups), zip(layout.tables, saved.tolist(), strict=False)
    found = {table.name: lr for table, lr in pairs if lr != _NO_RATE}
    if found.keys() != named.keys():
        raise ArgumentError(
            f"{layout.label}: the checkpoint has settings for the tables {[*found]}, but this "
            f"module for {[*named]}"
        )
    return [(named[name], lr) for name, lr in found.items()]
