"""Sequences beside pooled features, and frozen rows, through the flat call that modules make."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import rowgrad
from round_trips import through_a_pickle
from rowgrad._kernels import Batch
from rowgrad._layout import FeatureSpec, Layout, TableSpec, find_layout
from rowgrad.nn._flat_tables import FlatTables

TABLES = [TableSpec("user", 9, 3), TableSpec("item", 12, 8, padding_id=5, frozen_rows=3)]
MIXED = [(1, "none"), (0, "sum"), (1, "mean"), (0, "none"), (1, "max")]
SAMPLES = 4


class Flat(FlatTables):
    def __init__(self, features=MIXED, optimizer=None):
        layout = Layout(TABLES, [FeatureSpec(*each) for each in features], 32)
        super().__init__(layout, optimizer, None, None)
        with torch.no_grad():
            self.weight.normal_()
            self.gradient_norm.zero_()

    def forward(self, ids, offsets, weights, sizes, starts=None):
        return self._lookup(Batch(ids, offsets, weights, None, sizes, starts), None)


def make_batch(length=6, features=MIXED):
    ids, lengths = [], []
    for index, (table, pooling) in enumerate(features):
        is_pooled = pooling in ("sum", "mean", "max")
        lengths.append(torch.randint(4, (SAMPLES,)) if is_pooled else torch.ones(length + index))
        ids.append(torch.randint(TABLES[table].rows, (int(lengths[-1].sum()),)))
    offsets = F.pad(torch.cat(lengths).long().cumsum(0), (1, 0))
    return torch.cat(ids), offsets, None, [len(each) for each in lengths]


def plain(layout, weight, ids, offsets, weights, sizes):
    """The same output from torch's operators."""
    pooled, sequences, bag = [], [], 0
    for (table, pooling), size in zip(layout.features, sizes, strict=True):
        spec, rows = TABLES[table], layout.weights.view(weight, table)
        rows = torch.cat([rows[: spec.frozen_rows].detach(), rows[spec.frozen_rows :]])
        starts, own = offsets[bag : bag + size], slice(offsets[bag], offsets[bag + size])
        bag += size
        scales = torch.ones(len(ids[own])) if weights is None else weights[own]
        if pooling in ("none", "sequence"):
            sequences.append(F.embedding(ids[own], rows, spec.padding_id) * scales[:, None])
            continue
        options = {"mode": pooling, "padding_idx": spec.padding_id}
        options["per_sample_weights"] = scales if pooling == "sum" else None
        pooled.append(F.embedding_bag(ids[own], rows, starts - starts[0], **options))
    matrix = [torch.cat(pooled, 1)] if pooled else []
    return torch.cat([each.flatten() for each in matrix + sequences])


def plain_gradient(module, batches):
    weight = module.weight.detach().clone().requires_grad_()
    for batch in batches:
        plain(module._layout, weight, *batch).sin().sum().backward()
    return weight.grad


@pytest.mark.parametrize("features", [MIXED, [(0, "sequence"), (1, "sequence")]])
def test_output_and_dense_gradient_are_torchs(device, features):
    module, batch = Flat(features), make_batch(features=features)
    output = module(*batch)
    torch.testing.assert_close(output, plain(module._layout, module.weight.detach(), *batch))
    (gradient,) = torch.autograd.grad(output.sin().sum(), module.weight)
    torch.testing.assert_close(gradient, plain_gradient(module, [batch]))


def test_weights_scale_sequences_and_pass_by_max(device):
    features = [(1, "none"), (1, "sum"), (0, "max")]
    module, (ids, offsets, _, sizes) = Flat(features), make_batch(20, features)
    ours = torch.randn(len(ids), requires_grad=True)
    theirs = ours.detach().clone().requires_grad_()
    output = module(ids, offsets, ours, sizes)
    expected = plain(module._layout, module.weight.detach(), ids, offsets, theirs, sizes)
    torch.testing.assert_close(output, expected)
    output.sin().sum().backward()
    expected.sin().sum().backward()
    torch.testing.assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize("count", [1, 3, 70])
def test_queued_batches_are_clipped_and_stepped_together(device, count):
    module, batches = Flat(), [make_batch(length % 9) for length in range(count)]
    optimizer = rowgrad.optim.SGD(module.parameters(), lr=0.5)
    before, gradient = module.weight.detach().clone(), plain_gradient(module, batches)
    for batch in batches:
        module(*batch).sin().sum().backward()
    norm = torch.nn.utils.clip_grad_norm_(module.parameters(), 0.25)
    optimizer.step()
    torch.testing.assert_close(norm, gradient.norm())
    torch.testing.assert_close(module.weight.detach(), before - 0.125 * gradient / gradient.norm())


