"""The classes of a table-batched module's two parameters, whose `.grad` answer for the queue.

While the gradient is queued, `weight.grad` is None and `gradient_norm.grad` is a stand-in for it.
Both are properties, so that reading or assigning them can keep the queue in step, or raise where a
training loop would otherwise get a wrong result.
"""

import sys
import threading
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from .. import _callers, _opacus, _torch_private
from .._parameters import (
    OWNER,
    CountsDataWrites,
    own_gradient,
    set_own_gradient,
    set_values,
    values_of,
)
from .._torch_private import outside_graphs
from . import _norm_values, _stand_in
from ._queue import Queue

if TYPE_CHECKING:
    from ._owner import Owner

_Result = TypeVar("_Result")


class _Owned(torch.nn.Parameter):
    """What the two classes share: they refuse Opacus, and are copied without their Owner."""

    def _owner(self) -> "Owner | None":
        raise NotImplementedError

    @property
    def grad_sample(self) -> Any:
        raise AttributeError("grad_sample")

    @grad_sample.setter
    def grad_sample(self, _value: Any) -> None:
        """In each of its modes, Opacus first assigns this to the parameters that it will train."""
        if self.requires_grad:
            owner = self._owner()
            raise _opacus.refusal("the tables" if owner is None else owner.layout.label)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != OWNER}

    def detach(self) -> Tensor:
        detached = Tensor.detach(self)
        if torch.compiler.is_compiling():
            return detached
        if _callers.is_making_parameter(sys._getframe(1)):
            kept: Tensor = _torch_private.make_subclass(type(self), detached, False)
            return kept
        return self._marked(detached)

    def _marked(self, values: Tensor) -> Tensor:
        return values


class Weight(_Owned):
    """The class of a weight that a rowgrad optimizer steps.

    While its gradient is queued, `.grad` is None. This notices where that would not do.
    """

    def _owner(self) -> "Owner | None":
        return vars(self).get(OWNER)

    @property
    def grad(self) -> Tensor | None:
        return _weights_gradient(self)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        _set_weights_gradient(self, value)

    @grad.deleter
    def grad(self) -> None:
        _set_weights_gradient(self, None)

    _grad = grad

    def retain_grad(self) -> None:
        """From now on, backward builds an ordinary dense gradient."""
        if (owner := self._owner()) is not None:
            owner.retains_grad = owner.wants_dense = True

    # A compiled graph cannot see hooks, so these tell it to build the gradient for them.

    def register_hook(self, hook: Any) -> Any:
        if (owner := self._owner()) is not None:
            owner.wants_dense = True
        return Tensor.register_hook(self, hook)  # type: ignore[no-untyped-call]

    def register_post_accumulate_grad_hook(self, hook: Any) -> Any:
        if (owner := self._owner()) is not None:
            owner.wants_dense = True
        return Tensor.register_post_accumulate_grad_hook(self, hook)  # type: ignore[no-untyped-call]


class WatchedWeight(Weight, CountsDataWrites):
    """A weight that a user must not write, as that of cached tables or of a copy of keyed ones."""


def _note_read(owner: "Owner", queue: Queue, name: str) -> None:
    """Records which `.grad` a user's code has read, to notice a loop that took None at its word."""
    if not _callers.is_called_by_torch():
        earlier = queue.reads.get(thread := threading.get_ident(), [])
        queue.reads[thread] = [*(each for each in earlier if each != name), name]
        if owner.norm is not None:
            owner.norm.__class__ = WatchedNorm


@outside_graphs
def _weights_gradient(weight: Weight) -> Tensor | None:
    owner = weight._owner()
    if owner is not None and owner.queue is not None and not _torch_private.is_pass_compiled():
        with owner.lock:
            owner.densify_if_needed()
            if _callers.is_clipped_without(owner.norm):
                owner.densify()
            if owner.queue is not None:
                _note_read(owner, owner.queue, "weight")
    return own_gradient(weight)


@outside_graphs
def _set_weights_gradient(weight: Weight, value: Tensor | None) -> None:
    # Compiled autograd assigns what it has accumulated, be it nothing.
    if (owner := weight._owner()) is None or _torch_private.is_pass_compiled():
        return set_own_gradient(weight, value)
    with owner.lock:
        reads = [] if owner.queue is None else owner.queue.reads.get(threading.get_ident(), [])
        if value is not None and "weight" in reads:
            raise owner.refuse("weight.grad was read as None, so a new one would lose the gradient")
        set_own_gradient(weight, value)
        if value is not None:
            owner.clear()
        elif reads[-1:] != ["weight"]:  # or else it is the None that has just been read
            owner.set_aside()


class Norm(_Owned):
    """The class of gradient_norm, one unused element whose `.grad` stands in for the queue."""

    def _owner(self) -> "Owner | None":
        owner: Owner | None = vars(self).get(OWNER, lambda: None)()
        return owner if owner is not None and owner.norm is self else None

    @property
    def grad(self) -> Tensor | None:
        return _norms_gradient(self)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        _set_norms_gradient(self, value)

    @grad.deleter
    def grad(self) -> None:
        _set_norms_gradient(self, None)

    _grad = grad

    # With `detach`, these are the usual ways to a parameter's value. See _norm_values.py.

    @property
    def data(self) -> Tensor:
        return self._marked(values_of(self))

    @data.setter
    def data(self, values: Any) -> None:
        set_values(self, values)

    def norm(self, *arguments: Any, **options: Any) -> Tensor:
        norm: Tensor = Tensor.norm(self, *arguments, **options)
        return self._marked(norm)

    def _marked(self, values: _Result, name: str = "") -> _Result:
        """Marks the value if a user's code asks for it while a gradient is queued."""
        if torch.compiler.is_compiling() or (owner := self._owner()) is None or owner.queue is None:
            return values
        followed: _Result = _norm_values.follow(owner.queue, name, values)
        return followed


class WatchedNorm(Norm):
    """The class of gradient_norm from when a user's code reads a `.grad` until the queue is gone.

    It sees every function that reads the value, which would slow down any other loop.
    """

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        with _torch_private.without_torch_functions():
            result = function(*arguments, **(options or {}))
        if not torch.compiler.is_compiling():
            name = getattr(function, "__name__", "")
            for place, each in enumerate(_torch_private.leaves_of((arguments, options))):
                if type(each) is cls and _norm_values.reads_values(name, place == 0):
                    result = each._marked(result, name)
        return result


NORMS = (Norm, WatchedNorm)  # isinstance is slow for a subclass of Parameter


@outside_graphs
def _norms_gradient(norm: Norm) -> Tensor | None:
    if (owner := norm._owner()) is None or owner.queue is None or _torch_private.is_pass_compiled():
        return None
    with owner.lock:
        owner.densify_if_needed()
        if (queue := owner.queue) is None:
            return None
        _note_read(owner, queue, "norm")
        return _stand_in.for_queue(owner, queue)


@outside_graphs
def _set_norms_gradient(norm: Norm, value: Tensor | None) -> None:
    if (owner := norm._owner()) is None or _torch_private.is_pass_compiled():
        return
    with owner.lock:
        if value is None:
            owner.clear()
        else:
            _stand_in.assign(owner, value)
