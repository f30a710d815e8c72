"""A small training job, which can run under TorchRec on several ranks, or whole in one process.

The loss is linear, with coefficients drawn beside the ids. So a table's gradient depends neither on
its sharding nor on the number of ranks, and errors do not grow from step to step.
"""

import dataclasses
import functools
import itertools
from typing import NamedTuple

import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torchrec.distributed import (
    DistributedModelParallel,
    mc_embedding,
    mc_embeddingbag,
    sharding_plan,
)
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import mc_embedding_modules, mc_modules
from torchrec.modules.embedding_configs import data_type_to_dtype, data_type_to_sparse_type
from torchrec.optim.optimizers import in_backward_optimizer_filter

import ranks
import rowgrad.torchrec
from rowgrad import fbgemm

assert_close = functools.partial(torch.testing.assert_close, rtol=1e-5, atol=1e-5)
assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)

RATE = 0.125
SHARDINGS = {
    "table": lambda index, size: sharding_plan.table_wise(index % size),
    "last": lambda _, size: sharding_plan.table_wise(size - 1),
    "column": lambda _, size: sharding_plan.column_wise([shard % size for shard in range(4)]),
    "row": lambda *_: sharding_plan.row_wise(),
    "uneven": lambda *_: sharding_plan.row_wise(num_buckets=3),
    "table_row": lambda *_: sharding_plan.table_row_wise(host_index=0),
    "table_column": lambda _, size: sharding_plan.column_wise([*range(size)]),
    "grid": lambda *_: sharding_plan.grid_shard(host_indexes=[0, 1]),
    "replicated": lambda *_: sharding_plan.data_parallel(),
    "unfused": lambda index, size: sharding_plan.table_wise(index % size),
}
_POOLED = ["table", "column", "row", "table_row", "table_column", "replicated", "unfused"]
_SEQUENCES = ["table", "column", "row", "replicated"]
# Each sharding that one host allows, with whether the tables are pooled.
EACH_SHARDING = [(True, each) for each in _POOLED] + [(False, each) for each in _SEQUENCES]


class Table(NamedTuple):
    name: str
    rows: int
    sharding: str
    width: int = 16
    pooling: str = "SUM"
    precision: str = "FP32"
    features: int = 1
    kernel: str = "fused"

    @property
    def is_fused(self):
        return self.sharding not in ("replicated", "unfused")

    @property
    def keys(self):
        return [f"{self.name}{index}" for index in range(self.features)]


def tables_for(sharding, is_pooled=True):
    """Row-wise on two ranks, the last two have a shard of one row and an empty one."""
    return (
        Table("a", 37, sharding, features=2),
        Table("b", 20, sharding, width=32 if is_pooled else 16, pooling="MEAN"),
        Table("c", 3, sharding),
        Table("d", 1, sharding),
    )


def mixed(*shardings, **fields):
    """A table for each."""
    return tuple(Table(f"{each}_", 21, each, **fields) for each in shardings)


@dataclasses.dataclass(frozen=True)
class Job:
    tables: tuple[Table, ...]
    optimizer: str = "EXACT_ADAGRAD"
    is_pooled: bool = True
    is_weighted: bool = False
    is_deduplicated: bool = False  # each feature has a batch size of its own
    is_stock: bool = False
    sizes: tuple[int, ...] = (6, 6)  # of each rank's batch
    steps: range = range(3)
    device: str = "cpu"
    options: dict = dataclasses.field(default_factory=dict)

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def span(self, rank):
        return range(sum(self.sizes[:rank]), sum(self.sizes[: rank + 1]))


class Bag(NamedTuple):
    ids: torch.Tensor
    weights: torch.Tensor
    slopes: torch.Tensor  # of the loss, in each value of the output


def bags_of(job, step):
    """For each feature, those of all ranks. Deduplicated, odd features repeat each bag."""
    generator = torch.Generator().manual_seed(step)
    found = {}
    for table in job.tables:
        for key in table.keys:
            bags = []
            for sample in range(sum(job.sizes)):
                count = int(torch.randint(5, (), generator=generator))
                ids = torch.randint(table.rows, (count,), generator=generator)
                weights = torch.rand(count, generator=generator) + 0.5
                if job.is_deduplicated and len(found) % 2 and sample % 2:
                    ids, weights, _ = bags[-1]
                shape = (1 if job.is_pooled else len(ids), table.width)
                bags.append(Bag(ids, weights, torch.randn(shape, generator=generator)))
            found[key] = bags
    return found


def joined(bags, field):
    return torch.cat([getattr(bag, field) for bag in bags] or [torch.empty(0)])


