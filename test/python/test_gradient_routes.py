"""A gradient reaches its step by any kind of backward pass, and under any optimizer."""

import copy
import functools
import gc

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import rowgrad
from deferred_gradients import loss_of, row, zeros
from plain_torch import here
from rowgrad import optim
from rowgrad.nn import Table, TableBatchedEmbedding

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture
def pair():
    tables = zeros()
    return tables, optim.SGD(tables.parameters(), lr=1)


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("backend", [None, "aot_eager"])
class TestBackward:
    @pytest.fixture(autouse=True)
    def start(self, device, own, backend):
        self.tables = zeros(**({"optimizer": optim.SGD, "lr": 1} if own else {}))
        self.optimizer = optim.SGD(self.tables.parameters(), lr=1)
        loss = functools.partial(loss_of, self.tables)
        self.loss = torch.compile(loss, backend=backend, fullgraph=True) if backend else loss

    def stepped(self):
        self.optimizer.step()
        return row(self.tables)

    def test_for_the_weight_alone(self):
        self.loss().backward(inputs=[self.tables.weight])
        assert self.stepped() == [-3, -4]

    def test_for_something_else(self):
        self.loss(size := torch.ones((), requires_grad=True)).backward(inputs=[size])
        assert self.stepped() == [0, 0]

    def test_autograd_grad(self, backend):
        if backend:
            with pytest.raises(rowgrad.ArgumentError, match="retain_grad"):
                torch.autograd.grad(self.loss(), self.tables.weight, allow_unused=True)
            self.tables.weight.retain_grad()
        (gradient,) = torch.autograd.grad(self.loss(), self.tables.weight)
        assert gradient.tolist() == [0, 0, 3, 4, 0, 0] and self.stepped() == [0, 0]

    def test_a_hook_on_the_weight(self):
        self.loss().backward()
        self.optimizer.step()
        hook = self.tables.weight.register_hook(lambda gradient: 10 * gradient)
        self.loss().backward()
        assert self.stepped() == [-33, -44]
        hook.remove()
        self.loss().backward()
        assert self.stepped() == [-36, -48]

    def test_a_penalty_on_the_weight(self):
        (self.loss() + self.tables.weight[3:].sum()).backward()
        assert self.stepped() == [-3, -5] and self.tables.table("a")[2].tolist() == [-1, -1]

    def test_offloaded_activations(self):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda each: each):
            loss = self.loss()
        loss.backward()
        assert self.stepped() == [-3, -4]

    def test_a_gradient_with_no_memory(self):
        torch.sgn(self.tables(torch.tensor([1]), torch.tensor([0, 1]))).sum().backward()
        assert self.stepped() == [0, 0]

    def test_compiled_autograd(self):
        loss = self.loss()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
        assert self.stepped() == [-3, -4]


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("places", ["in in", "in out", "out in", "nested in"])
def test_reentrant_checkpoints_make_one_step_of_the_modules_own(places, backend):
    tables = zeros(optimizer=optim.Adagrad, lr=1)
    plain = functools.partial(loss_of, tables)
    plain = torch.compile(plain, backend=backend, fullgraph=True) if backend else plain
    inside = functools.partial(checkpoint, plain, use_reentrant=True)
    calls = {
        "out": plain,
        "in": inside,
        "nested": functools.partial(checkpoint, inside, use_reentrant=True),
    }
    size = torch.ones((), requires_grad=True)
    sum(calls[place](size) for place in places.split()).backward()
    assert tables.step == 1 and tables.optimizer_state("a")["sum"][1].tolist() == [36, 64]


def test_a_gradient_with_a_graph_is_built(request):
    tables = TableBatchedEmbedding({"a": (3, 2)}, pooling="none")
    optimizer = optim.SGD(tables.parameters())
    torch.set_warn_always(True)
    request.addfinalizer(lambda: torch.set_warn_always(False))
    with pytest.warns(UserWarning, match="create_graph"):
        loss_of(tables).square().backward(create_graph=True)
    assert tables.weight.grad.requires_grad
    optimizer.zero_grad()


