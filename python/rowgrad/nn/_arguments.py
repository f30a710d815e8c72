"""Turns the tables and features that a TableBatchedEmbedding is given into a Layout."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .._errors import ArgumentError
from .._layout import FeatureSpec, Layout, TableSpec, no_such_table
from ._cached import CachedTable, with_cache
from ._keyed import KeyedTable, keyed_spec

_POOLINGS = ("sum", "mean", "max", "none")
# Each table starts on a cache line. Checkpoints depend on this.
_ALIGNMENT = 32


class Table(NamedTuple):
    """Describes a plain table of a :class:`TableBatchedEmbedding`.

    Attributes:
        rows: The number of rows. Ids go from 0 to ``rows - 1``.
        width: The number of elements in a row.
        padding_idx: An id that is left out of bags and of a mean's count, and whose row is never
            trained. A negative one counts from the end.
        frozen: The table is never trained, and has no optimizer state.
        frozen_rows: This many of the first rows are never trained.
    """

    rows: int
    width: int
    padding_idx: int | None = None
    frozen: bool = False
    frozen_rows: int = 0


AnyTable = Table | KeyedTable | CachedTable | tuple[int, int]
AnyFeature = str | tuple[str, str]  # its table's name, and perhaps its pooling


def layout_of(
    tables: Mapping[str, AnyTable],
    features: Mapping[str, AnyFeature] | Sequence[AnyFeature],
    pooling: str,
    bad_ids: str,
) -> Layout:
    if bad_ids not in ("fail", "skip"):
        raise ArgumentError(f"bad_ids is '{bad_ids}', but must be 'fail' or 'skip'")
    table_specs = [_table_spec(str(name), given) for name, given in tables.items()]
    indices = {table.name: index for index, table in enumerate(table_specs)}
    listed = features.values() if isinstance(features, Mapping) else features
    feature_specs = [_feature_spec(given, pooling, indices) for given in listed]
    if not feature_specs:
        raise ArgumentError("there must be at least one table and one feature")
    # With no pooled feature, "none" would pad every row of the output to the widest table.
    if (
        isinstance(features, Mapping)
        and len({table.width for table in table_specs}) > 1
        and all(feature.pooling == "none" for feature in feature_specs)
    ):
        feature_specs = [feature._replace(pooling="sequence") for feature in feature_specs]
    return Layout(table_specs, feature_specs, _ALIGNMENT, bad_ids)


def _table_spec(name: str, given: AnyTable) -> TableSpec:
    if isinstance(given, KeyedTable):
        return keyed_spec(name, given)
    if isinstance(given, CachedTable):
        whole = Table(given.rows, given.width, given.padding_idx, given.frozen)
        return with_cache(_table_spec(name, whole), given)
    rows, width, padding, frozen, frozen_rows = Table(*given)
    if padding is not None:
        padding = int(padding + rows if -rows <= padding < 0 else padding)
    return TableSpec(
        name, int(rows), int(width), padding, bool(frozen), frozen_rows=int(frozen_rows)
    )


def _feature_spec(given: AnyFeature, pooling: str, indices: dict[str, int]) -> FeatureSpec:
    table, pooling = (given, pooling) if isinstance(given, str) else given
    if pooling not in _POOLINGS:
        raise ArgumentError(f"the pooling is '{pooling}', but must be one of {_POOLINGS}")
    if table not in indices:
        raise no_such_table(table, [*indices])
    return FeatureSpec(indices[table], pooling)
