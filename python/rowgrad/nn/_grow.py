"""Adds rows to a table in the midst of training."""

import contextlib
import gc
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .._devices import allocate, allocate_zeros
from .._errors import ArgumentError
from .._gradient._owner import Owner, owner_of
from .._interrupts import Uninterrupted
from .._layout import Layout
from .._optim import _optimizer_base, _table_groups
from .._parameters import own_gradient, replace_values, set_own_gradient, set_values
from ._drop_in import DropIn
from ._enlarging import Enlargement, require_no_fewer, require_plain, with_rows
from ._flat_tables import FlatTables
from ._ownership import holders_of
from ._single_table import table_name
from ._table_batched import TableBatchedEmbedding, draw_rows

Optimizers = torch.optim.Optimizer | Iterable[torch.optim.Optimizer]


def grow(
    module: TableBatchedEmbedding | DropIn,
    rows: int | Mapping[str, int],
    *,
    optimizers: Optimizers = (),
) -> None:
    """Appends rows to tables in the midst of training. If it fails, nothing has changed.

    The new rows are drawn as ``reset_parameters`` draws them, and the weight stays the same
    ``Parameter``. Every optimizer from :mod:`rowgrad.optim` keeps its state for the old rows, and
    starts afresh on the new ones. It needs memory for both the old and the new weight and state.

    Args:
        module: A :class:`TableBatchedEmbedding`, :class:`Embedding` or :class:`EmbeddingBag`.
        rows: The new number of rows. For a :class:`TableBatchedEmbedding`, it maps the name of each
            table that grows to that number, which for a :class:`KeyedTable` is the capacity.
        optimizers: Any of torch's optimizers that have state for the weight, which then grows too.

    Raises:
        ArgumentError: A table would shrink, a deferred gradient is waiting for its step, or the
            weight is sharded, parametrized or under ``DistributedDataParallel``. In a module that
            has a :class:`CachedTable`, only keyed tables can grow.
    """
    others = [optimizers] if isinstance(optimizers, torch.optim.Optimizer) else [*optimizers]
    with torch.inference_mode(False), torch.no_grad():
        if isinstance(module, TableBatchedEmbedding) and isinstance(rows, Mapping):
            _grow_tables(module, rows, others)
        elif isinstance(module, DropIn) and not isinstance(rows, Mapping):
            _grow_drop_in(module, operator.index(rows), others)
        else:
            raise TypeError(
                f"grow got a {type(module).__name__} and {rows!r}, but takes a "
                "TableBatchedEmbedding and rows by name, or rowgrad's Embedding or EmbeddingBag "
                "and a number"
            )


def _grow_drop_in(module: DropIn, rows: int, others: list[torch.optim.Optimizer]) -> None:
    label = f"table '{table_name(module)}'"
    weight = require_plain(label, module)
    require_no_fewer(table_name(module), len(weight), rows)
    if rows == len(weight):
        return
    _require_no_ddp(label, weight)
    change = Enlargement(label, weight.shape, torch.Size([rows, *weight.shape[1:]]))
    values = allocate(change.after, weight.dtype, weight.device)
    values[len(weight) :].normal_()
    replace = _prepared(weight, values, change, others)
    with Uninterrupted():
        replace()
        module.num_embeddings = rows


def _grow_tables(
    module: TableBatchedEmbedding, rows: Mapping[str, int], others: list[torch.optim.Optimizer]
) -> None:
    smaller, larger = module._layout, with_rows(module._layout, rows)
    weight, change = require_plain(smaller.label, module), Enlargement.between(smaller, larger)
    if larger.spelling == smaller.spelling:
        return
    if (owner := owner_of(weight)) is not module._owner:
        raise ArgumentError(f"{smaller.label}: the weight is another module's, so it cannot grow")
    if owner.slots is not None:
        tables = owner.slots.room.with_candidates(larger, owner.slots.room.most_ids)
        return grow_mapped(owner, larger.replace(tables=tables))
    layouts: dict[FlatTables, Layout] = {module: larger}
    for each in holders_of(weight):
        if (
            not isinstance(each, TableBatchedEmbedding)
            or each._layout.shape_mark != smaller.shape_mark
        ):
            raise ArgumentError(
                f"{smaller.label}: a module with other tables shares the weight, so it cannot grow"
            )
        layouts.setdefault(each, with_rows(each._layout, rows))
    with owner.lock, contextlib.ExitStack() as stack:
        if owner.queue is not None and owner.queue.entries:
            raise ArgumentError(
                f"{smaller.label}: a gradient is waiting for its step; grow the table after step() "
                "or zero_grad()"
            )
        _require_no_ddp(change.label, weight)
        files = module._files
        zeros = None if files is None else stack.enter_context(files.growing(module, larger))
        values = _new_values(weight, smaller, larger, zeros)
        replace = _prepared(weight, values, change, others)
        owner.tables.flush()
        with Uninterrupted():
            if files is not None:
                files.commit_growth(larger)
            replace()
            for each, layout in layouts.items():
                each._take_layout(layout)


