"""Every private name of torch's that rowgrad uses, each with its reason.

A test resolves them one by one, so a release of torch that drops one fails by its name.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling
from torch.nested._internal.nested_tensor import NestedTensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _find_tensors
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _foreach_utils, _python_dispatch, _pytree
from torch.utils.checkpoint import _CheckpointFrame

from ._callers import frames_from

_Function = TypeVar("_Function", bound=Callable[..., Any])

# What our subclasses of Module and Parameter override or read, having no public counterpart.
MODULE_MEMBERS = (
    "_apply",
    "_buffers",
    "_fill_padding_idx_with_zero",
    "_grad",
    "_load_from_state_dict",
    "_modules",
    "_parameters",
    "_save_to_state_dict",
)
# Where a module keeps its forward hooks, which the one that replaces it in a copy takes over.
FORWARD_HOOKS = (
    "_forward_hooks",
    "_forward_hooks_always_called",
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)

# Operators

# The library that has torch's stable C functions among its dependencies.
LIBRARY = torch._C.__file__
# An operator's autograd kernel calls the operator again.
below_autograd = torch._C._AutoDispatchBelowAutograd
# Faster than a loop in Python, for every call.
any_requires_grad = torch._C._any_requires_grad
# A batch of gradients, as for a Jacobian, has no storage that the kernels could read.
has_storage = torch._C._has_storage
# Under these a tensor may hold no data, or something must see the operator.
count_dispatch_modes = torch._C._len_torch_dispatch_stack
is_transformed = torch._C._are_functorch_transforms_active
is_jit_tracing = torch._C._is_tracing
# Like torch's Embedding, ours returns no view: FSDP's hooks are lost if one is changed.
unsafe_view = torch.ops.aten._unsafe_view.default
# The same, without a microsecond of wrappers. torch.compile cannot trace it.
eager_unsafe_view = unsafe_view._op


def is_exporting() -> bool:
    """Whether torch.export is running.

    In 2.10, torch.compile takes the public function for true.
    """
    return torch.compiler._is_exporting_flag


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_watched() -> bool:
    """Whether a compiler, a profiler or a mode must see the operators, or they may meet no data."""
    return (
        is_dynamo_compiling()
        or torch.compiler._is_compiling_flag
        or count_dispatch_modes() > 0
        or is_transformed()
        or is_jit_tracing()
        or profiler._is_profiler_enabled
    )


def is_recorded() -> bool:
    """Whether a program is being made from the operators, or they meet no data."""
    keys = torch._C._TorchDispatchModeKey
    modes = map(torch._C._get_dispatch_mode, (keys.PROXY, keys.FAKE))
    return is_exporting() or is_jit_tracing() or any(mode is not None for mode in modes)


# Hides work that must not be recorded, such as what only a selective checkpoint's first pass does.
without_dispatch_modes: Callable[[], Any] = _python_dispatch._disable_current_modes


def outside_graphs(function: _Function) -> _Function:
    """Keeps torch.compile from tracing into it. The public decorator takes seconds to import."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined, return-value]


# The backward pass

# Tells passes apart, and is -1 outside any.
current_pass = torch._C._current_graph_task_id
# The node whose backward is running, which for a compiled graph leads to its parameters.
current_node = torch._C._current_autograd_node
# Whether the running pass leaves its graph for another.
retains_graph = torch._C._autograd._get_current_graph_task_keep_graph
# Whether the running pass is a plain backward(), and not one for chosen inputs.
is_whole_pass: Callable[[], bool] = torch.autograd._is_checkpoint_valid


def without_wrappers(function: Any) -> Callable[..., Any]:
    """An autograd.Function's `apply`. The wrappers, both ways, cost microseconds and serve only
    torch.func and other spellings of `backward`."""
    function._backward_cls.apply = function.backward
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


