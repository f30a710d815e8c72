"""Tables in files within whole programs: wrappers, workers, threads and interruptions."""

import copy
import ctypes
import mmap
import shutil
import sys
import threading
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LambdaLR

import ranks
import rowgrad
from plain_torch import OPTIMIZERS
from rowgrad import optim
from rowgrad._on_disk import _files, _folder
from rowgrad.nn import grow
from tables_in_files import (
    ADAGRAD,
    assert_same,
    assert_same_state,
    batch,
    build,
    manifest,
    stored,
    train,
)


def test_a_users_files_in_the_folder_are_kept(path):
    build(path, optimizer=ADAGRAD).close()
    theirs = ["notes.txt", "backup-1.rowgrad", "old_weight-1.rowgrad", "weight-1.rowgrad.bak"]
    for name in (*theirs, "weight-3.rowgrad"):
        shutil.copy(path / "weight-1.rowgrad", path / name)
    grow(build(path, optimizer=ADAGRAD), {"item": 400})
    assert all((path / name).exists() for name in theirs)


def test_every_state_has_a_name_that_a_folder_knows():
    for each in OPTIMIZERS:
        for names in (each._state_names, *each._other_kinds.values()):
            assert all(_folder._ARRAY.fullmatch(f"{name}-1.rowgrad") for name in names)


@pytest.mark.parametrize(
    ("own", "outside"), [(ADAGRAD, optim.Adagrad), (ADAGRAD, optim.Adam), (None, optim.Adam)]
)
def test_an_optimizer_that_never_steps_the_tables_leaves_their_state_alone(path, own, outside):
    train(build(path, optimizer=ADAGRAD), [0]).close()
    before = stored(path, "sum")
    model = torch.nn.ModuleList([build(path, optimizer=own), torch.nn.Linear(2, 2)])
    model[0].requires_grad_(own is not None)
    optimizer = outside(model.parameters())
    model[1](torch.ones(2)).sum().backward()
    optimizer.step()
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert torch.equal(stored(path, "sum"), before)


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
@pytest.mark.parametrize("how", ["last_epoch", "state dict"])
@pytest.mark.parametrize("rate", [float, torch.tensor])
def test_a_schedule_goes_on_from_its_base_rates(path, how, rate):
    def start(place, last_epoch=-1):
        tables = build(place, optimizer=ADAGRAD, lr=rate(0.1))
        return tables, LambdaLR(tables.optimizer, lambda step: (1 + step) / 8, last_epoch)

    def run(tables, scheduler, steps):
        for step in steps:
            train(tables, [step]), scheduler.step()
        tables.close()
        return tables, scheduler.state_dict()

    _, saved = run(*start(path), range(2))
    tables, scheduler = start(path, 1 if how == "last_epoch" else -1)
    if how == "state dict":
        scheduler.load_state_dict(saved)
        for group, lr in zip(tables.optimizer.param_groups, scheduler.get_last_lr(), strict=True):
            group["lr"] = lr
    assert_same(run(tables, scheduler, range(2, 4))[0], run(*start(None), range(4))[0])
    assert "initial_lr" not in build(path, optimizer=ADAGRAD, lr=0.7).optimizer.param_groups[0]


def test_a_combined_optimizer_saves_the_folders_state_before_its_first_step(path):
    for step in range(2):
        model = torch.nn.ModuleList([tables := build(path), torch.nn.Linear(2, 2)])
        optimizer = optim.Combined(model, ADAGRAD, torch.optim.Adam)
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        train(tables, [step], optimizer).close()
    assert torch.equal(stored(path, "sum"), train(build(optimizer=ADAGRAD), range(2)).sum)


def test_the_own_optimizer_loads_its_state_dict(path):
    plain, tables = train(build(optimizer=ADAGRAD), [0, 1]), build(path, optimizer=ADAGRAD)
    earlier = train(tables, [0]).optimizer.state_dict()
    tables.optimizer.load_state_dict(plain.optimizer.state_dict())
    assert torch.equal(stored(path, "sum"), plain.sum)
    tables.optimizer.load_state_dict(earlier)
    assert_same(train(tables, [1]), plain)


