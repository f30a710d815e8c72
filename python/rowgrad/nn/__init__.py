"""Embedding modules."""

from ._convert import convert
from ._drop_in import Embedding, EmbeddingBag
from ._table_batched import Table, TableBatchedEmbedding

__all__ = ["Embedding", "EmbeddingBag", "Table", "TableBatchedEmbedding", "convert"]