def at_end_of_pass(callback: Callable[[], None]) -> None:
    """A pass that fails drops the callback, and with it whatever only that kept alive."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def will_accumulate(accumulator: Any) -> bool | None:
    """Whether this pass adds to a leaf's `.grad`. None if autograd.grad wants the gradient."""
    try:
        return bool(torch._C._will_engine_execute_node(accumulator))
    except RuntimeError:
        return None


def is_pass_compiled() -> bool:
    """Under compiled autograd, the engine runs no node and no callback of its own."""
    is_loaded = "torch._dynamo.compiled_autograd" in sys.modules
    return is_loaded and torch._dynamo.compiled_autograd.in_compiled_autograd_region


def is_in_custom_forward() -> bool:
    """Whether an autograd.Function's forward is running, as a reentrant checkpoint's is."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def has_saved_tensor_hooks() -> bool:
    """Whether saved tensors are being packed, as by checkpointing or offloading."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def hooks_of(tensor: Tensor) -> list[Any]:
    """Lists a tensor's gradient hooks.

    They need a real gradient, and betray DDP's Python reducer.
    """
    before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return [*(before.values() if before else ()), *(after.values() if after else ())]


def has_hook_after(tensor: Tensor, hook: Any) -> bool:
    """Whether the hook is among those that run after the tensor's gradient is accumulated."""
    return hook in (tensor._post_accumulate_grad_hooks or {}).values()


def renew_hooks(tensor: Tensor) -> None:
    """Installs a tensor's hooks again. torch.utils.swap_tensors leaves them only listed."""
    if tensor._backward_hooks is not None:
        tensor._backward_hooks = tensor._backward_hooks
    if tensor._post_accumulate_grad_hooks is not None:
        tensor._post_accumulate_grad_hooks = tensor._post_accumulate_grad_hooks


# Memory

