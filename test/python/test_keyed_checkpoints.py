"""Keyed tables are saved, loaded, copied and served by key."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch.testing import assert_close

from keyed_oracle import ADAGRAD, KEYS, bag, exactly, first_rows, keyed, listed, loss_of
from round_trips import through_a_file, through_a_pickle
from rowgrad import ArgumentError, CapacityError, nn, optim
from rowgrad.nn import KeyedTable, TableBatchedEmbedding

FEATURES = {"a": ("grows", "mean"), "b": "plain", "c": ("evicts", "max"), "d": ("grows", "none")}


def start(route, capacity=1, features=FEATURES, **options):
    tables = {
        "grows": KeyedTable(capacity, 4, admit_after=2),
        "plain": (3, 2),
        "evicts": KeyedTable(6, 3, "lfu", admit_after=2, candidates=2),
        "frozen": KeyedTable(2, 2, frozen=True),
    }
    own = {"optimizer": ADAGRAD} if route == "own" else {}
    module = TableBatchedEmbedding(tables, features, **own, **{"dtype": torch.bfloat16, **options})
    return module, module.optimizer or ADAGRAD(module.parameters())


def features(seed):
    places = torch.randint(len(KEYS), (3, 2, 3), generator=torch.Generator().manual_seed(seed))
    a, c, d = torch.tensor(KEYS)[places]
    return {"a": a, "b": places[0, :, 0] % 3, "c": c, "d": d}


def train(module, optimizer, seeds):
    for seed in seeds:
        sum(
            (each.float() - 1).square().sum() for each in module(features(seed)).values()
        ).backward()
        optimizer.step()
    return module.state_dict(), optimizer.state_dict()["state"]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("capacity", [1, 100])
@pytest.mark.parametrize("route", ["own", "outside"])
def test_a_run_resumes_to_the_same_bits_at_any_capacity(route, capacity, order):
    first, second = start(route), start(route, capacity)
    train(*first, range(6))
    train(*second, [50])  # with other keys and seeds
    saved = through_a_file([each.state_dict() for each in first])
    for index in order:
        second[index].load_state_dict(saved[index])
    exactly(train(*second, range(6, 12)), train(*first, range(6, 12)))
    assert first[0].statistics("evicts")["evictions"] > 0


@pytest.mark.parametrize("how", ["assign", "to_empty"])
def test_a_module_on_the_meta_device_takes_a_checkpoint(how):
    first, (module, _) = start("own"), start("own", device="meta")
    saved, _ = train(*first, range(4))
    assert module.state_dict().keys() == saved.keys()
    if how == "to_empty":
        module.to_empty(device="cpu").weight.detach().fill_(float("nan"))
    module.load_state_dict(copy.deepcopy(saved), assign=how == "assign")
    exactly(train(module, module.optimizer, range(4, 8)), train(*first, range(4, 8)))


@pytest.mark.parametrize("route", ["own", "outside"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_a_pickle])
def test_a_copy_trains_on_alike(route, duplicate):
    first = start(route)
    train(*first, range(3))
    second = duplicate(first)
    exactly(train(*second, range(3, 9)), train(*first, range(3, 9)))


def test_an_average_of_parameters_is_refused_and_a_state_dict_mends_it():
    module = keyed(optimizer=ADAGRAD)
    average, untouched = torch.optim.swa_utils.AveragedModel(module).eval(), copy.deepcopy(module)
    loss_of(module, 1).backward()
    average.update_parameters(module)
    with pytest.raises(ArgumentError, match="does not carry its keys"):
        bag(average, 1)
    average.module.load_state_dict(module.state_dict())
    exactly(bag(average, 1), bag(module, 1))
    for _ in range(2):
        loss_of(untouched, 2).backward()


WRITES = {
    "in place": lambda own, other: own.data.mul_(0.5).add_(other.data, alpha=0.5),
    "assigned": lambda own, other: setattr(own, "data", (own.data + other.data) / 2),
}


@pytest.mark.parametrize("optimizer", [None, ADAGRAD])
@pytest.mark.parametrize("write", WRITES)
def test_an_average_through_data_is_refused_however_it_is_read(write, optimizer):
    module = keyed(optimizer=optimizer)
    average = copy.deepcopy(module).eval()
    loss_of(module, 1).backward()
    WRITES[write](average.weight, module.weight)
    for read in (
        lambda: bag(average, 1),
        lambda: bag(average.float(), 1),
        lambda: average.rows("k", []),
        lambda: nn.to_torch(average),
        lambda: pickle.dumps(average),
        average.state_dict,
    ):
        with pytest.raises(ArgumentError, match="does not carry its keys"):
            read()
    average.load_state_dict(module.state_dict())
    exactly(bag(average, 1), bag(module, 1))


@pytest.mark.parametrize("write", [None, *WRITES])
@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("is_unpickled", [False, True])
def test_an_average_in_a_loaded_module_is_warned_of(write, trains, is_unpickled, recwarn):
    module, average = keyed(optimizer=ADAGRAD), keyed(optimizer=ADAGRAD).eval()
    loss_of(module, 2).backward()
    average.load_state_dict(module.state_dict())
    if is_unpickled:
        average = through_a_pickle(average)
    if trains:
        loss_of(module, 1).backward()
    if write:
        WRITES[write](average.weight, module.weight + 1)
    bag(average, 2), bag(average, 2)
    assert sum("does not carry its keys" in str(w.message) for w in recwarn) == bool(
        write and trains
    )


@pytest.mark.parametrize("route", ["own", "outside"])
def test_a_copy_that_is_only_read_moved_or_grown_is_no_average(route):
    first = start(route, dtype=torch.float32)
    train(*first, range(3))
    teacher = copy.deepcopy(first[0]).eval()
    before = teacher(features(0)).pooled.detach()
    train(*first, range(3, 6))
    teacher.weight.data.sum()
    nn.grow(teacher, {"grows": 99})
    for each in (
        teacher,
        teacher.cpu(),
        copy.deepcopy(teacher),
        through_a_pickle(teacher),
    ):
        exactly(each(features(0)).pooled.detach(), before)


def test_a_copy_that_fills_a_cache_is_no_average():
    module = TableBatchedEmbedding({"k": KeyedTable(2, 2), "c": nn.CachedTable(9, 2, 2)})
    teacher, batch = copy.deepcopy(module).eval(), dict.fromkeys("kc", torch.tensor([1]))
    with torch.no_grad():
        before = teacher(batch).pooled
        module(batch)
        teacher.table("c").add_(1)
        exactly(teacher(batch).pooled, before + torch.tensor([0, 0, 1, 1]))


def test_distributed_checkpoint_is_told_why_it_cannot_take_it():
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    with pytest.raises(AttributeError, match=r"keyed\.k\.\* vary in size.*torch\.save"):
        get_model_state_dict(torch.nn.Sequential(keyed()))


@pytest.mark.parametrize("optimizer", [None, ADAGRAD])
def test_a_server_builds_and_loads_it_in_inference_mode(optimizer):
    trained = keyed(optimizer=optimizer)
    loss_of(trained, *KEYS).backward()
    with torch.inference_mode():
        server = keyed(1, optimizer=optimizer)
        for _ in range(2):
            server.load_state_dict(trained.state_dict())
        nn.grow(server, {"k": 99})
        exactly(bag(copy.deepcopy(server), *KEYS), bag(trained, *KEYS))


def test_a_shallow_copy_grows_with_the_original():
    module = keyed(1, optimizer=ADAGRAD)
    twin = copy.copy(module)
    loss_of(module, 1, 2, 3).backward()
    loss_of(twin, *range(9)).backward()
    exactly(bag(twin, *range(9)), bag(module, *range(9)))


def test_a_cast_keeps_the_keys_and_a_reset_drops_them():
    module = keyed(optimizer=ADAGRAD)
    loss_of(module, *KEYS).backward()
    rows = module.rows("k", KEYS)
    exactly(module.half().rows("k", KEYS), rows.half())
    old = loss_of(module.float(), 1)
    module.reset_parameters()
    assert listed(module) == []
    exactly(bag(module, 2).detach(), first_rows([2]))
    with pytest.raises(ArgumentError, match="loaded or reset since"):
        old.backward()


def test_a_checkpoint_does_not_depend_on_the_slots():
    modules = keyed(1, optimizer=ADAGRAD), keyed(50, optimizer=ADAGRAD)
    for module, keys in zip(modules, (KEYS, KEYS[::-1]), strict=True):
        bag(module, *keys).sum().backward()
    exactly(*(module.state_dict() for module in modules))
    assert modules[1].state_dict()["keyed.k.keys"].tolist() == KEYS


BROKEN = [
    ({"keyed.k.keys": torch.tensor([1, 1, 2])}, "key 1 is there twice"),
    ({"keyed.k.keys": torch.ones(3)}, r"keyed\.k\.keys is torch.float32"),
    ({"keyed.k.weight": torch.ones(2, 4)}, r"shape \(2, 4\).*shape \(3, 4\)"),
    ({"keyed.k.sum": torch.ones(3)}, r"keyed\.k\.sum"),
    ({"keyed.k.last_used": torch.tensor([1, -4, 1])}, "-4"),
    ({"keyed.k.seed": torch.tensor(-1)}, "seed"),
    ({"weight": torch.ones(9)}, r"weight is .* \(9,\)"),
    ({"step": torch.ones(2, 2)}, "step"),
    (TableBatchedEmbedding({"k": (1, 4)}, optimizer=ADAGRAD).state_dict(), "differ in name"),
]


@pytest.mark.parametrize(("changes", "message"), BROKEN)
def test_a_bad_checkpoint_changes_nothing(changes, message):
    source, module = keyed(optimizer=ADAGRAD), keyed(1, optimizer=ADAGRAD)
    loss_of(source, 1, 2, 3).backward()
    loss_of(module, 9).backward()
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(ArgumentError, match=message):
        module.load_state_dict(source.state_dict() | changes)
    exactly(module.state_dict(), before)


def test_too_small_a_table_that_evicts_says_both_numbers():
    source, module = keyed(), keyed(2, "lru")
    bag(source, 1, 2, 3)
    bag(module, 9)
    with pytest.raises(ArgumentError, match="has 3 keys, but the capacity is 2"):
        module.load_state_dict(source.state_dict())
    assert listed(module) == [9]


def test_a_table_with_less_room_for_candidates_keeps_the_latest():
    source, module = keyed(9, "lru", 2), keyed(9, "lru", 2, candidates=2)
    for key in (3, 1, 2):
        bag(source, key)
    module.load_state_dict(source.state_dict())
    assert module.state_dict()["keyed.k.candidates"][0].tolist() == [1, 2]


def test_rows_load_without_their_state_and_state_without_being_wanted():
    trained, bare, fresh = keyed(optimizer=ADAGRAD), keyed(), keyed(optimizer=ADAGRAD)
    loss_of(trained, 1, 2).backward()
    assert "keyed.k.sum" in bare.load_state_dict(trained.state_dict(), False).unexpected_keys
    assert "keyed.k.sum" in fresh.load_state_dict(bare.state_dict(), False).missing_keys
    exactly(fresh.rows("k", [1, 2]), trained.rows("k", [1, 2]))
    assert fresh.state_dict()["keyed.k.sum"].eq(0.5).all()


def test_an_optimizers_state_follows_its_keys_through_a_load_of_the_module():
    module = keyed()
    optimizer = optim.Adam(module.parameters())
    for key in (3, 2, 1):
        loss_of(module, key).backward()
        optimizer.step()
    before = copy.deepcopy(optimizer.state_dict()["state"])
    module.load_state_dict(module.state_dict())
    exactly(optimizer.state_dict()["state"], before)


def test_state_that_was_loaded_without_its_keys_stops_training():
    first, (module, optimizer) = start("outside"), start("outside")
    _, state = train(*first, range(3))
    optimizer.load_state_dict(first[1].state_dict())
    exactly(optimizer.state_dict()["state"][0], state[0])
    with pytest.raises(ArgumentError, match="load the module's state dict"):
        module(features(0))


def test_a_load_lets_no_gradient_reach_another_key():
    module = keyed()
    optimizer = ADAGRAD(module.parameters())
    graph = loss_of(module, 2)
    loss_of(module, 1).backward()
    with pytest.raises(ArgumentError, match="waiting for its step"):
        module.load_state_dict(module.state_dict())
    optimizer.zero_grad()
    module.weight.retain_grad()
    loss_of(module, 1).backward()
    module.load_state_dict(module.state_dict())  # a dense one goes with its key
    optimizer.step()
    assert (module.rows("k", [1, 2]) == first_rows([1, 2])).all(1).tolist() == [False, True]
    with pytest.raises(ArgumentError, match="loaded or reset since"):
        graph.backward()


def test_a_dense_gradient_holds_its_rows_through_a_load():
    module = keyed(2, "lru")
    loss_of(module, 1, 2).backward()
    for _ in range(2):
        module.load_state_dict(module.state_dict())
    with pytest.raises(CapacityError):
        bag(module, 3)
    module.zero_grad()
    bag(module, 3, 4)
    assert listed(module) == [3, 4]


def test_save_tables_points_to_the_state_dict(tmp_path):
    pytest.importorskip("safetensors")
    with pytest.raises(ArgumentError, match="state dict"):
        nn.save_tables(keyed(), tmp_path / "tables")


# to_torch


def served(steps=4):
    module, optimizer = start("own", dtype=torch.float32)
    train(module, optimizer, range(steps))
    return module.eval()


@pytest.mark.parametrize("steps", [0, 4])
@pytest.mark.parametrize(("bits", "tolerance"), [(None, 1e-6), (8, 4e-3), (4, 5e-2)])
def test_a_plain_copy_leaves_unknown_keys_out(bits, tolerance, steps):
    module = served(steps)
    plain, given = nn.to_torch(module, bits), features(99)
    for name in "acd":
        given[name][0, 1] = 12345
    assert_close(dict(plain(given)), dict(module(given)), rtol=0, atol=tolerance)
    ragged = given | {"a": nn.Bags(given["a"].flatten(), lengths=torch.tensor([0, 6]))}
    assert_close(plain(ragged).pooled, module(ragged).pooled, rtol=0, atol=tolerance)
    with pytest.raises(ArgumentError, match="keyed"):
        plain.table("grows")


def run_in_onnx(plain, example):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    model = torch.onnx.export(plain, example, verbose=False).model_proto
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda ids: torch.tensor(session.run(None, {"ids": ids.numpy()})[0])


class Server(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = TableBatchedEmbedding({"k": KeyedTable(1, 4)}, {"f": ("k", "mean")})

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.tables({"f": ids})["f"]


EXPORTS = {
    "script": lambda plain, _: torch.jit.script(plain),
    "trace": partial(torch.jit.trace, check_trace=False),
    "export": lambda *arguments: torch.export.export(*arguments).module(),
    "onnx": run_in_onnx,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", EXPORTS)
def test_a_plain_copy_exports(how):
    model, ids = Server(), torch.tensor(KEYS).view(-1, 2)
    model(ids.flatten()[[0, 2, 3, 8, 9, 12, 19]])
    exported = EXPORTS[how](nn.to_torch(model.eval()), (torch.zeros_like(ids),))
    assert_close(exported(ids), model(ids))
