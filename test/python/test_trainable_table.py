"""A table that is also used densely."""

import pytest
import torch
import torch.nn.functional as F
from torch import tensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ranks
from rowgrad import optim
from rowgrad.nn import Table, TableBatchedEmbedding

TABLES = {"user": Table(5, 4), "item": Table(7, 3, padding_idx=4, frozen_rows=2)}
# The first that reads a table decides how its rows are looked up.
FEATURES = {
    "pooled": {"user": ("user", "sum"), "item": ("item", "mean")},
    "max": {"user": ("user", "sum"), "item": ("item", "max")},
    "mixed": {"user": ("user", "sum"), "item": ("item", "none"), "again": ("user", "sum")},
    "beside a sequence": {"user": ("user", "none"), "item": ("item", "sum")},
    "unpooled": [("user", "none"), ("item", "none")],
    "unread": {"user": ("user", "sum")},
}
ROUTES = ["fused", "deferred", "dense"]


def build(features, route, tables=TABLES):
    torch.manual_seed(0)
    own = {"optimizer": optim.Adagrad, "lr": 0.5} if route == "fused" else {}
    module = TableBatchedEmbedding(tables, features, **own)
    module.table("item").uniform_(-1, 1)  # the padding row too
    kind = torch.optim.Adagrad if route == "dense" else optim.Adagrad
    return module, kind(module.parameters(), lr=0.5)


def tied_loss(rows, item_table, targets):
    """With products by hand, since an emulated GPU has no cuBLAS."""
    logits = (sum(each[:, None, :3] for each in rows) * item_table).sum(2)
    return F.cross_entropy(logits, targets) + 0.1 * item_table.square().sum()


def loss_of(module, ids):
    outputs = module(dict.fromkeys(module._feature_names, ids))
    return tied_loss(outputs.values(), module.trainable_table("item"), ids)


def train(call, module, optimizer):
    for ids in ([1, 3, 3], [0, 2]):
        call(module, tensor(ids)).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("features", FEATURES)
def test_a_tied_head_and_a_penalty_train_as_in_torch(device, features, route):
    module, optimizer = build(FEATURES[features], route)
    plain = {name: module.table(name).clone().requires_grad_() for name in TABLES}
    is_trained = tensor([0, 0, 1, 1, 0, 1, 1])[:, None]
    plain["item"].register_hook(lambda gradient: gradient * is_trained)
    read = [[*TABLES][feature.table] for feature in module._layout.features]

    def plain_loss(_, ids):
        return tied_loss([plain[name][ids] for name in read], plain["item"], ids)

    assert torch.equal(module.trainable_table("item"), plain["item"])
    train(loss_of, module, optimizer)
    train(plain_loss, None, torch.optim.Adagrad(plain.values(), lr=0.5))
    assert_close({name: module.table(name) for name in TABLES}, plain)


@pytest.mark.parametrize(
    ("features", "route"), [("pooled", "fused"), ("mixed", "deferred"), ("unread", "fused")]
)
def test_it_compiles(device, features, route):
    results = []
    for call in (
        loss_of,
        torch.compile(loss_of, fullgraph=True, dynamic=True, backend="aot_eager"),
    ):
        module, optimizer = build(FEATURES[features], route)
        train(call, module, optimizer)
        results.append(module.weight)
    assert_close(*results)


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("features", ["pooled", "unread"])
def test_a_head_in_a_reentrant_checkpoint_shares_the_modules_step(device, features, is_first):
    def step(call):
        module, _ = build(FEATURES[features], "fused")
        hidden, batch = (
            torch.ones(3, requires_grad=True),
            {"user": tensor([1]), "item": tensor([3])},
        )
        parts = [
            lambda: module({name: batch[name] for name in FEATURES[features]}).pooled.sum(),
            lambda: call(lambda x: (x * module.trainable_table("item")).square().sum(), hidden),
        ]
        sum(part() for part in parts[:: -1 if is_first else 1]).backward()
        return module.state_dict(), hidden.grad

    recomputed = step(lambda head, x: checkpoint(head, x, use_reentrant=True))
    assert_close(recomputed, step(lambda head, x: head(x)))


def test_the_step_stays_fused_and_clipping_sees_it(device):
    module, optimizer = build(FEATURES["mixed"], "deferred")
    (3 * module.trainable_table("user")[1, 0] + 4 * module.trainable_table("item")[2, 0]).backward()
    assert module.weight.grad is None
    assert torch.nn.utils.clip_grad_norm_(module.parameters(), 1) == 5


@pytest.mark.parametrize("route", ROUTES)
def test_a_frozen_table_passes_the_gradient_on_and_stays(device, route):
    module, optimizer = build(None, route, {"user": (5, 3), "item": Table(7, 3, frozen=True)})
    hidden, before = torch.ones(3, requires_grad=True), module.table("item").clone()
    head = (hidden * module.trainable_table("item")).sum()
    (head + module({"user": tensor([1]), "item": tensor([1])}).pooled.sum()).backward()
    optimizer.step()
    assert torch.equal(module.table("item"), before)
    assert_close(hidden.grad, before.sum(0))


def test_without_a_gradient_it_is_the_table_itself():
    module, _ = build(FEATURES["pooled"], "fused")
    with torch.no_grad():
        assert module.trainable_table("item").data_ptr() == module.table("item").data_ptr()
    with pytest.raises(ValueError, match="no table 'items'"):
        module.trainable_table("items")


def test_an_exported_program_trains_it():
    class Head(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.tables = build(FEATURES["pooled"], "dense")[0]

        def forward(self, hidden):
            return hidden @ self.tables.trainable_table("item").T

    head = Head()
    exported = torch.export.export(head, (torch.ones(1, 3),)).module()
    exported(torch.ones(1, 3)).sum().backward()
    gradient = head.tables._layout.weights.view(exported.tables.weight.grad, 1)
    assert gradient[:, 0].tolist() == [0, 0, 1, 1, 0, 1, 1]


class Penalized(torch.nn.Module):
    def __init__(self, features):
        super().__init__()
        self.tables = TableBatchedEmbedding({"a": (3, 1), "b": (3, 1)}, features)
        self.tables.weight.detach().zero_()

    def forward(self, ids, scale):
        outputs = self.tables(dict.fromkeys(self.tables._feature_names, ids))
        return outputs["a"].sum() + scale * self.tables.trainable_table("b").sum()


def train_a_replica(features):
    model, rank = DistributedDataParallel(Penalized(features)), torch.distributed.get_rank()
    optimizer = optim.SGD(model.parameters(), lr=1)
    model(tensor([rank]), 1 + rank).backward()
    optimizer.step()
    return [model.module.tables.table(name)[:, 0].tolist() for name in "ab"]


@pytest.mark.parametrize("features", [["a", "b"], ["a", ("b", "none")], ["a"]])
def test_replicas_average_it(features):
    assert ranks.run(2, train_a_replica, features) == [[[-0.5, -0.5, 0], [-1.5] * 3]] * 2
