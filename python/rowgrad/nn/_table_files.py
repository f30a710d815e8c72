"""Tables by name in a safetensors file."""

import os
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._distributed import is_dtensor
from .._errors import ArgumentError
from .._interrupts import Uninterrupted
from .._layout import Layout, no_such_table
from .._on_disk import _files
from .._plain.table import Table as PlainTable
from ._single_table import TorchModule


def save_tables(model: torch.nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes each table of a model to a safetensors file, without optimizer state.

    A table's name follows the path of its module, as in ``"towers.tables.item"``. The table of an
    ``Embedding`` or ``EmbeddingBag`` is called ``"weight"``, as in a state dict. This needs the
    package ``safetensors``.

    Args:
        model: A module that has tables, or a model that contains such modules.
        path: The file to write.

    Raises:
        ArgumentError: The model has no table, or has one that is keyed, sharded, parametrized or on
            the meta device. Use the state dict for those.
    """
    from safetensors.torch import save_file

    tables, seen = _tables_of(model), set()
    for name, table in tables.items():
        # The format cannot say that two names are tied.
        is_tied = (place := (table.device, table.data_ptr())) in seen
        tables[name] = table.to("cpu", copy=is_tied).contiguous()
        seen.add(place)
    save_file(tables, os.fspath(path), metadata={"format": "pt"})


def load_tables(
    model: torch.nn.Module, path: str | os.PathLike[str], names: Iterable[str] | None = None
) -> None:
    """Reads tables from a safetensors file, by the names that :func:`save_tables` gives them.

    The tables keep their dtype, their device and their optimizer's state. Whatever else the file
    holds is not read.

    Args:
        model: A module that has tables, or a model that contains such modules.
        path: The file to read.
        names: The tables to read. By default they are all that the model has.

    Raises:
        ArgumentError: A table is missing from the file or has another shape, or the model is one
            that :func:`save_tables` refuses. No table has changed.
    """
    from safetensors import safe_open

    tables = _tables_of(model)
    wanted = [*tables] if names is None else [names] if isinstance(names, str) else [*names]
    for name in wanted:
        if name not in tables:
            raise no_such_table(name, [*tables])
    file: Any
    with safe_open(os.fspath(path), "pt") as file:
        held = file.keys()
        if missing := [f"'{name}'" for name in wanted if name not in held]:
            raise ArgumentError(
                f"{path} has no table {', '.join(missing)}; it has {', '.join(held) or 'none'}"
            )
        found = {name: file.get_tensor(name) for name in wanted}
    for name, saved in found.items():
        if saved.shape != tables[name].shape or not saved.is_floating_point():
            raise ArgumentError(
                f"table '{name}' is {saved.dtype} of shape {tuple(saved.shape)} in {path}, but "
                f"must be floating point of shape {tuple(tables[name].shape)}"
            )
    with Uninterrupted():
        for name, saved in found.items():
            _files.copy(tables[name], saved)


def _tables_of(model: torch.nn.Module) -> dict[str, Tensor]:
    """Returns a detached view of each of a model's tables, by its name in a file."""
    tables: dict[str, Tensor] = {}
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        for own_name, table in _own_tables(prefix, module):
            name = prefix + own_name
            if name in tables:
                raise ArgumentError(f"two tables are called '{name}'")
            if table.is_meta or is_dtensor(table):
                problem = "on the meta device" if table.is_meta else "sharded"
                raise ArgumentError(f"table '{name}' is {problem}; use the state dict for it")
            tables[name] = table
    if not tables:
        raise ArgumentError(f"the {type(model).__name__} has no tables")
    return tables


def _own_tables(prefix: str, module: Any) -> list[tuple[str, Tensor]]:
    if isinstance(module, PlainTable):
        raise ArgumentError(f"table '{module.name}' is from to_torch; use the state dict for it")
    is_batched = isinstance(layout := vars(module).get("_layout"), Layout)
    if not (is_batched or isinstance(module, TorchModule)):
        return []
    if hasattr(module, "weight") and "weight" not in module._parameters | module._buffers:
        raise ArgumentError(f"'{prefix}weight' is computed; use the state dict for it")
    if isinstance(layout, Layout):
        return [(each.name, module._table_view(index)) for index, each in enumerate(layout.tables)]
    return [("weight", module.weight.detach())]