@pytest.mark.parametrize("call", ["load", "reset", "optimizer"])
def test_a_load_that_is_cut_short_does_not_pass_for_closed(path, call, monkeypatch):
    def interrupted(tensor):
        yield next(chunks(tensor))
        raise KeyboardInterrupt

    def rewrite(tables):
        if call == "load":
            tables.load_state_dict(plain.state_dict())
        elif call == "reset":
            tables.reset_parameters()
        else:
            tables.optimizer.load_state_dict(plain.optimizer.state_dict())

    chunks, plain = _files.chunks, train(build(optimizer=ADAGRAD), [0])
    for is_repeated in (True, False):
        tables = build(path, optimizer=ADAGRAD)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(_files, "chunks", interrupted)
            rewrite(tables)
        if is_repeated:
            rewrite(tables)
        tables.close()
        assert manifest(path)["closed"] == is_repeated


@pytest.mark.parametrize("replaced", ["weight", "state"])
def test_closing_tells_of_values_that_never_reached_the_files(path, replaced):
    tables = build(path)
    train(tables, [0], optimizer := ADAGRAD(tables.parameters()))
    left = tables.weight if replaced == "weight" else optimizer.state[tables.weight]["sum"]
    left.data = torch.ones_like(left)
    with pytest.raises(rowgrad.ArgumentError, match="is no longer in"):
        tables.close()
    tables.close()
    assert manifest(path)["closed"]


def test_a_parametrized_weight_stays_in_its_file(path):
    plain, tables = build(), build(path)
    for each in (plain, tables):
        torch.nn.utils.parametrize.register_parametrization(each, "weight", torch.nn.Tanh())
        train(each, [0], torch.optim.SGD(each.parameters(), lr=0.1)).close()
    assert torch.equal(stored(path, "weight"), plain.parametrizations.weight.original)


def test_torchs_optimizer_steps_the_files_until_they_close(path):
    plain, tables = build(), build(path)
    for each in (plain, tables):
        train(each, [0], optimizer := torch.optim.SGD(each.parameters(), lr=0.1))
    tables.close()
    assert torch.equal(stored(path, "weight"), plain.weight)
    with pytest.raises(rowgrad.ArgumentError, match="have been closed"):
        optimizer.step()


