"""Each library's fastest correct way to train a workload's tables."""

import ctypes
import functools
import importlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import rowgrad

from .workloads import Batch, Workload

RATE = 0.01
EPS = 1e-3


class Case(NamedTuple):
    name: str
    is_rowwise: bool  # row-wise Adagrad, or else SGD
    dtype: torch.dtype


CASES = [
    Case("rowwise_fp32", True, torch.float32),
    Case("rowwise_fp16", True, torch.float16),
    Case("sgd_fp32", False, torch.float32),
]


class Contender(NamedTuple):
    name: str
    tables: Sequence[Tensor]  # writable views
    # From a batch to the inputs of `forward`. That is the data loader's work, and is not timed.
    prepare: Callable[[Batch], Sequence[Any]]
    forward: Callable[..., Tensor]
    step: Callable[[], object] = lambda: None  # after backward


def _rowgrad(workload: Workload, case: Case) -> list[Contender]:
    """Fused and deferred."""

    def make_optimizer(parameters: Any) -> Any:
        # To nearest, as FBGEMM rounds on the CPU.
        if case.is_rowwise:
            return rowgrad.optim.RowwiseAdagrad(
                parameters, RATE, eps=EPS, stochastic_rounding=False
            )
        return rowgrad.optim.SGD(parameters, RATE, stochastic_rounding=False)

    shapes = {str(index): (table.rows, table.width) for index, table in enumerate(workload.tables)}
    fused, deferred = (
        rowgrad.nn.TableBatchedEmbedding(
            shapes,
            pooling=workload.pooling,
            optimizer=optimizer,
            output_dtype=torch.float32,
            dtype=case.dtype,
            device=workload.device,
        )
        for optimizer in (make_optimizer, None)
    )
    deferred.weight.data = fused.weight.data
    tables = [fused.table(name) for name in shapes]
    return [
        Contender("fused", tables, tuple, fused),
        Contender("deferred", tables, tuple, deferred, make_optimizer(deferred.parameters()).step),
    ]


@functools.cache
def why_no_fbgemm(device: str) -> str:
    """Empty if it can be used."""
    try:
        variant = importlib.import_module("fbgemm_gpu").__variant__
    except Exception as error:  # a build for another torch fails in many ways
        return str(error) or repr(error)
    return "its build is for the CPU" if device == "cuda" and variant == "cpu" else ""


def fbgemm_uses_its_jit() -> bool:
    """Without it FBGEMM is ten times slower, and silent about it: see scripts/common.sh."""
    folder = Path(importlib.import_module("fbgemm_gpu").__path__[0])
    has_avx2 = ctypes.CDLL(str(folder / "fbgemm.so"))["_ZN6fbgemm20fbgemmHasAvx2SupportEv"]
    has_avx2.restype = ctypes.c_bool
    return bool(has_avx2())


def _fbgemm(workload: Workload, case: Case) -> Contender:
    peer = importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    memory = peer.EmbeddingLocation["HOST" if workload.device == "cpu" else "DEVICE"]
    place = (memory, peer.ComputeDevice[workload.device.upper()])
    module = peer.SplitTableBatchedEmbeddingBagsCodegen(
        [(table.rows, table.width, *place) for table in workload.tables],
        optimizer=peer.OptimType["EXACT_ROWWISE_ADAGRAD" if case.is_rowwise else "EXACT_SGD"],
        learning_rate=RATE,
        eps=EPS,
        weights_precision=peer.SparseType.from_dtype(case.dtype),
        pooling_mode=peer.PoolingMode[workload.pooling.upper()],
        stochastic_rounding=False,
        bounds_check_mode=peer.BoundsCheckMode.NONE,
    )
    return Contender("fbgemm", module.split_embedding_weights(), tuple, module)


def _torch(workload: Workload, tables: Sequence[Tensor]) -> Contender:
    weights = [table.detach().requires_grad_() for table in tables]
    optimizer = torch.optim.SGD(weights, RATE)

    def prepare(batch: Batch) -> list[Batch]:
        size = workload.batch_size
        slices = (batch.offsets[k * size : (k + 1) * size + 1] for k in range(len(weights)))
        return [Batch(batch.ids[own[0] : own[-1]], own[:-1] - own[0]) for own in slices]

    def look_up(weight: Tensor, batch: Batch) -> Tensor:
        if workload.pooling == "none":
            return torch.nn.functional.embedding(batch.ids, weight, sparse=True)
        return torch.nn.functional.embedding_bag(
            batch.ids, weight, batch.offsets, mode=workload.pooling, sparse=True
        )

    def forward(*batches: Batch) -> Tensor:
        outputs = list(map(look_up, weights, batches))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)

    def step() -> None:
        optimizer.step()
        optimizer.zero_grad()

    return Contender("torch", tables, prepare, forward, step)


def contenders(workload: Workload, case: Case) -> list[Contender]:
    """All start from the same random tables. The first is ours, with the update fused.

    Only FBGEMM has tables of its own: a GPU has no room for a third copy.
    """
    found = _rowgrad(workload, case)
    # Or small tensors would settle in the tables that the deferred module gave up, and hold them.
    torch.cuda.empty_cache()
    if not why_no_fbgemm(workload.device):
        found.append(_fbgemm(workload, case))
        for table, source in zip(found[-1].tables, found[0].tables, strict=True):
            table.copy_(source)
    if not case.is_rowwise:
        found.append(_torch(workload, found[0].tables))
    return found
