"""The one object behind a table-batched weight: its layout, its kernels and its pending gradient.

An Owner knows who steps the weight, and so whether a gradient can wait in a queue of ids:

    _backward.py   adds each backward pass's batches to the queue
    _stand_in.py   lets a training loop clip or scale the queue through gradient_norm.grad
    _update.py     turns the queue into an update, after which `use_up` empties it

Wherever a queue would not give torch's result, as for a user's hook or another kind of optimizer,
`densify` turns it into an ordinary dense gradient, and the step takes that.
"""

import collections
import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _torch_private
from .._errors import ArgumentError
from .._interrupts import Lock, Uninterrupted
from .._kernels import Tables
from .._layout import FeatureSpec, Layout
from .._parameters import OWNER, own_gradient, set_own_gradient
from . import _backward
from ._backward import nothing
from ._grad_attributes import Norm, WatchedNorm, WatchedWeight, Weight
from ._queue import Entry, Queue

if TYPE_CHECKING:
    from .._cached._homes import Homes
    from .._ddp._replicas import Replicas
    from .._mapped._slots import Slots

_serials = itertools.count()


class Claim:
    """Shows that an optimizer of rowgrad's may step the weight, for as long as one holds it."""

    def __init__(self) -> None:
        self.optimizer: Callable[[], Any] = nothing  # the latest that claimed it


class _Hook(functools.partial[None]):
    """Marks a hook as rowgrad's, so that it can be told from a user's."""


def owner_of(weight: Tensor) -> "Owner | None":
    found = getattr(weight, OWNER, None)
    return found if isinstance(found, Owner) else None


