"""Sharded keyed tables resume on any number of ranks, and lose no key."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import rowgrad
import torchrec_job as jobs
import torchrec_keyed_job as keyed
from rowgrad import ArgumentError
from rowgrad.torchrec import LoadPlanner, load_keyed_tables
from rowgrad.torchrec._key_dist import shard_of
from torchrec_job import Job, assert_close, assert_equal
from torchrec_keyed_job import comparable, path_of
from torchrec_keyed_tables import BESIDE, EVICTING, PLAIN, ROW, WHOLE, on, under

BEFORE, AFTER, BOTH = range(3), range(3, 5), range(5)


def _divide(job, entry):
    sizes = shard_of(entry["0of1"]["keys"], 2).bincount().tolist()
    model, path = keyed.shard(job, capacity=sum(sizes), eviction="lru"), path_of(job, "k")
    refusal = pytest.raises(ArgumentError, match=f"if the table's were {2 * max(sizes)}")
    with refusal if sizes[dist.get_rank()] > min(sizes) else contextlib.nullcontext():
        model.load_state_dict(model.state_dict() | {path: entry})
    model = keyed.shard(job, capacity=2 * max(sizes), eviction="lru")
    model.load_state_dict(model.state_dict() | {path: entry})
    return sizes, comparable(keyed.result_of(job, model, []))[1]["k"]


def test_a_full_table_loses_no_key_on_more_ranks():
    _, entries = on(under(EVICTING, "last"), keyed.run, capacity=46, eviction="lru")
    sizes, found = on(EVICTING, _divide, entries["k"])
    assert sum(sizes) == 46 and sizes[0] != sizes[1]
    assert_equal(found, keyed.whole(entries["k"]))


def _state_of(model):
    return {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}


def _save(job, folder, **settings):
    model = keyed.shard(job, **settings)
    jobs.train(job.but(steps=BEFORE), model)
    checkpoint.save(_state_of(model), checkpoint_id=folder)
    return keyed.result_of(job, model, [])


def _load(model, folder, planner):
    state = _state_of(model)
    checkpoint.load(state, checkpoint_id=folder, planner=planner)
    model.load_state_dict(state["model"])
    model.fused_optimizer.load_state_dict(state["optimizer"])


def _resume(job, folder, **settings):
    model = keyed.shard(job, **settings)
    jobs.train(job.but(steps=[50]), model)  # keys that the load must remove
    _load(model, folder, LoadPlanner())
    return keyed.result_of(job, model, jobs.train(job.but(steps=AFTER), model))


@pytest.mark.parametrize("eviction", [None, "lfu"])
def test_saved_on_two_ranks_it_resumes_on_one_and_on_four(tmp_path, eviction):
    job = Job(BESIDE, "ADAM")
    settings = {"eviction": eviction, "admit_after": 2, "capacity": 200 if eviction else 4}
    on(job, _save, tmp_path, **settings)
    outputs, tables = comparable(on(job.but(steps=BOTH), keyed.run, **settings))
    moved = {ROW: ROW._replace(sharding="last"), WHOLE: WHOLE._replace(sharding="row")}
    swapped = [moved.get(table, table) for table in job.tables]
    settings |= {"capacity": 160 if eviction else 9, "seed": 5}
    for other in [job.but(sizes=(12,)), job.but(sizes=(3,) * 4, tables=tuple(swapped))]:
        found = comparable(on(other, _resume, tmp_path, **settings))
        assert_close(found, (outputs[len(BEFORE) :], tables))


def test_a_checkpoint_opens_in_an_unsharded_module(tmp_path):
    job = Job((ROW, WHOLE), "ADAM")
    _, tables = comparable(on(job, _save, tmp_path / "saved"))
    dcp_to_torch_save(tmp_path / "saved", tmp_path / "whole.pt")
    state = torch.load(tmp_path / "whole.pt")["model"]
    module = rowgrad.nn.TableBatchedEmbedding(
        {name: rowgrad.nn.KeyedTable(2, 16) for name in tables}, optimizer=rowgrad.optim.Adam
    )
    load_keyed_tables(module, {name: state[path_of(job, name)] for name in tables})
    assert int(module.step) == len(BEFORE)
    for name, table in tables.items():
        assert_equal(module.rows(name, table["keys"]), table["weight"])
        assert_equal(module.state_dict()[f"keyed.{name}.exp_avg_sq"], table["exp_avg_sq"])


def _load_in_place(job, folder):
    model = keyed.shard(job)
    jobs.train(job, model)
    checkpoint.save(_state_of(model), checkpoint_id=folder)
    expected, model = jobs.train(job, model), keyed.shard(job)
    checkpoint.load(state := _state_of(model), checkpoint_id=folder, planner=LoadPlanner())
    with pytest.raises(ArgumentError, match="pass that state dict to load_state_dict"):
        jobs.train(job, model)
    model.load_state_dict(state["model"])
    assert_equal(jobs.train(job, model), expected)


def test_a_load_that_has_reached_only_the_plain_tables_is_noticed(tmp_path):
    on(Job((WHOLE, PLAIN[0])), _load_in_place, tmp_path)


def _pass_state_dicts(job, folder):
    trained, model = keyed.shard(job), keyed.shard(job)
    jobs.train(job, trained)
    state, path = trained.state_dict(), path_of(job, ROW.name)
    expected, empty = keyed.entries_of(job, trained), keyed.entries_of(job, model)

    checkpoint.save(_state_of(trained), checkpoint_id=folder)
    with pytest.raises(checkpoint.CheckpointException, match="Size mismatch"):
        _load(model, folder, checkpoint.DefaultLoadPlanner(flatten_sharded_tensors=False))
    whole = keyed.shard(under(job, "last"))
    partial = checkpoint.DefaultLoadPlanner(flatten_sharded_tensors=False, allow_partial_load=True)
    refusal = pytest.raises(ArgumentError, match="saved in 0of2, 1of2, .*LoadPlanner")
    with refusal if dist.get_rank() == 1 else contextlib.nullcontext():
        _load(whole, folder, partial)

    entries = [None, None]
    dist.all_gather_object(entries, state[path])
    own, other = (f"{rank}of2" for rank in (dist.get_rank(), 1 - dist.get_rank()))
    theirs = entries[1 - dist.get_rank()]
    for entry, message in [
        (theirs, f"saved in {own}, which this state dict lacks"),
        (theirs | {own: theirs[other]}, "belongs to another"),
        (state[path] | {"keyed_format": torch.tensor(2)}, "in format 1"),
        (state[path] | {own: state[path][own] | {"weight": torch.ones(1, 16)}}, r"shape \(1, 16\)"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            model.load_state_dict(state | {path: entry})
    with pytest.raises(RuntimeError, match="Missing key.*k_row._extra_state"):
        model.load_state_dict({key: value for key, value in state.items() if key != path})
    assert_equal(keyed.entries_of(job, model), empty)

    model.load_state_dict(state)
    assert_equal(keyed.entries_of(job, model), expected)
    whole.load_state_dict(state | {path: entries[0] | entries[1]})
    assert_equal(*(comparable(keyed.result_of(job, each, [])) for each in (whole, trained)))


def test_a_state_dict_that_would_lose_or_misplace_keys_is_refused(tmp_path):
    on(Job((ROW,)), _pass_state_dicts, tmp_path)
