"""Tables that lie in host memory, and their entries in a module's state dict."""

import operator
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from .._cached._home_checkpoints import Loading, saved
from .._cached._homes import Homes
from .._errors import ArgumentError
from .._layout import TableSpec

if TYPE_CHECKING:
    from ._flat_tables import FlatTables


class CachedTable(NamedTuple):
    """Describes a table that lies in host memory, with a cache of its rows on the device.

    Use it in a :class:`TableBatchedEmbedding` for a table that is too large for the GPU. The
    optimizer's state lies in host memory too. It trains to the bits of a plain :class:`Table`, and
    has the same state dict.

    Attributes:
        rows: The number of rows in the whole table.
        width: The number of elements in a row.
        cache_rows: The number of rows that the cache holds, which must cover all that one step
            looks up. With as many as ``rows``, the table is a plain one.
        eviction: Which row leaves a full cache: the least recently used with ``"lru"``, or the
            least frequently used with ``"lfu"``.
        padding_idx: As for :class:`Table`.
        frozen: As for :class:`Table`.
    """

    rows: int
    width: int
    cache_rows: int
    eviction: str = "lru"
    padding_idx: int | None = None
    frozen: bool = False


def with_cache(whole: TableSpec, table: CachedTable) -> TableSpec:
    if table.eviction not in ("lru", "lfu"):
        raise ArgumentError(
            f"table '{whole.name}': eviction is {table.eviction!r}, but must be 'lru' or 'lfu'"
        )
    if (capacity := operator.index(table.cache_rows)) < 1:
        raise ArgumentError(
            f"table '{whole.name}': cache_rows is {capacity}, but must be at least 1"
        )
    return whole if capacity >= whole.rows else whole.cached(capacity, table.eviction)


def _flats_in(module: "FlatTables", entries: dict[str, Any], prefix: str) -> dict[str, Tensor]:
    names = ("weight", *module._state_names()[1:])
    return {name: entries[prefix + name] for name in names if prefix + name in entries}


def save(module: "FlatTables", homes: Homes, destination: dict[str, Any], prefix: str) -> None:
    entries = saved(homes, module.optimizer, _flats_in(module, destination, prefix))
    destination.update({prefix + name: whole for name, whole in entries.items()})


def start_loading(
    module: "FlatTables", homes: Homes, entries: dict[str, Any], prefix: str, assigns: bool
) -> Loading:
    """Leaves in `entries` the tensors that the device is to have."""
    # The saved weight is on the CPU, wherever its module was.
    device = entries.get(prefix + "gradient_norm", module.weight).device if assigns else "cpu"
    loading = Loading(homes, module.optimizer, _flats_in(module, entries, prefix), device)
    entries.update({prefix + name: flat for name, flat in loading.flats.items()})
    return loading
