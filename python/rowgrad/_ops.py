"""The torch operators, which take CPU, CUDA and ROCm tensors, and their derivatives."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from . import _kernels
from ._errors import ArgumentError
from ._kernels import Batch, Reduction
from ._layout import find_layout
from ._queue import Entry, Queue, outside_graphs

_calls = itertools.count()
Sizes = Sequence[int] | None
# Of the weight's gradient. The last two need a single table; "by_frequency" is dense, with each row
# divided by the number of its lookups.
Form = Literal["dense", "sparse", "by_frequency"]

_PLAIN_OR_NONE = {Tensor, torch.nn.Parameter, type(None)}
_library: Any = torch.library.Library("rowgrad", "DEF")  # type: ignore[no-untyped-call]
_BATCH = (
    "Tensor ids, Tensor offsets, Tensor? sample_weights, Tensor? winners, SymInt[]? sizes, "
    "SymInt[]? starts"
)


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"rowgrad::{name}", fake, lib=_library)
    return getattr(torch.ops.rowgrad, name).default


def is_traced() -> bool:
    """Whether something is watching the operators, so that tensors may hold no data."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def _lookup(
    layout: str,
    weight: Tensor,
    dtype: torch.dtype,
    _form: str,
    _anchor: Any,
    _token: Any,
    *batch: Any,
) -> tuple[Tensor, Tensor]:
    output, winners = _kernels.forward(find_layout(layout), weight, Batch(*batch), dtype)
    return output, output.new_empty(0, dtype=torch.int32) if winners is None else winners


def _fake_lookup(
    layout: str,
    weight: Tensor,
    dtype: torch.dtype,
    _form: str,
    _anchor: Any,
    _token: Any,
    *batch: Any,
) -> tuple[Tensor, Tensor]:
    found = find_layout(layout)
    for tensor in batch[:3]:
        # A real weight with ids on the meta device comes here too.
        if tensor is not None and tensor.device != weight.device and not weight.is_meta:
            raise ArgumentError(
                f"{found.label}: an input is on {tensor.device}, but the table on {weight.device}"
            )
    shape = _kernels.output_shape(found, Batch(*batch))
    winners = weight.new_empty(shape if found.has_max else 0, dtype=torch.int32)
    return weight.new_empty(shape, dtype=dtype), winners


