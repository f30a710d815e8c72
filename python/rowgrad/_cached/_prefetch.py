"""Fetches a batch's rows into the caches ahead of its lookup, on a GPU beside the running step.

    the lookups' stream   lookup --+-- backward, step --+-- the next call on the map
    the side stream                +------ fetch -------+

The lookup maps its ids again, so a prefetch decides only how fast it is.
"""

import dataclasses
import functools
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._kernels import Batch
from .._mapped._in_use import Call
from .._torch_private import outside_graphs

if TYPE_CHECKING:
    from .._mapped._slots import Slots

# A prefetched batch is held, so that its rows are not evicted before its lookup.
MOST_BATCHES = 4  # holding a further one lets go of the oldest
PATIENCE = 2  # a batch is let go after more than this many lookups of other batches


@functools.lru_cache(maxsize=64)
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


@dataclasses.dataclass
class _Held:
    call: Call
    ids: Tensor  # the caller's
    passed: int = 0


class Prefetches:
    def __init__(self) -> None:
        self._held: list[_Held] = []
        self._stream: torch.cuda.Stream | None = None  # of the latest lookup or step
        self._done: torch.cuda.Event | None = None
        self._device: torch.device | None = None

    def note_stream(self, device: torch.device) -> None:
        if device.type == "cuda":
            self._stream = torch.cuda.current_stream(device)

    def wait(self) -> None:
        """Makes the current stream wait for the latest fetch."""
        if self._done is not None:
            torch.cuda.current_stream(self._device).wait_event(self._done)

    def before_lookup(self, ids: Tensor) -> None:
        """Lets go of this batch, and of earlier ones, which will not come any more."""
        self.note_stream(ids.device)
        if self._held:
            later = self._held[self._place_of(ids) + 1 :]
            for each in later:
                each.passed += 1
            self._held = [each for each in later if each.passed <= PATIENCE]

    def _place_of(self, ids: Tensor) -> int:
        """Finds a batch among the held ones, or returns -1.

        On a GPU it guesses, so as not to wait.
        """
        alike = [(k, each) for k, each in enumerate(self._held) if each.ids.shape == ids.shape]
        if ids.is_cpu:
            return next((k for k, each in alike if torch.equal(each.call.keys.ids, ids)), -1)
        same = [(k, each) for k, each in alike if each.ids.data_ptr() == ids.data_ptr()]
        return next((k for k, _ in same or alike), -1)

    @outside_graphs
    def start(self, slots: "Slots", batch: Batch) -> None:
        homes, device = slots.homes, slots.map.device
        assert homes is not None
        if device.type == "meta" or homes.is_viewed():
            return
        # Holding would count as a use of the keyed tables' rows, and change which are evicted.
        is_held = not slots.layout.keyed
        with slots.owner.lock:
            del self._held[: -(MOST_BATCHES - 1)]
            if device.type == "cpu" or batch.ids.device != device or batch.offsets.device != device:
                call = slots.map_keys(batch, False, is_held)  # which names a wrong device
            else:
                call = self._fetch_aside(slots, batch, is_held)
            if is_held:
                self._held.append(_Held(call, batch.ids))

    def _fetch_aside(self, slots: "Slots", batch: Batch, is_held: bool) -> Call:
        assert slots.homes is not None
        device, layout = slots.map.device, slots.layout
        current, side = torch.cuda.current_stream(device), _side_stream(device)
        main = self._stream or current
        # These use tensors of the lookups' stream, and a step must see what they write.
        with torch.cuda.stream(main):
            slots.homes.before_use(slots.optimizer())
            slots.in_use.release_finished(slots.owner)
            slots.renew_strays()
        copy = batch._replace(ids=batch.ids.clone(), offsets=batch.offsets.clone())
        places, _ = slots.places()
        for tensor in (copy.ids, copy.offsets, places.map, places.weight, *places.states):
            tensor.record_stream(side)
        for stream in {current, main}:
            side.wait_stream(stream)
        try:
            with torch.cuda.stream(side):
                return slots.map_keys(copy, False, is_held)
        finally:
            self._done, self._device = side.record_event(), device
            if slots.layout is not layout:  # a cache has grown, and the running step needs it
                main.wait_event(self._done)
