"""The training loops that people write around the table-batched module."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ranks
from plain_torch import (
    PlainTables,
    assert_same_tables,
    here,
    loss_of,
    make_batch,
    make_module,
)
from rowgrad import optim
from rowgrad.nn import TableBatchedEmbedding

pytestmark = pytest.mark.usefixtures("device")


class Model(torch.nn.Module):
    def __init__(self, tables):
        super().__init__()
        torch.manual_seed(1)
        self.tables, self.head = tables, torch.nn.Linear(17, 1)

    def forward(self, ids, offsets):
        # Without a matrix product, which the emulator lacks.
        scores = (self.tables(ids, offsets) * self.head.weight).sum(1) + self.head.bias
        return (scores.float() - 1).square().mean()


def train(model, kind, accumulate=1, clip=None, scale=False, schedule=False, zero="optimizer"):
    """Step 2 overflows if the loss is scaled. Returns what the loop saw."""
    optimizers = [
        kind(model.tables.parameters(), lr=0.2),
        torch.optim.SGD(model.head.parameters(), 0.05),
    ]
    scaler = torch.amp.GradScaler(here(), init_scale=1024, growth_interval=2, enabled=scale)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizers[0], 2, 0.5 if schedule else 1)
    seen = []
    for step in range(6):
        for part in range(accumulate):
            loss = model(*make_batch(10 * step + part)) / accumulate
            overflows = scale and step == 2 and part == 0
            scaler.scale(loss * torch.inf if overflows else loss).backward()
        if clip is not None:
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            seen.append(norm.nan_to_num(-1, -1).item())
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        for owner in [model] if zero == "model" else optimizers:
            owner.zero_grad(set_to_none=zero != "in place")
        seen.append(scaler.get_scale())
    return seen


@pytest.mark.parametrize(
    "loop",
    [
        {"accumulate": 3},
        {"accumulate": 70},
        {"clip": 0.5},
        {"clip": 1e6},
        {"scale": True},
        {"scale": True, "zero": "model"},
        {"scale": True, "zero": "in place"},
        {"schedule": True},
        {"accumulate": 2, "clip": 0.5, "scale": True, "schedule": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["SGD", "Adagrad"])
def test_a_deferred_loop_matches_the_same_loop_in_torch(name, loop):
    if here() != "cpu" and loop.get("accumulate") == 70 and name != "SGD":
        pytest.skip("one such run is enough for an emulated GPU")
    module = make_module()
    ours, theirs = Model(module), Model(PlainTables(module))
    seen = train(ours, getattr(optim, name), **loop)
    assert seen == pytest.approx(train(theirs, getattr(torch.optim, name), **loop), rel=1e-4)
    assert_same_tables(module, theirs.tables, atol=1e-4, rtol=1e-4)
    assert_close(ours.head.weight, theirs.head.weight, atol=1e-4, rtol=1e-4)
    assert module.weight.grad is None


def ten(**options):
    module = TableBatchedEmbedding({"t": (1, 1)}, **options)
    module.table("t").fill_(10)
    return module


def look_up(module, device=None):
    return module(torch.tensor([0], device=device), torch.tensor([0, 1], device=device)).sum()


def test_accumulated_gradients_make_one_step():
    module = ten()
    optimizer = optim.Adagrad(module.parameters(), lr=1, eps=0)
    for gradient in (3, 1):
        (gradient * look_up(module)).backward()
    optimizer.step()
    optimizer.step()  # the first took the gradient
    state = optimizer.state[module.weight]
    assert [module.weight.item(), state["sum"].item(), state["step"].item()] == [9, 16, 1]


def test_an_overflow_changes_no_weight_state_or_count():
    module = ten()
    optimizer = optim.Adam(module.parameters(), lr=2)
    scaler = torch.amp.GradScaler(here(), init_scale=1024)
    for gradient in (2, torch.inf):
        scaler.scale(gradient * look_up(module)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        state = optimizer.state[module.weight]
        seen = [module.weight.item(), state["exp_avg"].item(), state["step"].item()]
        assert seen == pytest.approx([8, 0.2, 1], rel=1e-4)
    assert scaler.get_scale() == 512


def test_clipping_between_backward_passes_scales_only_what_came_before():
    module = ten()
    optimizer = optim.SGD(module.parameters(), lr=1)
    (8 * look_up(module)).backward()
    torch.nn.utils.clip_grad_norm_(module.parameters(), 2)
    look_up(module).backward()
    optimizer.step()
    assert module.weight.item() == pytest.approx(7)


def test_max_gradient_clamps_each_element_before_the_sum():
    module = ten(optimizer=optim.SGD, lr=1, max_gradient=2)
    (5 * look_up(module) + look_up(module)).backward()
    assert module.weight.item() == 7


def test_ids_and_gradients_may_be_overwritten_before_the_step():
    module = TableBatchedEmbedding({"t": (3, 1)})
    module.table("t").zero_()
    optimizer = optim.SGD(module.parameters(), lr=1)
    ids, offsets = torch.zeros(1, dtype=torch.long), torch.tensor([0, 1])
    for row in (1, 2):
        module(ids.fill_(row), offsets).backward(torch.full((1, 1), float(row)))
    optimizer.step()
    module(ids, offsets).backward(gradient := torch.ones(1, 1))
    gradient.zero_()
    optimizer.step()
    assert module.table("t").flatten().tolist() == [0, -1, -3]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rate", [float, torch.tensor])
def test_a_scheduler_drives_the_modules_own_optimizer(rate):
    module = ten(optimizer=optim.SGD, lr=rate(1.0))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(module.optimizer, 0.5)
    for _ in range(3):
        look_up(module).backward()
        scheduler.step()
    assert module.weight.item() == 10 - 1.75


def test_a_scheduler_may_change_the_betas_at_every_step():
    module = ten()
    plain = torch.full((1,), 10.0, requires_grad=True)
    for optimizer, loss in [
        (optim.Adam(module.parameters()), lambda: look_up(module) ** 2),
        (torch.optim.Adam([plain]), lambda: plain.square().sum()),
    ]:
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=40)
        for _ in range(40):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
            scheduler.step()
    assert_close(module.weight, plain, atol=1e-4, rtol=0)


def test_only_a_whole_backward_pass_updates():
    module = ten(optimizer=optim.SGD, lr=1)
    ids, offsets, weights = (
        torch.tensor([0]),
        torch.tensor([0, 1]),
        torch.ones(1, requires_grad=True),
    )
    assert torch.autograd.grad(module(ids, offsets, weights).sum(), weights)[0] == 10
    with torch.no_grad():
        assert not look_up(module).requires_grad
    with torch.inference_mode():
        assert look_up(module) == 10

    failing = look_up(module)
    failing.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (failing + look_up(module)).backward()
    assert module.weight == 10
    look_up(module).backward()
    assert [module.weight, module.step] == [9, 1]
    assert not look_up(module.requires_grad_(False)).requires_grad


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("own", [False, True])
def test_activation_checkpointing_changes_nothing(reentrant, own):
    results = []
    for recompute in (False, True):
        module = make_module(**({"optimizer": optim.Adam} if own else {}))
        optimizer = optim.Adam(module.parameters())
        scale = torch.ones((), requires_grad=True)

        def part(scale, module=module):
            with scale.device:  # autograd's thread has no default device
                return scale * loss_of(module, 0)

        loss = checkpoint(part, scale, use_reentrant=reentrant) if recompute else part(scale)
        (loss + loss_of(module, 1)).backward()
        optimizer.step()
        results.append([module.weight, scale.grad])
    assert_close(*results)


def test_autocast_leaves_the_tables_in_their_dtype():
    module = make_module()
    ours, theirs = Model(module), Model(PlainTables(module))
    with torch.autocast(here(), torch.bfloat16):
        assert module(*make_batch(0)).dtype == torch.float32
        train(ours, optim.SGD)
        train(theirs, torch.optim.SGD)
    assert_same_tables(module, theirs.tables, atol=1e-2, rtol=1e-2)


def test_the_gradient_is_dense_again_once_the_optimizer_is_gone():
    module = ten()
    optimizer = optim.SGD(module.parameters())
    del optimizer
    gc.collect()
    look_up(module).backward()
    assert module.weight.grad == 1
    optim.SGD(module.parameters(), lr=1).step()
    assert module.weight == 9 and module.weight.grad is None


def test_distributed_data_parallel_takes_a_dense_gradient():
    with ranks.alone():
        module = ten()
        parallel = torch.nn.parallel.DistributedDataParallel(module)
        for _ in range(2):
            look_up(parallel).backward()
        assert module.weight.grad == 2


def test_backward_to_a_list_of_parameters_trains():
    module = ten(optimizer=optim.SGD, lr=1)
    look_up(module).backward(inputs=list(module.parameters()))
    assert module.weight == 9


def test_freezing_counts_until_backward_and_the_weight_alone_unfreezes():
    module = ten(optimizer=optim.SGD, lr=1)
    loss = look_up(module)
    module.requires_grad_(False)
    loss.backward()
    assert module.weight == 10
    module.weight.requires_grad_()
    look_up(module).backward()
    assert module.weight == 9


def test_a_zeroed_overflow_does_not_reach_the_weights():
    module = ten()
    optimizer = optim.SGD(module.parameters(), lr=1)
    (torch.inf * look_up(module)).backward()
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    assert module.weight == 10


def test_backward_from_several_threads_loses_nothing():
    module = ten(optimizer=optim.SGD, lr=1)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: look_up(module, module.weight.device).backward(), range(800)))
    assert module.weight == -790


def test_functional_call_differentiates_the_tensor_that_it_is_given():
    module, weight = ten(optimizer=optim.SGD), torch.ones(1, requires_grad=True)
    look_up(
        lambda *batch: torch.func.functional_call(module, {"weight": 3 * weight}, batch)
    ).backward()
    assert [weight.grad, module.weight] == [3, 10]


def test_what_a_step_would_get_wrong_is_refused():
    first, second = ten(), ten()
    optimizer = optim.SGD(first.parameters(), max_gradient=1)
    sum(look_up(first) for _ in range(65)).backward()
    with pytest.raises(ValueError, match="at most 64"):
        optimizer.step()
    optimizer.add_param_group({"params": [second.weight]})
    with pytest.raises(ValueError, match="gradient_norm"):
        optimizer.step()
    with pytest.raises(ValueError, match="share a weight"):
        ten(optimizer=optim.SGD).weight = (_other := ten(optimizer=optim.SGD)).weight


def test_an_optimizer_that_could_miss_loss_scaling_is_refused():
    with pytest.raises(ValueError, match="gradient_norm"):
        optim.SGD([(_module := ten()).weight])


def test_an_optimizer_takes_just_the_parameters_that_require_gradients():
    module = ten()
    optimizer = optim.SGD((p for p in module.parameters() if p.requires_grad), lr=1)
    look_up(module).backward()
    optimizer.step()
    assert module.weight == 9