def test_a_refusal_leaves_the_module_in_its_files(path):
    tables, other = build(path, optimizer=ADAGRAD), build()
    for call in (
        lambda: ForkingPickler.dumps(tables),  # it moves each tensor that it meets to shared memory
        lambda: setattr(tables, "weight", other.weight),
        lambda: setattr(other, "weight", tables.weight),
    ):
        with pytest.raises(rowgrad.ArgumentError, match=str(path)):
            call()
    train(tables, [0]).close()
    assert torch.equal(stored(path, "weight"), train(build(optimizer=ADAGRAD), [0]).weight)
    assert torch.equal(other.weight, build().weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cast_that_leaves_the_tables_alone_reaches_the_modules_children(path, dtype):
    plain, tables = (build(place, optimizer=ADAGRAD, dtype=dtype) for place in (None, path))
    tables.top = torch.nn.Linear(2, 2, dtype=torch.float64)
    assert tables.to(dtype).top.weight.dtype is dtype
    train(tables, [0]).close()
    assert torch.equal(stored(path, "sum"), train(plain, [0]).sum)


@pytest.mark.skipif(sys.platform != "linux", reason="it unmaps a page")
def test_a_sync_that_has_failed_fails_again(path):
    """A hole in the mapping stands in for a disk's error, which also shows only once."""
    tables, system = build(path), ctypes.CDLL(None)
    page = ctypes.c_void_p(tables.weight.data_ptr()), ctypes.c_size_t(mmap.PAGESIZE)
    fixed = 0x10 | mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    assert system.munmap(*page) == 0
    try:
        with pytest.raises(rowgrad.Error, match="cannot sync"):
            tables.flush()
    finally:
        system.mmap(*page, mmap.PROT_READ, fixed, -1, ctypes.c_long(0))
    with pytest.raises(rowgrad.Error, match="cannot sync"):
        tables.close()
    assert not manifest(path)["closed"]


def test_closing_waits_for_another_threads_step(path, monkeypatch):
    def run_while_closing(*arguments):
        closer.start()
        closer.join(0.2)
        run(*arguments)

    plain, tables = train(build(optimizer=ADAGRAD), [0]), build(path, optimizer=ADAGRAD)
    run, closer = rowgrad._optim._optimizer._run, threading.Thread(target=tables.close)
    monkeypatch.setattr(rowgrad._optim._optimizer, "_run", run_while_closing)
    train(tables, [0])
    closer.join()
    assert torch.equal(stored(path, "weight"), plain.weight)


def test_a_prefetch_may_be_under_way_while_the_tables_grow_or_close(path):
    plain, tables = build(optimizer=ADAGRAD), build(path, optimizer=ADAGRAD)
    many = torch.randint(9, (300_000,)), torch.arange(4) * 100_000
    for each in (plain, tables):
        torch.manual_seed(2)
        for step in range(3):
            each.prefetch(*many)
            grow(train(each, [step]), {"item": 400 + step})
            each.prefetch(*many)
    with pytest.raises(rowgrad.ArgumentError, match="offsets|bags"):
        tables.prefetch(many[0], torch.arange(3))
    tables.close()
    assert_same(tables, plain)
    with pytest.raises(rowgrad.ArgumentError, match="have been closed"):
        tables.prefetch(*many)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_loaders_workers_neither_close_the_folder_nor_keep_it_locked(path):
    def collate(steps):
        tables.prefetch(*batch(steps[0]))
        return steps[0]

    plain, tables = train(build(optimizer=ADAGRAD), range(6)), build(path, optimizer=ADAGRAD)
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    closing = torch.utils.data.DataLoader([0], worker_init_fn=lambda _: tables.close(), **options)
    train(tables, map(int, closing))
    assert not manifest(path)["closed"]
    with pytest.raises(rowgrad.Error, match="is open already"):
        build(path, recover=True)
    lasting = torch.utils.data.DataLoader(
        [1, 2, 3], collate_fn=collate, persistent_workers=True, **options
    )
    train(tables, lasting).close()
    assert_same(train(build(path, optimizer=ADAGRAD), [4, 5]), plain)


@pytest.mark.parametrize("is_own", [True, False])
def test_compiled_steps_reach_the_files_until_they_close(path, is_own):
    plain, tables = (build(place, optimizer=ADAGRAD if is_own else None) for place in (None, path))
    wanted, optimizer = (None if is_own else ADAGRAD(each.parameters()) for each in (plain, tables))
    compiled = torch.compile(tables, backend="aot_eager", fullgraph=True)
    for each, stepper in ((plain, wanted), (compiled, optimizer)):
        train(each, [0, 1], stepper)
    for each in (plain, tables):
        torch.manual_seed(2)
        grow(each, {"user": 70})
    train(plain, [2], wanted), train(compiled, [2], optimizer)
    tables.close()
    assert torch.equal(stored(path, "weight"), plain.weight)
    with pytest.raises(rowgrad.ArgumentError, match="have been closed"):
        compiled(*batch(0))


def train_replicas(root):
    rank = dist.get_rank()
    for own in (ADAGRAD, None):
        path, results = root / f"{own is None}-{rank}", []
        for place, runs in ((None, [range(4)]), (path, [range(2), range(2, 4)])):
            for steps in runs:
                tables = build(place, optimizer=own)
                optimizer = tables.optimizer or ADAGRAD(tables.parameters())
                steps = [2 * step + rank for step in steps]
                train(DistributedDataParallel(tables), steps, None if own else optimizer)
                tables.close()
            results.append((tables, optimizer))
        assert torch.equal(stored(path, "weight"), results[0][0].weight)
        assert_same_state(results[1][1], results[0][1])

    tables = build(path := root / f"sharded-{rank}")
    with pytest.raises(rowgrad.ArgumentError, match="cannot be sharded"):
        fully_shard(tables, mesh=dist.init_device_mesh("cpu", (2,)))
    plain = build()
    for each in (plain, tables):
        train(each, [0], ADAGRAD(each.parameters())).close()
    assert torch.equal(stored(path, "weight"), plain.weight)


def test_ddp_takes_a_folder_for_each_rank_and_fsdp_is_refused(tmp_path):
    ranks.run(2, train_replicas, tmp_path)