class Owner:
    """All that belongs to one table-batched weight and is not a tensor of the module.

    The weight holds its Owner. The Owner refers to the weight and to optimizers only weakly, so
    that no cycle keeps a table alive, which is why those fields are called: `owner.weight()`.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout, self.tables = layout, Tables(layout)
        self.lock = Lock()
        self.queue: Queue | None = None
        self.slots: Slots | None = None  # if some table is keyed or cached
        self.weight: Callable[[], Any] = nothing
        self.norm: Tensor | None = None  # the module's gradient_norm
        self.own_optimizer: Callable[[], Any] = nothing
        self.claim: Callable[[], Claim | None] = nothing
        self.replicas: Callable[[], Replicas | None] = nothing
        self.is_awaited_by_ddp = False  # whether DDP expects a dense gradient of the next pass
        self.wants_dense = False  # for a user's hook, or for retain_grad()
        self.retains_grad = False
        # A compiled graph can hold only tensors, so it finds the Owner through this one.
        with torch.inference_mode(False):
            self.token = torch.tensor(next(_serials), device="cpu")
        setattr(self.token.untyped_storage(), OWNER, weakref.ref(self))

        self.passes = _backward.Passes()
        self._hooks: list[Any] = []
        self._aside: Queue | None = None  # see set_aside
        self.assigned_norm: Tensor | None = None  # a gradient that was given to the norm alone
        self.norm_before: Tensor | None = None  # its value, to notice a step by hand
        self.is_lent = False  # while an optimizer from outside rowgrad is in its step

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of a weight must have no Owner, so this pickles as a class that torch.load allows.
        return collections.OrderedDict, ()

    # The weight, and who steps it

    def attach(self, weight: Tensor, norm: Tensor | None) -> None:
        """Becomes the Owner of a module's two parameters, and puts its hooks on them.

        With no norm, the weight only learns its layout, and its gradient stays dense.
        """
        self.detach()
        if (old := self.weight()) is not None and old is not weight and owner_of(old) is self:
            delattr(old, OWNER)
            self.clear()
        setattr(weight, OWNER, self)
        self.norm = norm
        if norm is None:
            return
        self.weight = weakref.ref(weight)
        norm.__class__ = Norm
        setattr(norm, OWNER, weakref.ref(self))
        self._add_hook(weight, functools.partial(_backward.reach_weight, self))
        self._add_hook(norm, functools.partial(_backward.reach_norm, weakref.ref(self)))
        if self.slots is not None:
            check = functools.partial(_backward.check_dense_gradient, self)
            self._add_hook(weight, check, Tensor.register_hook)
        if self.is_stepped() or (self.homes is not None and type(weight) is torch.nn.Parameter):
            weight.__class__ = self.weight_class()
        self.look_for_hooks()
        if self.queue is not None and self.queue.device != weight.device:
            with self.lock:
                self.clear() if weight.is_meta else self.queue.move(weight.device)

    def _add_hook(
        self,
        tensor: Tensor,
        function: Callable[[Any], None],
        register: Any = Tensor.register_post_accumulate_grad_hook,
    ) -> None:
        if tensor.is_floating_point() and not tensor.is_inference():
            was_required = tensor.requires_grad
            self._hooks.append(register(tensor.requires_grad_(), _Hook(function)))
            _torch_private.renew_hooks(tensor.requires_grad_(was_required))

    def detach(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    @contextlib.contextmanager
    def let_go(self) -> Iterator[None]:
        """Drops the weak reference to the weight for a while, since torch cannot swap with one."""
        weight, self.weight = self.weight(), nothing
        try:
            yield
        finally:
            if self.weight is nothing and weight is not None:
                self.weight = weakref.ref(weight)

    def take_layout(self, layout: Layout) -> None:
        """Follows tables that have grown. Keyed and cached ones may grow while a gradient waits."""
        if layout is self.layout:
            return
        if self.slots is None:
            self.clear()
        self.layout, self.tables = layout, self.tables.grown(layout)
        vars(self).pop("by_table", None)
        for queue in self.open_queues():
            queue.follow(self.tables)
        self.passes.drop_plans()

    def claimed_by(self, optimizer: Any, weight: Tensor) -> Claim:
        """Records that an optimizer of rowgrad's steps the weight while it keeps the result."""
        claim, self.is_lent = self.claim() or Claim(), False
        self.claim, claim.optimizer = weakref.ref(claim), weakref.ref(optimizer)
        if self.norm is not None and type(weight) is torch.nn.Parameter:
            weight.__class__ = self.weight_class()
            self.look_for_hooks()
        return claim

    def release(self) -> None:
        """Gives the weight up to another kind of optimizer, which needs a dense gradient."""
        with self.lock:
            self.claim, self.is_lent = nothing, False
            self.densify()

    def optimizer(self) -> Any:
        """Returns the module's own optimizer, or the latest that claimed the weight, or None."""
        if (own := self.own_optimizer()) is not None or (claim := self.claim()) is None:
            return own
        return claim.optimizer()

    @property
    def homes(self) -> "Homes | None":
        return None if self.slots is None else self.slots.homes

    def weight_class(self) -> type[Weight]:
        """Returns the class of a weight that is cached, or that an optimizer of rowgrad's steps."""
        return Weight if self.homes is None else WatchedWeight

    def is_stepped(self) -> bool:
        """Whether an optimizer of rowgrad's, the module's own or another, steps the weight."""
        return self.own_optimizer() is not None or self.claim() is not None

    def queues(self) -> bool:
        """Whether backward may queue the gradient, and need not build it."""
        return self.norm is not None and self.is_stepped() and not self.wants_dense

    def look_for_hooks(self) -> None:
        self.wants_dense = self.retains_grad or self.has_users_hook()

    def has_users_hook(self) -> bool:
        hooks = () if (weight := self.weight()) is None else _torch_private.hooks_of(weight)
        return any(type(each) is not _Hook for each in hooks)

    @staticmethod
    def behind(token: Tensor) -> "Owner | None":
        """Returns the Owner whose token a compiled graph holds, or None if its module is gone."""
        if (found := getattr(token.untyped_storage(), OWNER, None)) is not None:
            return found()  # type: ignore[no-any-return]
        # Something has copied what the graph saved, as offloading does.
        for node, _ in getattr(_torch_private.current_node(), "next_functions", ()):
            owner = owner_of(node.variable) if hasattr(node, "variable") else None
            if owner is not None and int(owner.token) == int(token):
                return owner
        raise ArgumentError(
            "a table's gradient cannot find its module from this graph; call retain_grad() on the "
            "weight before the lookup, which makes its gradient an ordinary one"
        )

    # Adding to the queue

    def accumulate(self, entries: list[Entry]) -> None:
        """Adds a pass's batches to the gradient that waits for the step."""
        with Uninterrupted(), self.lock:
            self.enqueue(entries)
            self.densify_if_needed()

    def enqueue(self, entries: list[Entry]) -> None:
        if self.norm_before is not None:
            self._require_unchanged_norm()
        if entries:
            if self.queue is None:
                if self._aside is not None:
                    self.clear()
                self.queue = Queue(self.tables, self.weight(), self.lock)
            self.queue.extend(entries)

    def _require_unchanged_norm(self) -> None:
        before, self.norm_before = self.norm_before, None
        if before is not None and self.norm is not None and not torch.equal(before, self.norm):
            raise self.refuse("gradient_norm has been stepped by hand, and the tables have not")

    # Between backward and the step

    def refuse(self, what: str) -> ArgumentError:
        """Returns the error for something that a training loop cannot do to a queued gradient."""
        return ArgumentError(
            f"{self.layout.label}: {what}. Under a rowgrad optimizer the tables' gradient is never "
            "built, and gradient_norm.grad stands in for it; to get an ordinary weight.grad, call "
            "retain_grad() on the weight first"
        )

    def densify_if_needed(self) -> None:
        """Keeps the queue only if it is the whole gradient and one of our optimizers awaits it."""
        if self.is_lent:
            self.release()
        if self.queue is not None and (weight := self.weight()) is not None:
            if own_gradient(weight) is not None or not self.queues():
                self.densify()

    def densify(self) -> None:
        """Builds the queue's dense gradient, and adds it to the weight's own `.grad`."""
        with self.lock, torch.no_grad(), torch.inference_mode(False):
            if (queue := self.queue) is None or (weight := self.weight()) is None:
                return
            total = own_gradient(weight)
            if queue.entries:
                dense = queue.reduction(weight.dtype).dense_gradient(weight.shape, queue.factor())
                total = dense if total is None else dense.add_(total)
            set_own_gradient(weight, torch.zeros_like(weight) if total is None else total)
            queue.is_densified = True
            self.clear()

    def clear(self, may_measure: bool = False) -> None:
        """Drops the queue.

        With `may_measure`, a stand-in that is still alive gets its norm first.
        """
        with self.lock:
            queues, self.queue, self._aside = (self.queue, self._aside), None, None
            self.assigned_norm = None
            if type(self.norm) is WatchedNorm:
                self.norm.__class__ = Norm  # type: ignore[assignment]
            for queue in queues:
                if queue is not None:
                    queue.close(may_measure)

    def open_queues(self) -> list[Queue]:
        return [queue for queue in (self.queue, self._aside) if queue is not None]

    def set_aside(self) -> None:
        """Takes the queue away because `weight.grad` was assigned None, but keeps it for now.

        A loop that assigns every parameter's `.grad` may next assign the norm's a stand-in for this
        queue, and `restore` then brings it back.
        """
        if self.queue is not None:
            self.queue, self._aside = None, self.queue

    def restore(self, queue: Queue) -> None:
        if self.queue is None and queue is self._aside:
            self.queue, self._aside = queue, None
            queue.reads.clear()

    # The step

    def has_gradient(self, weight: Tensor) -> bool:
        is_queued = self.queue is not None or self._aside is not None
        return is_queued or self.assigned_norm is not None or own_gradient(weight) is not None

    @functools.cached_property
    def by_table(self) -> Tables:
        """The same tables with one feature each, including any table that no feature reads."""
        features = [FeatureSpec(index, "sum") for index in range(len(self.layout.tables))]
        return Tables(self.layout.replace(features=features))

    def use_up(self, weight: Tensor | None = None) -> None:
        """Drops the gradient, queued or dense, once a step has applied it."""
        self.clear(may_measure=True)
        self.norm_before = None
        if own_gradient(weight := self.weight() if weight is None else weight) is not None:
            set_own_gradient(weight, None)
