"""Embedding and EmbeddingBag against torch's own, and on the cases that users have met."""

import inspect

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import tensor
from torch.testing import assert_close

import rowgrad
from plain_torch import here, on_device
from rowgrad import nn

pytestmark = pytest.mark.usefixtures("device")
KINDS = ["Embedding", "EmbeddingBag"]
ROWS = 7
INDEX_DTYPES = st.sampled_from([torch.int32, torch.int64])
DTYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])


def counting(kind="EmbeddingBag", dtype=torch.float32, **options):
    """Row r, column c holds 10r + c."""
    weight = (10 * torch.arange(5)[:, None] + torch.arange(4)).to(dtype)
    if kind == "EmbeddingBag":
        options = {"mode": "sum", "include_last_offset": True, **options}
    return getattr(nn, kind).from_pretrained(weight, freeze=False, **options)


def ran_on_kernels(output):
    node = output.grad_fn
    return "_Lookup" in (node.next_functions[0][0] if "View" in node.name() else node).name()


def strided(values):
    return torch.stack([values, values], -1)[..., 0]


def compare(kind, options, dtype, width, inputs, weights=None):
    """Torch's module works in float32, on the same values."""
    # On a GPU, torch's backward launches an empty grid for these.
    assume(here() == "cpu" or inputs[0].numel() > 0)
    ours = getattr(nn, kind)(ROWS, width, dtype=dtype, **options)
    ours.weight.detach().normal_()  # a padding row need not be zero
    theirs = getattr(torch.nn, kind)(ROWS, width, **options)
    theirs.load_state_dict(ours.state_dict())
    results = []
    for module in (ours, theirs):
        own = module.weight.dtype
        extra = [] if weights is None else [strided(weights.to(dtype).to(own)).requires_grad_()]
        output = module(*inputs, *extra)
        assert output.dtype == own and (module is theirs or ran_on_kernels(output))
        output.backward((torch.arange(output.numel()) % 5 - 2).view(output.shape).to(own))
        gradient = module.weight.grad
        assert gradient.is_sparse == options["sparse"]
        found = [output, module.weight, gradient.to_dense(), *(each.grad for each in extra)]
        results.append([each.float() for each in found])
    tolerance = max(1e-5, 4 * torch.finfo(dtype).eps)
    assert_close(*results, rtol=tolerance, atol=tolerance)
    if options["sparse"]:
        assert ours.weight.grad.is_coalesced()
        assert torch.equal(ours.weight.grad.indices(), theirs.weight.grad.coalesce().indices())


@st.composite
def table_options(draw, forms=("dense", "sparse", "by frequency")):
    form = draw(st.sampled_from(forms))
    return {
        "padding_idx": draw(st.sampled_from([None, 0, 3, -1])),
        "max_norm": draw(st.sampled_from([None, None, 0.5, 2])),
        "norm_type": draw(st.sampled_from([2.0, 1])),
        "sparse": form == "sparse",
        "scale_grad_by_freq": form == "by frequency",
    }


def draw_ids(data, shape):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    ids = torch.randint(ROWS, shape, dtype=data.draw(INDEX_DTYPES))
    form = data.draw(st.sampled_from(["plain", "strided", "expanded"]))
    if form == "expanded" and ids.dim() and len(ids):
        return ids[:1].expand(shape)
    return strided(ids) if form == "strided" else ids


@settings(max_examples=100)
@given(
    st.data(), table_options(), DTYPES, st.integers(1, 35), st.lists(st.integers(0, 4), max_size=3)
)
def test_embedding_matches_torch(data, options, dtype, width, shape):
    if not shape and options["sparse"]:
        options["padding_idx"] = None  # torch's backward fails on that
    compare("Embedding", options, dtype, width, [draw_ids(data, shape)])


