"""A table that grows, or is warm-started, trains on as if it had always had the new rows."""

import copy
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from plain_torch import FEATURES, OPTIMIZERS, TABLES, make_batch
from rowgrad import ArgumentError, _core, nn, optim

pytestmark = pytest.mark.usefixtures("device")

SMALL = {"fixed": nn.Table(2, 3, frozen=True), **TABLES}
ROWS = {"fixed": 20, "user": 50, "item": 31}
LARGE = {name: table._replace(rows=ROWS.get(name, table.rows)) for name, table in SMALL.items()}
STARTED = partial(
    optim.RowwiseAdagrad,
    initial_accumulator_value=2.0,
    table_settings={"user": {"initial_accumulator_value": 5.0}},
)
THEIRS = partial(torch.optim.Adagrad, initial_accumulator_value=2.0, foreach=False)
ROUTES = [("own", STARTED), ("outside", STARTED), ("combined", STARTED), ("outside", THEIRS)]
KINDS = [
    *OPTIMIZERS,
    partial(optim.SGD, momentum=0.9),
    partial(optim.Adam, rowwise_bias_correction=True),
]
exactly = partial(assert_close, rtol=0, atol=0)


def start(tables, route, kind):
    own = {"optimizer": kind} if route == "own" else {}
    module = nn.TableBatchedEmbedding(tables, FEATURES, dtype=torch.bfloat16, **own)
    if route == "combined":
        return module, optim.Combined(module, kind)
    return module, module.optimizer or kind(module.parameters())


def train(module, optimizer, seeds, tables=SMALL):
    for seed in seeds:
        loss = (module(*make_batch(seed, tables=tables)) - 1).square().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return loss


def always_large(first, grown, route, kind):
    """It starts with the rows of `first`, and then with the rest of `grown`'s."""
    module, optimizer = start(LARGE, route, kind)
    for name, table in SMALL.items():
        module.table(name).copy_(torch.cat([first.table(name), grown.table(name)[table.rows :]]))
    train(module, optimizer, range(2))
    train(module, optimizer, range(2, 4), LARGE)
    return module


@pytest.mark.parametrize(("route", "kind"), [*ROUTES, *(("own", kind) for kind in KINDS)])
def test_a_grown_table_trains_on_with_the_bits_of_one_that_was_always_large(route, kind):
    module, optimizer = start(SMALL, route, kind)
    first, weight = copy.deepcopy(module), module.weight
    _loss_that_keeps_its_graph = train(module, optimizer, range(2))
    nn.grow(module, ROWS, optimizers=optimizer if kind is THEIRS else ())
    right = always_large(first, module, route, kind)
    new = module.table("user")[9:]
    assert module.weight is weight and new.std() > 0.05 and new.abs().max() <= 0.142
    train(module, optimizer, range(2, 4), LARGE)
    exactly(module.weight, right.weight)
    right.load_state_dict(module.state_dict())


@pytest.mark.parametrize(("route", "kind"), ROUTES)
@pytest.mark.parametrize("has_metadata", [True, False])
def test_a_warm_start_has_those_bits_too(route, kind, has_metadata):
    small, small_optimizer = start(SMALL, route, kind)
    first = copy.deepcopy(small)
    train(small, small_optimizer, range(2))
    module, optimizer = start(LARGE, route, kind)
    right = always_large(first, module, route, kind)
    saved, rows = small.state_dict(), None
    if not has_metadata:
        saved, rows = dict(saved), {name: SMALL[name].rows for name in ROWS}
    outside = () if route == "own" else (optimizer, small_optimizer.state_dict())
    nn.warm_start(module, saved, *outside, rows=rows)
    train(module, optimizer, range(2, 4), LARGE)
    exactly(module.weight, right.weight)
    small.load_state_dict(saved)


