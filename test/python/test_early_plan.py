"""A GPU's plan begins at the lookup, on a side stream, and changes no bit.

The emulator's `--hold` makes these fail where a wait is missing.
"""

import contextlib
import gc
import threading
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import rowgrad
from plain_torch import FEATURES, TABLES, make_batch
from rowgrad import _core, fbgemm, nn, optim
from rowgrad._autograd import _early_plan

pytestmark = pytest.mark.gpu
brief = pytest.mark.brief
ROUTES = ["fused", "deferred", "dense"]


@pytest.fixture(autouse=True)
def plans(monkeypatch):
    """Lists a GPU's plans as they are launched, each as "early" or "late"."""
    launched, real = [], _core.Reduction

    def reduction(kernels, batches, gradients, fork=None):
        if batches[0].ids.is_cuda:
            launched.append("late" if fork is None else "early")
        return real(kernels, batches, gradients, fork)

    monkeypatch.setattr(_core, "Reduction", reduction)
    monkeypatch.setattr(_early_plan, "LEAST_IDS", 1)
    _early_plan._pace_of.cache_clear()
    return launched


class Run:
    """A module on a GPU, whose gradients are multiples of its outputs."""

    def __init__(self, route="deferred", features=FEATURES):
        torch.manual_seed(0)
        own = {"optimizer": optim.Adagrad} if route == "fused" else {}
        self.module = nn.TableBatchedEmbedding(TABLES, features, **own).cuda()
        self.optimizer = optim.Adagrad(self.module.parameters()) if route == "deferred" else None

    def train(self, *batch):
        self.finish(self.module(*batch))

    def finish(self, output):
        output.backward(output.detach())
        self.step()

    def step(self):
        if self.optimizer is not None:
            self.optimizer.step()

    def results(self):
        return [self.module.weight.detach(), self.module.weight.grad]


def batch(seed, size=5):
    return [each.cuda() for each in make_batch(seed, size)]


@pytest.fixture
def compare(plans, monkeypatch):
    """Calls a function without early plans and with them. It must launch these plans then."""

    def run(function, expected):
        results = []
        for enabled in (False, True):
            monkeypatch.setattr(_early_plan, "enabled", enabled)
            assert "early" not in plans
            plans.clear()
            results.append([None if t is None else t.to_dense().cpu() for t in function()])
        torch.testing.assert_close(*results, rtol=0, atol=0)
        assert plans == expected.split()
        rowgrad.check()

    return run


def workspace_of(output):
    return output.grad_fn.early._in_use[0]


def assert_free_memory_is_unused(size):
    """Fills the current stream's before any other stream's work, which must then leave it alone."""
    # Few, because each allocation polls torch's events, and the emulator then lets their work run.
    tensors = [torch.ones(size, dtype=torch.uint8, device="cuda") for _ in range(4)]
    torch.cuda.current_stream().synchronize()
    torch.cuda.synchronize()
    assert all(each.cpu().eq(1).all() for each in tensors)


@brief
@pytest.mark.parametrize("route", ROUTES)
def test_backward_makes_no_plan(route, compare):
    def train():
        run = Run(route)
        for seed in range(3):
            output = run.module(*batch(seed))
            if seed == 1:
                torch.cuda.synchronize()  # lets the side stream go first
            run.finish(output)
        return run.results()

    compare(train, "early early early")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", ["max", "none", "weights", "sizes", "strided"])
def test_each_kind_of_batch(kind, route, compare):
    features = [(name, kind if kind in ("max", "none") else own) for name, own in FEATURES]
    sizes = [4, 0, 2, 7] if kind == "sizes" else None

    def train():
        run, (ids, offsets), weights = Run(route, features), batch(0, sizes or 5), None
        if kind == "weights":
            weights = torch.rand(len(ids)).half().cuda().requires_grad_()
        if kind == "strided":
            ids, offsets = (each.int().repeat_interleave(2)[::2] for each in (ids, offsets))
        run.train(ids, offsets, weights, sizes)
        return [*run.results(), None if weights is None else weights.grad]

    compare(train, "early")


@pytest.mark.parametrize("options", [{}, {"sparse": True}, {"scale_grad_by_freq": True}])
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_drop_ins_of_one_shape_each_have_a_plan(kind, options, compare):
    def train():
        torch.manual_seed(0)
        modules = [kind(9, 4, **options).half().cuda() for _ in range(2)]
        outputs = [module(torch.randint(9, (5, 3)).cuda()) for module in modules]
        torch.autograd.backward(outputs, [each.detach() for each in outputs])
        return [module.weight.grad for module in modules]

    compare(train, "early early")


