"""A module's state dict, in which each keyed table's contents stand under `keyed.NAME`."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._mapped import _by_key
from .._mapped._by_key import entry_name, parts_for, require_entry
from ._keyed_contents import OF_THE_MAP, export_table, flat_tensors, import_tables, value_names

if TYPE_CHECKING:
    from ._flat_tables import FlatTables


class NoAttributes:
    """Stands as `module.keyed`, to tell the loaders that follow an entry's name why they fail."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"the entries keyed.{name}.* vary in size and are no attributes of the module, so "
            "torch.distributed.checkpoint and from_pretrained cannot take them; use state_dict() "
            "with torch.save, or shard the tables with rowgrad.torchrec"
        )


def save(module: "FlatTables", destination: dict[str, Any], prefix: str) -> None:
    """Turns what torch has saved into the form by key."""
    layout = module._layout
    with module._owner.lock:
        for name, flat in flat_tensors(module).items():
            parts_of = parts_for(module.optimizer, name)
            destination[prefix + name] = _by_key.rest_of(flat, layout, parts_of)
        for index in layout.keyed:
            for name, each in export_table(module, index).items():
                destination[prefix + entry_name(layout, index, name)] = each


def load(
    module: "FlatTables", saved: dict[str, Any], prefix: str, assigns: bool, missing: list[str]
) -> None:
    """Loads the keyed entries, and removes them from `saved`, whose rest is for torch to load."""
    layout, tables = module._layout, {}
    for index in layout.keyed:
        names = (*OF_THE_MAP, *value_names(module, index))
        entries = {name: prefix + entry_name(layout, index, name) for name in names}
        found = {name: saved.pop(entry) for name, entry in entries.items() if entry in saved}
        missing.extend(entry for name, entry in entries.items() if name not in found)
        if found:
            tables[index] = found
    rest = {name: saved[prefix + name] for name in flat_tensors(module) if prefix + name in saved}
    if not (tables or rest):
        return
    if "step" in module._state_names() and isinstance(step := saved.get(prefix + "step"), Tensor):
        if step.numel() != 1:  # torch would say so only after the keys had changed
            require_entry("step", step, (), False)
    is_meta = isinstance(rest.get("weight"), Tensor) and rest["weight"].is_meta
    if not module.weight.is_meta or (assigns and not is_meta):
        import_tables(module, tables, rest, assigns)
    elif not is_meta:
        return saved.update({prefix + name: _placeholder(module, name) for name in rest})
    saved.update({prefix + k: v for k, v in flat_tensors(module).items() if k in rest})


def _placeholder(module: "FlatTables", name: str) -> Tensor:
    """Returns zeros that take no memory, for torch to warn that it loads into a meta tensor."""
    return torch.zeros((), device="cpu").expand(flat_tensors(module)[name].shape)
