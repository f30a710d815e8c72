"""Tables and their state in files train, load and reopen as those in memory do."""

import copy
import ctypes
import mmap
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy
import pytest
import torch
from torch import tensor

import rowgrad
from rowgrad import optim
from rowgrad.nn import Table, TableBatchedEmbedding, grow
from tables_in_files import (
    ADAGRAD,
    TABLES,
    assert_same,
    assert_same_state,
    batch,
    build,
    manifest,
    names_in,
    stored,
    train,
)

pytestmark = pytest.mark.usefixtures("small_chunks")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("optimizer", [optim.SGD, ADAGRAD, optim.RowwiseAdagrad, optim.Adam])
def test_it_trains_as_in_memory_and_goes_on_when_reopened(path, optimizer, dtype):
    arguments = {"optimizer": optimizer, "dtype": dtype}
    plain, drawn = build(**arguments), torch.get_rng_state()
    tables = build(path, **arguments)
    assert torch.equal(torch.get_rng_state(), drawn)
    assert_same(train(tables, range(2)), train(plain, range(2)))
    del tables
    assert_same(train(build(path, **arguments), range(2, 4)), train(plain, range(2, 4)))


def test_the_stored_format(path):
    tables = train(build(path, optimizer=optim.RowwiseAdagrad, lr=0.5), range(3))
    assert not manifest(path)["closed"]
    tables.close()
    fields = ("name", "rows", "width", "frozen")
    settings = {"seed": 0, "lr": 0.5}
    assert manifest(path) == {
        "format": 1,
        "closed": True,
        "dtype": "float32",
        "tables": [
            dict(zip(fields, (name, *table[:2], table.frozen), strict=True))
            for name, table in TABLES.items()
        ],
        "generation": 2,
        "arrays": {
            "weight": {"file": "weight-1.rowgrad", "shape": [5232]},
            "step": {"file": "step-2.rowgrad", "shape": []},
            "sum": {"file": "sum-2.rowgrad", "shape": [365]},
        },
        "optimizer": {"name": "RowwiseAdagrad", "kind": "rowwise_adagrad", "state": ["sum"]},
        "settings": {"given": settings, "latest": settings},
    }
    assert torch.equal(stored(path, "weight")[416:].view(301, 16), tables.table("item"))
    assert torch.equal(stored(path, "sum")[64:], tables.optimizer_state("item")["sum"])
    assert stored(path, "step", numpy.int64).tolist() == [3]


def test_a_rate_goes_on_unless_the_constructor_is_given_another(path):
    tables = build(path, optimizer=ADAGRAD)
    for group in tables.optimizer.param_groups:
        group["lr"] /= 2
    del tables

    def rates(**changes):
        groups = build(path, optimizer=ADAGRAD, **changes).optimizer.param_groups
        return [group["lr"] for group in groups]

    build(path)
    assert rates() == rates() == [0.05, 0.15]
    assert rates(lr=0.7) == [0.7, 0.15]


def test_an_outside_optimizers_state_is_in_the_folder(path):
    plain, tables = build(), build(path)
    wanted, optimizer = ADAGRAD(plain.parameters()), ADAGRAD(tables.parameters())
    train(plain, range(2), wanted), train(tables, range(2), optimizer)
    assert torch.equal(stored(path, "sum"), wanted.state[plain.weight]["sum"])
    second = ADAGRAD(tables.parameters())
    with pytest.raises(rowgrad.ArgumentError, match="another has it"):
        train(tables, [2], second)
    with pytest.raises(rowgrad.ArgumentError, match="shared memory"):
        optimizer.share_memory()
    tables.close()

    tables = build(path)
    with pytest.raises(rowgrad.ArgumentError, match="of Adagrad, not of Adam"):
        train(tables, [2], optim.Adam(tables.parameters()))
    tables.zero_grad()
    optimizer = ADAGRAD(tables.parameters())
    assert_same_state(optimizer, wanted)
    assert_same(train(tables, [2], optimizer), train(plain, [2], wanted))
    tables.close()

    tables = train(build(path, optimizer=ADAGRAD), [3])
    assert torch.equal(tables.weight, train(plain, [3], wanted).weight)


def test_state_that_a_later_setting_needs_joins_the_rest(path):
    results = []
    for tables in (build(), build(path)):
        optimizer = optim.SGD(tables.parameters(), lr=0.1)
        train(tables, [0], optimizer)
        optimizer.param_groups[0]["momentum"] = 0.9
        results.append((train(tables, [1, 2], optimizer), optimizer))
    assert_same(results[1][0], results[0][0])
    assert_same_state(results[1][1], results[0][1])
    assert len(manifest(path)["optimizer"]["state"]) == 1


def test_checkpoints_load_into_the_files(path):
    plain = train(build(optimizer=ADAGRAD), range(2))
    tables = build(path, optimizer=ADAGRAD)
    with pytest.raises(rowgrad.ArgumentError, match="assign=True"):
        tables.load_state_dict(plain.state_dict(), assign=True)
    tables.load_state_dict(plain.state_dict())
    tables.load_state_dict(tables.state_dict())
    assert_same(train(tables, [2]), train(plain, [2]))
    assert torch.equal(stored(path, "weight"), plain.weight)
    assert torch.equal(stored(path, "sum"), plain.sum)
    torch.save(tables.state_dict(), path.parent / "saved.pt")
    assert torch.equal(torch.load(path.parent / "saved.pt")["weight"], plain.weight)
    assert torch.equal(rowgrad.nn.to_torch(tables)(*batch(0)), plain(*batch(0)))

    for each in (plain, tables):
        torch.manual_seed(5)
        each.reset_parameters()
    assert_same(tables, plain)


