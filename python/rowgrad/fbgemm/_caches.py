"""From FBGEMM's locations and cache options to a cache for each table."""

import math
from collections.abc import Sequence

from .._errors import ArgumentError
from .._layout import Layout
from ._enums import CacheAlgorithm, EmbeddingLocation, pick
from ._options import Options, locations_in

_ROWS_IN_A_SET = 32
_FIRST_ROWS = 32  # of a MANAGED table's cache, which grows to hold the steps in use


def with_caches(
    layout: Layout, options: Options, load_factors: Sequence[float] | None = None
) -> Layout:
    """Gives each table in host memory its own cache, where FBGEMM has one for all.

    `load_factors` may give each table a factor in place of the options' one.
    """
    locations, tables = locations_in(options.embedding_specs), [*layout.tables]
    pairs = [*zip(tables, locations, strict=True)]
    rows = sum(table.rows for table, at in pairs if at is EmbeddingLocation.MANAGED_CACHING)
    for index, (table, location) in enumerate(pairs):
        if table.rows and location is EmbeddingLocation.MANAGED:
            tables[index] = table.cached(_FIRST_ROWS, "lru")
        elif table.rows and location is EmbeddingLocation.MANAGED_CACHING:
            factor = options.cache_load_factor if load_factors is None else load_factors[index]
            if not 0 < factor < math.inf:
                raise ArgumentError(
                    f"cache_load_factor is {factor}, but must be finite and above 0"
                )
            if options.cache_sets > 0:
                factor = options.cache_sets * _ROWS_IN_A_SET / rows
            eviction = pick("cache_algorithm", options.cache_algorithm, list(CacheAlgorithm))
            tables[index] = table.cached(math.ceil(factor * table.rows), eviction.name.lower())
    return layout if tables == [*layout.tables] else layout.replace(tables=tables)
