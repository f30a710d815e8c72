"""The table-batched module's lookups and gradients, and the bad input that it refuses."""

import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor
from torch.testing import assert_close

import rowgrad
from plain_torch import PlainTables, assert_same_tables, here, make_batch, make_module, on_device
from rowgrad import optim
from rowgrad.nn import Table, TableBatchedEmbedding

pytestmark = pytest.mark.usefixtures("device")


@st.composite
def problems(draw):
    tables = {}
    for name in "abc"[: draw(st.integers(1, 3))]:
        rows = draw(st.integers(1, 12))
        padding = draw(st.none() | st.integers(0, rows - 1))
        tables[name] = Table(rows, draw(st.integers(1, 40)), padding, name == "c")
    poolings = draw(st.sampled_from([["sum", "mean"], ["sum", "mean", "max"], ["none"]]))
    feature = st.tuples(st.sampled_from(list(tables)), st.sampled_from(poolings))
    features = [("a", poolings[-1]), *draw(st.lists(feature, max_size=3))]
    sizes = draw(st.none() | st.tuples(*[st.integers(1, 5)] * len(features)))
    weighted = poolings == ["sum", "mean"] and draw(st.booleans())
    return tables, features, sizes, weighted, draw(st.integers(0, 1000))


@given(problems(), st.sampled_from(["dense", "deferred", "fused"]), st.sampled_from([1, 2, 70]))
def test_a_step_matches_plain_torch(problem, route, uses):
    tables, features, sizes, weighted, seed = problem
    # Torch's side makes thousands of launches for 70, which an emulated GPU cannot afford.
    uses = uses if here() == "cpu" else min(uses, 3)
    torch.manual_seed(seed)
    own = {"optimizer": optim.SGD, "lr": 0.5} if route == "fused" else {}
    module = TableBatchedEmbedding(tables, features, **own)
    plain = PlainTables(module, tables, features)
    kind = optim.SGD if route == "deferred" else torch.optim.SGD
    optimizers = [kind(module.parameters(), lr=0.5), torch.optim.SGD(plain.parameters(), lr=0.5)]

    loss, pairs = 0, []
    for use in range(uses):
        ids, offsets = make_batch(seed + use, sizes or 3, tables, features)
        weights = [None, None]
        if weighted:
            weights = [each.requires_grad_() for each in torch.rand(len(ids)).repeat(2, 1).unbind()]
            pairs.append(weights)
        actual = module(ids.int(), offsets, weights[0], sizes)
        expected = plain(ids, offsets, weights[1], sizes)
        assert_close(actual, expected)
        loss = loss + ((actual + expected) * torch.randn_like(actual)).sum()
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    assert_same_tables(module, plain, atol=1e-4, rtol=1e-4)
    for actual, expected in pairs:
        assert_close(actual.grad, expected.grad)
    assert (module.weight.grad is None) == (route != "dense")


def counting_module(**options):
    """One table of 5 rows, with W[r][c] = 10r + c."""
    module = TableBatchedEmbedding({"users": (5, 4)}, **options)
    module.table("users").copy_(10 * torch.arange(5)[:, None] + torch.arange(4))
    return module


def test_sample_weights_get_their_gradient_from_the_rows_before_the_update():
    module = counting_module(optimizer=optim.SGD, lr=1)
    weights = tensor([2, 0.5], requires_grad=True)
    output = module(tensor([1, 2]), tensor([0, 2]), weights)
    assert output.tolist() == [[30, 32.5, 35, 37.5]]
    output.sum().backward()
    assert weights.grad.tolist() == [46, 86]
    assert module.table("users")[1].tolist() == [8, 9, 10, 11]


def test_an_empty_batch_changes_no_row():
    module = counting_module(optimizer=optim.Adam)
    before = module.weight.clone()
    for offsets, shape in [([0], (0, 4)), ([0, 0, 0], (2, 4))]:
        output = module(torch.empty(0, dtype=torch.long), tensor(offsets))
        assert output.shape == shape and not output.any()
        output.sum().backward()
    assert torch.equal(module.weight, before)


def test_ids_past_the_last_offset_are_not_read():
    ids, offsets = tensor([1, 2, 3, -1, -1]), tensor([0, 2, 3])
    assert counting_module()(ids, offsets)[:, 0].tolist() == [30, 30]
    assert counting_module(pooling="none")(ids, offsets)[:, 0].tolist() == [10, 20, 30, 0, 0]


def test_sixteen_bit_gradients_are_summed_in_float32():
    module = counting_module(dtype=torch.bfloat16)
    module(torch.ones(1000, dtype=torch.long), torch.arange(1001)).sum().backward()
    assert module.weight.grad[4:8].tolist() == [1000] * 4


def test_a_frozen_table_has_no_state_and_stays():
    tables = {"old": Table(5, 4, frozen=True), "new": Table(5, 4)}
    module = TableBatchedEmbedding(tables, optimizer=optim.Adagrad, lr=1)
    old, new = module.table("old").clone(), module.table("new").clone()
    module(tensor([1, 1]), tensor([0, 1, 2])).sum().backward()
    assert torch.equal(module.table("old"), old) and module.optimizer_state("old") == {}
    assert_close(module.table("new")[1], new[1] - 1)
    assert module.optimizer_state("new")["sum"][:, 0].tolist() == [0, 1, 0, 0, 0]
    assert module.sum.numel() == 20


