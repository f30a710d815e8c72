"""A layout's kernels on each device, and the structs that the binding reads.

The binding reads these named tuples by position, so their fields must keep their order.
"""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from . import _core, _faults
from ._devices import backend_for, is_capturing, keep_for_graphs
from ._errors import ArgumentError
from ._layout import Layout, find_layout

if TYPE_CHECKING:
    from ._on_disk._folder import Folder

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
INDEX_DTYPES = (torch.int64, torch.int32)  # of ids, offsets and lengths
# Reading a GPU's count of skipped ids waits for it. The count only grows in between.
GPU_LOOKUPS_BETWEEN_WARNINGS = 256


def require_dtype(dtype: torch.dtype) -> None:
    """Lets a constructor refuse at once what the binding would refuse only at the first lookup."""
    if dtype not in DTYPES:
        raise ArgumentError(f"a dtype is {dtype}, but must be float32, float16 or bfloat16")


class Batch(NamedTuple):
    """Packed ids, whose bags go by feature and then by sample."""

    ids: Tensor
    offsets: Tensor
    sample_weights: Tensor | None = None
    winners: Tensor | None = None  # for max pooling, the lookup that gave each output element
    sizes: Sequence[int] | None = None  # a batch size for each feature
    starts: Sequence[int] | None = None  # and where each feature's part lies in the output


def emptied_if(faulted: Tensor, offsets: Tensor) -> Tensor:
    """Returns a copy of the offsets, all zeros if the flag is set."""
    # This is one launch on a GPU, where masked_fill would be two.
    return offsets.addcmul(offsets, faulted, value=-1)


class Settings(NamedTuple):
    """Everything about an optimizer's formula except its learning rate."""

    kind: str
    rounding: str
    seed: int
    decay: str
    numbers: dict[str, float]  # named as in _core.setting_names


class Step(NamedTuple):
    """What one update needs. A number that is a tensor is read on the weight's device."""

    settings: Settings
    weight: Tensor
    states: Sequence[Tensor]
    steps_taken: Tensor
    rate: float | Tensor
    clamp: float
    factor: float | Tensor = 1.0
    skip: float | Tensor = 0.0
    # If the tables differ, these have an element for each, and replace `rate` and `settings`.
    table_rates: Tensor | None = None
    table_settings: list[Settings] | None = None
    map: Tensor | None = None  # of keyed and cached tables


class Places(NamedTuple):
    """Where the rows of keyed and cached tables lie. A GPU needs the home in pinned memory."""

    map: Tensor
    weight: Tensor
    states: Sequence[Tensor] = ()
    home_weight: Tensor | None = None
    home_states: Sequence[Tensor] = ()


class DirectGroup(NamedTuple):
    """One of an optimizer's parameter groups, as the binding's DirectStep takes it."""

    parameters: Sequence[Tensor]
    first_index: int  # among all of the optimizer's
    settings: Settings
    rate: float
    clamp: float
    state_names: tuple[str, ...]
    states: Mapping[Tensor, Any]
    kernels: dict[int, Any]  # the binding's, from one step to the next
    # The binding calls this with a parameter and its index if `states` or `kernels` lacks it.
    kernels_and_state: Callable[[Tensor, int], tuple[_core.Kernels, Any]]


