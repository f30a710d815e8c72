"""Momentum, weight decay, SparseAdam and bias correction by row, against torch and the formulas."""

import copy

import pytest
import torch
from torch.optim import lr_scheduler
from torch.testing import assert_close

from plain_torch import (
    TABLES,
    PlainTables,
    assert_same_tables,
    formula,
    loss_of,
    make_batch,
    make_module,
    touched_rows,
)
from round_trips import through_a_pickle
from rowgrad import ArgumentError, nn, optim

pytestmark = pytest.mark.usefixtures("device")

SGD_SETTINGS = [
    {"momentum": 0.8},
    {"weight_decay": 0.1},
    {"momentum": 0.8, "weight_decay": 0.1},
    {"momentum": 0.8, "weight_decay": 0.1, "nesterov": True},
]
OPTIONS = [
    *((optim.SGD, each) for each in SGD_SETTINGS),
    (optim.Adam, {"rowwise_bias_correction": True, "weight_decay": 0.1}),
]


@pytest.mark.parametrize(("kind", "settings"), OPTIONS)
def test_each_option_follows_its_formula_with_the_same_bits_on_every_route(kind, settings):
    fused, deferred = make_module(optimizer=kind, lr=0.1, **settings), make_module()
    optimizer = kind(deferred.parameters(), lr=0.1, **settings)
    compiled = torch.compile(deferred, backend="aot_eager", fullgraph=True, dynamic=True)
    plain, states = PlainTables(fused).double(), dict.fromkeys(TABLES, (0, 0))
    counts = dict.fromkeys(TABLES, 0.0)
    rest = [settings.get(key, 0) for key in ("weight_decay", "momentum", "nesterov")]
    for step in range(4):
        # Compiling is slow, so one case does it for all.
        for module in (fused, compiled if "nesterov" in settings else deferred, plain):
            loss_of(module, step).backward()
        optimizer.step()
        for name, weight in plain.weights.items():
            old, rows = (weight.detach(), *states[name]), touched_rows(name, *make_batch(step))
            counts[name] = counts[name] + rows.double()
            new = formula(kind.__name__, old[0], weight.grad, *old[1:], counts[name], 0.1, *rest)
            pairs = zip(new, old, strict=True)
            weight.data, *states[name] = (torch.where(rows, *pair) for pair in pairs)
        plain.zero_grad()
    assert_same_tables(fused, plain.float(), atol=1e-4, rtol=1e-4)
    assert torch.equal(fused.weight, deferred.weight)
    assert_close(fused.optimizer_state("item"), deferred.optimizer_state("item"))
    if kind is optim.Adam:
        assert torch.equal(fused.optimizer_state("item")["row_counter"], counts["item"][:, 0])


def parameters():
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=True) for shape in [(6, 3), (4, 2), (5, 1)]]


def weights_of(optimizer):
    return [each for group in optimizer.param_groups for each in group["params"]]


def train(optimizer, seeds, sparse=False, after=lambda: None):
    for seed in seeds:
        torch.manual_seed(seed)
        for weight in weights_of(optimizer):
            weight.grad = torch.randn_like(weight) * 1e-3 if sparse else torch.randn_like(weight)
            if sparse:
                weight.grad[seed % 3] = 0
                weight.grad = weight.grad.to_sparse(1)
        optimizer.step()
        after()
    return weights_of(optimizer)


def in_groups(kind, **settings):
    first, second, third = parameters()
    groups = [{"params": first}, {"params": second, "momentum": 0, "nesterov": False}]
    return kind([*groups, {"params": third, "weight_decay": 0.3}], lr=0.1, **settings)


@pytest.mark.parametrize("settings", SGD_SETTINGS)
def test_sgd_on_dense_gradients_is_torchs_in_groups_that_differ(settings):
    ours, theirs = (in_groups(kind, **settings) for kind in (optim.SGD, torch.optim.SGD))
    assert_close(train(ours, range(4)), train(theirs, range(4)))
    assert ours.state[weights_of(ours)[1]].keys() == {"step"}


def test_momentum_may_start_cycle_and_stop():
    results = []
    for kind in (optim.SGD, torch.optim.SGD):
        optimizer = kind(parameters(), lr=0.1)
        train(optimizer, [0])
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=6)
        train(optimizer, range(1, 5), after=scheduler.step)
        for seed, momentum in ((5, 0), (6, 0.5)):
            optimizer.param_groups[0]["momentum"] = momentum
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            train(optimizer, [seed])
        results.append(weights_of(optimizer))
    assert_close(*results)


def test_a_module_made_without_momentum_says_so():
    module = make_module(optimizer=optim.SGD)
    module.optimizer.param_groups[0]["momentum"] = 0.9
    with pytest.raises(ArgumentError, match="need momentum_buffer, which the module was made with"):
        loss_of(module, 0).backward()
    assert_close(module.state_dict(), make_module(optimizer=optim.SGD).state_dict())


def test_sparse_adam_is_torchs_where_adam_is_not():
    kinds = (optim.SparseAdam, torch.optim.SparseAdam, optim.Adam)
    ours, theirs, adam = (train(k(parameters(), 0.1, eps=1e-4), range(4), True) for k in kinds)
    assert_close(ours, theirs)
    assert (adam[0] - theirs[0]).abs().max() > 0.01