def test_a_skipped_id_is_counted_once(compare):
    def train():
        torch.manual_seed(0)
        place = (fbgemm.EmbeddingLocation.DEVICE, fbgemm.ComputeDevice.CUDA)
        module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen([(9, 4, *place)])
        with pytest.warns(RuntimeWarning, match="left out 1 id ") as warned:
            output = module(torch.tensor([1, 99, 3]).cuda(), torch.tensor([0, 2, 3]).cuda())
            output.backward(output.detach())
            module.check()
        assert len(warned) == 1
        return [module.weight.detach()]

    compare(train, "early")


@pytest.mark.parametrize("route", [pytest.param("fused", marks=brief), "deferred", "dense"])
@pytest.mark.parametrize("bad", ["id", "offset"])
def test_a_fault_is_raised_once(bad, route, compare):
    def train():
        run, (ids, offsets) = Run(route), batch(0)
        (ids if bad == "id" else offsets)[1] = 999
        output = run.module(ids, offsets)
        run.module._owner.tables.status.read()  # waits for the lookup, and not for its plan
        with pytest.raises(rowgrad.Error) as raised:
            run.module.check()
        assert str(raised.value).count("999") == 1
        run.finish(output)
        rowgrad.check()
        run.train(*batch(1))
        return run.results()

    compare(train, "early early")


@brief
def test_no_write_of_the_callers_reaches_the_plan(compare):
    def train():
        run, (ids, offsets) = Run(), batch(0)
        weights = torch.rand(len(ids)).cuda()
        output = run.module(ids, offsets, weights)
        output.backward(gradient := output.detach().clone())
        for each in (ids, offsets, weights, gradient):
            each.zero_()
        run.step()
        return run.results()

    compare(train, "early")