def test_own_optimizer_steps_a_shared_table_once(device):
    module = Flat(optimizer=lambda parameters: rowgrad.optim.Adagrad(parameters, lr=0.5, eps=0.1))
    before, gradient = (
        module.weight.detach().clone(),
        plain_gradient(module, [batch := make_batch()]),
    )
    module(*batch).sin().sum().backward()
    expected = before - 0.5 * gradient / (gradient.abs() + 0.1)
    torch.testing.assert_close(module.weight.detach(), expected)


def test_a_dense_step_leaves_frozen_rows(device):
    module = Flat()
    optimizer = rowgrad.optim.Adam(module.parameters(), lr=0.5, weight_decay=0.1)
    before = module.table("item").clone()
    (module(*make_batch()).sum() + module.weight.square().sum()).backward()
    optimizer.step()
    moved = (module.table("item") != before).any(1).nonzero().flatten().tolist()
    assert moved == [3, 4, *range(6, 12)]


def test_output_starts_hold_in_backward(device):
    module = Flat([(0, "sum"), (1, "none"), (0, "sum")])
    optimizer = rowgrad.optim.SGD(module.parameters(), lr=1)
    user, item = module.table("user").clone(), module.table("item").clone()
    output = module(torch.tensor([1, 7, 2, 3]), torch.arange(5), None, [1, 1, 2], [14, 6, 0])
    assert torch.equal(output, torch.cat([user[2], user[3], item[7], user[1]]))
    output.backward(gradient := torch.arange(17.0))
    optimizer.step()
    assert torch.equal(module.table("user")[1], user[1] - gradient[14:])
    assert torch.equal(module.table("item")[7], item[7] - gradient[6:14])


def test_sequences_alone_have_a_double_backward(device):
    features = [(0, "sequence"), (1, "sequence")]
    module, batch = Flat(features), make_batch(20, features)

    def second(output, weight):
        (first,) = torch.autograd.grad(output.sin().sum(), weight, create_graph=True)
        return torch.autograd.grad(first.sum() + first.square().sum(), weight)[0]

    ours, theirs = (module.weight.detach().clone().requires_grad_() for _ in range(2))
    output = torch.func.functional_call(module, {"weight": ours}, batch)
    expected = second(plain(module._layout, theirs, *batch), theirs)
    torch.testing.assert_close(second(output, ours), expected)


def test_mistakes_are_named(device):
    module, ids = Flat([(0, "sum"), (1, "none")]), torch.tensor([1, 2, 3])
    with pytest.raises(rowgrad.ArgumentError, match="need a batch size for each feature"):
        module(ids, torch.tensor([0, 2, 3]), None, None)
    with pytest.raises(rowgrad.ArgumentError, match=r"feature 1.*'item'.*at most one id"):
        module(ids, torch.tensor([0, 1, 3]), None, [1, 1])
        module.check()


class ByShape(torch.nn.Module):
    """Takes its sizes from its inputs' shapes, as a model does."""

    def __init__(self, optimizer=None):
        super().__init__()
        self.tables = Flat([(0, "sum"), (1, "none")], optimizer)

    def forward(self, users, history):
        ids = torch.cat([users, history])
        sizes = [users.shape[0], history.shape[0]]
        return self.tables(ids, torch.arange(ids.shape[0] + 1), None, sizes)


def test_one_compiled_graph_serves_every_length(device):
    eager, traced = (ByShape(lambda p: rowgrad.optim.SGD(p, lr=0.5)) for _ in range(2))
    traced.load_state_dict(eager.state_dict())
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(traced, backend=counter, fullgraph=True, dynamic=True)
    for samples, length in ((3, 7), (4, 20), (6, 6)):
        inputs = torch.randint(9, (samples,)), torch.randint(12, (length,))
        for model in (eager, compiled):
            model(*inputs).sin().sum().backward()
        assert torch.equal(traced.tables.weight, eager.tables.weight)
    assert counter.frame_count == 1


def test_an_exported_program_serves_every_length():
    model = ByShape()
    shapes = [{0: torch.export.Dim(name)} for name in ("samples", "length")]
    program = torch.export.export(model, (torch.arange(3), torch.arange(7)), dynamic_shapes=shapes)
    inputs = torch.arange(5), torch.arange(12)
    assert torch.equal(program.module()(*inputs), model(*inputs))


def test_frozen_rows_show_in_a_spelling_only_where_there_are_some():
    layout = Flat()._layout
    user, item = json.loads(layout.spelling)[0]
    assert user == ["user", 9, 3, None, False, None, 0, 0]
    assert item[-1] == 3
    assert through_a_pickle(layout).tables == find_layout(layout.spelling).tables == (*TABLES,)
    thawed = layout.replace(tables=[table._replace(frozen_rows=0) for table in TABLES])
    assert (thawed.shape_mark, thawed.state_mark) == (layout.shape_mark, layout.state_mark)
