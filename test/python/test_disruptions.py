"""Threads, fork and Ctrl-C lose nothing and hang nothing."""

import contextlib
import copy
import itertools
import multiprocessing
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import rowgrad
from rowgrad import optim
from rowgrad.nn import EmbeddingBag, TableBatchedEmbedding

PACKAGE = str(Path(rowgrad.__file__).parent)
IDS, OFFSETS = torch.tensor([1, 2, 1]), torch.tensor([0, 2, 3])
# Enough to be shared among threads.
MANY_IDS, MANY_OFFSETS = torch.arange(16384) % 5, torch.arange(0, 16385, 128)

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def tables(**options):
    return TableBatchedEmbedding({"a": (5, 64)}, **options)


@contextlib.contextmanager
def ctrl_c_at(number):
    """Sends SIGINT as rowgrad comes to that many lines. Yields a list that tells whether it did."""
    lines, sent = itertools.count(), []

    def trace(frame, event, _):
        # Python drops an exception from a finalizer, whoever's it is.
        if not frame.f_code.co_filename.startswith(PACKAGE) or frame.f_code.co_name == "__del__":
            return None
        if event == "line" and next(lines) == number:
            sent.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            signal.raise_signal(signal.SIGINT)
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        yield sent
    finally:
        sys.settrace(earlier)


@pytest.fixture
def usual_ctrl_c():
    # A shell has its background jobs ignore the signal.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler


def interrupted_at_each_line(make, work):
    """Yields what `make` gave and where its `work` was interrupted, for one line after another."""
    for number in itertools.count():
        subject, raised = make(), False
        try:
            with ctrl_c_at(number) as sent:
                work(subject)
        except KeyboardInterrupt:
            raised = True
        assert raised == bool(sent), sent
        if not sent:
            assert number > 100
            return
        yield subject, sent[0]


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def test_ctrl_c_in_a_fused_step_leaves_it_whole_or_not_begun(usual_ctrl_c):
    def train(module):
        module(IDS, OFFSETS).sum().backward()

    start = tables(optimizer=optim.Adam, lr=0.1)
    unbroken, states = copy.deepcopy(start), []
    for _ in range(3):
        states.append(copy.deepcopy(unbroken.state_dict()))
        train(unbroken)
    seen = set()
    for module, where in interrupted_at_each_line(lambda: copy.deepcopy(start), train):
        steps = int(module.step)
        seen.add(steps)
        assert same(module.state_dict(), states[steps]), where
        train(module)
        assert same(module.state_dict(), states[steps + 1]), where
    assert seen == {0, 1}


def test_ctrl_c_in_an_optimizers_step_moves_every_parameter_once_or_none(usual_ctrl_c):
    start = torch.nn.ModuleList([tables(), EmbeddingBag(5, 3, sparse=True)])

    def after_backward():
        model = copy.deepcopy(start)
        optimizer = optim.Adam(model.parameters(), lr=0.1)
        (model[0](IDS, OFFSETS).sum() + model[1](IDS, OFFSETS[:-1]).sum()).backward()
        return model, optimizer

    unbroken, optimizer = after_backward()
    optimizer.step()
    seen = set()
    for (model, optimizer), where in interrupted_at_each_line(
        after_backward, lambda pair: pair[1].step()
    ):
        seen.add(has_stepped := not same(model.state_dict(), start.state_dict()))
        if has_stepped:
            # Only an ordinary parameter keeps its gradient.
            model[1].zero_grad()
        optimizer.step()
        assert same(model.state_dict(), unbroken.state_dict()), where
    assert seen == {False, True}


def test_ctrl_c_stops_a_closure_at_once(usual_ctrl_c):
    def closure():
        signal.raise_signal(signal.SIGINT)
        pytest.fail("the closure went on")

    with pytest.raises(KeyboardInterrupt):
        optim.SGD(tables().parameters()).step(closure)


def test_threads_may_build_and_train_models_of_their_own():
    def train(_):
        module = tables()
        module.weight.detach().zero_()
        optimizer = optim.Adagrad(module.parameters(), lr=0.1)
        for _ in range(3):
            (module(IDS, OFFSETS) - 1).square().sum().backward()
            optimizer.step()
        return module

    expected, interval = train(None).weight, sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            modules = list(pool.map(train, range(200)))
    finally:
        sys.setswitchinterval(interval)
    assert all(torch.equal(module.weight, expected) for module in modules)


def test_steps_beside_backward_passes_use_each_gradient_once():
    module = tables()
    module.weight.detach().zero_()
    optimizer = optim.SGD(module.parameters(), lr=1)

    def work(number):
        module(IDS, OFFSETS).sum().backward()
        if number % 3 == 0:
            optimizer.step()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(300)))
    optimizer.step()
    assert module.table("a")[:, 0].tolist() == [0, -600, -300, 0, 0]


@pytest.fixture
def started_threads():
    earlier = torch.get_num_threads()
    torch.set_num_threads(2)
    tables(optimizer=optim.SGD)(MANY_IDS, MANY_OFFSETS).sum().backward()
    yield
    torch.set_num_threads(earlier)


def test_data_loader_workers_look_up_after_the_parent_has_trained(started_threads):
    module = tables().requires_grad_(False)
    loader = torch.utils.data.DataLoader(
        [MANY_IDS] * 4,
        batch_size=None,
        collate_fn=lambda ids: module(ids, MANY_OFFSETS),
        num_workers=2,
        multiprocessing_context="fork",
        timeout=120,
    )
    expected = module(MANY_IDS, MANY_OFFSETS)
    assert [torch.equal(output, expected) for output in loader] == [True] * 4


def test_a_forked_child_trains_though_another_thread_held_the_module(started_threads):
    module = tables(optimizer=optim.SGD, lr=0.5)
    expected = copy.deepcopy(module)
    expected(MANY_IDS, MANY_OFFSETS).sum().backward()
    holding, forked = threading.Event(), threading.Event()

    def hold():
        with module._owner.lock:
            holding.set()
            forked.wait()

    def train():
        module(MANY_IDS, MANY_OFFSETS).sum().backward()
        assert torch.equal(module.weight, expected.weight)

    child = multiprocessing.get_context("fork").Process(target=train, daemon=True)
    threading.Thread(target=hold, daemon=True).start()
    holding.wait()
    child.start()
    forked.set()
    child.join(60)
    status = child.exitcode
    child.kill()
    assert status == 0
    train()
