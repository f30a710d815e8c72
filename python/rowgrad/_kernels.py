"""The library's calls on tensors. Everything that reaches a kernel is validated here."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import _core
from ._devices import FaultWatch, allocate, backend_for, stream_of
from ._errors import ArgumentError
from ._layout import Layout, Settings

DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
_NO_OPTIMIZER = Settings()
_NOTHING = (0, 0)
# Schedulers may change a setting at every step.
_MOST_BOUND = 16
# A captured graph points into these for as long as it lives, which nothing tells us.
_in_graphs: set[object] = set()


class Batch(NamedTuple):
    ids: Tensor
    offsets: Tensor
    sample_weights: Tensor | None = None
    winners: Tensor | None = None
    sizes: Sequence[int] | None = None  # a batch size for each feature
    starts: Sequence[int] | None = None  # and where each feature's block lies in the output


class Bound:
    """A Layout on one device, for one dtype and optimizer."""

    def __init__(
        self, layout: Layout, device: torch.device, dtype: torch.dtype, settings: Settings
    ) -> None:
        self.label = layout.label
        code = self.code_of(dtype, "the dtype")
        self.device = device
        self.is_cpu = device.type == "cpu"
        states = zip(*(layout.state_offsets(settings.kind, slot) for slot in (0, 1)), strict=True)
        tables = [
            (*table[:5], (offset, table.width), state, table.origin or (index, 0, 0))
            for index, (table, offset, state) in enumerate(
                zip(layout.tables, layout.offsets, states, strict=False)
            )
        ]
        self.native = _core.Tables(
            backend_for(device.type),
            0 if self.is_cpu else device.index,
            self.stream(),
            layout.skip_bad_ids,
            layout.hip_backward,
            code,
            tables,
            layout.features,
            settings,
        )
        self._watch = None if self.is_cpu else FaultWatch(self.native.claimed_address, device)
        self._sizes = functools.lru_cache(maxsize=8)(self.native.batch_sizes)

    def stream(self) -> int:
        if self.is_cpu:
            return 0
        self._keep_for_graphs(self)
        return stream_of(self.device)

    def _keep_for_graphs(self, descriptors: object) -> None:
        if not self.is_cpu and torch.cuda.is_current_stream_capturing():
            _in_graphs.add(descriptors)

    def check(self) -> int:
        """Waits, raises what a GPU has met, and returns the ids skipped since the last check."""
        try:
            return self.native.check(self.stream())
        finally:
            if self._watch is not None:
                self._watch.clear()

    def poll(self) -> None:
        """Raises what a GPU is known to have met in earlier calls."""
        if self._watch is None:
            return
        if self._watch.has_seen_fault():
            self.check()
        self._watch.request()

    def refuse(self, message: str) -> ArgumentError:
        return ArgumentError(f"{self.label}: {message}")

    def code_of(self, dtype: torch.dtype, what: str) -> int:
        if dtype not in DTYPES:
            raise self.refuse(f"{what} is {dtype}, but must be float32, float16 or bfloat16")
        return DTYPES[dtype]

    def here(self, tensor: Tensor, what: str) -> Tensor:
        if not (tensor.is_cpu if self.is_cpu else tensor.device == self.device):
            raise self.refuse(f"{what} is on {tensor.device}, but the table is on {self.device}")
        if tensor.layout is not torch.strided:
            raise self.refuse(f"{what} has the layout {tensor.layout}, but must be strided")
        return tensor

    def written(self, tensor: Tensor | None, what: str, dtype: torch.dtype) -> tuple[int, int]:
        if tensor is None:
            return _NOTHING
        if self.here(tensor, what).dtype is not dtype or not tensor.is_contiguous():
            raise self.refuse(f"{what} must be a contiguous {dtype} tensor, but is {tensor.dtype}")
        return tensor.data_ptr(), tensor.nbytes

    def _indices(self, tensor: Tensor, what: str, keep: list[Tensor]) -> tuple[int, int, bool]:
        is_int64 = tensor.dtype is torch.int64
        if not is_int64 and tensor.dtype is not torch.int32:
            raise self.refuse(f"{what} is {tensor.dtype}, but must be int32 or int64")
        if tensor.dim() != 1:
            raise self.refuse(f"{what} has the shape {tuple(tensor.shape)}, but must be 1-D")
        keep.append(tensor := self.here(tensor, what).contiguous())
        return tensor.data_ptr(), tensor.numel(), is_int64

    def require_within_limits(self, batch: Batch) -> None:
        """The library would refuse it too, but only after memory has been taken for the output."""
        for what, count in (("ids", batch.ids.numel()), ("offsets", batch.offsets.numel())):
            if count > _core.max_ids:
                raise self.refuse(f"{what} has {count} elements, but may have {_core.max_ids}")

    def batch(self, batch: Batch, keep: list[Tensor]) -> "_core._Batch":
        """Copies that must outlive the call are added to `keep`."""
        ids = self._indices(batch.ids, "ids", keep)
        offsets = self._indices(batch.offsets, "offsets", keep)
        sample_weights = winners = _NOTHING
        if (given := batch.sample_weights) is not None:
            if given.shape != batch.ids.shape or not given.is_floating_point():
                raise self.refuse(
                    f"per_sample_weights is {given.dtype} of shape {tuple(given.shape)}, but must "
                    f"be floating point of shape {tuple(batch.ids.shape)}, like the ids"
                )
            keep.append(given := self.here(given, "per_sample_weights").float().contiguous())
            sample_weights = given.data_ptr(), given.nbytes
        if batch.winners is not None:
            keep.append(batch.winners.contiguous())
            winners = self.written(keep[-1], "winners", torch.int32)
        sizes = None
        if batch.sizes is not None:
            try:
                sizes = self._sizes(self.stream(), tuple(batch.sizes), tuple(batch.starts or ()))
            except ArgumentError as error:
                raise self.refuse(str(error)) from None
            self._keep_for_graphs(sizes)
        return ids, offsets, sample_weights, winners, sizes

    def rows(self, tensor: Tensor, what: str, keep: list[Tensor]) -> "_core._Rows":
        code = self.code_of(tensor.dtype, what)
        size, stride = self.here(tensor, what).numel(), 0
        if not tensor.is_contiguous():
            if tensor.dim() == 2 and tensor.stride(1) == 1 and tensor.stride(0) > tensor.shape[1]:
                stride = tensor.stride(0)
                size = (tensor.shape[0] - 1) * stride + tensor.shape[1]
            else:
                tensor = tensor.contiguous()
        keep.append(tensor)
        return tensor.data_ptr(), size, code, stride

    def number(self, value: float | Tensor, keep: list[Tensor]) -> "_core._Number":
        if not isinstance(value, Tensor):
            return float(value), 0
        if value.is_cpu:
            return float(value), 0
        keep.append(value := value.to(self.device, torch.float32).reshape(1))
        return 0, value.data_ptr()


def bind(
    layout: Layout, device: torch.device, dtype: torch.dtype, settings: Settings = _NO_OPTIMIZER
) -> Bound:
    key = (device, dtype, None if settings is _NO_OPTIMIZER else settings)
    bound: Bound | None = layout.bound.get(key)
    if bound is None:
        bound = Bound(layout, device, dtype, settings)
        if len(layout.bound) >= _MOST_BOUND:
            known = layout.bound.copy()  # other threads may be adding to it
            layout.bound = {old: kept for old, kept in known.items() if old[2] is None}
        layout.bound[key] = bound
    return bound


def _at_least_0(size: int) -> int:
    """A negative size is left for the library to name. A symbolic one gets no guard."""
    return 0 if type(size) is int and size < 0 else size


def output_shape(layout: Layout, batch: Batch) -> tuple[int, ...]:
    if layout.unpooled:
        return batch.ids.numel(), layout.output_width
    if batch.sizes is None:
        return _at_least_0(batch.offsets.numel() - 1) // len(layout.features), layout.output_width
    if len(batch.sizes) != len(layout.features):
        raise ArgumentError(
            f"{layout.label}: there are {len(batch.sizes)} batch sizes for "
            f"{len(layout.features)} features"
        )
    # Blocks that are placed by `starts` leave no gaps.
    pairs = zip(batch.sizes, layout.feature_widths, strict=True)
    return (_at_least_0(sum(size * width for size, width in pairs)),)


def _stored(bound: Bound, layout: Layout, weight: Tensor, keep: list[Tensor]) -> tuple[int, int]:
    if weight.numel() != layout.size:
        raise bound.refuse(f"the weight has {weight.numel()} elements, but needs {layout.size}")
    keep.append(weight := bound.here(weight, "the weight").contiguous())
    return weight.data_ptr(), weight.nbytes


def forward(
    layout: Layout, weight: Tensor, batch: Batch, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """Returns the output, and the winners of max pooling."""
    bound = bind(layout, weight.device, weight.dtype)
    bound.require_within_limits(batch)
    shape = output_shape(layout, batch)
    output = torch.empty(*shape, dtype=dtype, device=bound.device)
    winners = None
    if layout.has_max:
        winners = torch.zeros(*shape, dtype=torch.int32, device=bound.device)
        batch = batch._replace(winners=winners)
    keep: list[Tensor] = []
    fields = bound.batch(batch, keep)
    if layout.unpooled and not _covers_its_ids(batch):
        output.zero_()
    stored = _stored(bound, layout, weight, keep)
    rows = (output.data_ptr(), output.numel(), bound.code_of(dtype, "the output"), 0)
    try:
        bound.native.forward(bound.stream(), stored, fields, rows)
    except ArgumentError as error:
        raise bound.refuse(str(error).removeprefix("forward: ")) from None
    bound.poll()
    return output, winners


def _covers_its_ids(batch: Batch) -> bool:
    """A GPU cannot tell without waiting."""
    offsets = batch.offsets
    if not offsets.is_cpu or offsets.numel() == 0:
        return False
    ends = offsets.tolist() if offsets.numel() < 64 else offsets[:: offsets.numel() - 1].tolist()
    return bool(ends[0] == 0 and ends[-1] == batch.ids.numel())


def _require_shape(bound: Bound, layout: Layout, batch: Batch, gradient: Tensor) -> None:
    if gradient.shape != (shape := output_shape(layout, batch)):
        raise bound.refuse(f"the gradient has the shape {tuple(gradient.shape)}, not {shape}")


def sample_weight_gradient(
    layout: Layout, weight: Tensor, batch: Batch, gradient: Tensor
) -> Tensor:
    bound = bind(layout, weight.device, weight.dtype)
    _require_shape(bound, layout, batch, gradient)
    result = weight.new_empty(batch.ids.shape, dtype=torch.float32)
    keep: list[Tensor] = []
    bound.native.sample_weight_gradient(
        bound.stream(),
        _stored(bound, layout, weight, keep),
        bound.batch(batch, keep),
        bound.rows(gradient, "the gradient", keep),
        (result.data_ptr(), result.nbytes),
    )
    return result


# A fresh workspace on the CPU costs a page fault for every page. A GPU's allocator caches its own.
_spare_workspaces: list[Tensor] = []


def _take_workspace(size: int, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.empty(size, dtype=torch.uint8, device=device)
    try:
        if (spare := _spare_workspaces.pop()).numel() >= size:
            return spare
    except IndexError:
        pass
    return allocate([size + size // 8], torch.uint8, device)


def validate(layout: Layout, batch: Batch) -> None:
    """Meets a batch's bad ids and offsets as a lookup would, but needs no weight."""
    bound = bind(layout, batch.ids.device, torch.float32)
    keep: list[Tensor] = []
    _plan(bound, [bound.batch(batch, keep)])


