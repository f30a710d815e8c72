"""The stored runs under TorchRec, which torch.distributed.checkpoint saved."""

import itertools

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardingPlan

import rowgrad.torchrec
from checkpoint import flattened
from rowgrad.torchrec import KeyedEmbeddingBagConfig, KeyedEmbeddingConfig
from stored import BAG, CHECKPOINT, ROWS, SAMPLES, Run, gradient_at, ids_at, keys_at

WIDTH = 8
KEYED = (KeyedEmbeddingBagConfig, KeyedEmbeddingConfig)


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def shards_of(tensor):
    """This rank's, each with the place at which it starts."""
    if not isinstance(tensor, ShardedTensor):
        return [([0] * tensor.dim(), tensor)]
    return [(shard.metadata.shard_offsets, shard.tensor) for shard in tensor.local_shards()]


def whole_tensors(tensors):
    """Joins the ranks' dicts of tensors. A rank need not list one of which it has no shard."""
    own = [
        (name, tensor.size(), starts, shard.data.as_subclass(torch.Tensor).clone())
        for name, tensor in tensors.items()
        for starts, shard in shards_of(tensor)
    ]
    result = {}
    for name, shape, starts, shard in itertools.chain(*from_all_ranks(own)):
        place = [slice(at, at + size) for at, size in zip(starts, shard.shape, strict=True)]
        result.setdefault(name, shard.new_zeros(shape))[tuple(place)] = shard
    return result


def keyed_contents(entry):
    """A keyed table's shards as they are saved, and what does not depend on how it is sharded."""
    shards = {
        name: shard
        for each in from_all_ranks(entry)
        for name, shard in each.items()
        if isinstance(shard, dict)
    }

    def joined(name, dim=0):
        return torch.cat([shard[name] for shard in shards.values()], dim)

    order, candidates = joined("keys").argsort(), joined("candidates", dim=1)
    first = next(iter(shards.values()))
    by_key = first.keys() - {"candidates", "counts", "seed", "most_ids", "step"}
    return {
        "by_shard": shards,
        "candidates": candidates[:, candidates[0].argsort()],
        "step": first["step"],
        **{name: joined(name)[order] for name in sorted(by_key)},
    }


class Collection(Run):
    """Each table is given as its sharding, its config's class, its rows and further fields."""

    saved_on = 2
    also_opens_on = (1, 4)

    def __init__(self, optimizer, tables, is_pooled=True):
        self.optimizer, self.tables, self.is_pooled = optimizer, tables, is_pooled
        # Each shard evicts by itself, so which keys leave depends on the number of ranks.
        evicts = any("eviction" in fields for *_, fields in tables.values())
        self.also_resumes_on = () if evicts else self.also_opens_on

    def build(self, is_opening):
        size, meta = dist.get_world_size(), torch.device("meta")
        # The hash does not divide keys evenly, so on other ranks a full table needs more room.
        room = 1 if size == self.saved_on else 4
        configs = [
            kind(rows * (room if kind in KEYED else 1), WIDTH, name, feature_names=[name], **fields)
            for name, (_, kind, rows, fields) in self.tables.items()
        ]
        settings = {"optimizer": EmbOptimType[self.optimizer], "learning_rate": 0.05}
        if self.is_pooled:
            collection = torchrec.EmbeddingBagCollection(configs, device=meta)
            sharder = rowgrad.torchrec.EmbeddingBagCollectionSharder(settings)
        else:
            collection = torchrec.EmbeddingCollection(configs, meta)
            sharder = rowgrad.torchrec.EmbeddingCollectionSharder(settings)
        shardings = {
            "table": sharding_plan.table_wise(size - 1),
            "rows": sharding_plan.row_wise(),
            "cached rows": sharding_plan.row_wise(),
            "columns": sharding_plan.column_wise([0, size - 1]),
        }
        choices = {name: shardings[table[0]] for name, table in self.tables.items()}
        plan = sharding_plan.construct_module_sharding_plan(collection, choices, device_type="cpu")
        for name, (sharding, *_) in self.tables.items():
            plan[name].compute_kernel = "fused_uvm_caching" if "cached" in sharding else "fused"
        self.model = DistributedModelParallel(
            collection, plan=ShardingPlan({"": plan}), sharders=[sharder]
        )

    def train(self, step):
        size, rank = dist.get_world_size(), dist.get_rank()
        ids = [
            (keys_at if kind in KEYED else ids_at)(step).chunk(size)[rank].flatten()
            for _, kind, *_ in self.tables.values()
        ]
        lengths = torch.full([len(ids) * SAMPLES // size], BAG, dtype=torch.int32)
        found = self.model(
            torchrec.KeyedJaggedTensor([*self.tables], torch.cat(ids), lengths=lengths)
        )
        # TorchRec takes the mean over the ranks.
        gradient = gradient_at(step, WIDTH).chunk(size)[rank] * size
        if self.is_pooled:
            outputs = [found[name] for name in self.tables]
        else:
            outputs = [found[name].values() for name in self.tables]
            gradient = gradient.repeat_interleave(BAG, dim=0)
        sum((output * gradient).sum() for output in outputs).backward()

    def state(self):
        optimizer = self.model.fused_optimizer
        return {"model": self.model.state_dict(), "optimizer": optimizer.state_dict()}

    def save(self):
        dcp.save(self.state(), checkpoint_id=CHECKPOINT)

    def load(self):
        state = self.state()
        dcp.load(state, checkpoint_id=CHECKPOINT, planner=rowgrad.torchrec.LoadPlanner())
        self.model.load_state_dict(state["model"])
        self.model.fused_optimizer.load_state_dict(state["optimizer"])

    def contents(self):
        state = self.state()
        names = [name for name in state["model"] if name.endswith("_extra_state")]
        keyed = {name: keyed_contents(state["model"].pop(name)) for name in names}
        return keyed | whole_tensors(flattened(state))


BAGS, SEQUENCES = torchrec.EmbeddingBagConfig, torchrec.EmbeddingConfig
BF16 = {"data_type": torchrec.DataType.BF16}

RUNS = {
    "torchrec-pooled": Collection(
        "ADAM",
        {
            "a": ("table", BAGS, ROWS, {}),
            "b": ("rows", BAGS, ROWS, {}),
            "c": ("columns", BAGS, ROWS, {}),
            "d": ("cached rows", BAGS, ROWS, {}),
        },
    ),
    "torchrec-sequences": Collection(
        "EXACT_ROWWISE_ADAGRAD",
        {"a": ("table", SEQUENCES, ROWS, BF16), "b": ("rows", SEQUENCES, ROWS, BF16)},
        is_pooled=False,
    ),
    "torchrec-keyed-growth": Collection(
        "ADAM",
        {
            "a": ("table", KeyedEmbeddingBagConfig, 4, {"seed": 7}),
            "b": ("rows", KeyedEmbeddingBagConfig, 4, {"admit_after": 2}),
            "c": ("rows", BAGS, ROWS, {}),
        },
    ),
    "torchrec-keyed-eviction": Collection(
        "EXACT_ROWWISE_ADAGRAD",
        {
            "a": ("rows", KeyedEmbeddingConfig, 12, {"eviction": "lru"}),
            "b": ("table", KeyedEmbeddingConfig, 8, {"eviction": "lfu"}),
        },
        is_pooled=False,
    ),
}
