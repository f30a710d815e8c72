"""Keyed tables train under TorchRec as plain ones do."""

import collections
import dataclasses

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, ShardingEnv, TrainPipelineSparseDist
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.streamable import Pipelineable

import ranks
import rowgrad
import torchrec_job as jobs
import torchrec_keyed_job as keyed
from rowgrad import ArgumentError
from rowgrad.torchrec import LoadPlanner, load_keyed_tables
from rowgrad.torchrec._key_dist import shard_of
from torchrec_job import Job, Table, assert_close, assert_equal
from torchrec_keyed_job import KEYS, comparable, path_of
from torchrec_keyed_tables import BESIDE, EVICTING, ROW, ROW_MEAN, WHOLE, on, under


def _train_from_plain_rows(job):
    model = keyed.shard(job)
    given = {
        path_of(job, table.name): keyed.entry_with(KEYS[: table.rows], jobs.first_weights(table))
        for table in keyed.keyed_tables(job)
    }
    missing = model.load_state_dict(model.state_dict() | given, strict=False).missing_keys
    assert path_of(job, ROW.name, "_extra_state.step") in missing
    return keyed.result_of(job, model, jobs.train(job, model))


@pytest.mark.parametrize(
    "job",
    [
        Job(BESIDE, "ADAM", is_weighted=True),
        Job(BESIDE, "EXACT_ROWWISE_ADAGRAD", is_deduplicated=True),
        Job(BESIDE, is_pooled=False, sizes=(5, 0)),
    ],
    ids=["weights", "a batch size for each feature", "sequences and an empty batch"],
)
def test_keyed_tables_train_as_plain_ones_with_the_same_rows(job):
    (outputs, tables), expected = comparable(on(job, _train_from_plain_rows)), jobs.run_whole(job)
    assert_close(outputs, expected["outputs"])
    for table in keyed.keyed_tables(job):
        keys, ids = KEYS[: table.rows].sort()
        found = tables[table.name]
        assert_equal(found["keys"], keys)
        assert_close(found["weight"], expected["state"][f"{table.name}.weight"][ids])
        state = found["exp_avg" if job.optimizer == "ADAM" else "sum"]
        assert_close(state, expected["state"][f"{table.name}.momentum1"][ids])


def _train_and_evaluate(job, **settings):
    model = keyed.shard(job, **settings)
    outputs = jobs.train(job, model)
    before = keyed.entries_of(job, model)
    features = jobs.features_of(job, jobs.own_bags(job, 99))
    outputs.append({k: v.detach() for k, v in model.eval()(features).to_dict().items()})
    assert_equal(keyed.entries_of(job, model), before)
    return keyed.result_of(job, model, outputs)


def test_a_row_wise_mean_leaves_out_the_keys_that_no_rank_has():
    job = Job((ROW, ROW_MEAN, ROW_MEAN._replace(name="k_wide", width=24)))
    found = comparable(on(job, _train_and_evaluate, admit_after=2, capacity=1))
    assert all(table["candidates"].shape[1] > 0 for table in found[1].values())
    whole = on(under(job, "table"), _train_and_evaluate, admit_after=2, capacity=500)
    assert_close(found, comparable(whole))


def _evaluate_sequences(job):
    model = keyed.shard(job).eval()
    output = model(jobs.features_of(job, jobs.own_bags(job, 0)))
    assert not any(each.values().any() for each in output.values())
    assert not any(model.module.statistics(table.name).get("size") for table in job.tables)


def test_sequences_insert_nothing_in_eval():
    on(Job((ROW, WHOLE), is_pooled=False), _evaluate_sequences)


def test_16_bit_sequences_have_the_same_bits_under_either_plan():
    # The second table has one key, so one rank's kernel steps with none.
    tables = ROW._replace(precision="BF16"), Table("k_one", 1, "row")
    job = Job(tables, "EXACT_ROWWISE_ADAGRAD", is_pooled=False)
    found = comparable(on(job, keyed.run, weight_init_min=-2.0, weight_init_max=2.0))
    assert 1.5 < found[0][0]["k_row0"].max() <= 2
    whole = on(under(job, "last"), keyed.run, weight_init_min=-2.0, weight_init_max=2.0)
    assert_equal(found, comparable(whole))


def _scheduled(job):
    model = keyed.shard(job)
    for group in model.fused_optimizer.param_groups:
        group["lr"] = 0.0
    outputs = jobs.train(job.but(steps=[0, 0]), model)
    return outputs, model.module.statistics(ROW.name), model.module.statistics(WHOLE.name)


def test_a_schedule_reaches_keyed_tables_and_each_rank_has_its_statistics():
    job = Job((ROW, WHOLE))
    outputs, rows, wholes = zip(*ranks.run(2, _scheduled, job), strict=True)
    assert_equal(*outputs[0])
    ids = torch.cat([bag.ids for key in ROW.keys for bag in jobs.bags_of(job, 0)[key]])
    assert [each["size"] for each in rows] == shard_of(KEYS[ids.unique()], 2).bincount().tolist()
    assert sum(each["hits"] for each in rows) == len(ids)
    assert wholes[0] == {} and wholes[1]["size"] > 0


