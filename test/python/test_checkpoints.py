"""Saving, copying and moving the table-batched module and the optimizers."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

from plain_torch import FEATURES, TABLES, here, make_batch, make_module
from round_trips import through_a_file, through_a_pickle
from rowgrad import optim
from rowgrad.nn import TableBatchedEmbedding

pytestmark = pytest.mark.usefixtures("device")
FUSED = {"optimizer": optim.Adam, "lr": 0.01, "seed": 7, "dtype": torch.float16}


def train(module, steps, optimizer=None):
    for step in steps:
        module(*make_batch(step)).float().square().sum().backward()
        if optimizer is not None:
            optimizer.step()
    return module


def assert_same_state(actual, expected):
    assert_close(dict(actual.state_dict()), dict(expected.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("route", ["copy", "assign", "to_empty"])
def test_a_resumed_fused_run_has_the_bits_of_an_unbroken_one(route):
    saved = through_a_file(train(make_module(**FUSED), range(3)).state_dict())
    device = here() if route == "copy" else "meta"
    module = make_module(1, **{**FUSED, "seed": 0, "lr": 5}, device=device)
    if route == "to_empty":
        module.to_empty(device=here())
    module.load_state_dict(saved, assign=route == "assign")
    assert_same_state(train(module, range(3, 5)), train(make_module(**FUSED), range(5)))


def test_the_seed_decides_the_rounding():
    first, second = (train(make_module(**{**FUSED, "seed": seed}), range(2)) for seed in (1, 2))
    assert not torch.equal(first.weight, second.weight)


@pytest.mark.parametrize("kind", [optim.Adam, optim.RowwiseAdagrad, optim.PartialRowwiseLAMB])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_resumed_optimizer_has_the_bits_of_an_unbroken_one(kind, sparse):
    def start(seed):
        torch.manual_seed(seed)
        bags = torch.nn.EmbeddingBag(30, 8, sparse=True, include_last_offset=True, mode="sum")
        module = (bags if sparse else make_module(seed)).half()
        return module, kind(module.parameters(), lr=0.01, seed=seed)

    def run(module, optimizer, steps):
        for step in steps:
            optimizer.zero_grad()
            train(module, [step], optimizer)
        return module, optimizer

    unbroken, _ = run(*start(3), range(5))
    saved = through_a_file([each.state_dict() for each in run(*start(3), range(3))])
    resumed = start(4)
    for each, state in zip(resumed, saved, strict=True):
        each.load_state_dict(state)
    assert_same_state(run(*resumed, range(3, 5))[0], unbroken)


def test_the_modules_own_optimizer_loads_into_its_buffers():
    trained, module = train(make_module(**FUSED), range(3)), make_module(**FUSED)
    module.optimizer.load_state_dict(through_a_file(trained.optimizer.state_dict()))
    module.weight.detach().copy_(trained.weight)
    assert_same_state(train(module, [3]), train(trained, [3]))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_a_pickle])
@pytest.mark.parametrize("own", [False, True])
def test_a_copy_trains_alike_and_apart(duplicate, own):
    module = make_module(**(FUSED if own else {}))
    optimizer = None if own else optim.Adam(module.parameters())
    train(module, range(2), optimizer)
    copied_optimizer, copied = duplicate((optimizer, module))
    train(copied, range(2, 4), copied_optimizer)
    assert not torch.equal(copied.weight, module.weight)
    assert_same_state(train(module, range(2, 4), optimizer), copied)
    assert copied.weight.grad is None


def test_a_cast_leaves_the_state_in_float32():
    module = train(make_module(optimizer=optim.Adam), range(2))
    state = module.exp_avg_sq.clone()
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        assert module.to(dtype)(*make_batch(0)).dtype == dtype
        assert torch.equal(module.exp_avg_sq, state)
    assert train(module.half(), [2]).step == 3
    with pytest.raises(RuntimeError, match="'user'.*float64"):
        module.double()(*make_batch(0))


def test_the_meta_device_gives_shapes_and_takes_no_memory():
    with torch.device("meta"):
        module = TableBatchedEmbedding({"huge": (2**33, 128)}, optimizer=optim.Adam)
        output = module(torch.zeros(9, dtype=torch.long), torch.zeros(4, dtype=torch.long))
    assert output.shape == (3, 128) and output.is_meta
    output.sum().backward()

    module = make_module(**FUSED, device="meta").to_empty(device=here())
    torch.manual_seed(0)
    module.reset_parameters()
    assert_same_state(train(module, range(2)), train(make_module(**FUSED), range(2)))


def test_a_checkpoint_that_does_not_fit_is_refused_whole():
    module = make_module(**FUSED)
    renamed = TableBatchedEmbedding(dict(zip("abc", TABLES.values(), strict=True)), **FUSED)
    newer = {**make_module(1, **FUSED).state_dict(), "format": torch.tensor([2, 0])}
    for state, words in [(renamed.state_dict(), "differ in name"), (newer, "format 2")]:
        with pytest.raises(ValueError, match=words):
            module.load_state_dict(state)
    assert_same_state(module, make_module(**FUSED))

    other = make_module(**{**FUSED, "optimizer": optim.PartialRowwiseAdam})
    with pytest.raises(ValueError, match="saved state of tables 'user'"):
        module.optimizer.load_state_dict(other.optimizer.state_dict())
    with pytest.raises(ValueError, match="format None"):
        module.optimizer.load_state_dict(torch.optim.Adam([module.weight]).state_dict())


def test_a_fused_checkpoint_gives_its_weights_to_a_module_for_serving():
    trained = train(make_module(**FUSED), range(2))
    served = TableBatchedEmbedding(TABLES, FEATURES)
    assert served.load_state_dict(trained.state_dict(), strict=False).missing_keys == []
    assert torch.equal(served.weight, trained.weight.float())


@pytest.mark.parametrize("name", ["Combined", "Home", "Homes", "Room", "Slots"])
def test_a_pickle_finds_a_class_that_has_moved(name):
    assert pickle.loads(f"crowgrad._{name.lower()}\n{name}\n.".encode()).__name__ == name