def test_strided_and_expanded_tensors_just_work():
    strided, packed = (counting_module(optimizer=optim.SGD, lr=1) for _ in range(2))
    ids, offsets = tensor([1, 9, 2, 9, 1, 9])[::2], tensor([0, 7, 2, 7, 3])[::2]
    weights = tensor(0.5).expand(3)
    wide = torch.randn(2, 9)
    for gradient in [wide[:, 1:5], wide[:, :8:2], wide[:1, :4].expand(2, 4), torch.randn(4, 2).T]:
        strided(ids, offsets, weights).backward(gradient)
        packed(ids.contiguous(), offsets.contiguous(), weights.contiguous()).backward(
            gradient.contiguous()
        )
        assert torch.equal(strided.weight, packed.weight)


IDS, OFFSETS = tensor([1, 2]), tensor([0, 2])


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((tensor([1, 5]), OFFSETS), IndexError, "id 5 at position 1"),
        ((tensor([1, -1]), OFFSETS), IndexError, "id -1 at position 1"),
        ((IDS, tensor([0, 2, 1])), ValueError, "offset 1 at position 2"),
        ((IDS, tensor([0, 3])), RuntimeError, "offset 3"),
        ((IDS, OFFSETS[:0]), ValueError, "offsets has 0"),
        ((IDS.float(), OFFSETS), RuntimeError, "ids is torch.float32"),
        ((IDS, OFFSETS.short()), RuntimeError, "offsets is torch.int16"),
        ((IDS[None], OFFSETS), ValueError, r"shape \(1, 2\)"),
        ((IDS.to("meta"), OFFSETS), RuntimeError, "on meta"),
        ((IDS, OFFSETS, torch.ones(3)), ValueError, r"shape \(3,\)"),
        ((IDS, OFFSETS, IDS), RuntimeError, "torch.int64"),
        ((IDS, OFFSETS, None, [1, 1]), ValueError, "2 batch sizes"),
        ((IDS, OFFSETS, None, [-1]), ValueError, "-1"),
    ],
)
def test_bad_input_names_the_table_and_changes_nothing(arguments, error, words):
    module = counting_module(optimizer=optim.Adam)
    before = {key: value.clone() for key, value in module.state_dict().items()}
    with pytest.raises(error, match=words) as caught:
        module(*on_device(arguments)).sum().backward()
        rowgrad.check()
    assert "'users'" in str(caught.value) and isinstance(caught.value, rowgrad.Error)
    assert_close(dict(module.state_dict()), before, rtol=0, atol=0)


def test_skipped_ids_are_counted():
    module = counting_module(bad_ids="skip", pooling="mean")
    assert module(tensor([1, 5, -1, 3]), tensor([0, 4])).tolist() == [[20, 21, 22, 23]]
    assert [module.check(), module.check()] == [2, 0]


@pytest.mark.parametrize(
    ("tables", "options", "words"),
    [
        ({}, {}, "at least one table"),
        ({"a": (5, 0)}, {}, "'a'.*width is 0"),
        ({"a": (2**40, 4)}, {}, "'a'.*rows is 1099511627776"),
        ({"a": (5, 4, 5)}, {}, "padding id is 5"),
        ({"a": (5, 4)}, {"features": ["b"]}, "no table 'b'"),
        ({"a": (5, 4)}, {"pooling": "min"}, "'min'"),
        ({"a": Table(5, 4, frozen_rows=6)}, {}, "'a'.*frozen.rows is 6"),
        ({"a": (5, 4)}, {"dtype": torch.float64}, "float64"),
        ({"a": (5, 4)}, {"bad_ids": "ignore"}, "'ignore'"),
        ({"a": (5, 4)}, {"optimizer": torch.optim.SGD}, "outside rowgrad.optim"),
        ({"a": (5, 4)}, {"optimizer": optim.Adam, "betas": (1, 0)}, "beta1 is 1"),
    ],
)
def test_a_bad_description_is_refused(tables, options, words):
    with pytest.raises(ValueError, match=words):
        TableBatchedEmbedding(tables, **options)


def test_settings_need_an_optimizer():
    with pytest.raises(TypeError, match="lr"):
        make_module(lr=0.1)


def test_the_bits_do_not_depend_on_torchs_threads():
    results, threads = [], torch.get_num_threads()
    for count in (1, 3):
        torch.set_num_threads(count)
        module = make_module(optimizer=optim.LAMB)
        module(*make_batch(0, 20000)).square().sum().backward()
        results.append(module.weight)
    torch.set_num_threads(threads)
    assert torch.equal(*results)


def test_a_pickle_finds_table_at_its_path_in_the_first_release():
    assert pickle.loads(b"crowgrad.nn._table_batched\nTable\n.") is rowgrad.nn.Table
