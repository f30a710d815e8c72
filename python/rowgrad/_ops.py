"""The torch operators, which take CPU, CUDA and ROCm tensors, and the lookup's derivative."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _kernels
from ._kernels import Batch, Reduction
from ._layout import find_layout
from ._queue import Entry, Queue

Sizes = Sequence[int] | None

_library = torch.library.Library("rowgrad", "DEF")
_BATCH = (
    "Tensor ids, Tensor offsets, Tensor? sample_weights, Tensor? winners, SymInt[]? sizes, "
    "SymInt[]? starts"
)


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"rowgrad::{name}", fake, lib=_library)
    return getattr(torch.ops.rowgrad, name).default


def _lookup(
    layout: str, weight: Tensor, dtype: torch.dtype, _anchor: Any, _token: Any, *batch: Any
) -> tuple[Tensor, Tensor]:
    return _kernels.forward(find_layout(layout), weight, Batch(*batch), dtype)


def _fake_lookup(
    layout: str, weight: Tensor, dtype: torch.dtype, _anchor: Any, _token: Any, *batch: Any
) -> tuple[Tensor, Tensor]:
    found = find_layout(layout)
    for tensor in batch[:3]:
        # A real weight with ids on the meta device comes here too.
        if tensor is not None and tensor.device != weight.device and not weight.is_meta:
            raise _kernels.ArgumentError(
                f"{found.label}: an input is on {tensor.device}, but the table is on {weight.device}"
            )
    shape = _kernels.output_shape(found, Batch(*batch))
    winners = weight.new_empty(shape if found.has_max else 0, dtype=torch.int32)
    return weight.new_empty(shape, dtype=dtype), winners


# With a Queue's anchor and token, the weight's gradient goes to that queue. `winners` is a result
# here, so the argument is None.
lookup_op = define(
    f"lookup(str layout, Tensor weight, ScalarType dtype, Tensor? anchor, Tensor? token, {_BATCH})"
    " -> (Tensor, Tensor)",
    _lookup,
    _fake_lookup,
)


def _dense_gradient(
    layout: str, gradient: Tensor, shape: Sequence[int], dtype: torch.dtype, *batch: Any
) -> Tensor:
    return Reduction(find_layout(layout), dtype, [Batch(*batch)], [gradient]).dense_gradient(shape)


dense_gradient_op = define(
    f"dense_gradient(str layout, Tensor gradient, SymInt[] shape, ScalarType dtype, {_BATCH})"
    " -> Tensor",
    _dense_gradient,
    lambda _layout, gradient, shape, dtype, *_batch: gradient.new_empty(shape, dtype=dtype),
)


def _sample_weight_gradient(layout: str, gradient: Tensor, weight: Tensor, *batch: Any) -> Tensor:
    return _kernels.sample_weight_gradient(find_layout(layout), weight, Batch(*batch), gradient)


sample_weight_gradient_op = define(
    f"sample_weight_gradient(str layout, Tensor gradient, Tensor weight, {_BATCH}) -> Tensor",
    _sample_weight_gradient,
    lambda _layout, _gradient, weight, ids, *_: weight.new_empty(ids.shape, dtype=torch.float32),
)


def _anchor_gradient(*_: Any) -> Tensor:
    return torch.zeros((), dtype=torch.float32, device="cpu")


def _enqueue(
    layout: str, gradient: Tensor, token: Tensor, *batch: Any, is_borrowed: bool = True
) -> Tensor:
    if (queue := Queue.find(int(token))) is not None:
        queue.add(Entry(find_layout(layout), Batch(*batch), gradient.detach()), is_borrowed)
    return _anchor_gradient()


# The token is declared as written, so that a compiler neither drops a call nor merges two.
enqueue_op = define(
    f"enqueue(str layout, Tensor gradient, Tensor(a!) token, {_BATCH}) -> Tensor",
    _enqueue,
    _anchor_gradient,
)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        layout, weight, _, _, token, ids, offsets, sample_weights, _, sizes, starts = arguments
        with torch._C._AutoDispatchBelowAutograd():
            output, winners = lookup_op(*arguments)
        ctx.mark_non_differentiable(winners)
        ctx.set_materialize_grads(False)
        found = find_layout(layout)  # kept alive until backward
        ctx.details = (layout, found, weight.shape, weight.dtype, token, sizes, starts)
        ctx.save_for_backward(
            weight if ctx.needs_input_grad[7] else None,
            ids,
            offsets,
            sample_weights,
            winners if found.has_max else None,
        )
        return output, winners

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        results: list[Tensor | None] = [None] * 11
        if gradient is None:
            return tuple(results)
        layout, _, shape, dtype, token, sizes, starts = ctx.details
        weight, *tensors = ctx.saved_tensors
        batch = Batch(*tensors, sizes, starts)  # type: ignore[call-arg]
        if batch.sample_weights is not None and ctx.needs_input_grad[7]:
            result = sample_weight_gradient_op(layout, gradient, weight, *batch)
            results[7] = result.to(batch.sample_weights.dtype)
        if ctx.needs_input_grad[3]:
            if type(gradient) is Tensor and not gradient.is_meta:
                results[3] = _enqueue(layout, gradient, token, *batch, is_borrowed=False)
            else:
                results[3] = enqueue_op(layout, gradient, token, *batch)
        elif ctx.needs_input_grad[1]:
            results[1] = dense_gradient_op(layout, gradient, shape, dtype, *batch)
        return tuple(results)


def _differentiable_lookup(*arguments: Any) -> Any:
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
        return _Lookup.apply(*arguments)
    with torch._C._AutoDispatchBelowAutograd():
        return lookup_op(*arguments)


_library.impl("lookup", _differentiable_lookup, "Autograd")


def lookup(
    layout: str,
    weight: Tensor,
    batch: Batch,
    dtype: torch.dtype,
    anchor: Tensor | None = None,
    token: Tensor | None = None,
) -> Tensor:
    # In eager mode this spares a trip through the dispatcher.
    call = lookup_op if torch.compiler.is_compiling() else _differentiable_lookup
    output: Tensor = call(layout, weight, dtype, anchor, token, *batch)[0]
    return output
