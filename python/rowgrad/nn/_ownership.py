"""Keeps a FlatTables module, its weight and the weight's Owner together.

Much of torch replaces a module's parameters: loading with assign=True, moving, copying, tying
weights, FSDP and functional_call. The functions here work out which of those has happened, and
attach the Owner to the new weight, or refuse what cannot be trained correctly.
"""

import weakref
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .. import _callers, _torch_private
from .._distributed import is_dtensor, refuse_queue
from .._errors import ArgumentError
from .._gradient._grad_attributes import WatchedWeight, Weight
from .._gradient._owner import Owner, owner_of

if TYPE_CHECKING:
    from ._flat_tables import FlatTables

PARAMETERS = ("weight", "gradient_norm")

_alive: "weakref.WeakValueDictionary[int, FlatTables]" = weakref.WeakValueDictionary()


def holders_of(weight: Tensor) -> list["FlatTables"]:
    """Lists every module that has this weight, including tied modules and shallow copies."""
    return [each for each in [*_alive.values()] if each._parameters.get("weight") is weight]


def connect(module: "FlatTables") -> None:
    """Attaches the Owner again, after anything that may have replaced a parameter or a buffer."""
    _alive[id(module)] = module
    weight, norm = (module._parameters.get(name) for name in PARAMETERS)
    if weight is None or norm is None:
        return
    found = owner_of(weight)
    if found is None or found.norm is not norm:  # or else this is a shallow copy of its module
        require_no_files(module._owner, weight)
    module._is_sharded |= is_dtensor(weight)
    if module._is_sharded and module._slots is not None:
        raise ArgumentError(
            f"{module._layout.label}: keyed and cached tables cannot be under FSDP; leave them "
            "out of it, or shard them with rowgrad.torchrec"
        )
    if module._is_sharded:
        # FSDP puts its own parameters in place. An optimizer must know the sharded one.
        module._owner.detach()
        if is_dtensor(weight) and found is None:
            Owner(module._layout).attach(weight, None)
        return
    if found is not None and found.norm is norm:  # a shallow copy shares the original's
        module._owner = found if found.layout.spelling == module._layout.spelling else module._owner
    elif found is not None and found is not module._owner and found.norm is not None:
        return _tie(module, found)
    if found is not None and found is not module._owner:
        module._owner.claim = found.claim
    if module.optimizer is not None:
        module._owner.own_optimizer = weakref.ref(module.optimizer)
        module.optimizer.param_groups[0]["params"] = [weight]
        module.optimizer.state.clear()
        module.optimizer.state[weight] = module._state()
    if module._slots is not None:
        module._slots.attach(module._owner)
    module._owner.attach(weight, norm)
    if module._slots is not None and module._slots.origin is not None:
        module._slots.origin.watch(weight)
    if module._homes is not None:
        module._homes.guard.accept(weight, *module._state().values())


def _tie(module: "FlatTables", owner: Owner) -> None:
    """Shares a weight that belongs to another module's `owner`. Its gradient is then dense."""
    if module._slots is not None or owner.slots is not None:
        raise ArgumentError(
            f"{module._layout.label}: modules cannot share the weight of keyed or cached tables; "
            "let features share a table"
        )
    if module.optimizer is not None:
        if owner.own_optimizer() not in (None, module.optimizer):
            raise ArgumentError(
                f"{module._layout.label}: modules that share a weight cannot each have an "
                "optimizer; let features share a table"
            )
        owner.detach()
        owner.norm = None
        module._connect()
        owner = module._owner
    else:
        module._owner.detach()
    # Only one module's gradient_norm could stand in for the gradient.
    owner.retains_grad = owner.wants_dense = True


def owner_of_substitute(module: "FlatTables", weight: Tensor) -> Owner | None:
    """Meets a tensor that took the weight's place without an assignment.

    Returns the Owner if a loader has put it there for good. Otherwise it returns None, and the
    tensor gets an ordinary gradient.
    """
    if not isinstance(weight, torch.nn.Parameter) or _torch_private.is_exporting():
        return None  # as functional_call does: it gets its own gradient
    if module._is_sharded:
        if weight.requires_grad and (module.optimizer is not None or module._owner.is_stepped()):
            raise refuse_queue(module._layout.label, "FSDP")
        return None
    if not torch.compiler.is_compiling() and owner_of(weight) is None:
        earlier = module._owner.weight()
        is_loaded = type(weight) in (Weight, WatchedWeight)  # loaders keep a parameter's class
        if module._slots is not None:  # whose lookup would write rows to a passing substitute
            is_loaded &= module._owner.is_stepped() and not _callers.is_in_functional_call()
        if earlier is None or earlier.is_meta or is_loaded:
            module._connect()
            return owner_of(weight)
        if module.optimizer is None:
            Owner(module._layout).attach(weight, None)
    if module.optimizer is not None and weight.requires_grad:
        raise ArgumentError(
            f"{module._layout.label}: the module's optimizer does not know the Parameter that is "
            "in its weight's place; assign it to `weight`, or pass a plain tensor"
        )
    return None


def require_no_files(owner: Owner, weight: Tensor) -> None:
    """Refuses a weight that is sharded, or is another module's, if either side lies in files."""
    if is_dtensor(weight):
        owners, change = [owner], "sharded"
    elif (other := owner_of(weight)) is not None and other is not owner and other.norm is not None:
        owners, change = [owner, other], "shared between modules"
    else:
        return
    for each in owners:
        if (folder := each.tables.folder) is not None:
            raise ArgumentError(f"the tables are in '{folder.path}', so they cannot be {change}")
