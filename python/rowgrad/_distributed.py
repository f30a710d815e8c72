"""Recognises DTensor and DDP without importing DTensor, and words the errors about them."""

from typing import TYPE_CHECKING, TypeGuard

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from . import _torch_private
from ._errors import ArgumentError

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_dtensor(tensor: object) -> "TypeGuard[DTensor]":
    return isinstance(tensor, Tensor) and hasattr(type(tensor), "device_mesh")


def is_in_ddp_forward(parameter: Tensor) -> bool:
    """Whether a DistributedDataParallel that expects to average its gradient is running."""
    averaged = _torch_private.parameters_in_ddp_forward()
    return len(averaged) > 0 and any(each is parameter for each in averaged)


def has_ddp_hook(parameter: Tensor) -> bool:
    """Whether DDP's Python reducer averages its gradient, which shows only in a hook."""
    for hook in _torch_private.hooks_of(parameter):
        if (
            getattr(getattr(hook, "func", None), "__module__", "")
            == DistributedDataParallel.__module__
        ):
            return True
    return False


def refuse_replicas(label: str) -> ArgumentError:
    return ArgumentError(
        f"{label}: keyed and cached tables cannot train under DistributedDataParallel, since each "
        "rank would give its keys other rows; shard them with rowgrad.torchrec"
    )


def refuse_queue(label: str, wrapper: str) -> ArgumentError:
    return ArgumentError(
        f"{label}: a rowgrad optimizer builds no gradient for {wrapper} to average, so the ranks "
        "would drift apart; use one from torch.optim, or shard the tables with rowgrad.torchrec"
    )