@settings(max_examples=200)
@given(st.data(), st.sampled_from(["sum", "mean", "max"]), DTYPES, st.integers(1, 35))
def test_embedding_bag_matches_torch(data, mode, dtype, width):
    options = data.draw(table_options(["dense"] if mode == "max" else ["dense", "sparse"]))
    options.update(mode=mode, include_last_offset=data.draw(st.booleans()))
    if mode == "max" and dtype != torch.float32:
        options["max_norm"] = None  # its rounding could change the winner
    if data.draw(st.booleans()):
        ids = draw_ids(data, [data.draw(st.integers(0, 4)), data.draw(st.integers(1, 4))])
        offsets = None
    else:
        lengths = data.draw(st.lists(st.integers(0, 5), min_size=1, max_size=5))
        ids = draw_ids(data, [sum(lengths)])
        offsets = strided(tensor([0, *lengths]).cumsum(0).to(data.draw(INDEX_DTYPES)))
        offsets = offsets if options["include_last_offset"] else offsets[:-1]
    weights = torch.randn(ids.shape) if mode == "sum" and data.draw(st.booleans()) else None
    compare("EmbeddingBag", options, dtype, width, [ids, offsets], weights)


def test_scaling_by_frequency_counts_only_the_ids_that_are_read():
    module = counting(mode="mean", scale_grad_by_freq=True, padding_idx=0)
    module(tensor([1, 1, 2, 0, 3, 3, 1, 3, -1]), tensor([0, 2, 4, 7])).sum().backward()
    assert_close(module.weight.grad[:, 0], tensor([0, (1 + 1 / 3) / 3, 1, 1 / 3, 0]))


@pytest.mark.parametrize("kind", KINDS)
def test_arguments_repr_and_first_values_are_torchs(kind):
    ours, theirs = getattr(nn, kind), getattr(torch.nn, kind)
    defaults = [
        [(name, each.default) for name, each in inspect.signature(cls).parameters.items()]
        for cls in (ours, theirs)
    ]
    assert defaults[0] == defaults[1]
    modules = []
    for cls in (ours, theirs):
        torch.manual_seed(1)
        modules.append(cls(40_000, 32, padding_idx=-2, max_norm=3))  # enough for huge pages
    assert isinstance(modules[0], theirs) and repr(modules[0]) == repr(modules[1])
    assert_close(modules[0].state_dict(), modules[1].state_dict(), rtol=0, atol=0)
    modules[0].load_state_dict(modules[1].state_dict())
    weight = torch.randn(3, 2)
    frozen = ours.from_pretrained(weight)
    assert type(frozen) is ours and frozen.weight.data_ptr() == weight.data_ptr()
    assert not frozen(tensor([[1]])).requires_grad


@pytest.mark.parametrize("is_weighted", [False, True])
def test_jagged_bags(is_weighted):
    offsets, results = tensor([0, 2, 2, 5]), []
    ids = torch.nested.nested_tensor_from_jagged(tensor([1, 2, 4, 4, 0]), offsets)
    for module in (counting(), torch.nn.EmbeddingBag(5, 4, mode="sum", _weight=counting().weight)):
        values = torch.arange(5.0, requires_grad=True)
        weights = torch.nested.nested_tensor_from_jagged(values, offsets) if is_weighted else None
        output = module(ids, per_sample_weights=weights)
        assert ran_on_kernels(output) == isinstance(module, nn.EmbeddingBag)
        output.square().sum().backward()
        results.append([output, module.weight.grad, values.grad])
    assert_close(*results)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_ids_give_nested_rows(layout):
    module, parts = counting("Embedding"), [tensor([1, 2]), tensor([4])]
    output = module(torch.nested.nested_tensor(parts, layout=layout))
    assert_close(list(output.unbind()), [module(part) for part in parts])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sparse_gradients_accumulate_and_stay_coalesced(dtype):
    module = counting("Embedding", dtype, sparse=True)
    tied = torch.nn.EmbeddingBag(5, 4, mode="sum", sparse=True)
    tied.weight = module.weight
    for loss, expected in [
        (lambda: module(tensor([3, 1, 3])).sum(), {1: 1, 3: 2}),
        (lambda: module(tensor([4, 1])).sum() + module(tensor([1])).sum(), {1: 3, 3: 2, 4: 1}),
        (lambda: tied(tensor([[4, 0, 4]])).sum(), {0: 1, 1: 3, 3: 2, 4: 3}),
    ]:
        loss().backward()
        gradient = module.weight.grad
        assert gradient.is_coalesced() and gradient.indices().tolist() == [[*expected]]
        assert gradient.values()[:, 0].tolist() == [*expected.values()]
    assert len(module.weight._post_accumulate_grad_hooks) == 1