@pytest.mark.parametrize(
    ("name", "settings", "sparse"),
    [
        ("SparseAdam", {"betas": (0.7, 0.8), "eps": 1e-4}, True),
        ("SGD", {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}, False),
        ("SGD", {}, True),
        ("Adagrad", {"initial_accumulator_value": 0.5}, False),
    ],
)
def test_a_run_goes_on_from_torchs_state_dict(name, settings, sparse):
    theirs = getattr(torch.optim, name)(parameters(), lr=0.1, **settings)
    ours = getattr(optim, name)(copy.deepcopy(train(theirs, range(2), sparse)), seed=3)
    ours.load_state_dict(theirs.state_dict())
    assert_close(train(ours, (2, 3), sparse), train(theirs, (2, 3), sparse))
    assert ours.param_groups[0]["seed"] == 3


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SparseAdam", {"maximize": True}),
        ("SGD", {"dampening": 0.5}),
        ("Adagrad", {"lr_decay": 0.5}),
        ("Adagrad", {"weight_decay": 0.5}),
    ],
)
def test_an_option_of_torchs_that_ours_lacks_is_named(name, settings):
    saved = getattr(torch.optim, name)(parameters(), **settings).state_dict()
    with pytest.raises(ArgumentError, match=f"has {[*settings][0]}="):
        getattr(optim, name)(parameters()).load_state_dict(saved)


@pytest.mark.parametrize(("kind", "settings"), OPTIONS[2:])
@pytest.mark.parametrize("way", ["state dict", "pickle"])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(kind, settings, way):
    module = make_module(dtype=torch.bfloat16)
    optimizer = kind(module.parameters(), lr=0.1, **settings)
    fused = make_module(dtype=torch.bfloat16, optimizer=kind, lr=0.1, **settings)
    for each in (module, fused):
        loss_of(each, 0).backward()
    optimizer.step()
    if way == "pickle":
        copies = through_a_pickle((module, optimizer, fused))
    else:
        other = make_module(1, dtype=torch.bfloat16)
        own = make_module(1, dtype=torch.bfloat16, optimizer=kind, **settings)
        copies = other, kind(other.parameters()), own
        for target, source in zip(copies, (module, optimizer, fused), strict=True):
            target.load_state_dict(source.state_dict())
    assert_close(copies[0].optimizer_state("item"), fused.optimizer_state("item"))
    for each in (fused, copies[0], copies[2]):
        loss_of(each, 1).backward()
    copies[1].step()
    assert torch.equal(copies[0].weight, fused.weight)
    assert torch.equal(copies[2].weight, fused.weight)


@pytest.mark.parametrize(
    ("kind", "later"),
    [
        (optim.SGD, ["momentum", "nesterov", "weight_decay"]),
        (optim.Adagrad, ["initial_accumulator_value"]),
        (optim.RowwiseAdagrad, ["initial_accumulator_value"]),
        (optim.Adam, ["rowwise_bias_correction"]),
    ],
)
def test_what_was_saved_before_these_settings_existed_loads(kind, later):
    def without(group):
        return {key: value for key, value in group.items() if key not in later}

    optimizer = kind(parameters(), lr=0.1)
    train(optimizer, [0])
    saved = optimizer.state_dict()
    loaded = kind(copy.deepcopy(weights_of(optimizer)), **dict.fromkeys(later, 0.5))
    loaded.load_state_dict({**saved, "param_groups": [*map(without, saved["param_groups"])]})
    groups, state = copy.deepcopy((optimizer.param_groups, optimizer.state))
    unpickled = kind.__new__(kind)
    unpickled.__setstate__(
        {
            "defaults": without(optimizer.defaults),
            "state": state,
            "param_groups": [*map(without, groups)],
            "_claimed": [],
        }
    )
    right = train(optimizer, [1])
    for each in (loaded, unpickled):
        assert_close(train(each, [1]), right, rtol=0, atol=0)
        each.add_param_group({"params": torch.ones(2, requires_grad=True)})
        train(each, [2])


def test_a_rare_rows_first_step_is_as_long_as_the_rate():
    module = nn.Embedding.from_pretrained(torch.zeros(2, 1), freeze=False, sparse=True)
    optimizer = optim.Adam(module.parameters(), lr=0.1, rowwise_bias_correction=True)
    for row in [0] * 20 + [1]:
        module(torch.tensor([row])).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(module.weight[:, 0], torch.tensor([-2, -0.1]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"nesterov": True}, "nesterov is set, but momentum is 0"),
        ({"momentum": -1}, "momentum is -1"),
        ({"weight_decay": float("nan")}, "weight_decay is nan"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(ArgumentError, match=message):
        optim.SGD(parameters(), **settings)


@pytest.mark.parametrize("kind", [optim.SGD, torch.optim.SGD])
def test_weight_decay_leaves_frozen_rows(kind):
    tables = nn.TableBatchedEmbedding({"t": nn.Table(3, 1, frozen_rows=2)})
    tables.table("t").fill_(1)
    optimizer = kind(tables.parameters(), lr=1, momentum=0.5, weight_decay=0.5)
    tables(torch.arange(3), torch.tensor([0, 3])).sum().backward()
    optimizer.step()
    assert tables.table("t")[:, 0].tolist() == [1, 1, -0.5]
