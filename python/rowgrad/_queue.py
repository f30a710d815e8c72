"""The gradients that backward leaves for a later step, kept as they came: ids and output rows."""

import itertools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from . import _core
from ._devices import take_over
from ._errors import ArgumentError
from ._interrupts import Uninterrupted
from ._kernels import Batch, Reduction
from ._layout import Layout

_Function = TypeVar("_Function", bound=Callable[..., Any])


def outside_graphs(function: _Function) -> _Function:
    """Keeps torch.compile from tracing into it, where a whole training step is compiled."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined, return-value]


class Entry(NamedTuple):
    layout: Layout
    batch: Batch
    gradient: Tensor
    version: int = 0  # the gradient's when it came; it is too large to copy just in case
    stream: torch.Stream | None = None  # on a GPU, the one that backward ran on

    def copied(self, gradient: Tensor) -> "Entry":
        """A caller may fill the same buffers with its next batch before the step."""
        ids, offsets, weights, winners, sizes, starts = self.batch
        weights = None if weights is None else weights.detach().clone()
        sizes = None if sizes is None else tuple(sizes)
        batch = Batch(ids.clone(), offsets.clone(), weights, winners, sizes, starts)
        return Entry(self.layout, batch, gradient, gradient._version)

    def ready_gradient(self) -> Tensor:
        if self.gradient._version != self.version:
            raise ArgumentError(
                f"{self.layout.label}: the gradient that backward was given has been changed in "
                "place, but is needed until the optimizer's step; pass a clone of it"
            )
        if self.stream is not None:
            tensors = [each for each in (*self.batch, self.gradient) if isinstance(each, Tensor)]
            take_over(tensors, self.stream)
        return self.gradient


class _Arrivals(list[Entry]):
    """Those of one backward pass, which alone keeps them alive. So they go with a pass that fails,
    or that wanted other gradients only."""


class Queue:
    """One module's. A lookup that is given its `token` sends its gradient here.

    The token names the queue by value, so that it survives a compiled graph's copies. Those lookups
    also depend on a NormParameter, so autograd reaches that once, after the last of them.
    """

    _by_token: "weakref.WeakValueDictionary[int, Queue]" = weakref.WeakValueDictionary()
    _tokens = itertools.count()

    def __init__(self) -> None:
        number = next(self._tokens)
        with torch.inference_mode(False):
            self.token = torch.tensor(number, device="cpu")
        self.lock = threading.RLock()  # backward passes may run on several threads
        self.owner: Callable[[], Any] = lambda: None  # a weak reference to the module
        self.steps_at_once = False
        self._arriving: weakref.WeakValueDictionary[int, _Arrivals] = weakref.WeakValueDictionary()
        self.clear()
        self._by_token[number] = self  # last, since other threads can then see it

    @classmethod
    def find(cls, token: int) -> "Queue | None":
        return cls._by_token.get(token)

    @classmethod
    def _all(cls) -> "list[Queue]":
        # From a copy, since other threads may be making modules.
        return [queue for each in cls._by_token.valuerefs() if (queue := each()) is not None]

    @classmethod
    def owners(cls) -> list[Any]:
        return [owner for queue in cls._all() if (owner := queue.owner()) is not None]

    @classmethod
    def renew_locks(cls) -> None:
        """A forked child lacks the threads that held them."""
        for queue in cls._all():
            queue.lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of a module has no gradient, and a queue of its own.
        return Queue, ()

    def __bool__(self) -> bool:
        return bool(self._entries)

    def clear(self) -> None:
        self._entries: list[Entry] = []
        self._reduction: Reduction | None = None
        self._measured: Tensor | None = None
        self._shown: Tensor | None = None
        self.has_merged = False

    def add(self, entry: Entry, is_borrowed: bool) -> None:
        """A borrowed gradient lies in a compiled graph's buffer, which will be used again."""
        if is_borrowed:
            entry = entry.copied(entry.gradient.clone())
            if (winners := entry.batch.winners) is not None:
                entry = entry._replace(batch=entry.batch._replace(winners=winners.clone()))
        elif not self.steps_at_once:
            entry = entry.copied(entry.gradient)
        else:
            entry = entry._replace(version=entry.gradient._version)
        if entry.gradient.is_cuda:
            entry = entry._replace(stream=torch.accelerator.current_stream(entry.gradient.device))
        task = torch._C._current_graph_task_id()
        if (arrivals := self._arriving.get(task)) is None:
            arrivals = self._arriving[task] = _Arrivals()
            if task >= 0:
                torch.autograd.Variable._execution_engine.queue_callback(arrivals.clear)
        arrivals.append(entry)

    def _end_backward(self) -> None:
        arrived = self._arriving.pop(torch._C._current_graph_task_id(), _Arrivals())
        if not self.owner().weight.requires_grad:  # frozen since the forward pass
            return
        if self._shown is not None:
            self._fold_in_factor()
        # Backward met them last first.
        for entry in reversed(arrived):
            if self._entries and entry.layout is not self._entries[0].layout:
                raise ArgumentError(f"{entry.layout.label}: one step got batches of two layouts")
            if len(self._entries) == _core.max_batches:
                self._entries = [_merged(self._entries[0].layout, self._planned())]
                self.has_merged = True
            self._entries.append(entry)
        self._reduction = None
        if self.steps_at_once and self._entries and (owner := self.owner()) is not None:
            owner._step()

    def _fold_in_factor(self) -> None:
        """For a backward pass that follows scaling, clipping or zeroing."""
        factor = self.factor()
        if isinstance(factor, Tensor) and (value := factor.item()) != 1:
            scaled = [Entry(*entry[:2], entry.ready_gradient() * value) for entry in self._entries]
            self._entries = scaled if value != 0 else []
        self._measured = self._shown = None

    def _planned(self) -> Reduction:
        # With the lookup's dtype, so that a GPU records the faults of both in one place.
        dtype = self.owner().weight.dtype
        gradients = [entry.ready_gradient() for entry in self._entries]
        batches = [entry.batch for entry in self._entries]
        return Reduction(self._entries[0].layout, dtype, batches, gradients)

    def reduction(self) -> Reduction:
        if self._reduction is None:
            self._reduction = self._planned()
        return self._reduction

    @outside_graphs
    def norm(self) -> Tensor | None:
        """Measured when first asked for. Whatever is then done to it, the step does to the rows."""
        if self._shown is None and self._entries and self.owner() is not None:
            self._measured = self.reduction().norm()
            self._shown = self._measured.clone()
        return self._shown

    @outside_graphs
    def set_norm(self, value: Tensor | None) -> None:
        if value is None:
            self.clear()
        elif self.norm() is not None:
            self._shown = value

    def factor(self) -> float | Tensor:
        if self._shown is None or self._measured is None:
            return 1.0
        shown, measured = self._shown.to(self._measured), self._measured
        is_untouched = (shown == measured) | (shown.isnan() & measured.isnan())
        return torch.where(is_untouched, 1.0, torch.where(shown == 0, 0.0, shown / measured))


