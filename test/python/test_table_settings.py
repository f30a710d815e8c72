"""A table with settings of its own takes the steps that it would take in a module of its own."""

import copy

import pytest
import torch
from torch.optim import lr_scheduler
from torch.testing import assert_close

from plain_torch import TABLES, here, loss_of, make_module
from round_trips import through_a_pickle
from rowgrad import ArgumentError, optim
from rowgrad.nn import TableBatchedEmbedding

pytestmark = pytest.mark.usefixtures("device")

CASES = [
    (optim.SGD, {"item": {"lr": 0.5}, "hour": {"lr": 0}}),
    (optim.SGD, {"item": {"momentum": 0.5}, "hour": {"weight_decay": 0.1}}),
    (optim.Adagrad, {"item": {"eps": 0.5, "initial_accumulator_value": 3.0}}),
    (optim.RowwiseAdagrad, {"user": {"weight_decay": 0.1, "lr": 1}, "item": {"max_norm": 0.2}}),
    (optim.Adam, {"hour": {"betas": (0.5, 0.6), "weight_decay": 0.1}}),
    (optim.FTRL, {"item": {"l1": 0.5}}),
]
RATES = {"item": {"lr": 0.5}}


def train(module, optimizer, seeds, scheduler=None):
    """Each table's gradient depends on that table alone."""
    for seed in seeds:
        loss_of(module, seed).backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
    return module


def start(route, kind, **settings):
    if route == "own":
        module = make_module(optimizer=kind, **settings)
        return module, module.optimizer
    module = make_module()
    if route == "combined":
        return module, optim.Combined(module, lambda given: kind(given, **settings))
    return module, kind(module.named_parameters(), **settings)


def run(route, kind, schedule=lambda _: None, **settings):
    module, optimizer = start(route, kind, **settings)
    return train(module, optimizer, range(3), schedule(optimizer))


@pytest.mark.parametrize("route", ["own", "outside", "combined"])
@pytest.mark.parametrize(("kind", "by_table"), CASES)
def test_each_table_follows_its_own_settings_and_a_scheduler(route, kind, by_table):
    def schedule(optimizer):
        return lr_scheduler.CosineAnnealingLR(optimizer, 4, eta_min=0.01)

    mixed = run(route, kind, schedule, lr=0.1, table_settings=by_table)
    for name in TABLES:
        alone = run(route, kind, schedule, **{"lr": 0.1, **by_table.get(name, {})})
        assert torch.equal(mixed.table(name), alone.table(name))
    assert not torch.equal(mixed.weight, run(route, kind, schedule, lr=0.1).weight)


def test_a_scheduler_may_give_each_table_a_cycle_of_its_own():
    def cycled(rates, momenta, **settings):
        def schedule(optimizer):
            return lr_scheduler.OneCycleLR(optimizer, rates, 8, max_momentum=momenta)

        return run("own", optim.Adam, schedule, **settings)

    mixed = cycled([0.1, 0.3], [0.95, 0.9], table_settings={"item": {}})
    assert torch.equal(mixed.table("user"), cycled(0.1, 0.95).table("user"))
    assert torch.equal(mixed.table("item"), cycled(0.3, 0.9).table("item"))


def test_a_rate_may_be_a_tensor_which_a_table_does_not_share():
    def scheduled(lr):
        settings = {"lr": lr, "table_settings": {"item": {}, "hour": {"lr": lr * 2}}}
        return run("own", optim.SGD, lambda it: lr_scheduler.ExponentialLR(it, 0.5), **settings)

    assert torch.equal(scheduled(torch.tensor(0.25)).weight, scheduled(0.25).weight)


def test_a_group_may_be_listed_or_added_and_starts_from_its_weights_group():
    right = run("outside", optim.Adam, eps=0.5, table_settings=RATES)
    listed, added = make_module(), make_module()
    groups = [{"params": listed.parameters(), "eps": 0.5}, {"table": "item", "lr": 0.5}]
    train(listed, optim.Adam(groups), range(3))
    optimizer = optim.Combined(added, lambda given: optim.Adam([{"params": given, "eps": 0.5}]))
    optimizer.add_param_group({"table": "item", "lr": 0.5})
    train(added, optimizer, range(3))
    assert torch.equal(listed.weight, right.weight) and torch.equal(added.weight, right.weight)


@pytest.mark.parametrize("route", ["own", "outside", "combined"])
@pytest.mark.parametrize("way", ["state dicts", "pickle"])
def test_the_settings_are_saved(route, way):
    settings = {"table_settings": {"item": {"lr": 0.5, "eps": 0.3}}}
    module, optimizer = start(route, optim.Adam, **settings)
    train(module, optimizer, range(2), lr_scheduler.ExponentialLR(optimizer, 0.5))
    if way == "pickle":
        resumed = through_a_pickle((module, optimizer))
    else:
        resumed = start(route, optim.Adam, table_settings={"item": {}})
        resumed[0].load_state_dict(module.state_dict())
        resumed[1].load_state_dict(optimizer.state_dict())
    assert torch.equal(train(*resumed, [2]).weight, train(module, optimizer, [2]).weight)


