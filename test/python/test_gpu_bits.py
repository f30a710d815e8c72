"""Training gives the CPU's bits on a GPU.

Inputs are drawn on the CPU, and the losses are linear, so that none of torch's own sums or
functions, which differ between devices, comes into a result.
"""

import copy
import functools
import gc
import inspect
import os
import subprocess
import sys

import pytest
import torch
from torch.utils._pytree import tree_map_only

from plain_torch import FEATURES, OPTIMIZERS, TABLES, make_batch, make_module
from round_trips import through_a_file
from rowgrad import fbgemm, nn, optim

pytestmark = pytest.mark.gpu
brief = pytest.mark.brief
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
SETTINGS = {"lr": 0.05, "weight_decay": 0.1, "max_norm": 0.6, "l1": 0.01, "beta": 0.5}


def same_on_both(run):
    """Makes a test of a function from a device to its tensors."""

    @functools.wraps(run)
    def test(**arguments):
        results = []
        for device in ("cpu", "cuda"):
            torch.manual_seed(0)
            results.append(tree_map_only(torch.Tensor, bits_of, run(device, **arguments)))
        assert results[0]
        torch.testing.assert_close(results[1], results[0], rtol=0, atol=0)

    _, *others = inspect.signature(run).parameters.values()
    test.__signature__ = inspect.Signature(others)
    return test


def bits_of(tensor):
    tensor = tensor.detach().cpu().to_dense().flatten()
    assert not tensor.isnan().any()
    return tensor.contiguous().view(torch.uint8)


def settings_of(kind):
    return {key: SETTINGS[key] for key in inspect.signature(kind).parameters if key in SETTINGS}


def batch_on(device, *arguments):
    return [each.to(device) for each in make_batch(*arguments)]


def slopes_for(output):
    return torch.randn(output.shape).to(output)


def backward(module, *inputs, scale=lambda loss: loss):
    output = module(*inputs)
    scale((output * slopes_for(output)).float().sum()).backward()
    return output


def states_of(module, optimizer=None):
    return [dict(module.state_dict()), optimizer.state_dict()["state"] if optimizer else {}]


@pytest.mark.parametrize("route", ["fused", "deferred", "sparse", "dense"])
@pytest.mark.parametrize("dtype", [pytest.param(DTYPES[1], marks=brief), *DTYPES[::2]], ids=str)
@pytest.mark.parametrize("kind", OPTIMIZERS)
@same_on_both
def test_each_optimizer_on_each_route(device, kind, dtype, route):
    if route == "fused":
        module = make_module(dtype=dtype, optimizer=kind, **settings_of(kind))
    elif route == "deferred":
        module = make_module(dtype=dtype)
    else:
        module = nn.EmbeddingBag(30, 7, sparse=route == "sparse", include_last_offset=True)
    module.to(device, dtype)
    optimizer = None if route == "fused" else kind(module.parameters(), **settings_of(kind))
    outputs = []
    for step in range(2):
        outputs.append(backward(module, *batch_on(device, step)))
        if optimizer is not None:
            optimizer.step()
            optimizer.zero_grad()
    return outputs, states_of(module, optimizer)


@pytest.mark.parametrize("dtype", [pytest.param(DTYPES[0], marks=brief), *DTYPES[1:]], ids=str)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Embedding", {"padding_idx": 1}),
        ("Embedding", {"sparse": True}),
        ("Embedding", {"scale_grad_by_freq": True}),
        ("EmbeddingBag", {"mode": "sum", "sparse": True, "padding_idx": 1}),
        ("EmbeddingBag", {"mode": "mean"}),
        ("EmbeddingBag", {"mode": "max"}),
    ],
    ids=str,
)
@same_on_both
def test_the_drop_in_modules(device, kind, options, dtype):
    module = getattr(nn, kind)(9, 37, dtype=dtype, **options).to(device)
    inputs = [torch.randint(9, (40, 70)).to(device)]
    if options.get("mode") == "sum":
        inputs += [None, torch.rand(40, 70).to(device, dtype).requires_grad_()]
    return backward(module, *inputs), module.weight.grad, [each.grad for each in inputs[2:]]


@brief
@pytest.mark.parametrize("pooling", ["sum", "mean", "max", "none"])
@pytest.mark.parametrize("route", ["fused", "deferred", "dense"])
@same_on_both
def test_variable_batch_sizes(device, route, pooling):
    features = [(name, pooling) for name, _ in FEATURES]
    own = {"optimizer": optim.Adagrad} if route == "fused" else {}
    module = nn.TableBatchedEmbedding(TABLES, features, **own).to(device)
    optimizer = optim.Adagrad(module.parameters()) if route == "deferred" else None
    results = []
    for sizes in ([3, 0, 9, 1], [1, 5, 2, 7]):
        ids, offsets = batch_on(device, 0, sizes)
        weights = None
        if pooling in ("sum", "mean"):
            weights = torch.rand(len(ids)).to(device).requires_grad_()
        results.append(backward(module, ids, offsets, weights, sizes))
        results += [] if weights is None else [weights.grad]
    if optimizer is not None:
        optimizer.step()
    return results, states_of(module, optimizer), module.weight.grad


