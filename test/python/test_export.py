"""What is exported gives the model's results at other sizes, and needs no rowgrad."""

import importlib.util
import subprocess
import sys

import pytest
import torch
from torch import tensor
from torch.export import Dim

import rowgrad
from rowgrad.nn import Bags, to_torch
from served_tables import make_tables, packed, same

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")


def any_sizes(inputs):
    return tuple(dict.fromkeys(range(each.dim()), Dim.DYNAMIC) for each in inputs)


def as_onnx(module, example, path):
    """Returns a function that runs it in onnxruntime."""
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    names = [f"input{index}" for index in range(len(example))]
    options = {"input_names": names, "dynamic_shapes": any_sizes(example), "verbose": False}
    torch.onnx.export(module.eval(), example, path, **options)
    assert "Loop" not in {node.op_type for node in onnx.load(path).graph.node}
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(*inputs):
        feed = {name: each.numpy() for name, each in zip(names, inputs, strict=True)}
        outputs = tuple(map(torch.from_numpy, session.run(None, feed)))
        return outputs[0] if len(outputs) == 1 else outputs

    return run


def as_trace(module, example, _path):
    return torch.jit.trace(module, example, check_trace=False)


def as_program(module, example, _path):
    return torch.export.export(module, example, dynamic_shapes=any_sizes(example)).module()


def weighted(bags):
    ids, offsets = packed(bags)
    return ids, offsets, torch.randn(len(ids))


@pytest.mark.parametrize("export", [as_onnx, as_trace, as_program])
def test_packed_bags(export, tmp_path):
    tables = make_tables([("b", "sum"), ("a", "mean")], optimizer=rowgrad.optim.SGD, lr=1.0)
    # ONNX takes the module itself.
    module = tables if export is as_onnx else to_torch(tables)
    run = export(module, weighted(12), tmp_path / "model.onnx")
    nothing = tensor([], dtype=torch.int64), tensor([0] * 5), tensor([])
    for batch in (weighted(2), weighted(2000), nothing):
        same(run(*batch), tables(*batch))
    for ids, offsets, weights in (
        ([-1, 1], [0, 1, 2], 2),
        ([1, 9], [0, 1, 2], 2),
        ([1, -1], [0, 1, 2], 2),
        ([1, 1], [0, 2, 1, 2, 2], 2),
        ([1, 1], [-1, 1, 2], 2),
        ([1, 1], [0, 1, 3], 2),
        ([1, 1], [0, 1, 2, 2], 2),
        ([1, 1], [0, 1, 2], 3),
    ):
        with pytest.raises(Exception, match=r"(?i)out of .*(bounds|range)|valid range|guard"):
            run(tensor(ids), tensor(offsets), torch.ones(weights))
    before = tables.table("b").clone()
    tables(*weighted(8)).sum().backward()
    assert not torch.equal(before, tables.table("b"))


class Query(torch.nn.Module):
    def __init__(self, features, **options):
        super().__init__()
        self.names = ["history", *features]
        self.tables = make_tables({"history": ("a", "none"), **features}, **options)

    def forward(self, history, ids, lengths):
        forms = {"history": history, "even": history, "ragged": Bags(ids, lengths=lengths)}
        found = self.tables({name: forms[name] for name in self.names})
        return found.pooled, found["history"] @ self.tables.trainable_table("a").T


def queries(size, length, least=0, most=9):
    lengths = torch.randint(4, (size,))
    lengths[0] = 3
    ids = torch.randint(least, most, (int(lengths.sum()),))
    return torch.randint(least, most, (size, length)), ids, lengths


def same_tuples(found, wanted):
    for pair in zip(found, wanted, strict=True):
        same(*pair)


class Mixed(torch.nn.Module):
    """Several kinds in one model, since each export takes seconds to start."""

    def __init__(self):
        super().__init__()
        self.query = Query({"even": ("a", "mean"), "ragged": ("b", "max")}, bad_ids="skip")
        self.words = to_torch(rowgrad.nn.Embedding(9, 5), 4)
        self.bags = rowgrad.nn.EmbeddingBag(9, 3, padding_idx=1)

    def forward(self, history, ids, lengths):
        bags = self.bags(ids.clamp(0, 8), lengths.cumsum(0) - lengths)
        return *self.query(history, ids, lengths), self.words(history.clamp(0, 8)), bags


def test_onnx_takes_named_features_drop_ins_and_4_bits(tmp_path):
    model = Mixed()
    table = model.query.tables.table("b")
    table[4, 0], table[:, 1] = torch.nan, -torch.inf
    run = as_onnx(model, queries(5, 3), tmp_path / "model.onnx")
    for batch in (queries(1, 1), queries(60, 7, -3, 12)):
        same_tuples(run(*batch), model(*batch))


SERVER = """
import sys
sys.modules["rowgrad"] = None  # so that importing it fails
import torch

batch, named_batch, packed_batch = torch.load("batches.pt")
found = {
    "traced": torch.jit.load("traced.pt")(*batch),
    "program": torch.export.load("query.pt2").module()(*batch),
    "named": tuple(torch.export.load("named.pt2").module()(named_batch).values()),
    "scripted": (torch.jit.load("scripted.pt")(*packed_batch),),
}
if "onnx" in sys.argv:
    import onnxruntime

    feed = {f"input{index}": each.numpy() for index, each in enumerate(batch)}
    outputs = onnxruntime.InferenceSession("query.onnx").run(None, feed)
    found["onnx"] = tuple(map(torch.from_numpy, outputs))
torch.save(found, "found.pt")
"""


def test_quantised_models_are_served_without_rowgrad(tmp_path):
    model, example = to_torch(Query({"ragged": ("b", "sum")}), 8), queries(5, 3)
    torch.jit.trace(model, example).save(tmp_path / "traced.pt")
    program = torch.export.export(model, example, dynamic_shapes=any_sizes(example))
    torch.export.save(program, tmp_path / "query.pt2")
    has_onnx = all(map(importlib.util.find_spec, ("onnxruntime", "onnxscript")))
    if has_onnx:
        as_onnx(model, example, tmp_path / "query.onnx")
    by_name, named_batch = to_torch(make_tables({"x": ("a", "sum")})), {"x": tensor([1, 2, 3])}
    torch.export.save(torch.export.export(by_name, (named_batch,)), tmp_path / "named.pt2")
    by_offsets, packed_batch = to_torch(make_tables([("b", "mean")]), 4), packed(3)
    torch.jit.script(by_offsets).save(tmp_path / "scripted.pt")

    batch = queries(1, 6)
    torch.save((batch, named_batch, packed_batch), tmp_path / "batches.pt")
    command = [sys.executable, "-c", SERVER, *["onnx"] * has_onnx]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    found = torch.load(tmp_path / "found.pt")
    same_tuples(found["named"], by_name(named_batch).values())
    same_tuples(found["scripted"], [by_offsets(*packed_batch)])
    for name in ("traced", "program", *["onnx"] * has_onnx):
        same_tuples(found[name], model(*batch))
