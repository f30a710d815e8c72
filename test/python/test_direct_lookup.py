"""An Embedding's short way to the kernels gives what the general way does, and knows when to."""

import copy
import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import rowgrad
from rowgrad._autograd import _lookup
from rowgrad.nn import Embedding, _direct

GRID = torch.arange(240).view(80, 3) % 7
IDS = {
    "scalar": GRID[1, 1],
    "none": GRID[:0],
    "distinct": GRID[0],
    "long runs": GRID % 2,
    "one run": GRID[:64, 0] % 1,
    "past one run": GRID[:66, 0] % 1,
    "padding alone": GRID[1, :1],
    "column": GRID[:, 1],
    "short column": GRID[:40, 1],
    "int32 column": GRID.int()[:40, 2],
    "repeated": GRID[1, :1].expand(5),
    "transposed": GRID.t(),
    "five dimensions": GRID.view(2, 2, 4, 5, 3),
}


def used(module):
    module(GRID)
    return module


def results(module, ids):
    """The gradient of the output has gaps, as after torch.cat."""
    module.weight.grad, output = None, module(ids)
    torch.manual_seed(1)
    slopes = torch.randn(*ids.shape, 9).to(output.dtype)
    slopes[..., 3] = -0.0
    output.backward(slopes[..., 2:7])
    gradient = module.weight.grad
    parts = [gradient.indices(), gradient.values()] if module.sparse else [gradient]
    return [output, *parts]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert all(map(torch.equal, map(torch.signbit, actual), map(torch.signbit, expected)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("name", IDS)
def test_it_has_the_bits_of_the_general_way(monkeypatch, name, sparse, dtype):
    module = Embedding(7, 5, padding_idx=3, sparse=sparse, dtype=dtype)
    with monkeypatch.context() as patch:
        patch.setattr(_direct, "look_up", lambda *_: None)
        expected = results(module, IDS[name])
    for general in ("lookup", "weight_gradient"):
        monkeypatch.setattr(_lookup, general, None)
    assert_same(results(module, IDS[name]), expected)


CHANGES = {
    "padding_idx": lambda module: setattr(module, "padding_idx", 1),
    "max_norm": lambda module: setattr(module, "max_norm", 0.5),
    "scale_grad_by_freq": lambda module: setattr(module, "scale_grad_by_freq", True),
    "sparse": lambda module: setattr(module, "sparse", True),
    "dtype": lambda module: module.half(),
    "rows": lambda module: setattr(module.weight, "data", torch.ones(9, 5)),
    "strides": lambda module: setattr(module.weight, "data", torch.arange(35.0).view(5, 7).t()),
    "sign": lambda module: setattr(
        module, "weight", torch.nn.Parameter(torch._neg_view(torch.ones(7, 5)))
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_a_used_module_takes_effect(name):
    fresh = Embedding(7, 5)
    module = used(copy.deepcopy(fresh))
    for each in (fresh, module):
        CHANGES[name](each)
    assert_same(results(module, GRID), results(fresh, GRID))


def test_a_few_lookups_keep_subnormals_where_torch_flushes_them():
    module, slopes = Embedding(7, 5), torch.full((3, 5), 2.0**-140)
    torch.set_flush_denormal(True)
    try:
        module(GRID[0] * 0).backward(slopes)
    finally:
        torch.set_flush_denormal(False)
    assert torch.equal(module.weight.grad[0], slopes.sum(0))


@pytest.mark.parametrize("count", [3, 80])
def test_a_bad_id_is_named_with_the_tables_latest_name(count):
    model = rowgrad.nn.convert(torch.nn.ModuleDict({"words": used(Embedding(7, 5))}))
    with pytest.raises(rowgrad.IdError, match="7.*'words'|'words'.*7"):
        model["words"](GRID[:count, 0] + 1)


def test_a_used_module_is_pickled_without_its_kernels():
    module = used(Embedding(7, 5))
    saved = pickle.dumps(module)
    assert b"_direct" not in saved
    assert_same(results(pickle.loads(saved), GRID), results(module, GRID))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_may_hold_a_modules_first_call(reentrant):
    module, scale = Embedding(7, 5), torch.ones(1, requires_grad=True)
    checkpoint(lambda by: module(GRID) * by, scale, use_reentrant=reentrant).sum().backward()
    assert torch.equal(module.weight.grad[:, 0], GRID.flatten().bincount().float())


def test_ids_that_change_before_backward_are_an_error():
    output = Embedding(7, 5)(ids := GRID.clone())
    ids.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_backward_may_be_batched_profiled_or_compiled(shape):
    module, ids = Embedding(7, 5), torch.randint(7, shape)
    expected = torch.zeros(7, 5).index_add(0, ids.flatten(), torch.ones(ids.numel(), 5))

    slopes = torch.ones(2, *shape, 5)
    (batched,) = torch.autograd.grad(module(ids), module.weight, slopes, is_grads_batched=True)
    assert torch.equal(batched, expected.expand(2, 7, 5))

    loss = module(ids).sum()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss.backward()
    assert "rowgrad::dense_gradient" in {event.name for event in profile.events()}

    loss = module(ids).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert torch.equal(module.weight.grad, 2 * expected)


CAPTURES = {
    "script": torch.jit.script,
    "trace": lambda module: torch.jit.trace(module, GRID),
    "fx": torch.fx.symbolic_trace,
    "export": lambda module: torch.export.export(module, (GRID,)).module(),
    "compile": lambda module: torch.compile(module, backend="eager", fullgraph=True),
}


@pytest.mark.parametrize("name", CAPTURES)
def test_a_used_module_can_be_captured(name):
    module, other = used(Embedding(7, 5)), 6 - GRID
    assert torch.equal(CAPTURES[name](module)(other), module.weight[other])
