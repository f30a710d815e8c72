"""Many tables in one call."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _kernels, _ops
from .._devices import allocate
from .._errors import ArgumentError
from .._layout import Layout, TableSpec, digest, make_layout
from .._optimizer import FORMAT, Optimizer, State, require_format
from .._queue import NormParameter, Queue

_POOLINGS = ("sum", "mean", "max", "none")
# Each table starts on a cache line. Checkpoints depend on this.
_ALIGNMENT = 32


class Table(NamedTuple):
    rows: int
    width: int
    padding_idx: int | None = None  # left out of bags and means, and never trained
    frozen: bool = False  # never trained, and has no optimizer state


class FlatTables(torch.nn.Module):
    """A Layout's weights, and what becomes of their gradient. The public modules add names."""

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
        self._queue.owner = weakref.ref(self)
        self._queue.steps_at_once = self.optimizer is not None
        self.gradient_norm.__class__ = NormParameter
        self.gradient_norm.__dict__["queue"] = self._queue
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
            group = self.optimizer.param_groups[0]
            self.optimizer._apply(self._queue.reduction(), self.weight, self._state(), group)
        finally:
            self._queue.clear()
        self.optimizer.__dict__["_opt_called"] = True  # or a scheduler would warn

    def _lookup(self, layout: Layout, batch: _kernels.Batch, dtype: torch.dtype | None) -> Tensor:
        """`layout` has the tables of this module's own, and any features."""
        weight, queue = self.weight, self._queue
        dtype = weight.dtype if dtype is None else dtype
        if not weight.requires_grad:
            return _ops.lookup(layout.key, weight, batch, dtype)
        if self._is_queued:
            return _ops.lookup(layout.key, weight, batch, dtype, queue.anchor, queue.token)
        # The norm goes along, since DistributedDataParallel waits for every parameter's gradient.
        return _ops.lookup(layout.key, weight, batch, dtype, self.gradient_norm)

    def _table_view(self, index: int) -> Tensor:
        table, start = self._layout.tables[index], self._layout.offsets[index]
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


class TableBatchedEmbedding(FlatTables):
    """Named tables of any widths, looked up in one call.

    Args:
        tables: for each name a Table, or just (rows, width).
        features: for each column of bags the name of its table, or (name, pooling). By default
            each table has one. Features may share a table.
        pooling: "sum", "mean" or "max"; or "none" for all features, which gives a row for each id.
        optimizer: a class from rowgrad.optim, with its `settings`. The tables are then updated
            once in each backward pass, and `self.optimizer` takes a scheduler. Without one, give
            the module's parameters to an optimizer as usual: one from rowgrad.optim steps straight
            from the ids and the output's gradient, and any other gets a dense gradient.
        output_dtype: by default that of the tables.
        bad_ids: "fail", or "skip" to leave out the ids that are outside their table.
    """

    def __init__(
        self,
        tables: Mapping[str, Table | tuple[int, int]],
        features: Sequence[str | tuple[str, str]] | None = None,
        *,
        pooling: str = "sum",
        optimizer: Callable[..., Optimizer] | None = None,
        output_dtype: torch.dtype | None = None,
        bad_ids: str = "fail",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **settings: Any,
    ) -> None:
        if optimizer is None and settings:
            raise TypeError(f"got {', '.join(settings)}, but no optimizer to take that")
        if bad_ids not in ("fail", "skip"):
            raise ArgumentError(f"bad_ids is '{bad_ids}', but must be 'fail' or 'skip'")
        for given in (dtype, output_dtype):
            if given is not None and given not in _kernels.DTYPES:
                raise ArgumentError(f"a dtype is {given}, but must be float32, float16 or bfloat16")
        layout = _describe(tables, tables if features is None else features, pooling, bad_ids)
        make = None if optimizer is None else lambda params: optimizer(params, **settings)
        super().__init__(layout, make, device, dtype)
        self.output_dtype = output_dtype
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws each table uniformly within ±1/√rows, and clears the optimizer's state."""
        for tensor in (self.weight, self.gradient_norm, *self._state().values()):
            tensor.detach().zero_()
        for index, table in enumerate(self._layout.tables):
            bound = 1 / math.sqrt(max(table.rows, 1))
            view = self._table_view(index).uniform_(-bound, bound)
            if table.padding_id is not None:
                view[table.padding_id] = 0

    def forward(
        self,
        ids: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        batch_sizes: Sequence[int] | None = None,
    ) -> Tensor:
        """Bags go by feature, then sample; bag k is ids[offsets[k]:offsets[k + 1]].

        Returns a row for each sample, with the features side by side. With a batch size for each
        feature, it is flat instead: a block of size × width values for each in turn. Without
        pooling it has a row for each id, as wide as the widest table.
        """
        batch = _kernels.Batch(ids, offsets, per_sample_weights, None, batch_sizes)
        return self._lookup(self._layout, batch, self.output_dtype)

    def _index_of(self, name: str) -> int:
        return _index_in([table.name for table in self._layout.tables], name)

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
        mark = int.from_bytes(shapes[:7], "little")
        entries = {"format": torch.tensor([FORMAT, mark], device="cpu")}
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
            version, *mark = saved["format"].tolist()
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


def _index_in(names: Sequence[str], name: str) -> int:
    if name not in names:
        raise ArgumentError(f"there is no table '{name}'; there are {', '.join(names)}")
    return names.index(name)


def _describe(
    tables: Mapping[str, Table | tuple[int, int]],
    features: Mapping[str, Any] | Sequence[str | tuple[str, str]],
    pooling: str,
    bad_ids: str,
) -> Layout:
    specs = []
    for name, given in tables.items():
        rows, width, padding, frozen = Table(*given)
        if padding is not None and -rows <= padding < 0:
            padding += rows
        padding = None if padding is None else int(padding)
        specs.append(TableSpec(str(name), int(rows), int(width), padding, bool(frozen)))
    indices = {spec.name: index for index, spec in enumerate(specs)}
    pairs = []
    for feature in features:
        name, mode = (feature, pooling) if isinstance(feature, str) else feature
        if mode not in _POOLINGS:
            raise ArgumentError(f"the pooling is '{mode}', but must be one of {_POOLINGS}")
        pairs.append((indices[name] if name in indices else _index_in([*indices], name), mode))
    if not pairs:
        raise ArgumentError("there must be at least one table and one feature")
    layout = make_layout(specs, pairs, _ALIGNMENT, bad_ids == "skip")
    # The library judges the sizes, before any memory is taken for them.
    _kernels.bind(layout, torch.device("cpu"), torch.float32)
    return layout
