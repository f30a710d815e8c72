"""torch.library.opcheck on every operator."""

import pytest
import torch
from torch import tensor
from torch.library import opcheck

from rowgrad import _kernels
from rowgrad._autograd import _ops
from rowgrad._features import _packing
from rowgrad._gradient._owner import Owner
from rowgrad._layout import FeatureSpec, Layout, TableSpec, single_table_spelling

TWO_TABLES = Layout(
    [TableSpec("a", 5, 4), TableSpec("b", 6, 3)], [FeatureSpec(0, "sum"), FeatureSpec(1, "mean")]
)
pytestmark = pytest.mark.usefixtures("device")
SPELLINGS = {mode: single_table_spelling("t", 5, 4, mode, 0) for mode in ("sum", "max", "none")}
CASES = ["sum", "weighted", "max", "none", "batch sizes"]


def arguments(case):
    """A layout's spelling, a weight, a batch as backward sees it, and a gradient."""
    batch = _kernels.Batch(tensor([1, 0, 4, 4, 2, 3]), tensor([0, 2, 2, 6]))
    if case in ("weighted", "batch sizes"):
        batch = batch._replace(sample_weights=torch.rand(6))
    spelling, weight = SPELLINGS.get(case, SPELLINGS["sum"]), torch.randn(5, 4)
    if case == "batch sizes":
        spelling, weight = TWO_TABLES.spelling, torch.randn(TWO_TABLES.weights.size)
        batch = batch._replace(sizes=[1, 2], starts=[6, 0])
    output, winners, _ = _kernels.shared_tables(spelling).forward(
        weight, batch, weight.dtype, False
    )
    batch = batch._replace(winners=winners if case == "max" else None)
    return spelling, weight, batch, torch.randn_like(output)


@pytest.mark.parametrize(
    "case, form",
    [*((case, "dense") for case in CASES), ("none", "by_frequency"), ("sum", "sparse")],
)
def test_lookup(case, form):
    spelling, weight, batch, _ = arguments(case)
    if batch.sample_weights is not None:
        batch.sample_weights.requires_grad_()
    batch = batch._replace(winners=None)
    opcheck(
        _ops.lookup_op, (spelling, weight.requires_grad_(), weight.dtype, form, None, None, *batch)
    )


def test_lookup_into_a_queue():
    (spelling, weight, batch, _), owner = arguments("sum"), Owner(TWO_TABLES)
    anchor = torch.zeros(1, requires_grad=True)
    opcheck(_ops.lookup_op, (spelling, weight, torch.float16, "dense", anchor, owner.token, *batch))


@pytest.mark.parametrize("case", CASES)
def test_dense_gradient(case):
    spelling, weight, batch, gradient = arguments(case)
    gradient.requires_grad_(case == "none")
    opcheck(_ops.dense_gradient_op, (spelling, gradient, weight.shape, weight.dtype, *batch))


@pytest.mark.parametrize("case", CASES[:4])
def test_sparse_gradient(case):
    spelling, weight, batch, gradient = arguments(case)
    opcheck(_ops.sparse_gradient_op, (spelling, gradient, weight.shape, weight.dtype, *batch))


@pytest.mark.parametrize("case", ["weighted", "batch sizes"])
def test_sample_weight_gradient(case):
    spelling, weight, batch, gradient = arguments(case)
    opcheck(_ops.sample_weight_gradient_op, (spelling, gradient, weight, *batch))


@pytest.mark.parametrize("case", CASES)
def test_enqueue(case):
    (_, _, batch, gradient), owner = arguments(case), Owner(TWO_TABLES)
    opcheck(_ops.enqueue_op, (gradient, owner.token, 0, None, *batch))


@pytest.mark.parametrize("end", [None, 6])
def test_closed_offsets(end):
    opcheck(_ops.closed_offsets_op, (SPELLINGS["sum"], tensor([0, 1, 2, 3])[::2], end))


def test_join_offsets():
    lengths, offsets = [tensor([2, 1]), None, None], [None, tensor([0, 0, 2]), None]
    columns = (["a", "b", "c"], lengths, offsets, [3, 2, 4], [2, 2, 4], [False, False, True])
    opcheck(_packing.join_offsets_op, (torch.arange(9), *columns))


@pytest.mark.parametrize("first_row", [0, 3])
def test_shard_ids(first_row):
    opcheck(
        _ops.shard_ids_op, (SPELLINGS["sum"], tensor([4, 9, 0])[::2], tensor([0, 2]), first_row)
    )


def test_checked_ids():
    pytest.importorskip("torchrec")
    from rowgrad.torchrec._ids import _checked_ids_op

    ids, offsets = tensor([4, 0, 99]), tensor([0, 2, 3])
    opcheck(_checked_ids_op, ([5, -1], ["checked", "unchecked"], ids, offsets, [1, 1]))


def test_renorm():
    spelling, weight, batch, _ = arguments("sum")
    opcheck(_ops.renorm_op, (spelling, weight, 1.0, 2.0, *batch))


@pytest.mark.parametrize("name", ["enqueue", "renorm_", "sparse_gradient"])
def test_what_waits_or_runs_python_is_kept_out_of_cuda_graphs(name):
    assert torch.Tag.cudagraph_unsafe in getattr(torch.ops.rowgrad, name).default.tags


def test_every_operator_has_a_test():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("rowgrad::")]
    tests = {f"test_{name.split('::')[1].rstrip('_')}" for name in names}
    assert tests
    assert tests - set(globals()) == set()