def features_of(job, bags):
    options = {}
    if job.is_deduplicated:
        repeats = [1 + index % 2 for index in range(len(bags))]
        samples = torch.arange(len(next(iter(bags.values()))))
        bags = {key: bags[key][::n] for key, n in zip(bags, repeats, strict=True)}
        options["stride_per_key_per_rank"] = [[len(each)] for each in bags.values()]
        options["inverse_indices"] = [*bags], torch.stack([samples // n for n in repeats])
    every = [*itertools.chain(*bags.values())]
    return (
        torchrec.KeyedJaggedTensor(
            keys=[*bags],
            values=joined(every, "ids").long(),
            weights=joined(every, "weights") if job.is_weighted else None,
            lengths=torch.tensor([len(bag.ids) for bag in every], dtype=torch.int32),
            **options,
        )
        .sync()
        .to(torch.device(job.device))
    )


def first_weights(table):
    generator = torch.Generator().manual_seed(table.rows)
    dtype = data_type_to_dtype(torchrec.DataType[table.precision])
    return torch.randn(table.rows, table.width, generator=generator).to(dtype)


def collection_of(job, **more):
    def config(table):
        fields = (
            table.rows,
            table.width,
            table.name,
            torchrec.DataType[table.precision],
            table.keys,
        )
        if job.is_pooled:
            return torchrec.EmbeddingBagConfig(
                *fields, pooling=torchrec.PoolingType[table.pooling], **more
            )
        return torchrec.EmbeddingConfig(*fields, **more)

    configs, meta = [*map(config, job.tables)], torch.device("meta")
    if job.is_pooled:
        return torchrec.EmbeddingBagCollection(configs, job.is_weighted, meta)
    return torchrec.EmbeddingCollection(configs, meta)


def sharder_of(job, **more):
    if job.is_pooled:
        home = torchrec.distributed.embeddingbag if job.is_stock else rowgrad.torchrec
        kind = home.EmbeddingBagCollectionSharder
    else:
        home = torchrec.distributed.embedding if job.is_stock else rowgrad.torchrec
        kind = home.EmbeddingCollectionSharder
    if job.optimizer is None:
        return kind(job.options, **more)
    optimizers = {**fbgemm.OptimType.__members__, **EmbOptimType.__members__}
    settings = {"optimizer": optimizers[job.optimizer], "learning_rate": RATE}
    return kind({**settings, **job.options}, **more)


def with_collisions(job, collection, **options):
    """The collection behind managed collisions, which evict at every step, and their sharder."""
    meta, policy = torch.device("meta"), mc_modules.LRU_EvictionPolicy()
    remaps = {
        table.name: mc_modules.MCHManagedCollisionModule(table.rows, meta, policy, 1)
        for table in job.tables
    }
    if job.is_pooled:
        configs = collection.embedding_bag_configs()
        kind = mc_embedding_modules.ManagedCollisionEmbeddingBagCollection
        sharder = mc_embeddingbag.ManagedCollisionEmbeddingBagCollectionSharder
    else:
        configs = collection.embedding_configs()
        kind = mc_embedding_modules.ManagedCollisionEmbeddingCollection
        sharder = mc_embedding.ManagedCollisionEmbeddingCollectionSharder
    collisions = mc_modules.ManagedCollisionCollection(remaps, configs)
    return kind(collection, collisions, True, **options), sharder(sharder_of(job))


def plan_of(job, collection):
    size = dist.get_world_size()
    choices = {t.name: SHARDINGS[t.sharding](i, size) for i, t in enumerate(job.tables)}
    plan = sharding_plan.construct_module_sharding_plan(collection, choices, device_type=job.device)
    for table in job.tables:
        plan[table.name].compute_kernel = table.kernel if table.is_fused else "dense"
        if table.sharding == "table_column":
            plan[table.name].sharding_type = "table_column_wise"
    return plan


def shard(job, collection=None, plan=None, sharder=None, **options):
    collection = collection_of(job) if collection is None else collection
    model = DistributedModelParallel(
        collection,
        plan=ShardingPlan({"": plan or plan_of(job, collection)}),
        sharders=[sharder or sharder_of(job)],
        device=torch.device(job.device, 0 if job.device == "cuda" else None),
        **options,
    )
    return with_first_weights(job, model)


def with_first_weights(job, model):
    stem = "embedding_bags" if job.is_pooled else "embeddings"
    weights = {f"{stem}.{table.name}.weight": first_weights(table) for table in job.tables}
    model.load_state_dict(weights)
    return model


def own_bags(job, step):
    span = job.span(dist.get_rank())
    return {key: each[span.start : span.stop] for key, each in bags_of(job, step).items()}


def train(job, model):
    """Returns this rank's outputs at each step, for each feature."""
    unfused = [p for _, p in in_backward_optimizer_filter(model.named_parameters())]
    optimizers = [model.fused_optimizer, *([torch.optim.SGD(unfused, RATE)] if unfused else [])]
    outputs = []
    for step in job.steps:
        bags = own_bags(job, step)
        found = model(features_of(job, bags))
        found = {key: found[key] if job.is_pooled else found[key].values() for key in bags}
        slopes = {key: joined(bags[key], "slopes").flatten().to(job.device) for key in bags}
        loss = sum((found[key].flatten() * slopes[key]).sum() for key in bags)
        for optimizer in optimizers:
            optimizer.zero_grad()
        (loss * dist.get_world_size()).backward()  # TorchRec takes the mean over the ranks
        for optimizer in optimizers:
            optimizer.step()
        outputs.append({key: value.detach().to("cpu", copy=True) for key, value in found.items()})
    return outputs


def shards_of(model):
    """This rank's part of each table and each state: the whole's shape, the offsets, the values."""
    entries = {key.split(".", 1)[1]: value for key, value in model.state_dict().items()}
    for state in model.fused_optimizer.state_dict()["state"].values():
        entries.update(state)
    return [
        (key, tuple(value.size()), offsets, tensor.detach().to("cpu", copy=True))
        for key, value in entries.items()
        for offsets, tensor in (
            [(each.metadata.shard_offsets, each.tensor) for each in value.local_shards()]
            if isinstance(value, ShardedTensor)
            else [([0] * value.dim(), value.data.as_subclass(torch.Tensor))]
        )
    ]


def run_sharded(job):
    model = shard(job)
    return train(job, model), shards_of(model)


def assemble(results):
    """From each rank's outputs and shards, what one process would have."""
    by_rank, shards = zip(*results, strict=True)
    outputs = [
        {key: torch.cat([each[key] for each in step]) for key in step[0]}
        for step in zip(*by_rank, strict=True)
    ]
    state, seen = {}, {}
    for key, shape, offsets, values in itertools.chain(*shards):
        if values.numel():
            assert torch.equal(seen.setdefault((key, *offsets), values), values), "replicas differ"
        whole = state.setdefault(key, values.new_zeros(shape))
        whole[tuple(slice(o, o + n) for o, n in zip(offsets, values.shape, strict=True))] = values
    return {"outputs": outputs, "state": state}


def sharded(job, run=run_sharded, *arguments):
    return assemble(ranks.run(len(job.sizes), run, job, *arguments))


def run_whole(job):
    """The same job on a module for each table, with no TorchRec."""
    outputs, state = [{} for _ in job.steps], {}
    batches = [bags_of(job, step) for step in job.steps]
    for table in job.tables:
        module = _whole_table(job, table)
        for found, bags in zip(outputs, batches, strict=True):
            features = features_of(job.but(is_deduplicated=False), {k: bags[k] for k in table.keys})
            output = module(features.values(), features.offsets(), features.weights_or_none())
            slopes = [joined(bags[key], "slopes") for key in table.keys]
            output.backward(torch.cat(slopes, dim=int(job.is_pooled)).to(output).view_as(output))
            sizes = table.width if job.is_pooled else [*map(len, slopes)]
            parts = output.detach().split(sizes, dim=int(job.is_pooled))
            found.update(zip(table.keys, parts, strict=True))
        state[f"{table.name}.weight"] = module.table(table.name)
        for index, (name, values) in enumerate(module.optimizer_state(table.name).items()):
            state[f"{table.name}.{name if index else 'momentum1'}"] = values
        if "exp_avg" in module.optimizer_state(table.name) or table.precision != "FP32":
            state[f"{table.name}.step"] = module.step
    return {"outputs": outputs, "state": state}


def _whole_table(job, table):
    torch.manual_seed(0)  # of the rounding
    module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(table.rows, table.width, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)],
        [0] * table.features,
        weights_precision=data_type_to_sparse_type(torchrec.DataType[table.precision]),
        optimizer=fbgemm.OptimType[job.optimizer if table.is_fused else "EXACT_SGD"],
        learning_rate=RATE,
        pooling_mode=fbgemm.PoolingMode[table.pooling if job.is_pooled else "NONE"],
        table_names=[table.name],
        **job.options,
    )
    module.table(table.name).copy_(first_weights(table))
    return module
