"""One Combined optimizer does what its two parts do when a loop drives them side by side."""

import copy
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler
from torch.testing import assert_close

from plain_torch import make_batch, make_module
from round_trips import through_a_file, through_a_pickle
from rowgrad import ArgumentError, nn, optim

pytestmark = pytest.mark.usefixtures("device")

OURS, THEIRS = partial(optim.Adam, lr=0.1), partial(torch.optim.AdamW, lr=0.01, foreach=False)


class Model(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.tables = make_module(**options)
        self.scale = torch.nn.Parameter(torch.randn(17))
        self.words = nn.Embedding(30, 17, sparse=False)
        self.shift = torch.nn.Parameter(torch.randn(17))

    def forward(self, seed):
        ids, offsets = make_batch(seed)
        output = self.tables(ids, offsets) * self.scale + self.words(ids[:5]) + self.shift
        return output.square().mean()


def apart(model):
    tables = [*model.tables.parameters(), model.words.weight]
    return [OURS(tables), THEIRS([model.scale, model.shift])]


def train(model, optimizers, seeds, schedulers=()):
    for seed in seeds:
        model(seed).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for each in (*optimizers, *schedulers):
            each.step()
        for optimizer in optimizers:
            optimizer.zero_grad()


def assert_same(first, second):
    assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "schedule",
    [
        partial(lr_scheduler.ExponentialLR, gamma=0.5),
        partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=8),
    ],
)
def test_it_has_the_bits_of_its_parts_under_a_scheduler(schedule):
    ours, theirs = Model(), Model()
    one, two = optim.Combined(ours, OURS, THEIRS), apart(theirs)
    train(ours, [one], range(3), [schedule(one)])
    train(theirs, two, range(3), [schedule(each) for each in two])
    assert_same(ours, theirs)
    assert [group["part"] for group in one.param_groups] == ["tables", "rest"]
    assert_close(one.state[ours.scale], two[1].state[theirs.scale])
    assert_close(one.state[ours.tables.weight], two[0].state[theirs.tables.weight])


def test_momentum_is_cycled_only_if_both_parts_have_it():
    optimizer = optim.Combined(Model(), optim.Adagrad, THEIRS)
    with pytest.raises(ValueError, match="cycle_momentum"):
        lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8)


def test_a_closure_runs_once_between_the_hooks_and_the_step_stays_fused():
    ours, theirs, events = Model(), Model(), []
    optimizer = optim.Combined(ours, OURS, THEIRS)
    optimizer.register_step_pre_hook(lambda *_: events.append("before"))
    optimizer.register_step_post_hook(lambda *_: events.append("after"))

    def closure():
        (loss := ours(0)).backward()
        torch.nn.utils.clip_grad_norm_(ours.parameters(), 0.5)
        events.append("dense" if ours.tables.gradient_norm.grad is None else "queued")
        return loss

    with torch.no_grad():
        assert optimizer.step(closure) == theirs(0)
    train(theirs, apart(theirs), [0])
    assert_same(ours, theirs)
    assert events == ["before", "queued", "after"]


def test_lbfgs_is_given_the_closure(needs_vendor_libraries):
    model = Model()
    optimizer = optim.Combined(model, OURS, partial(torch.optim.LBFGS, max_iter=3))
    before = copy.deepcopy(model)

    def closure():
        optimizer.zero_grad()
        (loss := model(0)).backward()
        return loss

    assert optimizer.step(closure) > 2 * model(0)
    assert not torch.equal(model.tables.weight, before.tables.weight)
    assert not torch.equal(model.shift, before.shift)


def test_an_overflow_under_a_grad_scaler_skips_both_parts(device):
    ours, theirs = Model(), Model()
    optimizer, scaler = optim.Combined(ours, OURS, THEIRS), torch.amp.GradScaler(device)
    for seed in range(3):
        loss = ours(seed)
        if seed == 1:  # only the tables' gradient overflows
            loss = loss + ours.tables(*make_batch(0)).sum() * 1e38
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(ours.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    train(theirs, apart(theirs), [0, 2])
    assert_close(ours.state_dict(), theirs.state_dict())


def from_state_dicts(model, optimizer):
    states = through_a_file([model.state_dict(), optimizer.state_dict()])
    fresh = Model(dtype=torch.bfloat16)
    parts = fresh, optim.Combined(fresh, optim.Adam, partial(THEIRS, lr=9.0))
    for part, saved in zip(parts, states, strict=True):
        part.load_state_dict(saved)
    return parts


@pytest.mark.parametrize(
    "resume",
    [from_state_dicts, lambda *a: copy.deepcopy(a), lambda *a: through_a_pickle(a)],
)
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(resume):
    model = Model(dtype=torch.bfloat16)
    optimizer = optim.Combined(model, lambda parameters: OURS(parameters), THEIRS)
    train(model, [optimizer], range(2))
    runs = [(model, optimizer), resume(model, optimizer)]
    for model, optimizer in runs:
        train(model, [optimizer], (2, 3), [lr_scheduler.ExponentialLR(optimizer, 0.5)])
    assert_same(runs[0][0], runs[1][0])


def test_the_hooks_of_state_dicts_see_the_whole_state():
    model, seen = Model(), []
    optimizer = optim.Combined(model, OURS, THEIRS)
    train(model, [optimizer], [0])
    optimizer.register_state_dict_post_hook(lambda _, saved: saved | {"note": 1})
    saved = optimizer.state_dict()
    optimizer = optim.Combined(model, OURS, THEIRS)
    optimizer.register_load_state_dict_pre_hook(lambda _, given: seen.append(len(given["state"])))
    optimizer.register_load_state_dict_post_hook(lambda own: seen.append(len(own.state)))
    optimizer.load_state_dict(saved)
    assert saved["note"] == 1 and seen == [5, 4]  # gradient_norm's entry is empty


@pytest.mark.parametrize("rest", [THEIRS, torch.optim.Adagrad])
def test_distributed_checkpoint_finds_all_the_state_of_a_new_one(rest):
    from torch.distributed.checkpoint import state_dict

    model = Model()
    saved = state_dict.get_optimizer_state_dict(model, optim.Combined(model, OURS, rest))
    assert saved["state"].keys() == dict(model.named_parameters()).keys()
    assert saved["state"]["tables.weight"]["step"] == 0
    assert_same(model, Model())


def test_a_state_dict_for_another_model_changes_nothing():
    model = Model()
    optimizer = optim.Combined(model, OURS, THEIRS)
    train(model, [optimizer], [0])
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ArgumentError, match=r"parts and sizes are \[\(None, 3\)\]"):
        optimizer.load_state_dict(apart(model)[0].state_dict())
    renamed = Model()
    renamed.tables = nn.TableBatchedEmbedding({"a": (9, 4), "b": (30, 6), "c": (3, 1)})
    with pytest.raises(ArgumentError, match="tables that differ"):
        optim.Combined(renamed, OURS, THEIRS).load_state_dict(optimizer.state_dict())
    assert_close(optimizer.state_dict()["state"], before["state"])


