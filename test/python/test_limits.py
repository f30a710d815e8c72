"""A size past a limit is refused before memory is taken for it."""

import pytest
import torch

from rowgrad import ArgumentError
from rowgrad.nn import TableBatchedEmbedding


@pytest.mark.parametrize(
    ("most", "make"),
    [
        (65536, lambda count: {"a": (2**33, count)}),
        (2**33, lambda count: {"a": (count, 65536)}),
    ],
)
def test_a_table_may_reach_the_limit_but_not_pass_it(most, make):
    assert TableBatchedEmbedding(make(most), device="meta").weight.numel() == 2**49
    with pytest.raises(ArgumentError, match=f"is {most + 1}, but must be from . to {most}"):
        TableBatchedEmbedding(make(most + 1))


# No machine has the memory for these outputs, or for a copy of the longer arrays.
@pytest.mark.parametrize(
    ("pooling", "which", "count"),
    [
        ("sum", "offsets", 2**31),
        ("max", "offsets", 2**31),
        ("none", "ids", 2**31),
        ("sum", "ids", 2**50),
        ("none", "offsets", 2**50),
    ],
)
def test_a_batch_past_the_limit_is_refused_before_its_output_is_made(pooling, which, count):
    module = TableBatchedEmbedding({"a": (1, 65536)}, pooling=pooling)
    batch = {"ids": torch.tensor([0]), "offsets": torch.tensor([0, 1])}
    batch[which] = torch.zeros(1, dtype=torch.int64).expand(count)
    with pytest.raises(ArgumentError, match=f"{which} has {count} elements.* {2**31 - 1}"):
        module(**batch)