os.register_at_fork(after_in_child=Queue.renew_locks)


class NormParameter(torch.nn.Parameter):
    """One element, whose gradient is the norm of a queue's row gradients.

    GradScaler and clip_grad_norm_ see that, and scale it as they would have scaled the rows.
    """

    queue: Queue | None = None

    def serve(self, queue: Queue) -> None:
        self.queue = queue
        if not self._post_accumulate_grad_hooks:
            was_required = self.requires_grad
            self.requires_grad_().register_post_accumulate_grad_hook(_end_backward)  # type: ignore[no-untyped-call]
            self.requires_grad_(was_required)

    @property
    def grad(self) -> Tensor | None:
        return None if self.queue is None else self.queue.norm()

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if self.queue is not None:
            self.queue.set_norm(value)


@outside_graphs
def _end_backward(norm: NormParameter) -> None:
    if (queue := norm.queue) is not None and queue.owner() is not None:
        with Uninterrupted(), queue.lock:
            queue._end_backward()


def _merged(layout: Layout, reduction: Reduction) -> Entry:
    """The same gradient as one batch, in which each distinct row is a bag of its own."""
    ids, values, starts = reduction.sparse_gradient(torch.float32)
    first_features = {table: index for index, (table, _) in reversed([*enumerate(layout.features)])}
    parts = [
        slice(starts[table], starts[table + 1] if first_features[table] == index else starts[table])
        for index, (table, _) in enumerate(layout.features)
    ]
    sizes = [part.stop - part.start for part in parts]
    ids = torch.cat([ids[part] for part in parts])
    offsets = torch.arange(len(ids) + 1, device=ids.device)
    if layout.unpooled:
        gradient = torch.cat([values[part] for part in parts])
        return Entry(layout, Batch(ids, offsets, sizes=sizes), gradient)
    pairs = list(zip(parts, layout.feature_widths, strict=True))
    gradient = torch.cat([values[part, :width].flatten() for part, width in pairs])
    winners = None
    if layout.has_max:
        positions = torch.split(offsets[:-1].int(), sizes)
        widths = layout.feature_widths
        winners = torch.cat(
            [p.repeat_interleave(w) for p, w in zip(positions, widths, strict=True)]
        )
    return Entry(layout, Batch(ids, offsets, None, winners, sizes), gradient)
