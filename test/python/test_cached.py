"""Cached tables have the bits of plain ones."""

import copy
import functools
import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import rowgrad
from rowgrad import optim
from rowgrad.nn import CachedTable, KeyedTable, Table, TableBatchedEmbedding

assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0, check_device=False)

IDS = 6  # of each feature in a batch
FEATURES = {"a": "a", "small": ("small", "mean"), "b": ("b", "max"), "again": "a"}
OPTIMIZERS = {
    "sgd": optim.SGD,
    "momentum": functools.partial(optim.SGD, momentum=0.9),
    "adagrad": functools.partial(optim.Adagrad, initial_accumulator_value=0.25),
    "corrected": functools.partial(optim.Adam, rowwise_bias_correction=True),
    **{
        name: getattr(optim, name)
        for name in ("RowwiseAdagrad", "Adam", "PartialRowwiseLAMB", "LAMB", "LARS", "FTRL")
    },
}
ADAGRAD = OPTIMIZERS["adagrad"]


def build(cache=None, eviction="lru", seed=0, more=(), **options):
    """With `cache`, the caches hold just so many steps."""
    tables = {"a": Table(60, 5, 3), "small": (7, 3), "b": Table(40, 8)}
    if cache is not None:
        tables["a"] = CachedTable(60, 5, 2 * IDS * cache, eviction, padding_idx=3)
        tables["b"] = CachedTable(40, 8, IDS * cache, eviction)
    torch.manual_seed(seed)
    options = {"lr": 0.1, **options} if "optimizer" in options else options
    features = FEATURES | {name: name for name in more}
    return TableBatchedEmbedding(tables | dict(more), features, **options)


def twins(cache=1, **options):
    return build(**options), build(cache, **options)


