"""A keyed table evicts no row whose backward pass or step is still to come."""

import copy
import gc
import threading
from functools import partial

import pytest
import torch

from keyed_oracle import ADAGRAD, bag, exactly, first_rows, keyed, listed, loss_of
from rowgrad import ArgumentError, CapacityError, IdError, nn, optim
from rowgrad.nn import KeyedTable, TableBatchedEmbedding


def test_a_full_table_says_both_numbers_and_changes_nothing():
    module = keyed(3, "lru", optimizer=ADAGRAD)
    first = loss_of(module, 1, 2)
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(CapacityError, match="need 4 rows at once.*room for 3.*1 earlier lookup "):
        bag(module, 3, 4)
    exactly(module.state_dict(), before)
    first.backward()
    bag(module, 3, 4)
    assert listed(module) == [2, 3, 4]


@pytest.mark.parametrize("eviction", ["lru", "lfu"])
def test_a_kept_graph_holds_its_own_rows_and_no_others(eviction):
    module = keyed(2, eviction, optimizer=ADAGRAD)
    kept = loss_of(module, 100)
    for key in range(9):
        if key == 4:
            kept.backward(retain_graph=True)
        loss_of(module, key, key).backward()
    assert listed(module) == [8, 100]
    assert module.statistics("k")["hits"] == 0
    kept.backward()
    bag(module, 20, 21)
    assert listed(module) == [20, 21]


def test_a_graph_keeps_its_keys_when_the_callers_buffer_is_refilled():
    module, ids = keyed(2, "lru", optimizer=ADAGRAD), torch.tensor([100])
    _kept = module(ids, torch.tensor([0, 1]))
    for key in range(4):
        module(ids.fill_(key), torch.tensor([0, 1])).sum().backward()
    assert listed(module) == [3, 100]


@pytest.mark.parametrize("keys", [[[2], [3], [4]], [[2, 3]]])
def test_a_graph_in_a_dead_cycle_holds_nothing(keys):
    module = keyed(2, "lru", optimizer=ADAGRAD)
    gc.disable()
    try:
        cycle = [bag(module, 1)]
        cycle.append(cycle)
        del cycle
        for each in keys:
            loss_of(module, *each).backward()
    finally:
        gc.enable()
    assert 1 not in listed(module)


def test_a_loop_that_looks_ahead_holds_only_two_batches():
    module = keyed(2, "lfu")
    optimizer, loss = ADAGRAD(module.parameters()), loss_of(module, 0)
    for key in range(1, 6):
        loss.backward()
        loss = loss_of(module, key)
        optimizer.step()
    assert listed(module) == [4, 5]


def test_a_failed_pass_that_a_traceback_keeps_holds_no_later_rows():
    module = keyed(2, "lru", optimizer=ADAGRAD)
    module.optimizer.param_groups[0]["lr"] = -1.0
    with pytest.raises(ArgumentError) as _kept:
        loss_of(module, 0).backward()
    module.optimizer.param_groups[0]["lr"] = 0.1
    for key in range(1, 5):
        loss_of(module, key).backward()
    assert listed(module) == [3, 4]


def test_a_pass_that_is_under_way_in_another_thread_holds_only_its_own_rows():
    module = keyed(2, "lru", optimizer=partial(optim.SGD, lr=1.0))
    is_under_way, may_end = threading.Event(), threading.Event()

    def pause(_):
        is_under_way.set()
        may_end.wait()

    first = bag(module, 100)
    first.register_hook(pause)  # after the second lookup's backward, and before the step
    thread = threading.Thread(target=(first + bag(module, 100)).sum().backward)
    thread.start()
    try:
        is_under_way.wait()
        for key in range(4):
            bag(module, key).sum().backward()
    finally:
        may_end.set()
        thread.join()
    exactly(module.rows("k", [3, 100]), first_rows([3, 100]) - torch.tensor([[1.0], [2.0]]))


def test_a_frozen_table_gains_no_keys():
    for module in (keyed(frozen=True), keyed().requires_grad_(False), keyed().eval()):
        assert not bag(module, 1, 2).any() and listed(module) == []
    with torch.inference_mode():
        assert not bag(module.train(), 1).any() and module.statistics("k")["misses"] == 0


def test_a_bad_id_of_a_plain_table_inserts_no_key():
    module = TableBatchedEmbedding({"k": KeyedTable(1, 2), "p": (3, 2)})
    with pytest.raises(IdError, match="id 3 .*feature 'p'"):
        module({"k": torch.tensor([8, 9]), "p": torch.tensor([0, 3])})
    assert listed(module) == []


def test_candidates_make_room_for_a_batch():
    module = keyed(1, "lru", 2)
    bag(module, *range(50))
    bag(module, 0)
    assert listed(module) == [0] and module.statistics("k")["forgotten"] == 0


def test_a_failed_allocation_while_growing_loses_nothing(monkeypatch):
    module, right = (keyed(2, optimizer=optim.Adam) for _ in range(2))
    losses = [loss_of(each, 1, 2) for each in (module, right)]
    empty, failures = torch.empty, 0

    def failing(*arguments, **options):
        nonlocal allowed
        if (allowed := allowed - 1) < 0:
            raise torch.OutOfMemoryError
        return empty(*arguments, **options)

    while module.statistics("k")["capacity"] == 2:
        exactly(module.state_dict(), right.state_dict())
        allowed = failures
        with monkeypatch.context() as patch:
            patch.setattr(torch, "empty", failing)
            try:
                nn.grow(module, {"k": 9})
            except torch.OutOfMemoryError:
                failures += 1
    for loss in losses:
        loss.backward()
    exactly(module.state_dict(), right.state_dict())
    assert failures >= 4
