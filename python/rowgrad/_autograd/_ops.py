"""The torch operators, which take CPU, CUDA and ROCm tensors. _lookup.py has their derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _core, _torch_private
from .._devices import readable
from .._errors import ArgumentError
from .._gradient import _backward
from .._gradient._owner import Owner, owner_of
from .._gradient._queue import Entry
from .._kernels import INDEX_DTYPES, Batch, Tables, shared_tables
from .._layout import Layout, find_layout

library: Any = torch.library.Library("rowgrad", "DEF")  # type: ignore[no-untyped-call]
_BATCH = (
    "Tensor ids, Tensor offsets, Tensor? sample_weights, Tensor? winners, SymInt[]? sizes, "
    "SymInt[]? starts"
)


def define(
    schema: str, real: Callable[..., Any], fake: Callable[..., Any], is_capturable: bool = True
) -> Any:
    """Registers an operator with its real kernel and its fake one, which only gives shapes.

    It is not capturable in a CUDA graph if it waits, or if its Python must run every time.
    """
    tags = [torch.Tag.pt2_compliant_tag, *([] if is_capturable else [torch.Tag.cudagraph_unsafe])]
    name = library.define(schema, tags=tags)
    library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"rowgrad::{name}", fake, lib=library)
    return getattr(torch.ops.rowgrad, name).default


def is_traced() -> bool:
    """Whether something is watching the operators, so that tensors may hold no data."""
    return torch.compiler.is_compiling() or _torch_private.count_dispatch_modes() > 0


def tables_for(spelling: str, weight: Tensor) -> Tables:
    owner = owner_of(weight)
    return (
        owner.tables
        if owner is not None and owner.layout.spelling == spelling
        else shared_tables(spelling)
    )


def _lookup(
    spelling: str,
    weight: Tensor,
    dtype: torch.dtype,
    form: str,
    _anchor: Any,
    _token: Any,
    *batch: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    if (owner := owner_of(weight)) is not None:
        _backward.note_lookup(owner)
    trains = form != "none"
    output, winners, faulted = tables_for(spelling, weight).forward(
        weight, Batch(*batch), dtype, trains
    )
    return (
        output,
        output.new_empty(0, dtype=torch.int32) if winners is None else winners,
        output.new_empty(0, dtype=torch.bool) if faulted is None else faulted,
    )


def _symbolic_output_shape(layout: Layout, batch: Batch) -> tuple[int, ...]:
    """Works the shape out in Python, since the binding cannot take a compiler's symbolic sizes."""
    if layout.unpooled:
        return batch.ids.numel(), layout.output_width
    if batch.sizes is None:
        return (batch.offsets.numel() - 1) // len(layout.features), layout.output_width
    pairs = zip(batch.sizes, layout.feature_widths, strict=True)
    return (sum(size * width for size, width in pairs),)


