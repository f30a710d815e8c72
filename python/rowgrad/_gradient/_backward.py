"""What a backward pass does with the gradient of a table-batched weight.

    a lookup's backward   gives `receive` its ids and its output's gradient, and autograd nothing
    autograd              reaches the weight once, after the last lookup, and calls `reach_weight`
    `reach_weight`        adds all that the pass has brought to the Owner's queue

The batches wait in a _Pass in between, so a pass that fails adds nothing, and a table that was used
several times is updated once. If the module has its own optimizer, `reach_weight` also takes the
step. Under DistributedDataParallel it leaves the queue and that step to _ddp/_replicas.py.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _faults, _torch_private
from .._errors import ArgumentError
from .._interrupts import Uninterrupted
from .._parameters import own_gradient, set_own_gradient
from ._queue import Entry

if TYPE_CHECKING:
    from .._mapped._in_use import Call
    from ._owner import Owner


def nothing() -> None:
    """Takes the place of a weak reference that refers to nothing."""


class _Pass:
    """What one backward pass has brought for a weight.

    Only autograd keeps it alive, so if the pass fails, the gradient goes with it.
    """

    def __init__(self) -> None:
        self.arrived: list[Entry] = []  # in backward's order, so the last lookup is first
        self.held: list[Entry] = []  # those that wait for the module's own step
        self.dense: Tensor | None = None  # from the lookups of keyed and cached tables
        self.calls: list[Call] = []  # the lookups that gave theirs to autograd instead
        self.thread = threading.get_ident()
        self.is_step_due = self.has_stepped = self.has_stepped_gpu = False


class Passes:
    """The backward passes under way for one weight. Threads and checkpoints can make several."""

    def __init__(self) -> None:
        # Each is listed for as long as it lives. A WeakValueDictionary takes several times as long.
        self.by_number: dict[int, weakref.ref[_Pass]] = {}
        # The other three tell a module's own optimizer when the last of a gradient has come.
        self.outer: Callable[[], _Pass | None] = nothing  # a pass in which a checkpoint recomputes
        self.is_recomputed = False  # whether a lookup has ever run under a reentrant checkpoint
        self.expected: weakref.WeakSet[Any] = weakref.WeakSet()  # lookups whose backward is to come

    def _live(self) -> list[_Pass]:
        return [*filter(None, [each() for each in [*self.by_number.values()]])]

    def is_step_waiting(self) -> bool:
        """Whether the module's own step has batches, and waits for the end of some pass."""
        return any(each.held for each in self._live())

    def has_gradient_in(self, number: int) -> bool:
        """Whether that pass holds a gradient that has yet to reach the weight."""
        found = self.by_number.get(number, nothing)()
        return found is not None and (bool(found.arrived) or found.dense is not None)

    def drop_plans(self) -> None:
        """Early plans are useless once the tables have grown."""
        for running in self._live():
            running.arrived = [entry.without_plan() for entry in running.arrived]
            running.held = [entry.without_plan() for entry in running.held]


# During the forward pass


def note_lookup(owner: "Owner") -> None:
    """Notices a lookup under activation checkpointing, for a module with its own optimizer.

    A reentrant checkpoint runs a backward pass inside the outer one. The module must step once, at
    the end of the outer pass, and not in each inner one.
    """
    if owner.own_optimizer is nothing:
        return
    if _torch_private.is_in_custom_forward():
        owner.passes.is_recomputed = True
    if _torch_private.current_pass() >= 0:
        if owner.passes.outer() is None:
            owner.passes.outer = weakref.ref(_this_pass(owner))
    elif owner.passes.outer is not nothing:
        if (outer := owner.passes.outer()) is None or outer.thread == threading.get_ident():
            owner.passes.outer = nothing  # it failed, and a traceback may keep it


def expect(owner: "Owner", node: Any) -> None:
    """Records a lookup's autograd node, so that `receive` can tell which is the last to run."""
    if owner.own_optimizer is not nothing:
        owner.passes.expected.add(node)