def test_a_replaced_weight_and_changed_attributes_take_effect():
    module = counting()
    module(tensor([[1, 2]]))
    module.weight = torch.nn.Parameter(torch.arange(9.0)[:, None])
    module.mode, module.padding_idx, module.sparse = "mean", -1, True
    output = module(tensor([[8, 7, 5]]))
    output.backward()
    assert output.item() == 6 and module.weight.grad.indices().tolist() == [[5, 7]]


@pytest.mark.parametrize("sparse", [False, True])
def test_embedding_has_a_double_backward(sparse):
    results = []
    for cls in (nn.Embedding, torch.nn.Embedding):
        module = cls(5, 4, padding_idx=2, sparse=sparse, _weight=counting().weight.detach() / 10)
        loss = module(tensor([[1, 2], [1, 4]])).pow(3).sum()
        (gradient,) = torch.autograd.grad(loss, module.weight, create_graph=True)
        (gradient.to_dense() + 1).square().sum().backward()
        results.append(module.weight.grad.to_dense())
    assert_close(*results)


def test_a_bags_double_backward_is_refused_as_in_torch():
    module, weights = counting(), torch.ones(1, 2, requires_grad=True)
    loss = module(tensor([[1, 2]]), None, weights).square().sum()
    for gradient in torch.autograd.grad(loss, [module.weight, weights], create_graph=True):
        with pytest.raises(NotImplementedError, match=r"EmbeddingBag\(5, 4\)"):
            gradient.sum().backward(retain_graph=True)


def test_empty_bags():
    module = counting(mode="mean")
    output = module(tensor([0, 1, 2]), tensor([0, 1, 1, 3, 3]))
    output.sum().backward()
    assert output.tolist() == [[0, 1, 2, 3], [0] * 4, [15, 16, 17, 18], [0] * 4]
    assert module.weight.grad[:, 0].tolist() == [1, 0.5, 0.5, 0, 0]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("bags", [0, 2])
def test_a_batch_without_ids(bags, sparse):
    module, ids = counting(sparse=sparse), torch.zeros(0, dtype=torch.int64)
    for output in (module(ids, ids.new_zeros(bags + 1)), module(ids.view(bags, 0))):
        output.sum().backward()
        assert torch.equal(output, torch.zeros(bags, 4))
    assert not module.weight.grad.to_dense().any()


@pytest.mark.parametrize("max_norm", [None, 70])
def test_ids_past_the_last_offset_are_not_read(max_norm):
    module = counting(max_norm=max_norm)
    output = module(tensor([1, 2, 3, -1, 4]), tensor([0, 2, 3]))
    assert output.tolist() == [[30, 32, 34, 36], [30, 31, 32, 33]]
    assert torch.equal(module.weight, counting().weight)


def test_padding_is_left_out_of_the_mean():
    module = counting(mode="mean", padding_idx=0)
    output = module(tensor([[1, 0, 0, 3]]))
    output.sum().backward()
    assert output.tolist() == [[20, 21, 22, 23]]
    assert module.weight.grad[:, 0].tolist() == [0, 0.5, 0, 0.5, 0]


def test_sample_weights():
    weights = tensor([[2, 0.5]], requires_grad=True)
    output = counting().requires_grad_(False)(tensor([[1, 2]]), None, weights)
    output.sum().backward()
    assert output.tolist() == [[30, 32.5, 35, 37.5]] and weights.grad.tolist() == [[46, 86]]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_16_bit_gradients_are_summed_in_32(kind, sparse):
    module = counting(kind, torch.bfloat16, sparse=sparse)
    module(torch.ones(1000, 1, dtype=torch.int64)).sum().backward()
    assert module.weight.grad.to_dense()[1].tolist() == [1000] * 4