@pytest.mark.parametrize(
    ("passes", "limit", "scale"),
    [
        (3, None, None),
        (70, None, None),
        (1, 0.5, None),
        (1, 1e6, None),
        (1, None, 1024),
        pytest.param(2, 0.5, 1024, marks=brief),
    ],
)
@same_on_both
def test_accumulation_clipping_and_loss_scaling(device, passes, limit, scale):
    module = make_module().to(device)
    optimizer = optim.Adam(module.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler(device, init_scale=scale or 1, enabled=bool(scale))
    seen = []
    for step in range(2 if passes > 3 else 8):
        size = torch.inf if scale and step == 1 else 1
        for part in range(passes):
            batch = batch_on(device, 100 * step + part)
            backward(module, *batch, scale=lambda loss, size=size: scaler.scale(loss * size))
        if limit:
            scaler.unscale_(optimizer)
            seen.append(torch.nn.utils.clip_grad_norm_(module.parameters(), limit).nan_to_num())
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return seen, scaler.get_scale(), states_of(module, optimizer)


@brief
def test_the_norm_is_the_same_for_many_gradients():
    """Torch's own root differs between the devices for some numbers."""
    norms = []
    for device in ("cpu", "cuda"):
        module = nn.TableBatchedEmbedding({"t": (1, 2)}, device=device)
        optimizer, batch = optim.SGD(module.parameters()), torch.tensor([0, 1], device=device)
        torch.manual_seed(0)
        for _ in range(300):
            module(batch[:1], batch).backward(torch.randn(1, 2).to(device))
            norms.append(module.gradient_norm.grad.item())
            optimizer.zero_grad()
    assert norms[:300] == norms[300:]


@pytest.mark.parametrize("name", [pytest.param("ADAM", marks=brief), "EXACT_ROWWISE_ADAGRAD"])
@same_on_both
def test_fbgemms_module(device, name):
    location = fbgemm.EmbeddingLocation["HOST" if device == "cpu" else "DEVICE"]
    place = (location, fbgemm.ComputeDevice[device.upper()])
    module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(*TABLES[table][:2], *place) for table, _ in FEATURES],
        optimizer=fbgemm.OptimType[name],
        weights_precision=fbgemm.SparseType.FP16,
    )
    by_rank = [[2, 3], [5, 0], [1, 4], [3, 2]]
    inputs = batch_on(device, 0)
    outputs = [backward(module, *inputs, *more) for more in ([], [None, None, by_rank])]
    return outputs, states_of(module)


@brief
@pytest.mark.parametrize("route", ["fused", "deferred"])
@same_on_both
def test_a_replayed_graph_takes_new_ids_and_rates(device, route):
    rate = torch.tensor(0.1, device=device)
    own = {"optimizer": optim.Adam, "lr": rate} if route == "fused" else {}
    module = make_module(dtype=torch.float16, **own).to(device)
    optimizer = None if own else optim.Adam(module.parameters(), lr=rate)
    ids, offsets = batch_on(device, 0)
    slopes = torch.randn(5, 17).to(device, torch.float16)

    def step():
        module(ids, offsets).backward(slopes)
        if optimizer is not None:
            torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
            optimizer.step()

    step()
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        step = graph.replay
    for _ in range(3):
        ids.copy_(torch.randint(3, ids.shape))
        rate *= 0.5
        step()
    return states_of(module, optimizer)


@brief
def test_a_module_may_be_freed_during_a_capture():
    doomed = nn.TableBatchedEmbedding({"doomed": (3, 2)}, device="cuda")
    batch = torch.tensor([0, 1], device="cuda")
    doomed(batch[:1], batch)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        del doomed
        gc.collect()
        batch += 1
    graph.replay()
    assert batch.tolist() == [1, 2]


@brief
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@same_on_both
def test_lookups_on_a_side_stream(device, dtype):
    module = make_module(dtype=dtype).to(device)
    optimizer, side = optim.Adam(module.parameters()), torch.cuda.Stream()
    for step in range(2):
        batch = batch_on(device, step, 500)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            output = module(*batch)
            gradient = output.detach() * 2
        torch.cuda.current_stream().wait_stream(side)
        output.backward(gradient)
        optimizer.step()
    return states_of(module, optimizer)


@brief
@pytest.mark.parametrize("route", ["fused", "deferred"])
@pytest.mark.parametrize("way", ["state dict", "copy"])
@same_on_both
def test_a_run_moves_between_devices(device, way, route):
    def start(device):
        own = {"optimizer": optim.Adam} if route == "fused" else {}
        module = make_module(dtype=torch.bfloat16, **own).to(device)
        return module, module.optimizer or optim.Adam(module.parameters())

    module, optimizer = start("cpu")
    for step, place in enumerate([device, "cpu", device]):
        saved = through_a_file([module.state_dict(), optimizer.state_dict()])
        if way == "copy":
            module, optimizer = copy.deepcopy((module, optimizer))
            module.to(place)
        else:
            module, optimizer = start(place)
            module.load_state_dict(saved[0])
        if route == "deferred":
            optimizer.state.clear()
            optimizer.load_state_dict(saved[1])
        torch.manual_seed(step)
        backward(module, *batch_on(place, step))
        optimizer.step()
    return states_of(module, optimizer)


def test_naming_the_gpus_back_end_leaves_the_cpu_its_own():
    """Also in a build without Highway, where that is the reference."""
    program = """
import torch, rowgrad
for device in ("cpu", "cuda"):
    tables = rowgrad.nn.TableBatchedEmbedding({"t": (2, 1)}, device=device)
    tables.table("t").fill_(3)
    print(tables(*(torch.tensor(each, device=device) for each in ([0, 1], [0, 2]))).item())
"""
    environment = {**os.environ, "ROWGRAD_BACKEND": "hip" if torch.version.hip else "cuda"}
    result = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert result.stdout.split() == ["6.0", "6.0"], result.stderr
