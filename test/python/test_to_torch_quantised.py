"""The 8-bit and 4-bit tables that to_torch makes."""

import itertools

import pytest
import torch
from torch import tensor

import rowgrad
from rowgrad.nn import TableBatchedEmbedding, to_torch
from served_tables import Holder, make_tables, same

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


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
    tables = make_tables()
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
    tables = make_tables()
    tables.table("b")[5, 1] = value
    with pytest.raises(rowgrad.ArgumentError, match="table 'b': row 5"):
        to_torch(tables, bits)


def test_a_bias_that_fbgemm_cannot_hold_is_named():
    tables = make_tables()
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
