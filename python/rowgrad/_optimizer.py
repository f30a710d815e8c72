"""What the optimizers share: their state, its checkpoints, and the step."""

import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from . import _core
from ._devices import allocate
from ._distributed import has_ddp_hook, is_dtensor, refuse_queue
from ._errors import ArgumentError
from ._interrupts import Uninterrupted
from ._kernels import DTYPES, Batch, Reduction
from ._layout import Layout, Settings, TableSpec
from ._queue import Queue, outside_graphs

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

FORMAT = 1  # of state dicts

State = dict[str, Tensor]
Group = dict[str, Any]


def require_format(version: object, what: str) -> None:
    if version != FORMAT:
        raise ArgumentError(
            f"{what} has the format {version}, but rowgrad {_core.version} reads only {FORMAT}"
        )


def _is_one_row(shape: torch.Size) -> bool:
    """Rows lie along the first dimension. A vector is one row, unless it is too wide."""
    return len(shape) < 2 and shape.numel() <= _core.max_width


@functools.lru_cache(maxsize=1024)
def _layout_of_parameter(
    index: int, whole: torch.Size, part: torch.Size | None = None, start: Sequence[int] = ()
) -> Layout:
    """Or of the part of it that lies at `start`, which then rounds as it would in the whole."""
    shape = whole if part is None else part
    first, second, *_ = (*start, 0, 0)
    if _is_one_row(whole):
        size, origin = (1, shape.numel()), (index, 0, first)
    else:
        size, origin = (shape[0], shape[1:].numel()), (index, first, second * whole[2:].numel())
    return Layout([TableSpec(f"parameter {index}", *size, origin=origin)], [(0, "none")])


def _has_nonzero(gradient: Tensor) -> bool:
    if is_dtensor(gradient):
        from ._sharded_parameter import has_nonzero

        return has_nonzero(gradient)
    return gradient.is_sparse or bool(gradient.any())


