"""Whatever a loop does between backward and the step, the result is plain torch's, or it raises."""

import functools

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.testing import assert_close

import ranks
import rowgrad
from deferred_gradients import loss_of, row, zeros
from plain_torch import PlainTables, assert_same_tables, make_batch, make_module
from round_trips import through_a_file
from rowgrad import optim

pytestmark = pytest.mark.usefixtures("device")


def gradients(parameters):
    return [each.grad for each in parameters if each.grad is not None]


def on_each(change):
    def handle(parameters):
        for each in gradients(parameters):
            change(each)

    return handle


def assigned(change):
    def handle(parameters):
        for each in parameters:
            if each.grad is not None:
                each.grad = change(each.grad)

    return handle


def assigned_data(parameters):
    for each in gradients(parameters):
        each.data = each.data.clamp(-0.1, 0.2)


def clipped_by_hand(parameters):
    norm = sum(each.pow(2).sum() for each in gradients(parameters)).sqrt()
    for each in gradients(parameters):
        each.data.div_(norm)
    return norm


def reassigned(parameters):
    halves = [None if each.grad is None else each.grad / 2 for each in parameters]
    for each, half in zip(parameters, halves, strict=True):
        each.grad = half
    for each in parameters:
        each.grad = None if each.grad is None else each.grad / 2


def joined(parameters):
    return torch.cat([each.detach().flatten() for each in gradients(parameters)])


# Each takes the parameters. Whatever it returns is compared with torch's too.
STAY_FUSED = {
    "clip": lambda p: clip_grad_norm_(p, 0.5),
    "clip, one at a time": lambda p: clip_grad_norm_(p, 0.5, foreach=False),
    "clip, in reverse": lambda p: clip_grad_norm_(p[::-1], 0.5),
    "clip by hand": clipped_by_hand,
    "joined norm": lambda p: joined(p).norm(),
    "divide": on_each(lambda g: g.div_(3)),
    "negate a view": on_each(lambda g: g.view(-1).neg_()),
    "foreach": lambda p: torch._foreach_mul_(gradients(p), 0.25) and None,
    "assign a multiple": assigned(lambda g: 0.5 * g),
    "assign every one": reassigned,
    "copy a multiple": on_each(lambda g: g.copy_(g / 4)),
    "change a clone": on_each(lambda g: g.clone().clamp_(0, 0)),
    "zero": on_each(torch.Tensor.zero_),
    "assign zeros": assigned(torch.zeros_like),
}
NEED_THE_ROWS = {
    "clip by value": lambda p: clip_grad_value_(p, 0.3),
    "clip by value, one at a time": lambda p: clip_grad_value_(p, 0.3, foreach=False),
    **{
        f"clip by norm {k}": functools.partial(clip_grad_norm_, max_norm=0.5, norm_type=k)
        for k in (1, 3, "inf")
    },
    "scale, clamp, clip": lambda p: [
        on_each(lambda g: g.mul_(2).clamp_(-1, 1))(p),
        clip_grad_norm_(p, 0.5),
    ],
    "sign": on_each(torch.Tensor.sign_),
    "nan_to_num": on_each(torch.Tensor.nan_to_num_),
    "mask": on_each(lambda g: g.masked_fill_(g.abs() < 0.5, 0)),
    "index by a mask": on_each(lambda g: g.__setitem__(g.abs() > 1, 0)),
    "multiply by a mask": on_each(lambda g: g.mul_(g.abs() < 1)),
    "select": on_each(lambda g: g.copy_(torch.where(g < 1, g, torch.zeros_like(g)))),
    "assign a clamp": assigned(lambda g: torch.where(g > 0, g, 0)),
    "assign data": assigned_data,
    "largest": lambda p: [joined(p).abs().max(), joined(p).min()],
    "sum": lambda p: sum(each.sum() for each in gradients(p)),
    "finite": lambda p: all(each.isfinite().all() for each in gradients(p)),
    "nonzero": lambda p: sum((each != 0).sum() for each in gradients(p)),
}
REFUSED = {
    "noise": on_each(lambda g: g.add_(torch.randn_like(g))),
    "shift": on_each(lambda g: g.add_(1)),
    "fill": on_each(lambda g: g.fill_(2)),
    "assign a number": assigned(lambda g: torch.ones_like(g)),
    "index": on_each(lambda g: g.index_fill_(0, torch.tensor([0]), 3)),
    "quantile": lambda p: joined(p).quantile(0.9),
    "cosine": lambda p: torch.cosine_similarity(p[1].grad, p[1].grad.sign(), 0),
    "fill in for None": lambda p: setattr(p[0], "grad", p[0].grad or torch.zeros_like(p[0])),
    "decay": lambda p: p[1].grad.add_(p[1].data, alpha=0.1),
    "step by hand": lambda p: p[1].data.add_(p[1].grad, alpha=-0.1),
    "step by assignment": lambda p: p[1].data - 0.1 * p[1].grad,
}


