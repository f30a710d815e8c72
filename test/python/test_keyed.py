"""Keyed tables train to the bits of plain ones, on every device."""

from functools import partial

import pytest
import torch

from keyed_oracle import ADAGRAD, KEYS, WIDTH, bag, exactly, first_rows, keyed, listed
from plain_torch import OPTIMIZERS
from rowgrad import ArgumentError, CapacityError, nn, optim
from rowgrad.nn import KeyedTable, Table, TableBatchedEmbedding

FEATURES = {"bags": ("k", "mean"), "ids": "p", "top": ("k", "max"), "history": ("k", "none")}
KINDS = [
    *OPTIMIZERS,
    partial(optim.SGD, momentum=0.9),
    partial(optim.Adam, rowwise_bias_correction=True),
    partial(ADAGRAD, table_settings={"k": {"initial_accumulator_value": 3.0, "lr": 0.5}}),
]
IDS = [*range(1, 30)]


def twins(features=FEATURES, **options):
    """A keyed table that must grow, and a plain one whose row k starts as that of the key k."""
    tables = KeyedTable(1, WIDTH, seed=7), Table(30, WIDTH, padding_idx=0)
    module, plain = (
        TableBatchedEmbedding({"k": each, "p": (5, 3)}, features, **options) for each in tables
    )
    plain.table("k")[1:] = first_rows(IDS, dtype=options.get("dtype"))
    plain.table("p").copy_(module.table("p"))
    return module, plain


def loss_by_name(module, seed):
    random = torch.Generator().manual_seed(seed)
    ids = torch.randint(1, min(3 + 3 * seed, 30), (3, 2, 3), generator=random)
    found = module({"bags": ids[0], "ids": ids[0, :, 0] % 5, "top": ids[1], "history": ids[2]})
    return sum((each.float() - 1).square().sum() for each in found.values())