def _plan(bound: Bound, batches: "Sequence[_core._Batch]") -> "tuple[_core.Plan, Tensor]":
    """Returns the workspace too, in which the plan lies."""
    ids = sum(batch[0][1] for batch in batches)
    bags = sum(max(batch[1][1] - 1, 0) for batch in batches)
    workspace = _take_workspace(bound.native.workspace_size(ids, bags, len(batches)), bound.device)
    plan = bound.native.plan(bound.stream(), batches, (workspace.data_ptr(), workspace.numel()))
    bound.poll()
    return plan, workspace


class Reduction:
    """Batches, planned together, with a gradient for each. It serves any number of calls."""

    _workspace: Tensor | None = None

    def __init__(
        self,
        layout: Layout,
        dtype: torch.dtype,
        batches: Sequence[Batch],
        gradients: Sequence[Tensor],
    ) -> None:
        self._layout = layout
        self._dtype = dtype
        self._bound = bound = bind(layout, gradients[0].device, dtype)
        if any(gradient.dtype is not gradients[0].dtype for gradient in gradients):
            gradients = [gradient.float() for gradient in gradients]
        self._keep: list[Tensor] = []
        fields = [bound.batch(batch, self._keep) for batch in batches]
        for batch, gradient in zip(batches, gradients, strict=True):
            _require_shape(bound, layout, batch, gradient)
        self._gradients = [bound.rows(each, "the gradient", self._keep) for each in gradients]
        self._plan, self._workspace = _plan(bound, fields)

    def __del__(self, spares: list[Tensor] = _spare_workspaces) -> None:
        if self._workspace is not None and self._workspace.is_cpu and len(spares) < 4:
            spares.append(self._workspace)

    def update(
        self,
        settings: Settings,
        weight: Tensor,
        states: Sequence[Tensor | None],
        step: Tensor,
        rate: float | Tensor,
        factor: float | Tensor = 1.0,
        clamp: float = 0.0,
    ) -> None:
        bound = bind(self._layout, weight.device, weight.dtype, settings)
        if bound.device != self._bound.device:
            raise bound.refuse(f"the gradient is on {self._bound.device}, not {bound.device}")
        keep: list[Tensor] = []
        bound.native.update(
            bound.stream(),
            self._plan,
            self._gradients,
            (bound.number(factor, keep), clamp),
            bound.written(weight, "the weight", weight.dtype),
            bound.written(states[0], "the optimizer's state", torch.float32),
            bound.written(states[1], "the optimizer's state", torch.float32),
            bound.written(step.view(1), "the optimizer's step", torch.int64)[0],
            bound.number(rate, keep),
            # A gradient that has been zeroed may have held an infinity.
            bound.number(factor == 0, keep),
        )
        torch.autograd.graph.increment_version(weight)

    def dense_gradient(self, shape: Sequence[int]) -> Tensor:
        bound = self._bound
        dense = allocate(shape, self._dtype, bound.device).zero_()
        target = (dense.data_ptr(), dense.nbytes)
        bound.native.dense_gradient(bound.stream(), self._plan, self._gradients, target)
        return dense

    def sparse_gradient(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, list[int]]:
        """The distinct rows, their sums, and where each table's start. It waits for a GPU."""
        bound, most = self._bound, self._plan.max_rows
        ids = torch.empty(most, dtype=torch.int64, device=bound.device)
        values = ids.new_empty((most, self._layout.max_width), dtype=dtype)
        starts = ids.new_empty(len(self._layout.tables) + 1)
        bound.native.sparse_gradient(
            bound.stream(),
            self._plan,
            self._gradients,
            ((1, 0), 0),
            (ids.data_ptr(), ids.nbytes),
            bound.rows(values, "the gradient", []),
            (starts.data_ptr(), starts.nbytes),
        )
        table_starts = starts.tolist()
        bound.poll()
        return ids[: table_starts[-1]], values[: table_starts[-1]], table_starts

    def norm(self) -> Tensor:
        bound = self._bound
        # The root is ours: torch's is not correctly rounded on the CPU.
        both = torch.empty(2, dtype=torch.float32, device=bound.device)
        bound.native.gradient_norm(bound.stream(), self._plan, self._gradients, both.data_ptr())
        return both[1:]
