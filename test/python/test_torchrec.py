"""Training under TorchRec on gloo, against one process and against TorchRec's own kernels."""

import os

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import SparseType
from torchrec import KeyedJaggedTensor

import ranks
import torchrec_job as jobs
from torchrec_job import Job, Table, assert_close, assert_equal, mixed, sharded, tables_for


@pytest.mark.parametrize(("is_pooled", "sharding"), jobs.EACH_SHARDING)
def test_each_sharding_trains_as_one_process_and_as_fbgemm_do(is_pooled, sharding):
    job = Job(tables_for(sharding, is_pooled), is_pooled=is_pooled)
    found = sharded(job)
    assert_close(found, jobs.run_whole(job))
    # FBGEMM's dense kernel for the CPU pools even a sequence.
    if is_pooled or sharding != "replicated":
        if "row" in sharding:  # FBGEMM fails at random if a rank's last shard is empty.
            job = job.but(tables=job.tables[:-1])
            found = sharded(job)
        assert_close(found, sharded(job.but(is_stock=True)))


@pytest.mark.parametrize("optimizer", ["EXACT_SGD", "EXACT_ROWWISE_ADAGRAD"])
def test_shardings_mix_and_agree_with_fbgemm(optimizer):
    job = Job(mixed("table", "column", "row", "replicated"), optimizer, is_weighted=True)
    assert_close(sharded(job), sharded(job.but(is_stock=True)))


@pytest.mark.parametrize(
    "optimizer", ["ADAM", "PARTIAL_ROWWISE_ADAM", "LAMB", "PARTIAL_ROWWISE_LAMB", "LARS_SGD"]
)
def test_the_optimizers_that_fbgemm_lacks_on_the_cpu(optimizer):
    tables = (*tables_for("row"), Table("e", 9, "table"))
    job = Job(tables, optimizer, options={"weight_decay": 0.01})
    assert_close(sharded(job), jobs.run_whole(job))


def test_ftrl_holds_sharded_weights_at_zero():
    options = {"ftrl_l1_reg": 4.0, "ftrl_beta": 0.1}
    job = Job(mixed("table", "column", "row"), "FTRL", options=options)
    found = sharded(job)
    assert_close(found, jobs.run_whole(job))
    assert (found["state"]["row_.weight"] == 0).any()


@pytest.mark.parametrize("precision", ["FP16", "BF16"])
def test_shards_round_stochastically_as_the_whole_table(precision):
    job = Job(mixed("table", "column", "row", precision=precision), "ADAM", is_pooled=False)
    found = sharded(job, _run_with_a_seed_for_each_rank)
    assert_equal(found, jobs.run_whole(job))
    nearest = jobs.run_whole(job.but(options={"stochastic_rounding": False}))
    assert not torch.equal(found["state"]["row_.weight"], nearest["state"]["row_.weight"])


def _run_with_a_seed_for_each_rank(job):
    torch.manual_seed(5 + dist.get_rank())
    return jobs.run_sharded(job)


def _run_on_two_hosts(job):
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    return jobs.run_sharded(job)


def test_a_grid_over_two_hosts_of_two_ranks():
    tables = (Table("a", 9, "grid", width=256), Table("b", 9, "grid", width=256, pooling="MEAN"))
    job = Job((*tables, *mixed("table_row")), sizes=(3, 3, 3, 3))
    try:
        assert_close(sharded(job, _run_on_two_hosts), jobs.run_whole(job))
    finally:
        ranks.close()  # TorchRec keeps the groups that it made for each host


def test_widths_need_not_be_multiples_of_four():
    job = Job(mixed("table", "row", "replicated", width=5))
    assert_close(sharded(job), jobs.run_whole(job))


def _gradient_of_sample_weights(job):
    model, features = jobs.shard(job), jobs.features_of(job, jobs.own_bags(job, 0))
    # As a feature processor does, which runs after the ids have been distributed.
    context = model.module.create_context()
    arrived = model.module.input_dist(context, features).wait().wait()
    weights = [each.weights().requires_grad_() for each in arrived]
    model.module.compute_and_output_dist(context, arrived).values().square().sum().backward()
    return [each.grad for each in weights]


def test_sample_weights_get_fbgemms_gradient():
    job = Job(mixed("table", "column", "row", "replicated"), is_weighted=True)
    ours, stock = (
        ranks.run(2, _gradient_of_sample_weights, job.but(is_stock=each)) for each in (False, True)
    )
    assert all(gradient.any() for gradient in ours[0])
    assert_close(ours, stock, atol=1e-3)


