"""On a GPU, bad data is raised once, between training steps, and costs no good batch."""

import contextlib
import gc
import subprocess
import sys

import pytest
import torch

import rowgrad
from plain_torch import make_batch, make_module
from rowgrad import _faults, nn, optim

pytestmark = [pytest.mark.gpu, pytest.mark.brief]


def batch(seed, is_bad=False, device="cuda"):
    ids, offsets = make_batch(seed)
    if is_bad:
        ids[0] = 999
    return ids.to(device), offsets.to(device)


def build(route, device):
    torch.manual_seed(0)
    if route in ("fused", "deferred"):
        module = make_module(**({"optimizer": optim.Adam} if route == "fused" else {})).to(device)
        return module, [] if route == "fused" else [optim.Adam(module.parameters())]
    module = nn.EmbeddingBag(30, 4, sparse=route == "sparse", include_last_offset=True).to(device)
    return module, [(torch.optim.SGD if route == "torch" else optim.SGD)(module.parameters(), 0.5)]


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("bad", [0, 2])
@pytest.mark.parametrize("route", ["fused", "deferred", "sparse", "torch"])
def test_a_loop_that_goes_on_after_the_error_ends_as_on_the_cpu(route, bad, waits):
    weights = []
    for device in ("cpu", "cuda"):
        (module, optimizers), errors = build(route, device), []
        for seed in range(6):
            try:
                module.zero_grad()
                module(*batch(seed, seed == bad, device)).sum().backward()
                if waits:
                    torch.cuda.synchronize()
                for optimizer in optimizers:
                    optimizer.step()
            except rowgrad.IdError as error:
                errors.append(error)
        # Without a wait, the device may not have come to it yet.
        with (
            contextlib.nullcontext() if waits or errors else pytest.raises(rowgrad.IdError) as late
        ):
            rowgrad.check()
        (error,) = errors or [late.value]
        assert "id 999" in str(error)
        weights.append(module.weight.cpu())
    assert torch.equal(*weights)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_bad_micro_batch_leaves_the_others(backend):
    (module, [optimizer]), (right, [its]) = build("deferred", "cuda"), build("deferred", "cpu")
    call = torch.compile(module, backend=backend, fullgraph=True) if backend else module
    for seed, is_bad in ((0, False), (0, True), (0, False)):
        call(*batch(seed, is_bad)).sum().backward()
        torch.cuda.synchronize()
        if not is_bad:
            right(*batch(seed, device="cpu")).sum().backward()
    optimizer.step()
    its.step()
    with pytest.raises(rowgrad.IdError, match="'user'"):
        module.check()
    rowgrad.check()
    assert torch.equal(module.weight.cpu(), right.weight)


def test_it_comes_after_the_last_optimizer():
    module, dense = build("fused", "cuda")[0], torch.zeros(2, device="cuda", requires_grad=True)
    optimizers = [torch.optim.SGD([dense], 1), torch.optim.SGD([dense], 2)]

    def train(is_bad):
        output = module(*batch(0, is_bad))
        torch.cuda.synchronize()
        dense.grad = None
        (output.sum() + dense.sum()).backward()
        for optimizer in optimizers:
            optimizer.step()

    train(False)
    with pytest.raises(rowgrad.IdError):
        train(True)
    assert dense.tolist() == [-6, -6] and module.step == 1


@pytest.mark.parametrize("trains", [False, True])
def test_with_no_step_a_later_lookup_raises(trains, monkeypatch):
    monkeypatch.setattr(_faults, "PATIENCE", 2)
    module = nn.Embedding(3, 2, device="cuda").requires_grad_(trains)
    good, bad = torch.tensor([[1], [7]], device="cuda")
    module(bad)
    torch.cuda.synchronize()
    for _ in range(2 * trains):
        module(good)
    with pytest.raises(rowgrad.IdError, match="id 7"):
        module(good)
    module(good)
    rowgrad.check()


def test_the_fault_of_a_freed_module_is_kept():
    make_module().cuda()(*batch(0, True))
    gc.collect()
    make_module().cuda()(*batch(0))
    with pytest.raises(rowgrad.IdError, match="id 999"):
        rowgrad.check()


def test_a_replayed_graph_reports_through_check():
    module, _ = build("fused", "cuda")
    ids, offsets = batch(0)
    gradient = torch.ones(5, 17, device="cuda")
    module(ids, offsets).backward(gradient)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        module(ids, offsets).backward(gradient)
    for is_bad in (True, False):
        ids.copy_(batch(0, is_bad)[0])
        graph.replay()
    with pytest.raises(rowgrad.IdError):
        rowgrad.check()
    assert module.step == 2


def test_new_settings_and_batch_sizes_neither_allocate_nor_wait():
    """A capture fails on either."""
    module = make_module().cuda()
    optimizer = optim.Adam(module.parameters())
    sizes = [[1, 2, 3, 4], [4, 0, 2, 1]]
    batches = [[each.cuda() for each in make_batch(0, own)] for own in sizes]
    graph = torch.cuda.CUDAGraph()
    for step, place in enumerate([contextlib.nullcontext(), torch.cuda.graph(graph)]):
        optimizer.param_groups[0]["betas"] = (0.5 + step / 4, 0.9)
        with place:
            module(*batches[step], None, sizes[step]).sum().backward()
            optimizer.step()
    graph.replay()
    assert optimizer.state[module.weight]["step"] == 2


def test_a_fault_that_was_never_raised_is_printed_at_exit():
    program = """
import torch, rowgrad
rowgrad.nn.Embedding(3, 2, device="cuda")(torch.tensor([7], device="cuda")).sum().item()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "never raised: id 7" in result.stderr
