"""Tells who is calling, from the frames of torch's own functions.

A tensor's attribute must sometimes answer torch's clipping or loss scaling in one way, and a user's
code in another.
"""

import sys
from collections.abc import Iterator
from types import FrameType

import torch
from torch import Tensor

_CLIPPING, _SCALING = "torch.nn.utils.clip_grad", "torch.amp.grad_scaler"
_OURS_AND_WRAPPERS = ("rowgrad.", "torch._dynamo.eval_frame", "torch._compile", "torch._ops")
# These only pass on a call that reads a tensor.
_PASSING_ON = {
    *("torch._tensor", "torch.functional", "torch.overrides", _CLIPPING),
    *("rowgrad._gradient._grad_attributes", "rowgrad._gradient._norm_values"),
}


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _outside_frames() -> Iterator[tuple[str, FrameType]]:
    """Yields the calling frames with their modules, less ours and the wrappers between them."""
    for frame in frames_from(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(_OURS_AND_WRAPPERS):
            yield module, frame


def is_called_by_torch() -> bool:
    return next(_outside_frames(), ("", None))[0].startswith("torch.")


def is_read_by_user() -> bool:
    """Whether the function that asks was called neither by torch nor by rowgrad."""
    for frame in frames_from(sys._getframe(2)):
        if (module := frame.f_globals.get("__name__", "")) not in _PASSING_ON:
            return not module.startswith(("torch.", "rowgrad."))
    return False


def is_clipped_without(other: Tensor | None) -> bool:
    """Whether the caller is torch's clipping or loss scaling, at work on a list that lacks `other`.

    They pass over a parameter whose `.grad` is None, and say nothing.
    """
    for module, frame in _outside_frames():  # a comprehension may have a frame of its own
        names = frame.f_code.co_varnames
        if module not in (_CLIPPING, _SCALING):
            return False
        if module == _SCALING and "optimizer" in names:
            groups = frame.f_locals["optimizer"].param_groups
            return not any(each is other for group in groups for each in group["params"])
        if "parameters" in names:
            given = frame.f_locals["parameters"]
            # What a generator has yet to give cannot be seen, but a module's gives all.
            if getattr(given, "gi_code", None) is torch.nn.Module.parameters.__code__:
                return False
            return not isinstance(given, list | tuple) or not any(each is other for each in given)
    return False


def is_clipped_alone() -> bool:
    """Whether the caller is torch's clipping, at work on a single parameter."""
    for module, frame in _outside_frames():
        if module != _CLIPPING:
            return False
        if "parameters" in frame.f_code.co_varnames:
            given = frame.f_locals["parameters"]
            return isinstance(given, list | tuple) and len(given) == 1
    return False


def is_in_functional_call() -> bool:
    frames = frames_from(sys._getframe())
    return any(frame.f_globals.get("__name__") == "torch.nn.utils.stateless" for frame in frames)


def is_under_grad_scaler() -> bool:
    """Whether GradScaler.step is the caller. An exception there leaves the next gradient scaled."""
    frames = frames_from(sys._getframe())
    return any(frame.f_globals.get("__name__") == _SCALING for frame in frames)


def is_loss_scaled() -> bool:
    """Whether the caller is the step of a GradScaler that is enabled."""
    for frame in frames_from(sys._getframe()):
        if frame.f_globals.get("__name__") == _SCALING and frame.f_code.co_name == "step":
            return bool(frame.f_locals["self"].is_enabled())
    return False


def is_making_parameter(caller: FrameType) -> bool:
    """Whether the caller is Parameter(tensor), which insists that detach() keeps a subclass."""
    return caller.f_code is torch.nn.Parameter.__new__.__code__
