"""Turns a table-batched weight's gradient, queued or dense, into an update that is ready to run."""

import itertools
import threading
import warnings

import torch
from torch import Tensor

from .. import _core
from .._distributed import has_ddp_hook, refuse_queue
from .._errors import ArgumentError
from .._kernels import Step
from .._parameters import own_gradient
from ._owner import Owner
from ._queue import Rows


def prepare_update(owner: Owner, step: Step) -> _core.Update | None:
    """Checks all that could go wrong, and changes neither the weight nor its state.

    It returns None if there is no gradient. The caller must hold the owner's lock until it has run
    the update and called `use_up`.
    """
    if owner.tables.folder is not None:
        owner.tables.folder.require_in_place(step.weight, step.steps_taken, *step.states)
    if has_ddp_hook(step.weight):
        raise refuse_queue(owner.layout.label, "DDP's Python reducer")
    if (replicas := owner.replicas()) is not None and replicas.has_local_gradient:
        raise ArgumentError(
            f"{owner.layout.label}: the ranks have not exchanged this gradient, so they would "
            "drift apart; step after a backward pass that is outside no_sync"
        )
    owner.densify_if_needed()
    queue, dense = owner.queue, own_gradient(step.weight)
    if owner.assigned_norm is not None and owner.assigned_norm.any():
        if dense is None or not dense.any():
            raise owner.refuse("gradient_norm has been given a gradient, and the weight has not")
    if step.clamp and (dense is not None or (queue is not None and queue.has_merged)):
        raise ArgumentError(
            f"{owner.layout.label}: max_gradient clamps each lookup's gradient, but these have "
            f"been summed. It allows at most {_core.max_batches} lookups in a step, and no "
            "hook, penalty or clipping by value; leave it out"
        )
    if dense is not None:
        return _from_dense_gradient(owner, dense, step)
    if queue is None or not queue.entries:
        return None
    if queue.reads.get(threading.get_ident()) == ["weight"]:
        message = "weight.grad was read, and was None; nothing done with it has had any effect"
        warnings.warn(str(owner.refuse(message)), stacklevel=2)
    if (factor := queue.factor()) is not None:
        step = step._replace(factor=factor)
    if (skip := queue.skip(factor)) is not None:
        step = step._replace(skip=skip)
    return owner.tables.prepare(queue.reduction(), step)


def _from_dense_gradient(owner: Owner, dense: Tensor, step: Step) -> _core.Update | None:
    """Treats each row that is not all zeros as one lookup, so the other rows are left alone."""
    dense, ids, values = dense.detach().to_dense().flatten(), [], []
    for index, table in enumerate(owner.layout.tables):
        rows = owner.layout.weights.view(dense, index)[: 0 if table.frozen else None]
        ids.append(rows.any(1).nonzero()[:, 0])
        values.append(rows[ids[-1]].flatten())
    starts = [0, *itertools.accumulate(map(len, ids))]
    if starts[-1] == 0:
        return None
    tables = owner.by_table
    tables.map = owner.tables.map
    entry = Rows(torch.cat(ids), torch.cat(values), starts).as_entry(tables.layout)
    return tables.prepare(tables.reduce(step.weight.dtype, [entry.batch], [entry.gradient]), step)
