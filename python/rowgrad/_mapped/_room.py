"""How large a module's keyed and cached tables must be, and when a GPU must be asked about it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from .._errors import CapacityError
from .._layout import Layout, TableSpec
from ._in_use import RowsInUse

if TYPE_CHECKING:
    from ._slots import Counts

MOST_SLOTS = 2**31 - 1


def doubled(room: int, needed: int) -> int:
    while room < needed:
        room *= 2
    return min(room, MOST_SLOTS)


class Room:
    """What the host knows of the maps' free room, so that it seldom has to wait for a GPU."""

    def __init__(self, layout: Layout) -> None:
        self.most_ids = 0  # a power of two, and a bound on the batches that have trained
        self._least_candidates = [it.mapping and it.mapping.candidates for it in layout.tables]
        self._free = 0  # a GPU's maps that may grow all have so many free slots, or more

    def with_candidates(self, layout: Layout, most_ids: int) -> list[TableSpec]:
        """Returns the tables, with room for one batch's candidates in each that evicts."""
        return [
            table.with_mapping(candidates=max(least or table.rows - 1, most_ids))
            if table.candidates and not table.grows
            else table
            for table, least in zip(layout.tables, self._least_candidates, strict=True)
        ]

    def reset_free_bound(self) -> None:
        self._free = 0

    def may_run_out(self, layout: Layout, ids: int) -> bool:
        """Lowers the bound by a batch's ids, each of which may be a new key of any table."""
        self._free -= ids
        return self._free < 0 and any(table.grows for table in layout.tables)

    def measure_free(self, layout: Layout, counts_of: Callable[[int], "Counts"]) -> None:
        free = [MOST_SLOTS]
        for index, table in enumerate(layout.tables):
            if table.grows:
                counts = counts_of(index)
                free.append(table.rows - 1 - counts.size)
                free += [table.candidates - counts.candidates] if table.candidates else []
        self._free = min(free)


def may_outgrow_cache(layout: Layout, in_use: RowsInUse, ids: int) -> bool:
    ids += sum(call.slots.numel() for call in in_use.all())
    caches = [(each.rows - 1, each.mapping.home_rows) for each in layout.tables if each.mapping]
    return any(room < min(ids, whole) for room, whole in caches if whole is not None)


def enlarged_for(
    layout: Layout, error: CapacityError, grows_caches: bool
) -> list[TableSpec] | None:
    """Returns the tables with room for what was short, or None if that table does not grow."""
    assert error._shortage is not None
    feature, needed, is_for_candidates = error._shortage
    index, tables = layout.features[feature].table, [*layout.tables]
    table = tables[index]
    assert table.mapping is not None
    whole = table.mapping.home_rows
    if not (table.grows or (whole is not None and grows_caches)):
        return None
    if is_for_candidates:
        tables[index] = table.with_mapping(candidates=doubled(table.candidates, needed))
    else:
        room = min(doubled(table.rows - 1, needed), whole or MOST_SLOTS)
        tables[index] = table._replace(rows=room + 1)
    return tables