# A copy that shares its memory until either side is written.
lazy_clone = torch._lazy_clone
# Counts a write to each of a list of tensors. Ctrl-C could come within the public wrapper.
increment_versions = torch._C._increment_version
# Gives the address of a tensor's storage. To a lazy copy, data_ptr() would count as a write.
storage_address: Callable[[Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]


def version_of(tensor: Tensor) -> int:
    """Autograd's count of the writes to it, its views and what has been detached from them."""
    return tensor._version


def with_local_shards(sharded: Any, shards: list[Any]) -> Any:
    """Another ShardedTensor of the same layout. It exchanges nothing."""
    return sharded._init_from_local_shards_and_global_metadata(
        shards, sharded.metadata(), process_group=sharded._process_group
    )


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether it is the tensor of zeros without memory that some derivatives give."""
    return tensor._is_zerotensor()


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and values. The public methods refuse a tensor that is not coalesced."""
    return tensor._indices(), tensor._values()


sparse_indices = Tensor._indices
# Autograd drops the mark when it stores a gradient, and coalesce() would sort it again.
set_coalesced = Tensor._coalesced_


# Tensor subclasses

# Gives __torch_dispatch__ the operators, and not the Python functions above them.
no_torch_function = torch._C._disabled_torch_function_impl
# Lets a __torch_function__ call its function, in a way that torch.compile can follow.
without_torch_functions = torch._C.DisableTorchFunctionSubclass
# These walk an operator's nested arguments.
map_only = _pytree.tree_map_only
leaves_of = _pytree.tree_leaves
# The operator by which GradScaler unscales gradients and looks for overflow.
unscale = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default


def make_subclass(kind: type, data: Tensor, requires_grad: bool) -> Any:
    return Tensor._make_subclass(kind, data, requires_grad)


def make_wrapper(kind: type, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    """An instance that has a shape, a dtype and a device, but no memory."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def allow_in_foreach(kind: type[Tensor]) -> None:
    """Admits a subclass to foreach operators, or one instance would slow all the clipping down."""
    _foreach_utils._foreach_supported_types.append(kind)


def name_of(operator: Any) -> str:
    """Returns an operator's name, such as aten::mul_."""
    return str(operator._schema.name)


# Inputs and outputs by name

# Lets DDP, torch.compile and torch.export see through a container, and a saved program name it.
register_container = _pytree.register_pytree_node
register_named_tuple = _pytree._register_namedtuple
ItemKey, AttributeKey = _pytree.MappingKey, _pytree.GetAttrKey


def is_jagged(tensor: object) -> bool:
    """Asking a jagged tensor for its `layout` costs more than a small lookup."""
    return isinstance(tensor, NestedTensor)


def jagged_parts(tensor: Any) -> tuple[Tensor, Tensor]:
    """Returns the values, with no gradient, and the offsets. `values()` is as slow as `layout`."""
    return tensor.values() if is_watched() else tensor._values, tensor.offsets()


def known_lengths(tensor: Any) -> tuple[int | None, int | None]:
    """Returns a jagged tensor's least and greatest length, without which attention would wait."""
    return tensor._maybe_min_seqlen, tensor._maybe_max_seqlen


# Optimizers, and state dicts


def count_as_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Marks the optimizer as having stepped, or a scheduler would warn that it came first."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def has_step_hooks(optimizer: torch.optim.Optimizer, idle: frozenset[Any]) -> bool:
    """Whether its step would call any but the `idle` ones."""
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return True
    return not (
        idle.issuperset(
            (*_global_optimizer_pre_hooks.values(), *_global_optimizer_post_hooks.values())
        )
    )


def metadata_of(state_dict: Any) -> dict[str, Any]:
    """Returns what travels with a state dict but is no entry, so that no loader insists on it."""
    found: dict[str, Any] = getattr(state_dict, "_metadata", {})
    return found


def set_metadata(state_dict: Any, metadata: dict[str, Any]) -> None:
    state_dict._metadata = metadata


# Activation checkpointing

_CHECKPOINTING = "torch.utils.checkpoint"


def running_checkpoints() -> tuple[Any, list[Any]]:
    """The activation checkpoint that is being recomputed or None, and those that will be.

    A reentrant one, torch's or another's, is its node. The other kind is its _CheckpointFrame.
    """
    recomputed, recording = current_node(), _checkpoint_frames()
    for frame in frames_from(sys._getframe()):
        code = frame.f_code
        if code.co_name == "unpack_hook" and frame.f_globals["__name__"] == _CHECKPOINTING:
            recomputed = frame.f_locals["frame"]
            break
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            node = frame.f_locals.get(code.co_varnames[0])
            if isinstance(node, torch.autograd.function.BackwardCFunction) and node.next_functions:
                recording.append(node)
    return recomputed, [each for each in recording if each is not recomputed]


def _checkpoint_frames() -> list[Any]:
    """Torch shows only the innermost hooks, so the stack is taken down and built again."""
    stack = []
    try:
        while (hooks := torch._C._autograd._top_saved_tensors_default_hooks(True)) is not None:
            torch._C._autograd._pop_saved_tensors_default_hooks()
            stack.append(hooks)
    finally:
        for hooks in reversed(stack):
            torch._C._autograd._push_saved_tensors_default_hooks(*hooks)
    packs = [pack for pack, _ in stack if getattr(pack, "__module__", "") == _CHECKPOINTING]
    cells = [cell.cell_contents for pack in packs for cell in pack.__closure__ or ()]
    return [each for each in cells if isinstance(each, _CheckpointFrame)]


# Several processes


# In torch 2.10 the composable `replicate` does not mark its DistributedDataParallel as running.
_HIDES_REPLICATE = torch.__version__ < "2.14" and torch.distributed.is_available()


def _running_replicate() -> Any:
    """Finds the DDP of a running `replicate` by its hook on a module that is being called."""
    if torch.compiler.is_compiling() or not torch.distributed.is_initialized():
        return None
    for frame in frames_from(sys._getframe()):
        if frame.f_code is torch.nn.Module._call_impl.__code__:
            for hook in frame.f_locals["self"]._forward_pre_hooks.values():
                if type(state := getattr(hook, "__self__", None)).__name__ == "_ReplicateState":
                    return getattr(state, "_ddp", None)
    return None


def parameters_in_ddp_forward() -> Sequence[Tensor]:
    """Lists the parameters whose gradients a running DistributedDataParallel will average."""
    running = DistributedDataParallel._active_ddp_module
    if running is None and _HIDES_REPLICATE:
        running = _running_replicate()
    return () if running is None else running._module_parameters


def parameters_in_reducer(ddp: Any) -> Sequence[Tensor]:
    """Lists what a DDP that is being built will average. Its Python reducer counts as nothing."""
    is_built = "_module_parameters" in vars(ddp)  # a subclass may skip the constructor
    return ddp._module_parameters if is_built and not ddp._use_python_reducer else ()


def around_ddp_forward(ddp: Any, before: Callable[..., Any], after: Callable[..., Any]) -> None:
    """Runs two functions around DDP's forward pass. The composable `replicate` would skip hooks."""
    ddp._pre_forward, ddp._post_forward = before, after


def before_ddp_forward(ddp: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    return type(ddp)._pre_forward(ddp, *arguments, **keywords)


def after_ddp_forward(ddp: Any, output: Any) -> Any:
    return type(ddp)._post_forward(ddp, output)


def tensors_in(output: Any) -> list[Tensor]:
    """Lists the tensors of a forward pass's output, in containers and wherever else DDP looks."""
    return [tensor for leaf in leaves_of(output) for tensor in _find_tensors(leaf)]  # type: ignore[no-untyped-call]


def shadows_joined_ranks(ddp: Any) -> bool:
    """Whether a rank that has run out of batches will imitate DDP's collectives, and no others."""
    return bool(ddp._join_config.enable and not ddp._join_config.throw_on_early_termination)


def take_out_of_ddp(ddp: Any, tensors: Sequence[Tensor]) -> None:
    """Stops DDP from averaging or broadcasting the tensors, by giving it a new reducer."""
    taken = {*map(id, tensors)}
    for prefix, module in ddp.module.named_modules(remove_duplicate=False):
        for name, each in (*module._parameters.items(), *module._buffers.items()):
            if id(each) in taken:  # DDP spells the root's members both ways
                ddp.parameters_to_ignore |= {f"{prefix}.{name}", f"{prefix}.{name}".lstrip(".")}
    ddp._module_parameters = [each for each in ddp._module_parameters if id(each) not in taken]
    ddp._remove_autograd_hooks()
    parameters, are_sparse = ddp._build_params_for_reducer()
    names = ddp._build_debug_param_to_name_mapping(parameters)
    ddp._ddp_init_helper(parameters, are_sparse, names, ddp.static_graph)
    if ddp.static_graph:
        ddp.static_graph = False
        ddp._set_static_graph()
    hooks, ddp._comm_hooks = ddp._comm_hooks, []
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)


def allows_implicit_replication() -> bool:
    """Whether DTensor takes a plain tensor for a replicated one just now."""
    return bool(torch.distributed.tensor.DTensor._op_dispatcher._allow_implicit_replication)


def local_part(shape: torch.Size, mesh: Any, placements: Any) -> tuple[tuple[int, ...], ...]:
    """The shape of this rank's shard of a DTensor, and where it starts."""
    from torch.distributed.tensor import _utils

    return _utils.compute_local_shape_and_global_offset(shape, mesh, placements)


def arrived(tensor: Tensor) -> Tensor:
    """Waits for the result of a collective, which until then has no memory to point at."""
    from torch.distributed import _functional_collectives

    is_awaited = isinstance(tensor, _functional_collectives.AsyncCollectiveTensor)
    return tensor.wait() if is_awaited else tensor  # type: ignore[attr-defined]
