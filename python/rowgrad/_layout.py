"""Descriptions of tables and features. They hold no tensors, so they suit any device.

The C++ library checks a description and works out where everything lies. Torch's operators cannot
take objects, so they take a layout's spelling: a string that holds the whole description, and so
means the same in any process.
"""

import functools
import hashlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _core
from ._errors import ArgumentError

SEQUENCE_POOLINGS = ("none", "sequence")  # which give a row for each id


class MappingSpec(NamedTuple):
    """Makes a table keyed, or with `home_rows` cached. Its rows are then row 0 and the slots."""

    eviction: str = "none"
    admit_after: int = 1
    candidates: int = 0
    seed: int = 0
    initial_bound: float = 0.05
    home_rows: int | None = None
    home_padding_id: int | None = None


class TableSpec(NamedTuple):
    name: str
    rows: int
    width: int
    padding_id: int | None = None
    frozen: bool = False
    # Stochastic rounding hashes these three. The id is by default the table's index.
    table_id: int | None = None
    first_row: int = 0
    first_column: int = 0
    frozen_rows: int = 0  # this many of the first rows are never trained
    mapping: MappingSpec | None = None

    def spelled(self) -> tuple[Any, ...]:
        """Returns the fields for a spelling, without the last two where they are not in use."""
        return self if self.mapping else self[:-1] if self.frozen_rows else self[:-2]

    @staticmethod
    def from_spelling(fields: Sequence[Any]) -> "TableSpec":
        table = TableSpec(*fields)
        return table._replace(mapping=table.mapping and MappingSpec(*table.mapping))

    @property
    def untrained_rows(self) -> int:
        """The number of leading rows that are never trained, which is all in a frozen table."""
        return self.rows if self.frozen else self.frozen_rows

    @property
    def is_keyed(self) -> bool:
        return self.mapping is not None and self.mapping.home_rows is None

    @property
    def grows(self) -> bool:
        """Whether it is a keyed table that never evicts."""
        return self.mapping is not None and self.mapping.eviction == "none"

    @property
    def candidates(self) -> int:
        """How many keys can await admission."""
        if self.mapping is None or self.mapping.admit_after == 1:
            return 0
        return self.mapping.candidates or self.rows - 1

    def with_mapping(self, **changes: Any) -> "TableSpec":
        assert self.mapping is not None
        return self._replace(mapping=self.mapping._replace(**changes))

    def cached(self, capacity: int, eviction: str) -> "TableSpec":
        mapping = MappingSpec(eviction, home_rows=self.rows, home_padding_id=self.padding_id)
        return self._replace(rows=min(capacity, self.rows) + 1, padding_id=0, mapping=mapping)

    def uncached(self) -> "TableSpec":
        if (mapping := self.mapping) is None or mapping.home_rows is None:
            return self
        return self._replace(
            rows=mapping.home_rows, padding_id=mapping.home_padding_id, mapping=None
        )

    def outline(self) -> tuple[Any, ...]:
        """Returns what a checkpoint must agree with, which does not include a capacity."""
        return (self.name, "keyed", self.width) if self.is_keyed else self.uncached()[:3]


class FeatureSpec(NamedTuple):
    table: int
    pooling: str  # "none" beside any other pooling means "sequence"


class Parts:
    """Where each table's part lies in a flat tensor."""

    def __init__(self, packing: _core.Packing) -> None:
        *self.offsets, self.size = packing.offsets
        self.shapes = [torch.Size(shape) for shape in packing.shapes]

    def view(self, flat: Tensor, table: int) -> Tensor:
        shape = self.shapes[table]
        return flat.narrow(0, self.offsets[table], shape.numel()).view(shape)


