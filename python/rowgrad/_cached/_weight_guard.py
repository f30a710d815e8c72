"""Notices a write to the flat weight or state of cached tables, which reaches only their caches.

Initializers, averages of models and clamps all go through `parameters()`.
"""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._layout import Layout
from .._parameters import CountsDataWrites, values_of
from .._torch_private import increment_versions, no_torch_function, version_of
from ._write_counter import WriteCounter


def _unused_values(layout: Layout) -> list[int]:
    """Lists elements that stay zero unless someone fills the whole weight.

    They are the first of each cache's row 0, unless that holds a padding row.
    """
    tables, offsets = layout.at_home.tables, layout.weights.offsets
    return [offsets[k] for k in layout.cached if tables[k].width and tables[k].padding_id is None]


def clear_unused_values(layout: Layout, weight: Tensor) -> None:
    with torch.inference_mode(weight.is_inference()):
        values_of(weight)[_unused_values(layout)] = 0


class _WatchedState(CountsDataWrites):
    """An optimizer's flat tensor. Its copies, and all that is computed from it, are plain."""

    __torch_function__ = no_torch_function  # type: ignore[assignment]

    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(self.detach(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


class WeightGuard:
    """Compares autograd's counts of writes with those that rowgrad itself has made."""

    def __init__(self) -> None:
        self._versions: Any = WeakIdKeyDictionary()
        self.plain_tables = WriteCounter()  # of their views, which a user may write
        self._whole = WriteCounter()
        self._is_whole_lent = self._is_whole_written = False

    def accept(self, *flats: Tensor) -> None:
        """Records that the writes to these tensors so far were rowgrad's own."""
        for flat in flats:
            if not flat.is_inference():
                self._versions[flat] = version_of(flat)
                if type(flat) is Tensor and flat.is_floating_point():  # the count of steps is not
                    flat.__class__ = _WatchedState

    def accept_step(self, *flats: Tensor) -> None:
        self.accept(*flats)
        self.plain_tables.note_own_write()

    def lend_whole(self, weight: Tensor) -> Tensor:
        """Lends the flat weight to a user who may write the plain tables, but no cached one."""
        self._is_whole_lent = True
        return self._whole.lend(weight)

    def tell_autograd(self, weight: Tensor) -> None:
        """Counts writes through lent tensors as the weight's, since a graph may have saved it."""
        is_whole = self._whole.take_written()
        self._is_whole_written |= is_whole
        if (self.plain_tables.take_written() or is_whole) and not weight.is_inference():
            increment_versions([weight])
            if weight in self._versions:
                self._versions[weight] += 1

    def take_whole_written(self, weight: Tensor) -> bool:
        self.tell_autograd(weight)
        was_written, self._is_whole_written = self._is_whole_written, False
        return was_written

    def take_written(self, flats: Iterable[tuple[str, Tensor]]) -> list[str]:
        names = []
        for name, flat in flats:
            if not (flat.is_meta or flat.is_inference()):
                if (accepted := self._versions.get(flat)) != version_of(flat):
                    self.accept(flat)
                    names += [] if accepted is None else [name]
        return names

    def is_filled(self, layout: Layout, weight: Tensor) -> bool:
        """Whether the weight was filled in a way that autograd does not count.

        It waits for a GPU.
        """
        if weight.is_meta or self._is_whole_lent:
            return False
        return bool(values_of(weight)[_unused_values(layout)].any())
