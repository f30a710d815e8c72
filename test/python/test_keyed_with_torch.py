"""Keyed tables under checkpointing, hooks and compilers, and the uses that they refuse."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import ranks
from keyed_oracle import ADAGRAD, WIDTH, bag, exactly, keyed, listed, loss_of
from rowgrad import ArgumentError, CapacityError, nn, optim
from rowgrad.nn import TableBatchedEmbedding


def saves_all(*_, **__):
    return CheckpointPolicy.MUST_SAVE


REENTRANT, OTHER = (partial(checkpoint, use_reentrant=each) for each in (True, False))
WRAPPERS = {
    "reentrant": REENTRANT,
    "other": OTHER,
    "selective": partial(
        OTHER, context_fn=partial(create_selective_checkpoint_contexts, saves_all)
    ),
    "reentrant twice": lambda function, x: REENTRANT(partial(REENTRANT, function), x),
    "other twice": lambda function, x: OTHER(partial(OTHER, function), x),
    "reentrant in other": lambda function, x: OTHER(partial(REENTRANT, function), x),
    "other in reentrant": lambda function, x: REENTRANT(partial(OTHER, function), x),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("eviction", [None, "lfu"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_checkpoint_gives_the_bits_of_the_plain_run(wrapper, eviction):
    def run(wrap):
        module = keyed(3 if eviction else 1, eviction, 2, optimizer=ADAGRAD)
        x = torch.ones(WIDTH, requires_grad=True)
        for key in range(0, 12, 3):
            # The second lookup admits a key that the first must still leave out.
            def layer(x, key=key):
                return (x + bag(module, key, key + 1, key + 1) * x + bag(module, key)).sin()

            loss = (wrap(layer, x) * bag(module, key + 2, key + 2)).sum()
            loss.backward()
        with torch.no_grad():
            wrap(partial(layer, key=99), x)
        return module.state_dict(), x.grad

    exactly(run(WRAPPERS[wrapper]), run(lambda function, x: function(x)))


@pytest.mark.parametrize("wrap", [REENTRANT, OTHER])
def test_a_checkpoint_holds_its_rows_until_its_last_backward_pass(wrap):
    module, x = keyed(1, "lru", optimizer=ADAGRAD), torch.ones(1, requires_grad=True)
    loss = wrap(lambda x: x * loss_of(module, 1), x)
    for retains in (True, False):
        with pytest.raises(CapacityError):
            bag(module, 2)
        loss.backward(retain_graph=retains)
    bag(module, 2)
    assert module.statistics("k")["misses"] == 2 and module.statistics("k")["hits"] == 0


def test_a_gradient_from_autograd_grad_holds_its_rows_while_it_lives():
    module = keyed(2, "lru")
    (gradient,) = torch.autograd.grad(loss_of(module, 1) + loss_of(module, 2), module.weight)
    with pytest.raises(CapacityError):
        bag(module, 3)
    del gradient
    bag(module, 3, 4)
    assert listed(module) == [3, 4]


@pytest.mark.parametrize("wrap", [REENTRANT, OTHER])
def test_a_checkpoint_that_recomputes_with_other_keys_is_refused(wrap):
    module, keys = keyed(optimizer=ADAGRAD), iter([1, 2])
    loss = wrap(lambda x: x * loss_of(module, next(keys)), torch.ones(1, requires_grad=True))
    with pytest.raises(ArgumentError, match="recomputed other lookups"):
        loss.backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("wrap", [REENTRANT, OTHER])
def test_a_lookup_with_no_gradient_in_a_checkpoint_inserts_nothing_or_raises(wrap, mode):
    def layer(x):
        with mode():
            target = bag(module, 2)
        return (x * bag(module, 1) - target.clone()).square().sum()

    module = keyed(optimizer=ADAGRAD)
    loss = wrap(layer, torch.ones(WIDTH, requires_grad=True))
    if wrap is REENTRANT and mode is torch.no_grad:
        with pytest.raises(ArgumentError, match="hides no_grad"):
            loss.backward()
    else:
        loss.backward()
        assert listed(module) == [1]


def test_a_hook_and_autograd_grad_get_a_dense_gradient_after_growth():
    module, seen = keyed(1), []
    module.weight.register_hook(seen.append)
    for count in (1, 5):
        loss = loss_of(module, *range(count))
        (gradient,) = torch.autograd.grad(loss, module.weight, retain_graph=True)
        loss.backward()
        exactly(seen[-1], gradient)
        assert gradient.count_nonzero() == count * WIDTH
    dropped = [loss_of(module, 1), loss_of(module, *range(20))]
    dropped.clear()
    loss_of(module, 1).backward()
    with pytest.raises(ArgumentError, match="grown while a graph was alive"):
        (loss_of(module, 1) + loss_of(module, *range(50))).backward()


def test_a_compiled_model_trains_the_same():
    def run(wrap):
        module = keyed(1, admit_after=2, optimizer=ADAGRAD)
        loss = wrap(lambda ids: (module({"k": ids + 1})["k"] - 1).square().sum())
        for count in (2, 4, 8):
            loss(torch.arange(count)).backward()
        return module.state_dict()

    exactly(run(partial(torch.compile, backend="aot_eager")), run(lambda function: function))


def test_a_profiler_changes_nothing():
    module, right = (keyed(1, optimizer=ADAGRAD) for _ in range(2))
    with torch.autograd.profiler.profile():
        loss_of(module, 1, 2).backward()
    loss_of(right, 1, 2).backward()
    exactly(module.state_dict(), right.state_dict())


BATCH = torch.tensor([1, 2]), torch.tensor([0, 2])


def tie(module):
    keyed().weight = module.weight


def step_with(kind, module):
    loss_of(module, 1).backward()
    kind(module.parameters()).step()


def during_backward(module):
    loss = torch.ones((), requires_grad=True) * 2
    loss.register_hook(torch.enable_grad()(lambda _: loss_of(module, 1)))
    loss.backward()


def under(wrapper, module):
    with ranks.alone():
        wrapper(module)


def shard(module):
    from torch.distributed.fsdp import fully_shard

    fully_shard(module, mesh=torch.distributed.init_device_mesh("cpu", (1,)))


def with_two_optimizers(_):
    module = keyed(1, "lru")
    first, second = (ADAGRAD(module.parameters()) for _ in range(2))
    for key, optimizer in enumerate((first, second, first)):
        loss_of(module, key).backward()
        optimizer.step()


class Momentum(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        weight = self.param_groups[0]["params"][0]
        self.state[weight]["momentum"] = weight.grad.clone()


REFUSED = [
    (lambda m: torch.export.export(m, BATCH), "to_torch"),
    (lambda m: torch.jit.trace(m, BATCH), "to_torch"),
    (lambda m: torch.fx.experimental.proxy_tensor.make_fx(m)(*BATCH), "to_torch"),
    (lambda m: torch.vmap(m)(*(each[None] for each in BATCH)), "transforms"),
    (lambda m: torch.func.functional_call(m, {"weight": m.weight * 2}, BATCH), "substitute"),
    (lambda m: m.share_memory()(*BATCH), "shared memory"),
    (lambda m: m([1], BATCH[1]), "take a list"),
    (tie, "cannot share"),
    (partial(under, torch.nn.parallel.DistributedDataParallel), "rowgrad.torchrec"),
    (partial(under, shard), "FSDP"),
    (during_backward, "during a backward pass"),
    (with_two_optimizers, "another optimizer"),
    (partial(step_with, torch.optim.Adam), "Adam's state"),
    (partial(step_with, partial(torch.optim.SGD, momentum=0.9)), "SGD's state"),
    (partial(step_with, Momentum), "Momentum's state"),
    (lambda m: m.table("k"), "is keyed"),
    (lambda m: m.trainable_table("k"), "is keyed"),
    (lambda m: m.optimizer_state("k"), "is keyed"),
    (lambda m: nn.warm_start(m, m.state_dict()), "any capacity"),
    (lambda m: m.changes("k", 5), "mark"),
    (lambda _: TableBatchedEmbedding({"p": (2, 2)}).keys("p"), "not a KeyedTable"),
    (lambda _: keyed(0), "capacity is 0"),
    (lambda _: keyed(4, "fifo"), "'fifo'"),
    (lambda _: keyed(4, None, 0), "admit_after is 0"),
    (lambda _: keyed(seed=-1), "seed is -1"),
    (lambda _: keyed(initial_bound=-1), "initial_bound is -1"),
]


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
@pytest.mark.parametrize(("action", "message"), REFUSED)
def test_it_refuses(action, message):
    with pytest.raises(ArgumentError, match=message):
        action(keyed())


def test_a_full_graph_is_refused_by_name():
    with pytest.raises(Exception, match="look_up_keys_outside_graphs"):
        torch.compile(keyed(), fullgraph=True, backend="eager")(*BATCH)


def test_combined_steps_it_beside_an_optimizer_of_torchs():
    right, model = (
        keyed(1, optimizer=ADAGRAD),
        torch.nn.ModuleList([keyed(1), torch.nn.Linear(1, 1)]),
    )
    optimizer = optim.Combined(model, ADAGRAD, torch.optim.Adam)
    for count in (1, 3, 6):
        loss_of(right, *range(count)).backward()
        loss_of(model[0], *range(count)).backward()
        optimizer.step()
        saved = optimizer.state_dict()
        model.load_state_dict(model.state_dict())
        optimizer.load_state_dict(saved)
    exactly(model[0].rows("k", range(6)), right.rows("k", range(6)))
