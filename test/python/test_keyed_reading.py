"""Reading a keyed table's rows by key, and the changes since a mark."""

import copy

import pytest
import torch

from keyed_oracle import ADAGRAD, bag, exactly, keyed, loss_of
from rowgrad import ArgumentError, IdError


def test_rows_are_read_by_key():
    module = keyed()
    output = bag(module, -5)
    before = copy.deepcopy(module.state_dict())
    exactly(module.rows("k", torch.tensor([[-5], [-5]], dtype=torch.int32))[1], output.detach())
    with pytest.raises(IdError, match="no row for the key 6"):
        module.rows("k", [-5, 6])
    with pytest.raises(ArgumentError, match="float32"):
        module.rows("k", torch.ones(1))
    exactly(module.state_dict(), before)


def test_changes_are_those_since_the_mark():
    module = keyed(4, "lru", optimizer=ADAGRAD)
    for key in (1, 2, 3):
        loss_of(module, key).backward()
    unstepped = loss_of(module, 4)
    mark = module.mark()
    assert module.changes("k", mark).removed.tolist() == []
    unstepped.backward()
    for key in (5, 1):  # which leaves, and comes back in the place of 2
        loss_of(module, key).backward()
    assert [each.tolist() for each in module.changes("k", mark)] == [[1, 4, 5], [2]]
    mark = module.mark()
    assert [each.tolist() for each in module.changes("k", mark)] == [[], []]
    module.load_state_dict(module.state_dict())
    assert module.changes("k", mark).changed.tolist() == [1, 3, 4, 5]


def test_a_penalty_changes_every_key_and_is_refused_with_eviction():
    module = keyed(optimizer=ADAGRAD)
    loss_of(module, 1, 2).backward()
    mark = module.mark()
    (loss_of(module, 1) + module.weight.square().sum()).backward()
    assert module.changes("k", mark).changed.tolist() == [1, 2]
    module = keyed(4, "lru", optimizer=ADAGRAD)
    (loss_of(module, 1) + 0 * module.weight.sum()).backward()
    with pytest.raises(ArgumentError, match="only from lookups"):
        (loss_of(module, 1) + module.weight.square().sum()).backward()


def test_a_penalty_is_seen_beside_a_hook_and_by_a_mark_before_its_step():
    for has_hook in (True, False):
        module = keyed()
        bag(module, 2)
        mark = module.mark()
        if has_hook:
            module.weight.register_hook(lambda _: None)
        (loss_of(module, 1) + module.weight.square().sum()).backward()
        mark = mark if has_hook else module.mark()
        torch.optim.SGD(module.parameters(), lr=0.5).step()
        assert module.changes("k", mark).changed.tolist() == [1, 2]
    module = keyed(4, "lru")
    module.weight.register_hook(lambda _: None)
    loss_of(module, 2).backward()
    with pytest.raises(ArgumentError, match="only from lookups"):
        (loss_of(module, 1) + module.weight.square().sum()).backward()