# From a lookup's backward


def takes_gradient(owner: "Owner", node: Any) -> bool:
    """Whether a lookup's backward, which is `node`, can leave out the weight's gradient."""
    accumulates = _torch_private.will_accumulate(node.next_functions[0][0])
    if accumulates is None or not accumulates:
        return accumulates is not None
    if owner.is_awaited_by_ddp:
        return False
    if owner.wants_dense:  # the hook may have been removed
        owner.look_for_hooks()
    # With create_graph, `.grad` must have a graph.
    return owner.queues() and (not torch.is_grad_enabled() or owner.own_optimizer() is not None)


def receive(owner: "Owner", entry: Entry, node: Any) -> None:
    """Keeps the batch and the output's gradient of a lookup's backward, which is `node`."""
    if not _torch_private.will_accumulate(node.next_functions[0][0]):
        return
    is_last = False
    if owner.own_optimizer is not nothing and not _torch_private.retains_graph():
        passes = owner.passes
        passes.expected.discard(node)
        waits = passes.expected or passes.is_recomputed or passes.outer() or owner.replicas()
        is_last = not waits
    # If the step comes next, nothing can change these tensors before it, so they need no copy.
    _this_pass(owner).arrived.append((entry if is_last else entry.owned(False)).on_this_stream())


def receive_from_graph(owner: "Owner", entry: Entry) -> None:
    """Does what `receive` does, for the operator that a compiled graph calls."""
    weight = owner.weight()
    if weight is None or not weight.requires_grad:
        return
    accumulates = _torch_private.is_pass_compiled() or _torch_private.will_accumulate(
        torch.autograd.graph.get_gradient_edge(weight).node
    )
    if accumulates is None or (torch.is_grad_enabled() and owner.own_optimizer() is None):
        raise ArgumentError(
            f"{owner.layout.label}: this compiled graph leaves the weight's gradient to a "
            "rowgrad optimizer, so it cannot return it; call retain_grad() on the weight "
            "before the lookup"
        )
    if accumulates:
        _this_pass(owner).arrived.append(entry.owned(True).on_this_stream())


def receive_dense(owner: "Owner", gradient: Tensor) -> None:
    """Keeps a dense gradient of keyed or cached tables, to add to `.grad` as autograd would."""
    current = _this_pass(owner)
    current.dense = gradient if current.dense is None else current.dense.add_(gradient)


def note_dense(owner: "Owner", call: "Call") -> None:
    """Records a keyed or cached lookup that has given its dense gradient to autograd."""
    _this_pass(owner).calls.append(call)


def _this_pass(owner: "Owner") -> _Pass:
    """Returns the record of the running pass, which its first use makes."""
    number, by_number = _torch_private.current_pass(), owner.passes.by_number
    if (found := by_number.get(number, nothing)()) is None:
        found = _Pass()
        by_number[number] = weakref.ref(found, functools.partial(by_number.pop, number))
        _torch_private.at_end_of_pass(functools.partial(_end_pass, owner, found))
    return found


# From the hooks on the parameters


def check_dense_gradient(owner: "Owner", gradient: Tensor | None) -> None:
    """Checks a dense gradient of keyed or cached tables against the lookups that explain it."""
    if gradient is None or owner.slots is None:
        return
    current = owner.passes.by_number.get(_torch_private.current_pass(), nothing)()
    calls = [] if current is None else current.calls
    owner.slots.meet_dense_gradient(gradient, calls)
    if not (calls and owner.weight().requires_grad):
        return
    accumulator = torch.autograd.graph.get_gradient_edge(owner.weight()).node
    if _torch_private.will_accumulate(accumulator) is None:
        # autograd.grad returns it, and it may yet be assigned to `.grad` and stepped.
        gradient.untyped_storage()._rowgrad_calls = calls  # type: ignore[attr-defined]


