"""TorchRec's fused_uvm and fused_uvm_caching have the bits of its fused kernel."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.tensor import DTensor
from torchrec.distributed.planner import (
    EmbeddingShardingPlanner,
    ParameterConstraints,
    Topology,
)
from torchrec.distributed.types import CacheAlgorithm, CacheParams, ShardedTensor, ShardingEnv
from torchrec.optim.keyed import CombinedOptimizer
from torchrec.optim.warmup import WarmupOptimizer

import ranks
import torchrec_job as jobs
from torchrec_job import Job, Table, assert_equal, sharded

TABLES = (
    Table("a", 90, "row", features=2, kernel="fused_uvm_caching"),
    Table("b", 20, "row"),
    Table("c", 70, "row", kernel="fused_uvm"),
    Table("d", 1, "row", kernel="fused_uvm_caching"),
    Table("e", 80, "column", precision="FP16", kernel="fused_uvm_caching"),
    Table("f", 80, "table", kernel="fused_uvm"),
)


def uncached(job):
    return job.but(tables=tuple(table._replace(kernel="fused") for table in job.tables))


def kernels_of(model):
    return [kernel for lookup in model.module._lookups for kernel in lookup._emb_modules]


@pytest.mark.parametrize(
    "fields", [{"optimizer": "ADAM"}, {"is_pooled": False}, {"is_deduplicated": True}], ids=str
)
def test_beside_tables_on_the_device(fields):
    job = Job(TABLES, steps=range(5)).but(**fields)
    assert_equal(sharded(job), sharded(uncached(job)))


def _resumed(job):
    """Through a wrapper, and with the optimizer saved first, so that nothing else has flushed."""
    first, second = jobs.shard(job), jobs.shard(job)
    saver, loader = (
        CombinedOptimizer([WarmupOptimizer(each.fused_optimizer, [], jobs.RATE)])
        for each in (first, second)
    )
    jobs.train(job, first)
    jobs.train(job.but(steps=range(2, 4)), second)
    loader.load_state_dict(saver.state_dict())
    second.load_state_dict(first.state_dict())
    outputs = jobs.train(job.but(steps=range(2, 5)), second)
    shards = jobs.shards_of(second)
    jobs.train(job, second)
    torch.manual_seed(0)
    second.module.reset_parameters()
    return outputs + jobs.train(job, second), shards


def test_a_checkpoint_is_whole_and_replaces_the_cached_rows():
    job = Job(TABLES, "ADAM")
    assert_equal(sharded(job, _resumed), sharded(uncached(job), _resumed))


def _local_tensors(state):
    entries = [*state["model"].values()]
    entries += [each for table in state["optimizer"]["state"].values() for each in table.values()]
    found = []
    for entry in entries:
        if isinstance(entry, DTensor):
            found += entry.to_local().local_shards()
        elif isinstance(entry, ShardedTensor):
            found += [shard.tensor for shard in entry.local_shards()]
    return found


def _keep_a_state_dict(job, folder, has_dtensors):
    group = dist.group.WORLD
    env = ShardingEnv(group.size(), group.rank(), group, output_dtensor=has_dtensors)
    model = jobs.shard(job, env=env)
    state = {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}
    jobs.train(job, model)
    found = [[each.clone() for each in _local_tensors(state)]]
    checkpoint.save(state, checkpoint_id=folder)
    jobs.train(job, model)
    planner = checkpoint.DefaultLoadPlanner(flatten_sharded_tensors=False)
    checkpoint.load(state, checkpoint_id=folder, planner=planner)
    found.append(jobs.train(job, model))
    [each.data.mul_(0.5) for each in _local_tensors(state)]
    del state, planner  # which holds it too
    gc.collect()  # torch's checkpoints leave cycles
    found.append(jobs.train(job, model))
    homes = [kernel.emb_module._homes for kernel in kernels_of(model)]
    assert all(each is None or each._is_ahead for each in homes)  # the caches are back in use
    return found


@pytest.mark.parametrize("has_dtensors", [False, True])
def test_a_state_dict_that_is_kept_follows_the_steps(tmp_path, has_dtensors):
    job = Job(TABLES[:3] if has_dtensors else TABLES, "ADAM", steps=range(2))
    cached, plain = (
        ranks.run(2, _keep_a_state_dict, each, tmp_path / name, has_dtensors)
        for name, each in (("cached", job), ("plain", uncached(job)))
    )
    assert_equal(cached, plain)


def _through_parameters(job):
    model = jobs.shard(job).to(job.device)
    parameters, found = [each for each in model.parameters() if each.numel()], []
    for use in (
        lambda each: each.clone(),
        lambda each: each.T.clone(),
        lambda each: torch.cat(tensors=[each]),
        lambda each: copy.deepcopy(each).detach(),
        lambda each: each.data.mul_(0.5).clone(),
        lambda each: each.detach().add_(1).clone(),
    ):
        found += [jobs.train(job, model), [*map(use, parameters)]]
    kept = [each.data for each in parameters]
    jobs.train(job, model)
    found.append([each.mul_(0.5).clone() for each in kept])
    del kept
    found.append(jobs.train(job, model))
    model.zero_grad()
    assert all(each.shape and each.numel() and not each.is_sparse for each in parameters)
    homes = [kernel.emb_module._homes for kernel in kernels_of(model)]
    assert all(each is None or each._is_ahead for each in homes)  # so those cost nothing
    return found


def test_parameters_are_never_out_of_date():
    job = Job(TABLES, steps=range(1))
    assert_equal(*(ranks.run(2, _through_parameters, each) for each in (job, uncached(job))))


def _prefetched(job):
    collection = jobs.collection_of(job)
    plan = jobs.plan_of(job, collection)
    for name, load_factor in (("a", 0.5), ("b", 0.75)):
        plan[name].cache_params = CacheParams(
            CacheAlgorithm.LFU, load_factor, prefetch_pipeline=True
        )
    model = jobs.shard(job, collection, plan)
    features = jobs.features_of(job, jobs.own_bags(job, 0))
    context = model.module.create_context()
    arrived = model.module.input_dist(context, features).wait().wait()
    model.module.prefetch(arrived)
    tables = kernels_of(model)[0].emb_module
    fetched = tables.get_table_wise_cache_miss()
    model.module.compute(context, arrived)
    described = [(each.rows - 1, each.mapping.eviction) for each in tables._layout.tables]
    return described, fetched, tables.get_table_wise_cache_miss()


@pytest.mark.parametrize("is_pooled", [True, False])
def test_each_table_has_its_own_cache_params_and_is_prefetched(is_pooled):
    tables = tuple(Table(name, 200, "row", kernel="fused_uvm_caching") for name in "ab")
    for described, fetched, later in ranks.run(2, _prefetched, Job(tables, is_pooled=is_pooled)):
        assert described == [(50, "lfu"), (75, "lfu")]
        assert fetched.all() and torch.equal(fetched, later)


def _with_collisions(job):
    collection, sharder = jobs.with_collisions(job, jobs.collection_of(job))
    torch.manual_seed(0)
    plan = jobs.ShardingPlan({"": jobs.plan_of(job, collection._embedding_module)})
    model = jobs.DistributedModelParallel(collection, plan=plan, sharders=[sharder])
    for step in range(4):
        output, _ = model(jobs.features_of(job, jobs.own_bags(job, step)))
        output.values().square().sum().backward()
    return [shard[3] for shard in jobs.shards_of(model)]


def test_managed_collisions_reset_cached_rows():
    job = Job((Table("a", 24, "row", kernel="fused_uvm_caching"),))
    assert_equal(*(ranks.run(2, _with_collisions, each) for each in (job, uncached(job))))


def _bytes_in_use(job):
    tables = kernels_of(jobs.shard(job))[0].emb_module
    on_device = [tables.weight, *tables.buffers(), tables._slots.map]
    at_home = [each for each in tables.state_dict().values() if each.numel() > 99]
    return [sum(each.nbytes for each in tensors) for tensors in (on_device, at_home)]


def test_the_planners_estimates_cover_what_is_built():
    job = Job((Table("a", 20_000, "table", 32, kernel="fused_uvm_caching"),), "ADAM", sizes=(6,))
    collection = jobs.collection_of(job)
    collection.embedding_bags["a"].weight._optimizer_classes = [torch.optim.Adam]
    constraints = ParameterConstraints(["table_wise"], ["fused_uvm_caching"])
    planner = EmbeddingShardingPlanner(Topology(1, "cuda"), 1, constraints={"a": constraints})
    planner.plan(collection, [jobs.sharder_of(job)])
    estimate = planner._best_plan[0].total_storage
    ((on_device, at_home),) = ranks.run(1, _bytes_in_use, job)
    assert 0.9 * estimate.hbm < on_device <= estimate.hbm and at_home == estimate.ddr


def test_tables_that_fit_are_not_put_in_host_memory():
    sizes = (10, 3000, 10**5, 10**6, 10**7, 3 * 10**7)
    job = Job(tuple(Table(f"t{rows}", rows, "planned", 128) for rows in sizes))
    only = ParameterConstraints(compute_kernels=["fused", "dense"])
    plans = [
        EmbeddingShardingPlanner(Topology(4, "cuda"), constraints=constraints).plan(
            jobs.collection_of(job), [jobs.sharder_of(job)]
        )
        for constraints in (None, {table.name: copy.copy(only) for table in job.tables})
    ]
    assert str(plans[0]) == str(plans[1])


def _through_the_optimizers_state(job):
    model, found = jobs.shard(job), []
    (state,) = model.fused_optimizer.state.values()
    for read in (lambda each: each, dict, lambda each: each.copy()):
        jobs.train(job, model)
        found.append(read(state).get("a.momentum1").local_tensor().clone())
    return found


def test_the_optimizers_state_is_up_to_date_however_it_is_read():
    job = Job(TABLES[:1], "ADAM", steps=range(1))
    both = (job, uncached(job))
    assert_equal(*(ranks.run(2, _through_the_optimizers_state, each) for each in both))
