"""The sharders beside TorchRec's planner, optimizers, pipeline and managed collisions."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
import torchrec
from torchrec.distributed import DistributedModelParallel, ShardingEnv
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

import manual
import ranks
import torchrec_job as jobs
from line_counts import lines_run
from rowgrad.torchrec._kernel import make_kernel
from torchrec_job import Job, Table, assert_close, assert_equal, mixed, sharded


def _run_as_the_planner_chooses(job):
    collection = jobs.collection_of(job)
    apply_optimizer_in_backward(torch.optim.Adam, collection.parameters(), {"lr": 1.0})
    model = DistributedModelParallel(
        collection, sharders=[jobs.sharder_of(job.but(optimizer=None))]
    )
    for group in model.fused_optimizer.param_groups:  # as a scheduler would
        group["lr"] = jobs.RATE
    return jobs.train(job, jobs.with_first_weights(job, model)), jobs.shards_of(model)


@pytest.mark.parametrize("is_pooled", [True, False])
def test_the_planner_and_apply_optimizer_in_backward(is_pooled):
    job = Job(tuple(Table(name, 30_000, "planned") for name in "abc"), "ADAM", is_pooled)
    assert_close(sharded(job, _run_as_the_planner_chooses), jobs.run_whole(job))


def test_the_planner_caches_a_table_only_if_it_does_not_fit():
    job = Job((Table("large", 10**8, "planned", width=128),))  # 48 GiB
    gib = 2**30

    def kernel(job, gpus):
        topology = Topology(gpus, "cuda", hbm_cap=16 * gib, ddr_cap=256 * gib)
        plan = EmbeddingShardingPlanner(topology).plan(
            jobs.collection_of(job), [jobs.sharder_of(job)]
        )
        return plan.plan[""]["large"].compute_kernel

    assert kernel(job, 8) == "fused"
    assert kernel(job, 2) == "fused_uvm_caching"


def _run_with_the_optimizers_of_the_parameters(job):
    model = jobs.shard(job)
    jobs.train(job, model)
    own = model.fused_optimizer.state_dict()["state"]
    for name, parameter in model.named_parameters():
        (optimizer,) = parameter._in_backward_optimizers
        (state,) = optimizer.state_dict()["state"].values()
        assert state.keys() == own[name].keys()
        optimizer.param_groups[0]["lr"] = 0.0
        optimizer.step()
    before = model.module.embedding_bags["row_"].weight.clone()
    bags = {key: each[:4] for key, each in jobs.bags_of(job, 0).items()}
    model(jobs.features_of(job, bags)).values().sum().backward()
    assert_equal(model.module.embedding_bags["row_"].weight.data, before.data)


def test_each_parameter_has_an_optimizer_that_sets_the_rate():
    ranks.run(2, _run_with_the_optimizers_of_the_parameters, Job(mixed("row", "column"), "ADAM"))


class _Input(torchrec.Pipelineable):
    def __init__(self, features, slopes):
        self.features, self.slopes = features, slopes

    def to(self, device, non_blocking):
        return self

    def record_stream(self, stream):
        pass


class _Loss(torch.nn.Module):
    def __init__(self, collection):
        super().__init__()
        self.tables = collection

    def forward(self, batch):
        output = self.tables(batch.features).values()
        return 2 * (output * batch.slopes).sum(), output


def _run_in_a_pipeline(job):
    collection = jobs.collection_of(job)
    plan = jobs.ShardingPlan({"tables": jobs.plan_of(job, collection)})
    model = DistributedModelParallel(_Loss(collection), plan=plan, sharders=[jobs.sharder_of(job)])
    jobs.with_first_weights(job, model.module.tables)
    batches = []
    for step in job.steps:
        bags = jobs.own_bags(job, step)
        slopes = torch.cat([jobs.joined(each, "slopes") for each in bags.values()], dim=1)
        batches.append(_Input(jobs.features_of(job, bags), slopes))
    pipeline = TrainPipelineSparseDist(model, model.fused_optimizer, torch.device("cpu"))
    remaining = iter(batches)
    for _ in batches:
        pipeline.progress(remaining)
    assert pipeline._pipelined_modules
    return [], jobs.shards_of(model.module.tables)


def test_torchrecs_training_pipeline():
    job = Job(mixed("table", "row"))
    assert_close(sharded(job, _run_in_a_pipeline)["state"], jobs.run_whole(job)["state"])


def _shard_with_collisions(job, **options):
    collection = jobs.collection_of(job)
    module, sharder = jobs.with_collisions(job, collection, **options)
    env = ShardingEnv.from_process_group(dist.group.WORLD)
    return sharder.shard(module, jobs.plan_of(job, collection), env, torch.device("cpu"))


def _evicted_state(job):
    model = _shard_with_collisions(job)
    for step in range(3):
        ids = torch.arange(6) + 100 * step
        output, _ = model(torchrec.KeyedJaggedTensor(["a0"], ids, lengths=torch.tensor([6])))
        output["a0"].values().sum().backward()
    return [shard[3] for shard in jobs.shards_of(model._embedding_module) if "momentum" in shard[0]]


def test_managed_collisions_clear_the_state_of_evicted_rows():
    job = Job((Table("a", 8, "row"),), is_pooled=False)
    (first,), _ = ranks.run(2, _evicted_state, job)
    # Each of the three steps gives these rows to new ids, with a gradient of 1.
    assert_equal(first[:3], torch.ones(3, 16))


def _backward_after_an_eviction(job, is_allowed):
    """Whether it raises, and whether it changes the table."""
    model = _shard_with_collisions(job, allow_in_place_embed_weight_update=is_allowed)

    def look_up(*ids):
        features = torchrec.KeyedJaggedTensor(["a0"], torch.tensor(ids), lengths=torch.tensor([3]))
        output = model(features)[0]["a0"]
        return output if job.is_pooled else output.values()

    first, _ = look_up(100, 200, 300), look_up(700, 800, 900)
    table = next(model._embedding_module.parameters()).detach()
    before, is_raised = table.clone(), False
    try:
        first.sum().backward()
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
        is_raised = True
    return is_raised, not torch.equal(table, before)


@pytest.mark.parametrize("is_allowed", [False, True])
@pytest.mark.parametrize("is_pooled", [True, False])
def test_a_gradient_reaches_evicted_rows_only_if_that_is_allowed(is_pooled, is_allowed):
    job = Job((Table("a", 4, "row"),), "EXACT_SGD", is_pooled)
    for each in (job, job.but(is_stock=True)):
        found = ranks.run(1, _backward_after_an_eviction, each, is_allowed)
        assert found == [(not is_allowed, is_allowed)]


def _run_two_lookups_before_their_backwards(job):
    model = jobs.shard(job)
    outputs = [model(jobs.features_of(job, jobs.own_bags(job, step))).values() for step in (0, 1)]
    for output in outputs:
        output.mul_(2).sum().backward()
    return [], jobs.shards_of(model)


def test_an_update_between_a_lookup_and_its_backward_is_no_eviction():
    job, run = Job(mixed("table"), "EXACT_SGD", sizes=(6,)), _run_two_lookups_before_their_backwards
    assert_close(sharded(job, run), sharded(job.but(is_stock=True), run))


def _devices_when_sharded_onto_meta(job):
    collection = jobs.collection_of(job)
    model = DistributedModelParallel(
        collection,
        device=torch.device("meta"),
        plan=jobs.ShardingPlan({"": jobs.plan_of(job, collection)}),
        sharders=[jobs.sharder_of(job)],
        init_data_parallel=False,
        init_parameters=False,
    )
    return {name: each.is_meta for name, each in model.named_parameters()}


@pytest.mark.parametrize("is_pooled", [True, False])
def test_on_the_meta_device_only_replicated_tables_take_memory(is_pooled):
    # TorchRec moves the shards of a plan to the meta device only if they are pooled.
    job = Job(mixed("replicated", *["table"] * is_pooled), is_pooled=is_pooled)
    ours, stock = (
        ranks.run(1, _devices_when_sharded_onto_meta, job.but(is_stock=each))[0]
        for each in (False, True)
    )
    assert ours == stock
    assert ours and all(is_meta == ("table_" in name) for name, is_meta in ours.items())


def _lines_to_build_a_kernel(job):
    (config,) = jobs.shard(job).module._lookups[0].grouped_configs

    def build():
        make_kernel(config, dist.group.WORLD, None, None, False).emb_module.split_optimizer_states()

    return lines_run(build)


@pytest.mark.parametrize("optimizer", ["EXACT_SGD", "ADAM"])
def test_building_a_kernel_is_linear_in_its_tables(optimizer):
    def lines(count):
        job = Job(tuple(Table(f"t{index}_", 2, "table") for index in range(count)), optimizer)
        return ranks.run(1, _lines_to_build_a_kernel, job)[0]

    few, some, many = map(lines, (10, 40, 70))
    assert many - some < 1.01 * (some - few)


def _run_the_manual(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for page in manual.TORCHREC_PAGES:
            manual.run_examples(page)


def test_the_manuals_examples_run(tmp_path):
    ranks.run(2, _run_the_manual, tmp_path)
    saved = checkpoint.FileSystemReader(tmp_path / "saved").read_metadata().state_dict_metadata
    assert "optimizer.state.embedding_bags.item.weight.item.step" in saved
