"""Averages the tables' gradients over the ranks, without building them.

Each rank sends its queued batches, with the outputs' gradients divided by the number of ranks.
All then queue the same batches in the same order, and so their steps have the same bits.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import ArgumentError
from .._gradient._owner import Owner
from .._gradient._queue import Entry
from .._kernels import Batch
from .._optim._table_groups import holding
from .._parameters import own_gradient, set_own_gradient
from ._message import Message

# Marks a gradient that every rank has. Whatever changes a queued gradient makes a new tensor.
_SHARED = "_rowgrad_is_shared"


class _Offer(NamedTuple):
    """What a rank has for one weight."""

    entries: list[Any]  # the queue's entries that only this rank has
    shared: int  # how many more an earlier exchange has given to every rank
    is_dense: bool
    has_merged: bool
    settings: list[tuple[str, Any]]


@torch.no_grad()
def average(owners: Sequence[Owner], group: dist.ProcessGroup) -> None:
    """Leaves every rank with the averaged gradients.

    All must call it, holding the owners' locks.
    """
    for owner, offers in zip(owners, _gather_offers(owners, group, False), strict=True):
        _require_agreement(owner, offers)
        if any(offer.is_dense for offer in offers):
            _average_dense(owner, group)
            continue
        kept = [entry for entry in _entries(owner) if _is_shared(entry)]
        if len({offer.shared for offer in offers}) > 1:  # a rank has dropped or merged its copies
            kept, (offers,) = [], _gather_offers([owner], group, True)
        if arrived := [_unpacked(*entry) for offer in offers for entry in offer.entries]:
            if owner.queue is not None:
                owner.queue.drop()
            owner.enqueue([*kept, *arrived])
            assert owner.queue is not None
            owner.queue.has_merged |= any(offer.has_merged for offer in offers)


def _entries(owner: Owner) -> list[Entry]:
    return [] if owner.queue is None else owner.queue.entries


def _is_shared(entry: Entry) -> bool:
    return hasattr(entry.gradient, _SHARED)


def _gather_offers(
    owners: Sequence[Owner], group: dist.ProcessGroup, resends: bool
) -> list[list[_Offer]]:
    """Returns for each owner every rank's offer. `resends` includes what all ranks have already."""
    message, offers = Message(), []
    for owner in owners:
        owner.densify_if_needed()
        if (queue := owner.queue) is not None:
            queue.extend([])  # which applies any scaling
        entries = _entries(owner)
        own = [each for each in entries if resends or not _is_shared(each)]
        packed = [_packed(each, message, group.size()) for each in own]
        is_dense = own_gradient(owner.weight()) is not None
        has_merged = queue is not None and queue.has_merged
        offers.append(
            _Offer(packed, len(entries) - len(own), is_dense, has_merged, _common_settings(owner))
        )
    by_rank = message.all_gather(offers, group, owners[0].weight().device)
    return [[_Offer(*each) for each in by_owner] for by_owner in zip(*by_rank, strict=True)]


def _packed(entry: Entry, message: Message, ranks: int) -> list[Any]:
    if entry.early is not None:
        entry.early.drop()
    batch, gradient, faulted, *_ = entry.on_this_stream()
    fields = [message.add(each) if isinstance(each, Tensor) else each for each in batch]
    return [fields, message.add(gradient, ranks), message.add(faulted)]


def _unpacked(fields: list[Any], gradient: Tensor, faulted: Tensor | None) -> Entry:
    setattr(gradient, _SHARED, True)
    return Entry(Batch(*fields), gradient, faulted).on_this_stream()


def _average_dense(owner: Owner, group: dist.ProcessGroup) -> None:
    owner.densify()
    weight = owner.weight()
    if (gradient := own_gradient(weight)) is None:
        set_own_gradient(weight, gradient := torch.zeros_like(weight))
    dist.all_reduce(gradient.div_(group.size()), group=group)


def _common_settings(owner: Owner) -> list[tuple[str, Any]]:
    """Lists by name the settings that the ranks must agree on. DDP does not broadcast them all."""
    weight, seed = owner.weight(), None
    if weight.dtype is not torch.float32 and (optimizer := owner.optimizer()) is not None:
        for group in holding(optimizer.param_groups, weight):
            if group["stochastic_rounding"]:
                seed = int(group["seed"])
    if (own := owner.own_optimizer()) is None:
        return [("seed", seed)]
    # These come with the module's state dict, which a program may load on one rank only.
    rates = [float(group["lr"]) for group in own.param_groups]
    step = int(own.state[weight]["step"])
    return [("seed", seed), ("lr", rates[0] if len(rates) == 1 else rates), ("step", step)]


def _require_agreement(owner: Owner, offers: list[_Offer]) -> None:
    for rank, offer in enumerate(offers):
        for (name, first), (_, other) in zip(offers[0].settings, offer.settings, strict=True):
            if other != first:
                raise ArgumentError(
                    f"{owner.layout.label}: the optimizer's {name} is {first} on rank 0 and "
                    f"{other} on rank {rank}, so the replicas would drift apart; give all ranks "
                    "the same settings, and load a checkpoint on all of them"
                )
