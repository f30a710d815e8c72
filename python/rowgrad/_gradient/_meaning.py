"""What a stand-in for a queued gradient means: a number, and the elements that it stands for.

An operator on a stand-in is applied at once to the number, which starts as the gradient's norm. It
is only noted for the elements, which are computed if something needs them.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch
from torch import Tensor

from .._callers import is_called_by_torch, is_clipped_alone
from ._queue import Queue

if TYPE_CHECKING:
    from ._owner import Owner


class Meaning(NamedTuple):
    """A function of one or more queues, applied both to their norms and to their elements."""

    value: Tensor
    # Computes the elements, in no order. Given False, it puts one zero for all the untouched rows.
    elements: Callable[[bool], Tensor]
    sources: Sequence[tuple["Owner", Queue, int]]  # each with its version
    # Whether the value's L2 norm is that of the elements, or its sum is theirs.
    keeps: Literal["norm", "sum"] | None
    product: Tensor | None = None  # if it is one queue times a number

    def is_past(self) -> bool:
        """Whether the gradient has been used up or dropped, which leaves only the value."""
        return not all(queue.is_open for _, queue, _ in self.sources)


class Cell:
    """What a stand-in shares with its views: either a queue, or something fixed that came from one.

    The fixed thing is a bare tensor if it was computed from the norm as a number, and so says
    nothing about the elements.
    """

    def __init__(self, owner: "Owner", queue: Queue | None, fixed: Meaning | Tensor | None) -> None:
        self.owner, self.queue, self.fixed = owner, queue, fixed

    def meaning(self) -> Meaning | Tensor:
        if (queue := self.queue) is None:
            assert self.fixed is not None
            return self.fixed
        with queue.lock:
            source = (self.owner, queue, queue.version)
            elements = functools.partial(_elements, *source)
            return Meaning(queue.norm(), elements, [source], "norm", queue.product())


def _elements(owner: "Owner", queue: Queue, version: int, whole: bool) -> Tensor:
    with queue.lock:
        if queue.version != version or not queue.is_open:
            raise owner.refuse("this needs the elements of a gradient that has changed or gone")
        values = queue.rows().values if queue.entries else queue.norm()[:0]
        zeros = owner.layout.weights.size - len(values)
        return torch.constant_pad_nd(values, (0, zeros if whole else min(zeros, 1)))


def carry_over(owner: "Owner", queue: Queue, new: Meaning | Tensor) -> None:
    """Makes `new` the queue's gradient, by a factor if it can, or else by new summed rows."""
    if isinstance(new, Tensor):
        raise owner.refuse("this change to the gradient cannot be carried over to the rows")
    if any(source is not queue or version != queue.version for _, source, version in new.sources):
        raise owner.refuse("the new gradient was computed from another, or from an earlier one")
    if queue.has_given_number and (not is_called_by_torch() or is_clipped_alone()):
        queue.has_given_number = False
        doubt = owner.refuse(
            "the value or size of gradient_norm was read, and then its gradient was changed. If "
            "the change depends on that number, it is wrong for the tables"
        )
        warnings.warn(str(doubt), RuntimeWarning, stacklevel=2)
    if new.product is not None:
        norm, product = (each.to(queue.norm()).view(1) for each in (new.value, new.product))
        return queue.scale(norm, product)
    elements = new.elements(False).to(queue.device, torch.float32)
    count = len(queue.rows().values) if queue.entries else 0
    if elements[count:].any():
        raise owner.refuse("this change would give every row a gradient")
    if count:
        queue.replace_by(elements[:count])


def joined(parts: Sequence[Meaning | Tensor], whole: bool) -> Tensor:
    return torch.cat(
        [each.flatten() if isinstance(each, Tensor) else each.elements(whole) for each in parts]
    )