def batch(step):
    generator = torch.Generator().manual_seed(step)
    rows = {"a": 60, "small": 7, "b": 40, "again": 60, "keyed": 99}
    draw = functools.partial(torch.randint, size=(2, IDS // 2), generator=generator, device="cpu")
    return {name: draw(count).to(torch.get_default_device()) for name, count in rows.items()}


def look_up(module, step):
    names, ids = module._feature_names, batch(step)
    return torch.cat([*module({name: ids[name] for name in names}).values()], 1)


def loss(module, step):
    output = look_up(module, step).float()
    return (output * (output.detach() + 1)).sum()


def train(module, steps, optimizer=None):
    for step in steps:
        loss(module, step).backward()
        if optimizer is not None:
            optimizer.step()
    return module


def assert_alike(*modules):
    assert_equal(*(each.state_dict() for each in modules))


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    ("dtype", "eviction"), [(torch.float32, "lru"), (torch.bfloat16, "lfu"), (torch.float16, "lru")]
)
def test_a_cache_of_one_step_gives_the_plain_bits(name, dtype, eviction):
    options = {"optimizer": OPTIMIZERS[name], "dtype": dtype, "stochastic_rounding": True}
    plain, cached = build(**options), build(1, eviction, **options)
    assert cached.weight.numel() < plain.weight.numel() / 3
    assert_alike(train(plain, range(12)), train(cached, range(12)))
    assert cached.statistics("b")["write_backs"] > 20


@pytest.mark.parametrize("name", ["sgd", "adagrad", "Adam"])
def test_an_outside_optimizer_accumulates_and_clips(name):
    found = []
    for module in twins(2):
        with torch.no_grad():
            look_up(module, 99)  # so that rows are cached before they have state
        optimizer = OPTIMIZERS[name](module.parameters(), lr=0.1)
        for step in range(0, 16, 2):
            train(module, [step, step + 1])
            found.append(torch.nn.utils.clip_grad_norm_(module.parameters(), 0.5))
            optimizer.step()
        found += [optimizer.state_dict()["state"], module.optimizer_state("a"), module.state_dict()]
    assert_equal(found[:11], found[11:])


def test_state_that_is_added_or_dropped_later_starts_afresh():
    states = []
    for module in twins():
        optimizer = optim.SGD(module.parameters(), lr=0.1)
        train(module, range(3), optimizer)
        optimizer.param_groups[0]["momentum"] = 0.5
        train(module, range(3, 9), optimizer)
        optimizer.state.clear()
        train(module, range(9, 12), optimizer)
        states.append((module.state_dict(), optimizer.state_dict()["state"]))
    assert_equal(*states)


def test_optimizers_may_take_turns():
    states = []
    for module in twins():
        kinds = (ADAGRAD, optim.Adam, optim.SGD)
        optimizers = [kind(module.parameters(), lr=0.1) for kind in kinds]
        for step in range(14):
            train(module, [step], optimizers[step // 2 % 3])
        states.append([module.state_dict(), *(each.state_dict()["state"] for each in optimizers)])
    assert_equal(*states)


def test_lookups_that_do_not_train_send_nothing_home():
    plain, cached = twins(optimizer=ADAGRAD)
    with torch.no_grad():
        assert_equal(*([look_up(each, step) for step in range(9)] for each in (plain, cached)))
    assert cached.statistics("a")["evictions"] > 20 and not cached.statistics("a")["write_backs"]


@pytest.mark.parametrize("mode", ["compiled", "recomputed", "reentrant", "inference"])
def test_torchs_modes(mode):
    plain, cached = twins(optimizer=ADAGRAD)
    run = functools.partial(loss, cached)
    if mode == "compiled":
        run = torch.compile(run, backend="eager")
    for step in range(4):
        if mode == "inference":
            with torch.inference_mode():
                cached.table("a").mul_(1), cached.state_dict(), run(step + 50)
        if mode in ("recomputed", "reentrant"):
            one = torch.ones((), requires_grad=True)
            checkpoint(
                lambda x, k: x * run(k), one, step, use_reentrant=mode == "reentrant"
            ).backward()
        else:
            run(step).backward()
    assert_alike(train(plain, range(4)), cached)


def test_sequences_padding_and_frozen_tables():
    found = []
    for rows in (50, 4):
        torch.manual_seed(0)
        tables = {
            "a": CachedTable(50, 4, rows, padding_idx=-1),
            "b": CachedTable(50, 4, rows, frozen=True),
        }
        module = TableBatchedEmbedding(tables, pooling="none", optimizer=optim.Adam)
        module.table("a")[49] = 7
        ids = torch.randint(44, 50, (9, 8))
        outputs = []
        for each in ids:
            outputs.append(module(each, torch.tensor([0, 4, 8])))
            outputs[-1].sum().backward()
        found.append((outputs, module.state_dict()))
    assert_equal(*found)


def test_a_step_that_does_not_fit_fails_and_loses_nothing():
    plain, cached = (train(each, range(3)) for each in twins(optimizer=ADAGRAD))
    with pytest.raises(rowgrad.CapacityError, match="would need 9 rows.*room for 6"):
        cached({name: torch.arange(9 if name == "b" else 1)[None] for name in FEATURES})
    with pytest.raises(rowgrad.IdError, match="id 40 .*has 40 rows"):
        cached({name: torch.tensor([[40 if name == "b" else 1]]) for name in FEATURES})
    assert_alike(train(plain, range(3, 6)), train(cached, range(3, 6)))


def test_a_table_that_fits_its_cache_is_plain():
    module = TableBatchedEmbedding({"a": CachedTable(9, 2, 9)})
    assert module._layout.spelling == TableBatchedEmbedding({"a": (9, 2)})._layout.spelling
    assert "a=9x2 (cache of 8)" in repr(TableBatchedEmbedding({"a": CachedTable(9, 2, 8)}))


@pytest.mark.parametrize("eviction", [None, "lru"])
def test_beside_a_keyed_table(eviction):
    more = {"keyed": KeyedTable(9, 4, eviction, seed=0)}
    states = []
    for cache in (None, 2):
        module, resumed = build(cache, more=more), build(cache, more=more, seed=1)
        optimizer, later = (ADAGRAD(each.parameters(), lr=0.1) for each in (module, resumed))
        for step in range(6):
            module.prefetch(batch(step))
            train(module, [step], optimizer)
        later.load_state_dict(optimizer.state_dict())
        resumed.load_state_dict(module.state_dict())
        train(resumed, range(5, 9), later)
        keys = resumed.keys("keyed")
        saved = [each for name, each in resumed.state_dict().items() if name.endswith("weight")]
        sums = later.state_dict()["state"][0]["keyed.keyed.sum"], resumed.optimizer_state("a")
        states.append((keys, saved, sums))
    assert_equal(*states)


def test_a_module_that_is_dropped_frees_its_home():
    module = train(build(1, optimizer=ADAGRAD), range(2))
    home = module._homes.home(None, "weight").host
    gc.disable()
    try:
        alive = weakref.ref(home)
        del module, home
        assert alive() is None
    finally:
        gc.enable()


def test_what_is_refused():
    for table, message in (
        (CachedTable(9, 2, 0), "cache_rows is 0"),
        (CachedTable(9, 2, 3, "fifo"), "eviction is 'fifo'"),
        (CachedTable(9, 2, 3, padding_idx=9), "padding id"),
    ):
        with pytest.raises(rowgrad.ArgumentError, match=message):
            TableBatchedEmbedding({"a": table})
    module = build(1)
    with pytest.raises(rowgrad.ArgumentError, match="only by an optimizer from rowgrad"):
        train(module, [0])
    with pytest.raises(rowgrad.ArgumentError, match="only by an optimizer from rowgrad"):
        torch.optim.SGD(module.parameters()).step()
    with pytest.raises(rowgrad.ArgumentError, match="'a' is cached"):
        module.trainable_table("a")
    with pytest.raises(rowgrad.ArgumentError, match="cannot be given more rows"):
        rowgrad.nn.grow(module, {"small": 9})
    with pytest.raises(rowgrad.ArgumentError, match="cannot be traced or exported"):
        torch.export.export(module, (torch.arange(4), torch.arange(5)), strict=False)


@pytest.mark.gpu
def test_a_gpu_draws_a_cached_table_as_a_plain_one_and_moves_it():
    with torch.device("cuda"):
        modules = [train(each, range(2)) for each in twins(optimizer=ADAGRAD)]
    modules = [train(copy.deepcopy(each).cpu(), range(1, 3)).cuda() for each in modules]
    with torch.device("cuda"):
        assert_alike(*(train(each, range(2, 4)) for each in modules))