def test_a_new_group_goes_last_and_to_its_part():
    model, more, bias = make_module(), make_module(), torch.zeros(17, requires_grad=True)
    optimizer = optim.Combined(model, optim.SGD, partial(torch.optim.SGD, lr=1.0))
    with pytest.raises(ArgumentError, match="both tables and other parameters"):
        optimizer.add_param_group({"params": [*more.parameters(), bias]})
    optimizer.add_param_group({"params": bias})
    optimizer.add_param_group({"params": more.parameters()})
    with pytest.raises(ValueError, match="more than one"):
        optimizer.add_param_group({"params": bias, "part": "tables"})
    assert [group["part"] for group in optimizer.param_groups] == ["tables", "rest", "tables"]
    optimizer.load_state_dict(optimizer.state_dict())
    (model(*make_batch(0)) + more(*make_batch(0)) + bias).sum().backward()
    optimizer.step()
    assert torch.equal(bias, torch.full((17,), -5.0))
    assert torch.equal(more.weight, model.weight)
    assert not torch.equal(more.weight, make_module().weight)


def test_a_table_with_its_own_optimizer_is_left_to_it():
    ours, theirs = (Model(optimizer=optim.SGD, lr=0.3) for _ in range(2))
    train(ours, [optim.Combined(ours, OURS, THEIRS)], range(2))
    train(theirs, [OURS([theirs.words.weight]), THEIRS([theirs.scale, theirs.shift])], range(2))
    assert_same(ours, theirs)


def test_it_compiles():
    ours, theirs = Model(), Model()
    optimizer, batch = optim.Combined(ours, OURS, THEIRS), make_batch(0)
    look_up = torch.compile(ours.tables, backend="aot_eager", fullgraph=True)
    (look_up(*batch) * ours.scale).sum().backward()
    torch.compile(optimizer.step, backend="aot_eager")()
    optimizers = apart(theirs)
    (theirs.tables(*batch) * theirs.scale).sum().backward()
    for each in optimizers:
        each.step()
    assert_same(ours, theirs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda model: (model.parameters(), OURS, THEIRS), "the module itself"),
        (lambda _: (torch.nn.Embedding(2, 2), OURS, THEIRS), "call rowgrad.nn.convert"),
        (lambda model: (model, THEIRS, THEIRS), "AdamW from outside"),
        (lambda model: (model, OURS), "rest is None"),
        (lambda model: (model, *apart(model)), "tables is an optimizer"),
        (lambda model: (model, OURS, lambda given: THEIRS(given[1:])), "lacks 1 of them"),
        (lambda model: (model, OURS, lambda _: THEIRS(model.parameters())), "has 3 others"),
    ],
)
def test_a_wrong_argument_is_named(arguments, message):
    with pytest.raises((TypeError, ArgumentError), match=message):
        optim.Combined(*arguments(Model()))


class Counting(torch.optim.Optimizer):
    """Keeps a count that belongs to no parameter in its state, as MADGRAD does."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        count = self.state["count"] = self.state.get("count", 0) + 1
        for each in self.param_groups[0]["params"]:
            each -= each.grad / count


@pytest.mark.parametrize("is_assigned", [False, True])
def test_state_that_belongs_to_no_parameter_is_kept(is_assigned):
    first, second = Model(), Model()
    saver, loader = (optim.Combined(each, OURS, Counting) for each in (first, second))
    train(first, [saver], range(2))
    second.load_state_dict(first.state_dict())
    loader.load_state_dict(saver.state_dict())
    if is_assigned:
        loader.state = dict(loader.state)
    train(first, [saver], range(2, 4))
    train(second, [loader], range(2, 4))
    assert_same(first, second)


class CountingAside(torch.optim.SGD):
    """Keeps a count outside its state, and saves it through methods of its own."""

    count = 0

    def step(self):
        self.count += 1
        super().step()

    def state_dict(self):
        return super().state_dict() | {"count": self.count}

    def load_state_dict(self, state_dict):
        self.count = state_dict.get("count", 0)
        super().load_state_dict(state_dict)


def test_an_entry_that_the_other_optimizer_adds_is_kept():
    model = Model()
    saver, loader = (optim.Combined(model, OURS, CountingAside) for _ in range(2))
    train(model, [saver], range(2))
    loader.load_state_dict(saver.state_dict())
    assert loader.state_dict()["count"] == 2
