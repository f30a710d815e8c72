"""Notices a copy of keyed tables that is given the original's weight, as an average is.

The copy would have the original's rows, and its own keys. A deep copy knows its original, and
raises. One that was loaded or unpickled can only suspect others of its shapes, and warns.
"""

import itertools
import warnings

from torch import Tensor

from .. import _torch_private
from .._errors import ArgumentError
from .._gradient._grad_attributes import WatchedWeight, Weight
from .._gradient._owner import owner_of
from .._layout import Layout
from ._in_use import RowsInUse

_clock = itertools.count(1)
_last_trained: dict[bytes, int] = {}  # the time on that clock, for each Layout.shape_mark


def note_training(layout: Layout) -> None:
    _last_trained[bytes(layout.shape_mark)] = next(_clock)


class Origin:
    """What a copy knows of its original, until it is trained itself or loaded again."""

    def __init__(self, original: RowsInUse | None) -> None:
        """`original` is None for a module that was loaded or unpickled."""
        self._original, self._calls = original, 0 if original is None else original.calls
        self._made = next(_clock)
        self._writes: int | None = None  # of the copy's weight, while that is watched
        self._is_written = False

    def watch(self, weight: Tensor) -> None:
        if not weight.is_inference():  # which has no version
            weight.__class__ = WatchedWeight
            if self._writes is None:
                self._writes = _torch_private.version_of(weight)

    def pause(self, weight: Tensor) -> None:
        """Stops watching, before a change that is not a user's write, such as a move."""
        self._is_written, self._writes = self._has_been_written(weight), None
        if type(weight) is WatchedWeight:
            owner = owner_of(weight)
            weight.__class__ = owner.weight_class() if owner else Weight  # type: ignore[assignment]

    def _has_been_written(self, weight: Tensor) -> bool:
        if self._writes is None or weight.is_inference():
            return self._is_written
        return self._is_written or _torch_private.version_of(weight) != self._writes

    def require_own_rows(self, layout: Layout, weight: Tensor) -> None:
        if not self._has_been_written(weight):
            return
        advice = "a weight does not carry its keys; load a state dict instead"
        if self._original is not None:
            if self._original.calls != self._calls:
                raise ArgumentError(
                    f"{layout.label}: this copy's weight has been written while the original "
                    f"trained on, but {advice}"
                )
            return
        is_suspect = _last_trained.get(bytes(layout.shape_mark), 0) > self._made
        self._is_written, self._writes = False, _torch_private.version_of(weight)
        if is_suspect:
            warnings.warn(
                f"{layout.label}: the weight has been written since it was loaded, while a module "
                f"with the same tables trained. If it was given that module's values, its rows "
                f"are wrong, since {advice}",
                RuntimeWarning,
                stacklevel=2,
            )
