"""Reads the state dicts of FBGEMM's modules."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from .._errors import ArgumentError
from .._layout import Layout, Parts
from ._enums import EmbeddingLocation

_BUFFERS = {
    EmbeddingLocation.HOST: "host",
    EmbeddingLocation.DEVICE: "dev",
    EmbeddingLocation.MANAGED: "uvm",
}
_BOOKKEEPING = (
    "placeholder_autograd_tensor",
    "D_offsets",
    "bounds_check_warning",
    "table_wise_cache_miss",
    "lxu_cache_weights",
    "lxu_cache_state",
    "lxu_cache_locking_counter",
    "lxu_state",
    "cache_hash_size_cumsum",
    "cache_index_table_map",
    "cache_miss_counter",
    "uvm_cache_stats",
    "local_uvm_cache_stats",
)

Entries = dict[str, Tensor]


def is_fbgemms(entries: Entries, prefix: str) -> bool:
    return any(f"{prefix}weights_{suffix}" in entries for suffix in _BUFFERS.values())


def device_of(entries: Entries, prefix: str) -> torch.device:
    """Returns the device of the saved weights."""
    keys = (f"{prefix}weights_{suffix}" for suffix in _BUFFERS.values())
    return max((entries[key] for key in keys if key in entries), key=Tensor.numel).device


def take(entries: Entries, prefix: str, layout: Layout, kind: str, names: Sequence[str]) -> Entries:
    """Removes FBGEMM's entries, and returns them under our names. `names` are the states'.

    State that this optimizer has no use for is left, for torch to report as unexpected.
    """
    take_shapes(entries, prefix, layout, _split_shapes(layout))
    kept = {key: entries.pop(prefix + key) for key in _BOOKKEEPING if prefix + key in entries}
    places = entries.get(prefix + "weights_placements")
    weight = _take_flat(entries, prefix + "weights", layout, layout.weights)
    if weight is not None and places is not None:
        if EmbeddingLocation.MANAGED_CACHING in places.tolist():
            weight = _with_cached_rows(weight, kept, layout)
    found = {"weight": weight}
    # No optimizer of FBGEMM's keeps what our FTRL does, though the sizes may fit.
    for state_index, name in enumerate(() if kind == "ftrl" else names):
        stem = name if name == "row_counter" else f"momentum{state_index + 1}"
        state = _take_flat(entries, prefix + stem, layout, layout.state(kind, state_index))
        found[name] = None if state is None else state.float()
    if prefix + "iter" in entries:
        found["step"] = entries.pop(prefix + "iter").reshape(())
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def _with_cached_rows(weight: Tensor, entries: Entries, layout: Layout) -> Tensor:
    """Returns the weight with the saved cache's rows put in, since those are the newer ones."""
    keys = ("lxu_cache_state", "lxu_cache_weights", "cache_hash_size_cumsum")
    if missing := [key for key in keys if key not in entries]:
        raise ArgumentError(
            f"{layout.label}: the checkpoint has MANAGED_CACHING tables, whose newest rows may lie "
            f"in the cache, but lacks {', '.join(missing)}"
        )
    # FBGEMM numbers the rows of all cached tables consecutively. `numbers` says which row each
    # place in the cache holds. `firsts` numbers each feature's row 0, or is -1 if it is not cached.
    numbers, rows, firsts = (entries[key].detach().cpu() for key in keys)
    numbers = numbers.flatten()
    if rows.dim() != 2 or len(rows) != len(numbers) or len(firsts) != len(layout.features) + 1:
        raise ArgumentError(
            f"{layout.label}: the checkpoint's cache has {len(numbers)} places, rows of the shape "
            f"{tuple(rows.shape)} and {len(firsts) - 1} features"
        )
    result = weight
    pairs = zip(layout.features, firsts.tolist(), strict=False)
    for index, first in {feature.table: first for feature, first in pairs if first >= 0}.items():
        table = layout.tables[index]
        is_in_table = (numbers >= first) & (numbers < first + table.rows)
        ids, newest = (
            numbers[is_in_table] - first,
            rows[is_in_table, : table.width].to(weight.dtype),
        )
        if result is weight and not torch.equal(
            layout.weights.view(weight, index)[ids].cpu(), newest
        ):
            result = weight.to("cpu", copy=True)  # the caller's state dict stays as it is
        if result is not weight:
            layout.weights.view(result, index)[ids] = newest
    return result


def take_shapes(entries: Entries, prefix: str, layout: Layout, shapes: Entries) -> None:
    """Removes and checks the saved shapes, since a buffer of the right size may not match."""
    for key, own in shapes.items():
        saved = entries.pop(prefix + key, None)
        if saved is not None and not saved.is_meta and saved.tolist() != own.tolist():
            raise ArgumentError(
                f"{layout.label}: the checkpoint's {key} is {saved.tolist()}, not {own.tolist()}"
            )


def _split_shapes(layout: Layout) -> Entries:
    rows = [layout.tables[table].rows for table, _ in layout.features]
    return {"rows_per_table": _vector(rows), **_common_shapes(layout)}


def dense_shapes(layout: Layout) -> Entries:
    """The entries beside `weights` in a state dict of the dense module's."""
    return {
        "D_offsets": _vector([0, *itertools.accumulate(layout.feature_widths)]).int(),
        **_common_shapes(layout),
        "weights_offsets": _vector([layout.weights.offsets[table] for table, _ in layout.features]),
    }


def _common_shapes(layout: Layout) -> Entries:
    tables = [table for table, _ in layout.features]
    first_rows = [0, *itertools.accumulate(table.rows for table in layout.tables)]
    return {
        "feature_dims": _vector(layout.feature_widths),
        "hash_size_cumsum": _vector([first_rows[table] for table in (*tables, -1)]),
    }


def _vector(values: list[int]) -> Tensor:
    return torch.tensor(values, device="cpu")


def _take_flat(entries: Entries, stem: str, layout: Layout, parts: Parts) -> Tensor | None:
    """Removes a weight or a state, and joins the three buffers over which FBGEMM spreads it."""
    offsets, places = (entries.pop(f"{stem}_{key}", None) for key in ("offsets", "placements"))
    buffers = {
        int(place): entries.pop(key).detach().flatten()
        for place, suffix in _BUFFERS.items()
        if (key := f"{stem}_{suffix}") in entries
    }
    if not buffers:
        return None
    if (size := sum(map(len, buffers.values()))) != parts.size:
        raise ArgumentError(
            f"{layout.label}: the checkpoint's {stem} has {size} values, not {parts.size}"
        )
    if len(largest := max(buffers.values(), key=len)) == size:
        return largest
    if offsets is None or places is None:
        raise ArgumentError(f"{layout.label}: the checkpoint lacks {stem}_offsets or _placements")
    if EmbeddingLocation.MANAGED in buffers:
        buffers[EmbeddingLocation.MANAGED_CACHING] = buffers[EmbeddingLocation.MANAGED]
    features = {table: feature for feature, (table, _) in enumerate(layout.features)}
    sources = [
        buffers[int(places[feature])][int(offsets[feature]) :][: parts.shapes[table].numel()]
        for table, feature in sorted(features.items())
    ]
    # On the CPU, since tables in managed memory need not fit on their device.
    whole = torch.empty(size, dtype=largest.dtype, device="cpu")
    for place, source in zip(whole.split_with_sizes([*map(len, sources)]), sources, strict=True):
        place.copy_(source)
    return whole