def test_an_outside_optimizer_loads_into_the_files(path):
    plain, tables = build(), build(path)
    wanted, optimizer = ADAGRAD(plain.parameters()), ADAGRAD(tables.parameters())
    fresh = copy.deepcopy(wanted.state_dict())
    tables.load_state_dict(train(plain, range(2), wanted).state_dict())
    for saved in (copy.deepcopy(wanted.state_dict()), fresh):
        wanted.load_state_dict(saved), optimizer.load_state_dict(saved)
        assert_same(train(tables, [2], optimizer), train(plain, [2], wanted))
        assert torch.equal(stored(path, "sum"), wanted.state[plain.weight]["sum"])


def test_a_subclass_draws_its_own_rows_once(path):
    class Ones(TableBatchedEmbedding):
        def reset_parameters(self):
            self.table("a").add_(1)

    for _ in range(2):
        assert Ones({"a": (2, 1)}, path=path).weight.tolist() == [1, 1]


@pytest.mark.parametrize("frozen", [False, True])
def test_sequences_and_serving(path, frozen):
    shapes, features = {"a": Table(9, 4, frozen=frozen)}, {"x": ("a", "none"), "y": ("a", "max")}
    given, results = {"x": tensor([[1, 2], [8, 1]]), "y": tensor([[3, 4], [0, 1]])}, []
    for place in (None, path):
        torch.manual_seed(1)
        tables = TableBatchedEmbedding(shapes, features, optimizer=optim.Adam, path=place)
        tables.prefetch(given)
        (
            sum(each.sum() for each in tables(given).values()) + tensor(0.0, requires_grad=True)
        ).backward()
        results.append(dict(tables(given)))
    tables.close()
    with torch.inference_mode():
        results.append(dict(TableBatchedEmbedding(shapes, features, path=path)(given)))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("is_own", [True, False])
def test_growth_stays_in_the_folder(path, is_own):
    def opened(path, tables=TABLES):
        module = build(path, tables, optimizer=ADAGRAD if is_own else None)
        return module, None if is_own else ADAGRAD(module.parameters())

    (plain, wanted), (tables, optimizer) = opened(None), opened(path)
    train(plain, [0], wanted), train(tables, [0], optimizer).close()
    tables, optimizer = opened(path)
    for each in (plain, tables):
        torch.manual_seed(2)
        grow(each, {"user": 70, "item": 400})
    assert_same(train(tables, [1], optimizer), train(plain, [1], wanted))
    tables.close()
    assert len(names_in(path)) == 5

    larger = TABLES | {"user": Table(70, 7, 3), "item": Table(400, 16)}
    tables = build(path, larger)
    with pytest.raises(rowgrad.ArgumentError, match="must grow too"):
        grow(tables, {"item": 500})
    tables.close()
    tables, optimizer = opened(path, larger)
    assert_same(train(tables, [2], optimizer), train(plain, [2], wanted))


def resident_pages(rows):
    flags = (ctypes.c_ubyte * -(-rows.nbytes // mmap.PAGESIZE))()
    ctypes.CDLL(None).mincore(ctypes.c_void_p(rows.data_ptr()), ctypes.c_size_t(rows.nbytes), flags)
    return [page for page, flag in enumerate(flags) if flag & 1]


def wait_for_pages(rows, pages):
    """The reads may still be under way."""
    for _ in range(2000):
        if resident_pages(rows) == pages:
            return
        time.sleep(0.01)
    assert resident_pages(rows) == pages


@pytest.mark.skipif(sys.platform != "linux", reason="it drops pages")
@pytest.mark.parametrize("call", ["prefetch", "by name", "lookup", "compiled"])
def test_a_batchs_pages_are_asked_for(call):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:  # the usual one may be in memory
        shapes = {"a": (64, mmap.PAGESIZE // 4)}
        TableBatchedEmbedding(shapes, optimizer=optim.Adagrad, path=folder).close()
        for each in Path(folder).iterdir():
            with open(each) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        tables = TableBatchedEmbedding(shapes, optimizer=optim.Adagrad, path=folder)
        if resident_pages(tables.weight):
            pytest.skip("the folder is in memory")
        ids, offsets = tensor([40, 3, 41, 3]), tensor([0, 4])
        if call == "prefetch":
            tables.prefetch(torch.cat([ids, tensor([-1, 64])]), tensor([0, 6]))
            with pytest.raises(rowgrad.ArgumentError, match="int32 or int64"):
                tables.prefetch(ids.float(), offsets)
        elif call == "by name":
            tables.prefetch({"a": ids})
        else:
            (tables if call == "lookup" else torch.compile(tables, backend="aot_eager"))(
                ids, offsets
            )
        for rows in (tables.weight, tables.sum):  # no lookup reads the state
            wait_for_pages(rows, [3, 40, 41])
        tables.close()
