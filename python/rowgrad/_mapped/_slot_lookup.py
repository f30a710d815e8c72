"""The lookup of a module that has keyed or cached tables: keys to slots, and then the usual one."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _torch_private
from .._autograd import _lookup
from .._autograd._lookup import _Lookup
from .._distributed import has_ddp_hook, is_in_ddp_forward, refuse_replicas
from .._errors import ArgumentError
from .._gradient import _backward
from .._gradient._owner import Owner, owner_of
from .._kernels import Batch
from .._layout import Layout
from .._optim._other_optimizers import refuse_other_steps
from .._parameters import renew_accumulator, values_of
from .._plain.checks import is_for_onnx
from ._in_use import Call
from ._recomputation import Checkpoints
from ._slots import Slots

if TYPE_CHECKING:
    from ..nn._flat_tables import FlatTables


def _refuse(layout: Layout, what: str) -> ArgumentError:
    return ArgumentError(f"{layout.label}: keyed and cached tables cannot {what}")


def refuse_export(layout: Layout) -> ArgumentError:
    return _refuse(layout, "be traced or exported; do that to rowgrad.nn.to_torch(model)")


@_torch_private.outside_graphs
def look_up_keys_outside_graphs(
    module: "FlatTables", batch: Batch, dtype: torch.dtype | None
) -> Tensor:
    """Looks a batch of keys up. torch.compile quotes this name when asked for a full graph."""
    if not _torch_private.is_watched():
        return _look_up(module, batch, dtype)
    if _torch_private.is_recorded() or is_for_onnx():
        raise refuse_export(module._layout)
    if _torch_private.is_transformed():
        raise _refuse(module._layout, "run under torch.func's transforms")
    # A selective checkpoint expects the same operators in its second pass.
    with _torch_private.without_dispatch_modes():
        return _look_up(module, batch, dtype)


def _look_up(module: "FlatTables", batch: Batch, dtype: torch.dtype | None) -> Tensor:
    slots = module._slots
    assert slots is not None
    weight = _own_weight(module)
    dtype = weight.dtype if dtype is None else dtype
    if weight.is_meta:
        return _lookup.lookup(module._layout.spelling, weight, batch, dtype)
    if _lookup.needs_dispatcher(*batch[:3]):
        batch = Batch._make([*(_plain(slots.layout, each) for each in batch[:3]), *batch[3:]])
    owner, weights = module._owner, batch.sample_weights
    has_graph = torch.is_grad_enabled() and (
        weight.requires_grad or (weights is not None and _torch_private.any_requires_grad(weights))
    )
    with owner.lock:  # or another thread could evict a row before it has been read
        if slots.has_old_accumulator and not slots.in_use.has_graphs():
            renew_accumulator(slots.layout.label, weight)
            slots.has_old_accumulator = False
        call = _call_for(module, slots, weight, batch, has_graph)
        batch = Batch(call.slots, *batch[1:])
        module._see_slots(batch)
        for start, width in slots.layout.rows_of_unknown_keys:  # an initializer may have filled it
            values_of(weight)[start : start + width].zero_()
        _backward.note_lookup(owner)
        results = owner.tables.forward(weight, batch, dtype, has_graph)
        if not has_graph:
            return results[0]
        norm = owner.norm if weight.requires_grad else None
        if norm is not None and not norm.requires_grad:
            norm.requires_grad_()
        rest = (call, (results, owner.layout.spelling, "dense", owner, None, batch))
        output: Tensor = _apply(weight, norm, weights, rest)
        return output


def _own_weight(module: "FlatTables") -> Tensor:
    weight = module._parameters.get("weight")
    if isinstance(weight, torch.nn.Parameter) and owner_of(weight) is None:
        module._owner_of_substitute(weight)  # a loader may have put it there
    if weight is None or module._is_sharded or owner_of(weight) is not module._owner:
        raise _refuse(
            module._layout,
            "use a substitute for their weight, as in functional_call or a parametrization, since "
            "a lookup writes rows there",
        )
    return weight


def _plain(layout: Layout, tensor: Tensor | None) -> Tensor | None:
    if tensor is None or not _lookup.needs_dispatcher(tensor):
        return tensor
    if type(tensor := _torch_private.arrived(tensor)) is not Tensor:
        raise _refuse(layout, f"take a {type(tensor).__name__}; give them plain tensors")
    return tensor


def _call_for(
    module: "FlatTables", slots: Slots, weight: Tensor, batch: Batch, has_graph: bool
) -> Call:
    """Maps the batch's keys to slots, or finds the slots that a checkpoint's first run got."""
    checkpoints = Checkpoints() if Checkpoints.are_possible() else None
    call = None if checkpoints is None else checkpoints.replay(slots, batch)
    will_reenter = (
        checkpoints is not None
        and checkpoints.will_reenter()
        and not torch.is_inference_mode_enabled()
    )
    if call is None:
        has_gradient = weight.requires_grad and (has_graph or will_reenter)
        trains = has_gradient and (module.training or not slots.layout.keyed)
        if trains and slots.layout.keyed and _torch_private.current_pass() >= 0:
            raise _refuse(
                slots.layout,
                "insert keys during a backward pass; recompute with torch.utils.checkpoint",
            )
        if has_gradient or slots.layout.has_cached:
            _require_one_process(slots, weight)
        is_kept = has_graph or (checkpoints is not None and checkpoints.will_recompute())
        if slots.homes is not None:
            slots.homes.before_lookup(batch.ids)
        call = slots.map_keys(batch, trains, is_kept)
        if slots.homes is not None:
            slots.homes.after_lookup()
        call.is_presumed = trains and not has_graph and bool(slots.layout.keyed)
    elif call.is_presumed and not (torch.is_grad_enabled() or will_reenter):
        raise ArgumentError(
            f"{slots.layout.label}: a lookup under no_grad has inserted and counted its keys, "
            "since a reentrant checkpoint hides no_grad; pass use_reentrant=False, or make that "
            "lookup in eval()"
        )
    _require_era(slots, call)
    if checkpoints is not None:
        checkpoints.record(slots, call)
    return call


def _require_one_process(slots: Slots, weight: Tensor) -> None:
    owner = slots.owner
    if is_in_ddp_forward(weight) or (not owner.is_stepped() and has_ddp_hook(weight)):
        raise refuse_replicas(slots.layout.label)
    if slots.map.is_cpu and slots.map.is_shared():  # type: ignore[no-untyped-call]
        raise _refuse(
            slots.layout,
            "train in shared memory, where processes would race for slots; train a deepcopy",
        )


def _require_era(slots: Slots, call: Call) -> None:
    if call.era is not slots.era:
        raise ArgumentError(
            f"{slots.layout.label}: the tables have been loaded or reset since this lookup; look "
            "the keys up again"
        )


class _SlotLookup(torch.autograd.Function):
    """A _Lookup whose node keeps its rows in use, and follows the tables when they grow."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, anchor: Any, sample_weights: Any, rest: Any) -> Any:
        ctx.call = rest[0]
        return _Lookup.forward(ctx, weight, anchor, sample_weights, rest[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        spelling, _, dtype, form, owner, *more = ctx.details
        if _torch_private.is_pass_compiled() or torch.compiler.is_compiling():
            raise _refuse(owner.layout, "run under compiled autograd")
        call = ctx.call
        if call is not None and not _torch_private.retains_graph():
            ctx.call, call.awaits_backward = None, False
        if call is None or gradient is None:  # torch says why a graph cannot be used again
            return _Lookup.backward(ctx, gradient)
        with owner.lock:
            slots = owner.slots
            _require_era(slots, call)
            if slots.homes is not None and (weight := owner.weight()) is not None:
                slots.homes.guard.tell_autograd(weight)
            if spelling != owner.layout.spelling:
                shape = torch.Size([owner.layout.weights.size])
                ctx.details, ctx.early = (
                    (owner.layout.spelling, shape, dtype, form, owner, *more),
                    None,
                )
            accumulates: bool | None = False
            if ctx.needs_input_grad[0]:
                accumulates = _torch_private.will_accumulate(ctx.next_functions[0][0])
            if accumulates and slots.homes is not None and not owner.is_stepped():
                raise refuse_other_steps(owner.layout.label)
            if accumulates is not False:
                slots.in_use.release_finished(owner)
                if not call.trains:
                    slots.renew(call)
            if accumulates:
                slots.in_use.keep_until_step(call)
            dense, *others = _Lookup.backward(ctx, gradient)
            if dense is not None:
                dense = _for_autograd(owner, call, dense, accumulates)
            return dense, *others


_apply = _torch_private.without_wrappers(_SlotLookup)


def _for_autograd(
    owner: Owner, call: Call, dense: Tensor, accumulates: bool | None
) -> Tensor | None:
    """Returns the dense gradient if autograd must have it. Otherwise the Owner takes it.

    Autograd is avoided where possible, since it may expect the shape from before a growth.
    """
    assert owner.slots is not None
    if accumulates and not torch.is_grad_enabled() and not owner.has_users_hook():
        _backward.receive_dense(owner, dense)
        return None
    if owner.slots.has_old_accumulator:
        raise ArgumentError(
            f"{owner.layout.label}: a table has grown while a graph was alive, so autograd.grad, "
            "create_graph and hooks cannot have the weight's gradient; give it more capacity"
        )
    _backward.note_dense(owner, call)
    return dense