def _fake_lookup(
    spelling: str,
    weight: Tensor,
    dtype: torch.dtype,
    form: str,
    _anchor: Any,
    _token: Any,
    *batch: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    layout = find_layout(spelling)
    for tensor in batch[:3]:
        # A real weight with ids on the meta device comes here too.
        if tensor is not None and tensor.device != weight.device and not weight.is_meta:
            raise ArgumentError(
                f"{layout.label}: an input is on {tensor.device}, but the table on {weight.device}"
            )
    shape = _symbolic_output_shape(layout, Batch(*batch))
    has_flag = form != "none" and weight.device.type == "cuda"
    return (
        weight.new_empty(shape, dtype=dtype),
        weight.new_empty(shape if layout.has_max else 0, dtype=torch.int32),
        weight.new_empty(() if has_flag else 0, dtype=torch.bool),
    )


# Gives the three results of Tables.forward, with an empty tensor in place of each None.
# `form` is that of the weight's gradient, or "none" if no backward pass will follow. With an
# Owner's token, the gradient goes there. The anchor, a module's gradient_norm, gets a gradient of
# zero. `winners` is a result here, so the argument is None.
lookup_op = define(
    "lookup(str layout, Tensor weight, ScalarType dtype, str form, Tensor? anchor, Tensor? token, "
    f"{_BATCH}) -> (Tensor, Tensor, Tensor)",
    _lookup,
    _fake_lookup,
)


def _reduce(
    spelling: str, dtype: torch.dtype, batch: Sequence[Any], gradient: Tensor
) -> _core.Reduction:
    return shared_tables(spelling).reduce(dtype, [Batch(*batch)], [readable(gradient)])


def dense_gradient(
    spelling: str, gradient: Tensor, shape: Sequence[int], dtype: torch.dtype, *batch: Any
) -> Tensor:
    return _reduce(spelling, dtype, batch, gradient).dense_gradient(shape)


dense_gradient_op = define(
    f"dense_gradient(str layout, Tensor gradient, SymInt[] shape, ScalarType dtype, {_BATCH})"
    " -> Tensor",
    dense_gradient,
    lambda _spelling, gradient, shape, dtype, *_batch: gradient.new_empty(shape, dtype=dtype),
)


def coalesced(indices: Tensor, values: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, [*shape], device=values.device, check_invariants=False, is_coalesced=True
    )


def sparse_gradient(
    spelling: str, gradient: Tensor, shape: Sequence[int], dtype: torch.dtype, *batch: Any
) -> Tensor:
    return sparse_gradient_of(_reduce(spelling, dtype, batch, gradient), shape, dtype)


def sparse_gradient_of(
    reduction: _core.Reduction, shape: Sequence[int], dtype: torch.dtype
) -> Tensor:
    return coalesced(*reduction.sparse_parts(dtype), shape)


def _fake_sparse_gradient(
    _spelling: str, gradient: Tensor, shape: Sequence[int], dtype: torch.dtype, *_batch: Any
) -> Tensor:
    ids = gradient.new_empty((1, 0), dtype=torch.int64)
    return coalesced(ids, gradient.new_empty((0, shape[1]), dtype=dtype), shape)


sparse_gradient_op = define(
    f"sparse_gradient(str layout, Tensor gradient, SymInt[] shape, ScalarType dtype, {_BATCH})"
    " -> Tensor",
    sparse_gradient,
    _fake_sparse_gradient,
    is_capturable=False,
)


def sample_weight_gradient(spelling: str, gradient: Tensor, weight: Tensor, *batch: Any) -> Tensor:
    kernels = shared_tables(spelling).kernels(weight, weight.dtype)
    return kernels.sample_weight_gradient(weight, Batch(*batch), readable(gradient))


sample_weight_gradient_op = define(
    f"sample_weight_gradient(str layout, Tensor gradient, Tensor weight, {_BATCH}) -> Tensor",
    sample_weight_gradient,
    lambda _spelling, _gradient, weight, ids, *_: weight.new_empty(ids.shape, dtype=torch.float32),
)


def anchor_gradient(gradient: Tensor) -> Tensor:
    return gradient.new_zeros(1, dtype=torch.float32)


@_torch_private.outside_graphs
def _enqueue(
    gradient: Tensor, token: Tensor, _call: int, faulted: Tensor | None, *batch: Any
) -> Tensor:
    if _torch_private.current_pass() >= 0 and (owner := Owner.behind(token)) is not None:
        _backward.receive_from_graph(owner, Entry(Batch(*batch), readable(gradient), faulted))
    return anchor_gradient(gradient)


# Its result is used, so a compiler cannot drop a call; and `call` differs, so it cannot merge two.
enqueue_op = define(
    f"enqueue(Tensor gradient, Tensor token, int call, Tensor? faulted, {_BATCH}) -> Tensor",
    _enqueue,
    lambda gradient, *_: anchor_gradient(gradient),
    is_capturable=False,
)


def _closed_offsets(spelling: str, offsets: Tensor, end: int | None) -> Tensor:
    if offsets.is_cpu:
        return find_layout(spelling).native.closed_offsets(offsets, end)
    # A GPU must not be waited for, so a wrong first offset is made negative for the kernel to find.
    offsets = torch.cat([-offsets[:1].abs(), offsets[1:]])
    return offsets if end is None else torch.constant_pad_nd(offsets, (0, 1), end)


closed_offsets_op = define(
    "closed_offsets(str layout, Tensor offsets, SymInt? end) -> Tensor",
    lambda *arguments: _closed_offsets(*arguments).clone(memory_format=torch.contiguous_format),
    lambda _spelling, offsets, end: offsets.new_empty(offsets.numel() + (0 if end is None else 1)),
)


def closed_offsets(spelling: str, offsets: Tensor, end: int | None) -> Tensor:
    """Checks that torch's offsets start at 0, and appends `end` to them if it is given."""
    result: Tensor = (closed_offsets_op if is_traced() else _closed_offsets)(spelling, offsets, end)
    return result


def _shard_ids(spelling: str, ids: Tensor, offsets: Tensor, first_row: int) -> Tensor:
    tables = shared_tables(spelling)
    # A plan also sorts, so the CPU makes one only where it may have something to report.
    is_valid = ids.is_cpu and ids.dtype in INDEX_DTYPES
    if is_valid and ids.numel():
        least, most = map(int, ids.aminmax())
        is_valid = least >= 0 and most < tables.layout.tables[0].rows
    if not is_valid:
        tables.validate(Batch(ids, offsets))
    return ids.long().contiguous() - first_row


# Checks ids against a whole table, and counts them from a shard's first row. The shard's lookup
# skips the other shards' ids, so it could not tell a bad one.
shard_ids_op = define(
    "shard_ids(str layout, Tensor ids, Tensor offsets, int first_row) -> Tensor",
    _shard_ids,
    lambda _spelling, ids, *_: ids.new_empty(ids.shape, dtype=torch.int64),
)


def _renorm(spelling: str, weight: Tensor, max_norm: float, norm_type: float, *fields: Any) -> None:
    # A trial lookup meets any bad input before a row has changed.
    tables, batch = shared_tables(spelling), Batch(*fields)
    tables.forward(weight, batch, weight.dtype, True)
    tables.flush()
    ids = batch.ids[: int(batch.offsets[-1])].contiguous()
    torch.embedding_renorm_(weight, ids, max_norm, norm_type)


renorm_op = define(
    f"renorm_(str layout, Tensor(a!) weight, float max_norm, float norm_type, {_BATCH}) -> ()",
    _renorm,
    lambda *_: None,
    is_capturable=False,
)


def renorm(spelling: str, weight: Tensor, batch: Batch, max_norm: float, norm_type: float) -> None:
    """Scales down, in place, the batch's rows of a single table whose norm is past `max_norm`."""
    with torch.no_grad():
        (renorm_op if is_traced() else _renorm)(spelling, weight, max_norm, norm_type, *batch)
