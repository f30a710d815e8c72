"""to_torch gives the results of the model that it copies."""

import copy
import io
import itertools
import warnings

import pytest
import torch
from torch import tensor
from torch.nn.utils import parametrize, prune

import rowgrad
from rowgrad.fbgemm import (
    ComputeDevice,
    DenseTableBatchedEmbeddingBagsCodegen,
    EmbeddingLocation,
    PoolingMode,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from rowgrad.nn import Bags, Table, TableBatchedEmbedding, to_torch

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")

TABLES = {"a": Table(9, 4, padding_idx=2), "b": (9, 7), "unused": (0, 3)}
FEATURES = {
    "sums": [("b", "sum"), ("a", "mean"), ("a", "sum"), ("b", "mean")],
    "maxima": [("a", "max"), ("b", "sum"), ("b", "max")],
    "rows": [("b", "none"), ("a", "none")],
}


def batched(features="sums", **options):
    tables = TableBatchedEmbedding(TABLES, FEATURES[features], **options)
    for name in TABLES:
        tables.table(name).normal_()  # the padding row too
    return tables


def packed(bags, least=0, most=9, dtype=torch.int64):
    """Some bags are empty, and bad ids lie before the first and after the last."""
    offsets = torch.cat([tensor([2]), torch.randint(4, (bags,))]).cumsum(0)
    ids = torch.cat([tensor([-5, 99]), torch.randint(least, most, (int(offsets[-1]) - 2,))])
    return torch.cat([ids, tensor([99])]).to(dtype), offsets.to(dtype)


def same(found, wanted):
    torch.testing.assert_close(found, wanted.detach(), equal_nan=True)


def with_rows_of(plain, tables):
    """The kernels, on the rows that quantising has left."""
    twin = copy.deepcopy(tables)
    for name in TABLES:
        twin.table(name).copy_(plain.table(name))
    return twin


# Table-batched modules


@pytest.mark.parametrize("bits", [None, 8, 4])
@pytest.mark.parametrize("bad_ids", ["fail", "skip"])
@pytest.mark.parametrize("features", FEATURES)
def test_packed_calls(device, features, bad_ids, bits):
    tables = batched(features, bad_ids=bad_ids)
    plain = to_torch(tables, bits)
    twin, count = with_rows_of(plain, tables), len(FEATURES[features])
    bounds = (-3, 12) if bad_ids == "skip" else (0, 9)
    for module in (plain, torch.jit.script(plain)):
        for size, dtype in ((0, torch.int64), (1, torch.int64), (6, torch.int32)):
            ids, offsets = packed(size * count, *bounds, dtype)
            same(module(ids, offsets), twin(ids, offsets))
        nothing = ids[:0], torch.zeros_like(offsets)
        same(module(*nothing), twin(*nothing))
        if features == "sums":
            weights = torch.randn(len(ids))
            same(module(ids, offsets, weights), twin(ids, offsets, weights))
        sizes = [5, 0, 2, 3][:count]
        ids, offsets = packed(sum(sizes), *bounds)
        same(module(ids, offsets, batch_sizes=sizes), twin(ids, offsets, batch_sizes=sizes))


@pytest.mark.parametrize("output_dtype", [None, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_dtypes(device, dtype, output_dtype):
    for features in FEATURES:
        tables = batched(features, dtype=dtype, output_dtype=output_dtype)
        ids, offsets = packed(24)
        weights = torch.randn(len(ids)) if features == "sums" else None
        wanted = tables(ids, offsets, weights)
        same(to_torch(tables)(ids, offsets, weights), wanted)
        assert to_torch(tables, 8)(ids, offsets, weights).dtype == wanted.dtype


def test_rows_that_are_left_out_may_hold_anything(device):
    tables = batched("maxima", bad_ids="skip")
    tables.table("a")[2] = tables.table("b")[0] = torch.inf
    tables.table("a")[3], tables.table("b")[4] = -torch.inf, torch.nan
    batch = tensor([2, 3, 2, -1, 1, 9, 4, 1, -1]), tensor([0, 2, 3, 5, 6, 8, 9])
    same(to_torch(tables)(*batch), tables(*batch))


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize(
    ("ids", "offsets", "more", "error", "words"),
    [
        ([1, -1], [0, 1, 2, 2, 2], {}, rowgrad.IdError, "'a': id -1"),
        ([9, 1], [0, 1, 2, 2, 2], {}, rowgrad.IdError, "'b': id 9"),
        ([1, 1], [0, 2, 1, 2, 2], {}, rowgrad.ArgumentError, "offset 2 is 1"),
        ([1, 1], [0, 1, 2, 2, 3], {}, rowgrad.ArgumentError, "offset 4 is 3"),
        ([1, 1], [-1, 1, 2, 2, 2], {}, rowgrad.ArgumentError, "offset 0 is -1"),
        ([1, 1], [0, 1, 2, 2, 2, 2], {}, rowgrad.ArgumentError, "6 offsets"),
        ([1.0, 1.5], [0, 1, 2, 2, 2], {}, rowgrad.ArgumentError, "float32"),
        ([1, 1], [0, 1, 2], {"batch_sizes": [2, 0]}, rowgrad.ArgumentError, "2 sizes"),
        ([1, 1], [0, 1, 2], {"batch_sizes": [3, -1, 0, 0]}, rowgrad.ArgumentError, "is -1"),
        ([1], [0] * 5, {"per_sample_weights": torch.ones(2)}, rowgrad.ArgumentError, "2 sample"),
    ],
)
def test_bad_input_is_refused_as_in_training(ids, offsets, more, error, words, bits):
    tables = batched()
    with pytest.raises(error):
        tables(tensor(ids), tensor(offsets), **more)
    with pytest.raises(error, match=words):
        to_torch(tables, bits)(tensor(ids), tensor(offsets), **more)


@pytest.mark.parametrize("mode", PoolingMode)
def test_fbgemms_call(mode):
    specs = [(rows, 8, EmbeddingLocation.HOST, ComputeDevice.CPU) for rows in (9, 12)]
    tables = SplitTableBatchedEmbeddingBagsCodegen(specs, [1, 0, 1], pooling_mode=mode)
    tables.init_embedding_weights_uniform(-1, 1)
    plain, (ids, offsets) = to_torch(tables), packed(12, -1, 10)
    call = {"indices": ids, "offsets": offsets, "per_sample_weights": torch.randn(len(ids))}
    by_rank = {**call, "batch_size_per_feature_per_rank": [[1, 2], [0, 4], [3, 2]]}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # of the ids that are left out
        for module in (plain, torch.jit.script(plain)):
            same(module(**call), tables(**call))
            same(module.split_embedding_weights()[1], tables.split_embedding_weights()[1])
            if mode is not PoolingMode.NONE:
                same(module(**by_rank), tables(**by_rank))
        if mode is not PoolingMode.NONE:
            by_rank["vbe_output_offsets"] = tensor([[0, 8, 8], [40, 56, 88]])
            found = plain(**by_rank, vbe_output=torch.zeros(110))
            same(found, tables(**by_rank, vbe_output=torch.zeros(110)))


def test_fbgemms_dense_module():
    tables = DenseTableBatchedEmbeddingBagsCodegen([(9, 4), (9, 8)], use_cpu=True)
    batch = packed(8)
    same(torch.jit.script(to_torch(tables))(*batch), tables(*batch))


def test_packed_sequences(device):
    tables = TableBatchedEmbedding(TABLES, [("a", "none"), ("b", "max"), ("a", "mean")])
    tables.table("a").normal_()
    ids, offsets, sizes = tensor([2, 1, 3, 4, 2, 5]), tensor([0, 1, 1, 2, 4, 4, 4, 6]), [3, 2, 2]
    plain, weights = to_torch(tables), torch.randn(6)
    same(plain(ids, offsets, weights, sizes), tables(ids, offsets, weights, sizes))
    with pytest.raises(rowgrad.ArgumentError, match="several ids"):
        plain(ids, tensor([0, 2, 2, 2, 4, 4, 4, 6]), None, sizes)


# Features by name

NAMED = {
    "one": ("a", "sum"),
    "history": ("a", "none"),
    "liked": ("a", "mean"),
    "best": ("b", "max"),
}


def named(features=NAMED, **options):
    tables = TableBatchedEmbedding(TABLES, features, **options)
    for name in TABLES:
        tables.table(name).normal_()
    return tables


def forms_of_input(least, most):
    """For three samples, each with its weights."""
    offsets = tensor([0, 3, 3, 7])
    ids, weights = torch.randint(least, most, (7,)), torch.randn(7)
    yield Bags(ids[:3].int(), weights[:3])
    yield Bags(ids[:6].view(3, 2), weights[:6].view(3, 2))
    yield Bags(ids[:0].view(3, 0), weights[:0].view(3, 0))
    yield Bags(torch.nested.nested_tensor_from_jagged(ids, offsets), weights)
    yield Bags(ids, weights, lengths=offsets.diff())
    yield Bags(ids, weights, offsets=offsets[:-1].int(), include_last_offset=False)


def same_outputs(found, wanted):
    assert [*found] == [*wanted]
    for name, output in wanted.items():
        if output.is_nested:
            same(found[name].offsets(), output.offsets())
        same(*(each.values() if each.is_nested else each for each in (found[name], output)))


@pytest.mark.parametrize("bits", [None, 8, 4])
@pytest.mark.parametrize("bad_ids", ["fail", "skip"])
@pytest.mark.parametrize("features", [NAMED, {"x": ("a", "none"), "y": ("b", "none")}])
def test_calls_by_name(device, features, bad_ids, bits):
    tables = named(features, bad_ids=bad_ids)
    plain = to_torch(tables, bits)
    twin = with_rows_of(plain, tables)
    for bags in forms_of_input(*((-3, 12) if bad_ids == "skip" else (0, 9))):
        bare = bags._replace(weights=None)
        for weighted in (bags, bare):
            given = {name: bare if name == "best" else weighted for name in reversed(features)}
            found, wanted = plain(given), twin(given)
            same_outputs(found, wanted)
            if features is NAMED:
                same(found.pooled, wanted.pooled)
    same(plain.trainable_table("a"), twin.trainable_table("a"))


def test_a_keyed_jagged_tensor():
    torchrec = pytest.importorskip("torchrec")
    tables = TableBatchedEmbedding({"a": (9, 4), "b": (9, 7)})
    given = torchrec.KeyedJaggedTensor(["b", "a"], tensor([1, 2, 3]), lengths=tensor([2, 0, 0, 1]))
    same_outputs(to_torch(tables)(given), tables(given))


def test_bounds_that_do_not_fit_are_named():
    plain = to_torch(named({"liked": ("a", "mean")}))
    for lengths in ([1, 1], [4, -1], [2, 2]):
        with pytest.raises(rowgrad.ArgumentError, match="feature 'liked'"):
            plain({"liked": Bags(tensor([1, 2, 3]), lengths=tensor(lengths))})


def test_a_scripted_module_takes_tensors_by_name():
    tables = named()
    scripted, ids = torch.jit.script(to_torch(tables)), torch.randint(9, (3, 2))
    given = {"one": ids[:, 0], "history": ids[None], "liked": ids, "best": ids}
    same_outputs(scripted(given), tables(given))
    with pytest.raises(torch.jit.Error, match="needs .*liked"):
        scripted({"one": ids})


def test_it_compiles():
    tables, ids = named(), torch.randint(9, (3, 2))
    compiled = torch.compile(to_torch(tables), fullgraph=True, backend="eager")
    ragged = Bags(ids.flatten(), lengths=tensor([4, 0, 2]))
    given = {"one": ids[:, 0], "history": ids, "liked": ragged, "best": ids}
    same_outputs(compiled(given), tables(given))
    same(compiled(given).pooled, tables(given).pooled)


# The copy


class Holder(torch.nn.Module):
    def __init__(self, **members):
        super().__init__()
        for name, member in members.items():
            setattr(self, name, member)


@pytest.mark.parametrize("bits", [None, 8])
def test_training_goes_on_as_if_nothing_had_happened(device, bits):
    def train(copies):
        torch.manual_seed(1)
        model = Holder(tables=batched(), words=rowgrad.nn.Embedding(9, 22, sparse=True))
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
    first, second = batched(optimizer=rowgrad.optim.Adam), batched()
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
        to_torch(batched(device="meta"))
    with pytest.raises(rowgrad.ArgumentError, match="bits is 16"):
        to_torch(batched(), 16)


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


# Quantised tables


@pytest.mark.parametrize("bits", [8, 4])
def test_the_bytes_are_torchs_and_are_read_as_torch_reads_them(bits):
    name = "embedding_bag_byte" if bits == 8 else "embedding_bag_4bit"
    pack, unpack = (
        getattr(torch.ops.quantized, f"{name}_{each}") for each in ("prepack", "unpack")
    )
    sizes = torch.logspace(-42, 36, 500) if bits == 8 else torch.logspace(-9, 4, 500)
    rows = (torch.rand(500, 6) + torch.randn(500, 1)) * sizes[:, None]
    rows[0], rows[1] = 0, -3
    plain = to_torch(rowgrad.nn.Embedding.from_pretrained(rows), bits)
    (saved,) = plain.state_dict().values()
    assert torch.equal(saved, pack(rows))
    # Torch's operator may fuse the product and the sum.
    room = rows.abs().amax(1, keepdim=True) * 2**-22
    assert ((plain(torch.arange(500)) - unpack(saved)).abs() <= room).all()
    assert torch.equal(plain.weight.amin(1), unpack(saved).amin(1))


@pytest.mark.parametrize("bits", [8, 4])
def test_a_value_moves_by_half_a_step_at_most(device, bits):
    tables = batched()
    rows = tables.table("b")  # of an odd width
    step = (rows.amax(1) - rows.amin(1))[:, None] / (2**bits - 1)
    assert ((to_torch(tables, bits).table("b") - rows).abs() <= 0.52 * step).all()


@pytest.mark.parametrize("bits", [8, 4])
def test_quantised_bags(device, bits):
    ids, offsets = tensor([1, 2, 2, 5, 8, 1]), tensor([0, 2, 2, 3, 5])
    for mode, is_closed, padding in itertools.product(("sum", "mean", "max"), (0, 1), (None, -7)):
        options = {"mode": mode, "include_last_offset": bool(is_closed), "padding_idx": padding}
        bags = rowgrad.nn.EmbeddingBag(9, 5, **options)
        plain = to_torch(bags, bits)
        bags.weight.detach().copy_(plain.weight)
        weights = torch.randn(6) if mode == "sum" else None
        square = None if weights is None else weights.view(2, 3)
        for module in (plain, torch.jit.script(plain)):
            same(module(ids, offsets, weights), bags(ids, offsets, weights))
            same(module(ids.view(2, 3), None, square), bags(ids.view(2, 3), None, square))
        jagged = torch.nested.nested_tensor_from_jagged(ids, tensor([0, 2, 2, 6]))
        same(plain(jagged), bags(jagged))
    with pytest.raises(rowgrad.ArgumentError, match="first offset"):
        plain(ids, offsets + 1)


def test_a_quantised_embedding_takes_jagged_ids():
    plain = to_torch(rowgrad.nn.Embedding(9, 5), 4)
    ids = torch.nested.nested_tensor_from_jagged(tensor([1, 8, 3]), tensor([0, 1, 1, 3]))
    found = plain(ids)
    assert found.shape == (*ids.shape, 5)
    same(found.values(), plain.weight[ids.values()])
    same(torch.jit.script(plain)(ids.values()), found.values())


def test_max_norm_is_applied_before_quantising():
    words = rowgrad.nn.Embedding.from_pretrained(tensor([[3.0, 4.0], [0.1, 0.2]]), max_norm=1)
    found = torch.jit.script(to_torch(words, 8))(tensor([[0], [1]]))
    torch.testing.assert_close(found, tensor([[[0.6, 0.8]], [[0.1, 0.2]]]))
    assert words.weight[0, 0] == 3


def test_ties_survive_quantising():
    model = Holder(**{name: rowgrad.nn.Embedding(9, 4) for name in ("source", "target", "words")})
    model.head = torch.nn.Linear(4, 9)
    model.target.weight, model.head.weight = model.source.weight, model.words.weight
    with pytest.warns(UserWarning, match="'words' shares its weight"):
        plain = to_torch(model, 8)
    assert plain.head.weight is plain.words.weight and type(plain.words) is torch.nn.Embedding
    assert sum(each.numel() for each in plain.buffers()) == 9 * (4 + 8)


@pytest.mark.parametrize(("value", "bits"), [(torch.nan, 8), (torch.inf, 4), (-1e6, 4)])
def test_a_row_that_cannot_be_quantised_is_named(value, bits):
    tables = batched()
    tables.table("b")[5, 1] = value
    with pytest.raises(rowgrad.ArgumentError, match="table 'b': row 5"):
        to_torch(tables, bits)


def test_a_bias_that_fbgemm_cannot_hold_is_named():
    tables = batched()
    tables.table("b")[5, 1] = -1e6
    with pytest.raises(rowgrad.ArgumentError, match="table 'b': row 5"):
        to_torch(tables, 8).fbgemm_weights()


@pytest.mark.parametrize("bits", [8, 4])
def test_the_bytes_load_into_fbgemms_inference_module(bits):
    pytest.importorskip("fbgemm_gpu")
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as inference

    shapes = {"a": (9, 8), "b": (20, 16)}
    tables = TableBatchedEmbedding(shapes, ["b", "a", "b"])
    plain = to_torch(tables, bits)
    kind = inference.SparseType.INT8 if bits == 8 else inference.SparseType.INT4
    theirs = inference.IntNBitTableBatchedEmbeddingBagsCodegen(
        [(name, *shape, kind, inference.EmbeddingLocation.HOST) for name, shape in shapes.items()],
        feature_table_map=[1, 0, 1],
        device="cpu",
        output_dtype=inference.SparseType.FP32,
    )
    theirs.initialize_weights()
    theirs.assign_embedding_weights(plain.fbgemm_weights())
    ids, offsets = torch.randint(9, (12,)).int(), tensor([0, 2, 2, 5, 6, 9, 12]).int()
    # At 8 bits FBGEMM has the scale and the bias rounded to float16.
    room = 2e-3 if bits == 8 else 1e-6
    torch.testing.assert_close(theirs(ids, offsets), plain(ids, offsets), rtol=0, atol=room)


def with_gaps(lengths, rows):
    padded = tensor(rows)
    offsets = torch.arange(len(padded) + 1) * padded.shape[1]
    return torch.nested.nested_tensor_from_jagged(padded.flatten(), offsets, lengths)


@pytest.mark.parametrize("way", ["kernels", "quantised", "float64 module", "float64 function"])
def test_every_way_to_pool_leaves_out_the_gaps_of_jagged_ids(way):
    table = torch.arange(5, dtype=torch.float64 if "float64" in way else torch.float32)[:, None]
    bags = rowgrad.nn.EmbeddingBag.from_pretrained(table, mode="sum")
    bags = to_torch(bags, 8) if way == "quantised" else bags

    def pool(ids, weights):
        if way != "float64 function":
            return bags(ids, None, weights)
        return rowgrad.nn.functional.embedding_bag(
            ids, table, mode="sum", per_sample_weights=weights
        )

    lengths = tensor([2, 1])
    ids = with_gaps(lengths, [[1, 2, 4], [3, 4, 4]])
    weights = with_gaps(lengths, [[1.0, 10, 5], [2, 5, 5]]).to(table.dtype)
    assert pool(ids, None).tolist() == [[3], [3]]
    assert pool(ids, weights).tolist() == [[21], [6]]
    of_other_bags = with_gaps(tensor([1, 2]), [[1.0, 10, 5], [2, 5, 5]]).to(table.dtype)
    with pytest.raises(ValueError, match="weights"):
        pool(ids, of_other_bags)