@pytest.mark.parametrize(
    ("is_pooled", "sharding"), [each for each in jobs.EACH_SHARDING if "table_" not in each[1]]
)
def test_each_feature_has_its_own_batch_size(is_pooled, sharding):
    tables = tuple(table._replace(features=2) for table in tables_for(sharding, is_pooled))
    job = Job(tables, is_pooled=is_pooled, is_deduplicated=True, sizes=(4, 4))
    assert_close(sharded(job), jobs.run_whole(job))


def test_a_batch_size_for_each_feature_with_weights_and_a_16_bit_output():
    tables = (Table("a", 9, "last", features=2), Table("b", 8, "last", pooling="MEAN"))
    job = Job(tables, is_weighted=True, is_deduplicated=True, sizes=(2, 6), steps=range(1))
    job = job.but(options={"output_dtype": SparseType.BF16})
    assert_close(sharded(job)["outputs"], jobs.run_whole(job)["outputs"])


@pytest.mark.parametrize("sizes", [(3, 8), (0, 5), (0, 0)])
@pytest.mark.parametrize("is_pooled", [True, False])
def test_ranks_have_uneven_or_empty_batches(is_pooled, sizes):
    tables = mixed("table", "column", "replicated", *([] if is_pooled else ["row"]))
    job = Job(tables, "ADAM", is_pooled, sizes=sizes)
    assert_close(sharded(job), jobs.run_whole(job))


@pytest.mark.parametrize("is_deduplicated", [False, True])
def test_a_row_wise_mean_leaves_the_other_tables_alone(is_deduplicated):
    means = (Table("m", 9, "row", pooling="MEAN"), Table("n", 9, "table", pooling="MEAN"))
    tables = (*mixed("column", "table", "replicated", "row"), *means)
    job = Job(tables, is_weighted=True, is_deduplicated=is_deduplicated)
    assert_close(sharded(job), jobs.run_whole(job))


def _outputs_of_one_feature(job):
    collection = jobs.collection_of(job)
    for config in collection.embedding_bag_configs():
        config.feature_names[:] = ["shared"]
    features = KeyedJaggedTensor(["shared"], torch.tensor([1, 7]), lengths=torch.tensor([2]))
    output = jobs.shard(job, collection)(features)
    return [output[f"shared@{table.name}"][0].detach() for table in job.tables]


def test_a_row_wise_mean_shares_its_feature_with_sums():
    tables = (Table("mean", 9, "row", pooling="MEAN"), *mixed("row", "table"))
    mean, *sums = (jobs.first_weights(table)[[1, 7]].sum(0) for table in tables)
    assert_close(ranks.run(2, _outputs_of_one_feature, Job(tables)), [[mean / 2, *sums]] * 2)


@pytest.mark.parametrize("is_pooled", [True, False])
def test_an_empty_batch_where_each_feature_has_its_own_size(is_pooled):
    tables = mixed("table", "replicated", features=2)
    job = Job(tables, is_pooled=is_pooled, is_deduplicated=True, sizes=(0, 6))
    assert_close(sharded(job), jobs.run_whole(job))


def test_an_empty_batch_under_a_row_wise_mean():
    job = Job(tables_for("row"), sizes=(0, 1))
    assert_close(sharded(job), jobs.run_whole(job))


def _lengths_for_an_empty_batch(job):
    bags = {key: [] for table in job.tables for key in table.keys}
    return [each.lengths().shape for each in jobs.shard(job)(jobs.features_of(job, bags)).values()]


def test_an_empty_batch_has_no_sequences():
    job = Job(mixed("table", "row"), is_pooled=False)
    assert ranks.run(2, _lengths_for_an_empty_batch, job) == [[(0,), (0,)]] * 2


@pytest.mark.parametrize("is_pooled", [True, False])
def test_a_rank_holds_no_table(is_pooled):
    job = Job(tables_for("last", is_pooled), is_pooled=is_pooled)
    assert_close(sharded(job), jobs.run_whole(job))


@pytest.mark.parametrize("is_stock", [True, False])
def test_gloo_cannot_pool_by_rows_over_uneven_batches(is_stock):
    """The manual says so."""
    with pytest.raises(RuntimeError, match="allgather: invalid tensor size"):
        sharded(Job(mixed("row"), sizes=(2, 4), is_stock=is_stock))
