"""Descriptions of tables and optimizers. They hold no tensors, so they suit any device."""

import functools
import hashlib
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from . import _core


class Settings(NamedTuple):
    """All of an optimizer but its rate, which each step brings."""

    kind: str = "sgd"
    rounding: str = "nearest"
    seed: int = 0
    decay: str = "none"
    numbers: tuple[tuple[str, float], ...] = ()  # named as in _core.setting_names


class TableSpec(NamedTuple):
    name: str
    rows: int
    width: int
    padding_id: int | None = None
    frozen: bool = False
    # What stochastic rounding hashes: a table id, a first row and a first column. By default the
    # table's index, 0 and 0.
    origin: tuple[int, int, int] | None = None


class Layout:
    """Tables that follow one another in one flat buffer, and their features.

    Operators cannot take objects, so they take `key`. It depends only on the contents, which keeps
    torch.compile's caches sound from one process to the next.
    """

    _by_key: "weakref.WeakValueDictionary[str, Layout]" = weakref.WeakValueDictionary()

    def __init__(
        self,
        tables: Sequence[TableSpec],
        features: Sequence[tuple[int, str]],
        alignment: int = 1,
        skip_bad_ids: bool = False,
        hip_backward: bool | None = None,
    ) -> None:
        self.tables = tuple(tables)
        self.features = tuple(features)  # each is a table's index and a pooling
        self.alignment = alignment  # of each table's start, in elements
        self.skip_bad_ids = skip_bad_ids
        self.hip_backward = hip_backward
        self.key = digest(self._arguments()).hex()

        self.offsets = self._pack([table.rows * table.width for table in self.tables])
        self.size = self.offsets[-1]
        self.feature_widths = [self.tables[table].width for table, _ in self.features]
        poolings = {pooling for _, pooling in self.features}
        self.unpooled = "none" in poolings
        self.has_max = "max" in poolings
        self.max_width = max(table.width for table in self.tables)
        self.output_width = self.max_width if self.unpooled else sum(self.feature_widths)
        self.bound: dict[Any, Any] = {}  # see _kernels.bind

    def _arguments(self) -> tuple[Any, ...]:
        return self.tables, self.features, self.alignment, self.skip_bad_ids, self.hip_backward

    def __reduce__(self) -> tuple[Any, ...]:
        return make_layout, self._arguments()

    def _pack(self, sizes: Sequence[int]) -> list[int]:
        """Where each begins, and then where the last ends."""
        offsets = []
        end = 0
        for size in sizes:
            offsets.append(end + -end % self.alignment)
            end = offsets[-1] + size
        return [*offsets, end]

    def state_shapes(self, kind: str, slot: int) -> list[tuple[int, ...]]:
        """Of each table's part of one of an optimizer's two states."""
        dimensions = {"none": 0, "row": 1, "element": 2}[_core.state_shape(kind, slot)]
        return [
            (table.rows, table.width)[:dimensions] if dimensions and not table.frozen else (0,)
            for table in self.tables
        ]

    def state_offsets(self, kind: str, slot: int) -> list[int]:
        shapes = self.state_shapes(kind, slot)
        return self._pack([shape[0] * (shape[1] if len(shape) > 1 else 1) for shape in shapes])

    @property
    def label(self) -> str:
        """For error messages."""
        names = [f"'{table.name}'" for table in self.tables[:3]]
        more = f" and {len(self.tables) - 3} more" if len(self.tables) > 3 else ""
        return f"table{'s' if len(names) > 1 else ''} {', '.join(names)}{more}"


def digest(value: object) -> bytes:
    return hashlib.blake2b(repr(value).encode(), digest_size=16).digest()


def make_layout(*arguments: Any, **options: Any) -> Layout:
    """A Layout that `find_layout` knows for as long as the caller keeps it."""
    layout = Layout(*arguments, **options)
    return Layout._by_key.setdefault(layout.key, layout)


def single_table_key(
    name: str, rows: int, width: int, pooling: str, padding_id: int | None, skips: bool = False
) -> str:
    """A key that spells out its layout, so nothing need keep that. torch.compile can trace this."""
    padding = -1 if padding_id is None else padding_id
    return f"{rows}:{width}:{pooling}:{padding}:{'skip' if skips else 'fail'}:{name}"


@functools.lru_cache(maxsize=1024)
def _single_table(key: str) -> Layout:
    rows, width, pooling, padding_id, bad_ids, name = key.split(":", 5)
    padding = None if padding_id == "-1" else int(padding_id)
    table = TableSpec(name, int(rows), int(width), padding)
    return Layout([table], [(0, pooling)], skip_bad_ids=bad_ids == "skip")


def find_layout(key: str) -> Layout:
    return _single_table(key) if ":" in key else Layout._by_key[key]