def grow_mapped(owner: Owner, larger: Layout) -> None:
    """Grows a module with keyed or cached tables. Keys keep their slots, so graphs stay valid."""
    slots, weight, smaller = owner.slots, owner.weight(), owner.layout
    assert slots is not None
    with owner.lock, torch.inference_mode(weight.is_inference()), torch.no_grad():
        change, map = Enlargement.between(smaller, larger), slots.map_for(larger)
        # One backward pass must reach the weight once, so its lookups must share an accumulator.
        keeps_graphs, replace = slots.in_use.has_graphs(), None
        if any(a.rows != b.rows for a, b in zip(smaller.tables, larger.tables, strict=True)):
            values = _new_values(weight, smaller, larger)
            replace = _prepared(weight, values, change, [], keeps_graphs)
        with Uninterrupted():
            if replace is not None:
                replace()
                slots.has_old_accumulator = keeps_graphs
            holders_of(weight)[0]._take_slots(larger, map)
            if replace is not None and slots.homes is not None:  # the state's tensors are new
                slots.homes.accept_state(slots.optimizer())


def _new_values(
    weight: Tensor, smaller: Layout, larger: Layout, values: Tensor | None = None
) -> Tensor:
    """Returns the larger weight, with the plain tables' new rows drawn and zeros elsewhere."""
    if values is None:
        values = allocate_zeros([larger.weights.size], weight.dtype, weight.device)
    for index, (before, after) in enumerate(zip(smaller.tables, larger.tables, strict=True)):
        if after.mapping is None:
            draw_rows(larger.weights.view(values, index)[before.rows :], after)
    return values


def _prepared(
    weight: Tensor,
    values: Tensor,
    change: Enlargement,
    others: list[torch.optim.Optimizer],
    keeps_graphs: bool = False,
) -> Callable[[], None]:
    """Makes every new tensor, and returns what puts them in place, which cannot fail."""
    change.copy(values, weight)
    if weight.is_cpu and weight.is_shared():  # type: ignore[no-untyped-call]
        values.share_memory_()  # type: ignore[no-untyped-call]
    gradient = own_gradient(weight)
    gradient = None if gradient is None else change.padded(gradient)
    states: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}
    # A wrapper, such as Combined or Lightning's, shows the state of one that has come before.
    for optimizer in (*_optimizer_base.alive, *others):
        if (state := optimizer.state.get(weight)) and id(state) not in states:
            groups = optimizer.param_groups
            for group in _table_groups.holding(groups, weight):
                states[id(state)] = state, change.state(optimizer, groups, group, state, values)

    def replace() -> None:
        if keeps_graphs:
            set_own_gradient(weight, None)
            set_values(weight, values)
        else:
            replace_values(change.label, weight, values)
        set_own_gradient(weight, gradient)
        for state, larger in states.values():
            # The count of steps stays the same tensor, since TorchRec's optimizer holds it.
            state.update({name: each for name, each in larger.items() if name != "step"})

    return replace


def _require_no_ddp(label: str, weight: Tensor) -> None:
    """Refuses a weight that DDP holds, which would no longer average its gradient.

    A parameter does not know of its wrapper, so this searches the live objects for one.
    """
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return
    gc.collect()
    for each in gc.get_objects():
        if issubclass(type(each), DistributedDataParallel) and hasattr(each, "module"):
            if any(parameter is weight for parameter in each.module.parameters()):
                raise ArgumentError(
                    f"{label}: a table cannot grow under DistributedDataParallel; delete the "
                    "wrapper, grow the table on every rank, and wrap the model again"
                )
