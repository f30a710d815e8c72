"""Stops a loop from changing the tables' gradient by what it has read from gradient_norm's value.

Adaptive gradient clipping scales each parameter's gradient by that parameter's own norm. It finds
the tables' gradient on gradient_norm, whose value is 0 and says nothing of the tables. A logger may
read that value without harm. So the value is marked, torch passes the mark on to whatever is
computed from it, and a marked tensor raises only where it meets the gradient's stand-in.
"""

from typing import Any

from torch import Tensor

from .._torch_private import leaves_of
from ._stand_in import StandIn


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
        return super().__torch_function__(function, types, arguments, options)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, _memo: Any) -> Tensor:
        return self.as_subclass(Tensor).clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]
