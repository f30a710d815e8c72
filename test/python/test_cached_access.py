"""Every way to read or write a cached table acts as it does on a plain one."""

import copy
import functools
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import rowgrad
from rowgrad import optim
from rowgrad._cached import _homes
from rowgrad.nn import KeyedTable
from test_cached import (
    ADAGRAD,
    FEATURES,
    assert_alike,
    assert_equal,
    batch,
    build,
    look_up,
    loss,
    train,
    twins,
)

WRITES = {
    "view": lambda module: module.table("a").mul_(2),
    "data": lambda module: module.table("b").data.add_(1),
    "numpy": lambda module: module.table("b").numpy().fill(0.5),
    "state": lambda module: module.optimizer_state("a")["sum"].add_(1),
    "state_dict": lambda module: module.state_dict()["weight"].mul_(2),
    "load": lambda module: module.load_state_dict(
        train(build(seed=1, optimizer=ADAGRAD), [50]).state_dict()
    ),
    "optimizer": lambda module: module.optimizer.load_state_dict(
        train(build(optimizer=ADAGRAD), [50]).optimizer.state_dict()
    ),
    "restart": lambda module: module.optimizer.load_state_dict(
        module.optimizer.state_dict() | {"state": {}}
    ),
    "reset": lambda module: (torch.manual_seed(1), module.reset_parameters()),
    "cast": lambda module: module.half().float(),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_reaches_the_cached_rows(write):
    modules = [train(each, range(4)) for each in twins(3, optimizer=ADAGRAD)]
    for module in modules:
        WRITES[write](module)
        train(module, [3, 4, 2])
    assert_alike(*modules)


@pytest.mark.parametrize("write", ["view", "data", "state", "load"])
def test_a_write_between_a_lookup_and_its_step(write):
    modules = [train(each, range(4)) for each in twins(optimizer=ADAGRAD)]
    for module in modules:
        pending = loss(module, 4)
        WRITES[write](module)
        pending.backward()
    assert_alike(*modules)


def test_a_view_that_is_kept_stays_right():
    found = []
    for module in twins(2, optimizer=ADAGRAD):
        rows, sums = module.table("a")[1:].detach(), module.optimizer_state("b")["sum"]
        for step in range(6):
            pending = loss(module, step)
            rows.data.mul_(0.5)
            pending.backward()
            found.append((rows.clone(), sums.clone()))
            sums.add_(1)
    assert_equal(found[:6], found[6:])


def test_a_view_that_is_kept_gives_one_warning_and_one_that_is_not_costs_nothing():
    module = build(3, optimizer=ADAGRAD)
    view = module.table("b")
    with pytest.warns(RuntimeWarning, match="view of a cached table is still alive") as caught:
        train(module, [0] * (_homes.LOOKUPS_BEFORE_WARNING + 5))
    assert len(caught) == 1
    del view
    train(module, [0]).table("b").sum()
    before = module.statistics("b")["misses"]
    assert train(module, [0, 0]).statistics("b")["misses"] == before


def test_state_dicts_that_are_kept_follow_the_steps():
    found = []
    for module in twins(2):
        optimizer = ADAGRAD(module.parameters(), lr=0.1)
        saved = [module.state_dict()["weight"]]
        train(module, range(3), optimizer)
        saved += [module.state_dict()["weight"], optimizer.state_dict()["state"][0]["sum"]]
        train(module, range(3, 6), optimizer)
        found.append(copy.deepcopy(saved))
    assert_equal(*found)


@pytest.mark.parametrize("name", ["weight", "sum"])
def test_a_write_through_an_old_state_dict_takes_effect(name):
    modules = twins(2, optimizer=ADAGRAD)
    for module in modules:
        saved = module.state_dict()[name]
        train(module, range(2))
        saved.data.mul_(2)
        train(module, [1])
        saved.numpy()[:] *= 0.25
        del saved
        train(module, [1, 0])
    assert_alike(*modules)


def test_a_plain_table_takes_writes_from_a_state_dict_and_from_a_view():
    modules = twins(optimizer=ADAGRAD)
    for module in modules:
        saved, view = module.state_dict()["weight"], module.table("small")
        view[0] = 5
        saved[:300] = 1  # of the table before it
        train(module, [0])
        saved.mul_(2)
        module.table("small").add_(1)
    assert_alike(*modules)
    view.fill_(3), saved.fill_(4)
    with pytest.raises(rowgrad.ArgumentError, match="both through a state dict and through a view"):
        look_up(module, 0)
    assert (view == 4).all()


def test_state_that_is_dropped_stays_as_it_was_saved():
    found = []
    for module in twins():
        optimizer = ADAGRAD(module.parameters(), lr=0.1)
        train(module, range(3), optimizer)
        found.append(optimizer.state_dict()["state"])
        optimizer.state.clear()
        train(module, range(3), optimizer)
    assert_equal(*found)


@pytest.mark.parametrize("use", [lambda m: look_up(m, 0), lambda m: m.state_dict()])
def test_an_initializer_of_every_parameter_is_not_ignored(use):
    module = build(1, optimizer=ADAGRAD)
    for parameter in module.parameters():
        parameter.data.uniform_(1, 2)
    with pytest.raises(rowgrad.ArgumentError, match="holds only the caches"):
        use(module)
    use(module)


def test_a_clamp_or_an_average_of_the_parameters_is_not_ignored():
    module = build(1, optimizer=ADAGRAD)
    average = torch.optim.swa_utils.AveragedModel(module)
    average.update_parameters(train(module, range(2)))
    (by_hand := copy.deepcopy(module)).weight.data.lerp_(module.weight.data, 0.5)
    module.table("small").add_(1)
    module.weight.detach().clamp_(-0.1, 0.1)
    for each in (module, average.module, by_hand):
        with pytest.raises(rowgrad.ArgumentError, match="holds only the caches"):
            look_up(each, 0)


FLAT_WRITES = {
    "detached": lambda flat: flat.detach().mul_(0.5),
    "data": lambda flat: flat.data.mul_(0.5),
    "assigned": lambda flat: setattr(flat, "data", flat.data + 1),
}
BESIDE = {"plain": {}, "keyed": {"keyed": KeyedTable(2, 4, seed=0)}}


@pytest.mark.parametrize("write", FLAT_WRITES)
@pytest.mark.parametrize("beside", BESIDE)
@pytest.mark.parametrize("route", ["none", "own", "outside"])
def test_a_write_to_the_weight_is_not_ignored(route, beside, write):
    module = build(1, more=BESIDE[beside], **({"optimizer": ADAGRAD} if route == "own" else {}))
    if route != "none":
        train(module, [0], ADAGRAD(module.parameters(), lr=0.1) if route == "outside" else None)
    module.weight.data = module.weight.data.clone()  # which changes no value
    look_up(module, 0)
    FLAT_WRITES[write](module.weight)
    with pytest.raises(rowgrad.ArgumentError, match="`weight` has been written"):
        look_up(module, 0)


@pytest.mark.parametrize("write", FLAT_WRITES)
@pytest.mark.parametrize("beside", BESIDE)
@pytest.mark.parametrize("route", ["own", "outside", "loaded"])
def test_a_write_to_an_optimizers_tensors_is_not_ignored(route, beside, write):
    module = build(1, more=BESIDE[beside], **({"optimizer": ADAGRAD} if route == "own" else {}))
    optimizer = module.optimizer or ADAGRAD(module.parameters(), lr=0.1)
    train(module, [0], None if route == "own" else optimizer)
    if route == "loaded":
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        module.load_state_dict(copy.deepcopy(module.state_dict()))
    state = optimizer.state[module.weight]["sum"]
    assert type(copy.deepcopy(state)) is type(through_a_file(state)) is torch.Tensor
    look_up(module, 0)
    FLAT_WRITES[write](state)
    with pytest.raises(rowgrad.ArgumentError, match="`sum` has been written"):
        look_up(module, 0)


def test_a_write_to_state_that_has_grown_is_not_ignored():
    module = build(1, more=BESIDE["keyed"])
    train(module, [0], optimizer := ADAGRAD(module.parameters(), lr=0.1))
    rowgrad.nn.grow(module, {"keyed": 999})
    optimizer.state[module.weight]["sum"].data.mul_(0.5)
    with pytest.raises(rowgrad.ArgumentError, match="`sum` has been written"):
        look_up(module, 0)


@pytest.mark.parametrize("options", [{}, {"optimizer": ADAGRAD}])
def test_a_functional_call_on_copied_parameters_is_refused(options):
    module = build(2, **options).requires_grad_(False)
    copies, ids = copy.deepcopy(dict(module.named_parameters())), batch(0)
    with pytest.raises(rowgrad.ArgumentError, match="substitute"):
        torch.func.functional_call(module, copies, ({name: ids[name] for name in FEATURES},))
    assert_equal(look_up(module, 0), look_up(build(), 0))


def through_a_file(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("caches", [(1, None), (None, 1), (1, 2)])
def test_checkpoints_pass_between_plain_and_cached(caches):
    first, second = build(caches[0]), build(caches[1], seed=1)
    optimizers = [optim.Adam(each.parameters(), lr=0.1) for each in (first, second)]
    train(first, range(5), optimizers[0])
    second.load_state_dict(through_a_file(first.state_dict()))
    optimizers[1].load_state_dict(through_a_file(optimizers[0].state_dict()))
    assert_alike(*map(train, (first, second), [range(4, 9)] * 2, optimizers))
    assert_equal(*(each.state_dict()["state"] for each in optimizers))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("earlier", [[], [9]])
def test_a_distributed_checkpoint_of_a_combined_optimizer(tmp_path, earlier):
    modules = build(1), build(2, seed=1)
    tables = functools.partial(ADAGRAD, lr=0.1)
    optimizers = [optim.Combined(each, tables) for each in modules]
    for module, optimizer, steps in zip(modules, optimizers, (range(5), earlier), strict=True):
        train(module, steps, optimizer)
    saved, loaded = (
        dict(zip(("model", "optimizer"), get_state_dict(*pair), strict=True))
        for pair in zip(modules, optimizers, strict=True)
    )
    dcp.save(saved, checkpoint_id=tmp_path)
    dcp.load(loaded, checkpoint_id=tmp_path)
    entries = {"model_state_dict": loaded["model"], "optim_state_dict": loaded["optimizer"]}
    set_state_dict(modules[1], optimizers[1], **entries)
    assert_alike(*map(train, modules, [[9, 4, 5]] * 2, optimizers))


def test_a_state_dict_needs_no_second_copy_and_outlives_a_load():
    module = train(build(1, optimizer=ADAGRAD), range(3))
    assert module.state_dict()["weight"].data_ptr() == module.table("a").data_ptr()
    saved = module.optimizer.state_dict()
    module.optimizer.load_state_dict(saved)
    assert saved["state"][0]["sum"].data_ptr() == module.optimizer_state("a")["sum"].data_ptr()
    before = copy.deepcopy(saved["state"])
    WRITES["optimizer"](module)
    assert_equal(saved["state"], before)


def test_a_checkpoint_of_the_wrong_size_changes_nothing():
    plain, cached = (train(each, range(3)) for each in twins(optimizer=ADAGRAD))
    saved = build(seed=1, optimizer=ADAGRAD).state_dict() | {"sum": cached.sum.clone()}
    with pytest.raises(rowgrad.ArgumentError, match="checkpoint's sum is"):
        cached.load_state_dict(saved)
    assert_alike(plain, cached)


@pytest.mark.parametrize("how", ["assign", "to_empty"])
def test_a_module_may_start_on_the_meta_device(how):
    plain = train(build(optimizer=ADAGRAD), range(3))
    cached = build(1, optimizer=ADAGRAD, device="meta")
    if how == "to_empty":
        cached.to_empty(device="cpu")
    cached.load_state_dict(copy.deepcopy(plain.state_dict()), assign=how == "assign")
    assert_alike(train(plain, range(5)), train(cached, range(5)))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_a_file])
@pytest.mark.parametrize("order", [1, -1])
def test_copies_have_the_newest_rows_and_share_none(duplicate, order):
    states = []
    for module in twins():
        optimizer = ADAGRAD(module.parameters(), lr=0.1)
        train(module, range(4), optimizer)
        other, others = duplicate((module, optimizer)[::order])[::order]
        train(other, range(3, 8), others)
        states.append([each.state_dict() for each in (module, other)])
        states[-1] += [each.state_dict()["state"] for each in (optimizer, others)]
    assert_equal(*states)
    modules = [duplicate(train(each, range(4))) for each in twins(optimizer=ADAGRAD)]
    assert_alike(*(train(each, range(3, 8)) for each in modules))


def test_to_torch_and_table_files(tmp_path):
    pytest.importorskip("safetensors")
    plain, cached = (train(each, range(4)) for each in twins(optimizer=ADAGRAD))
    assert_alike(*map(rowgrad.nn.to_torch, (plain, cached)))
    rowgrad.nn.save_tables(train(cached, [5]), tmp_path / "tables")
    rowgrad.nn.load_tables(train(cached, [6]), tmp_path / "tables")
    assert_equal(look_up(cached, 6), look_up(train(plain, [5]), 6))
