"""The plans and configs that a keyed table accepts, and the hash that gives a key its rank."""

import collections
import itertools

import pytest
import torch
from torchrec import EmbeddingBagCollection
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import Topology
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.types import ShardingPlan

import torchrec_job as jobs
import torchrec_keyed_job as keyed
from rowgrad import ArgumentError
from rowgrad.torchrec import KeyedEmbeddingBagConfig
from rowgrad.torchrec._key_dist import overlapping, shard_of
from torchrec_job import Job, assert_equal
from torchrec_keyed_job import KEYS
from torchrec_keyed_tables import PLAIN, ROW, WHOLE, on, under


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("is_pooled", [True, False])
def test_the_planner_is_offered_only_what_suits_each_table(device, is_pooled):
    job = Job((PLAIN[0], ROW, PLAIN[2], WHOLE), is_pooled=is_pooled)
    sharder = jobs.sharder_of(job)

    def offers(collection):
        found = collections.defaultdict(set)
        for each in EmbeddingEnumerator(Topology(2, device), 8).enumerate(collection, [sharder]):
            found[each.name].add((each.sharding_type, each.compute_kernel))
        return found

    kinds = ["table_wise", "row_wise"] if device == "cuda" or not is_pooled else ["table_wise"]
    suitable = dict.fromkeys([ROW.name, WHOLE.name], {(kind, "fused") for kind in kinds})
    assert offers(keyed.collection_of(job, 64)) == offers(jobs.collection_of(job)) | suitable


def _refuse(job):
    for sharding in ("column", "replicated", "table_row", "unfused"):
        with pytest.raises(ArgumentError, match="'k_row': the plan is .* must be table_wise or"):
            keyed.shard(under(job, sharding))
    with pytest.raises(ArgumentError, match="a sharder from rowgrad.torchrec"):
        keyed.shard(job.but(is_stock=True))

    def shard(job, collection, sharder, plan):
        plan = ShardingPlan({"": plan})
        return DistributedModelParallel(collection, plan=plan, sharders=[sharder])

    sequences = job.but(is_pooled=False)
    collection = keyed.collection_of(sequences)
    sharder = jobs.sharder_of(sequences, use_index_dedup=True)
    with pytest.raises(ArgumentError, match="use_index_dedup is set"):
        shard(sequences, collection, sharder, jobs.plan_of(sequences, collection))

    collection = keyed.collection_of(job, ROW.rows)
    managed = shard(job, *jobs.with_collisions(job, collection), jobs.plan_of(job, collection))
    with pytest.raises(ArgumentError, match="cannot be behind managed collisions"):
        managed.eval()(jobs.features_of(job, jobs.own_bags(job, 0)))

    planned = DistributedModelParallel(keyed.collection_of(job), sharders=[jobs.sharder_of(job)])
    jobs.train(job, planned)
    assert planned.plan.plan[""][ROW.name].compute_kernel == "fused"


def test_what_would_be_wrong_is_refused_on_every_rank():
    on(Job((ROW,)), _refuse)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"eviction": "fifo"}, "eviction is 'fifo'"),
        ({"num_embeddings": 0}, "the capacity is 0"),
        ({"init_fn": torch.nn.init.zeros_}, "init_fn is set"),
        ({"weight_init_min": 0.0, "weight_init_max": 1.0}, "evenly about zero"),
        ({"weight_init_max": 1.0}, "evenly about zero"),
        ({}, "on the meta device"),
    ],
)
def test_bad_configs(fields, message):
    with pytest.raises(ArgumentError, match=message):
        given = {"num_embeddings": 8, "embedding_dim": 4, "name": "k"} | fields
        EmbeddingBagCollection([KeyedEmbeddingBagConfig(**given)])


# The hash


def test_the_hash_is_the_documented_one():
    def finalized(key):
        for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
            key = (key ^ key >> 33) * factor % 2**64
        return key >> 32

    for shards in (1, 2, 7, 4096):
        expected = [finalized(key % 2**64) * shards >> 32 for key in KEYS.tolist()]
        assert shard_of(KEYS, shards).tolist() == expected
    small = torch.arange(-50, 50)
    assert_equal(shard_of(small.int(), 7), shard_of(small, 7))


def test_no_pattern_of_keys_unbalances_the_ranks():
    counter = torch.arange(-(2**13), 2**13)
    for keys in [*(counter << bits | 1 for bits in range(1, 51, 7)), counter, counter * 1000]:
        for shards in (2, 3, 8):
            sizes = shard_of(keys, shards).bincount(minlength=shards)
            assert sizes.max() < 1.1 * len(keys) / shards


def test_a_shards_keys_lie_in_just_those_that_overlap_it():
    keys = torch.arange(4000)
    for shards, others in itertools.product(range(1, 8), repeat=2):
        own, theirs = shard_of(keys, shards), shard_of(keys, others)
        for shard in range(shards):
            assert theirs[own == shard].unique().tolist() == [*overlapping(shard, shards, others)]
