"""An Embedding's direct way to the kernels, for a plain eager call on the CPU.

Torch's own call takes five microseconds, which is less than the general way's checks. So the
general way leaves the kernels that it chose on the module. Whatever they cannot take, or anything
that watches operators, sends a call back there.
"""

import operator
from typing import Any

import torch
from torch import Tensor

from .. import _torch_private
from .._autograd import _lookup, _ops
from .._kernels import Batch, shared_tables
from .._torch_private import is_watched
from ._single_table import coalesce_gradients_of, even_offsets

# All of a module that decides its kernels, but for the weight, which they check themselves.
_settings_of = operator.attrgetter(
    "padding_idx", "max_norm", "scale_grad_by_freq", "sparse", "_table_name"
)


class Route:
    """The kernels that a module last used, with the settings for which they were chosen."""

    def __init__(self, module: torch.nn.Embedding, spelling: str, weight: Tensor) -> None:
        self.settings, self.is_sparse = _settings_of(module), module.sparse
        self.spelling, self.shape, self.dtype = spelling, weight.shape, weight.dtype
        self.kernels = shared_tables(spelling).kernels(weight, weight.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # a copy of the module finds its own


def finds_new_route(module: Any, spelling: str, weight: Tensor) -> bool:
    """Leaves a new Route on the module if it needs and can have one, and returns whether it did."""
    if (
        is_watched()
        or not weight.is_cpu
        or module.max_norm is not None
        or module.scale_grad_by_freq
    ):
        return False
    old, wanted = module._route, (spelling, weight.dtype, _settings_of(module))
    if old and (old.spelling, old.dtype, old.settings) == wanted:
        return False
    vars(module)["_route"] = Route(module, spelling, weight)
    return True


def look_up(module: Any, weight: Tensor | None, ids: Tensor) -> Tensor | None:
    """Returns the rows, or None if the call must go the general way."""
    if is_watched() or not (route := module._route) or route.settings != _settings_of(module):
        return None
    if weight is None or _torch_private.is_in_forward_mode():
        return None
    output: Tensor | None
    if not (torch.is_grad_enabled() and weight.requires_grad):
        output = route.kernels.look_up_rows(weight, ids)
        return output
    # A checkpoint must save the same tensors both times, and the two ways differ in that.
    if _torch_private.has_saved_tensor_hooks():
        return None
    if (output := route.kernels.look_up_rows(weight, ids)) is not None:
        if route.is_sparse:
            coalesce_gradients_of(weight)
        output = _apply(weight, (output, ids, route))
    return output


class _LookupOfRows(torch.autograd.Function):
    """Gives a finished lookup its derivative."""

    @staticmethod
    def forward(ctx: Any, _weight: Tensor, rest: Any) -> Any:
        output, ids, ctx.route = rest
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(ids)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        if gradient is None:
            return None, None
        route, (ids,) = ctx.route, ctx.saved_tensors
        if not (is_watched() or torch.is_grad_enabled()):
            found = route.kernels.gradient_of_rows(ids, gradient, route.is_sparse)
            if found is not None and route.is_sparse:
                return _ops.coalesced(found[0], found[1], route.shape), None
            if found is not None:
                return found, None
        count = ids.numel()
        if ids.dim() != 1:
            ids, gradient = ids.flatten(), gradient.reshape(count, route.shape[1])
        batch = Batch(ids, even_offsets(1, count, ids.device))
        form: _lookup.Form = "sparse" if route.is_sparse else "dense"
        details = (route.shape, route.dtype, form, batch, None)
        return _lookup.weight_gradient(route.spelling, gradient, *details), None


_apply = _torch_private.without_wrappers(_LookupOfRows)
