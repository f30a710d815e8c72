"""Stops a loop from changing the tables' gradient by what it has read from gradient_norm itself.

Adaptive gradient clipping scales each parameter's gradient by that parameter's own norm. It finds
the tables' gradient on gradient_norm, whose value is 0 and says nothing of the tables. A logger may
read that value without harm. So the value is marked, torch passes the mark on to whatever is
computed from it, and a marked tensor raises only where it meets the gradient's stand-in.

A Python number cannot carry the mark. Once a loop has taken one, which may be the parameter's size,
the queue remembers that, and warns if the loop then changes the gradient by hand.
"""

import weakref
from typing import Any

from torch import Tensor

from .._callers import is_read_by_user
from .._torch_private import leaves_of
from ._queue import Queue
from ._stand_in import StandIn

_TO_NUMBERS = {
    *("item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__"),
    *("numel", "nelement", "__len__"),
}

_marking: "weakref.WeakSet[Queue]" = weakref.WeakSet()  # those during which a value was marked


def reads_values(name: str, is_first: bool) -> bool:
    """Whether a function takes more from one of its arguments than a dtype, device or shape."""
    if is_first:
        return not (name == "__get__" or name.endswith("_like") or name.startswith("new_"))
    return not (name == "to" or name.endswith("_as"))


def follow(queue: Queue, name: str, result: Any) -> Any:
    """Marks or notes what a user's code gets from calling the named function on gradient_norm."""
    if not is_read_by_user():
        return result
    # One with a graph may go into a loss, and a list may have other parameters' results.
    if type(result) is Tensor and not result.requires_grad:
        _marking.add(queue)
        return result.as_subclass(FromNormValue)
    is_tensors = any(type(each) is Tensor for each in leaves_of(result))
    queue.has_given_number |= is_tensors or name in _TO_NUMBERS
    return result


class FromNormValue(Tensor):
    """A tensor that was computed from the value of gradient_norm."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        for each in leaves_of((arguments, options)):
            if type(each) is StandIn:
                raise each._cell.owner.refuse(
                    "the gradient was combined with the value of gradient_norm, which is not that "
                    "of the tables"
                )
        if getattr(function, "__name__", "") in _TO_NUMBERS:
            for queue in _marking:
                queue.has_given_number = True
        return super().__torch_function__(function, types, arguments, options)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, _memo: Any) -> Tensor:
        return self.as_subclass(Tensor).clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]