class Optimizer(torch.optim.Optimizer):
    """Only rows that have a gradient move, and only their state."""

    _kind: ClassVar[str]
    _state_names: ClassVar[tuple[str, ...]] = ()
    _needs_whole_rows: ClassVar[bool] = True  # for a norm or a mean

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        max_gradient: float | None,
        stochastic_rounding: bool,
        seed: int,
        **settings: Any,
    ) -> None:
        self._modules: list[Any] = []  # the table-batched ones whose queues this empties
        common = {"lr": lr, "max_gradient": max_gradient, "seed": seed, "format": FORMAT}
        super().__init__(params, {**common, "stochastic_rounding": stochastic_rounding, **settings})
        self._require_norms()

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            self._validate(self.param_groups[-1])
        except ArgumentError:
            self.param_groups.pop()
            raise
        self._adopt_modules()

    def _validate(self, group: Group) -> None:
        name = type(self).__name__
        for key in ("lr", "max_gradient"):
            if not isinstance(group[key], Tensor | None) and not 0 <= group[key] < math.inf:
                raise ArgumentError(f"{name}: {key} is {group[key]}, but must be finite and >= 0")
        if not 0 <= group["seed"] < 2**63:
            raise ArgumentError(f"{name}: seed is {group['seed']}, but must be from 0 to 2**63 - 1")
        for parameter in group["params"]:
            if parameter.requires_grad and parameter.dtype not in DTYPES:
                raise ArgumentError(
                    f"{name}: a parameter is {parameter.dtype}, but must be float32, float16 or "
                    "bfloat16"
                )
            if is_dtensor(parameter):
                self._validate_sharded(parameter)
        try:
            _core.validate(self._settings(group))
        except ArgumentError as error:
            raise ArgumentError(f"{name}: {str(error).removeprefix('Tables: ')}") from None

    def _validate_sharded(self, parameter: "DTensor") -> None:
        from ._sharded_parameter import splits_rows_apart

        for module in Queue.owners():
            if module.weight is parameter:
                raise refuse_queue(module._layout.label, "FSDP")
        if any(placement.is_partial() for placement in parameter.placements):
            problem = "but must be sharded or replicated"
        elif self._needs_whole_rows and splits_rows_apart(parameter):
            problem = "but each row must be on one rank; shard by rows, or use Adagrad or Adam"
        else:
            return
        raise ArgumentError(
            f"{type(self).__name__}: a parameter of shape {tuple(parameter.shape)} is placed as "
            f"{parameter.placements}, {problem}"
        )

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _adopt_modules(self) -> None:
        held = set(map(id, self._parameters()))
        for module in Queue.owners():
            if id(module.weight) in held and module.optimizer is None:
                if module not in self._modules:
                    self._modules.append(module)
                    module._count_optimizers(1)
                    weakref.finalize(self, module._count_optimizers, -1)

    def _require_norms(self) -> None:
        held = set(map(id, self._parameters()))
        for module in self._modules:
            if id(module.gradient_norm) not in held:
                raise ArgumentError(
                    f"{module._layout.label}: give the optimizer all of the module's parameters; "
                    "without gradient_norm, it would not see loss scaling"
                )

    def __getstate__(self) -> dict[str, Any]:
        # A copy must find its modules whole, whichever of the two was reached first.
        return {**super().__getstate__(), "_copied_modules": self._modules}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__dict__.setdefault("_modules", [])
        self._adopt_modules()
        self.__dict__.pop("_copied_modules", None)

    def _own_settings(self, group: Group) -> dict[str, Any]:
        """Those of the library's settings that this optimizer reads."""
        return {name: group[name] for name in _core.setting_names if name in self.defaults}

    def _settings(self, group: Group) -> Settings:
        rounding = "stochastic" if group["stochastic_rounding"] else "nearest"
        own = self._own_settings(group)
        decay = own.pop("decay", "none")
        return Settings(self._kind, rounding, group["seed"], decay, tuple(own.items()))

    def _state_shapes(self, weight: Tensor, layout: Layout) -> dict[str, tuple[int, ...]]:
        """A table-batched weight is flat, and so is its state."""
        shapes = {}
        for slot, name in enumerate(self._state_names):
            size = layout.state_offsets(self._kind, slot)[-1]
            by_element = _core.state_shape(self._kind, slot) == "element"
            shapes[name] = tuple(weight.shape) if by_element and size == weight.numel() else (size,)
        return shapes

    def _new_state(self, weight: Tensor, layout: Layout) -> State:
        state = {"step": torch.zeros((), dtype=torch.int64, device=weight.device)}
        for name, shape in self._state_shapes(weight, layout).items():
            if is_dtensor(weight):
                from ._sharded_parameter import new_state

                state[name] = new_state(weight, shape, _is_one_row(weight.shape))
            else:
                state[name] = allocate(shape, torch.float32, weight.device).zero_()
        return state

    def _apply(
        self,
        reduction: Reduction,
        weight: Tensor,
        state: Mapping[str, Tensor],
        group: Group,
        factor: float | Tensor = 1.0,
    ) -> None:
        states = [*(state[name] for name in self._state_names), None, None]
        clamp = group["max_gradient"] or 0.0
        reduction.update(
            self._settings(group), weight, states, state["step"], group["lr"], factor, clamp
        )

    def _state_of(self, weight: Tensor, layout: Layout) -> State:
        if not self.state.get(weight):
            self.state[weight] = self._new_state(weight, layout)
        state: State = self.state[weight]
        return state

    @outside_graphs
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Applies the gradients. Those of a TableBatchedEmbedding are then gone."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        modules = {id(module.weight): module for module in self._modules}
        if len(modules) < len(self._modules):
            raise ArgumentError("table-batched modules share a weight; let features share a table")
        if modules:
            self._require_norms()
        if not self.state and self._is_asked_for_state():
            for index, parameter in enumerate(self._parameters()):
                if parameter.grad is not None:
                    self._state_of(parameter, self._layout_of(parameter, index))
            self.state.update({module.gradient_norm: {} for module in self._modules})
            return loss
        index = 0
        with Uninterrupted(), torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if id(parameter) in modules:
                        self._step_queue(modules[id(parameter)], group)
                    elif not hasattr(parameter, "queue") and parameter.grad is not None:
                        self._step_parameter(parameter, index, group)
                    index += 1
        return loss

    def _is_asked_for_state(self) -> bool:
        """torch.distributed.checkpoint asks by a first step with no rate and gradients of zeros.

        As a real step, it would count, and decay or a limit on the norm would change things.
        """
        if any(group["lr"] != 0 for group in self.param_groups):
            return False
        trained = [each for each in self._parameters() if each.requires_grad]
        gradients = [each.grad for each in trained if not hasattr(each, "queue")]
        return all(each is not None and not _has_nonzero(each) for each in gradients)

    def _step_queue(self, module: Any, group: Group) -> None:
        with module._queue.lock:
            if module._queue or module.weight.grad is not None:
                self._apply_queue(module, self._state_of(module.weight, module._layout), group)
                module._queue.clear()
                # torch.distributed.checkpoint wants an entry for every parameter.
                self.state.setdefault(module.gradient_norm, {})

    def _apply_queue(self, module: Any, state: State, group: Group) -> None:
        weight, queue = module.weight, module._queue
        if weight.grad is not None:
            raise ArgumentError(
                f"{module._layout.label}: the weight has a gradient of its own, from outside the "
                "module or from before this optimizer was made; clear it, or use torch.optim"
            )
        if has_ddp_hook(weight):
            raise refuse_queue(module._layout.label, "DistributedDataParallel")
        if queue.has_merged and group["max_gradient"]:
            raise ArgumentError(
                f"{module._layout.label}: with max_gradient, a step takes at most "
                f"{_core.max_batches} lookups; more have been summed before it could clamp them"
            )
        self._apply(queue.reduction(), weight, state, group, queue.factor())

    def _step_parameter(self, parameter: Tensor, index: int, group: Group) -> None:
        gradient = parameter.grad
        if gradient is None or parameter.numel() == 0:
            return
        layout = _layout_of_parameter(index, parameter.shape)
        state = self._state_of(parameter, layout)
        if not is_dtensor(parameter):
            return self._step_rows(parameter, gradient, layout, state, group)
        from ._sharded_parameter import own_part

        gathers = self._needs_whole_rows and _is_one_row(parameter.shape)
        with own_part(parameter, gradient, state, gathers) as part:
            if part.weight.numel() == 0:
                state["step"] += 1  # a checkpoint may take it from this rank
            else:
                layout = _layout_of_parameter(index, parameter.shape, part.weight.shape, part.start)
                self._step_rows(part.weight, part.gradient, layout, part.state, group)

    def _step_rows(
        self, parameter: Tensor, gradient: Tensor, layout: Layout, state: State, group: Group
    ) -> None:
        rows, width = layout.tables[0][1:3]
        if gradient.is_sparse and gradient.sparse_dim() == 1 and rows == len(parameter):
            ids, values = gradient._indices()[0], gradient._values()
        else:
            ids, values = torch.arange(rows, device=parameter.device), gradient.to_dense()
        offsets = torch.arange(2, device=ids.device) * len(ids)
        batch = Batch(ids, offsets)
        reduction = Reduction(layout, parameter.dtype, [batch], [values.reshape(len(ids), width)])
        weight = parameter.contiguous()
        self._apply(reduction, weight, state, group)
        if weight is not parameter:
            parameter.copy_(weight)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Like torch's, but the state stays float32 whatever the parameters are."""
        name = type(self).__name__
        for group in state_dict["param_groups"]:
            require_format(group.get("format"), f"{name}: the state dict")
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        loaded = [
            (parameter, self._fitted(saved, parameter, index))
            for index, (key, parameter) in enumerate(zip(keys, self._parameters(), strict=False))
            if (saved := state_dict["state"].get(key))
        ]
        old = self.state
        super().load_state_dict({**state_dict, "state": {}})
        for parameter, saved in loaded:
            # In place, since a module with its own optimizer holds these as buffers.
            state = old.get(parameter) or self._new_state(parameter, saved[1])
            for key, value in state.items():
                if is_dtensor(value):
                    from ._sharded_parameter import load

                    load(value, saved[0][key])
                else:
                    value.copy_(saved[0][key])
            self.state[parameter] = state

    def _layout_of(self, parameter: Tensor, index: int) -> Layout:
        owners = [module for module in Queue.owners() if module.weight is parameter]
        return owners[0]._layout if owners else _layout_of_parameter(index, parameter.shape)

    def _fitted(self, saved: State, parameter: Tensor, index: int) -> tuple[State, Layout]:
        layout = self._layout_of(parameter, index)
        needed = {"step": (), **self._state_shapes(parameter, layout)}
        found = {key: tuple(value.shape) for key, value in saved.items()}
        if found != needed:
            raise ArgumentError(
                f"{type(self).__name__}: the saved state of {layout.label} is {found}, not {needed}"
            )
        return saved, layout
