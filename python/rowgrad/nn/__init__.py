"""Embedding modules."""

from ._table_batched import Table, TableBatchedEmbedding

__all__ = ["Table", "TableBatchedEmbedding"]
