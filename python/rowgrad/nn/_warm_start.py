"""Loads the checkpoint of a model whose tables had fewer rows."""

import collections
import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .. import _torch_private
from .._errors import ArgumentError
from .._layout import no_such_table
from .._optim import _optimizer_checkpoints, _torch_state
from .._optim._combined import Combined
from .._optim._optimizer import Optimizer
from .._optim._optimizer_state import MARK, ROWS, require_same_tables
from . import _state_dict
from ._drop_in import DropIn
from ._enlarging import Enlargement, require_no_fewer, require_plain, with_rows
from ._single_table import table_name
from ._table_batched import TableBatchedEmbedding


def warm_start(
    model: torch.nn.Module,
    state_dict: Mapping[str, Any],
    optimizer: torch.optim.Optimizer | None = None,
    optimizer_state_dict: Mapping[str, Any] | None = None,
    *,
    rows: Mapping[str, int] | None = None,
    strict: bool = True,
) -> Any:
    """Loads a checkpoint whose tables may have fewer rows than the model's.

    The other rows keep their values, and an optimizer starts afresh on them. A module that has a
    :class:`CachedTable` is loaded as ``load_state_dict`` would, so its tables must not have grown.

    Args:
        model: Any model that has rowgrad's modules.
        state_dict: The state dict of the smaller model.
        optimizer: An optimizer from outside the model, which is to be loaded too.
        optimizer_state_dict: The state dict for that optimizer.
        rows: The saved number of rows, by name, of each table-batched table that had fewer. It is
            needed only if the state dict has lost its metadata, as it does in safetensors.
        strict: Whether the keys must match exactly, as for ``load_state_dict``.

    Returns:
        The result of ``load_state_dict``, which lists the missing and unexpected keys.

    Raises:
        ArgumentError: The checkpoint differs in more than its rows, or a module has a keyed
            table. Nothing has been loaded.
    """
    if (optimizer is None) != (optimizer_state_dict is None):
        raise TypeError("warm_start takes an optimizer and its state dict together")
    saved = _with_own_metadata(state_dict)
    changes = _changes(model, saved, rows or {})
    entries = model.state_dict(keep_vars=True)
    for key, weight in entries.items():  # a tied weight has several
        if key in saved and (change := changes.get(id(weight))) is not None:
            saved[key] = change.copy(weight.detach().clone(), saved[key])
    _require_fit(entries, saved, strict)
    if optimizer is not None and optimizer_state_dict is not None:
        optimizer.load_state_dict(_enlarged_state_dict(optimizer, optimizer_state_dict, changes))
    return model.load_state_dict(saved, strict)