@_torch_private.outside_graphs
def reach_weight(owner: "Owner", _parameter: Tensor) -> None:
    """Runs when autograd reaches the weight, by when any other gradient is in its `.grad`."""
    if owner.slots is None:
        return _hand_over(owner)
    with owner.lock:  # or another thread could find the gradient nowhere, and evict its rows
        _hand_over(owner)


def reach_norm(owner: "weakref.ref[Owner]", norm: Tensor) -> None:
    """Hands the gradient over already at gradient_norm, in the two cases that need it.

    A user's hook on the norm may take the step, and compiled autograd may skip the weight.
    """
    if (found := owner()) is None:
        return
    if torch.compiler.is_compiling() or _torch_private.is_pass_compiled():
        reach_weight(found, norm)
    elif len(_torch_private.hooks_of(norm)) > 1 and found.own_optimizer() is None:
        reach_weight(found, norm)


def _hand_over(owner: "Owner") -> None:
    """Passes the gradient on to DDP's exchange, to the queue, or to the module's own step."""
    owner.is_awaited_by_ddp = False
    is_own, replicas = owner.own_optimizer() is not None, owner.replicas()
    if not (is_own or owner.passes.by_number or replicas) or _torch_private.current_pass() < 0:
        return
    current = _this_pass(owner)
    entries, current.arrived = current.arrived[::-1], []
    dense, current.dense = current.dense, None
    if not owner.weight().requires_grad:  # frozen since the forward pass
        return
    if dense is not None:
        total = own_gradient(owner.weight())
        set_own_gradient(owner.weight(), dense if total is None else total.add_(dense))
    if replicas is not None:
        return replicas.receive(owner, entries)
    if not is_own:
        return owner.accumulate(entries)
    outer = owner.passes.outer()
    stepping = outer if outer is not None and outer.thread == current.thread else current
    stepping.held += entries
    stepping.is_step_due = True
    # A checkpoint's pass or a user's hook may follow. Compiled autograd has no end to wait for.
    waits = owner.passes.is_recomputed or owner.wants_dense
    if stepping is current and (not waits or _torch_private.is_pass_compiled()):
        _take_own_step(owner, current)


# The end of a pass, and the module's own step


def _end_pass(owner: "Owner", ended: _Pass) -> None:
    if ended.arrived or ended.dense is not None:
        raise ArgumentError(f"{owner.layout.label}: rowgrad's hook on the weight has been removed")
    if ended.is_step_due or ended.has_stepped_gpu or owner.passes.outer is not nothing:
        _finish(owner, ended)


@_torch_private.outside_graphs
def _finish(owner: "Owner", ended: _Pass) -> None:
    if owner.passes.outer() is ended:
        owner.passes.outer = nothing
    if ended.is_step_due:
        _take_own_step(owner, ended)
    if ended.has_stepped_gpu:
        # A callback that is queued now runs after the other modules have taken their steps.
        after = functools.partial(_faults.after_step, owner.own_optimizer())
        _torch_private.at_end_of_pass(after)


def step_from_queue(owner: "Owner") -> bool:
    """Takes the module's own step, and tells whether there was a gradient."""
    stepping = _Pass()
    _take_own_step(owner, stepping)
    return stepping.has_stepped


def _take_own_step(owner: "Owner", stepping: _Pass) -> None:
    with Uninterrupted(), owner.lock:
        entries, stepping.held, stepping.is_step_due = stepping.held, [], False
        if not entries and owner.queue is None and own_gradient(owner.weight()) is None:
            return
        try:
            if stepping.has_stepped:
                raise ArgumentError(
                    f"{owner.layout.label}: more gradient came after the module's own step; "
                    "give the parameters to an optimizer outside the module"
                )
            owner.enqueue(entries)
            owner.own_optimizer()._step_in_backward(owner.weight(), owner)
            stepping.has_stepped, stepping.has_stepped_gpu = True, not owner.weight().is_cpu
        except BaseException:
            owner.use_up()
            raise
