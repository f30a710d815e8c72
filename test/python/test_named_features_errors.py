"""Bad input to a call by name raises an error that names its feature."""

import pytest
import torch
from torch import tensor
from torch.utils import _pytree

import rowgrad
from named_features import IDS, TWO, counting_module, jagged
from rowgrad import optim
from rowgrad._features import _packing
from rowgrad.nn import Bags

MISFITS = [
    (Bags(IDS, lengths=tensor([1, 1])), "add up to 2, but it has 3 ids"),
    (Bags(IDS, lengths=tensor([1, 3])), "add up to 4, but it has 3 ids"),
    (Bags(IDS, lengths=tensor([4, -1])), r"lengths\[1\] is -1"),
    (Bags(IDS[:0], lengths=tensor([1, 0])), "add up to 1, but it has 0 ids"),
    (Bags(IDS, offsets=tensor([1, 2, 3])), r"offsets\[0\] is 1"),
    (Bags(IDS, offsets=tensor([0, 2, 4])), r"offsets\[2\] is 4"),
    (Bags(IDS, offsets=tensor([0, -1, 3])), r"offsets\[1\] is -1"),
    (Bags(IDS, offsets=tensor([0, 4])), r"offsets\[1\] is 4"),
    (Bags(IDS, offsets=tensor([0, 1, 2])), "last offset is 2.*include_last_offset=False"),
]


@pytest.mark.parametrize("waits", [True, False], ids=["as on the CPU", "as on a GPU"])
@pytest.mark.parametrize("pooling", ["sum", "none"])
@pytest.mark.parametrize(("bags", "words"), MISFITS)
def test_bounds_never_reach_into_the_next_feature(device, monkeypatch, waits, pooling, bags, words):
    words = f"'b': .*{words}"
    if not waits or device != "cpu":
        monkeypatch.setattr(_packing, "_can_raise_now", lambda _: False)
        words = "offset -1"
    features = {"a": "t", "b": ("t", pooling), "c": "t"}
    module = counting_module(features, optimizer=optim.SGD, lr=1)
    before, bags = (
        module.weight.clone(),
        _pytree.tree_map_only(torch.Tensor, lambda each: each.to(device), bags),
    )
    fits = Bags(tensor([1, 2, 3]), lengths=tensor([2, 1]))
    with pytest.raises(rowgrad.ArgumentError, match=words):
        module({"a": fits, "b": bags, "c": fits}).pooled.sum().backward()
        rowgrad.check()
    assert torch.equal(module.weight, before)


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ({"a": TWO}, "'b' is missing"),
        ({"a": TWO, "b": TWO, "c": TWO}, "'c' is unknown; the features are a, b"),
        ({"a": TWO, "B": TWO}, "'b' is missing, and 'B' is unknown"),
        ({"a": TWO, "b": IDS}, "'b': it has 3 samples, but feature 'a' has 2"),
        ({"a": Bags(IDS, offsets=tensor([0])), "b": TWO}, "'a': it has 1 offsets.*'b' has 2"),
        ({"a": TWO.float(), "b": TWO}, "'a': its ids are torch.float32"),
        ({"a": TWO, "b": [1, 3]}, "'b': got a list"),
        ({"a": (IDS, TWO), "b": TWO}, "'a': got a tuple.*Bags"),
        ({"a": TWO.view(2, 1, 1), "b": TWO}, r"'a'.*\(2, 1, 1\)"),
        ({"a": TWO[0], "b": TWO}, r"'a'.*shape \(\)"),
        ({"a": TWO, "b": TWO.to("meta")}, "'b'.*on meta"),
        ({"a": Bags(IDS, TWO), "b": TWO}, "'a'.*by keyword"),
        ({"a": Bags(TWO, torch.ones(3)), "b": TWO}, r"'a': its weights have the shape \(3,\)"),
        ({"a": TWO, "b": Bags(TWO, torch.ones(2))}, "'b'.*'max'"),
        ({"a": Bags(IDS, lengths=TWO.float()), "b": TWO}, "'a': its lengths are torch.float32"),
        ({"a": Bags(IDS[None], lengths=TWO), "b": TWO}, r"'a'.*\(1, 3\)"),
        ({"a": Bags(IDS, lengths=TWO, offsets=TWO), "b": TWO}, "'a'.*both"),
        ({"a": Bags(IDS, lengths=TWO[:0]), "b": TWO[:0]}, "'a': it has 3 ids, but no bag"),
        ({"a": Bags(IDS, None, None, TWO[:0], True), "b": TWO}, "'a': it has no offsets"),
    ],
)
def test_bad_input_names_its_feature(inputs, words):
    with pytest.raises(rowgrad.ArgumentError, match=words):
        counting_module({"a": "t", "b": ("t", "max")})(inputs)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_other_nested_tensors_are_refused():
    module = counting_module({"a": "t"})
    with pytest.raises(ValueError, match="'a'.*layout=torch.jagged"):
        module({"a": torch.nested.nested_tensor([TWO, IDS])})
    with pytest.raises(ValueError, match="'a'.*3 dimensions"):
        module({"a": jagged(IDS[:, None], tensor([0, 1, 3]))})


def test_a_bad_id_is_placed_within_its_feature():
    with pytest.raises(IndexError, match=r"id 5 at position 1 \(feature 'b'\)"):
        counting_module({"a": "t", "b": "t"})({"a": TWO, "b": tensor([1, 5])})


def test_the_two_calls_cannot_be_confused():
    module = counting_module({"a": "t"})
    with pytest.raises(TypeError, match="got a Tensor and no offsets"):
        module(TWO)
    with pytest.raises(TypeError, match="Bags"):
        module({"a": TWO}, per_sample_weights=torch.ones(2))
    with pytest.raises(ValueError, match="need names"):
        counting_module(["t", "t"])({"t": TWO})