def after_backward(passes=2):
    """Ours and torch's: each with its parameters, among them a dense one, and its optimizer."""
    module, sides = make_module(), []
    for tables, kind in ((module, optim.SGD), (PlainTables(module), torch.optim.SGD)):
        torch.manual_seed(1)
        parameters = [*tables.parameters(), torch.nn.Parameter(torch.zeros(5, 17))]
        optimizer = kind(parameters, lr=1)
        for seed in range(passes):
            # Autograd gives the dense parameter the very memory of the tables' gradient.
            total = tables(*make_batch(seed))[None] + parameters[-1][None]
            (total * torch.randn(1, 5, 17)).sum().backward()
        sides.append((tables, parameters, optimizer))
    return sides


@pytest.mark.filterwarnings("error:.*weight.grad was read")
@pytest.mark.parametrize("name", [*STAY_FUSED, *NEED_THE_ROWS])
def test_it_gives_torchs_result(name):
    ours, theirs = after_backward()
    seen = [
        {**STAY_FUSED, **NEED_THE_ROWS}[name](parameters) for _, parameters, _ in (ours, theirs)
    ]
    assert_close(*seen)
    assert ours[0]._owner.queue is not None
    if name in STAY_FUSED:
        assert ours[0]._owner.queue._rows is None and not ours[0]._owner.queue.has_merged
    for _, _, optimizer in (ours, theirs):
        optimizer.step()
    assert_same_tables(ours[0], theirs[0])
    assert_close(ours[1][-1], theirs[1][-1])


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.filterwarnings("ignore:.*weight.grad was read")
def test_what_cannot_be_done_raises_and_retain_grad_is_the_cure(name):
    (module, parameters, optimizer), (plain, _, their_optimizer) = after_backward()
    with pytest.raises(rowgrad.ArgumentError, match="'user'.*retain_grad"):
        REFUSED[name](parameters[:2])
    optimizer.step()
    their_optimizer.step()
    assert_same_tables(module, plain)

    module.weight.retain_grad()
    before = module.table("hour").clone()
    module(*make_batch(0)).sum().backward()
    module.weight.grad.fill_(2)
    optimizer.step()
    assert_close(module.table("hour"), before - 2)


@pytest.fixture
def pair():
    tables = zeros()
    return tables, optim.SGD(tables.parameters(), lr=1)


def test_the_norm_reads_as_a_number_and_keeps_it_after_the_step(pair):
    tables, optimizer = pair
    loss_of(tables).backward()
    norm, unread = tables.gradient_norm.grad, tables.gradient_norm.grad
    assert tables.weight.grad is None
    assert (float(norm), norm.tolist(), f"{norm[0]:.1f}", norm.cpu().numpy()[0]) == (
        5,
        [5],
        "5.0",
        5,
    )
    assert_close(norm, torch.tensor([5.0]))
    assert through_a_file(norm) == 5 and "5." in repr(norm)
    optimizer.step()
    assert unread.mul_(2).item() == 10 and row(tables) == [-3, -4]
    loss_of(tables).backward()
    with pytest.raises(rowgrad.ArgumentError, match="retain_grad"):
        tables.gradient_norm.grad = norm


def test_statistics_count_the_rows_that_have_no_gradient(pair):
    loss_of(pair[0]).backward()
    real, found = torch.tensor([0, 0, 3, 4, 0, 0.0]), pair[0].gradient_norm.grad
    for name in ("mean", "std", "median", "min", "max", "count_nonzero"):
        assert_close(getattr(found, name)(), getattr(real, name)())


def test_a_gradient_that_was_saved_by_hand_raises(pair):
    tables, optimizer = pair
    loss_of(tables).backward()
    clone, total = tables.gradient_norm.grad.clone(), torch.zeros(1).add_(tables.gradient_norm.grad)
    optimizer.zero_grad()
    assert torch.stack([clone, clone]).mean() == clone.norm() == 5
    with pytest.raises(rowgrad.ArgumentError, match="changed or gone"):
        clone.abs().max()
    tables.weight.grad, tables.gradient_norm.grad = torch.zeros(6), total
    with pytest.raises(rowgrad.ArgumentError, match="the weight has not"):
        optimizer.step()


def test_a_hook_on_the_norm_may_take_the_step(pair):
    tables, optimizer = pair
    tables.gradient_norm.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    loss_of(tables).backward()
    assert row(tables) == [-3, -4]


def test_a_gradient_is_not_lost_with_our_hook(pair):
    pair[0].weight._post_accumulate_grad_hooks.clear()
    with pytest.raises(rowgrad.ArgumentError, match="hook on the weight has been removed"):
        loss_of(pair[0]).backward()


