"""Every tensor that torch takes works, and a step that cannot work moves nothing."""

import copy

import pytest
import torch
from torch.testing import assert_close

import rowgrad
from plain_torch import OPTIMIZERS, formula, make_batch, make_module
from rowgrad import nn, optim


def misaligned(values):
    """As a mapped file may hold them."""
    memory = torch.frombuffer(bytearray(values.nbytes + 1), dtype=values.dtype, offset=1)
    return memory.view(values.shape).copy_(values.detach())


def negated(values):
    return torch._neg_view(-values) if values.is_floating_point() else values


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_drop_in_trains_a_misaligned_weight_where_it_lies(sparse, backend):
    weight, ids = misaligned(torch.zeros(10, 4)), torch.tensor([1, 2, 1])
    module = nn.convert(torch.nn.Embedding.from_pretrained(weight, freeze=False, sparse=sparse))
    optimizer = optim.SGD(module.parameters(), lr=1)
    call = torch.compile(module, backend=backend, fullgraph=True) if backend else module
    call(ids).sum().backward()
    optimizer.step()
    assert weight[:4, 0].tolist() == [0, -2, -1, 0] and torch.equal(call(ids), weight[ids])


@pytest.mark.parametrize("odd", [misaligned, negated])
def test_odd_inputs_state_and_gradients_give_the_usual_bits(odd):
    usual, module = (make_module(optimizer=optim.Adam) for _ in range(2))
    saved = {key: odd(each) if each.dim() else each for key, each in module.state_dict().items()}
    module.load_state_dict(copy.copy(saved), assign=True)
    ids, offsets = make_batch(0)
    weights, gradient = torch.rand(len(ids)), torch.randn(5, 17)
    usual(ids, offsets, weights).backward(gradient)
    module(odd(ids), odd(offsets), odd(weights)).backward(odd(gradient))
    assert_close(module.state_dict(), usual.state_dict(), rtol=0, atol=0)


def test_a_sparse_gradient_of_the_output(device):
    first = nn.Embedding(5, 3)
    second = nn.TableBatchedEmbedding({"a": (5, 3)}, optimizer=optim.SGD, lr=1)
    index = torch.zeros(1, 1, dtype=torch.long)
    first(torch.tensor([4, 2])).gather(1, index, sparse_grad=True).sum().backward()
    assert first.weight.grad[4].tolist() == [1, 0, 0]
    second.table("a").zero_()
    second(torch.tensor([4, 2]), torch.arange(3)).gather(
        1, index, sparse_grad=True
    ).sum().backward()
    assert second.table("a")[4].tolist() == [-1, 0, 0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_bag_takes_float32_sample_weights(device, dtype):
    rows = (10 * torch.arange(3)[:, None] + torch.arange(2)).to(dtype)
    bag = nn.EmbeddingBag.from_pretrained(rows, mode="sum")
    weights = torch.tensor([[0.5, 2.0]], requires_grad=True)
    output = bag(torch.tensor([[1, 2]]), None, weights)
    output.sum().backward()
    assert output.tolist() == [[45, 47.5]] and weights.grad.tolist() == [[21, 41]]


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_dense_row_may_be_wider_than_a_table(device, kind):
    weight = torch.randn(2, 70_001, requires_grad=True)
    weight.grad = torch.randn_like(weight)
    right, _, _ = formula(kind.__name__, weight.double(), weight.grad.double(), 0, 0, 1, 0.1, 0)
    kind([weight], lr=0.1).step()
    assert_close(weight, right.float(), rtol=1e-4, atol=1e-4)


def spoil_state(optimizer, last):
    optimizer.state[last]["exp_avg"] = torch.zeros(1)


def spoil_ids(optimizer, last):
    last.grad = torch.sparse_coo_tensor([[7]], torch.ones(1, 2), (3, 2), check_invariants=False)


@pytest.mark.parametrize(
    "spoil",
    [
        spoil_state,
        spoil_ids,
        lambda optimizer, _: optimizer.param_groups[1].update(lr=float("nan")),
        lambda optimizer, _: optimizer.param_groups[1].update(betas=(1, 0.5)),
        lambda optimizer, _: optimizer.param_groups[1].update(max_gradient=-1),
        lambda _, last: setattr(last, "data", last.data.double()),
    ],
)
def test_a_step_that_fails_moves_nothing_and_loses_nothing(spoil):
    def start():
        tables, first, last = make_module(), *(torch.ones(3, 2).requires_grad_() for _ in range(2))
        optimizer = optim.Adam([{"params": [first, *tables.parameters()]}, {"params": [last]}])
        for takes_step in (True, False):
            (tables(*make_batch(0)).sum() + first.sum() + last.sum()).backward()
            if takes_step:
                optimizer.step()
        return optimizer, [tables.weight, first], last

    (optimizer, earlier, last), (unspoiled, right, _) = start(), start()
    spoil(optimizer, last)
    with pytest.raises(rowgrad.Error):
        optimizer.step()
    assert_close(earlier, right, rtol=0, atol=0)
    optimizer.param_groups.pop()
    optimizer.step()
    unspoiled.step()
    assert_close(earlier, right, rtol=0, atol=0)


def test_the_65th_lookup_takes_no_room_for_the_widest_table():
    """Padded to that width, the narrow table's rows would take 400 GB."""
    tables = nn.TableBatchedEmbedding({"wide": (2, 50_000), "narrow": (2_000_000, 1)})
    tables.weight.detach().zero_()
    optimizer = optim.SGD(tables.parameters(), lr=1)
    for ids in torch.arange(2_000_000).tensor_split(65):
        offsets = torch.tensor([0, 1, 1 + len(ids)])
        tables(torch.constant_pad_nd(ids, (1, 0)), offsets).sum().backward()
    optimizer.step()
    assert (tables.table("narrow") == -1).all() and (tables.table("wide")[0] == -65).all()


def test_batch_sizes_past_the_limit_are_refused_before_the_output_is_made():
    tables = nn.TableBatchedEmbedding({"a": (1, 65536)})
    with pytest.raises(rowgrad.ArgumentError, match="batch sizes need 2000000001"):
        tables(torch.tensor([0]), torch.tensor([0, 1]), batch_sizes=[2_000_000_000])
