"""Tables whose ids are any int64, and what can be asked about their keys."""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._errors import ArgumentError, IdError
from .._kernels import INDEX_DTYPES
from .._layout import MappingSpec, TableSpec
from .._mapped._room import MOST_SLOTS
from .._mapped._slots import Slots
from .._parameters import own_gradient


class KeyedTable(NamedTuple):
    """Describes a table whose ids are any int64 keys. A key gets a row when it is first trained.

    Use it in a :class:`TableBatchedEmbedding` for raw ids that have not been numbered or hashed. A
    key that has no row is left out of its bag, and gives zeros in a sequence. Only a lookup that
    trains adds keys, so one in ``eval()`` or under ``no_grad`` does not.

    Attributes:
        capacity: The most keys that have a row at once. Without eviction, a full table doubles.
        width: The number of elements in a row.
        eviction: Which key leaves a full table: the least recently used with ``"lru"``, or the one
            with the fewest lookups with ``"lfu"``. With ``None`` the table grows instead.
        admit_after: A key gets its row once it has been looked up this many times.
        frozen: The table gains no keys, is not trained, and has no optimizer state.
        initial_bound: A new row is uniform between minus this and plus this.
        seed: The seed of new rows. By default it is drawn from torch's generator.
        candidates: How many keys are counted while they wait for admission. By default it is the
            capacity.
    """

    capacity: int
    width: int
    eviction: str | None = None
    admit_after: int = 1
    frozen: bool = False
    initial_bound: float = 0.05
    seed: int | None = None
    candidates: int | None = None


class Mark(NamedTuple):
    """A point in training, from `TableBatchedEmbedding.mark`."""

    history: bytes
    clock: int
    keys: dict[str, Tensor]
    unstepped: dict[str, Tensor]  # the keys whose step was still to come


class Changes(NamedTuple):
    """The result of `TableBatchedEmbedding.changes`, with the keys in ascending order."""

    changed: Tensor  # new ones too
    removed: Tensor


def keyed_spec(name: str, table: KeyedTable) -> TableSpec:
    if table.eviction not in (None, "lru", "lfu"):
        raise ArgumentError(
            f"table '{name}': eviction is {table.eviction!r}, but must be 'lru', 'lfu' or None"
        )
    capacity = _in_range(name, "the capacity", table.capacity, 1, MOST_SLOTS)
    admit_after = _in_range(name, "admit_after", table.admit_after, 1, MOST_SLOTS)
    candidates = 0
    if table.candidates is not None:
        candidates = _in_range(name, "candidates", table.candidates, 1, MOST_SLOTS)
    seed = int(torch.randint(2**62, (), device="cpu")) if table.seed is None else table.seed
    mapping = MappingSpec(
        table.eviction or "none",
        admit_after,
        candidates if admit_after > 1 else 0,
        _in_range(name, "the seed", seed, 0, 2**63 - 1),
        float(table.initial_bound),
    )
    return TableSpec(name, capacity + 1, int(table.width), 0, bool(table.frozen), mapping=mapping)


def _in_range(name: str, what: str, value: int, least: int, most: int) -> int:
    if not least <= operator.index(value) <= most:
        raise ArgumentError(
            f"table '{name}': {what} is {value}, but must be from {least} to {most}"
        )
    return operator.index(value)


def keys_of(slots: Slots, index: int) -> Tensor:
    return slots.read(index).rows[0].sort().values.to(slots.map.device)


def rows_of(slots: Slots, index: int, keys: Tensor | Sequence[int]) -> Tensor:
    table, device = slots.layout.tables[index], slots.map.device
    if not isinstance(keys, Tensor):
        keys = torch.tensor([*map(operator.index, keys)], dtype=torch.int64, device=device)
    if keys.dtype not in INDEX_DTYPES:
        raise ArgumentError(
            f"table '{table.name}': the keys are {keys.dtype}, but must be int32 or int64"
        )
    with slots.owner.lock:
        found = slots.find(index, listed := keys.to(device).flatten())
        if len(unknown := listed[found == 0]):
            raise IdError(f"table '{table.name}' has no row for the key {int(unknown[0])}")
        view = slots.layout.weights.view(slots.owner.weight().detach(), index)
        return view.index_select(0, found).view(*keys.shape, table.width)


def statistics_of(slots: Slots, index: int) -> dict[str, int]:
    counts = slots.counts(index)._asdict()
    del counts["clock"]
    for name in ["write_backs"] if index in slots.layout.keyed else ["candidates", "forgotten"]:
        del counts[name]
    return {"capacity": slots.layout.tables[index].rows - 1, **counts}


def mark_of(slots: Slots) -> Mark:
    clock, keys, unstepped = 0, {}, {}
    with slots.owner.lock:
        slots.in_use.release_finished(slots.owner)
        layout, calls = slots.layout, [call for call in slots.in_use.all() if call.trains]
        dense = own_gradient(slots.owner.weight())
        for index in layout.keyed:
            name, (rows, _, counts) = layout.tables[index].name, slots.read(index)
            clock, keys[name] = counts.clock, rows[0].clone()
            parts = [call.of_table(layout, index, call.keys.ids).long() for call in calls]
            if dense is not None:  # a gradient that no lookup gave, as from a penalty on the weight
                waiting = layout.weights.view(dense.to_dense().contiguous(), index).any(1).cpu()
                parts.append(rows[0, waiting[1 : counts.size + 1]])
            unstepped[name] = torch.unique(torch.cat([rows[0, :0], *parts]))
        return Mark(slots.history, clock, keys, unstepped)


def changes_of(slots: Slots, index: int, since: Mark) -> Changes:
    name = slots.layout.tables[index].name
    if not isinstance(since, Mark) or name not in since.keys:
        raise ArgumentError(f"table '{name}': `since` must come from this module's mark()")
    keys, last_used, _ = slots.read(index).rows
    changed = keys
    if since.history == slots.history:
        changed = keys[(last_used > since.clock) | torch.isin(keys, since.unstepped[name])]
    removed = since.keys[name][~torch.isin(since.keys[name], keys)]
    return Changes(*(each.sort().values.to(slots.map.device) for each in (changed, removed)))
