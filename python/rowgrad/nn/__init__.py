"""Embedding modules, and functions that convert, grow, save and export them.

:class:`TableBatchedEmbedding` looks up many tables in one call, and trains them without building
their gradient. :class:`Embedding` and :class:`EmbeddingBag` replace torch's modules of the same
names, and :func:`convert` puts them into an existing model.
"""

from .._features._named_inputs import Bags
from .._features._named_outputs import NamedOutputs
from . import functional
from ._arguments import Table
from ._cached import CachedTable
from ._convert import convert
from ._drop_in import Embedding, EmbeddingBag
from ._grow import grow
from ._keyed import KeyedTable
from ._table_batched import TableBatchedEmbedding
from ._table_files import load_tables, save_tables
from ._to_torch import to_torch
from ._warm_start import warm_start

__all__ = [
    "Bags",
    "CachedTable",
    "Embedding",
    "EmbeddingBag",
    "KeyedTable",
    "NamedOutputs",
    "Table",
    "TableBatchedEmbedding",
    "convert",
    "functional",
    "grow",
    "load_tables",
    "save_tables",
    "to_torch",
    "warm_start",
]
