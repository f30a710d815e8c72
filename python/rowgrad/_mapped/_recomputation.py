"""Activation checkpointing runs a lookup twice. The second must get the slots of the first.

Mapping the keys again would count them twice, and would find those that were admitted in between.
"""

from typing import TYPE_CHECKING, Any

import torch

from .. import _torch_private
from .._errors import ArgumentError
from .._kernels import Batch
from ._in_use import Call

if TYPE_CHECKING:
    from ._slots import Slots

_RECORDS = "_rowgrad_records"  # on a checkpoint's own object, which lives as long as its graph


class _Record:
    """One module's calls within one checkpoint."""

    def __init__(self) -> None:
        self.calls: list[Call | None] = []
        self._pass, self._next = -1, 0

    def take(self, is_last_time: bool) -> Call | None:
        # A recomputation may stop early, so each pass starts again.
        if (number := _torch_private.current_pass()) != self._pass or self._next == len(self.calls):
            self._pass, self._next = number, 0
        call = self.calls[self._next]
        if is_last_time:
            self.calls[self._next] = None
        self._next += 1
        return call


class Checkpoints:
    """The activation checkpoints that a lookup is running under."""

    def __init__(self) -> None:
        self._recomputed, self._recording = _torch_private.running_checkpoints()

    @staticmethod
    def are_possible() -> bool:
        return (
            _torch_private.current_pass() >= 0
            or _torch_private.has_saved_tensor_hooks()
            or _torch_private.is_in_custom_forward()
            or torch.is_inference_mode_enabled()  # which hides a custom forward
        )

    def will_recompute(self) -> bool:
        return bool(self._recording)

    def will_reenter(self) -> bool:
        """Whether this is a first pass with no gradients, which one with them will follow."""
        return any(map(_is_reentrant, self._recording))

    def replay(self, slots: "Slots", batch: Batch) -> Call | None:
        """Returns the first run's call if this lookup is a recomputation, or else None."""
        record: _Record | None = getattr(self._recomputed, _RECORDS, {}).get(slots)
        if record is None:
            return None
        call = record.take(_is_reentrant(self._recomputed) and not _torch_private.retains_graph())
        if call is None or not _are_same(call.keys.ids, batch.ids):
            raise ArgumentError(
                f"{slots.layout.label}: a checkpoint has recomputed other lookups than it first "
                "made, or has done so after its last backward pass"
            )
        return call

    def record(self, slots: "Slots", call: Call) -> None:
        for checkpoint in self._recording:
            records = vars(checkpoint).setdefault(_RECORDS, {})
            records.setdefault(slots, _Record()).calls.append(call)


def _are_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Compares two batches of keys. On a GPU only their sizes are compared, so as not to wait."""
    return torch.equal(first, second) if second.is_cpu else first.numel() == second.numel()


def _is_reentrant(checkpoint: Any) -> bool:
    return isinstance(checkpoint, torch.autograd.function.FunctionCtx)
