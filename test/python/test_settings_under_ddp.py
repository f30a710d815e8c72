"""Settings for each table, and growth, under DistributedDataParallel."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import ranks
from plain_torch import make_batch, make_module
from rowgrad import ArgumentError, nn, optim


def train_a_replica():
    settings = {"stochastic_rounding": False, "table_settings": {"item": {"lr": 0.5}}}
    replica, alone = (
        make_module(dtype=torch.bfloat16, optimizer=optim.SGD, **settings) for _ in range(2)
    )
    for module in (DistributedDataParallel(replica), alone):
        module(*make_batch(0)).sum().backward()
    assert torch.equal(replica.weight, alone.weight)


def test_each_table_keeps_its_settings():
    ranks.run(2, train_a_replica)


def grow_between_wrappers(is_batched):
    if is_batched:
        module, rows = nn.TableBatchedEmbedding({"t": (3, 1)}), {"t": 4}
    else:
        module, rows = nn.EmbeddingBag(3, 1, include_last_offset=True), 4
    optimizer = optim.SGD(module.parameters(), lr=1)

    def step(wrapped, row):
        wrapped(torch.tensor([row + torch.distributed.get_rank()]), torch.arange(2)).backward()
        optimizer.step()
        optimizer.zero_grad()

    step(wrapped := DistributedDataParallel(module), 0)
    with pytest.raises(ArgumentError, match="cannot grow under DistributedDataParallel"):
        nn.grow(module, rows)
    del wrapped
    nn.grow(module, rows)
    module.weight.detach().zero_()
    step(DistributedDataParallel(module), 2)
    assert module.weight.flatten().tolist() == [0, 0, -0.5, -0.5]


@pytest.mark.parametrize("is_batched", [False, True])
def test_a_table_grows_only_between_wrappers(is_batched):
    ranks.run(2, grow_between_wrappers, is_batched)
