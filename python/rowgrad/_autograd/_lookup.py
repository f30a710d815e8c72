"""The lookup and its derivatives.

A plain eager call goes straight to the kernels, and _Lookup then gives the finished output its
derivative. A call that a compiler, a profiler or a tensor subclass must see goes through the
operator instead. Backward hands the gradient to the weight's Owner if it can, or else builds it.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from .. import _torch_private
from .._devices import is_capturing, readable
from .._gradient import _backward
from .._gradient._grad_attributes import WatchedWeight, Weight
from .._gradient._owner import Owner, owner_of
from .._gradient._queue import Entry
from .._kernels import Batch, emptied_if, shared_tables
from .._layout import find_layout
from .._parameters import traceable
from .._plain import batched
from .._plain.checks import is_for_onnx
from . import _early_plan, _ops
from ._early_plan import EarlyPlan

# The form of the weight's gradient. The last two need a single table. "by_frequency" is dense, with
# each row divided by the number of its lookups.
Form = Literal["dense", "sparse", "by_frequency"]

_PLAIN_OR_NONE = {Tensor, torch.nn.Parameter, Weight, WatchedWeight, type(None)}
_NO_SIZES = (None, None)
_calls = itertools.count()


def lookup(
    spelling: str,
    weight: Tensor,
    batch: Batch,
    dtype: torch.dtype,
    form: Form = "dense",
    owner: Owner | None = None,
    anchor: Tensor | None = None,
) -> Tensor:
    """Looks a batch up in the tables that `spelling` describes, and returns the output in `dtype`.

    `anchor` is a module's gradient_norm. It is made an input of the lookup because
    DistributedDataParallel waits for its gradient.
    """
    output: Tensor
    is_watched = _torch_private.is_watched()
    trains = torch.is_grad_enabled() and (
        (traceable(weight) if is_watched else weight).requires_grad
        or (batch[2] is not None and _torch_private.any_requires_grad(batch[2]))
    )
    if is_watched or needs_dispatcher(weight, batch[0], batch[1], batch[2]):
        if is_for_onnx():
            return batched.look_up(find_layout(spelling), weight, batch, dtype)
        # A graph is fixed, so it is decided now where the gradient will go.
        queues = owner is not None and owner.queues() and not _torch_private.is_exporting()
        token = owner.token if owner is not None and queues else None
        arguments = (spelling, weight, dtype, form if trains else "none", anchor, token)
        output = _ops.lookup_op(*arguments, *batch)[0]
        return output
    if owner is None:
        results = shared_tables(spelling).forward(weight, batch, dtype, trains)
    else:
        _backward.note_lookup(owner)
        results = owner.tables.forward(weight, batch, dtype, trains)
    if not trains:
        return results[0]
    output = _apply_lookup(weight, anchor, batch[2], (results, spelling, form, owner, None, batch))
    return output


def needs_dispatcher(first: Tensor, *more: Tensor | None) -> bool:
    """Whether a tensor is a subclass or has no data, and so needs torch's dispatcher.

    A trip through the dispatcher costs more than a small kernel, so other calls avoid it.
    """
    return not _PLAIN_OR_NONE.issuperset(map(type, (first, *more))) or first.is_meta


def _is_eager(*tensors: Tensor | None) -> bool:
    """Whether nothing but a profiler is watching, so that planning may move to another stream."""
    return not (
        _ops.is_traced()
        or not _PLAIN_OR_NONE.issuperset(map(type, tensors))
        or _torch_private.is_transformed()
        or _torch_private.is_jit_tracing()
    )


def _sizes_of(batch: Sequence[Any]) -> tuple[Any, Any]:
    """Copies a batch's sizes and starts, since a caller may change its lists before backward."""
    return tuple(batch[4]), None if batch[5] is None else tuple(batch[5])


