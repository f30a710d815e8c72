"""Embedding and EmbeddingBag under the rest of torch: compilers, transforms, modes and copies."""

import copy

import pytest
import torch
from torch import tensor
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from round_trips import through_a_pickle
from rowgrad import IdError, nn

KINDS = ["Embedding", "EmbeddingBag"]
IDS = tensor([[3, 1, 1], [2, 0, 4]])


def pair(kind, width=4, **options):
    ours = getattr(nn, kind)(5, width, **options)
    return ours, getattr(torch.nn, kind)(5, width, _weight=ours.weight.detach().clone(), **options)


def trained(call, module, ids=IDS):
    output = call(ids)
    output.abs().square().sum().backward()
    return output, module.weight.grad.to_dense()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "options", [{"dtype": torch.float64, "max_norm": 1}, {"width": 65_537}], ids=str
)
def test_what_the_kernels_do_not_serve(kind, options):
    assert_close(*(trained(module, module) for module in pair(kind, **options)), rtol=0, atol=0)


def test_complex_transposed_empty_and_subclassed_tensors():
    class Marked(torch.Tensor):
        pass

    for weight in (torch.randn(5, 4, dtype=torch.complex64), torch.randn(4, 5).T, torch.ones(5, 0)):
        assert torch.equal(nn.Embedding.from_pretrained(weight)(IDS), weight[IDS])
    assert type(nn.Embedding(5, 4)(IDS.as_subclass(Marked))) is Marked


def with_weight(module):
    return lambda weight, ids=IDS: torch.func.functional_call(module, {"weight": weight}, (ids,))


def dual(module):
    with forward_ad.dual_level():
        weight = forward_ad.make_dual(module.weight.detach(), torch.ones(5, 4))
        return forward_ad.unpack_dual(with_weight(module)(weight)).tangent


def autocast(module):
    with torch.autocast("cpu"):
        return trained(module, module)


def after_inference(module):
    with torch.inference_mode():
        output = module(torch.ones(1, 7, dtype=torch.int64))
    return output, trained(module, module, torch.ones(1, 7, dtype=torch.int64))


def copied(duplicate):
    return lambda module: trained(other := duplicate(module), other)


def jit(name):
    return getattr(torch.jit, name, None) or pytest.skip(f"this torch has no jit.{name}")


USES = {
    "grad": lambda m: torch.func.grad(lambda w: with_weight(m)(w).square().sum())(m.weight),
    "vmap": lambda m: torch.vmap(m)(torch.stack([IDS, IDS.flip(0)])),
    "jacobian": lambda m: torch.autograd.functional.jacobian(
        with_weight(m), m.weight, vectorize=True
    ),
    "script": copied(lambda m: jit("script")(m)),
    "trace": copied(lambda m: jit("trace")(m, IDS)),
    "fx": lambda m: trained(torch.fx.symbolic_trace(torch.nn.Sequential(m)), m),
    "export": lambda m: torch.export.export(m, (IDS,)).module()(IDS.flip(0)),
    "checkpoint": lambda m: trained(lambda ids: checkpoint(m, ids, use_reentrant=False), m),
    "no_grad": lambda m: torch.no_grad()(m)(IDS).requires_grad,
    "inference_mode": after_inference,
    "autocast": autocast,
    "deepcopy": copied(copy.deepcopy),
    "pickle": copied(through_a_pickle),
    "in place": lambda m: trained(lambda ids: m(ids).mul_(2), m),
    "meta": lambda m: [each.shape for each in trained(m.to("meta"), m, IDS.to("meta"))],
}


@pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:.*torch.jit")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("use", USES)
def test_it_behaves_as_torchs(use, kind):
    assert_close(*map(USES[use], pair(kind, padding_idx=0)))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_forward_mode_derivative():
    assert_close(*map(dual, pair("Embedding")))


@pytest.mark.parametrize("kind", KINDS)
def test_it_can_start_on_the_meta_device(kind):
    with torch.device("meta"):
        module = getattr(nn, kind)(5, 4, sparse=True)
    theirs = getattr(torch.nn, kind)(5, 4)
    module.to_empty(device="cpu").load_state_dict(theirs.state_dict())
    assert_close(trained(module, module), trained(theirs, theirs))
    assert module.weight.grad.is_coalesced()


