"""A weight's gradient, as backward left it: batches of ids, each with its output's gradient."""

import itertools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _core
from .._autograd._early_plan import EarlyPlan
from .._devices import LazyCopy, take_over
from .._interrupts import Lock
from .._kernels import Batch, Tables
from .._layout import Layout


class Entry(NamedTuple):
    """One lookup call's part of a gradient: its batch, and the gradient of its output."""

    batch: Batch
    gradient: Tensor
    faulted: Tensor | None = None  # on a GPU, whether the batch had bad data and has been emptied
    early: EarlyPlan | None = None  # its plan, if the lookup began one; the batch is then a copy
    stream: torch.Stream | None = None  # on a GPU, the stream that made these tensors
    copy: LazyCopy | None = None  # on the CPU, what keeps the gradient

    def owned(self, is_in_graph: bool) -> "Entry":
        """Returns a copy that nobody else can change before the step.

        A caller may refill its buffers, autograd gives one gradient to several parameters, and a
        compiled graph uses all of its memory again.
        """
        if self.early is not None:
            return self._replace(gradient=self.gradient.detach().clone())
        ids, offsets, weights, winners, sizes, starts = self.batch
        weights = None if weights is None else weights.detach().clone()
        gradient, faulted = self.gradient.detach(), self.faulted
        if is_in_graph:
            winners = None if winners is None else winners.clone()
            faulted = None if faulted is None else faulted.clone()
        batch = Batch(ids.clone(), offsets.clone(), weights, winners, sizes, starts)
        copy = None if is_in_graph else LazyCopy.of(gradient)
        gradient = gradient.clone() if copy is None else copy.tensor
        return Entry(batch, gradient, faulted, None, None, copy)

    def without_plan(self) -> "Entry":
        if self.early is not None:
            self.early.drop()
        return self._replace(early=None)

    def on_this_stream(self) -> "Entry":
        """Marks it as made here, or lets this stream use what another has made."""
        if not self.gradient.is_cuda:
            return self
        if self.stream is not None:
            fields = (*self.batch, self.gradient, self.faulted)
            take_over([each for each in fields if isinstance(each, Tensor)], self.stream)
        return self._replace(stream=torch.accelerator.current_stream(self.gradient.device))

    def to(self, device: torch.device) -> "Entry":
        batch, gradient, faulted, *_ = self.on_this_stream()
        moved = (each.to(device) if isinstance(each, Tensor) else each for each in batch)
        faulted = None if faulted is None else faulted.to(device)
        return Entry(Batch(*moved), gradient.to(device), faulted).on_this_stream()  # type: ignore[arg-type]


class Rows(NamedTuple):
    """A gradient that has been summed into distinct rows, which are listed table by table."""

    ids: Tensor
    values: Tensor  # flat
    starts: Sequence[int]  # of each table's ids, and then their end

    def as_entry(self, layout: Layout) -> Entry:
        """Returns the rows as one batch, in which each is a bag of its table's first feature."""
        counts = [end - start for start, end in itertools.pairwise(self.starts)]
        lengths = [count * table.width for count, table in zip(counts, layout.tables, strict=True)]
        places = [0, *itertools.accumulate(lengths)]
        by_table, seen, ids = self.ids.split_with_sizes(counts), set(), []
        for table, _ in layout.features:
            ids.append(self.ids[:0] if table in seen else by_table[table])
            seen.add(table)
        sizes = [len(each) for each in ids]
        offsets = torch.arange(len(self.ids) + 1, device=self.ids.device)
        values = self.values.split_with_sizes(lengths)
        if layout.unpooled:
            gradient = self.values.new_zeros(len(self.ids), layout.output_width)
            for (table, _), rows in zip(
                layout.features, gradient.split_with_sizes(sizes), strict=True
            ):
                if len(rows):
                    rows[:, : layout.tables[table].width] = values[table].view(len(rows), -1)
            return Entry(Batch(torch.cat(ids), offsets, sizes=sizes), gradient).on_this_stream()
        winners = None
        if layout.has_max:
            winners = torch.empty_like(self.values, dtype=torch.int32)
            parts = winners.split_with_sizes(lengths)
            for (table, _), bags in zip(
                layout.features, offsets[:-1].split_with_sizes(sizes), strict=True
            ):
                if len(bags):
                    parts[table].view(len(bags), -1).copy_(bags[:, None])
        starts = [places[table] for table, _ in layout.features]
        batch = Batch(torch.cat(ids), offsets, None, winners, sizes, starts)
        return Entry(batch, self.values).on_this_stream()


