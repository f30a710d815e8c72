"""What happens when an optimizer from outside rowgrad steps a table-batched weight.

If it reads a `.grad`, the queue goes into the weight's, and later gradients do too; a wrapper that
only calls one of our optimizers leaves the step fused. It knows nothing of frozen rows, which its
weight decay would shrink, so they are put back.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._distributed import is_dtensor
from .._errors import ArgumentError
from .._gradient._owner import Owner, owner_of
from .._torch_private import outside_graphs
from ._loss_scaling import warn_of_scaled_steps
from ._table_groups import holding

# For each optimizer that is in its step, views of the frozen rows and copies of their values.
_frozen: "weakref.WeakKeyDictionary[Any, list[tuple[Tensor, Tensor]]]" = weakref.WeakKeyDictionary()
_ours: tuple[type, ...] = ()  # the classes that the hooks leave alone


def leave_alone(ours: type) -> None:
    """Tells the hooks here of a class of rowgrad's own, which this file cannot import."""
    global _ours
    _ours += (ours,)


def _weights_of(optimizer: Any) -> list[Tensor]:
    if isinstance(optimizer, _ours):
        return []
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    return [each for each in parameters if owner_of(each) is not None]


def _before_step(optimizer: Any, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        warn_of_scaled_steps()
    if weights := _weights_of(optimizer):
        _hand_over(optimizer, weights, torch.compiler.is_compiling())


def _after_step(optimizer: Any, *_: Any) -> None:
    if weights := _weights_of(optimizer):
        _take_back(optimizer, weights)


@outside_graphs
def _hand_over(optimizer: Any, weights: list[Tensor], is_compiled: bool) -> None:
    """Prepares the weights for an outside optimizer's step, and saves their frozen rows."""
    kept = _frozen[optimizer] = []
    for weight in weights:
        owner = owner_of(weight)
        assert owner is not None
        if owner.own_optimizer() is not None:
            continue
        if owner.slots is not None:
            _require_no_state(optimizer, weight, owner)
        if owner.tables.folder is not None and owner.has_gradient(weight):
            owner.tables.folder.require_in_place(weight)
        owner.is_lent = True
        if is_compiled:  # a compiled step reads `.grad` without our noticing
            owner.release()
        tables = owner.layout.tables
        frozen = [index for index, table in enumerate(tables) if table.untrained_rows]
        if frozen and is_dtensor(weight):
            _require_no_decay(optimizer, weight, tables[frozen[0]].name)
            continue
        for index in frozen:
            view = owner.layout.weights.view(weight.detach(), index)[: tables[index].untrained_rows]
            kept.append((view, view.clone()))


def refuse_other_steps(label: str) -> ArgumentError:
    return ArgumentError(
        f"{label}: cached tables can be trained only by an optimizer from rowgrad.optim; give the "
        "module one, or call requires_grad_(False) on it"
    )


def _require_no_state(optimizer: Any, weight: Tensor, owner: Owner) -> None:
    """Refuses an optimizer whose state would stay with a slot when its key changes.

    Torch's classes are known beforehand. For any other, only its first step shows the state.
    """
    ours, state = owner.optimizer(), optimizer.state.get(weight) or {}
    if ours is not None and state is ours.state.get(weight):
        return  # it is a wrapper
    if owner.homes is not None and type(optimizer).__module__.startswith("torch.optim."):
        raise refuse_other_steps(owner.layout.label)
    is_unfit = any(isinstance(each, Tensor) and each.numel() > 1 for each in state.values())
    if isinstance(optimizer, torch.optim.SGD):
        for group in holding(optimizer.param_groups, weight):
            is_unfit |= bool(group["momentum"] or group["weight_decay"])
    else:
        is_unfit |= type(optimizer).__module__.startswith("torch.optim.")
    if is_unfit and weight.requires_grad:
        raise ArgumentError(
            f"{owner.layout.label}: {type(optimizer).__name__}'s state and weight decay would not "
            "follow the keys of a keyed or cached table; use an optimizer from rowgrad.optim, or "
            "torch's SGD with no momentum or weight_decay"
        )


def _require_no_decay(optimizer: Any, weight: Tensor, name: str) -> None:
    for group in holding(optimizer.param_groups, weight):
        if group.get("weight_decay"):
            raise ArgumentError(
                f"table '{name}' has frozen rows, but weight decay would change them in a "
                "sharded weight; give it a module of its own, or set weight_decay to 0"
            )


@outside_graphs
def _take_back(optimizer: Any, weights: list[Tensor]) -> None:
    """Puts the frozen rows back after an outside optimizer's step."""
    for owner in filter(None, map(owner_of, weights)):
        owner.is_lent = False
    with torch.no_grad():
        for view, values in _frozen.pop(optimizer, ()):
            view.copy_(values)
    for weight in weights:
        if (found := owner_of(weight)) and found.slots and found.own_optimizer() is None:
            _require_no_state(optimizer, weight, found)


register_optimizer_step_pre_hook(_before_step)
register_optimizer_step_post_hook(_after_step)
HOOKS = frozenset((_before_step, _after_step))  # they do nothing for our own optimizers