class Tables:
    """A layout's kernels for each device, dtype and optimizer, and the faults they have met."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.map: Tensor | None = None  # if the layout has one; steps and norms read its keys
        self.folder: Folder | None = None  # if the tables are in files
        self.status = _faults.Status()
        self._kernels: dict[tuple[int, torch.dtype, str], _core.Kernels] = {}
        # Caches the latest result of with_settings: the kernels, the settings, and that result.
        self._with_settings: tuple[_core.Kernels, list[Settings], _core.Kernels] | None = None
        self._lookups = 0
        self._warned_of = self._taken = 0  # skipped ids that a warning, or take_skipped, has given

    def grown(self, layout: Layout) -> "Tables":
        """Returns the Tables of a larger layout, which take over what is yet to be reported."""
        tables = Tables(layout)
        tables.status, tables.folder = self.status, self.folder
        tables._warned_of, tables._taken = self._warned_of, self._taken
        return tables

    def kernels(self, place: Tensor, dtype: torch.dtype, kind: str = "sgd") -> _core.Kernels:
        """Returns the kernels for the device of `place`, which are built on first use."""
        # -1 is the CPU, and -2 a device with no back end, which _build refuses.
        key = (-1 if place.is_cpu else place.get_device() if place.is_cuda else -2, dtype, kind)
        if (found := self._kernels.get(key)) is None:
            found = self._kernels[key] = self._build(place.device, dtype, kind)
        if key[0] >= 0:
            keep_for_graphs(self)
        return found

    def _build(self, device: torch.device, dtype: torch.dtype, kind: str) -> _core.Kernels:
        kernels = _core.Kernels(
            layout=self.layout.native,
            backend=backend_for(device.type),
            device=device,
            dtype=dtype,
            kind=kind,
            skips_bad_ids=self.layout.bad_ids != "fail",
            hip_backward=self.layout.hip_backward,
            alarm=0 if device.type == "cpu" else _faults.alarm_address(),
        )
        self.status.add(kernels, device)
        return kernels

    def forward(
        self, weight: Tensor, batch: Batch, dtype: torch.dtype, trains: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Returns the output, the winners of max pooling, and a training GPU's fault flag."""
        is_cpu, own_dtype = weight.is_cpu, weight.dtype
        kernels = self._kernels.get((-1, own_dtype, "sgd")) if is_cpu else None
        kernels = kernels or self.kernels(weight, own_dtype)
        if not is_cpu:
            self.status.before_gpu_lookup(trains)
        if self.folder is not None:
            self.folder.fetch(self, weight, batch, trains)
        # After a graph break torch.compile may come here, and it loses a bound method's object.
        results = _core.Kernels.forward(kernels, weight, batch, dtype, trains)
        if self.layout.bad_ids == "warn" and (is_cpu or self._is_warning_due()):
            self.status.read()
            self._warn_of_skipped()
        return results

    def flush(self) -> None:
        """Waits for a GPU, and reports the bad data that it has met."""
        self.status.check()
        self._warn_of_skipped()

    def take_skipped(self) -> int:
        """Returns how many more skipped ids have been counted since the last call."""
        count, self._taken = self.status.skipped - self._taken, self.status.skipped
        return count

    def _is_warning_due(self) -> bool:
        if is_capturing():
            return False
        self._lookups += 1
        return self._lookups % GPU_LOOKUPS_BETWEEN_WARNINGS == 1

    def _warn_of_skipped(self) -> None:
        count, self._warned_of = self.status.skipped - self._warned_of, self.status.skipped
        if count and self.layout.bad_ids == "warn":
            warnings.warn(
                f"{self.layout.label}: left out {count} id{'s' if count > 1 else ''} outside the "
                "table; BoundsCheckMode.FATAL names the first, and IGNORE silences this",
                RuntimeWarning,
                stacklevel=2,
            )

    def validate(self, batch: Batch) -> None:
        """Checks a batch's ids and offsets as a lookup would, but needs no weight."""
        _core.Reduction(self.kernels(batch.ids, torch.float32), [batch], [])

    def reduce(
        self, dtype: torch.dtype, batches: list[Batch], gradients: list[Tensor]
    ) -> _core.Reduction:
        """Plans the batches. The result can give their norm, their gradient or an update."""
        return _core.Reduction(self.kernels(gradients[0], dtype), batches, gradients)

    def prepare(self, reduction: _core.Reduction, step: Step) -> _core.Update:
        """Checks a step, and returns the update that will run it."""
        kernels = self.kernels(step.weight, step.weight.dtype, step.settings.kind)
        if (settings := step.table_settings) is not None:
            if (kept := self._with_settings) is None or kept[:2] != (kernels, settings):
                kept = self._with_settings = kernels, settings, kernels.with_settings(settings)
            kernels = kept[2]
            if not step.weight.is_cpu:
                keep_for_graphs(kernels)
        if self.map is not None:
            step = step._replace(map=self.map)
        return _core.Update(kernels, reduction, step)


@functools.lru_cache(maxsize=4096)
def shared_tables(spelling: str) -> Tables:
    """Returns the Tables of a weight with no Owner, as in a drop-in module or exported program."""
    return Tables(find_layout(spelling))