class Queue:
    """The entries since the last step, and the factor by which they have since been scaled.

    Scaling only notes a factor, which the update applies. The plan, the norm and the summed rows
    are each computed when first asked for. The caller of any method must hold `lock`.
    """

    def __init__(self, tables: Tables, weight: Tensor, lock: Lock) -> None:
        self.tables, self.lock = tables, lock
        self.device, self.dtype = weight.device, weight.dtype
        self.entries: list[Entry] = []
        self.has_merged = False
        self.version = 0  # counts every change
        self.is_open = True  # until it has been used up or dropped
        self.is_densified = False  # into the weight's own `.grad`
        # The stand-ins that can still ask for the norm.
        self.readers: list[weakref.ref[Tensor]] = []
        # Whose `.grad` a user's code has read on each thread, "weight" or "norm", the latest last.
        self.reads: dict[int, list[str]] = {}
        self.has_given_number = False  # from gradient_norm itself: see _norm_values.py
        self._hold([])

    def _hold(self, entries: list[Entry]) -> None:
        self.entries = entries
        self.version += 1
        self._reduction: _core.Reduction | None = None
        self._rows: Rows | None = None
        self._measured: Tensor | None = None  # the entries' norm
        # What has been done to that norm, and to a 1.
        self._scaled: tuple[Tensor, Tensor] | None = None

    def extend(self, entries: Sequence[Entry]) -> None:
        """Appends entries, after applying any scaling to those that are there already."""
        if (factor := self.factor()) is not None and (value := factor.item()) != 1:
            # A factor of zero drops them, since zero times an infinity would be a NaN.
            kept = self._ready() if value != 0 else []
            self._hold([each._replace(gradient=each.gradient * value) for each in kept])
        if not entries or self.entries:
            self._hold(self.entries)
        for entry in entries:
            if self.entries and self._is_full_with(entry):
                self.replace_by(self.rows().values)
            self._hold([*self.entries, entry])
        if len(self.entries) > 1:  # one plan must cover them all
            for each in self.entries:
                if each.early is not None:
                    each.early.drop()

    def _is_full_with(self, entry: Entry) -> bool:
        """Whether one more entry would exceed what a single plan can take."""
        if len(self.entries) == _core.max_batches:
            return True
        batches = [each.batch for each in (*self.entries, entry)]
        return sum(max(each.ids.numel(), each.offsets.numel()) for each in batches) > _core.max_bags

    def replace_by(self, values: Tensor) -> None:
        """Replaces the entries by a single one, which gives the rows of `rows()` these values."""
        merged = self.rows()._replace(values=values).as_entry(self.tables.layout)
        self._hold([merged._replace(faulted=self._all_faulted())])
        self.has_merged = True

    def drop(self) -> None:
        self._hold([])
        self.has_merged = False

    def move(self, device: torch.device) -> None:
        self.extend([])
        self._hold([entry.to(device) for entry in self.entries])
        self.device = device

    def follow(self, tables: Tables) -> None:
        """Switches to tables that have grown, in which the ids still mean the same rows."""
        self.tables, self._reduction = tables, None
        self.entries = [entry.without_plan() for entry in self.entries]

    def add_reader(self, stand_in: Tensor) -> None:
        self.readers = [each for each in self.readers if each() is not None]
        self.readers.append(weakref.ref(stand_in))

    def close(self, may_measure: bool) -> None:
        """Frees what it can. A stand-in that outlives the gradient can still read its norm."""
        self.is_open = False
        is_read = any(reader() is not None for reader in self.readers)
        if is_read and may_measure:
            self.norm()
        if self._measured is not None or not is_read:
            self.entries = []
        self._reduction = self._rows = None

    def _ready(self) -> list[Entry]:
        """Returns the entries, made safe to use on the current stream."""
        if self.device.type != "cpu":
            ready = [entry.on_this_stream() for entry in self.entries]
            if any(a.stream != b.stream for a, b in zip(ready, self.entries, strict=True)):
                self._reduction = None  # its workspace belongs to the other stream
            self.entries = ready
        return self.entries

    def reduction(self, dtype: torch.dtype | None = None) -> _core.Reduction:
        """Returns the plan of all the entries. Give `dtype` when it is for a dense gradient."""
        entries = self._ready()
        if self._reduction is None or dtype not in (None, self.dtype):
            self.dtype = dtype or self.dtype
            batches, gradients = [e.batch for e in entries], [e.gradient for e in entries]
            early = entries[0].early if len(entries) == 1 else None
            finished = None if early is None else early.finish(self.dtype, gradients[0])
            self._reduction = finished or self.tables.reduce(self.dtype, batches, gradients)
        return self._reduction

    def rows(self) -> Rows:
        """Returns the summed and scaled rows. It waits for a GPU."""
        if self._rows is None:
            self._rows = Rows(*self.reduction().sparse_gradient(torch.float32, self.factor()))
        return self._rows

    def norm(self) -> Tensor:
        """Returns the L2 norm of the summed and scaled rows."""
        if self._measured is None:
            zero = not self.entries
            self._measured = self._number(0) if zero else self.reduction().norm(self.tables.map)
        return self._measured if self._scaled is None else self._scaled[0]

    def product(self) -> Tensor:
        """Returns the product of the numbers by which the gradient has been scaled."""
        return self._number(1) if self._scaled is None else self._scaled[1]

    def scale(self, norm: Tensor, product: Tensor) -> None:
        self._scaled, self._rows = (norm, product), None
        self.version += 1

    def factor(self) -> Tensor | None:
        """Returns the factor for the update to apply, or None if nothing has been scaled.

        It is the ratio of the scaled norm to the measured one, since released bits depend on that.
        Where the ratio is not finite, it is `product()`.
        """
        if self._scaled is None or self._measured is None:
            return None
        norm, product = self._scaled
        ratio = norm / self._measured
        return torch.where(ratio.isfinite() & self._measured.isfinite(), ratio, product)

    def skip(self, factor: Tensor | None) -> Tensor | None:
        """Returns a flag that cancels the step if the gradient is zeroed or every batch was bad."""
        faulted = self._all_faulted()
        if factor is None:
            return faulted
        return factor == 0 if faulted is None else (factor == 0) | faulted

    def _all_faulted(self) -> Tensor | None:
        flags = [entry.faulted for entry in self.entries if entry.faulted is not None]
        if len(flags) < max(len(self.entries), 1):
            return None
        return flags[0] if len(flags) == 1 else torch.stack(flags).all()

    def _number(self, value: float) -> Tensor:
        return torch.full((1,), value, dtype=torch.float32, device=self.device)