def test_a_modules_state_dict_has_the_rates_of_its_own_optimizer():
    def fused(**settings):
        return make_module(optimizer=optim.Adagrad, dtype=torch.bfloat16, **settings)

    module, resumed = fused(seed=5, table_settings=RATES), fused(table_settings=RATES)
    train(module, module.optimizer, range(2), lr_scheduler.ExponentialLR(module.optimizer, 0.5))
    saved = copy.deepcopy(module.state_dict())
    resumed.load_state_dict(saved)
    assert resumed.table_lr.tolist() == [-1, 0.125, -1]
    for each in (module, resumed):
        train(each, each.optimizer, [2])
    assert torch.equal(resumed.weight, module.weight)

    other = fused(table_settings={"user": {}})
    with pytest.raises(ArgumentError, match=r"settings for the tables \['item'\], but"):
        other.load_state_dict(saved)
    assert torch.equal(other.weight, fused().weight)


@pytest.mark.parametrize("route", ["own", "outside"])
def test_it_holds_under_compile_and_for_a_dense_gradient(route):
    settings = {"table_settings": {"item": {"lr": 0.5, "eps": 0.3}}}
    right = run(route, optim.Adagrad, **settings)
    module, optimizer = start(route, optim.Adagrad, **settings)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)
    assert torch.equal(train(compiled, optimizer, range(3)).weight, right.weight)
    module, optimizer = start(route, optim.Adagrad, **settings)
    module.weight.retain_grad()
    assert torch.equal(train(module, optimizer, range(3)).weight, right.weight)


@pytest.mark.parametrize("route", ["own", "outside"])
@pytest.mark.parametrize(
    ("by_table", "message"),
    [
        ({"itme": {"lr": 1}}, "no table 'itme'; there are user, item, hour"),
        ({"item": {"rate": 1}}, "Adam has no setting 'rate'"),
        ({"item": {"lr": -1}}, "lr is -1"),
        ({"item": {"betas": (1, 0)}}, "beta1 is 1"),
        ({"item": {"max_gradient": 2}}, "max_gradient is 2, but the tables of a module share"),
    ],
)
def test_a_wrong_setting_is_named_at_once(route, by_table, message):
    with pytest.raises(ArgumentError, match=message):
        start(route, optim.Adam, table_settings=by_table)


def test_a_group_must_name_a_table_and_only_once():
    weight = torch.ones(2, 2, requires_grad=True)
    weight.grad = torch.ones(2, 2)
    with pytest.raises(ArgumentError, match="steps no table-batched module"):
        optim.SGD([weight], table_settings=RATES).step()
    assert (weight == 1).all()
    with pytest.raises(ArgumentError, match="a parameter group already"):
        start("outside", optim.SGD, table_settings=RATES)[1].add_param_group({"table": "item"})
    groups = [{"params": make_module().parameters()} for _ in range(2)]
    with pytest.raises(ArgumentError, match="in different parameter groups"):
        optim.SGD(groups, table_settings=RATES)


def test_a_bad_rate_at_the_step_loses_nothing():
    module, optimizer = start("outside", optim.SGD, table_settings=RATES)
    optimizer.param_groups[1]["lr"] = float("nan")
    with pytest.raises(ArgumentError, match="table 'item': lr is nan"):
        train(module, optimizer, [0])
    optimizer.param_groups[1]["lr"] = 0.5
    optimizer.step()
    right = train(*start("outside", optim.SGD, table_settings=RATES), [0])
    assert torch.equal(module.weight, right.weight)


# The initial accumulator


def test_adagrads_initial_accumulator_is_torchs():
    results = []
    for kind in (optim.Adagrad, torch.optim.Adagrad):
        torch.manual_seed(0)
        weights = [torch.randn(shape, requires_grad=True) for shape in [(3, 2), (4,)]]
        optimizer = kind(weights, lr=0.5, initial_accumulator_value=2.0)
        for _ in range(2):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            optimizer.step()
        results.append(weights)
    assert_close(*results)


@pytest.mark.parametrize("kind", [optim.Adagrad, optim.RowwiseAdagrad])
@pytest.mark.parametrize("route", ["outside", "new", "reset", "meta", "empty state dict"])
def test_the_sums_start_at_the_initial_accumulator(kind, route):
    settings = {"lr": 1, "initial_accumulator_value": 16.0}
    settings["table_settings"] = {"b": {"initial_accumulator_value": 0.0}}
    options = {} if route == "outside" else {"optimizer": kind, **settings}
    place = "meta" if route == "meta" else here()
    module = TableBatchedEmbedding({"a": (3, 2), "b": (3, 2)}, device=place, **options)
    optimizer = module.optimizer or kind(module.parameters(), **settings)

    def step():
        module.weight.detach().zero_()
        (3 * module(torch.tensor([1, 2]), torch.arange(3))).sum().backward()
        optimizer.step()

    if route == "meta":
        module.to_empty(device=here()).reset_parameters()
    elif route == "reset":
        step()
        module.reset_parameters()
    elif route == "empty state dict":
        step()
        optimizer.load_state_dict({**optimizer.state_dict(), "state": {}})
    step()
    assert_close(module.table("a")[:, 0], torch.tensor([0, -3 / 5, 0]))
    assert_close(module.table("b")[:, 0], torch.tensor([0, 0, -1.0]))


@pytest.mark.parametrize("value", [-1, float("inf"), float("nan")])
def test_a_wrong_initial_accumulator_is_named(value):
    with pytest.raises(ArgumentError, match=f"initial_accumulator_value is {value}"):
        optim.Adagrad([torch.ones(1, requires_grad=True)], initial_accumulator_value=value)


def test_an_initial_accumulator_that_comes_too_late_is_refused():
    optimizer = make_module(optimizer=optim.Adagrad).optimizer
    with pytest.raises(ArgumentError, match="sums have already started"):
        optimizer.add_param_group({"table": "item", "initial_accumulator_value": 3.0})
    assert len(optimizer.param_groups) == 1