class _Lookup(torch.autograd.Function):
    """Gives a finished lookup its derivative. Each argument costs time, so most go in a tuple."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, _anchor: Any, _sample_weights: Any, rest: Any) -> Any:
        (output, winners, faulted), spelling, form, owner, token, batch = rest
        ctx.set_materialize_grads(False)
        sizes = _NO_SIZES if batch[4] is None else _sizes_of(batch)
        ctx.details = (spelling, weight.shape, weight.dtype, form, owner, token, sizes, faulted)
        ctx.save_for_backward(weight if ctx.needs_input_grad[2] else None, *batch[:3], winners)
        if owner is not None:
            _backward.expect(owner, ctx)
        if faulted is not None:  # on a GPU
            ctx.early = None
            wants_plan = ctx.needs_input_grad[0] and _is_eager(weight, *batch[:3])
            if wants_plan and _early_plan.may_start(batch[0]):
                tables = _ops.tables_for(spelling, weight) if owner is None else owner.tables
                planned = Batch(batch[0], batch[1], batch[2], winners, *sizes)
                ctx.early = _early_plan.start(tables, weight, planned, faulted)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        of_weight = of_anchor = of_sample_weights = None
        if gradient is None:
            return None, None, None, None
        spelling, shape, dtype, form, owner, token, sizes, faulted = ctx.details
        weight, ids, offsets, sample_weights, winners = ctx.saved_tensors
        early = None
        if faulted is not None and (early := _take_early_plan(ctx, gradient)) is None:
            # A GPU does not stop at bad data. If it met some, the batch is emptied here, so that
            # it trains nothing and is not reported twice.
            offsets = emptied_if(faulted, offsets)
        batch = early.batch if early else Batch(ids, offsets, sample_weights, winners, *sizes)
        needs = ctx.needs_input_grad

        if sample_weights is not None and needs[2]:
            of_sample_weights = _sample_weight_gradient(spelling, gradient, weight, *batch)
            of_sample_weights = of_sample_weights.to(sample_weights.dtype)
        if not needs[0]:
            return None, None, of_sample_weights, None

        is_compiling = torch.compiler.is_compiling()
        if is_compiling and owner is not None and owner.queues():
            token = owner.token  # compiled autograd is tracing this
        is_real = type(gradient) is Tensor and not (is_compiling or gradient.is_meta)
        if token is not None and not is_real:
            of_anchor = _ops.enqueue_op(gradient, token, next(_calls), faulted, *batch)
        elif owner is not None and _backward.takes_gradient(owner, ctx):
            if is_real:
                _backward.receive(owner, Entry(batch, readable(gradient), faulted, early), ctx)
            else:  # the dispatcher unwraps a subclass, such as the result of a collective
                _ops.enqueue_op(gradient, owner.token, next(_calls), faulted, *batch)
        else:
            of_weight = weight_gradient(spelling, gradient, shape, dtype, form, batch, early)
            of_anchor = _ops.anchor_gradient(gradient) if needs[1] else None
        return of_weight, of_anchor if needs[1] else None, of_sample_weights, None


def _take_early_plan(ctx: Any, gradient: Tensor) -> EarlyPlan | None:
    """Takes the early plan off the node, which a caller may keep, and returns it if it serves."""
    if torch.compiler.is_compiling() or ctx.early is None:
        return None
    early: EarlyPlan = ctx.early
    ctx.early = None
    is_plain = _is_eager(gradient) and _torch_private.has_storage(gradient)
    # A graph must read the caller's ids at each replay, and not the copy.
    if not is_plain or torch.is_grad_enabled() or is_capturing():
        return None
    return early if torch.cuda.current_stream(gradient.device) == early.lookup_stream else None


def weight_gradient(
    spelling: str,
    gradient: Tensor,
    shape: torch.Size,
    dtype: torch.dtype,
    form: Form,
    batch: Batch,
    early: EarlyPlan | None,
) -> Tensor:
    """Builds the weight's gradient for autograd, in the given form."""
    result: Tensor
    divides = form == "by_frequency" and shape[0] != 0
    # A sum that will be divided stays in float32, since it may overflow where its mean does not.
    summed = torch.float32 if divides else dtype
    if early is None or (reduction := early.finish(summed, readable(gradient))) is None:
        call = _sparse_gradient if form == "sparse" else _dense_gradient
        result = call(spelling, gradient, shape, summed, *batch)
    elif form == "sparse":
        result = _ops.sparse_gradient_of(reduction, shape, summed)
    else:
        result = reduction.dense_gradient(shape)
    return result.div_(_frequencies(batch, shape[0])[:, None]).to(dtype) if divides else result


