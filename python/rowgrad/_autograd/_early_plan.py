"""Plans a GPU's lookup on a side stream while the rest of the model runs.

    the lookup's stream   lookup, copy of the batch --+-- the model --+-- update
    the side stream                                   +---- plan -----+

The copy is what backward would have planned: it is emptied if the lookup met bad data, so the plan
reports nothing. No write of the caller's can reach it. Wherever the plan does not serve, it is
dropped, and backward makes its own.
"""

import functools

import torch
from torch import Tensor

from .. import _core, _torch_private
from .._devices import is_capturing, plain_copy
from .._kernels import Batch, Tables, emptied_if

enabled = True
# With fewer, the copy and the events would cost the host about what the plan costs the device.
# That is reasoned, and was not timed.
LEAST_IDS = 1 << 16
# The bounds of a _Pace's pause, counted in lookups of one weight.
SHORTEST_PAUSE, LONGEST_PAUSE = 16, 1024


class _Pace:
    """Makes early plans rare for a weight that does not use them.

    Each plan begins a pause in which no other starts. Using the plan ends the pause, and otherwise
    the next one is twice as long. This affects only speed, so threads may race for it, and a new
    weight may inherit it.
    """

    def __init__(self) -> None:
        self.note_use()

    def note_use(self) -> None:
        self._left, self._pause = 0, SHORTEST_PAUSE

    def allows(self) -> bool:
        if self._left > 0:
            self._left -= 1
            return False
        self._left, self._pause = self._pause, min(2 * self._pause, LONGEST_PAUSE)
        return True


@functools.lru_cache(maxsize=4096)
def _pace_of(_spelling: str, _address: int) -> _Pace:
    """Finds a weight's _Pace by its address, since torch cannot swap a weakly referenced tensor."""
    return _Pace()


@functools.lru_cache(maxsize=64)
def _side_stream_of(stream: torch.cuda.Stream) -> torch.cuda.Stream:
    """Returns the side stream, at high priority so that its short kernels need not queue."""
    return torch.cuda.Stream(stream.device, priority=-1)  # type: ignore[no-untyped-call]


class EarlyPlan:
    """A plan that is being made on the side stream. It can be used once.

    Its memory comes from the lookup's stream, so that torch's allocator grows no second pool.
    """

    def __init__(self, tables: Tables, dtype: torch.dtype, batch: Batch, pace: _Pace) -> None:
        self._in_use: list[Tensor] = []  # by the side stream
        self.batch, self._tables, self._pace = batch, tables, pace
        self.lookup_stream = torch.cuda.current_stream(batch.ids.device)
        self._side = _side_stream_of(self.lookup_stream)
        kernels = tables.kernels(batch.ids, dtype)
        self._reduction: _core.Reduction | None = _core.Reduction(kernels, [batch], [], self._fork)
        self._done = self._side.record_event()

    def _fork(self, tensors: list[Tensor]) -> int:
        # The binding calls this once it has allocated. The side stream must wait for all the work
        # so far, which may still be using the memory that these tensors were given.
        self._in_use = tensors
        self._side.wait_stream(self.lookup_stream)
        return int(self._side.cuda_stream)

    def finish(self, dtype: torch.dtype, gradient: Tensor) -> _core.Reduction | None:
        """Does what Tables.reduce does, on the current stream. Returns None if it is too late."""
        reduction = self._reduction
        # A graph must hold a plan of its own, and cannot wait for work outside it.
        if reduction is None or is_capturing():
            self.drop()
            return None
        current = torch.cuda.current_stream(self.lookup_stream.device)
        current.wait_event(self._done)
        self._leave_to(current)
        reduction.complete(self._tables.kernels(gradient, dtype), [gradient])
        self._pace.note_use()
        return reduction

    def drop(self) -> None:
        """Gives the plan up without waiting. Torch reuses its memory only once it has ended."""
        if self._in_use:
            self._leave_to(self._side)

    def __del__(self) -> None:
        # In a forked child CUDA counts as not initialized, and must not be called.
        if self._in_use and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            self.drop()

    def _leave_to(self, last_user: torch.cuda.Stream) -> None:
        # Recording the tensors' own stream would keep a host that runs ahead from reusing them.
        if last_user != self.lookup_stream:
            for tensor in self._in_use:
                tensor.record_stream(last_user)
        self._in_use, self._reduction = [], None


def may_start(ids: Tensor) -> bool:
    return (
        enabled
        and ids.numel() >= LEAST_IDS
        and not is_capturing()
        # Checkpointing and offloading are there to save memory, and may bring other ids back.
        and not _torch_private.has_saved_tensor_hooks()
        and _torch_private.current_pass() < 0
    )


@_torch_private.outside_graphs
def start(tables: Tables, weight: Tensor, batch: Batch, faulted: Tensor) -> EarlyPlan | None:
    """Starts a plan after the lookup, which has given `faulted` and the batch's winners."""
    pace = _pace_of(tables.layout.spelling, weight.data_ptr())
    if not pace.allows():
        return None
    ids, offsets, weights = batch[:3]
    try:
        copy = batch._replace(
            ids=plain_copy(ids, ids.dtype),
            offsets=emptied_if(faulted, offsets),
            sample_weights=None if weights is None else plain_copy(weights, torch.float32),
        )
        return EarlyPlan(tables, weight.dtype, copy, pace)
    except torch.OutOfMemoryError:  # backward may find room
        return None
