"""Tracks whether each optimizer's state still belongs to the keys that are in the slots.

When a slot goes to a new key, the map resets its state in only one optimizer, the served one. The
state of any other optimizer may then be stale, so that one is refused.
"""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .._errors import ArgumentError
from .._gradient._owner import Owner
from .._optim._optimizer_state import State

if TYPE_CHECKING:
    from .._optim._optimizer_base import OptimizerBase


def _has_state(optimizer: "OptimizerBase", weight: Tensor) -> bool:
    """Whether the optimizer keeps more for the weight than its count of steps."""
    return len(optimizer.state.get(weight, ())) > 1


class SlotStates:
    def __init__(self) -> None:
        # State that was loaded before the tables had its keys.
        self.waiting: weakref.WeakKeyDictionary[Any, State] = weakref.WeakKeyDictionary()
        self._stepper: Callable[[], OptimizerBase | None] = lambda: None
        # The calls that may have given a slot to another key, and how many each optimizer has seen.
        self._turnovers = 0
        self._seen: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def served(self, owner: Owner) -> "OptimizerBase | None":
        latest: OptimizerBase | None = owner.optimizer()
        for each in (latest, self._stepper()):
            if each is not None and _has_state(each, owner.weight()):
                return each
        return latest

    def note_turnover(self, owner: Owner) -> None:
        served = self.served(owner)
        if served is not None and self._seen.get(served, self._turnovers) == self._turnovers:
            self._seen[served] = self._turnovers + 1
        self._turnovers += 1

    def trust(self, optimizer: "OptimizerBase") -> None:
        """Records that the optimizer's state is right for the keys as they lie now."""
        self._seen[optimizer], self._stepper = self._turnovers, weakref.ref(optimizer)

    def note_loaded(self, optimizer: "OptimizerBase", waiting: State | None) -> None:
        self.trust(optimizer)
        self.waiting.pop(optimizer, None)
        if waiting is not None:
            self.waiting[optimizer] = waiting

    def require_current(self, optimizer: "OptimizerBase", owner: Owner) -> None:
        # A cached table's state has a home in each optimizer.
        if not owner.layout.keyed or not _has_state(optimizer, owner.weight()):
            self._seen[optimizer] = self._turnovers
        elif self._seen.get(optimizer, self._turnovers) != self._turnovers:
            raise ArgumentError(
                f"{owner.layout.label}: rows may have changed hands under another optimizer, so "
                f"this {type(optimizer).__name__}'s state may be for other keys; make a new one"
            )

    def require_loaded(self, owner: Owner) -> None:
        if self.waiting:
            raise ArgumentError(
                f"{owner.layout.label}: the optimizer has loaded state for keys that have no rows; "
                "load the module's state dict from the same checkpoint too"
            )
