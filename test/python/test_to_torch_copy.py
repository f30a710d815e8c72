"""What the copy from to_torch keeps and drops, and that the original stays as it was."""

import io

import pytest
import torch
from torch import tensor
from torch.nn.utils import parametrize, prune

import rowgrad
from rowgrad.nn import TableBatchedEmbedding, to_torch
from served_tables import TABLES, Holder, make_tables, packed, same


@pytest.mark.parametrize("bits", [None, 8])
def test_training_goes_on_as_if_nothing_had_happened(device, bits):
    def train(copies):
        torch.manual_seed(1)
        model = Holder(tables=make_tables(), words=rowgrad.nn.Embedding(9, 22, sparse=True))
        model.optimizer = rowgrad.optim.Adagrad(model.parameters())
        for _ in range(2):
            (model.tables(*packed(8)) * model.words(tensor([1, 2]))).sum().backward()
            if copies:
                plain, rows = to_torch(model, bits), model.tables.table("b").clone()
            model.optimizer.step()
            model.optimizer.zero_grad()
        if copies:
            assert plain.optimizer is None
            torch.testing.assert_close(plain.tables.table("b"), rows, rtol=0, atol=0.02)
            assert not set(map(id, plain.modules())) & set(map(id, model.modules()))
        return model.state_dict()

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


def test_the_copy_has_no_state_and_keeps_ties_and_hooks():
    first, second = make_tables(optimizer=rowgrad.optim.Adam), make_tables()
    second.weight = first.weight
    first.register_forward_hook(lambda module, inputs, output: output + 1)
    plain = to_torch(Holder(first=first, again=first, second=second).eval())
    assert plain.first is plain.again and not plain.first.training
    assert sum(each.numel() for each in plain.parameters()) == 9 * 4 + 9 * 7
    assert not [*plain.buffers()]
    batch = packed(8)
    same(plain.first(*batch), first(*batch))


def test_what_cannot_be_copied_is_named():
    class Doubled(TableBatchedEmbedding):
        def forward(self, *inputs):
            return 2 * super().forward(*inputs)

    with pytest.raises(rowgrad.ArgumentError, match="'tables' has a forward of its own"):
        to_torch(Holder(tables=Doubled(TABLES)))
    with pytest.raises(rowgrad.ArgumentError, match="'a' is on the meta device"):
        to_torch(make_tables(device="meta"))
    with pytest.raises(rowgrad.ArgumentError, match="bits is 16"):
        to_torch(make_tables(), 16)


class Scaled(torch.nn.Embedding):
    def doubled(self, ids):
        return 2 * self(ids)


def test_it_undoes_convert():
    model = Holder(
        words=torch.nn.Embedding(9, 4, padding_idx=1, sparse=True),
        head=torch.nn.Linear(4, 9),
        bags=torch.nn.EmbeddingBag(9, 4, mode="max"),
        scaled=Scaled(9, 4),
        pruned=prune.l1_unstructured(torch.nn.Embedding(9, 4), "weight", 0.5),
    )
    model.head.weight = model.words.weight
    model.words.register_forward_hook(add_one)
    ids = tensor([[1, 2], [3, 3]])
    before = {name: (type(each), set(vars(each))) for name, each in model.named_children()}
    rowgrad.nn.convert(model)
    wanted = {name: getattr(model, name)(ids) for name in before if name != "head"}

    plain = to_torch(model)
    assert {name: (type(each), set(vars(each))) for name, each in plain.named_children()} == before
    assert plain.head.weight is plain.words.weight is not model.words.weight
    assert isinstance(model.words, rowgrad.nn.Embedding)
    for name, output in wanted.items():
        same(getattr(plain, name)(ids), output)
    torch.save(plain, file := io.BytesIO())
    assert b"rowgrad" not in file.getvalue()


def add_one(_module, _inputs, output):
    return output + 1


def test_it_undoes_convert_under_a_parametrization():
    words = parametrize.register_parametrization(
        torch.nn.Embedding(9, 4), "weight", torch.nn.Tanh()
    )
    ids = tensor([1, 2])
    wanted = rowgrad.nn.convert(words)(ids)
    plain = to_torch(words)
    same(plain(ids), wanted)
    assert type(parametrize.remove_parametrizations(plain, "weight")) is torch.nn.Embedding
    torch.testing.assert_close(to_torch(words, 8)(ids), wanted, rtol=0, atol=0.01)
    same(words(ids), wanted)
