"""What the sharders refuse, and what a bad id does to a job."""

import os
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec import DataType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.types import BoundsCheckMode, ShardingEnv2D
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import ranks
import rowgrad
import torchrec_job as jobs
from torchrec_job import Job, Table, assert_equal, mixed

# Rank 0 holds no table, and must refuse all the same.
JOB = Job((Table("t", 8, "last"),))


def _refusal(build, *arguments):
    with pytest.raises(rowgrad.ArgumentError) as caught:
        build(*arguments)
    return str(caught.value)


def assert_refused(words, build, *arguments):
    for message in ranks.run(2, _refusal, build, *arguments):
        assert words in message


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"optimizer": EmbOptimType.MADGRAD}, "table 't': optimizer is EmbOptimType.MADGRAD"),
        ({"learning_rat": 1}, "'learning_rat' is not supported"),
        ({"device": "cpu"}, "'device' is not supported"),
        ({"enable_raw_embedding_streaming": True}, "enable_raw_embedding_streaming is set"),
        ({"weight_decay": 0.5}, "weight_decay is 0.5, but the fused Adagrad has none"),
        ({"max_norm": 2}, "max_norm is 2"),
        ({"ftrl_l1_reg": 3}, "ftrl_l1_reg is 3, but the fused Adagrad has none"),
        (
            {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "weight_decay": 0.5},
            "only with a weight_decay_mode",
        ),
    ],
)
def test_fused_parameters_are_refused_on_every_rank(options, words):
    assert_refused(words, jobs.shard, JOB.but(options=options))


def _with_momentum(job):
    collection = jobs.collection_of(job)
    apply_optimizer_in_backward(torch.optim.SGD, collection.parameters(), {"momentum": 0.9})
    jobs.shard(job, collection)


def _on_an_ssd(job):
    collection = jobs.collection_of(job)
    plan = jobs.plan_of(job, collection)
    plan["t"].compute_kernel = "key_value"
    jobs.shard(job, collection, plan)


def _with_flag(job, flag):
    jobs.shard(job, jobs.collection_of(job, **{flag: True}))


def _in_two_dimensions(job):
    mesh = dist.device_mesh.init_device_mesh("cpu", (1, 2))
    env = ShardingEnv2D(mesh.get_group(1), mesh.get_group(0), dist.group.WORLD, mesh)
    jobs.shard(job, env=env)


def _resharded(job):
    model = jobs.shard(job)
    model.reshard({"": (0, model.plan.plan[""])})


def _int8(job):
    collection = jobs.collection_of(job)
    collection.embedding_bag_configs()[0].data_type = DataType.INT8
    DistributedModelParallel(collection, sharders=[jobs.sharder_of(job)])


def test_what_else_is_refused():
    assert_refused("momentum is 0.9, but the fused SGD has none", _with_momentum, JOB)
    assert_refused("'t': the compute kernel is 'key_value'", _on_an_ssd, JOB)
    assert_refused("INT8", _int8, JOB)
    for flag in ("use_virtual_table", "enable_embedding_update", "stash_weights"):
        assert_refused(f"'t': {flag} is set", _with_flag, JOB.but(is_pooled=False), flag)
    assert_refused("DMPCollection", _in_two_dimensions, JOB)
    assert_refused("reshard", _resharded, JOB)


@pytest.mark.parametrize("is_pooled", [True, False])
def test_rows_that_are_cut_elsewhere_than_the_ids_are_refused(is_pooled):
    job = Job((Table("t", 9, "uneven"),), is_pooled=is_pooled)
    assert_refused("'t': the plan's shards have [6, 3] rows", jobs.run_sharded, job)


def _warnings_of(job):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jobs.shard(job)
    return [str(each.message) for each in caught if "fused optimizer" in str(each.message)]


def test_a_replicated_table_warns_that_it_takes_no_fused_optimizer():
    (message,), _ = ranks.run(2, _warnings_of, Job(mixed("table", "replicated")))
    assert "['replicated_']" in message
    by_default = Job(mixed("replicated"), optimizer=None, options={"learning_rate": 1})
    assert all(ranks.run(2, _warnings_of, by_default))
    assert ranks.run(2, _warnings_of, Job(mixed("table", "row"))) == [[], []]


def _step_with_ids(job, *bad_ids):
    """Rank 0 brings the ids, in a bag with a good one. Returns the tables after the step."""
    model, bags = jobs.shard(job), jobs.own_bags(job, 0)
    if dist.get_rank() == 0:
        ids = torch.tensor([5, *bad_ids])
        bags["t0"][1] = bags["t0"][1]._replace(ids=ids)
    output = model(jobs.features_of(job, bags))["t0"]
    (output if job.is_pooled else output.values()).sum().backward()
    return [], jobs.shards_of(model)


@pytest.mark.parametrize(
    ("sharding", "is_pooled", "bad_id", "finder"),
    [
        ("last", True, 8, 1),
        ("column", False, -1, 0),
        ("replicated", True, 9, 0),
        ("row", True, 11, 0),
        ("row", False, -3, 0),
    ],
)
def test_a_bad_id_on_one_rank_ends_every_rank(sharding, is_pooled, bad_id, finder):
    job = Job((Table("t", 8, sharding),), is_pooled=is_pooled)
    outcomes = ranks.outcomes(2, _step_with_ids, job, bad_id)
    assert all(isinstance(outcome, Exception) for outcome in outcomes)
    with pytest.raises(rowgrad.IdError, match=f"id {bad_id} at .* outside .*'t'.* has 8 rows"):
        raise outcomes[finder]


@pytest.mark.parametrize("is_deduplicated", [False, True])
@pytest.mark.parametrize("pooling", ["SUM", "MEAN"])
@pytest.mark.parametrize("sharding", ["last", "row"])
def test_a_bad_id_is_left_out_on_request(sharding, pooling, is_deduplicated):
    job = Job((Table("t", 8, sharding, pooling=pooling),), is_deduplicated=is_deduplicated)
    job = job.but(options={"bounds_check_mode": BoundsCheckMode.IGNORE})
    assert_equal(jobs.sharded(job, _step_with_ids, 8, -1, 11), jobs.sharded(job, _step_with_ids))


def test_torchrun_ends_with_the_error_of_a_bad_id():
    """Here the ranks leave through the interpreter's own exit, with collectives under way."""
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    options.append("--local-addr=127.0.0.1")
    command = [sys.executable, "-m", "torch.distributed.run", *options, __file__]
    done = subprocess.run(command, capture_output=True, text=True, timeout=ranks.TIMEOUT)
    assert done.returncode != 0
    assert "rowgrad.IdError: id 8 at position" in done.stderr


def test_without_torchrec_the_import_says_what_to_install():
    program = "import sys; sys.modules['torchrec'] = None; import rowgrad.torchrec"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "Install rowgrad[torchrec]" in done.stderr


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo")
    _step_with_ids(JOB, 8)
