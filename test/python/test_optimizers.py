"""Each optimizer follows its formula, and refuses a bad setting."""

import inspect

import pytest
import torch
from torch.testing import assert_close

from plain_torch import (
    OPTIMIZERS,
    TABLES,
    PlainTables,
    assert_same_tables,
    formula,
    loss_of,
    make_batch,
    make_module,
    touched_rows,
)
from rowgrad import optim
from rowgrad.nn import TableBatchedEmbedding

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_each_optimizer_follows_its_formula_with_the_same_bits_on_every_route(kind):
    decay = {"weight_decay": 0.1} if "weight_decay" in inspect.signature(kind).parameters else {}
    fused, deferred = make_module(optimizer=kind, lr=0.1, **decay), make_module()
    optimizer = kind(deferred.parameters(), lr=0.1, **decay)
    plain = PlainTables(fused).double()
    states = dict.fromkeys(TABLES, (0, 0))
    for step in range(1, 4):
        for module in (fused, deferred, plain):
            loss_of(module, step).backward()
        optimizer.step()
        for name, weight in plain.weights.items():
            old = (weight.detach(), *states[name])
            new = formula(
                kind.__name__, old[0], weight.grad, *old[1:], step, 0.1, sum(decay.values())
            )
            rows = touched_rows(name, *make_batch(step))
            weight.data, *states[name] = (
                torch.where(rows, *pair) for pair in zip(new, old, strict=True)
            )
        plain.zero_grad()
    assert_same_tables(fused, plain.float(), atol=1e-4, rtol=1e-4)
    assert torch.equal(fused.weight, deferred.weight)
    assert fused.step == 3


@pytest.mark.parametrize("start", [0, 1])
def test_ftrl_follows_the_papers_algorithm(start):
    lr, l1, l2, beta = 0.3, 4.0, 0.7, 1.5
    weight = (start * torch.randn(20, 30)).requires_grad_()
    optimizer = optim.FTRL([weight], lr, l1=l1, l2=l2, beta=beta)
    w = weight.detach().double()
    z, n = -w * beta / lr, torch.zeros_like(w)
    for _ in range(50):
        weight.grad = torch.randn(20, 30)
        optimizer.step()
        g = weight.grad.double()
        z += g - ((n + g * g).sqrt() - n.sqrt()) / lr * w
        n += g * g
        w = torch.where(z.abs() <= l1, 0, (z.sign() * l1 - z) / ((beta + n.sqrt()) / lr + l2))
    assert_close(weight.detach(), w.float())
    assert torch.equal(weight == 0, w == 0) and 100 < (w == 0).sum() < 500


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sparse_gradient_gives_the_bits_of_the_fused_step(kind, dtype):
    fused = TableBatchedEmbedding({"t": (9, 5)}, pooling="none", optimizer=kind, dtype=dtype)
    plain = torch.nn.Embedding.from_pretrained(fused.table("t").clone(), freeze=False, sparse=True)
    optimizer = kind(plain.parameters())
    for _ in range(3):
        ids, gradient = torch.randint(7, (12,)), torch.randn(12, 5, dtype=dtype)
        fused(ids, torch.tensor([0, 12])).backward(gradient)
        plain(ids).backward(gradient)
        optimizer.step()
        optimizer.zero_grad()
    assert torch.equal(fused.table("t"), plain.weight)


@pytest.mark.parametrize(
    ("ours", "theirs", "settings"),
    [
        (optim.SGD, torch.optim.SGD, {}),
        (optim.Adagrad, torch.optim.Adagrad, {}),
        (optim.Adam, torch.optim.AdamW, {"weight_decay": 0.1}),
    ],
)
def test_dense_gradients_of_any_shape_follow_torch(ours, theirs, settings):
    results = []
    for kind in (ours, theirs):
        torch.manual_seed(0)
        values = [torch.randn(shape) for shape in [(), (3,), (70000,), (4, 2, 3), (0, 2)]]
        parameters = [value.requires_grad_() for value in [*values, torch.randn(3, 4).T]]
        optimizer = kind(parameters, lr=0.1, **settings)

        def closure(parameters=parameters, optimizer=optimizer):
            optimizer.zero_grad()
            loss = sum(parameter.exp().sum() for parameter in parameters)
            loss.backward()
            return loss

        losses = [optimizer.step(closure) for _ in range(3)]
        results.append([*parameters, *losses])
    assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        (optim.SGD, {"lr": -1}, "lr is -1"),
        (optim.SGD, {"seed": -1}, "seed is -1"),
        (optim.Adagrad, {"eps": float("nan")}, "eps is nan"),
        (optim.RowwiseAdagrad, {"decay": "l1"}, "'l1'"),
        (optim.FTRL, {"l1": -1}, "l1 is -1"),
        (optim.LARS, {"max_gradient": -2}, "max_gradient is -2"),
    ],
)
def test_a_bad_setting_is_refused_at_once(kind, settings, words):
    with pytest.raises(ValueError, match=words):
        kind([torch.ones(1, requires_grad=True)], **settings)