def test_a_wrapper_round_our_optimizer_leaves_the_step_fused(pair):
    class Wrapper(torch.optim.Optimizer):
        def step(self):
            assert pair[0]._owner.queue is not None
            pair[1].step()

    wrapper = Wrapper(pair[0].parameters(), {})
    for _ in range(2):
        loss_of(pair[0]).backward()
        wrapper.step()
    assert row(pair[0]) == [-6, -8]


def test_the_callers_gradient_keeps_its_memory_and_can_be_resized_after_the_step(pair):
    gradient = torch.ones(1, 2)
    address = gradient.data_ptr()
    pair[0](torch.tensor([1]), torch.tensor([0, 1])).backward(gradient)
    pair[1].step()
    assert torch._C._data_address(gradient) == address
    assert torch.ones(9, 2, out=gradient.resize_(0)).sum() == 18 and row(pair[0]) == [-1, -1]


def test_a_step_by_hand_through_a_buffer_is_noticed(pair):
    tables, optimizer = pair
    loss_of(tables).backward()
    tables.gradient_norm.data.sub_(torch.zeros(1).add_(tables.gradient_norm.grad))
    optimizer.zero_grad()
    with pytest.raises(rowgrad.ArgumentError, match="stepped by hand"):
        loss_of(tables).backward()


def test_an_all_reduce_raises(pair):
    with ranks.alone():
        loss_of(pair[0]).backward()
        with pytest.raises(rowgrad.ArgumentError, match="retain_grad"):
            torch.distributed.all_reduce(pair[0].gradient_norm.grad.data)


@pytest.mark.parametrize("given", [lambda w: w, lambda w: [w], lambda w: iter([w])])
def test_the_weight_alone_can_be_clipped(pair, given):
    tables, optimizer = pair
    loss_of(tables).backward()
    assert clip_grad_norm_(given(tables.weight), 4) == 5
    optimizer.step()
    loss_of(tables).backward()
    clip_grad_value_(given(tables.weight), 1)
    optimizer.step()
    assert row(tables) == [-3.4, -4.2]


def test_a_loop_that_passes_over_the_weight_is_warned(pair):
    loss_of(pair[0]).backward()
    on_each(torch.Tensor.neg_)([pair[0].weight])
    clip_grad_norm_(pair[0].parameters(), 1)
    with pytest.warns(UserWarning, match="weight.grad was read"):
        pair[1].step()


@pytest.mark.parametrize(
    ("value", "right"), [(None, [0, 0]), (torch.arange(6) // 2 == 1, [-1, -1])]
)
def test_an_assigned_gradient_replaces_the_queue(pair, value, right):
    tables, optimizer = pair
    loss_of(tables).backward()
    tables.weight.grad = None if value is None else value.to(tables.weight)
    optimizer.step()
    assert row(tables) == right


def test_a_norm_that_overflows_clips_to_nothing(pair):
    loss_of(pair[0], 1e19).backward()
    assert clip_grad_norm_(pair[0].parameters(), 1).isinf()
    pair[1].step()
    assert row(pair[0]) == [0, 0]


@pytest.mark.parametrize("to_none", [False, True])
def test_zero_grad_does_no_work(pair, to_none, monkeypatch):
    tables, optimizer = pair
    loss_of(tables).backward()
    monkeypatch.setattr(rowgrad._core, "Reduction", None)
    optimizer.zero_grad(to_none)
    optimizer.step()
    assert row(tables) == [0, 0]


def test_the_callers_gradient_may_change_through_numpy(pair):
    tables, optimizer = pair
    gradient = torch.ones(1, 2)
    shared = gradient.numpy() if gradient.is_cpu else gradient
    tables(torch.tensor([1]), torch.tensor([0, 1])).backward(gradient)
    shared[:] = 7
    optimizer.step()
    assert row(tables) == [-1, -1]


@pytest.mark.parametrize("handle", ["clip", "clip by value"])
def test_a_compiled_loop_handles_an_accumulated_gradient(handle):
    ours, theirs = after_backward()
    handle = {**STAY_FUSED, **NEED_THE_ROWS}[handle]
    for wrap, (tables, parameters, optimizer) in zip(
        (functools.partial(torch.compile, backend="aot_eager"), lambda f: f),
        (ours, theirs),
        strict=True,
    ):

        def step(batch, tables=tables, parameters=parameters, optimizer=optimizer):
            tables(*batch).sum().backward()
            handle(parameters)
            optimizer.step()
            optimizer.zero_grad()

        for seed in (5, 5, 5):
            wrap(step)(make_batch(seed))
    assert_same_tables(ours[0], theirs[0])
