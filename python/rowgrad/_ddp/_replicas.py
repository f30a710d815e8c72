"""Fused tables under DistributedDataParallel.

DDP would average a dense gradient as large as the tables. So once a rowgrad optimizer steps them,
the next forward pass takes them out of its care. A backward pass then ends in `_exchange.average`,
after DDP has started all of its own collectives, which keeps their order the same on every rank.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from .. import _faults, _torch_private
from .._distributed import refuse_queue, refuse_replicas
from .._errors import ArgumentError
from .._gradient import _backward
from .._gradient._owner import Owner, owner_of
from .._gradient._queue import Entry
from .._torch_private import outside_graphs
from . import _exchange

# What one backward pass has brought for the modules' own optimizers.
_Held = dict[Owner, list[Entry]]


class _Round:
    """A backward pass, with any that run inside it. Only autograd keeps it."""

    def __init__(self) -> None:
        self.held: _Held = {}
        self.syncs = False  # whether it has reached the output of a forward pass outside no_sync


class Replicas:
    """The tables of one DistributedDataParallel, which holds this.

    Args:
        waiting: the names of the weights whose gradients DDP still averages.
        taken: the names of those that are exchanged here.
        trained: the names of all the parameters that required a gradient when DDP was built.
    """

    def __init__(
        self, ddp: DistributedDataParallel, waiting: list[str], taken: list[str], trained: list[str]
    ) -> None:
        self._ddp, self._waiting, self._taken = weakref.ref(ddp), waiting, taken
        self._trained = trained
        self._owners: list[Owner] = []
        self._group: Any = None
        self._round: Callable[[], _Round | None] = lambda: None
        # Whether the latest forward pass was outside no_sync, or None while it runs.
        self._syncs: bool | None = False
        self.has_local_gradient = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Replicas, (self._ddp(), self._waiting, self._taken, self._trained)

    # Forward

    @outside_graphs
    def before_forward(self, /, *arguments: Any, **keywords: Any) -> Any:
        ddp = self._ddp()
        assert ddp is not None
        if torch.is_grad_enabled():
            self._take_stepped(ddp)
            if self._taken:
                self._prepare(ddp)
        return _torch_private.before_ddp_forward(ddp, arguments, keywords)

    @outside_graphs
    def after_forward(self, output: Any) -> Any:
        """Hooks the outputs, so that a rank that has not used the tables joins the exchange too."""
        output = _torch_private.after_ddp_forward(self._ddp(), output)
        if self._owners and torch.is_grad_enabled():
            self._syncs = self._is_outside_no_sync()
            hook = functools.partial(_reach_output, weakref.ref(self), self._syncs)
            for tensor in _torch_private.tensors_in(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(hook)  # type: ignore[no-untyped-call]
        return output

    def _is_outside_no_sync(self) -> bool:
        return (ddp := self._ddp()) is not None and ddp.require_backward_grad_sync

    def _take_stepped(self, ddp: DistributedDataParallel) -> None:
        """Takes out of DDP's care the weights that an optimizer of rowgrad's now steps."""
        waiting = _owners_in(ddp.module, self._waiting)
        stepped = {name: owner for name, owner in waiting.items() if _trains(owner)}
        for name, owner in waiting.items():  # an optimizer may yet be made before backward
            owner.is_awaited_by_ddp = name not in stepped
        if not stepped:
            return
        if ddp.mixed_precision is not None:
            raise refuse_queue([*stepped.values()][0].layout.label, "DDP's mixed_precision")
        tensors = []
        for owner in stepped.values():
            if owner.slots is not None:
                raise refuse_replicas(owner.layout.label)
            assert owner.norm is not None
            # The norm stays in DDP's care, so that DDP still sees whether the tables are used.
            owner.norm.requires_grad_()
            tensors.append(weight := owner.weight())
            if (optimizer := owner.own_optimizer()) is not None:
                tensors += optimizer.state[weight].values()
        # The new reducer must also cover parameters that have been frozen since, and may thaw.
        named = dict(ddp.module.named_parameters())
        frozen = [named[k] for k in self._trained if k in named and not named[k].requires_grad]
        try:
            for each in frozen:
                each.requires_grad_()
            _torch_private.take_out_of_ddp(ddp, tensors)
        finally:
            for each in frozen:
                each.requires_grad_(False)
        self._waiting = [name for name in self._waiting if name not in stepped]
        self._taken = [*self._taken, *stepped]

    def _prepare(self, ddp: DistributedDataParallel) -> None:
        # By name, since a parameter may have been replaced.
        self._owners = [*dict.fromkeys(_owners_in(ddp.module, self._taken).values())]
        for owner in self._owners:
            owner.replicas = weakref.ref(self)
            if _torch_private.shadows_joined_ranks(ddp):
                raise ArgumentError(
                    f"{owner.layout.label}: a rank that has joined cannot take the tables' steps; "
                    "give it empty batches, or pass throw_on_early_termination=True"
                )
        self._group = ddp.process_group
        self._syncs = None
        if _torch_private.current_pass() < 0:
            self._round = lambda: None  # a traceback may have kept a failed pass's round alive

    # Backward

    def join_round(self, syncs: bool) -> None:
        self._this_round().syncs |= syncs

    def receive(self, owner: Owner, entries: list[Entry]) -> None:
        """Takes all that a backward pass has brought for one weight."""
        current = self._this_round()
        if owner.own_optimizer() is None:
            self.has_local_gradient = True
            owner.accumulate(entries)
        else:
            current.held.setdefault(owner, []).extend(entries)

    def _this_round(self) -> _Round:
        if _torch_private.is_pass_compiled():  # it has no end to wait for
            raise refuse_queue(self._owners[0].layout.label, "DDP under compiled autograd")
        if (current := self._round()) is None:
            self._round = weakref.ref(current := _Round())
            _torch_private.at_end_of_pass(functools.partial(self._finish, current))
        return current

    @outside_graphs
    def _finish(self, ended: _Round) -> None:
        self._round = lambda: None
        for owner, entries in ended.held.items():
            self.has_local_gradient = True
            owner.accumulate(entries)
        # Lightning's manual optimization enters no_sync and runs backward within a forward pass.
        if not (
            ended.syncs or (self._is_outside_no_sync() if self._syncs is None else self._syncs)
        ):
            return
        with contextlib.ExitStack() as locks:
            for owner in sorted(self._owners, key=id):
                locks.enter_context(owner.lock)
            _exchange.average(self._owners, self._group)
            self.has_local_gradient = False
            own = [owner for owner in self._owners if owner.own_optimizer() is not None]
            stepped = [owner for owner in own if _backward.step_from_queue(owner)]
        for owner in stepped:
            if not owner.weight().is_cpu:
                _faults.after_step(owner.own_optimizer())


@outside_graphs
def _reach_output(replicas: "weakref.ref[Replicas]", syncs: bool, _gradient: Tensor) -> None:
    """Joins the exchange. The reference is weak, or a kept loss would bind the ranks after DDP."""
    if (found := replicas()) is not None and _torch_private.is_whole_pass():
        found.join_round(syncs)


def _owners_in(module: torch.nn.Module, names: list[str]) -> dict[str, Owner]:
    found = {name: owner_of(module.get_parameter(name)) for name in names}
    return {name: each for name, each in found.items() if each and each.norm is not None}


def _trains(owner: Owner) -> bool:
    return owner.is_stepped() and bool(owner.weight().requires_grad)


def _notice_ddp(parent: torch.nn.Module, name: str, module: torch.nn.Module | None) -> None:
    """Notices a new DDP, which tells a module nothing except by making it a child."""
    if isinstance(parent, DistributedDataParallel) and name == "module" and module is not None:
        averaged = {*map(id, _torch_private.parameters_in_reducer(parent))}
        named = [*module.named_parameters()]
        if names := [key for key, each in named if id(each) in averaged and owner_of(each)]:
            for owner in _owners_in(module, names).values():
                if owner.slots is not None and owner.weight().requires_grad:
                    raise refuse_replicas(owner.layout.label)
            trained = [key for key, each in named if each.requires_grad]
            replicas = Replicas(parent, names, [], trained)
            _torch_private.around_ddp_forward(
                parent, replicas.before_forward, replicas.after_forward
            )


def watch() -> None:
    register_module_module_registration_hook(_notice_ddp)
