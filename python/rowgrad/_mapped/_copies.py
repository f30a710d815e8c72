"""Notices a deep copy of keyed tables that is given the original's weight, as an average is.

The copy would have the original's rows, and its own keys.
"""

from typing import Any

from torch import Tensor

from .. import _torch_private
from .._errors import ArgumentError
from .._gradient._grad_attributes import Weight
from .._gradient._owner import owner_of
from .._parameters import set_values
from ._in_use import RowsInUse


class _WatchedWeight(Weight):
    """A weight whose version also counts the writes through `.data`."""

    @property
    def data(self) -> Tensor:
        return Tensor.detach(self)

    @data.setter
    def data(self, values: Any) -> None:
        set_values(self, values)
        _torch_private.increment_versions([self])


class Origin:
    """What a deep copy knows of its original, until it is trained or loaded itself."""

    def __init__(self, original: RowsInUse) -> None:
        self._original, self._calls = original, original.calls
        self._writes: int | None = None  # of the copy's weight, while that is watched
        self._is_written = False

    def watch(self, weight: Tensor) -> None:
        if not weight.is_inference():  # which has no version
            weight.__class__ = _WatchedWeight
            if self._writes is None:
                self._writes = _torch_private.version_of(weight)

    def pause(self, weight: Tensor) -> None:
        """Stops watching, before a change that is not a user's write, such as a move."""
        self._is_written, self._writes = self._has_been_written(weight), None
        if type(weight) is _WatchedWeight:
            owner = owner_of(weight)
            weight.__class__ = owner.weight_class() if owner else Weight  # type: ignore[assignment]

    def _has_been_written(self, weight: Tensor) -> bool:
        if self._writes is None or weight.is_inference():
            return self._is_written
        return self._is_written or _torch_private.version_of(weight) != self._writes

    def require_own_rows(self, label: str, weight: Tensor) -> None:
        if self._original.calls != self._calls and self._has_been_written(weight):
            raise ArgumentError(
                f"{label}: this copy's weight has been written while the original trained on, but "
                "a weight does not carry its keys; load a state dict instead"
            )
