from collections.abc import Sequence

import torch
from torch import Tensor

from ._kernels import Batch, Settings, Step
from ._layout import FeatureSpec, TableSpec

version: str
host_backend: str
max_bags: int
max_batches: int
max_width: int
setting_names: list[str]

def use_threads(parallel_for: int, get_count: int, /) -> None: ...
def why_not(backend: str, hip_backward: bool | None = None) -> str: ...
def validate(settings: Settings, /) -> None: ...
def ask_for_huge_pages(address: int, size: int, /) -> None: ...
def drop_spare_workspaces() -> None: ...

class Packing:
    @property
    def offsets(self) -> list[int]: ...
    @property
    def shapes(self) -> list[list[int]]: ...

class Layout:
    def __init__(
        self,
        tables: Sequence[TableSpec],
        features: Sequence[FeatureSpec],
        alignment: int,
        any_width: bool,
    ) -> None: ...
    @property
    def label(self) -> str: ...
    @property
    def weights(self) -> Packing: ...
    @property
    def output_width(self) -> int: ...
    @property
    def unpooled(self) -> bool: ...
    @property
    def has_max(self) -> bool: ...
    def state(self, kind: str, slot: int, /) -> Packing: ...

class Kernels:
    def __init__(
        self,
        layout: Layout,
        backend: str,
        device: torch.device,
        dtype: torch.dtype,
        kind: str,
        skips_bad_ids: bool,
        hip_backward: bool | None,
        alarm: int,
    ) -> None: ...
    def forward(
        self, weight: Tensor, batch: Batch, dtype: torch.dtype, marks_fault: bool, /
    ) -> tuple[Tensor, Tensor | None, Tensor | None]: ...
    def sample_weight_gradient(
        self, weight: Tensor, batch: Batch, gradient: Tensor, /
    ) -> Tensor: ...
    def check(self) -> int: ...

class Reduction:
    def __init__(
        self, kernels: Kernels, batches: list[Batch], gradients: list[Tensor], /
    ) -> None: ...
    def norm(self) -> Tensor: ...
    def dense_gradient(self, shape: Sequence[int], factor: Tensor | None = None) -> Tensor: ...
    def sparse_gradient(
        self, dtype: torch.dtype, factor: Tensor | None = None
    ) -> tuple[Tensor, Tensor, list[int]]: ...

class Update:
    def __init__(self, kernels: Kernels, reduction: Reduction, step: Step, /) -> None: ...
    def run(self) -> None: ...