@dataclasses.dataclass
class _Input(Pipelineable):
    features: KeyedJaggedTensor

    def to(self, device, non_blocking=False):
        return self

    def record_stream(self, stream):
        pass


class _Model(torch.nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables, self.head = tables, torch.nn.Linear(32, 1)

    def forward(self, batch):
        loss = (self.head(self.tables(batch.features).values()) - 1).square().mean()
        return loss, loss.detach()


def _train_a_whole_model(job, folder):
    def build():
        torch.manual_seed(0)
        tables, group = keyed.collection_of(job), dist.group.WORLD
        _apply_optimizer_in_backward(torch.optim.Adagrad, tables.parameters(), {"lr": 0.1})
        model = DistributedModelParallel(
            _Model(tables),
            ShardingEnv(group.size(), group.rank(), group, output_dtensor=True),
            plan=ShardingPlan({"tables": jobs.plan_of(job, tables)}),
            sharders=[jobs.sharder_of(job)],
        )
        dense = dict(in_backward_optimizer_filter(model.named_parameters()))
        assert [*dense] == ["head.weight", "head.bias"]
        wrapper = KeyedOptimizerWrapper(dense, lambda each: torch.optim.SGD(each, 0.1))
        return model, CombinedOptimizer([model.fused_optimizer, wrapper])

    features = jobs.features_of(job, jobs.own_bags(job, 0))
    lengths, keys = features.lengths(), features.values().int() - 20
    batch = _Input(KeyedJaggedTensor(features.keys(), keys, lengths=lengths))
    model, optimizer = build()
    pipeline = TrainPipelineSparseDist(model, optimizer, torch.device("cpu"))
    batches = iter([batch] * 6)
    losses = [pipeline.progress(batches) for _ in range(6)]
    assert pipeline._pipelined_modules and losses[-1] < losses[0] / 2

    state = model.state_dict()
    checkpoint.save(state, checkpoint_id=folder)
    loaded, _ = build()
    room = loaded.state_dict()
    checkpoint.load(room, checkpoint_id=folder, planner=LoadPlanner())
    loaded.load_state_dict(room)
    assert_equal(loaded.state_dict(), state)
    return keyed.shards_in(state[f"tables.{path_of(job, ROW.name)}"])[0]


def test_int32_keys_in_a_pipeline_beside_a_dense_layer(tmp_path):
    job = Job((ROW._replace(pooling="MEAN"),), optimizer=None)
    shards = ranks.run(2, _train_a_whole_model, job, tmp_path)
    ids = torch.cat([bag.ids for bags in jobs.bags_of(job, 0).values() for bag in bags])
    assert_equal(torch.cat([each["keys"] for each in shards]).sort().values, ids.unique() - 20)
    assert all(each["sum"].any(1).all() for each in shards)


def _shard_onto_meta(job):
    collection, meta = keyed.collection_of(job), torch.device("meta")
    env = ShardingEnv.from_process_group(dist.group.WORLD)
    sharded = jobs.sharder_of(job).shard(collection, jobs.plan_of(job, collection), env, meta)
    assert keyed.shards_in(sharded.state_dict()[path_of(job, ROW.name)])[0]["weight"].is_meta


def test_it_can_be_sharded_onto_the_meta_device():
    on(Job((ROW,)), _shard_onto_meta)


def test_each_shard_evicts_its_least_recent_keys_and_a_load_evicts_none():
    _, entries = on(EVICTING, keyed.run, capacity=40, eviction="lru")
    shards = collections.defaultdict(dict)
    for step in EVICTING.steps:
        keys = KEYS[jobs.joined(jobs.bags_of(EVICTING, step)["k0"], "ids")]
        for key, shard in zip(keys.tolist(), shard_of(keys, 2).tolist(), strict=True):
            shards[shard][key] = step

    def latest(uses, count):
        assert len(uses) > count
        return sorted(key for _, key in sorted((step, key) for key, step in uses.items())[-count:])

    kept = [latest(shards[shard], 20) for shard in range(2)]
    assert [each["keys"].tolist() for each in keyed.shards_in(entries["k"])] == kept

    small, large = (
        rowgrad.nn.TableBatchedEmbedding({"k": rowgrad.nn.KeyedTable(capacity, 16, "lru")})
        for capacity in (39, 40)
    )
    with pytest.raises(ArgumentError, match="40 keys for shard 0of1, whose capacity is 39"):
        load_keyed_tables(small, entries)
    load_keyed_tables(large, entries)
    assert large.keys("k").tolist() == sorted(kept[0] + kept[1]) and len(small.keys("k")) == 0
    counts = large.statistics("k")
    assert counts["insertions"] - counts["evictions"] == 40
