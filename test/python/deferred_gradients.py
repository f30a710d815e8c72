"""A small module whose deferred gradient the tests can work out by hand."""

import pytest
import torch

from rowgrad._parameters import traceable
from rowgrad.nn import TableBatchedEmbedding


def zeros(**options):
    tables = TableBatchedEmbedding({"a": (3, 2)}, **options)
    tables.table("a").zero_()
    return tables


def loss_of(tables, size=1.0):
    """Row 1 gets a gradient of 3 and 4, times the size."""
    # A checkpoint runs this on autograd's thread, which has no default device.
    on_device = {"device": traceable(tables.weight).device}
    output = tables(torch.tensor([1], **on_device), torch.tensor([0, 1], **on_device))
    return (output * torch.tensor([3.0, 4.0], **on_device) * size).sum()


def row(tables):
    assert not tables.table("a")[0].any()
    return pytest.approx(tables.table("a")[1].tolist(), rel=1e-5)