def assert_alike(module, plain):
    keys = module.keys("k")
    assert len(keys) > 4
    exactly(module.rows("k", keys), plain.table("k")[keys])
    exactly(module.table("p"), plain.table("p"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", KINDS)
def test_it_grows_within_a_graph_and_trains_to_the_bits_of_a_plain_table(kind, dtype):
    module, plain = twins(optimizer=kind, dtype=dtype)
    for each in (module, plain):
        for step in range(3):
            (loss_by_name(each, 2 * step) + loss_by_name(each, 2 * step + 1)).backward()
    assert_alike(module, plain)


@pytest.mark.parametrize("kind", KINDS)
def test_it_grows_within_accumulation_under_scaling_and_clipping(kind):
    module, plain = twins(dtype=torch.bfloat16)
    norms = []
    for each in (module, plain):
        optimizer, scaler = kind(each.parameters()), torch.amp.GradScaler("cpu", init_scale=4.0)
        for step in range(3):
            for part in range(2):
                scaler.scale(loss_by_name(each, 2 * step + part)).backward()
            scaler.unscale_(optimizer)
            norms.append(torch.nn.utils.clip_grad_norm_(each.parameters(), 0.5))
            scaler.step(optimizer)
            scaler.update()
    assert_alike(module, plain)
    exactly(norms[:3], norms[3:])


def test_more_lookups_than_one_plan_takes_are_merged_across_growth():
    module, plain = twins()
    for each in (module, plain):
        optimizer = ADAGRAD(each.parameters())
        for part in range(70):
            loss_by_name(each, part // 8).backward()
        optimizer.step()
    assert_alike(module, plain)


def test_sample_weights_get_their_gradient_after_growth():
    gradients = []
    for each in twins(["k"], optimizer=ADAGRAD):
        weights = torch.ones(2, requires_grad=True)
        first = each(torch.tensor([1, 2]), torch.tensor([0, 2]), weights)
        (first * bag(each, *IDS)).sum().backward()
        gradients.append(weights.grad)
    exactly(*gradients)


def test_a_retained_graph_outlives_growth():
    module, plain = twins()
    for each in (module, plain):
        optimizer = ADAGRAD(each.parameters())
        (first := loss_by_name(each, 0)).backward(retain_graph=True)
        (first + loss_by_name(each, 9)).backward()
        optimizer.step()
    assert_alike(module, plain)


def test_unknown_keys_read_as_zeros_whatever_an_initializer_wrote():
    module = TableBatchedEmbedding({"k": KeyedTable(4, 2, admit_after=2)}, pooling="none")
    torch.nn.init.ones_(module.weight)
    assert bag(module, 5, 6, 6).ne(0).all(1).tolist() == [False, True, True]


def test_a_plain_table_beside_it_can_be_a_head_and_can_grow():
    module, plain = twins(optimizer=ADAGRAD)
    for each in (module, plain):
        (loss_by_name(each, 5) + each.trainable_table("p").square().sum()).backward()
        torch.manual_seed(1)
        nn.grow(each, {"p": 8, "k": 100} if each is module else {"p": 8})
        loss_by_name(each, 6).backward()
    assert_alike(module, plain)
    assert module.statistics("k")["capacity"] == 100
    with pytest.raises(ArgumentError, match="from 100 rows to 99"):
        nn.grow(module, {"k": 99})


def test_first_rows_depend_on_the_seed_and_the_key_alone():
    rows = first_rows(KEYS, capacity=1, initial_bound=0.5)
    exactly(rows.flip(0), first_rows(KEYS[::-1], capacity=99, eviction="lfu", initial_bound=0.5))
    assert 0.4 < rows.abs().max() <= 0.5 and len(rows.unique()) == rows.numel()
    drawn = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        drawn.append(first_rows([5], seed=None).tolist())
    assert drawn[0] == drawn[1] != drawn[2]


def short_run(eviction):
    module = keyed(3 if eviction else 1, eviction, optimizer=ADAGRAD)
    kept = bag(module, -1)
    for key in (1, 3):
        bag(module, key, key + 1).backward(torch.ones(1, WIDTH))
    kept.backward(torch.ones(1, WIDTH))
    return module


@pytest.mark.parametrize("eviction", [pytest.param(None, marks=pytest.mark.brief), "lfu"])
def test_every_device_has_the_same_checkpoint(device, eviction):
    module = short_run(eviction)
    with torch.device("cpu"):
        right = short_run(eviction)
    assert module.weight.device.type == device and module.check() == 0
    exactly(module.state_dict(), right.state_dict(), check_device=False)
    exactly(right.to(device).rows("k", [-1, 4]), module.rows("k", [-1, 4]))


def test_a_full_table_is_reported_on_every_device(device):
    module = keyed(1, "lru", optimizer=ADAGRAD)
    with pytest.raises(CapacityError, match="need 2 rows"):
        bag(module, 1, 2).backward(torch.ones(1, WIDTH))
        module.check()
    assert listed(module) == []


@pytest.mark.gpu
def test_a_gpu_is_waited_for_only_when_the_table_could_be_full(monkeypatch):
    with torch.device("cuda"):
        module, reads = keyed(6), []
        bag(module, 1, 2)
        status = module._owner.tables.status
        monkeypatch.setattr(status, "read", lambda read=status.read: reads.append(read()))
        for _ in range(2):
            bag(module, 1, 2)
        assert not reads
        bag(module, 1, 2)
        assert reads


@pytest.mark.gpu
def test_a_captured_step_inserts_keys_and_stops_growth():
    with torch.device("cuda"), torch.cuda.stream(torch.cuda.Stream()):
        module, right = (keyed(4, optimizer=ADAGRAD) for _ in range(2))
        ids, offsets, ones = torch.tensor([1, 2]), torch.tensor([0, 2]), torch.ones(1, WIDTH)
        module(ids, offsets).backward(ones)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            module(ids, offsets).backward(ones)
        ids += 2
        graph.replay()
        for keys in ((1, 2), (3, 4)):
            bag(right, *keys).backward(ones)
        exactly(module.state_dict(), right.state_dict())
        with pytest.raises(CapacityError, match="captured graph"):
            bag(module, 5)
