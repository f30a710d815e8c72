"""Fused tables under DistributedDataParallel, on real processes, against one process."""

import contextlib
import copy
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.distributed._composable import replicate
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ranks
from meshes import watch
from round_trips import through_a_pickle
from rowgrad import ArgumentError, nn, optim

FEATURES = ["a", ("b", "mean"), ("a", "max")]


class Model(torch.nn.Module):
    """`how` varies what a rank does with the tables."""

    def __init__(self, rows=9, **options):
        super().__init__()
        self.tables = nn.TableBatchedEmbedding(
            {"a": (rows, 4), "b": (rows, 3)}, FEATURES, **options
        )
        self.top = torch.nn.Linear(11, 2)

    def look_up(self, grid):
        ids = grid.transpose(0, 1).flatten()
        return self.tables(ids, torch.arange(0, len(ids) + 1, 2)).float()

    def forward(self, grid, how="plain"):
        if how == "unused":
            rows = torch.ones(len(grid), 11)
        elif how == "reentrant":
            start = torch.zeros(1, requires_grad=True)
            twice = [
                checkpoint(lambda x: x + self.look_up(grid), start, use_reentrant=True)
                for _ in range(2)
            ]
            rows = twice[0] * twice[1]
        else:
            rows = sum(self.look_up(grid.roll(i)) for i in range(70 if how == "often" else 1))
        penalty = self.tables.weight[:8].square().sum() if how == "penalty" else 0
        return {"loss": self.top(rows).square().sum() / (70 if how == "often" else 1) + penalty}


def grids(step):
    """Each rank's batch. They differ in size, and some are empty."""
    generator = torch.Generator().manual_seed(step)
    sizes = [(3 + step + 2 * rank) % 5 for rank in range(dist.get_world_size())]
    return [torch.randint(9, (size, 3, 2), generator=generator) for size in sizes]


def require_equal_replicas(*owners):
    for owner in owners:
        state = owner.state_dict()
        for tensor in torch.utils._pytree.tree_leaves(state.get("state", state)):
            everyones = [None] * dist.get_world_size()
            dist.all_gather_object(everyones, tensor.clone())
            assert all(torch.equal(each, tensor) for each in everyones)


def synced(_):
    """The opposite of `DistributedDataParallel.no_sync`."""
    return contextlib.nullcontext()


def train_beside(wrap, when="after", hows=("plain",), passes=(synced,), steps=3):
    """One process takes every rank's batch, with an optimizer outside the module.

    The ranks' optimizer is made "inside" the module, or outside it "before" or "after" wrapping.
    The ranks take the values of `hows` in rotation. A step has a backward pass under each context
    of `passes`.
    """
    rank, size = dist.get_rank(), dist.get_world_size()
    settings = {"lr": 0.05, "eps": 1e-3}
    model = Model()
    own = {"optimizer": optim.Adam, **settings} if when == "inside" else {}
    ours = Model(**own)
    if rank == 0:  # DDP gives the others its weights
        ours.load_state_dict(model.state_dict(), strict=False)
    reference = optim.Adam(model.parameters(), **settings)
    optimizer = optim.Adam(ours.parameters(), **settings) if when != "after" else None
    parallel = wrap(ours)
    optimizer = optimizer or optim.Adam(ours.parameters(), **settings)
    for step in range(steps):
        for number, context in enumerate(passes):
            batches = grids(7 * step + number)
            for other, grid in enumerate(batches):
                (model(grid, hows[other % len(hows)])["loss"] / size).backward()
            with context(parallel):
                parallel(batches[rank], hows[rank % len(hows)])["loss"].backward()
        for trained, each in ((model, reference), (ours, optimizer)):
            if when != "inside":
                torch.nn.utils.clip_grad_norm_(trained.parameters(), 0.5)
            each.step()
            each.zero_grad()
    require_equal_replicas(ours, optimizer)
    assert_close([*ours.parameters()], [*model.parameters()])
    return ours, parallel


