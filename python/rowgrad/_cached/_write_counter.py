"""Tells whether any of the tensors that were handed out has been written."""

import torch
from torch import Tensor

from .._parameters import values_of
from .._torch_private import increment_versions, version_of


class WriteCounter:
    """Counts writes to the aliases that it lends, without keeping them alive.

    Like autograd, it does not see a write through `.data`.
    """

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self._witness = torch.empty(0, device="cpu")
        self._seen = version_of(self._witness)

    def __reduce__(self) -> tuple[type["WriteCounter"], tuple[()]]:
        """A copy has lent nothing."""
        return WriteCounter, ()

    def lend(self, tensor: Tensor) -> Tensor:
        """An alias whose writes count here, and not as the tensor's own."""
        if tensor.is_meta or tensor.is_inference():
            return tensor.detach()
        with torch.inference_mode(False):
            alias = self._witness.detach()
            alias.data = values_of(tensor)
        return alias

    def take_written(self) -> bool:
        before, self._seen = self._seen, version_of(self._witness)
        return before != self._seen

    def note_own_write(self) -> None:
        """Invalidates the graphs that have saved an alias, without reporting a user's write."""
        increment_versions([self._witness])
        self._seen += 1
