"""The call by name gives plain torch's results, for every form of input."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import tensor
from torch.testing import assert_close

from named_features import (
    FORMS,
    MIXED,
    POOLED,
    TABLES,
    closed,
    counting_module,
    flat,
    in_form,
    jagged,
    make_module,
)
from rowgrad import optim
from rowgrad.nn import Bags


def by_torch(table, padding, pooling, ids, lengths, weights):
    rows = F.embedding(ids, table, padding)
    rows = rows if weights is None else rows * weights[:, None]
    if pooling == "none":
        return rows
    is_kept = ids != (-1 if padding is None else padding)
    bags = torch.repeat_interleave(lengths.long())[is_kept, None].expand(-1, table.shape[1])
    zeros = table.new_zeros(len(lengths), table.shape[1])
    if pooling == "max":
        return (
            F.embedding_bag(
                ids, table, closed(lengths)[:-1].to(ids.dtype), mode="max", padding_idx=padding
            )
            if len(lengths)
            else zeros
        )
    return zeros.scatter_reduce(0, bags, rows[is_kept], pooling, include_self=False)


@st.composite
def problems(draw):
    poolings = draw(st.sampled_from([["sum", "mean", "max", "none"], ["sum", "mean"], ["none"]]))
    feature = st.tuples(
        st.sampled_from(list(TABLES)),
        st.sampled_from(poolings),
        st.sampled_from(FORMS),
        st.sampled_from([torch.int32, torch.int64]),
        st.booleans(),
        st.integers(0, 3),
    )
    return draw(st.lists(feature, min_size=1, max_size=5)), draw(st.sampled_from([3, 0, 1, 4]))


@pytest.mark.parametrize("route", ["dense", "deferred", "fused"])
@given(problems())
def test_a_step_matches_plain_torch(device, route, problem):
    described, samples = problem
    features = {f"f{index}": each[:2] for index, each in enumerate(described)}
    module = make_module(
        features, **({"optimizer": optim.SGD, "lr": 1} if route == "fused" else {})
    )
    plain = {name: module.table(name).clone().requires_grad_() for name in TABLES}
    optimizers = [
        (optim.SGD if route == "deferred" else torch.optim.SGD)(module.parameters(), lr=1),
        torch.optim.SGD(plain.values(), lr=1),
    ]
    inputs, expected, pairs = {}, {}, []
    for name, (table, pooling, form, dtype, is_weighted, width) in zip(
        features, described, strict=True
    ):
        lengths = torch.randint(width + 1, (samples,), dtype=dtype)
        if form in ("1-D", "2-D"):
            lengths.fill_(1 if form == "1-D" else width)
        ids = torch.randint(TABLES[table].rows, (int(lengths.sum()),), dtype=dtype)
        weights = [None, None]
        if is_weighted and pooling != "max":
            pairs.append(
                weights := [
                    each.requires_grad_() for each in torch.rand(len(ids)).repeat(2, 1).unbind()
                ]
            )
        inputs[name] = in_form(form, ids, lengths, weights[0], width)
        padding = TABLES[table].padding_idx
        expected[name] = by_torch(plain[table], padding, pooling, ids, lengths, weights[1])

    outputs = module(dict(reversed(inputs.items())))
    assert list(outputs) == list(features)
    assert_close({name: flat(each) for name, each in outputs.items()}, expected)
    terms = [flat(outputs[name]) + each for name, each in expected.items()]
    sum((each * torch.randn_like(each)).sum() for each in terms).backward()
    for optimizer in optimizers:
        optimizer.step()
    assert_close({name: module.table(name) for name in plain}, plain)
    for actual, wanted in pairs:
        assert_close(actual.grad, wanted.grad)


def test_it_has_the_bits_of_the_packed_call(device):
    named, packed = (make_module(POOLED, optimizer=optim.Adam) for _ in range(2))
    first = named(
        {"user": tensor([7, 8]), "liked": Bags(tensor([3, 2, 9]), lengths=tensor([3, 0]))}
    )
    second = packed(tensor([7, 8, 3, 2, 9]), tensor([0, 1, 2, 5, 5]))
    assert torch.equal(first.pooled, second)
    (first["user"].sin().sum() + first["liked"].sin().sum()).backward()
    second.sin().sum().backward()
    assert torch.equal(named.weight, packed.weight)


@pytest.mark.parametrize("features", [POOLED, MIXED])
def test_pooled_is_no_copy(device, features):
    outputs = make_module(features)({name: tensor([1, 3, 4]) for name in features})
    assert torch.equal(outputs.pooled, torch.cat([outputs["user"], outputs["liked"]], 1))
    assert outputs["user"].data_ptr() == outputs.pooled.data_ptr()
    assert outputs["liked"].data_ptr() == outputs.pooled[:, 4:].data_ptr()


@pytest.mark.parametrize("shape", [(), (3,), (2, 5), (4, 0), (2, 1, 3)])
@pytest.mark.parametrize("other", ["sum", "none", "unnamed"])
def test_a_sequence_has_its_inputs_shape_and_its_tables_width(device, shape, other):
    if other == "unnamed":
        module = make_module(None, pooling="none")
    else:
        module = make_module({"user": ("user", "none"), "item": ("item", other)})
    ids = torch.randint(9, shape)
    outputs = module({"user": ids, "item": tensor([1, 4])})
    assert torch.equal(outputs["user"], module.table("user")[ids])
    assert outputs["user"].is_contiguous()
    assert torch.equal(outputs["item"], module.table("item")[[1, 4]])
    assert hasattr(outputs, "pooled") == (other == "sum")


def test_sequences_of_one_width_take_weights(device):
    module = counting_module({"a": ("t", "none"), "b": ("t", "none")}, output_dtype=torch.float16)
    outputs = module({"a": Bags(tensor([[1, 2]]), tensor([[2, 0.5]])), "b": tensor([3])})
    assert outputs["a"].tolist() == [[[20, 22], [10, 10.5]]] and outputs["b"].tolist() == [[30, 31]]
    assert outputs["a"].dtype == outputs["b"].dtype == torch.float16


def test_a_jagged_sequence_keeps_its_structure(device):
    ids = torch.nested.nested_tensor([tensor([1, 2]), tensor([4])], layout=torch.jagged)
    output = counting_module({"a": ("t", "none")})({"a": ids})["a"]
    assert output.shape == (*ids.shape, 2) and output._maybe_max_seqlen == 2
    assert [each[:, 0].tolist() for each in output.unbind()] == [[10, 20], [40]]


def test_the_gaps_of_a_jagged_tensor_are_not_read(device):
    padded, lengths = tensor([[1, 2, 4], [3, 4, 4]]), tensor([2, 1])
    ids = torch.nested.narrow(padded, 1, 0, lengths, layout=torch.jagged)
    assert counting_module({"a": "t"})({"a": ids})["a"][:, 0].tolist() == [30, 30]


def test_jagged_weights_must_fall_as_the_ids_do(device):
    module, ids = counting_module({"a": "t"}), jagged(tensor([1, 2, 3]), tensor([0, 2, 3]))
    values = tensor([1, 2, 0.5])
    for weights in (values, jagged(values, tensor([0, 2, 3]))):
        assert module({"a": Bags(ids, weights)})["a"][:, 0].tolist() == [50, 15]
    with pytest.raises(ValueError, match="'a': its jagged weights"):
        module({"a": Bags(ids, jagged(values, tensor([0, 1, 3])))})


@pytest.mark.parametrize("offsets", [[0, 2, 3], [0, 2, 3, 3]])
def test_offsets_never_drop_an_empty_last_bag(device, offsets):
    bags = Bags(tensor([1, 2, 4]), offsets=tensor(offsets))
    outputs = counting_module({"a": "t", "b": "t"})({"a": bags, "b": tensor([0, 0, 0])})
    assert outputs["a"][:, 0].tolist() == [30, 40, 0]
    with pytest.raises(ValueError, match="'a'.*include_last_offset"):
        counting_module({"a": "t"})({"a": bags})
