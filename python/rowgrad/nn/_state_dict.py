"""Saves and loads the state dict of a FlatTables module.

Torch handles the weight and the buffers. This adds the extra entries, which are the format and the
settings of the module's own optimizer, and checks a checkpoint before anything is loaded. It passes
keyed tables to _keyed_state_dict.py, and cached ones to _cached.py.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _torch_private
from .._errors import ArgumentError
from .._layout import Layout
from .._mapped._copies import Origin
from .._optim import _table_groups
from .._optim._optimizer_state import FORMAT, MARK, ROWS, State, require_format, require_same_tables
from . import _cached, _keyed_state_dict
from ._ownership import PARAMETERS

if TYPE_CHECKING:
    from ._flat_tables import FlatTables

_SAVED_SETTINGS = {"seed": torch.int64, "lr": torch.float64}


def entry_attribute(name: str, doc: str) -> property:
    """Makes a property for an extra entry, since some loaders read each as an attribute."""

    def read(module: "FlatTables") -> Any:
        if name in vars(module):
            return vars(module)[name]
        registries = (module._parameters, module._buffers, module._modules)
        if name not in extra_names(module) or any(name in each for each in registries):
            raise AttributeError(name)
        return extra_entries(module)[name]

    def write(module: "FlatTables", value: Any) -> None:
        """A subclass may use the name for something else. __setattr__ takes a loaded entry."""
        vars(module)[name] = value

    return property(read, write, doc=doc)


def extra_names(module: "FlatTables") -> tuple[str, ...]:
    if module.optimizer is None:
        return ("format",)
    has_table_groups = _table_groups.by_name(module.optimizer.param_groups)
    return ("format", *_SAVED_SETTINGS, *(["table_lr"] if has_table_groups else []))


def extra_entries(module: "FlatTables") -> State:
    """Returns the extra entries as tensors, since some tools can store nothing else."""
    # The hash is in bytes, which are small enough to survive an average over state dicts.
    entries = {"format": torch.tensor([FORMAT, *module._layout.shape_mark], device="cpu")}
    if module.optimizer is not None:
        group = module.optimizer.param_groups[0]
        for name, dtype in _SAVED_SETTINGS.items():
            value = group[name] if name == "seed" else float(group[name])
            entries[name] = torch.tensor(value, dtype=dtype, device="cpu")
        if "table_lr" in extra_names(module):
            groups = module.optimizer.param_groups
            entries["table_lr"] = _table_groups.saved_rates(groups, module._layout)
    return entries


def shape_mark_in(saved: Tensor, layout: Layout) -> list[int]:
    """Checks the version in a saved `format` entry, and returns the hash that follows it."""
    version, *mark = saved.double().round().long().tolist()
    require_format(version, f"{layout.label}: the checkpoint")
    return mark


def _require_same_shapes(module: "FlatTables", saved: Tensor) -> None:
    if shape_mark_in(saved, module._layout) != module._layout.shape_mark:
        raise ArgumentError(
            "the checkpoint's tables differ in name, order or shape from this module's: "
            + module.extra_repr()
        )


def settings_in(module: "FlatTables", entries: State) -> list[tuple[dict[str, Any], str, Any]]:
    """Checks extra entries, and lists the group, name and value of each saved setting."""
    groups = [] if module.optimizer is None else module.optimizer.param_groups
    settings = []
    for name, saved in entries.items():
        if saved.is_meta:
            continue
        if name == "format":
            _require_same_shapes(module, saved)
        elif name == "table_lr":
            rates = _table_groups.match_rates(groups, module._layout, saved)
            settings += [(group, "lr", lr) for group, lr in rates]
        elif groups:
            settings.append((groups[0], name, saved.item()))
    return settings


def load_extra_entries(module: "FlatTables", entries: State) -> None:
    for group, name, value in settings_in(module, entries):
        _table_groups.assign(group, name, value)


def complete(module: "FlatTables", destination: Any, prefix: str) -> None:
    """Completes the entries that torch has put in `destination`."""
    if module._layout.keyed:
        _keyed_state_dict.save(module, destination, prefix)
    if module._homes is not None:
        _cached.save(module, module._homes, destination, prefix)
    destination.update({prefix + key: value for key, value in extra_entries(module).items()})
    metadata = _torch_private.metadata_of(destination).get(prefix[:-1], {})
    metadata[MARK] = module._layout.state_mark
    tables = module._layout.without_caches.tables
    metadata[ROWS] = {each.name: each.rows for each in tables if not each.is_keyed}


def load(
    module: "FlatTables",
    state_dict: dict[str, Tensor],
    prefix: str,
    local_metadata: dict[str, Any],
    missing_keys: list[str],
    load_tensors: Callable[[], None],
) -> None:
    """Checks and adapts the entries, and calls `load_tensors` for torch to load the tensors."""
    names = extra_names(module)
    saved = {key: state_dict.pop(prefix + key) for key in names if prefix + key in state_dict}
    missing_keys.extend(prefix + key for key in names if key not in saved)
    if "format" in saved:
        _require_same_shapes(module, saved["format"])
    settings_in(module, saved)
    if any(prefix + name in state_dict for name in module._state_names()[1:]):
        require_same_tables(local_metadata.get(MARK), module._layout)
    assigns, at_home = local_metadata.get("assign_to_params_buffers", False), None
    if module._homes is not None:
        at_home = _cached.start_loading(module, module._homes, state_dict, prefix, assigns)
    if module._layout.keyed:
        _keyed_state_dict.load(module, state_dict, prefix, assigns, missing_keys)
    for key in (prefix + name for name in PARAMETERS if prefix + name in state_dict):
        state_dict[key] = state_dict[key].detach()  # or assigning would take another's Owner
    if module.optimizer is not None:
        pairs = ((state_dict.get(prefix + key), own) for key, own in module._state().items())
        given = [(a, b) for a, b in pairs if a is not None]
        module.optimizer._lent.copy_before_load([*given, *(at_home.in_place if at_home else ())])
    with module._owner.let_go():
        load_tensors()
    load_extra_entries(module, saved)
    if at_home is not None and module._slots is not None:
        module._slots.follow(lambda probe: module.weight.new_empty(0))  # which may be another now
    if module._slots is not None and module._layout.keyed and prefix + "weight" in state_dict:
        module._slots.origin = Origin(None)
    module._connect()
    if at_home is not None:
        at_home.commit()
