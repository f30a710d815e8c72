"""The tables and batches that the tests of to_torch and of export share."""

import torch
from torch import tensor

from rowgrad.nn import Table, TableBatchedEmbedding

TABLES = {"a": Table(9, 4, padding_idx=2), "b": (9, 7), "unused": (0, 3)}
FEATURES = {
    "sums": [("b", "sum"), ("a", "mean"), ("a", "sum"), ("b", "mean")],
    "maxima": [("a", "max"), ("b", "sum"), ("b", "max")],
    "rows": [("b", "none"), ("a", "none")],
}


def make_tables(features=FEATURES["sums"], **options):
    tables = TableBatchedEmbedding(TABLES, features, **options)
    for name in TABLES:
        tables.table(name).normal_()  # the padding row too
    return tables


def packed(bags, least=0, most=9, dtype=torch.int64):
    """Some bags are empty, and bad ids lie before the first and after the last."""
    offsets = torch.cat([tensor([2]), torch.randint(4, (bags,))]).cumsum(0)
    ids = torch.cat([tensor([-5, 99]), torch.randint(least, most, (int(offsets[-1]) - 2,))])
    return torch.cat([ids, tensor([99])]).to(dtype), offsets.to(dtype)


def same(found, wanted):
    torch.testing.assert_close(found, wanted.detach(), equal_nan=True)


class Holder(torch.nn.Module):
    def __init__(self, **members):
        super().__init__()
        for name, member in members.items():
            setattr(self, name, member)
