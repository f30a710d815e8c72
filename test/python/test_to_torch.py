"""to_torch gives the results of the model that it copies."""

import copy
import warnings

import pytest
import torch
from torch import tensor

import rowgrad
from rowgrad.fbgemm import (
    ComputeDevice,
    DenseTableBatchedEmbeddingBagsCodegen,
    EmbeddingLocation,
    PoolingMode,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from rowgrad.nn import Bags, TableBatchedEmbedding, to_torch
from served_tables import FEATURES, TABLES, make_tables, packed, same

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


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
    tables = make_tables(FEATURES[features], bad_ids=bad_ids)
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
        tables = make_tables(FEATURES[features], dtype=dtype, output_dtype=output_dtype)
        ids, offsets = packed(24)
        weights = torch.randn(len(ids)) if features == "sums" else None
        wanted = tables(ids, offsets, weights)
        same(to_torch(tables)(ids, offsets, weights), wanted)
        assert to_torch(tables, 8)(ids, offsets, weights).dtype == wanted.dtype


def test_rows_that_are_left_out_may_hold_anything(device):
    tables = make_tables(FEATURES["maxima"], bad_ids="skip")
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
    tables = make_tables()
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
    tables = make_tables(features, bad_ids=bad_ids)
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
    plain = to_torch(make_tables({"liked": ("a", "mean")}))
    for lengths in ([1, 1], [4, -1], [2, 2]):
        with pytest.raises(rowgrad.ArgumentError, match="feature 'liked'"):
            plain({"liked": Bags(tensor([1, 2, 3]), lengths=tensor(lengths))})


def test_a_scripted_module_takes_tensors_by_name():
    tables = make_tables(NAMED)
    scripted, ids = torch.jit.script(to_torch(tables)), torch.randint(9, (3, 2))
    given = {"one": ids[:, 0], "history": ids[None], "liked": ids, "best": ids}
    same_outputs(scripted(given), tables(given))
    with pytest.raises(torch.jit.Error, match="needs .*liked"):
        scripted({"one": ids})


def test_it_compiles():
    tables, ids = make_tables(NAMED), torch.randint(9, (3, 2))
    compiled = torch.compile(to_torch(tables), fullgraph=True, backend="eager")
    ragged = Bags(ids.flatten(), lengths=tensor([4, 0, 2]))
    given = {"one": ids[:, 0], "history": ids, "liked": ragged, "best": ids}
    same_outputs(compiled(given), tables(given))
    same(compiled(given).pooled, tables(given).pooled)