def test_a_row_past_2_to_the_31_elements():
    weight = torch.empty(2**24 + 1, 128, dtype=torch.float16)  # untouched pages cost no memory
    weight[-1] = 1
    module = nn.Embedding.from_pretrained(weight, freeze=False, sparse=True)
    output = module(tensor([2**24], dtype=torch.int32))
    output.sum().backward()
    assert output.eq(1).all() and module.weight.grad.indices().tolist() == [[2**24]]


IDS, OFFSETS = tensor([4, 2, 3]), tensor([0, 2, 3])
MISTAKES = {
    "id too large": ("Embedding", {}, [tensor([4, 5])]),
    "negative id": ("Embedding", {}, [tensor([4, -1])]),
    "float ids": ("Embedding", {}, [IDS.float()]),
    "a list": ("Embedding", {}, [[1, 2]]),
    "bag id too large": ("EmbeddingBag", {}, [tensor([[4, 5]])]),
    "negative bag id": ("EmbeddingBag", {}, [tensor([[4, -1]])]),
    "no offsets": ("EmbeddingBag", {}, [IDS]),
    "empty offsets": ("EmbeddingBag", {}, [IDS, OFFSETS[:0]]),
    "offsets with 2-D ids": ("EmbeddingBag", {}, [IDS[None], OFFSETS]),
    "3-D ids": ("EmbeddingBag", {}, [IDS[None, None]]),
    "2-D offsets": ("EmbeddingBag", {}, [IDS, OFFSETS[None]]),
    "float offsets": ("EmbeddingBag", {}, [IDS, OFFSETS.float()]),
    "first offset": ("EmbeddingBag", {}, [IDS, tensor([1, 3])]),
    "overrun": ("EmbeddingBag", {"include_last_offset": False}, [IDS, tensor([0, 4])]),
    "weights' shape": ("EmbeddingBag", {}, [IDS, OFFSETS, torch.ones(2)]),
    "weights' dtype": ("EmbeddingBag", {}, [IDS, OFFSETS, torch.ones(3).half()]),
    "weighted mean": ("EmbeddingBag", {"mode": "mean"}, [IDS, OFFSETS, torch.ones(3)]),
    "sparse max": ("EmbeddingBag", {"mode": "max", "sparse": True}, [IDS, OFFSETS]),
    "mode": ("EmbeddingBag", {"mode": "none"}, [IDS, OFFSETS]),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_raises_what_torch_does_and_changes_nothing(mistake, dtype):
    if here() != "cpu":
        pytest.skip("on a GPU, torch asserts and ends the process's use of it")
    kind, options, inputs = MISTAKES[mistake]
    module = counting(kind, dtype, **options)
    with pytest.raises(Exception) as theirs:
        getattr(torch.nn, kind).forward(module, *inputs)
    for module.max_norm in (None, 1.0):
        with pytest.raises(theirs.type, match=rf"{kind}\(5, 4\)"):
            module(*inputs)
    assert torch.equal(module.weight, counting(dtype=dtype).weight)


@pytest.mark.parametrize("max_norm", [None, 1.0])
@pytest.mark.parametrize(
    "inputs, message",
    [
        ([IDS, tensor([0, 3, 2])], "offset 2 at position 2"),
        ([IDS.to("meta"), OFFSETS], "meta"),
        ([IDS, OFFSETS.to("meta")], "meta"),
        ([IDS, OFFSETS, torch.ones(3, device="meta")], "meta"),
    ],
)
def test_mistakes_that_torch_may_miss(inputs, message, max_norm):
    module = counting(max_norm=max_norm)
    with pytest.raises(rowgrad.ArgumentError, match=message):
        module(*on_device(inputs))
        rowgrad.check()
    assert torch.equal(module.weight, counting().weight)