def check_training(*arguments, **options):
    train_beside(*arguments, **options)  # its results cannot be pickled


def lenient(model):
    return DistributedDataParallel(model, find_unused_parameters=True)


def static(model):
    return DistributedDataParallel(model, static_graph=True, gradient_as_bucket_view=True)


def compiled(model):
    return torch.compile(DistributedDataParallel(model), backend="aot_eager", dynamic=True)


def compiled_inside(model):
    model.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    return DistributedDataParallel(model)


@pytest.mark.parametrize("when", ["inside", "before", "after"])
@pytest.mark.parametrize("wrap", [DistributedDataParallel, lenient, static, replicate])
def test_training_is_that_of_one_process(wrap, when):
    ranks.run(2, check_training, wrap, when)


@pytest.mark.parametrize("wrap, when", [(compiled, "after"), (compiled_inside, "inside")])
def test_compiled_training(wrap, when):
    ranks.run(2, check_training, wrap, when, steps=2)  # each step's shape costs a compile


def test_four_ranks():
    ranks.run(4, check_training, lenient, "inside", ("plain", "unused", "often"))


@pytest.mark.parametrize("when", ["inside", "after"])
@pytest.mark.parametrize(
    "wrap, hows",
    [
        (lenient, ("plain", "unused")),
        (lenient, ("penalty", "unused")),
        (DistributedDataParallel, ("plain", "penalty")),
        (DistributedDataParallel, ("often", "plain")),
        (static, ("reentrant",)),
    ],
)
def test_ranks_may_use_the_tables_differently(wrap, hows, when):
    ranks.run(2, check_training, wrap, when, hows)


@pytest.mark.parametrize(
    "when, hows, passes",
    [
        ("inside", ("plain",), (DistributedDataParallel.no_sync,) * 2 + (synced,)),
        ("after", ("plain",), (DistributedDataParallel.no_sync, synced) * 2),
        ("after", ("often", "plain"), (synced, DistributedDataParallel.no_sync, synced)),
        ("after", ("plain", "penalty"), (synced, DistributedDataParallel.no_sync, synced)),
    ],
)
def test_accumulation(when, hows, passes):
    ranks.run(2, check_training, DistributedDataParallel, when, hows, passes)


def traffic(rows, passes):
    model = Model(rows, optimizer=optim.Adam) if passes == 1 else Model(rows)
    parallel, optimizer = DistributedDataParallel(model), optim.SGD(model.parameters())
    for _ in range(3):  # DDP rebuilds its buckets in the second step
        optimizer.zero_grad()
        for _ in range(passes):
            with watch() as seen:
                parallel(grids(0)[0])["loss"].backward()
    with parallel.no_sync(), watch() as held:
        parallel(grids(0)[0])["loss"].backward()
    assert not held.collectives
    return sum(count for _, count in seen.collectives)


def test_the_traffic_follows_the_batch():
    small, large, twice, often = (
        ranks.run(2, traffic, *each)[0] for each in ((9, 1), (90_000, 1), (9, 2), (90_000, 5))
    )
    # A module's own optimizer also sends its rate and its count of steps.
    assert 0 < twice == often <= small == large < 2100


def round_alike(seed_step):
    seed = seed_step * dist.get_rank()
    model = Model(optimizer=optim.RowwiseAdagrad, seed=seed, dtype=torch.bfloat16)
    parallel = DistributedDataParallel(model)
    before = model.tables.weight.detach().clone()
    refusal = pytest.raises(ArgumentError, match="seed is 0 on rank 0 and 1 on rank 1")
    with refusal if seed_step else contextlib.nullcontext():
        for step in range(3):
            parallel(grids(step)[dist.get_rank()])["loss"].backward()
        require_equal_replicas(model)
    assert torch.equal(before, model.tables.weight) == bool(seed_step)


