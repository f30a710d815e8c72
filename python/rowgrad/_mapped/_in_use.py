"""Which calls on a map have rows that must not be evicted.

A call is in use for as long as its `Call` lives. Its lookup's node holds that until backward has
run, and `RowsInUse` from then until the gradient has been stepped or dropped. A gradient
that `autograd.grad` returns holds its calls itself.
"""

import gc
import itertools
import weakref

import torch
from torch import Tensor

from .._devices import is_capturing
from .._gradient._owner import Owner
from .._kernels import Batch
from .._layout import Layout
from .._parameters import own_gradient
from .._torch_private import current_pass


class Call:
    """One batch that has been mapped."""

    def __init__(self, slots: Tensor, keys: Batch, number: int, trains: bool, era: object) -> None:
        self.slots, self.keys = slots, keys
        self.number = number  # the stamp that all its rows last got, or 0 if they got none
        self.trains = trains  # whether those stamps say that the rows may change
        self.awaits_backward = True  # until one that does not retain its graph
        self.era = era  # a load begins another, in which the slots mean other keys
        # Whether it was only presumed to train, since a reentrant checkpoint hides that.
        self.is_presumed = False

    def of_table(self, layout: Layout, index: int, values: Tensor) -> Tensor:
        """Returns one table's part of the keys or of the slots, on the CPU."""
        count, offsets = len(layout.features), self.keys.offsets
        sizes = self.keys.sizes or [(len(offsets) - 1) // count] * count
        bounds = offsets[[*itertools.accumulate(sizes, initial=0)]].tolist()
        readers = [k for k, feature in enumerate(layout.features) if feature.table == index]
        return torch.cat([values[:0], *(values[bounds[k] : bounds[k + 1]] for k in readers)]).cpu()


class RowsInUse:
    """The calls that are in use.

    The map stamps each row with the number of the latest call that had it, and can protect the rows
    of the last few calls. A call in use that is older than those is a stray, whose rows must be
    stamped again before anything is evicted.
    """

    def __init__(self) -> None:
        self.calls = 0  # never behind the map's clock, so `held` errs on the safe side
        self._live: list[weakref.ref[Call]] = []
        self._unstepped: dict[Call, int] = {}  # each with its latest backward pass
        self._collections_to_skip, self._pause = 0, 1

    def add(self, call: Call) -> None:
        self._live = [each for each in self._live if each() is not None]
        self._live.append(weakref.ref(call))

    def keep_until_step(self, call: Call) -> None:
        self._unstepped[call] = current_pass()

    def take_over(self, earlier: "RowsInUse") -> None:
        """Keeps the rows of a dense gradient that has followed its keys through a load."""
        for call in earlier._unstepped:
            call.number = 0
            self.add(call)
            self._unstepped[call] = -1

    def release_finished(self, owner: Owner) -> None:
        """Lets go of the calls whose gradient has been stepped or dropped."""
        if self._unstepped and not _has_gradient(owner):
            pairs = self._unstepped.items()
            self._unstepped = {call: k for call, k in pairs if owner.passes.has_gradient_in(k)}

    def all(self) -> list[Call]:
        return [call for each in self._live if (call := each()) is not None]

    def has_graphs(self) -> bool:
        """Whether a backward pass may yet come for some call."""
        return any(call.awaits_backward for call in self.all())

    def held(self) -> int:
        """Returns how many of the latest calls are all in use, which the map can protect."""
        numbers, count = {call.number for call in self.all()}, 0
        while count < self.calls and self.calls - count in numbers:
            count += 1
        return count

    def strays(self) -> list[Call]:
        """Lists the calls in use that `held` does not reach."""
        if any(call.awaits_backward for call in self._find_strays()):
            self._collect_garbage()
        return self._find_strays()

    def _find_strays(self) -> list[Call]:
        if not (calls := self.all()):
            return calls
        last = self.calls - self.held()
        return [call for call in calls if call.number <= last]

    def _collect_garbage(self) -> None:
        """Frees graphs in dead cycles, which would otherwise affect what is evicted.

        Collecting is slow, so each time that it frees nothing, it is skipped for longer.
        """
        if self._collections_to_skip:
            self._collections_to_skip -= 1
        elif not self.frees_garbage():
            self._collections_to_skip = self._pause = 4 * self._pause

    def frees_garbage(self) -> bool:
        before = len(self.all())
        gc.collect()
        return len(self.all()) < before


def _has_gradient(owner: Owner) -> bool:
    """Whether a gradient waits. `zero_grad(set_to_none=False)` leaves an empty queue, or zeros."""
    if owner.passes.is_step_waiting() or any(queue.entries for queue in owner.open_queues()):
        return True
    if (dense := own_gradient(owner.weight())) is None:
        return False
    return (dense.is_cuda and is_capturing()) or bool(dense.any())