@pytest.mark.parametrize("changed", range(3))
def test_a_write_before_backward_is_still_refused(changed):
    inputs = batch(0)
    inputs.append(torch.ones(len(inputs[0])).cuda())
    output = Run().module(*inputs)
    inputs[changed].fill_(-1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()
    rowgrad.check()


@brief
def test_an_abandoned_plan_keeps_its_memory_until_it_ends(plans):
    run, inputs = Run(), batch(0)
    run.train(*inputs)
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated()
    size = workspace_of(run.module(*inputs)).nbytes
    assert plans == ["early", "early"] and torch.cuda.memory_allocated() == before
    assert_free_memory_is_unused(size)


@pytest.mark.parametrize("route", ROUTES)
def test_a_kept_graph_does_not_keep_the_plan(route):
    run = Run(route)
    output = run.module(*batch(0))
    early = weakref.ref(output.grad_fn.early)
    run.finish(output)
    assert early() is None


def test_a_step_on_another_stream(compare):
    def train():
        run, (first, second) = Run(), (torch.cuda.Stream() for _ in range(2))
        run.train(*batch(0))
        inputs = batch(1)
        torch.cuda.synchronize()
        with torch.cuda.stream(first):
            output = run.module(*inputs)
            size = workspace_of(output).nbytes if _early_plan.enabled else 1
            output.backward(output.detach())
        with torch.cuda.stream(second):
            run.step()
        with torch.cuda.stream(first):
            assert_free_memory_is_unused(size)
        return run.results()

    compare(train, "early early")


def test_threads_with_streams_of_their_own(compare):
    def work(run):
        with torch.cuda.stream(torch.cuda.Stream()):
            for seed in range(2):
                run.train(*batch(seed))

    def train():
        runs = [Run(route) for route in ROUTES]
        torch.cuda.synchronize()
        threads = [threading.Thread(target=work, args=(run,)) for run in runs]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        torch.cuda.synchronize()
        return [each for run in runs for each in run.results()]

    compare(train, "early " * 6)


def test_clipping_and_the_step_share_the_plan(compare):
    def train():
        run = Run()
        run.module(*batch(0)).sum().backward()
        norm = torch.nn.utils.clip_grad_norm_(run.module.parameters(), 0.1)
        run.step()
        return [norm, *run.results()]

    compare(train, "early")


@pytest.mark.parametrize("route", ROUTES)
def test_two_lookups_in_a_pass(route, compare):
    def train():
        run = Run(route)
        run.finish(run.module(*batch(0)) + run.module(*batch(1)))
        return run.results()

    compare(train, "early late")


@pytest.mark.parametrize("is_clipped", [False, True])
def test_accumulation(is_clipped, compare):
    def train():
        run = Run()
        for seed in range(2):
            run.module(*batch(seed)).sum().backward()
            if is_clipped:
                torch.nn.utils.clip_grad_norm_(run.module.parameters(), 0.1)
        run.step()
        return run.results()

    compare(train, "early early late" if is_clipped else "early late")


def test_accumulation_frees_the_plan_before_the_step():
    run = Run()
    output = run.module(*batch(0))
    workspace = weakref.ref(workspace_of(output))
    output.sum().backward()
    run.module(*batch(1)).sum().backward()
    assert workspace() is None


@pytest.mark.parametrize("route", ROUTES)
def test_a_retained_graph(route, compare):
    def train():
        run = Run(route)
        output = run.module(*batch(0))
        for _ in range(2):
            output.backward(output.detach(), retain_graph=True)
            run.step()
        return run.results()

    compare(train, "early late")


def test_plans_that_go_unused_become_rare_and_come_back(plans, monkeypatch):
    monkeypatch.setattr(_early_plan, "SHORTEST_PAUSE", 1)
    monkeypatch.setattr(_early_plan, "LONGEST_PAUSE", 4)
    run, inputs = Run(), batch(0)
    starts = [call for call in range(16) if run.module(*inputs).grad_fn.early is not None]
    assert starts == [0, 2, 5, 10, 15]
    plans.clear()
    for _ in range(6):
        run.train(*inputs)
    assert plans == ["late"] * 4 + ["early"] * 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_has_none(reentrant, compare):
    def train():
        run, inputs = Run("fused"), batch(0)
        scale = torch.ones((), device="cuda", requires_grad=True)
        run.finish(checkpoint(lambda s: run.module(*inputs) * s, scale, use_reentrant=reentrant))
        return run.results()

    compare(train, "late")


@pytest.mark.parametrize("reason", ["no_grad", "inference", "frozen", "small", "offload"])
def test_it_is_off(reason, plans, monkeypatch):
    run, (ids, offsets) = Run(), batch(0)
    weights = torch.ones(len(ids)).cuda().requires_grad_()
    run.module.requires_grad_(False)(ids, offsets)
    run.module.requires_grad_(reason != "frozen")
    if reason == "small":
        monkeypatch.setattr(_early_plan, "LEAST_IDS", len(ids) + 1)
    places = {
        "no_grad": torch.no_grad,
        "inference": torch.inference_mode,
        "offload": torch.autograd.graph.save_on_cpu,
    }
    with places.get(reason, contextlib.nullcontext)():
        run.module(ids, offsets, weights)
    assert not plans


def test_without_memory_backward_plans(compare, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    def train():
        run = Run()
        run.train(*batch(0))
        return run.results()

    monkeypatch.setattr(_early_plan.EarlyPlan, "_fork", fail)
    compare(train, "early late")


@pytest.mark.parametrize(
    ("way", "expected"),
    [
        ("profiler", "early"),
        ("compiled", "late"),
        ("compiled autograd", "early late"),
        ("create_graph", "early late late"),  # a dense gradient, and the step from it
    ],
)
@pytest.mark.filterwarnings("ignore:Using backward")
def test_under_torchs_tools(way, expected, compare):
    def train():
        run = Run()
        if way == "profiler":
            with torch.autograd.profiler.profile():
                run.train(*batch(0))
        elif way == "compiled":
            run.finish(torch.compile(run.module, backend="aot_eager", fullgraph=True)(*batch(0)))
        elif way == "create_graph":
            run.module(*batch(0)).sum().backward(create_graph=True)
            run.step()
        else:
            loss = run.module(*batch(0)).sum()
            with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
                loss.backward()
            run.step()
        return run.results()[:1]

    compare(train, expected)


@pytest.mark.parametrize("first", [pytest.param("lookup", marks=brief), "backward", "step"])
def test_a_captured_graph_has_its_own_plan(first, compare):
    """`first` is the first call in the graph."""

    def train():
        run, (ids, offsets), outputs = Run(), batch(0), []
        calls = {
            "lookup": lambda: outputs.append(run.module(ids, offsets)),
            "backward": lambda: outputs[0].backward(outputs[0].detach()),
            "step": run.step,
        }
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream), contextlib.ExitStack() as stack:
            run.train(ids, offsets)
            for name, call in calls.items():
                if name == first:
                    # The graph will read what was made before it.
                    queue = run.module._owner.queue
                    kept = [] if queue is None else [*queue.entries]
                    stack.enter_context(torch.cuda.graph(graph, stream=stream))
                call()
        ids.fill_(1)
        graph.replay()
        torch.cuda.synchronize()
        del kept
        return run.results()

    compare(train, "early late" if first == "lookup" else "early early late")