def _with_own_metadata(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    result = collections.OrderedDict(state_dict)
    _torch_private.set_metadata(result, copy.deepcopy(_torch_private.metadata_of(state_dict)))
    return result


def _changes(
    model: torch.nn.Module, saved: dict[str, Any], rows: Mapping[str, int]
) -> dict[int, Enlargement]:
    """Finds each weight that has gained rows, by its id, and adapts its module's other entries."""
    changes, names = {}, []
    for path, module in model.named_modules(remove_duplicate=False):
        prefix, change = f"{path}." if path else "", None
        if isinstance(module, TableBatchedEmbedding):
            names += [table.name for table in module._layout.tables]
            change = _adapt_tables(module, saved, prefix, rows)
        elif isinstance(module, DropIn) and prefix + "weight" in saved:
            before, after = saved[prefix + "weight"].shape, module.weight.shape
            if before != after and before[1:] == after[1:]:
                require_no_fewer(table_name(module), before[0], after[0])
                change = Enlargement(f"table '{table_name(module)}'", before, after)
        if change is not None:
            changes[id(require_plain(change.label, module))] = change
    for name in rows.keys() - set(names):
        raise no_such_table(name, names)
    return changes


def _adapt_tables(
    module: TableBatchedEmbedding, saved: dict[str, Any], prefix: str, rows: Mapping[str, int]
) -> Enlargement | None:
    if prefix + "weight" not in saved:
        return None
    if module._layout.keyed:
        raise ArgumentError(
            f"{module._layout.label}: warm_start does not take keyed tables; load_state_dict opens "
            "them at any capacity, and grow then adds rows to the other tables"
        )
    if module._layout.cached:
        return None  # its entries must fit as they are
    layout, metadata = module._layout, _torch_private.metadata_of(saved).get(prefix[:-1], {})
    known = {**metadata.get(ROWS, {}), **rows}
    # Its padding row and frozen rows may be among the new ones, and do not affect where rows lie.
    bare = layout.replace(
        tables=[t._replace(padding_id=None, frozen_rows=0) for t in layout.tables]
    )
    smaller = with_rows(bare, {t.name: known[t.name] for t in layout.tables if t.name in known})
    mark = _state_dict.shape_mark_in(saved.get(prefix + "format", torch.zeros(1)), layout)
    if mark != smaller.shape_mark:
        raise ArgumentError(
            f"the checkpoint's tables are not {[table[:3] for table in smaller.tables]}; if only "
            "their rows differ, give those by name in `rows`"
        )
    if "table_lr" in _state_dict.extra_names(module) and prefix + "table_lr" in saved:
        # This raises now for rates that loading would refuse.
        _state_dict.settings_in(module, {"table_lr": saved[prefix + "table_lr"]})
    state = {key: saved[prefix + key] for key in module._state_names() if prefix + key in saved}
    if state.keys() - {"step"}:
        require_same_tables(metadata.get(MARK), smaller)
    if smaller.spelling == bare.spelling:
        return None
    change = Enlargement.between(smaller, layout)
    if (own := module.optimizer) is not None:
        state = change.state(own, own.param_groups, own.param_groups[0], state, module.weight)
    state["format"] = _state_dict.extra_entries(module)["format"]
    saved.update({prefix + key: value for key, value in state.items()})
    metadata[MARK] = layout.state_mark
    return change


def _require_fit(entries: dict[str, Any], saved: dict[str, Any], strict: bool) -> None:
    """Checks the keys and shapes first, since torch would raise only after loading the rest."""
    if strict and entries.keys() != saved.keys():
        raise ArgumentError(
            f"the checkpoint lacks {sorted(entries.keys() - saved.keys())}, and the model lacks "
            f"{sorted(saved.keys() - entries.keys())}"
        )
    for key, own in entries.items():
        if isinstance(own, Tensor) and key in saved and saved[key].shape != own.shape:
            raise ArgumentError(
                f"the checkpoint's {key} has the shape {tuple(saved[key].shape)}, not "
                f"{tuple(own.shape)}, and only a table's rows may differ"
            )


def _enlarged_state_dict(
    optimizer: torch.optim.Optimizer, state_dict: Mapping[str, Any], changes: dict[int, Enlargement]
) -> dict[str, Any]:
    saved = _with_own_metadata(state_dict)
    parts = optimizer._synced_parts() if isinstance(optimizer, Combined) else {}
    if isinstance(optimizer, Optimizer) and _torch_state.is_torchs(optimizer, saved):
        saved = _torch_state.converted(optimizer, saved)
    states, marks = {**saved["state"]}, _optimizer_checkpoints.marks_of(saved)
    groups = saved["param_groups"]  # the settings that will hold once it is loaded
    keys = [(key, group) for group in groups for key in group["params"]]
    weights = [(each, group) for group in optimizer.param_groups for each in group["params"]]
    for index, ((key, group), (weight, own)) in enumerate(zip(keys, weights, strict=False)):
        if (change := changes.get(id(weight))) is None or not states.get(key):
            continue
        if change.layouts is not None and states[key].keys() - {"step"}:
            require_same_tables(marks.pop(index, None), change.layouts[0])
        stepper = parts[own["part"]] if parts else optimizer
        states[key] = change.state(stepper, groups, group, states[key], weight)
    saved["state"] = states
    return saved
