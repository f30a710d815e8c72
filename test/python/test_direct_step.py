"""Ordinary parameters on the CPU are stepped with no plan, to the bits that a plan gives."""

import copy

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import rowgrad
from plain_torch import OPTIMIZERS
from rowgrad import _core, optim

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
# Several chunks of rows and of elements, a row wider than a chunk, and a row for each element.
SHAPES = [(), (5,), (3, 1), (7, 3, 5), (700, 100), (2, 70_001), (70_001,), (0, 4)]


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def dense(parameter):
    return torch.randn_like(parameter)


def sparse(parameter):
    if parameter.dim() < 2 or len(parameter) == 0:
        return dense(parameter)
    rows = torch.randperm(len(parameter))[: len(parameter) * 3 // 4].sort().values
    values = dense(parameter)[rows]
    return torch.sparse_coo_tensor(rows[None], values, parameter.shape, check_invariants=True)


def trained(kind, parameters, gradient_of=dense, **settings):
    """Every byte of the parameters and of the state, after two steps."""
    torch.manual_seed(1)
    optimizer = kind(
        [{"params": parameters[:2], "lr": 0.5}, {"params": parameters[2:]}], **settings
    )
    for _ in range(2):
        for parameter in parameters:
            parameter.grad = gradient_of(parameter)
        optimizer.step()
    states = [each for state in optimizer.state.values() for each in state.values()]
    return [
        each.detach().flatten().view(torch.uint8).numpy().tobytes() for each in parameters + states
    ]


def with_plans(monkeypatch, *arguments, **settings):
    with monkeypatch.context() as patch:
        patch.setattr(optim.Optimizer, "_direct_group", lambda *_: None)
        return trained(*arguments, **settings)


@pytest.mark.parametrize("gradient_of", [dense, sparse])
@pytest.mark.parametrize(
    "settings", [{"seed": 3}, {"stochastic_rounding": False, "max_gradient": 0.5}]
)
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_it_has_the_bits_of_a_planned_step(monkeypatch, threads, kind, settings, gradient_of):
    start = [torch.randn(shape).to(dtype).requires_grad_() for shape in SHAPES for dtype in DTYPES]
    expected = with_plans(monkeypatch, kind, copy.deepcopy(start), gradient_of, **settings)
    monkeypatch.setattr(_core, "Reduction", None)
    assert trained(kind, start, gradient_of, **settings) == expected


def test_parameters_that_share_memory_are_stepped_in_turn(monkeypatch, threads):
    def stepped():
        torch.manual_seed(1)
        memory = torch.randn(600, 400)
        parts = [memory, memory[100:], memory.t(), memory[:500], memory]
        parameters = [torch.nn.Parameter(part) for part in parts]
        for parameter in parameters:
            parameter.grad = dense(parameter)
        optim.LAMB(parameters, lr=0.1).step()
        return memory

    direct = stepped()
    monkeypatch.setattr(optim.Optimizer, "_direct_group", lambda *_: None)
    assert torch.equal(direct, stepped())


@pytest.mark.parametrize("rows", [[2, 0], [1, 1], []])
def test_sparse_rows_that_are_not_coalesced_are_summed(rows):
    weight = torch.zeros(3, 2, requires_grad=True)
    indices = torch.tensor([rows], dtype=torch.int64)
    weight.grad = torch.sparse_coo_tensor(
        indices, torch.ones(len(rows), 2), (3, 2), check_invariants=True
    )
    optimizer = optim.Adagrad([weight], lr=1)
    optimizer.step()
    assert torch.equal(optimizer.state[weight]["sum"], weight.grad.to_dense().square())
    assert optimizer.state[weight]["step"] == 1


@pytest.mark.parametrize("row", [-1, 3])
def test_a_sparse_row_outside_the_parameter_moves_nothing(row):
    good, bad = (torch.zeros(3, 2, requires_grad=True) for _ in range(2))
    good.grad = torch.ones(3, 2)
    bad.grad = torch.sparse_coo_tensor([[row]], torch.ones(1, 2), (3, 2), check_invariants=False)
    with pytest.raises(rowgrad.IdError, match="parameter 1"):
        optim.SGD([good, bad]).step()
    assert not good.any() and not bad.any()


def test_a_parameter_may_change_its_shape_and_dtype_between_steps():
    weight = torch.zeros(2, 3, requires_grad=True)
    optimizer = optim.SGD([weight], lr=1)
    for shape, dtype in [
        ((2, 3), torch.float32),
        ((9, 3), torch.float32),
        ((9, 3), torch.bfloat16),
    ]:
        weight.grad, weight.data = None, torch.zeros(shape, dtype=dtype)
        weight.grad = torch.ones_like(weight)
        optimizer.step()
        assert torch.equal(weight, -torch.ones_like(weight))


def test_autograd_knows_that_the_parameter_has_changed():
    weight = torch.ones(3, requires_grad=True)
    weight.grad, loss = torch.ones(3), weight.square().sum()
    optim.SGD([weight]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("where", ["before", "after", "before every optimizer"])
def test_a_hook_on_the_step_is_called_once(where):
    optimizer, calls = optim.SGD([torch.ones(1, requires_grad=True)]), []
    register = {
        "before": optimizer.register_step_pre_hook,
        "after": optimizer.register_step_post_hook,
        "before every optimizer": register_optimizer_step_pre_hook,
    }[where]
    with register(lambda *_: calls.append(where)):
        optimizer.step()
    optimizer.step()
    assert calls == [where]


def test_a_profiler_sees_the_step_and_zero_grad():
    weight = torch.ones(1, requires_grad=True)
    optimizer = optim.Adam([weight])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
        optimizer.zero_grad()
    names = {event.name for event in profile.events()}
    assert {"Optimizer.step#Adam.step", "Optimizer.zero_grad#Adam.zero_grad"} <= names
