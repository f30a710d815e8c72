"""Misuse, a damaged folder, a full disk and a killed writer raise, and lose nothing."""

import contextlib
import copy
import pickle
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import rowgrad
from rowgrad import optim
from rowgrad._on_disk import _folder
from rowgrad.nn import KeyedTable, grow
from tables_in_files import (
    ADAGRAD,
    TABLES,
    assert_same,
    batch,
    build,
    manifest,
    names_in,
    stored,
    train,
)

pytestmark = pytest.mark.usefixtures("small_chunks")


@contextlib.contextmanager
def files_of_at_most(size):
    """Stands in for a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(
    "change",
    [
        lambda tables: tables.half(),
        lambda tables: tables.to("meta"),
        lambda tables: tables.to_empty(device="cpu"),
        lambda tables: tables.share_memory(),
        copy.deepcopy,
        pickle.dumps,
    ],
)
def test_what_would_leave_the_files_is_refused(path, change):
    tables = build(path, optimizer=ADAGRAD)
    with pytest.raises(rowgrad.ArgumentError, match=str(path)):
        change(torch.nn.Sequential(tables))
    assert_same(train(tables.cpu().float(), [0]), train(build(optimizer=ADAGRAD), [0]))
    assert torch.equal(stored(path, "weight"), tables.weight)


@pytest.mark.parametrize(
    "replace",
    [
        lambda tables: setattr(tables, "weight", torch.nn.Parameter(tables.weight.clone())),
        lambda tables: setattr(tables.weight, "data", tables.weight.data.clone()),
        lambda tables: setattr(tables, "sum", tables.sum.clone()),
        lambda tables: tables.weight.share_memory_(),
    ],
)
def test_a_tensor_that_has_left_its_file_is_noticed(path, replace):
    tables = build(path, optimizer=ADAGRAD)
    replace(tables)
    for call in (lambda: train(tables, [0]), tables.flush):
        with pytest.raises(rowgrad.ArgumentError, match="is no longer in"):
            call()


def test_the_weight_cannot_be_tied(path):
    for tables, other in ((build(path), build()), (build(), build(path.parent / "other"))):
        with pytest.raises(rowgrad.ArgumentError, match="cannot be shared"):
            tables.weight = other.weight


def test_once_closed_it_can_only_be_read(path):
    tables = build(path, optimizer=ADAGRAD)
    loss, before = tables(*batch(0)).sum(), tables.weight.detach().clone()
    tables.close(), tables.close()
    for call in (
        loss.backward,
        lambda: tables(*batch(0)),
        tables.flush,
        tables.reset_parameters,
        lambda: tables.load_state_dict(tables.state_dict()),
        lambda: grow(tables, {"item": 400}),
    ):
        with pytest.raises(rowgrad.ArgumentError, match="have been closed"):
            call()
    assert torch.equal(tables.weight, before)
    tables.table("item").zero_()
    assert torch.equal(build(path).weight, before)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"tables": TABLES | {"item": (302, 16)}}, "item=301x16, not .*item=302x16"),
        ({"tables": TABLES | {"fixed": (9, 4)}}, r"fixed=9x4 \(frozen\), .*, not"),
        ({"tables": TABLES | {"item": KeyedTable(9, 4)}}, "'item' is keyed"),
        ({"dtype": torch.float16}, "float32, not float16"),
        ({"optimizer": optim.RowwiseAdagrad}, "of Adagrad, not of RowwiseAdagrad"),
        ({"optimizer": optim.Adagrad, "lr": -1}, "lr is -1"),
        ({"device": "meta"}, "needs the CPU"),
    ],
)
def test_a_mismatch_is_refused_and_changes_nothing(path, arguments, words):
    train(build(path, optimizer=ADAGRAD), [0]).close()
    with pytest.raises(rowgrad.ArgumentError, match=words):
        build(path, **arguments)
    assert_same(build(path, optimizer=ADAGRAD), train(build(optimizer=ADAGRAD), [0]))


@pytest.mark.parametrize(
    ("name", "edit", "words"),
    [
        ("rowgrad.json", lambda text: text[:50], "is damaged"),
        ("rowgrad.json", lambda text: text.replace(b'"arrays"', b'"other"'), "is damaged"),
        ("rowgrad.json", lambda text: text.replace(b'"weight"', b'"other"'), "is damaged"),
        ("rowgrad.json", lambda text: text.replace(b'"format": 1', b'"format": 2'), "format 2"),
        ("weight-1.rowgrad", lambda text: text[:8], "has 8 bytes, but needs 20928"),
    ],
)
def test_a_damaged_folder_is_refused_and_kept(path, name, edit, words):
    build(path).close()
    (path / name).write_bytes(edit((path / name).read_bytes()))
    names = names_in(path)
    with pytest.raises(rowgrad.ArgumentError, match=words):
        build(path, recover=True)
    assert names_in(path) == names


def test_a_folder_has_one_writer_and_nothing_else_in_it(path):
    tables = build(path)
    with pytest.raises(rowgrad.Error, match="is open already"):
        build(path, recover=True)
    tables(*batch(0))
    with pytest.raises(rowgrad.ArgumentError, match="has 'tables', and no rowgrad"):
        build(path.parent)
    with pytest.raises(rowgrad.Error, match="cannot open"):
        build(path / "rowgrad.json")
    with pytest.raises(TypeError, match="no path"):
        build(recover=True)


def test_a_folder_that_has_taken_the_path_is_left_alone(path):
    old = build(path, optimizer=ADAGRAD)
    shutil.rmtree(path)
    young = build(path)
    before = manifest(path), names_in(path)
    for call in (old.flush, lambda: grow(old, {"item": 400})):
        with pytest.raises(rowgrad.Error, match="deleted or moved"):
            call()
    old.close()
    assert (manifest(path), names_in(path)) == before
    young.flush()


@pytest.mark.parametrize("failing", ["weight", "state", "manifest"])
def test_a_full_disk_while_growing_loses_nothing(path, failing, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    arguments = {"optimizer": ADAGRAD, "dtype": torch.bfloat16}  # so that the state is larger
    plain, tables = train(build(**arguments), [0]), train(build(path, **arguments), [0])
    names, limit = names_in(path), {"weight": 30_000, "state": 50_000, "manifest": 10**9}[failing]
    with monkeypatch.context() as patch, pytest.raises(rowgrad.Error, match="cannot") as caught:
        if failing == "manifest":
            patch.setattr(_folder.os, "fsync", fail)
        with files_of_at_most(limit):
            grow(tables, {"item": 1000})
    assert {"weight": "weight-", "state": "sum-", "manifest": ".json"}[failing] in str(caught.value)
    assert names_in(path) == names
    assert_same(train(tables, [1]), train(plain, [1]))
    tables.close()
    assert_same(tables := build(path, **arguments), plain)
    grow(tables, {"item": 1000})


def test_a_constructor_that_meets_a_full_disk_can_run_again(path):
    with pytest.raises(rowgrad.Error, match="cannot reserve 20928 bytes"), files_of_at_most(5000):
        build(path, optimizer=ADAGRAD)
    assert_same(build(path, optimizer=ADAGRAD), build(optimizer=ADAGRAD))


CHILD = """
import os, signal, sys, torch, rowgrad, tables_in_files as t
kept = t.build(sys.argv[1] + "-kept", optimizer=t.ADAGRAD)
if (child := os.fork()) == 0:
    sys.exit()
