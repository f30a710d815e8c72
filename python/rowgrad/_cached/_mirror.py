"""Keeps a module's plain tables equal to their copies in a state dict of cached tables.

That state dict is the home, which has a copy of each plain table. A user may write either side.
"""

import torch
from torch import Tensor

from .._layout import Layout, Parts
from .._parameters import values_of

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # so that a NaN equals itself

Pairs = list[tuple[Tensor, Tensor]]  # for each table, the copy and the original


def plain_parts(layout: Layout, there: Parts, host: Tensor, here: Parts, flat: Tensor) -> Pairs:
    plain = [index for index, table in enumerate(layout.tables) if table.mapping is None]
    return [(there.view(host, index), here.view(values_of(flat), index)) for index in plain]


def _differs(first: Tensor, second: Tensor) -> Tensor:
    bits = _BITS[first.dtype.itemsize]
    return first.view(bits) != second.view(bits)


class Mirror:
    """Remembers what both sides held when they were last equal, to tell who has written what."""

    def __init__(self, pairs: Pairs) -> None:
        with torch.inference_mode(False):
            self._agreed = [copy.copy_(original).clone() for copy, original in pairs]

    def merge(self, pairs: Pairs) -> bool:
        """Makes both sides equal.

        If both wrote one element, the copy wins and this returns True.
        """
        has_clash = False
        for (copy, original), agreed in zip(pairs, self._agreed, strict=True):
            if (written := _differs(copy, agreed)).any():
                other = original.cpu()
                has_clash |= bool((written & _differs(other, agreed) & _differs(other, copy)).any())
                original.copy_(torch.where(written, copy, other))
            agreed.copy_(copy.copy_(original))
        return has_clash
