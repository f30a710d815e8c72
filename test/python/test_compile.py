"""The table-batched module under torch.compile."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from plain_torch import make_batch, make_module
from rowgrad import optim
from rowgrad.nn import TableBatchedEmbedding

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture(autouse=True)
def inductor_has_its_libraries(request, device):
    if "inductor" in request.node.name:
        request.getfixturevalue("needs_vendor_libraries")


def build(route):
    module = make_module(**({"optimizer": optim.Adagrad} if route == "fused" else {}))
    kind = optim.Adagrad if route == "deferred" else torch.optim.Adagrad

    def loss(ids, offsets, weights):
        # Two calls that a compiler could take for one, and more in a loop.
        total = module(ids, offsets) + module(ids, offsets)
        for scale in (1, 2):
            total = total.sin() + module(ids, offsets, scale * weights)
        return total.square().sum()

    return module, kind(module.parameters()), loss


@pytest.mark.parametrize("route", ["fused", "deferred", "dense"])
@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_compiled_training_matches_eager_at_any_batch_size(backend, route):
    counter = CompileCounterWithBackend(backend)
    results = []
    for compiled in (False, True):
        module, optimizer, loss = build(route)
        if compiled:
            loss = torch.compile(loss, fullgraph=True, dynamic=True, backend=counter)
        gradients = []
        for step, size in enumerate([5, 9, 3, 14]):
            ids, offsets = make_batch(step, size)
            weights = torch.linspace(0, 1, len(ids), requires_grad=True)
            loss(ids, offsets, weights).backward()
            gradients.append(weights.grad)
            if step % 2 == 1:
                optimizer.step()
                optimizer.zero_grad()
        results.append([module.weight, *gradients])
        if route == "fused":
            assert module.step == 4
    assert_close(*results, atol=1e-4, rtol=1e-4)
    assert counter.frame_count == 1


def test_batch_sizes_and_max_pooling_compile():
    tables, features = {"t": (6, 3)}, [("t", "max"), ("t", "sum")]
    counter, results = CompileCounterWithBackend("aot_eager"), []
    for compiled in (False, True):
        torch.manual_seed(0)
        module = TableBatchedEmbedding(tables, features, optimizer=optim.SGD, lr=1)
        call = (
            torch.compile(module, fullgraph=True, dynamic=True, backend=counter)
            if compiled
            else module
        )
        for sizes in ([2, 5], [7, 3]):
            call(*make_batch(1, sizes, tables, features), None, sizes).sum().backward()
        results.append(module.weight)
    assert torch.equal(*results)
    assert counter.frame_count == 1


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_whole_step_compiles_and_graphs_may_share_a_module(backend):
    results = []
    for wrap in (lambda f: f, lambda f: torch.compile(f, backend=backend)):
        module = make_module()
        optimizer, call = optim.SGD(module.parameters(), lr=1), wrap(module)

        def step(batch, module=module, optimizer=optimizer, call=call):
            (call(*batch) * call(*batch)).sum().backward()
            torch.nn.utils.clip_grad_norm_(module.parameters(), 1)
            optimizer.step()
            module.zero_grad()

        for train in (step, wrap(step), wrap(step)):
            train(make_batch(0))
        results.append(module.weight)
    assert_close(*results)


def test_modules_that_share_a_graph_keep_their_own_gradients():
    first, second = (make_module(optimizer=optim.SGD, lr=1) for _ in range(2))
    before = second.weight.clone()
    loss = torch.compile(lambda m, *batch: m(*batch).sum(), fullgraph=True, backend="aot_eager")
    loss(first, *make_batch(0)).backward()
    assert torch.equal(second.weight, before)
    loss(second, *make_batch(0)).backward()
    assert torch.equal(first.weight, second.weight) and first.step == second.step == 1


def test_inductor_makes_no_copy_of_the_table():
    module = TableBatchedEmbedding({"t": (100_000, 64)}, optimizer=optim.Adam)
    loss = torch.compile(lambda *batch: module(*batch).sin().sum(), fullgraph=True)
    batch = torch.tensor([1, 2, 3]), torch.tensor([0, 1, 3])
    loss(*batch).backward()
    with torch.profiler.profile(profile_memory=True) as profile:
        loss(*batch).backward()
    sizes = [event.cpu_memory_usage + event.device_memory_usage for event in profile.events()]
    assert 0 < max(sizes) < module.weight.nbytes / 10
    assert module.step == 2
