from collections.abc import Sequence

from ._layout import Settings

_Bytes = tuple[int, int]  # address, bytes
_Rows = tuple[int, int, int, int]  # address, elements, dtype, row stride
_Indices = tuple[int, int, bool]  # address, elements, whether int64
# ids, offsets, sample weights, winners, sizes
_Batch = tuple[_Indices, _Indices, _Bytes, _Bytes, BatchSizes | None]
_Number = tuple[float, int]  # a value, or if it is not 0 the address of one
_Scaling = tuple[_Number, float]  # factor, clamp
# name, rows, width, padding id, frozen, (offset, row stride), the two states' offsets,
# (table id, first row, first column)
_Table = tuple[
    str, int, int, int | None, bool, tuple[int, int], tuple[int, int], tuple[int, int, int]
]

version: str
host_backend: str
max_batches: int
max_ids: int
max_width: int
setting_names: list[str]

def use_threads(parallel_for: int, get_count: int, /) -> None: ...
def validate(settings: Settings, /) -> None: ...
def ask_for_huge_pages(memory: _Bytes, /) -> None: ...
def state_shape(kind: str, slot: int, /) -> str: ...

class BatchSizes: ...

class Plan:
    @property
    def max_rows(self) -> int: ...

class Tables:
    def __init__(
        self,
        backend: str,
        device: int,
        stream: int,
        skip_bad_ids: bool,
        hip_backward: bool | None,
        dtype: int,
        tables: Sequence[_Table],
        features: Sequence[tuple[int, str]],
        settings: Settings,
        /,
    ) -> None: ...
    @property
    def claimed_address(self) -> int: ...
    def batch_sizes(
        self, stream: int, sizes: Sequence[int], starts: Sequence[int], /
    ) -> BatchSizes: ...
    def check(self, stream: int, /) -> int: ...
    def forward(self, stream: int, weights: _Bytes, batch: _Batch, output: _Rows, /) -> None: ...
    def sample_weight_gradient(
        self, stream: int, weights: _Bytes, batch: _Batch, gradient: _Rows, result: _Bytes, /
    ) -> None: ...
    def workspace_size(self, ids: int, bags: int, batches: int, /) -> int: ...
    def plan(self, stream: int, batches: Sequence[_Batch], workspace: _Bytes, /) -> Plan: ...
    def update(
        self,
        stream: int,
        plan: Plan,
        gradients: Sequence[_Rows],
        scaling: _Scaling,
        weights: _Bytes,
        state1: _Bytes,
        state2: _Bytes,
        count: int,
        rate: _Number,
        skip: _Number,
        /,
    ) -> None: ...
    def dense_gradient(
        self, stream: int, plan: Plan, gradients: Sequence[_Rows], dense: _Bytes, /
    ) -> None: ...
    def sparse_gradient(
        self,
        stream: int,
        plan: Plan,
        gradients: Sequence[_Rows],
        scaling: _Scaling,
        ids: _Bytes,
        values: _Rows,
        table_starts: _Bytes,
        /,
    ) -> None: ...
    def gradient_norm(
        self, stream: int, plan: Plan, gradients: Sequence[_Rows], square_and_root: int, /
    ) -> None: ...