# With a Queue's token, the weight's gradient goes to that queue. The anchor, a NormParameter, gets
# a gradient of zero. `winners` is a result here, so the argument is None.
lookup_op = define(
    "lookup(str layout, Tensor weight, ScalarType dtype, str form, Tensor? anchor, Tensor? token, "
    f"{_BATCH}) -> (Tensor, Tensor)",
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


def _coalesced(ids: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.sparse_coo_tensor(
        ids[None], values, [*shape], device=values.device, check_invariants=False, is_coalesced=True
    )


def _sparse_gradient(
    layout: str, gradient: Tensor, shape: Sequence[int], dtype: torch.dtype, *batch: Any
) -> Tensor:
    reduction = Reduction(find_layout(layout), dtype, [Batch(*batch)], [gradient])
    return _coalesced(*reduction.sparse_gradient(dtype)[:2], shape)


def _fake_sparse_gradient(
    _layout: str, gradient: Tensor, shape: Sequence[int], dtype: torch.dtype, *_batch: Any
) -> Tensor:
    ids = gradient.new_empty(0, dtype=torch.int64)
    return _coalesced(ids, gradient.new_empty((0, shape[1]), dtype=dtype), shape)


sparse_gradient_op = define(
    f"sparse_gradient(str layout, Tensor gradient, SymInt[] shape, ScalarType dtype, {_BATCH})"
    " -> Tensor",
    _sparse_gradient,
    _fake_sparse_gradient,
)


def _sample_weight_gradient(layout: str, gradient: Tensor, weight: Tensor, *batch: Any) -> Tensor:
    return _kernels.sample_weight_gradient(find_layout(layout), weight, Batch(*batch), gradient)


sample_weight_gradient_op = define(
    f"sample_weight_gradient(str layout, Tensor gradient, Tensor weight, {_BATCH}) -> Tensor",
    _sample_weight_gradient,
    lambda _layout, _gradient, weight, ids, *_: weight.new_empty(ids.shape, dtype=torch.float32),
)


def _anchor_gradient(gradient: Tensor) -> Tensor:
    return gradient.new_zeros(1, dtype=torch.float32)


@outside_graphs
def _enqueue(
    layout: str, gradient: Tensor, token: Tensor, *batch: Any, is_borrowed: bool = True
) -> Tensor:
    if (queue := Queue.find(int(token))) is not None:
        queue.add(Entry(find_layout(layout), Batch(*batch), gradient.detach()), is_borrowed)
    return _anchor_gradient(gradient)


# Its result is used, so a compiler cannot drop a call; and `call` differs, so it cannot merge two.
enqueue_op = define(
    f"enqueue(str layout, Tensor gradient, Tensor token, int call, {_BATCH}) -> Tensor",
    lambda layout, gradient, token, _call, *batch: _enqueue(layout, gradient, token, *batch),
    lambda _layout, gradient, *_: _anchor_gradient(gradient),
)


def _closed_offsets(layout: str, offsets: Tensor, end: int | None) -> Tensor:
    if not offsets.is_cpu:
        # Without waiting: the kernel reports a negative offset.
        offsets = torch.cat([-offsets[:1].abs(), offsets[1:]])
    elif any(first := (offsets if offsets.numel() < 64 else offsets[:1]).tolist()[:1]):
        raise ArgumentError(f"{find_layout(layout).label}: offsets[0] is {first[0]}, but must be 0")
    return offsets if end is None else torch.constant_pad_nd(offsets, (0, 1), end)


closed_offsets_op = define(
    "closed_offsets(str layout, Tensor offsets, SymInt? end) -> Tensor",
    lambda *arguments: _closed_offsets(*arguments).clone(memory_format=torch.contiguous_format),
    lambda _layout, offsets, end: offsets.new_empty(offsets.numel() + (0 if end is None else 1)),
)


def closed_offsets(layout: str, offsets: Tensor, end: int | None) -> Tensor:
    """Torch's offsets, which must start at 0, followed by `end` if they lack it."""
    result: Tensor = (closed_offsets_op if is_traced() else _closed_offsets)(layout, offsets, end)
    return result


def _shard_ids(layout: str, ids: Tensor, offsets: Tensor, first_row: int) -> Tensor:
    found = find_layout(layout)
    # A plan also sorts, so the CPU makes one only where it may have something to report.
    is_clear = ids.is_cpu and ids.dtype in (torch.int32, torch.int64)
    if is_clear and ids.numel():
        least, most = map(int, ids.aminmax())
        is_clear = least >= 0 and most < found.tables[0].rows
    if not is_clear:
        _kernels.validate(found, Batch(ids, offsets))
    return ids.long().contiguous() - first_row


# Checks ids against a whole table, and counts them from a shard's first row. The shard's lookup
# skips the other shards' ids, so it could not tell a bad one.
shard_ids_op = define(
    "shard_ids(str layout, Tensor ids, Tensor offsets, int first_row) -> Tensor",
    _shard_ids,
    lambda _layout, ids, *_: ids.new_empty(ids.shape, dtype=torch.int64),
)


def _renorm(layout: str, weight: Tensor, max_norm: float, norm_type: float, *fields: Any) -> None:
    # A trial lookup meets any bad input before a row has changed.
    found, batch = find_layout(layout), Batch(*fields)
    _kernels.forward(found, weight, batch, weight.dtype)
    _kernels.bind(found, weight.device, weight.dtype).check()
    ids = batch.ids[: int(batch.offsets[-1])].contiguous()
    torch.embedding_renorm_(weight, ids, max_norm, norm_type)


renorm_op = define(
    f"renorm_(str layout, Tensor(a!) weight, float max_norm, float norm_type, {_BATCH}) -> ()",
    _renorm,
    lambda *_: None,
)


def renorm(layout: str, weight: Tensor, batch: Batch, max_norm: float, norm_type: float) -> None:
    """Scales down, in place, the batch's rows of a single table whose norm is past `max_norm`."""
    with torch.no_grad():
        (renorm_op if is_traced() else _renorm)(layout, weight, max_norm, norm_type, *batch)


def _differentiable(op: Any, function: Any, real: Callable[..., Any]) -> Callable[..., Any]:
    """Registers the derivative, and returns the call that a backward pass should make."""

    def call(*arguments: Any) -> Any:
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            return function.apply(*arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return op(*arguments)

    def call_from_backward(layout: str, gradient: Tensor, *more: Any) -> Any:
        # A batch of gradients, as for a Jacobian, has no storage.
        is_direct = not _needs_dispatcher(gradient, gradient, gradient, None)
        if torch.is_grad_enabled() or not (is_direct and torch._C._has_storage(gradient)):
            return call(layout, gradient, *more)
        return real(layout, gradient, *more)

    _library.impl(op, call, "Autograd")
    return call_from_backward


def _frequencies(batch: Batch, rows: int) -> Tensor:
    """How often each row is looked up, or 1 if it is not."""
    is_read = torch.arange(batch.ids.numel(), device=batch.ids.device) < batch.offsets[-1]
    is_read &= (batch.ids >= 0) & (batch.ids < rows)
    counts = batch.ids.new_zeros(rows, dtype=torch.int64)
    return counts.index_add(0, batch.ids.clamp(0, rows - 1), is_read.long()).clamp(min=1)


class _Lookup(torch.autograd.Function):
    """Gives a finished lookup its derivative. Each argument costs time, so most go in a tuple."""

    @staticmethod
    def forward(ctx: Any, _weight: Any, _anchor: Any, _sample_weights: Any, rest: Any) -> Any:
        # `found` is kept alive until backward.
        (output, winners), weight, layout, found, form, token, batch = rest
        ctx.set_materialize_grads(False)
        ctx.details = (layout, found, weight.shape, weight.dtype, form, token, batch[4:])
        ctx.save_for_backward(
            weight if ctx.needs_input_grad[2] else None,
            *batch[:3],
            winners if found.has_max else None,
        )
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        of_weight = of_anchor = of_sample_weights = None
        if gradient is None:
            return None, None, None, None
        layout, _, shape, dtype, form, token, sizes = ctx.details
        weight, *tensors = ctx.saved_tensors
        batch = Batch(*tensors, *sizes)
        if batch.sample_weights is not None and ctx.needs_input_grad[2]:
            of_sample_weights = _call_sample_weight_gradient(layout, gradient, weight, *batch)
            of_sample_weights = of_sample_weights.to(batch.sample_weights.dtype)
        if token is not None and ctx.needs_input_grad[1]:
            if type(gradient) is Tensor and not gradient.is_meta:
                of_anchor = _enqueue(layout, gradient, token, *batch, is_borrowed=False)
            else:
                of_anchor = enqueue_op(layout, gradient, token, next(_calls), *batch)
        elif ctx.needs_input_grad[0]:
            if ctx.needs_input_grad[1]:
                of_anchor = _anchor_gradient(gradient)
            if form == "by_frequency" and shape[0]:
                # In float32, since a sum may overflow where its mean does not.
                sums = _call_dense_gradient(layout, gradient, shape, torch.float32, *batch)
                of_weight = sums.div_(_frequencies(batch, shape[0])[:, None]).to(dtype)
            else:
                call = _call_sparse_gradient if form == "sparse" else _call_dense_gradient
                of_weight = call(layout, gradient, shape, dtype, *batch)
        return of_weight, of_anchor, of_sample_weights, None


def _differentiable_lookup(*arguments: Any) -> tuple[Tensor, Tensor]:
    with torch._C._AutoDispatchBelowAutograd():
        output, winners = lookup_op(*arguments)
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
        layout, weight, _, form, anchor, token, *batch = arguments
        rest = ((output, winners), weight, layout, find_layout(layout), form, token, batch)
        output = _Lookup.apply(weight, anchor, batch[2], rest)
    return output, winners


_library.impl("lookup", _differentiable_lookup, "Autograd")

# Function.apply adds only what torch.func needs, at several microseconds a call.
_apply_lookup = super(torch.autograd.Function, _Lookup).apply


def _no_derivative(layout: str) -> NotImplementedError:
    return NotImplementedError(f"{find_layout(layout).label}: pooling has no double backward")


class _DenseGradient(torch.autograd.Function):
    """Without pooling it is the lookup's transpose, so a lookup is its derivative."""

    op = dense_gradient_op

    @classmethod
    def forward(cls, ctx: Any, layout: str, gradient: Tensor, *arguments: Any) -> Any:
        _, _, *batch = arguments
        ctx.details = (layout, find_layout(layout), gradient.dtype, batch[4:])
        ctx.save_for_backward(*batch[:4])
        with torch._C._AutoDispatchBelowAutograd():
            return cls.op(layout, gradient, *arguments)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        layout, found, dtype, sizes = ctx.details
        if not found.unpooled:
            raise _no_derivative(layout)
        rows = gradient.to_dense().flatten().clone()
        for table, start in zip(found.tables, found.offsets, strict=False):
            if table.frozen:
                rows.narrow(0, start, table.rows * table.width).zero_()
            elif table.padding_id is not None:
                rows.narrow(0, start + table.padding_id * table.width, table.width).zero_()
        return None, lookup(layout, rows, Batch(*ctx.saved_tensors, *sizes), dtype), *[None] * 8


class _SparseGradient(_DenseGradient):
    op = sparse_gradient_op


class _SampleWeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layout: str, *arguments: Any) -> Any:
        ctx.details = (layout, find_layout(layout))
        with torch._C._AutoDispatchBelowAutograd():
            return sample_weight_gradient_op(layout, *arguments)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise _no_derivative(ctx.details[0])


_call_dense_gradient = _differentiable(dense_gradient_op, _DenseGradient, _dense_gradient)
_call_sparse_gradient = _differentiable(sparse_gradient_op, _SparseGradient, _sparse_gradient)
_call_sample_weight_gradient = _differentiable(
    sample_weight_gradient_op, _SampleWeightGradient, _sample_weight_gradient
)


def _needs_dispatcher(weight: Tensor, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> bool:
    """A trip through it costs more than a small kernel, so plain eager calls go round it."""
    return (
        is_traced()
        or not {type(weight), type(ids), type(offsets), type(weights)} <= _PLAIN_OR_NONE
        or weight.is_meta
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.autograd.profiler._is_profiler_enabled
    )


def lookup(
    layout: str,
    weight: Tensor,
    batch: Batch,
    dtype: torch.dtype,
    anchor: Tensor | None = None,
    token: Tensor | None = None,
    form: Form = "dense",
) -> Tensor:
    output: Tensor
    if _needs_dispatcher(weight, *batch[:3]):
        weight = weight if token is None else weight.detach()
        output = lookup_op(layout, weight, dtype, form, anchor, token, *batch)[0]
        return output
    found = find_layout(layout)
    results = _kernels.forward(found, weight, batch, dtype)
    if torch.is_grad_enabled() and (
        weight.requires_grad or torch._C._any_requires_grad(anchor, batch[2])
    ):
        rest = (results, weight, layout, found, form, token, batch)
        output = _apply_lookup(weight if token is None else None, anchor, batch[2], rest)
        return output
    return results[0]
