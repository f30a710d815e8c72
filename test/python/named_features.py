"""The modules and inputs that the tests of the call by name share."""

import torch
import torch.nn.functional as F
from torch import tensor

from rowgrad.nn import Bags, Table, TableBatchedEmbedding

TABLES = {"user": Table(9, 4), "item": Table(12, 6, padding_idx=2)}
POOLED = {"user": ("user", "sum"), "liked": ("item", "mean")}
MIXED = {"user": ("user", "sum"), "history": ("item", "none"), "liked": ("item", "mean")}
FORMS = ["1-D", "2-D", "jagged", "lengths", "closed", "open"]


def make_module(features=MIXED, tables=TABLES, **options):
    torch.manual_seed(0)
    return TableBatchedEmbedding(tables, features, **options)


def counting_module(features, **options):
    """W[r][c] = 10r + c."""
    module = TableBatchedEmbedding({"t": (5, 2)}, features, **options)
    module.table("t").copy_(10 * torch.arange(5)[:, None] + torch.arange(2))
    return module


def closed(lengths):
    return F.pad(lengths.cumsum(0), (1, 0))


def jagged(values, offsets):
    return torch.nested.nested_tensor_from_jagged(values, offsets)


def flat(output):
    return output.values() if output.is_nested else output.flatten(0, -2)


def in_form(form, ids, lengths, weights, width):
    """`width` is that of 2-D ids."""
    offsets = closed(lengths).to(lengths.dtype)
    if form == "lengths":
        return Bags(ids, weights, lengths=lengths)
    if form in ("closed", "open"):
        is_closed = form == "closed"
        offsets = offsets if is_closed else offsets[:-1]
        return Bags(ids, weights, offsets=offsets, include_last_offset=is_closed)

    def shaped(values):
        if form == "jagged":
            return jagged(values, offsets)
        return values if form == "1-D" else values.view(len(lengths), width)

    return shaped(ids) if weights is None else Bags(shaped(ids), shaped(weights))


IDS = tensor([1, 2, 3])


TWO = tensor([1, 3])