@pytest.mark.parametrize("alone", [False, True])
def test_another_optimizer_takes_over_and_hands_back(pair, alone):
    tables, ours = pair
    theirs = torch.optim.SGD([tables.weight] if alone else tables.parameters(), lr=10)
    scaler = torch.amp.GradScaler(here())
    for optimizer in (theirs, theirs, ours, ours, theirs):
        optimizer.zero_grad()
        scaler.scale(loss_of(tables)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert row(tables) == [-96, -128]


def test_a_queue_outlives_its_optimizer():
    tables = zeros()
    optimizer = optim.SGD(tables.parameters())
    loss_of(tables).backward()
    del optimizer
    gc.collect()
    assert tables.weight.grad.tolist() == [0, 0, 3, 4, 0, 0]


def test_weight_decay_from_outside_leaves_a_frozen_table():
    tables = TableBatchedEmbedding({"a": Table(3, 2, frozen=True), "b": Table(3, 2)})
    before, optimizer = copy.deepcopy(tables), torch.optim.AdamW(tables.parameters(), lr=0.1)
    tables(torch.tensor([1, 1]), torch.arange(3)).sum().backward()
    optimizer.step()
    assert torch.equal(tables.table("a"), before.table("a"))
    assert (tables.table("b") != before.table("b")).all()


def test_modules_may_share_a_weight():
    first, second = zeros(), zeros(pooling="mean")
    second.weight = first.weight
    third = zeros()
    third.weight = first.weight
    parameters = [*torch.nn.ModuleList([first, second, third]).parameters()]
    optimizer = optim.SGD(parameters, lr=1)
    loss_of(third).backward()
    third.zero_grad(set_to_none=False)
    for users in ([first, third], [first, second, third]):
        sum(map(loss_of, users)).backward()
        assert clip_grad_norm_(parameters, 5) == 5 * len(users)
        optimizer.step()
    assert row(first) == [-6, -8]


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("holds_tables", [True, False])
@pytest.mark.parametrize("kind", [torch.optim.SGD, optim.SGD])
def test_a_scaled_step_of_the_modules_own_optimizer_is_warned_of(
    kind, holds_tables, enabled, recwarn
):
    tables, bias = zeros(optimizer=optim.SGD), torch.nn.Parameter(torch.zeros(()))
    outside = kind([*tables.parameters(), bias] if holds_tables else [bias])
    scaler = torch.amp.GradScaler(bias.device.type, enabled=enabled)
    scaler.scale(loss_of(tables) + bias).backward()
    scaler.step(outside)
    assert any("GradScaler had scaled" in str(each.message) for each in recwarn) == enabled


NORMS = {
    "detach": lambda parameter: parameter.detach().norm(),
    "data": lambda parameter: torch.linalg.vector_norm(parameter.data),
    "norm": lambda parameter: parameter.norm(),
    "torch.norm": torch.norm,
    "vector_norm": torch.linalg.vector_norm,
    "keyword": lambda parameter: torch.linalg.vector_norm(x=parameter),
    "total": lambda parameter: torch.nn.utils.get_total_norm([parameter]),
    "power": lambda parameter: (parameter**2).sum().sqrt(),
}


@torch.no_grad()
def clip_adaptively(tables, norm_of):
    for parameter in tables.parameters():
        if parameter.grad is not None:
            most = 0.5 * norm_of(parameter).clamp(min=1e-3)
            parameter.grad.mul_((most / parameter.grad.norm()).clamp(max=1))


@pytest.mark.parametrize("way", NORMS)
def test_clipping_by_a_parameters_own_norm_raises_or_is_right(pair, way):
    tables, optimizer = pair
    tables.table("a")[2, 0] = 2
    loss_of(tables).backward()
    with pytest.raises(rowgrad.ArgumentError, match="value of gradient_norm.*retain_grad"):
        clip_adaptively(tables, NORMS[way])
    tables.weight.retain_grad()
    clip_adaptively(tables, NORMS[way])
    optimizer.step()
    assert row(tables) == [-0.6, -0.8]


@pytest.mark.parametrize("way", NORMS)
def test_logging_the_parameters_norms_leaves_the_step_alone(pair, way):
    tables, optimizer = pair
    loss_of(tables).backward()
    logged = [NORMS[way](each).detach() for each in tables.parameters()]
    assert [float(each) for each in copy.deepcopy(logged)] == [0, 0]
    assert clip_grad_norm_(tables.parameters(), 1) == 5
    optimizer.step()
    assert row(tables) == [-0.6, -0.8]


NUMBERS = {
    "item": lambda parameter: parameter.norm().item(),
    "float": lambda parameter: float(torch.norm(parameter)),
    "branch": lambda parameter: 2.0 if parameter.abs().max() > 1 else 1.0,
    "size": lambda parameter: parameter.numel(),
    "size of data": lambda parameter: parameter.data.numel(),
    "size of grad": lambda parameter: parameter.grad.numel(),
    "tuple": lambda parameter: torch.aminmax(parameter).max,
}


@pytest.mark.parametrize("way", NUMBERS)
@pytest.mark.parametrize("change", [None, "by hand", "clipped alone"])
def test_a_change_after_reading_a_number_is_warned_of(pair, way, change, recwarn):
    tables, optimizer = pair
    loss_of(tables).backward()
    with torch.no_grad():
        for parameter in tables.parameters():
            if parameter.grad is not None:
                number = NUMBERS[way](parameter)
                if change == "by hand":
                    parameter.grad.div_(max(number, 1))
                elif change:
                    clip_grad_norm_(parameter, max(number, 1))
    clip_grad_norm_(tables.parameters(), 1)
    optimizer.step()
    assert sum("value or size of gradient_norm" in str(w.message) for w in recwarn) == bool(change)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_loop_that_reads_gradients_between_passes_steps_as_usual(pair, backend):
    tables, optimizer = pair
    loss = functools.partial(loss_of, tables)
    loss = torch.compile(loss, backend=backend, fullgraph=True) if backend else loss
    for _ in range(2):
        for _ in range(2):
            loss().backward()
            for parameter in tables.parameters():
                if parameter.grad is not None:
                    parameter.grad.mul_(torch.tensor(0.5).to(parameter).type_as(parameter))
                    parameter.grad.mul_(torch.ones_like(parameter).sum())
        optimizer.step()
    assert row(tables) == [-4.5, -6]


def test_a_gradient_that_is_dropped_during_a_trace_leaves_nothing_in_it(pair):
    tables, _ = pair
    loss_of(tables).backward()

    def traced(value):
        tables.gradient_norm.grad = None
        return value + 1

    assert "new_empty" not in make_fx(traced)(torch.ones(1)).code