@pytest.mark.parametrize("seed_step", [0, 1])
def test_replicas_round_alike_or_not_at_all(seed_step):
    ranks.run(2, round_alike, seed_step)


def overflow_on_one_rank():
    model = Model()
    parallel, optimizer = DistributedDataParallel(model), optim.SGD(model.tables.parameters())
    before, scaler = model.tables.weight.detach().clone(), torch.amp.GradScaler("cpu")
    for factor in (torch.inf if dist.get_rank() else 1, 1):
        assert torch.equal(before, model.tables.weight)
        model.zero_grad()
        scaler.scale(parallel(grids(0)[0])["loss"] * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert not torch.equal(before, model.tables.weight)
    require_equal_replicas(model.tables)


def test_an_overflow_on_one_rank_skips_the_step_on_all():
    ranks.run(2, overflow_on_one_rank)


def change_optimizers():
    model = Model()
    ours = copy.deepcopy(model)
    parallel = DistributedDataParallel(ours)
    for step, kind in enumerate((torch.optim.SGD, optim.SGD, optim.SGD, torch.optim.SGD)):
        losses = [sum(model(grid)["loss"] for grid in grids(step)) / 2]
        losses.append(parallel(grids(step)[dist.get_rank()])["loss"])
        optimizers = [kind(each.parameters(), lr=0.01) for each in (model, ours)]
        for loss, optimizer in zip(losses, optimizers, strict=True):
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        require_equal_replicas(ours)
        assert_close([*ours.parameters()], [*model.parameters()])


def test_the_optimizer_may_change_even_after_a_forward_pass():
    ranks.run(2, change_optimizers)


def copied(model):
    parallel = DistributedDataParallel(model)
    parallel(grids(0)[dist.get_rank()])["loss"].backward()
    return [copy.deepcopy(parallel), through_a_pickle(parallel)]


def train_copies():
    for parallel in copied(Model(optimizer=optim.Adam)):
        parallel(grids(1)[dist.get_rank()])["loss"].backward()
        assert parallel.module.tables.step == 2
        require_equal_replicas(parallel.module.tables)


def test_a_copy_of_the_wrapper_still_exchanges():
    ranks.run(2, train_copies)


def hook_and_then_unwrap():
    calls = []

    def count(group, bucket):
        calls.append(bucket.buffer().numel())
        return allreduce_hook(group, bucket)

    def hooked(model):
        parallel = DistributedDataParallel(model)
        parallel.register_comm_hook(None, count)
        return parallel

    ours, parallel = train_beside(hooked, "inside")
    assert calls == [11 * 2 + 2 + 1] * 3
    kept = parallel(grids(0)[0])["loss"]
    gone = weakref.ref(parallel)
    del parallel
    gc.collect()
    assert gone() is None
    if dist.get_rank() == 0:
        ours(grids(0)[0])["loss"].backward()
        assert ours.tables.step == 4 and kept.grad_fn is not None


def test_communication_hooks_stay_and_an_unwrapped_model_trains_alone():
    ranks.run(2, hook_and_then_unwrap)


def thaw_a_layer():
    model = Model(optimizer=optim.SGD)
    parallel, optimizer = lenient(model), torch.optim.SGD(model.top.parameters(), lr=0.1)
    for step in range(3):
        model.top.requires_grad_(step > 0)
        parallel(grids(step)[dist.get_rank()])["loss"].backward()
        assert (model.top.weight.grad is not None) == (step > 0)
        optimizer.step()
        optimizer.zero_grad()
    require_equal_replicas(model)


def test_a_layer_that_was_frozen_after_wrapping_is_still_averaged():
    ranks.run(2, thaw_a_layer)


def load_on_one_rank(name):
    model = Model(optimizer=optim.Adam, lr=0.5)
    parallel, before = DistributedDataParallel(model), model.tables.weight.detach().clone()
    state = model.state_dict()
    if dist.get_rank() == 0:
        model.load_state_dict(state | {f"tables.{name}": state[f"tables.{name}"] + 1})
    with pytest.raises(ArgumentError, match=f"{name} is 1.* on rank 0 and 0.* on rank 1"):
        parallel(grids(0)[0])["loss"].backward()
    assert torch.equal(model.tables.weight, before)


@pytest.mark.parametrize("name", ["lr", "step"])
def test_a_checkpoint_that_one_rank_has_loaded_is_noticed(name):
    ranks.run(2, load_on_one_rank, name)


class Manual(Model):
    """As under Lightning's manual optimization."""

    def forward(self, grid, context):
        with context:
            self.look_up(grid).sum().backward()


def count_steps():
    tables = nn.TableBatchedEmbedding({"a": (3, 1), "b": (3, 1)}, optimizer=optim.SGD)
    parallel, batch = DistributedDataParallel(tables), dict.fromkeys("ab", torch.tensor([1]))
    parallel(batch)  # and no backward pass
    with parallel.no_sync():
        parallel(batch).pooled.sum().backward()
    counts = [int(tables.step)]
    first = parallel(batch).pooled
    with parallel.no_sync():
        (first + parallel(batch).pooled).sum().backward()
    counts.append(int(tables.step))

    parallel = DistributedDataParallel(model := Manual(optimizer=optim.SGD))
    for context in (parallel.no_sync(), synced(parallel)):
        parallel(grids(0)[0], context)
        counts.append(int(model.tables.step))
    return counts


def test_only_a_pass_from_outside_no_sync_takes_a_step():
    assert ranks.run(2, count_steps) == [[0, 1, 0, 1]] * 2


def send_sizes(sizes):
    tables = nn.TableBatchedEmbedding({"a": (3, 1)}, ["a", "a"], optimizer=optim.SGD, lr=1)
    tables.table("a").zero_()
    parallel, ids = DistributedDataParallel(tables), torch.tensor([dist.get_rank(), 2, 2])
    parallel(ids, torch.arange(4), None, sizes).sum().backward()
    return tables.table("a")[:, 0].tolist()


def test_batch_sizes_may_be_numpys():
    sizes = pytest.importorskip("numpy").array([1, 2])
    assert ranks.run(2, send_sizes, sizes) == [[-0.5, -0.5, -2]] * 2


def step_too_early():
    model = Model()
    parallel, optimizer = DistributedDataParallel(model), optim.SGD(model.parameters())
    before, grid = copy.deepcopy(model.state_dict()), grids(0)[dist.get_rank()]
    with parallel.no_sync():
        parallel(grid)["loss"].backward()
    with pytest.raises(ArgumentError, match="'a', 'b'.* outside no_sync"):
        optimizer.step()
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    parallel(grid)["loss"].backward()
    optimizer.step()
    require_equal_replicas(model)
    with pytest.raises(ArgumentError, match="empty batches"), parallel.join():
        parallel(grid)


def test_what_would_drift_is_refused():
    ranks.run(2, step_too_early)


@pytest.fixture
def one_rank():
    with ranks.alone():
        yield


@pytest.mark.brief
@pytest.mark.parametrize("is_inside", [False, True])
def test_one_rank_has_the_bits_of_the_bare_module(one_rank, device, is_inside):
    own = {"optimizer": optim.Adam} if is_inside else {}
    bare = Model(**own, dtype=torch.float16).tables
    wrapped = DistributedDataParallel(copy.deepcopy(bare))
    optimizers = [optim.Adam(each.parameters()) for each in (bare, wrapped)]
    before = bare.weight.detach().clone()
    for _ in range(2):
        ids, gradient = torch.randint(9, (12,)), torch.randn(2, 11).half()
        for module, optimizer in zip((bare, wrapped), optimizers, strict=True):
            module(ids, torch.arange(0, 13, 2)).backward(gradient)
            optimizer.step()
    assert torch.equal(wrapped.module.weight, bare.weight) and not torch.equal(bare.weight, before)