class Layout:
    """Tables that follow one another in one flat tensor, and their features.

    Args:
        alignment: each table starts at a multiple of this many elements.
        bad_ids: "fail", "skip", or "warn" to skip them with a warning.
        any_width: lifts the limit on the width, for a parameter that is only ever stepped.
    """

    def __init__(
        self,
        tables: Sequence[TableSpec],
        features: Sequence[FeatureSpec],
        alignment: int = 1,
        bad_ids: str = "fail",
        hip_backward: bool | None = None,
        any_width: bool = False,
    ) -> None:
        self.native = _core.Layout(tables, features, alignment, any_width)
        self.tables, self.features = tuple(tables), tuple(features)
        self.alignment, self.bad_ids, self.hip_backward = alignment, bad_ids, hip_backward
        spelled = [table.spelled() for table in tables]
        self.spelling = json.dumps([spelled, features, alignment, bad_ids, hip_backward, any_width])

        self.label = self.native.label
        self.weights = Parts(self.native.weights)
        self.map_bytes = self.native.map_bytes  # 0 unless some table is keyed or cached
        self.keyed = [index for index, table in enumerate(tables) if table.is_keyed]
        self.cached = [k for k, table in enumerate(tables) if table.mapping and not table.is_keyed]
        self.has_cached = bool(self.cached)
        self.evicts = any(table.mapping and not table.grows for table in tables)
        self.unpooled, self.has_max = self.native.unpooled, self.native.has_max
        self.output_width = self.native.output_width
        self.feature_widths = [tables[feature.table].width for feature in features]
        self.is_sequence = [
            feature.pooling in SEQUENCE_POOLINGS and not self.unpooled for feature in features
        ]
        self.has_sequences = any(self.is_sequence)
        self.has_frozen = any(table.untrained_rows for table in tables)
        # Shards of one table share its name, which then finds the first.
        self._by_name = {table.name: index for index, table in reversed([*enumerate(tables)])}
        self._states: dict[tuple[str, int], Parts] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return find_layout, (self.spelling,)

    def index_of(self, name: str) -> int:
        if name not in self._by_name:
            raise no_such_table(name, [table.name for table in self.tables])
        return self._by_name[name]

    def state(self, kind: str, state_index: int) -> Parts:
        """Returns where each table's part of one of an optimizer's states lies."""
        if (kind, state_index) not in self._states:
            self._states[kind, state_index] = Parts(self.native.state(kind, state_index))
        return self._states[kind, state_index]

    def replace(self, **changes: Any) -> "Layout":
        names = ("tables", "features", "alignment", "bad_ids", "hip_backward")
        return Layout(**{name: getattr(self, name) for name in names} | changes)

    @functools.cached_property
    def rows_of_unknown_keys(self) -> list[tuple[int, int]]:
        """The start and width of row 0 in each keyed table that is read without pooling."""
        read = {each.table for each in self.features if each.pooling in SEQUENCE_POOLINGS}
        return [(self.weights.offsets[k], self.tables[k].width) for k in self.keyed if k in read]

    @functools.cached_property
    def without_keys(self) -> "Layout":
        """This layout with each keyed table cut down to its row 0, as a state dict has it."""
        bare = [t._replace(rows=1, mapping=None) if t.is_keyed else t for t in self.tables]
        return self.replace(tables=bare)

    @property
    def without_caches(self) -> "Layout":
        """This layout with each cached table as the plain table that it stands for."""
        return self._without_caches if self.cached else self

    @functools.cached_property
    def _without_caches(self) -> "Layout":
        return self.replace(tables=[table.uncached() for table in self.tables])

    @property
    def at_home(self) -> "Layout":
        """The layout of the flat tensors in host memory and in a state dict."""
        return self.without_caches.without_keys if self.keyed else self.without_caches

    @functools.cached_property
    def shape_mark(self) -> list[int]:
        """Eight bytes of a hash of the tables' names and shapes. Checkpoints depend on it."""
        return _mark([table.outline() for table in self.tables])

    @functools.cached_property
    def state_mark(self) -> list[int]:
        """Like shape_mark, but it also covers which tables are frozen, and so have no state."""
        return _mark([(*table.outline(), table.frozen) for table in self.tables])


def _mark(value: object) -> list[int]:
    return [*hashlib.blake2b(repr(value).encode(), digest_size=16).digest()[:8]]


def no_such_table(name: str, names: Sequence[str]) -> ArgumentError:
    return ArgumentError(f"there is no table '{name}'; there are {', '.join(names)}")


def single_table_spelling(
    name: str, rows: int, width: int, pooling: str, padding_id: int | None, skips: bool = False
) -> str:
    """Returns a shorter spelling for one table, built in a way that torch.compile can trace."""
    padding = -1 if padding_id is None else padding_id
    return f"{rows}:{width}:{pooling}:{padding}:{'skip' if skips else 'fail'}:{name}"


@functools.lru_cache(maxsize=4096)
def find_layout(spelling: str) -> Layout:
    """Returns the layout that either kind of spelling describes."""
    if spelling.startswith("["):
        tables, features, *more = json.loads(spelling)
        specs = [*map(TableSpec.from_spelling, tables)]
        return Layout(specs, [FeatureSpec(*f) for f in features], *more)
    rows, width, pooling, padding_id, bad_ids, name = spelling.split(":", 5)
    table = TableSpec(name, int(rows), int(width), None if padding_id == "-1" else int(padding_id))
    return Layout([table], [FeatureSpec(0, pooling)], bad_ids=bad_ids)