os.waitpid(child, 0)
assert not t.manifest(kept._files.folder.path)["closed"]

if (child := os.fork()) == 0:
    tables = t.train(t.build(sys.argv[1], optimizer=t.ADAGRAD), [0])
    tables.optimizer.param_groups[0]["lr"] = 0.2
    tables.flush()
    t.train(tables, [1])
    os.kill(os.getpid(), signal.SIGKILL)
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
before = peak()
arguments = {"optimizer": rowgrad.optim.Adagrad, "initial_accumulator_value": 1}
rowgrad.nn.TableBatchedEmbedding({"a": (2**18, 128)}, path=sys.argv[1] + "-large", **arguments)
print((peak() - before) >> 10)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_killed_writer_an_exit_and_the_memory_of_a_constructor(path):
    """In one program, since starting one is slow."""
    program = [sys.executable, "-c", CHILD, path]
    done = subprocess.run(program, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    status, mebibytes = map(int, done.stdout.split())
    for each in Path(f"{path}-large").iterdir():
        each.unlink()
    assert mebibytes < 64  # of 256
    assert manifest(Path(f"{path}-kept"))["closed"]

    assert status == -signal.SIGKILL
    with pytest.raises(rowgrad.ArgumentError, match="not of Adam"):
        build(path, optimizer=optim.Adam, recover=True)
    with pytest.raises(rowgrad.Error, match=r"was not closed.*recover=True"):
        build(path, optimizer=ADAGRAD)
    plain = train(build(optimizer=ADAGRAD), [0])
    plain.optimizer.param_groups[0]["lr"] = 0.2
    assert_same(build(path, optimizer=ADAGRAD, recover=True), train(plain, [1]))
    assert_same(build(path, optimizer=ADAGRAD), plain)