class Model(torch.nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.rows = torch.nn.Embedding(9, 4, padding_idx=1, sparse=sparse)
        self.sums = torch.nn.EmbeddingBag(9, 4, mode="sum", sparse=sparse)
        self.peaks = torch.nn.EmbeddingBag(9, 4, mode="max", include_last_offset=True)
        self.capped = torch.nn.Embedding(9, 4, max_norm=1, norm_type=2, scale_grad_by_freq=True)

    def forward(self, grid, offsets, weights):
        ids, starts = grid.flatten(), offsets[:-1]
        total = self.rows(grid).sum(1) + self.sums(grid) + self.capped(grid).sum(1)
        for scale in (1, 2):
            total = total.sin() + self.sums(ids, starts, scale * weights)
        return (total + self.peaks(ids, offsets)).square().sum()


@pytest.mark.parametrize(
    "backend, sparse",
    [
        ("eager", False),
        ("aot_eager", False),
        ("inductor", False),
        ("eager", True),
        ("aot_eager", True),
    ],
)
def test_a_compiled_model_matches_torch_at_any_batch_size(backend, sparse):
    theirs, counter = Model(sparse), CompileCounterWithBackend(backend)
    ours = nn.convert(copy.deepcopy(theirs))
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=counter)
    for size in (5, 11, 2):
        grid, offsets, results = torch.randint(9, (size, 3)), torch.arange(size + 1) * 3, []
        for call, model in ((compiled, ours), (theirs, theirs)):
            weights = torch.linspace(0, 1, 3 * size, requires_grad=True)
            with torch.compiler.set_stance("default" if size == 5 else "fail_on_recompile"):
                loss = call(grid, offsets, weights)
            loss.backward()
            tables = [(each, each.grad.to_dense()) for each in model.parameters()]
            results.append([loss, weights.grad, tables])
        assert_close(*results, rtol=1e-4, atol=1e-4)
    assert (
        sum(
            node.target is torch.ops.rowgrad.lookup.default
            for node in counter.graphs[-1].graph.nodes
        )
        == 6
    )
    assert not sparse or ours.sums.weight.grad.is_coalesced()


def test_inductor_copies_no_table():
    module = nn.EmbeddingBag(1237, 4, max_norm=1.0, sparse=True)
    compiled = torch.compile(module, fullgraph=True)
    output, codes = run_and_get_code(compiled, IDS)
    (code,) = (each for each in codes if "rowgrad.lookup" in each)
    assert "empty_strided_cpu((1237" not in code and "clone" not in code
    output.sum().backward()
    assert module.weight.grad.indices().tolist() == [[0, 1, 2, 3, 4]]
    assert module.weight[:5].norm(dim=1).max() < 1.001
    before = module.weight.detach().clone()
    with pytest.raises(IdError, match="id 1237"):
        compiled(IDS + 1233)
    assert torch.equal(module.weight, before)


def test_a_compiled_bag_checks_its_first_offset():
    compiled = torch.compile(nn.EmbeddingBag(5, 4), fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match=r"offsets\[0\] is 1"):
        compiled(IDS[0], tensor([1]))


def with_gaps(lengths, rows):
    padded = tensor(rows)
    offsets = torch.arange(len(padded) + 1) * padded.shape[1]
    return torch.nested.nested_tensor_from_jagged(padded.flatten(), offsets, lengths)


@pytest.mark.parametrize("way", ["kernels", "quantised", "float64 module", "float64 function"])
def test_every_way_to_pool_leaves_out_the_gaps_of_jagged_ids(way):
    table = torch.arange(5, dtype=torch.float64 if "float64" in way else torch.float32)[:, None]
    bags = nn.EmbeddingBag.from_pretrained(table, mode="sum")
    bags = nn.to_torch(bags, 8) if way == "quantised" else bags

    def pool(ids, weights):
        if way != "float64 function":
            return bags(ids, None, weights)
        return nn.functional.embedding_bag(ids, table, mode="sum", per_sample_weights=weights)

    lengths = tensor([2, 1])
    ids = with_gaps(lengths, [[1, 2, 4], [3, 4, 4]])
    weights = with_gaps(lengths, [[1.0, 10, 5], [2, 5, 5]]).to(table.dtype)
    assert pool(ids, None).tolist() == [[3], [3]]
    assert pool(ids, weights).tolist() == [[21], [6]]
    of_other_bags = with_gaps(tensor([1, 2]), [[1.0, 10, 5], [2, 5, 5]]).to(table.dtype)
    with pytest.raises(ValueError, match="weights"):
        pool(ids, of_other_bags)
