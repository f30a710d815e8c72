"""TorchRec on one rank of a GPU, against the CPU's bits."""

import contextlib

import fbgemm_gpu
import pytest
import torch
from torchrec import KeyedJaggedTensor
from torchrec.distributed.types import BoundsCheckMode

import ranks
import rowgrad
import torchrec_job as jobs
import torchrec_keyed_job as keyed
from rowgrad.torchrec import _ids
from torchrec_job import Job, Table, assert_equal, mixed, tables_for

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(fbgemm_gpu.__variant__ == "cpu", reason="TorchRec needs FBGEMM's GPU build"),
    pytest.mark.filterwarnings("ignore:the plan gives"),
]
brief = pytest.mark.brief


@pytest.fixture(autouse=True, scope="module")
def one_rank():
    with ranks.alone():
        yield


def job_of(*arguments, **options):
    return Job(*arguments, sizes=(6,), steps=range(2), device="cuda", **options)


def run(job, **sharder):
    model = jobs.shard(job, sharder=jobs.sharder_of(job, **sharder))
    return jobs.assemble([(jobs.train(job, model), jobs.shards_of(model))])


def assert_same_on_both(job):
    assert_equal(run(job), run(job.but(device="cpu")))


@pytest.mark.parametrize(("is_pooled", "sharding"), jobs.EACH_SHARDING)
def test_each_sharding(is_pooled, sharding):
    assert_same_on_both(job_of(tables_for(sharding, is_pooled), "ADAM", is_pooled))


@brief
def test_mixed_shardings_with_weights_in_16_bits():
    tables = mixed("table", "column", "row", precision="FP16")
    assert_same_on_both(job_of(tables, "EXACT_ROWWISE_ADAGRAD", is_weighted=True))


@pytest.mark.parametrize("is_pooled", [True, False])
def test_each_feature_has_its_own_batch_size(is_pooled):
    job = job_of(mixed("table", "row", features=2), is_pooled=is_pooled, is_deduplicated=True)
    jobs.assert_close(run(job), run(job.but(device="cpu")))  # TorchRec sums the repeats


@pytest.mark.parametrize("is_pooled", [True, False])
def test_keyed_tables_grow_and_load(is_pooled):
    tables = Table("k_row", 30, "row", pooling="MEAN"), Table("a", 9, "row"), Table("k", 9, "table")

    def run(job):
        first, second = (keyed.shard(job, admit_after=2) for _ in range(2))
        outputs = jobs.train(job, first)
        second.load_state_dict(first.state_dict())
        return outputs + jobs.train(job, second), keyed.entries_of(job, second)

    job = job_of(tables, is_pooled=is_pooled)
    assert_equal(run(job), run(job.but(device="cpu")))


def test_ids_may_be_deduplicated():
    job = job_of(mixed("table", "row", features=2), is_pooled=False)
    jobs.assert_close(run(job, use_index_dedup=True), run(job.but(device="cpu")))


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def features_with(job, bad_id=None):
    bags = jobs.own_bags(job, 0)
    if bad_id is not None:
        bags["row_0"][1] = bags["row_0"][1]._replace(ids=torch.tensor([5, bad_id]))
    return jobs.features_of(job, bags)


def step(job, model, features):
    output = model(features)
    outputs = [output[key] for key in features.keys()]
    sum((each if job.is_pooled else each.values()).sum() for each in outputs).backward()


@brief
def test_a_row_sharded_step_does_not_wait():
    job = job_of((*mixed("row"), Table("mean", 9, "row", pooling="MEAN")))
    model = jobs.shard(job)
    step(job, model, features_with(job))
    features, context = features_with(job), model.module.create_context()
    with no_waiting():
        features = model.module._prepared(context, features)
    arrived = model.module.input_dist(context, features).wait().wait()  # which waits for lengths
    with no_waiting():
        sum(each.sum() for each in model.module.compute(context, arrived)).backward()


@pytest.mark.parametrize(
    ("is_pooled", "sharder", "bad_id"),
    [
        pytest.param(True, {}, 21, marks=brief),
        (False, {}, -3),
        (False, {"use_index_dedup": True}, 25),
    ],
)
def test_a_bad_id_is_raised_once_and_its_batch_trains_no_row(is_pooled, sharder, bad_id):
    job = job_of(mixed("row", "table"), is_pooled=is_pooled)
    states, errors = [], []
    for ids in ([None, bad_id, None], [None, None]):
        model = jobs.shard(job, sharder=jobs.sharder_of(job, **sharder))
        for each in ids:
            try:
                step(job, model, features_with(job, each))
                torch.cuda.synchronize()
            except rowgrad.IdError as error:
                errors.append(str(error))
        states.append(jobs.shards_of(model))
    rowgrad.check()
    assert_equal(*([shard[3] for shard in each] for each in states))
    (message,) = errors
    assert message.count("outside") == 1
    assert f"id {bad_id} at" in message and "('row_'), which has 21 rows" in message


@pytest.mark.parametrize("bad_id", [-1, 21, 25])
def test_a_deduplicated_id_that_is_left_out_names_no_row_of_another_table(bad_id):
    tables = (Table("before", 9, "row"), *mixed("row"), Table("after", 9, "row"))
    job = job_of(tables, is_pooled=False, options={"bounds_check_mode": BoundsCheckMode.IGNORE})
    states = []
    for dedups in (True, False):
        model = jobs.shard(job, sharder=jobs.sharder_of(job, use_index_dedup=dedups))
        step(job, model, features_with(job, bad_id))
        states.append([shard[3] for shard in jobs.shards_of(model)])
    assert_equal(*states)


def test_ids_that_come_another_way_are_checked_by_the_kernel():
    """As managed collisions send them."""
    job = job_of(mixed("row"))
    sharded = jobs.shard(job).module
    with pytest.raises(rowgrad.IdError, match="id 21 at"):
        sharded.compute(sharded.create_context(), [features_with(job, 21)])
        rowgrad.check()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_no_rank_takes_the_ids_of_a_faulty_batch_for_its_own(dtype):
    ids, lengths = torch.tensor([0, 7, 8, 99], dtype=dtype), torch.tensor([3, 1], dtype=dtype)
    features = KeyedJaggedTensor(["a", "other"], ids, lengths=lengths).to(torch.device("cuda"))
    check = torch.compile(_ids.checked, fullgraph=True, backend="aot_eager")
    sent = check(_ids.limits_for({"a": (8, "t")}, features), features).values()
    with pytest.raises(rowgrad.IdError, match="id 8 at position 2"):
        rowgrad.check()
    assert sent[3] == 99
    block = torch.tensor([2], dtype=dtype, device="cuda")
    arrived = torch.ops.fbgemm.block_bucketize_sparse_features(
        features.lengths()[:1], sent[:3], False, False, block, 4
    )[1]
    assert ((arrived < 0) | (arrived >= 2)).all()


def test_tables_in_host_memory():
    kernels = ("fused_uvm_caching", "fused", "fused_uvm")
    tables = tuple(Table(each, 60, "row", kernel=each) for each in kernels)
    assert_same_on_both(job_of(tables, "EXACT_ROWWISE_ADAGRAD"))
