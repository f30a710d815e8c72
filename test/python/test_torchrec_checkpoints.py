"""torch.distributed.checkpoint across numbers of ranks, and to and from TorchRec's own kernels."""

import pytest
import torch
import torch.distributed.checkpoint as checkpoint
from fbgemm_gpu.split_table_batched_embeddings_ops_training import UserEnabledConfigDefinition
from torchrec.distributed import ShardingEnv

import torchrec_job as jobs
from torchrec_job import Job, assert_close, assert_equal, mixed, sharded, tables_for

BEFORE, AFTER, BOTH = range(2), range(2, 4), range(4)


def state_of(model):
    return {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}


def _shard(job, as_dtensors):
    group = torch.distributed.group.WORLD
    env = ShardingEnv(group.size(), group.rank(), group, output_dtensor=as_dtensors)
    return jobs.shard(job, env=env)


def _train_and_save(job, folder, as_dtensors=False):
    model = _shard(job, as_dtensors)
    jobs.train(job.but(steps=BEFORE), model)
    checkpoint.save(state_of(model), checkpoint_id=folder)
    return [], []


def _load_and_train(job, folder, missing_step=None):
    model = jobs.shard(job)
    state = state_of(model)
    planner = checkpoint.DefaultLoadPlanner(
        flatten_sharded_tensors=False, allow_partial_load=missing_step is not None
    )
    try:
        checkpoint.load(state, checkpoint_id=folder, planner=planner)
    except checkpoint.CheckpointException as error:  # which cannot be pickled
        raise RuntimeError(str(error)) from None
    model.load_state_dict(state["model"])
    model.fused_optimizer.load_state_dict(state["optimizer"])
    if missing_step is not None:
        model.fused_optimizer.set_optimizer_step(missing_step)
    return jobs.train(job.but(steps=AFTER), model), jobs.shards_of(model)


def unbroken(job):
    whole = jobs.run_whole(job.but(steps=BOTH))
    return {**whole, "outputs": whole["outputs"][len(BEFORE) :]}


@pytest.mark.parametrize(
    "job",
    [
        Job((*tables_for("row"), *mixed("table", "column", "replicated")), "ADAM"),
        Job((*tables_for("row"), *mixed("table")), "PARTIAL_ROWWISE_LAMB"),
        Job(mixed("table", "last"), "EXACT_SGD"),
    ],
    ids=["Adam", "row-wise state", "no state, and ranks with no table"],
)
def test_saved_on_two_ranks_it_resumes_on_one_and_on_four(job, tmp_path):
    sharded(job, _train_and_save, tmp_path)
    for sizes in [(12,), (3, 3, 3, 3)]:
        assert_close(sharded(job.but(sizes=sizes), _load_and_train, tmp_path), unbroken(job))


def test_16_bit_sequences_resume_under_another_plan_with_the_same_bits(tmp_path):
    job = Job(mixed("table", "row", precision="BF16"), "EXACT_ROWWISE_ADAGRAD", is_pooled=False)
    sharded(job, _train_and_save, tmp_path)
    first, second = job.tables
    job = job.but(tables=(first._replace(sharding="row"), second._replace(sharding="last")))
    for sizes in [(12,), (3, 3, 3, 3)]:
        assert_equal(sharded(job.but(sizes=sizes), _load_and_train, tmp_path), unbroken(job))


def test_a_state_dict_of_dtensors(tmp_path):
    job = Job(mixed("table", "row", "column"), "ADAM")
    sharded(job, _train_and_save, tmp_path, True)
    assert_close(sharded(job, _load_and_train, tmp_path), unbroken(job))


@pytest.mark.parametrize("is_from_stock", [True, False])
@pytest.mark.parametrize(
    "job",
    [
        Job(mixed("table", "row", "column", "replicated"), "EXACT_ROWWISE_ADAGRAD"),
        Job(mixed("table", "row", "column"), "EXACT_ADAGRAD", is_pooled=False),
    ],
    ids=["pooled", "sequences"],
)
def test_checkpoints_pass_to_and_from_fbgemms_kernels(job, is_from_stock, tmp_path):
    sharded(job.but(is_stock=is_from_stock), _train_and_save, tmp_path)
    resumed = sharded(job.but(is_stock=not is_from_stock), _load_and_train, tmp_path)
    assert_close(resumed["state"], sharded(job.but(is_stock=True, steps=BOTH))["state"])


def test_fbgemms_kernels_ignore_our_step_and_we_ask_for_theirs(tmp_path):
    job = Job(mixed("table", "row", precision="FP16"))
    stock, expected = job.but(is_stock=True), unbroken(job)["state"]
    rounded = {"rtol": 0, "atol": 0.02}

    sharded(job, _train_and_save, tmp_path / "ours")
    found = sharded(stock, _load_and_train, tmp_path / "ours")["state"]
    assert_close(found, {key: expected[key] for key in expected if "step" not in key}, **rounded)

    sharded(stock, _train_and_save, tmp_path / "stock")
    found = sharded(job, _load_and_train, tmp_path / "stock", len(BEFORE))["state"]
    assert_close(found, expected, **rounded)
    with pytest.raises(RuntimeError, match=r"Missing key.*\.step"):
        sharded(job, _load_and_train, tmp_path / "stock")


def test_adams_count_for_each_row_resumes_on_one_rank(tmp_path):
    config = UserEnabledConfigDefinition(use_rowwise_bias_correction=True)
    job = Job(mixed("row", "table"), "ADAM", options={"extra_optimizer_config": config})
    sharded(job, _train_and_save, tmp_path)
    assert_close(sharded(job.but(sizes=(12,)), _load_and_train, tmp_path), unbroken(job))
