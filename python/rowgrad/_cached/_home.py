"""One flat tensor in host memory, and the tensors that share its memory with a user's code."""

import weakref
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from .. import _torch_private
from . import _host_memory
from ._mirror import Mirror

_CPU = torch.device("cpu")

# "live": a view that must stay right through every step.
# "saved": likewise, but an entry of a state dict, which has the other tables too.
# "watched": a view whose holder flushes before it reads or writes.
Purpose = Literal["live", "saved", "watched"]


class _Loan:
    """Watches a tensor that a user was given: whether it lives, and whether it is written."""

    def __init__(self, tensor: Tensor, keeper: object, purpose: Purpose) -> None:
        self.keeper, self.purpose = weakref.ref(keeper), purpose
        with torch.inference_mode(False):
            self._witness = tensor.detach()
            self._witness.data = tensor.new_empty(0)
        self._writes = _torch_private.version_of(tensor)

    def take_written(self) -> bool:
        before, self._writes = self._writes, _torch_private.version_of(self._witness)
        return before != self._writes


class Home:
    """The whole of a weight or of a state, in host memory that the caches' device can reach."""

    def __init__(self, size: int, dtype: torch.dtype, device: torch.device) -> None:
        with torch.inference_mode(False):
            self._hold(_host_memory.allocate_for(device, size, dtype), device)

    def _hold(self, host: Tensor, device: torch.device) -> None:
        self.host, self.device = host, device
        self.on_device = _host_memory.alias(host, device)[0]
        self._loans: list[_Loan] = []
        self.mirror: Mirror | None = None  # while a state dict may have been written

    def __getstate__(self) -> dict[str, Any]:
        return {"host": self.host}

    def __setstate__(self, state: dict[str, Any]) -> None:
        host = state["host"]  # which torch.load may have moved
        self._hold(host, host.device) if host.is_meta else self._hold(host.cpu(), _CPU)

    def fit(self, device: torch.device, dtype: torch.dtype) -> "Home":
        """Follows the module to another device or dtype, and returns itself."""
        if (device, dtype) != (self.device, self.host.dtype):
            with torch.inference_mode(False):
                host = _host_memory.allocate_for(device, len(self.host), dtype)
                self._hold(host if self.host.is_meta else host.copy_(self.host), device)
        return self

    def lend(self, purpose: Purpose, on_device: bool, part: Callable[[Tensor], Tensor]) -> Tensor:
        """Returns a part of the home for a user, and watches it from then on."""
        tensor, keeper = _host_memory.alias(part(self.host), self.device if on_device else _CPU)
        if tensor.numel() and not tensor.is_meta:
            self._loans.append(_Loan(tensor, keeper, purpose))
        return tensor

    def is_lent(self, *purposes: Purpose) -> bool:
        return any(each.purpose in purposes and each.keeper() is not None for each in self._loans)

    def take_written(self) -> bool:
        """Whether a loan has been written since the last call, as far as autograd counts."""
        alive = [each for each in self._loans if each.keeper() is not None]
        written = [each.take_written() for each in self._loans]
        self._loans = alive
        return any(written)

    def span_of(self, view: Tensor) -> slice | None:
        """Returns where a contiguous loan lies in the home, or None for a tensor from elsewhere."""
        if view.is_meta or view.numel() == 0:
            return None
        start = (view.data_ptr() - self.host.data_ptr()) // self.host.itemsize
        return slice(start, start + view.numel()) if 0 <= start < len(self.host) else None

    def holds(self, tensor: Tensor) -> bool:
        if tensor.is_meta or tensor.dtype is not self.host.dtype or not tensor.is_contiguous():
            return False
        return tensor.data_ptr() == self.host.data_ptr()
