"""Random training programs must give what plain torch gives in float64.

They are few and always the same, unless ROWGRAD_PROGRAMS asks for a number of new ones.
"""

import copy
import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import rowgrad
from gradient_edits import ASSIGNMENTS, EDITS, HOOKS, MEASURES
from round_trips import through_a_pickle
from twin_models import (
    CHECKPOINTS,
    HEADS,
    JOINS,
    LAYOUTS,
    OPERANDS,
    SETTINGS,
    Loss,
    PlainTwin,
    RowgradTwin,
    noise,
)

# Torch's, for a clipping or a checkpoint that has nothing to do.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")


def one_of(choices):
    return st.sampled_from([*choices])


flags, seeds = st.booleans(), st.integers(0, 999)
stages = st.tuples(one_of(JOINS), one_of(OPERANDS), one_of([None, *CHECKPOINTS]))
# A penalty makes the gradient dense, and most programs should keep it deferred.
penalties = one_of([False] * 7 + [True])
losses = st.builds(Loss, seeds, st.lists(stages, max_size=3), one_of(HEADS), penalties)
limits = one_of([0.25, 2.0, 1000.0])
without_own_optimizer = precondition(lambda self: self.plain.own is None)


def assert_close(actual, expected):
    torch.testing.assert_close(
        actual, expected, rtol=1e-4, atol=2e-5, check_device=False, check_dtype=False
    )