def _frequencies(batch: Batch, rows: int) -> Tensor:
    """How often each row is looked up, or 1 if it is not."""
    is_read = torch.arange(batch.ids.numel(), device=batch.ids.device) < batch.offsets[-1]
    is_read &= (batch.ids >= 0) & (batch.ids < rows)
    counts = batch.ids.new_zeros(rows, dtype=torch.int64)
    return counts.index_add(0, batch.ids.clamp(0, rows - 1), is_read.long()).clamp(min=1)


def _differentiable_lookup(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    with _torch_private.below_autograd():
        output, winners, faulted = _ops.lookup_op(*arguments)
    if torch.is_grad_enabled() and _torch_private.any_requires_grad(*arguments):
        spelling, weight, _, form, anchor, token, *batch = arguments
        has_max, has_flag = find_layout(spelling).has_max, faulted.dim() == 0
        results = (output, winners if has_max else None, faulted if has_flag else None)
        owner = None if token is None else owner_of(weight)
        output = _Lookup.apply(
            weight, anchor, batch[2], (results, spelling, form, owner, token, batch)
        )
    return output, winners, faulted


_ops.library.impl("lookup", _differentiable_lookup, "Autograd")


_apply_lookup = _torch_private.without_wrappers(_Lookup)


def _no_derivative(spelling: str) -> NotImplementedError:
    return NotImplementedError(f"{find_layout(spelling).label}: pooling has no double backward")


class _DenseGradient(torch.autograd.Function):
    """The double backward. Without pooling, the gradient's own derivative is a lookup again."""

    op = _ops.dense_gradient_op

    @classmethod
    def forward(cls, ctx: Any, spelling: str, gradient: Tensor, *arguments: Any) -> Any:
        _, _, *batch = arguments
        ctx.details = (spelling, gradient.dtype, batch[4:])
        ctx.save_for_backward(*batch[:4])
        with _torch_private.below_autograd():
            return cls.op(spelling, gradient, *arguments)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        spelling, dtype, sizes = ctx.details
        layout = find_layout(spelling)
        batch = Batch(*ctx.saved_tensors, *sizes)
        if not (layout.unpooled or all(layout.is_sequence)) or batch.sample_weights is not None:
            raise _no_derivative(spelling)
        rows = gradient.to_dense().flatten().clone()
        for index, table in enumerate(layout.tables):
            layout.weights.view(rows, index)[: table.untrained_rows].zero_()
            if table.padding_id is not None:
                layout.weights.view(rows, index)[table.padding_id].zero_()
        return None, lookup(spelling, rows, batch, dtype), *[None] * 8


class _SparseGradient(_DenseGradient):
    op = _ops.sparse_gradient_op


class _SampleWeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spelling: str, *arguments: Any) -> Any:
        ctx.spelling = spelling
        with _torch_private.below_autograd():
            return _ops.sample_weight_gradient_op(spelling, *arguments)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise _no_derivative(ctx.spelling)


def _differentiable(op: Any, function: Any, real: Callable[..., Any]) -> Callable[..., Any]:
    """Registers the derivative, and returns the call that a backward pass should make."""

    def call(*arguments: Any) -> Any:
        if torch.is_grad_enabled() and _torch_private.any_requires_grad(*arguments):
            return function.apply(*arguments)
        with _torch_private.below_autograd():
            return op(*arguments)

    def call_from_backward(spelling: str, gradient: Tensor, *more: Any) -> Any:
        is_direct = not (_torch_private.is_watched() or needs_dispatcher(gradient))
        if torch.is_grad_enabled() or not (is_direct and _torch_private.has_storage(gradient)):
            return call(spelling, gradient, *more)
        return real(spelling, gradient, *more)

    _ops.library.impl(op, call, "Autograd")
    return call_from_backward


_dense_gradient = _differentiable(_ops.dense_gradient_op, _DenseGradient, _ops.dense_gradient)
_sparse_gradient = _differentiable(_ops.sparse_gradient_op, _SparseGradient, _ops.sparse_gradient)
_sample_weight_gradient = _differentiable(
    _ops.sample_weight_gradient_op, _SampleWeightGradient, _ops.sample_weight_gradient
)
