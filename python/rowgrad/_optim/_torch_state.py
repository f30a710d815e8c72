"""Turns the state dict of one of torch's optimizers into that of our counterpart."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._errors import ArgumentError

if TYPE_CHECKING:
    from ._optimizer_base import OptimizerBase

# These change torch's results unless they are 0 or False.
_FORMULA = ("amsgrad", "dampening", "lr_decay", "maximize", "weight_decay")
# These only choose among torch's kernels.
_KERNELS = ("capturable", "differentiable", "foreach", "fused")


def is_torchs(optimizer: "OptimizerBase", state_dict: dict[str, Any]) -> bool:
    setting = optimizer._torch_setting
    return all(setting in group and "format" not in group for group in state_dict["param_groups"])


def converted(optimizer: "OptimizerBase", state_dict: dict[str, Any]) -> dict[str, Any]:
    """Returns the state dict in our format. Settings that torch lacks keep their present values."""
    name, saved = type(optimizer).__name__, state_dict["param_groups"]
    if len(saved) != len(optimizer.param_groups):
        raise ArgumentError(
            f"{name}: torch's state dict has {len(saved)} parameter groups, not "
            f"{len(optimizer.param_groups)}"
        )
    lacked = [key for key in _FORMULA if key not in optimizer.defaults]
    groups = []
    for own, group in zip(optimizer.param_groups, saved, strict=True):
        for key in filter(group.get, lacked):
            raise ArgumentError(
                f"{name}: torch's state dict has {key}={group[key]}, which rowgrad's lacks"
            )
        kept = {key: value for key, value in own.items() if key in optimizer.defaults}
        groups.append(kept | {k: v for k, v in group.items() if k not in (*lacked, *_KERNELS)})
    states = {key: _state(state) for key, state in state_dict["state"].items() if state}
    return {"state": states, "param_groups": groups}


def _state(saved: dict[str, Any]) -> dict[str, Tensor]:
    """Torch's step is a number, a float tensor or missing, and its momentum may be sparse."""
    state = {
        name: value.to_dense() if value.is_sparse else value
        for name, value in saved.items()
        if isinstance(value, Tensor)
    }
    return state | {"step": torch.tensor(int(saved.get("step", 0)), device="cpu")}