def test_a_checkpoint_that_does_not_fit_loads_nothing():
    def model(tables, width=2):
        own = nn.TableBatchedEmbedding(tables, FEATURES, optimizer=optim.Adam)
        return torch.nn.ModuleList([nn.Embedding(3, 2), own, torch.nn.Linear(2, width)])

    thawed = {**SMALL, "fixed": (2, 3)}
    module = model(LARGE)
    before = copy.deepcopy(module.state_dict())
    for saved, rows, message in [
        (dict(model(SMALL).state_dict()), None, "give those by name in `rows`"),
        (model(SMALL).state_dict(), {"itme": 3}, "no table 'itme'"),
        (model({**SMALL, "user": (60, 4)}).state_dict(), None, "from 60 rows to 50"),
        (model(thawed).state_dict(), None, "which of them are frozen"),
        (model(SMALL, 1).state_dict(), None, r"2.weight has the shape \(1, 2\)"),
        (model(SMALL)[:2].state_dict(), None, r"lacks \['2.bias', '2.weight'\]"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            nn.warm_start(module, saved, rows=rows)
        exactly(module.state_dict(), before)


def test_a_compiled_module_follows_the_growth():
    results = []
    for compiles in (False, True):
        torch.manual_seed(0)
        module, optimizer = start(SMALL, "outside", optim.Adam)
        call = torch.compile(module, backend="aot_eager", fullgraph=True) if compiles else module
        train(call, optimizer, [0])
        nn.grow(module, ROWS)
        train(call, optimizer, [1], LARGE)
        results.append(module.weight)
    exactly(*results)


def test_a_call_by_name_reaches_the_new_rows_and_frozen_rows_stay_frozen():
    tables = {"a": nn.Table(2, 1, frozen_rows=1), "b": (2, 1)}
    module = nn.TableBatchedEmbedding(tables, optimizer=optim.Adagrad, lr=1)
    module({"a": torch.tensor([1]), "b": torch.tensor([1])}).pooled.sum().backward()
    nn.grow(module, {"a": 40})
    module.weight.detach().zero_()
    output = module({"a": torch.tensor([0, 39]), "b": torch.tensor([0, 1])})
    (output.pooled.sum() + module.trainable_table("a")[38].sum()).backward()
    assert module.table("a")[[0, 1, 38, 39], 0].tolist() == [0, 0, -1, -1]
    assert_close(module.table("b")[:, 0], torch.tensor([-1, -(0.5**0.5)]))


def fail(*_):
    raise MemoryError("no room")


@pytest.mark.parametrize(
    "case", ["waiting gradient", "shrinking", "unknown", "no memory", "factored state"]
)
def test_a_failure_loses_nothing(case, monkeypatch):
    module, optimizer = start(SMALL, "outside", optim.Adam)
    train(module, optimizer, [0])
    right, right_optimizer = copy.deepcopy((module, optimizer))
    other = torch.optim.SGD([module.weight])
    other.state[module.weight]["factor"] = torch.ones(2 if case == "factored state" else 1)
    rows, message = {
        "waiting gradient": (ROWS, "after step"),
        "shrinking": ({"user": 50, "item": 29}, "from 30 rows to 29"),
        "unknown": ({"itme": 40}, "no table 'itme'"),
        "no memory": (ROWS, "no room"),
        "factored state": (ROWS, "SGD's factor has no value for each element"),
    }[case]
    for each in (module, right) if case == "waiting gradient" else ():
        each(*make_batch(1)).sum().backward()
    with monkeypatch.context() as patch, pytest.raises((ArgumentError, MemoryError), match=message):
        if case == "no memory":
            patch.setattr("rowgrad._optim._optimizer_state.allocate", fail)
        nn.grow(module, rows, optimizers=[other])
    for each in ((module, optimizer), (right, right_optimizer)):
        each[1].step()
        train(*each, [2])
    exactly(module.weight, right.weight)


@pytest.mark.parametrize("route", ["own", "outside", "drop-in"])
def test_a_lookup_from_before_the_growth_is_refused(route):
    if route == "drop-in":
        module, rows = nn.Embedding(3, 2), 4
        output = module(torch.tensor([1]))
    else:
        (module, _optimizer), rows = start(SMALL, route, optim.SGD), ROWS
        output = module(*make_batch(0))
    nn.grow(module, rows)
    before = module.weight.detach().clone()
    with pytest.raises(ArgumentError, match="has grown since this lookup"):
        output.sum().backward()
    assert torch.equal(module.weight, before) and module.weight.grad is None


def test_skipped_ids_are_still_counted():
    module = nn.TableBatchedEmbedding({"t": (2, 2)}, bad_ids="skip")
    for rows in (3, 4):
        module(torch.tensor([2, 3]), torch.tensor([0, 2]))
        nn.grow(module, {"t": rows})
    assert module.check() == 3


# The drop-in modules


def step_on(module, optimizer, gradient, *ids):
    (gradient * module(torch.tensor([ids]))).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("way", ["grow", "data", "data and state dict", "warm start"])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("kind", [optim.Adagrad, optim.RowwiseAdagrad])
@pytest.mark.parametrize("table", [nn.Embedding, partial(nn.EmbeddingBag, mode="sum")])
def test_a_drop_in_keeps_its_rows_and_state(way, sparse, kind, table):
    def made(rows):
        module = table(rows, 2, sparse=sparse)
        module.weight.detach().zero_()
        return module, kind(module.parameters(), lr=1, initial_accumulator_value=16.0)

    module, optimizer = made(2)
    step_on(module, optimizer, 3, 1)
    if way == "grow":
        nn.grow(module, 4)
        assert module.num_embeddings == 4 and module.weight[2:].all()
        module.weight.detach()[2:] = 0
    elif way == "warm start":
        saved = module.state_dict(), optimizer.state_dict()
        module, optimizer = made(4)
        nn.warm_start(module, saved[0], optimizer, saved[1])
    else:
        module.weight.data = torch.cat([module.weight.data, torch.zeros(2, 2)])
    if way == "data and state dict":
        saved, optimizer = optimizer.state_dict(), kind(module.parameters())
        optimizer.load_state_dict(saved)
    step_on(module, optimizer, 12, 1, 3)
    right = [0, -3 / 5 - 12 / 13, 0, -12 / 160**0.5]
    assert_close(module.weight[:, 0], torch.tensor(right))


@pytest.mark.parametrize("sparse", [False, True])
def test_a_drop_ins_waiting_gradient_grows_with_it(sparse):
    module = nn.Embedding(2, 2, sparse=sparse)
    (loss := module(torch.tensor([1])).sum()).backward()
    nn.grow(module, 3)
    (loss.detach() * 0 + module(torch.tensor([1, 2])).sum()).backward()
    assert module.weight.grad.to_dense()[:, 0].tolist() == [0, 2, 1]


def test_rows_that_are_taken_away_are_refused():
    module = nn.Embedding(3, 2)
    optimizer = optim.Adam(module.parameters())
    step_on(module, optimizer, 1, 0)
    with pytest.raises(ArgumentError, match="from 3 rows to 2"):
        nn.grow(module, 2)
    module.weight.data = module.weight.data[1:]
    with pytest.raises(ArgumentError, match="state has 6 elements, but needs 4"):
        step_on(module, optimizer, 1, 0)


def test_hugging_face_resizes_a_tied_table_under_a_live_optimizer(needs_vendor_libraries):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)

    def made(config):
        model = nn.convert(transformers.GPT2LMHeadModel(copy.deepcopy(config)).eval())
        return model, optim.Combined(model, optim.Adagrad, torch.optim.AdamW)

    def step(model, optimizer, *ids):
        model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.backward()
        gradient = model.lm_head.weight.grad.clone()
        optimizer.step()
        optimizer.zero_grad()
        return gradient

    model, optimizer = made(config)
    sums = torch.nn.functional.pad(step(model, optimizer, 1, 2, 7).square(), (0, 0, 0, 2))
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    model.resize_token_embeddings(10, mean_resizing=False)
    warm, warm_optimizer = made(model.config)
    warm.lm_head.weight.detach().copy_(model.lm_head.weight)[:8].zero_()
    nn.warm_start(warm, saved[0], warm_optimizer, saved[1])
    sums += step(model, optimizer, 9, 2, 8).square()
    assert_close(optimizer.state[model.lm_head.weight]["sum"], sums)
    step(warm, warm_optimizer, 9, 2, 8)
    exactly(warm.state_dict(), model.state_dict())


@pytest.mark.parametrize("way", ["tied", "copied"])
def test_a_module_that_shares_the_weight_grows_too(way):
    module = nn.TableBatchedEmbedding(SMALL, FEATURES)
    other = copy.copy(module) if way == "copied" else nn.TableBatchedEmbedding(SMALL, FEATURES)
    other.weight = module.weight
    nn.grow(module, ROWS)
    for name in SMALL:
        exactly(other.table(name), module.table(name))
    batch = make_batch(0, tables=LARGE)
    exactly(other(*batch), module(*batch))


def test_a_module_that_reads_the_weight_as_other_tables_prevents_growth():
    module, other = (nn.TableBatchedEmbedding({"a": shape}) for shape in ((8, 4), (4, 8)))
    other.weight = module.weight
    with pytest.raises(ArgumentError, match="other tables shares the weight"):
        nn.grow(module, {"a": 16})
    assert module.table("a").shape == (8, 4)


def test_an_optimizer_that_failed_to_start_does_not_prevent_growth():
    module = nn.Embedding(8, 4)
    with pytest.raises(TypeError) as kept:  # as a notebook keeps its last error
        optim.SGD(module.weight)
    nn.grow(module, 12)
    assert module.num_embeddings == 12
    del kept


def test_a_vector_that_outgrows_one_row_is_refused_by_a_row_wise_optimizer():
    bias = torch.nn.Parameter(torch.zeros(_core.max_width))
    optimizer = optim.PartialRowwiseAdam([bias])
    bias.grad = torch.ones_like(bias)
    optimizer.step()
    bias.data = torch.zeros(_core.max_width + 1)
    bias.grad = torch.zeros(_core.max_width + 1)
    with pytest.raises(ArgumentError, match="state"):
        optimizer.step()
    assert not bias.any()


@pytest.mark.parametrize("options", [{"padding_idx": -1}, {"frozen_rows": 10}])
def test_a_warm_start_takes_padding_and_frozen_rows_among_the_new_ones(options):
    small = nn.TableBatchedEmbedding({"a": (8, 4)}, optimizer=optim.Adam)
    large = nn.TableBatchedEmbedding({"a": nn.Table(18, 4, **options)}, optimizer=optim.Adam)
    expected = torch.cat([small.table("a"), large.table("a")[8:]])
    nn.warm_start(large, small.state_dict())
    exactly(large.table("a"), expected)


@pytest.mark.parametrize("route", ["outside", "combined"])
def test_a_warm_starts_new_rows_follow_the_settings_that_it_loads(route):
    small, saved = start(SMALL, route, STARTED)
    train(small, saved, [0])
    unset = partial(optim.RowwiseAdagrad, table_settings={"user": {}})
    large, optimizer = start(LARGE, route, unset)
    nn.warm_start(large, small.state_dict(), optimizer, saved.state_dict())
    assert [large.optimizer_state(name)["sum"][-1] for name in ("user", "item")] == [5, 2]


def test_a_warm_start_finds_a_table_in_the_other_part_of_combined():
    def make(rows):
        model = torch.nn.ModuleList([nn.Embedding(4, 2)])
        optimizer = optim.Combined(model, optim.SGD, partial(torch.optim.RMSprop, foreach=False))
        optimizer.add_param_group({"params": model.append(nn.Embedding(rows, 2))[1].parameters()})
        return model, optimizer

    (small, saved), (large, optimizer) = make(4), make(6)
    small[1].weight.grad = torch.ones(4, 2)
    saved.step()
    nn.warm_start(large, small.state_dict(), optimizer, saved.state_dict())
    expected = torch.cat([saved.state[small[1].weight]["square_avg"], torch.zeros(2, 2)])
    exactly(optimizer.state[large[1].weight]["square_avg"], expected)


def test_a_warm_start_refuses_a_keyed_table_beside_a_cached_one_too():
    module = nn.TableBatchedEmbedding({"c": nn.CachedTable(9, 4, 3), "k": nn.KeyedTable(8, 4)})
    with pytest.raises(ValueError, match="does not take keyed tables"):
        nn.warm_start(module, module.state_dict())
