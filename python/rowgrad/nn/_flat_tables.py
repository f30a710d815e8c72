"""What the modules with many tables share: one flat weight, its gradient and its checkpoints."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from .. import _kernels, _ops
from .._devices import allocate
from .._distributed import is_dtensor, is_in_ddp_forward, refuse_queue
from .._errors import ArgumentError
from .._layout import Layout, digest
from .._optimizer import FORMAT, Optimizer, State, require_format
from .._queue import NormParameter, Queue


class FlatTables(torch.nn.Module):
    """A Layout's weights, and what becomes of their gradient. A subclass adds `forward`."""

    optimizer: Optimizer | None

    def __init__(
        self,
        layout: Layout,
        make_optimizer: Callable[[list[Tensor]], Optimizer] | None,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self._layout = layout
        self._queue = Queue()
        self._optimizers = 0  # from rowgrad.optim, that hold the weight and are not this module's
        self.weight = torch.nn.Parameter(allocate([layout.size], dtype, device))
        self.gradient_norm = self._new_norm()
        self.optimizer = None
        if make_optimizer is not None:
            self.optimizer = make_optimizer([self.weight])
            if not isinstance(self.optimizer, Optimizer):
                raise ArgumentError(
                    f"{layout.label}: the optimizer is a {type(self.optimizer).__name__} from "
                    "outside rowgrad.optim; leave it out here, and give it the parameters"
                )
            for name, state in self.optimizer._new_state(self.weight, layout).items():
                self.register_buffer(name, state)
        self._connect()

    def _new_norm(self) -> torch.nn.Parameter:
        data = torch.zeros(1, dtype=torch.float32, device=self.weight.device)
        return NormParameter(data, self.weight.requires_grad)

    def _state(self) -> State:
        names = () if self.optimizer is None else ("step", *self.optimizer._state_names)
        return {name: self._buffers[name] for name in names}  # type: ignore[misc]

    def _connect(self) -> None:
        """After anything that may have replaced the parameters or buffers."""
        if self._queue.owner() is None:  # a shallow copy shares the original's
            self._queue.owner = weakref.ref(self)
        self._queue.steps_at_once = self.optimizer is not None
        if not is_dtensor(self.gradient_norm):
            self.gradient_norm.__class__ = NormParameter
            cast(NormParameter, self.gradient_norm).serve(self._queue)
        if self.optimizer is not None:
            self.optimizer.param_groups[0]["params"] = [self.weight]
            self.optimizer.state.clear()
            self.optimizer.state[self.weight] = self._state()
        self._count_optimizers(0)

    def _count_optimizers(self, change: int) -> None:
        self._optimizers += change
        self._is_queued = self.optimizer is not None or self._optimizers > 0

    def _step(self) -> None:
        """The queue calls this at the end of each backward pass."""
        assert self.optimizer is not None
        try:
            self.optimizer._apply_queue(self, self._state(), self.optimizer.param_groups[0])
        finally:
            self._queue.clear()
        self.optimizer.__dict__["_opt_called"] = True  # or a scheduler would warn

    def _lookup(self, layout: Layout, batch: _kernels.Batch, dtype: torch.dtype | None) -> Tensor:
        """`layout` has the tables of this module's own, and any features."""
        weight, norm = self.weight, self.gradient_norm
        dtype = weight.dtype if dtype is None else dtype
        # functional_call may have put other tensors in their place.
        if not (weight.requires_grad and isinstance(weight, torch.nn.Parameter)):
            return _ops.lookup(layout.key, weight, batch, dtype)
        if not norm.requires_grad:
            norm.requires_grad_()
        # The norm goes along even for a dense gradient: DistributedDataParallel waits for it.
        if not self._is_queued:
            return _ops.lookup(layout.key, weight, batch, dtype, norm)
        if type(norm) is not NormParameter:
            raise refuse_queue(layout.label, "FSDP, or whatever has replaced the parameters,")
        if is_in_ddp_forward(weight):
            raise refuse_queue(layout.label, "DistributedDataParallel")
        return _ops.lookup(layout.key, weight, batch, dtype, norm, self._queue.token)

    def _table_view(self, index: int) -> Tensor:
        table, start = self._layout.tables[index], self._layout.offsets[index]
        if is_dtensor(self.weight):
            raise ArgumentError(
                f"table '{table.name}': the flat weight is sharded, so there is no view to read or "
                "write; do that before sharding, or load a checkpoint"
            )
        return self.weight.detach()[start : start + table.rows * table.width].view(table[1:3])

    def _state_views(self, index: int) -> State:
        if self.optimizer is None or self._layout.tables[index].frozen:
            return {}
        views, kind, state = {}, self.optimizer._kind, self._state()
        for slot, name in enumerate(self.optimizer._state_names):
            shape = self._layout.state_shapes(kind, slot)[index]
            start = self._layout.state_offsets(kind, slot)[index]
            views[name] = state[name][start : start + math.prod(shape)].view(shape)
        return views

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if is_dtensor(self.weight):  # FSDP must find its parameters again
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        # State and norm stay float32. As integers, the state is moved but not cast.
        weight, norm = self.weight, self._parameters.pop("gradient_norm")
        floats = [name for name in self._state() if name != "step"]
        self._buffers.update({name: getattr(self, name).view(torch.int32) for name in floats})
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._buffers.update({name: getattr(self, name).view(torch.float32) for name in floats})
            if norm is None or self.weight is not weight:
                norm = self._new_norm()
            elif norm.device != weight.device:
                Tensor.grad.__set__(norm, None)  # type: ignore[union-attr]
                norm.data = self._new_norm().data
            self._parameters["gradient_norm"] = norm
            self._connect()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._optimizers = 0
        self._connect()

    def _index_of(self, name: str) -> int:
        return index_in([table.name for table in self._layout.tables], name)

    def table(self, name: str) -> Tensor:
        """A table's rows: a detached view, through which they can be written."""
        return self._table_view(self._index_of(name))

    def optimizer_state(self, name: str) -> dict[str, Tensor]:
        """Views of a table's state in the module's own optimizer."""
        return self._state_views(self._index_of(name))

    def check(self) -> int:
        """Waits for a GPU, and raises any bad id or offset that it has met.

        Returns the number of ids that were skipped since the last check.
        """
        return _kernels.bind(self._layout, self.weight.device, self.weight.dtype).check()

    def extra_repr(self) -> str:
        parts = [f"{table.name}={table.rows}x{table.width}" for table in self._layout.tables]
        parts = parts if len(parts) <= 8 else [*parts[:6], f"and {len(parts) - 6} more"]
        if self.optimizer is not None:
            parts.append(f"optimizer={type(self.optimizer).__name__}")
        return ", ".join(parts)

    def _extra_entries(self) -> State:
        """Tensors, so that tools which expect nothing else can store them."""
        shapes = digest([table[:3] for table in self._layout.tables])
        # In small numbers, which survive an average over state dicts.
        entries = {"format": torch.tensor([FORMAT, *shapes[:8]], device="cpu")}
        if self.optimizer is not None:
            group = self.optimizer.param_groups[0]
            entries["seed"] = torch.tensor(group["seed"], device="cpu")
            entries["lr"] = torch.tensor(float(group["lr"]), dtype=torch.float64, device="cpu")
        return entries

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + key: value for key, value in self._extra_entries().items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Tensor],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *more: Any,
    ) -> None:
        own = self._extra_entries()
        saved = {key: state_dict.pop(prefix + key) for key in own if prefix + key in state_dict}
        missing_keys.extend(prefix + key for key in own if key not in saved)
        if "format" in saved:
            version, *mark = saved["format"].double().round().long().tolist()
            require_format(version, f"{self._layout.label}: the checkpoint")
            if mark != own["format"].tolist()[1:]:
                raise ArgumentError(
                    "the checkpoint's tables differ in name, order or shape from this module's: "
                    + self.extra_repr()
                )
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, *more
        )
        if self.optimizer is not None:
            group = self.optimizer.param_groups[0]
            for key in saved.keys() - {"format"}:
                if isinstance(group[key], Tensor):
                    group[key].fill_(saved[key].item())
                else:
                    group[key] = saved[key].item()
        self._connect()


def index_in(names: Sequence[str], name: str) -> int:
    if name not in names:
        raise ArgumentError(f"there is no table '{name}'; there are {', '.join(names)}")
    return names.index(name)