class Programs(RuleBasedStateMachine):
    def __init__(self, device):
        super().__init__()
        self.device, self.is_sound = device, False

    @initialize(
        layout=one_of(LAYOUTS),
        main=one_of(SETTINGS),
        own=one_of([None] * 4 + [*SETTINGS]),
        loss=losses,
    )
    def build(self, layout, main, own, loss):
        torch.manual_seed(0)
        self.recipe, self.usual_loss = (layout, main, own), loss
        self.ours, self.plain = RowgradTwin(*self.recipe, self.device), PlainTwin(*self.recipe)
        self.plain.take_values(self.ours)
        self.saved = self.ours.save(), self.plain.save()
        self.left_behind = []

    def on_both(self, move):
        """What it returns must agree too."""
        self.is_sound = False
        actual, expected = move(self.ours), move(self.plain)
        if expected is not None:
            assert_close(actual, expected)
        self.parameters_agree()

    @invariant()
    def parameters_agree(self):
        self.is_sound = False
        actual, expected = self.ours.values(), self.plain.values()
        if not all(map(torch.equal, actual.values(), expected.values())):
            assert_close(actual, expected)
        self.plain.take_values(self.ours)
        self.is_sound = True

    def teardown(self):
        if self.is_sound:
            self.step()  # which shows a wrong gradient that is still pending
            for twin, values in self.left_behind:
                torch.testing.assert_close(twin.values(), values, rtol=0, atol=0)

    def have_gradient(self):
        if self.plain.model.tables.weight.grad is None:
            self.backward(self.usual_loss)

    # Backward

    @rule(loss=losses)
    def backward(self, loss):
        self.on_both(lambda twin: twin.backward(twin.model.loss(loss)))

    @rule(loss=losses)
    def train(self, loss):
        self.backward(loss)
        self.step()

    @rule(loss=losses)
    def backward_twice(self, loss):
        def move(twin):
            total = twin.model.loss(loss)
            total.backward(retain_graph=True)
            total.backward()

        if self.plain.own is None:  # or else the first pass changes what the second has saved
            self.on_both(move)

    @rule(count=st.integers(63, 67), in_one_pass=flags)
    def accumulate_many(self, count, in_one_pass):
        def move(twin):
            parts = (twin.model.loss(Loss(seed)) / 8 for seed in range(count))
            for part in [sum(parts)] if in_one_pass or twin.own else parts:
                twin.backward(part)

        self.on_both(move)

    @rule(loss=losses)
    def refill_buffers_after_backward(self, loss):
        def move(twin):
            output = twin.model(loss, may_share=False)
            twin.backward(output, gradient := noise(loss.seed, output))
            gradient.fill_(7)
            for given in twin.model.given:
                given.zero_()

        self.on_both(move)

    @rule(loss=losses, inputs=one_of(["weight", "tables", "all", "positions"]))
    def backward_for_some(self, loss, inputs):
        def move(twin):
            model = twin.model
            chosen = {
                "weight": [model.tables.weight],
                "tables": [*model.tables.parameters()],
                "all": [*model.parameters()],
                "positions": [model.positions],
            }
            twin.backward(model.loss(loss.without_reentry()), inputs=chosen[inputs])

        self.on_both(move)

    @rule(loss=losses, of_weight=flags)
    def ask_autograd(self, loss, of_weight):
        def move(twin):
            wanted = [twin.model.positions, twin.model.tables.weight][: 1 + of_weight]
            total = twin.model.loss(loss.without_reentry())
            return torch.autograd.grad(total, wanted, materialize_grads=True)

        self.on_both(move)

    @rule(kind=one_of(HOOKS), loss=losses)
    def backward_with_hook(self, kind, loss):
        def move(twin):
            with HOOKS[kind](twin.model.tables):
                twin.backward(twin.model.loss(loss))

        self.on_both(move)

    @rule(row=one_of([-1, 7, 2**40]))
    def look_up_bad_id(self, row):
        self.is_sound, output = False, None
        with pytest.raises(rowgrad.IdError):
            output = self.ours.model.look_up_one(row)
            output.sum().backward()
            rowgrad.check()
        if output is not None:  # a GPU goes on, and that batch has a gradient of zeros
            self.plain.backward(self.plain.model.look_up_one(1).sum() * 0)

    # Between backward and the step

    @rule(
        limit=limits,
        order=one_of([2, 2, 1, 3, math.inf]),
        of=one_of(["all", "tables", "weight"]),
        foreach=one_of([None, False]),
    )
    def clip_by_norm(self, limit, order, of, foreach):
        self.have_gradient()
        self.on_both(
            lambda twin: clip_grad_norm_(chosen(twin, of), limit, order, foreach=foreach),
        )

    @rule(limit=limits, of=one_of(["all", "tables", "weight"]), foreach=one_of([None, False]))
    def clip_by_value(self, limit, of, foreach):
        self.have_gradient()
        if any(each.grad is not None for each in chosen(self.plain, of)):  # or torch raises
            self.on_both(lambda twin: clip_grad_value_(chosen(twin, of), limit, foreach))

    @rule(measure=one_of(MEASURES), limit=limits)
    def clip_by_hand(self, measure, limit):
        def move(twin):
            size = MEASURES[measure](twin.gradients())
            for gradient in twin.gradients():
                gradient.mul_(limit / max(size, limit))
            return size

        self.have_gradient()
        if self.plain.gradients():
            self.on_both(move)

    @rule(edit=one_of(EDITS))
    def edit_gradients(self, edit):
        def move(twin):
            for gradient in twin.gradients():
                EDITS[edit](gradient)

        self.have_gradient()
        self.on_both(move)

    @without_own_optimizer
    @rule(assignment=one_of(ASSIGNMENTS))
    def assign_gradients(self, assignment):
        """The one move that may be refused."""
        self.have_gradient()
        self.is_sound = False
        try:
            ASSIGNMENTS[assignment](self.ours.model)
        except rowgrad.Error:
            self.zero_grad("model", True)  # the loop may have been half way
        else:
            ASSIGNMENTS[assignment](self.plain.model)

    @rule(through=one_of(["optimizer", "model", "foreign"]), to_none=flags)
    def zero_grad(self, through, to_none):
        self.on_both(lambda twin: getattr(twin, through).zero_grad(to_none))

    # Steps

    @rule()
    def step(self):
        self.on_both(lambda twin: twin.step(twin.optimizer))

    @rule()
    def step_with_torch(self):
        self.have_gradient()
        self.on_both(lambda twin: twin.step(twin.foreign))

    @without_own_optimizer
    @rule(
        batches=st.lists(losses, min_size=1, max_size=2),
        overflow=one_of([None, None, "tables", "positions"]),
        limit=st.none() | limits,
        through=one_of(["optimizer", "optimizer", "foreign"]),
        to_none=flags,
    )
    def train_with_scaler(self, batches, overflow, limit, through, to_none):
        def move(twin):
            model, optimizer = twin.model, getattr(twin, through)
            scaler = torch.amp.GradScaler(twin.device)
            optimizer.zero_grad(to_none)
            for loss in batches:
                scaler.scale(model.loss(loss)).backward()
            if overflow:
                part = model.look_up_one(1) if overflow == "tables" else model.positions
                scaler.scale(part.sum() * math.inf).backward()
            if limit:
                scaler.unscale_(optimizer)
                clip_grad_norm_(model.dense_parameters(), limit)
            twin.step(optimizer, scaler)
            scaler.update()
            optimizer.zero_grad(to_none)
            return scaler.get_scale()

        self.on_both(move)

    @rule(rate=one_of([-1.0, math.nan]))
    def fail_to_step(self, rate):
        """The last group is at fault, so the tables must wait for its verdict."""
        self.backward(Loss(stages=[("add", "positions", None)]))
        self.is_sound, group = False, self.ours.optimizer.param_groups[-1]
        good, group["lr"] = group["lr"], rate
        with pytest.raises(rowgrad.Error):
            self.ours.optimizer.step()
        group["lr"] = good

    @rule(name=one_of(["lr", "eps"]), value=one_of([0.125, 0.5, 1.0]), group=one_of([0, 1]))
    def change_setting(self, name, value, group):
        for twin in (self.ours, self.plain):
            groups = [
                *(twin.own or twin.optimizer).param_groups[:1],
                twin.optimizer.param_groups[1],
            ]
            if name in groups[group]:
                groups[group][name] = value

    @rule(keeps_old=flags)
    def replace_optimizers(self, keeps_old):
        def move(twin):
            twin.replaced = twin.optimizer if keeps_old else None
            twin.make_optimizers(self.recipe[1])

        self.on_both(move)

    # Threads

    @rule(loss=losses)
    def train_beside_a_reader(self, loss):
        parameters, is_done = [*self.ours.model.tables.parameters()], threading.Event()

        def read():
            while not is_done.wait(1e-4):
                for gradient in [each.grad for each in parameters]:
                    if gradient is not None:
                        gradient.norm().item()

        with ThreadPoolExecutor(1) as pool:
            reader = pool.submit(read)
            try:
                self.train(loss)
                self.backward(loss)
            finally:
                is_done.set()
            reader.result()

    @without_own_optimizer
    @rule(pair=st.tuples(seeds, seeds))
    def backward_in_two_threads(self, pair):
        def move(twin):
            with ThreadPoolExecutor(2) as pool:
                [*pool.map(lambda seed: twin.model.loss(Loss(seed)).backward(), pair)]

        self.on_both(move)

    # State

    @rule()
    def save(self):
        self.saved = self.ours.save(), self.plain.save()

    @rule()
    def load(self):
        self.on_both(lambda twin: twin.load(self.saved[twin is self.plain]))

    @rule()
    def load_and_go_back(self):
        def move(twin):
            latest = twin.optimizer.state_dict()
            twin.optimizer.load_state_dict(copy.deepcopy(self.saved[twin is self.plain][1]))
            twin.optimizer.load_state_dict(latest)

        self.on_both(move)

    @rule(way=one_of(["deepcopy", "pickle", "state dicts"]))
    def go_on_with_a_copy(self, way):
        """No way takes the gradients along."""
        self.is_sound, ours, plain = False, self.ours, self.plain
        self.left_behind.append((ours, ours.values()))
        if way == "state dicts":
            self.ours, self.plain = RowgradTwin(*self.recipe, self.device), PlainTwin(*self.recipe)
            self.ours.load(ours.save())
            self.plain.load(plain.save())
        else:
            clone = copy.deepcopy if way == "deepcopy" else through_a_pickle
            self.ours, self.plain = clone(ours), clone(plain)

    @rule(
        dtype=one_of([torch.float32, torch.float64, torch.float16, torch.bfloat16]), by_type=flags
    )
    def cast_and_back(self, dtype, by_type):
        if dtype.itemsize == 2:  # torch would round the gradient too
            self.zero_grad("model", True)
        self.is_sound, tables = False, self.ours.model.tables
        for each in (dtype, torch.float32):
            tables.type(each) if by_type else tables.to(each)
        weight = self.plain.model.tables.weight.detach()
        weight.copy_(weight.to(dtype))

    @precondition(lambda self: self.device != "cpu")
    @rule()
    def move_and_back(self):
        self.is_sound = False
        self.ours.model.cpu().to(self.device)


def chosen(twin, which):
    tables = twin.model.tables
    subsets = {"weight": [tables.weight], "tables": [*tables.parameters()]}
    return subsets.get(which, twin.model.dense_parameters())


def play(device, programs, moves):
    asked = os.environ.get("ROWGRAD_PROGRAMS")
    options = settings(
        max_examples=int(asked or programs),
        stateful_step_count=moves,
        derandomize=not asked,
        suppress_health_check=[*HealthCheck],
    )
    with torch.device("cpu"):  # the plain twin's, whatever the fixture has chosen
        run_state_machine_as_test(lambda: Programs(device), settings=options)


def test_random_programs_give_torchs_result(device):
    programs, moves = (70, 20) if device == "cpu" else (10, 10)
    play(device, programs, moves)


@pytest.mark.gpu
@pytest.mark.brief
def test_a_few_short_programs_on_a_gpu():
    play("cuda", programs=3, moves=6)
