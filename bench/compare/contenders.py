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
from kit.workloads import Batch, Workload

RATE = 0.01
EPS = 1e-3


class Case(NamedTuple):
    name: str
    optimizer: str
    dtype: torch.dtype
    peers: tuple[str, ...]  # those that have this optimizer and dtype on the CPU


CASES = {
    case.name: case
    for case in [
        Case("rowwise_fp32", "rowwise", torch.float32, ("fbgemm",)),
        Case("rowwise_fp16", "rowwise", torch.float16, ("fbgemm",)),
        Case("sgd_fp32", "sgd", torch.float32, ("fbgemm", "torch")),
        Case("sgd_bf16", "sgd", torch.bfloat16, ("torch",)),
        Case("adam_fp32", "adam", torch.float32, ("torch",)),
    ]
}
STANDARD_CASES = ["rowwise_fp32", "rowwise_fp16", "sgd_fp32"]


class Contender(NamedTuple):
    name: str
    tables: Sequence[Tensor]  # writable views
    # From a batch to the inputs of `forward`. That is the data loader's work, and is not timed.
    prepare: Callable[[Batch], Sequence[Any]]
    forward: Callable[..., Tensor]
    step: Callable[[], object] = lambda: None  # after backward


def _sample_weights(batch: Batch) -> Tensor:
    """They are worked out from the ids, so every contender gets the same."""
    return 0.5 + batch.ids % 101 / 100


def _our_inputs(workload: Workload, batch: Batch) -> Sequence[Tensor]:
    return (*batch, _sample_weights(batch)) if workload.is_weighted else batch


def _peer_pooling(workload: Workload) -> str:
    return "sum" if workload.is_weighted else workload.pooling


def _peer_inputs(workload: Workload, batch: Batch) -> Sequence[Tensor]:
    """No peer has a weighted mean, so they sum, with weights divided beforehand by the length."""
    if not workload.is_weighted or workload.pooling == "sum":
        return _our_inputs(workload, batch)
    lengths = batch.offsets.diff()
    return (*batch, _sample_weights(batch) / lengths.repeat_interleave(lengths))


def torch_inputs(workload: Workload, batch: Batch) -> list[Sequence[Tensor]]:
    """For each table its offsets, its ids and any sample weights."""
    size = workload.batch_size
    ids, offsets, *more = _peer_inputs(workload, batch)
    by_table = (offsets[k * size : (k + 1) * size + 1] for k in range(len(workload.tables)))
    return [
        [own[:-1] - own[0], *(each[own[0] : own[-1]] for each in (ids, *more))] for own in by_table
    ]


def our_contenders(workload: Workload, case: Case) -> list[Contender]:
    """Our module twice: with the update fused into backward, and deferred to the optimizer."""

    def make_optimizer(parameters: Any) -> Any:
        # We round to nearest, because FBGEMM does on the CPU.
        if case.optimizer == "adam":
            return rowgrad.optim.Adam(parameters, RATE, stochastic_rounding=False)
        if case.optimizer == "rowwise":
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
            # FBGEMM's output is float32, and torch's has its tables' dtype.
            output_dtype=torch.float32 if "fbgemm" in case.peers else case.dtype,
            dtype=case.dtype,
            device=device,
        )
        # Drawing a second set of tables would take as long as timing them.
        for optimizer, device in ((make_optimizer, workload.device), (None, "meta"))
    )
    deferred.to_empty(device=workload.device).weight.data = fused.weight.data
    tables = [fused.table(name) for name in shapes]
    prepare = functools.partial(_our_inputs, workload)
    return [
        Contender("fused", tables, prepare, fused),
        Contender(
            "deferred", tables, prepare, deferred, make_optimizer(deferred.parameters()).step
        ),
    ]


@functools.cache
def why_no_fbgemm(device: str) -> str:
    """Why FBGEMM cannot be used, or nothing if it can."""
    try:
        variant = importlib.import_module("fbgemm_gpu").__variant__
    except Exception as error:  # a build for another torch fails in many ways
        return str(error) or repr(error)
    return "its build is for the CPU" if device == "cuda" and variant == "cpu" else ""


def fbgemm_uses_its_jit() -> bool:
    """Without its JIT, FBGEMM is ten times slower, and silent about it: see scripts/common.sh."""
    torch.backends.cpu.get_cpu_capability()  # fills in torch's copy of cpuinfo
    folder = Path(importlib.import_module("fbgemm_gpu").__path__[0])
    has_avx2 = ctypes.CDLL(str(folder / "fbgemm.so"))["_ZN6fbgemm20fbgemmHasAvx2SupportEv"]
    has_avx2.restype = ctypes.c_bool
    return bool(has_avx2())


def fbgemm_contender(workload: Workload, case: Case) -> Contender:
    peer = importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    memory = peer.EmbeddingLocation["HOST" if workload.device == "cpu" else "DEVICE"]
    place = (memory, peer.ComputeDevice[workload.device.upper()])
    module = peer.SplitTableBatchedEmbeddingBagsCodegen(
        [(table.rows, table.width, *place) for table in workload.tables],
        optimizer=peer.OptimType[
            "EXACT_SGD" if case.optimizer == "sgd" else "EXACT_ROWWISE_ADAGRAD"
        ],
        learning_rate=RATE,
        eps=EPS,
        weights_precision=peer.SparseType.from_dtype(case.dtype),
        pooling_mode=peer.PoolingMode[_peer_pooling(workload).upper()],
        stochastic_rounding=False,
        bounds_check_mode=peer.BoundsCheckMode.NONE,
    )
    prepare = functools.partial(_peer_inputs, workload)
    return Contender("fbgemm", module.split_embedding_weights(), prepare, module)


def _torch(workload: Workload, case: Case, tables: Sequence[Tensor]) -> Contender:
    weights = [table.detach().requires_grad_() for table in tables]
    kind: Any = torch.optim.SparseAdam if case.optimizer == "adam" else torch.optim.SGD
    optimizer, mode = kind(weights, RATE), _peer_pooling(workload)

    def look_up(
        weight: Tensor, offsets: Tensor, ids: Tensor, scales: Tensor | None = None
    ) -> Tensor:
        if mode == "none":
            return torch.nn.functional.embedding(ids, weight, sparse=True)
        return torch.nn.functional.embedding_bag(
            ids, weight, offsets, mode=mode, sparse=True, per_sample_weights=scales
        )

    def forward(*batches: Sequence[Tensor]) -> Tensor:
        outputs = [look_up(weight, *own) for weight, own in zip(weights, batches, strict=True)]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)

    def step() -> None:
        optimizer.step()
        optimizer.zero_grad()

    return Contender("torch", tables, functools.partial(torch_inputs, workload), forward, step)


def contenders(workload: Workload, case: Case) -> list[Contender]:
    """All start from the same random tables. The first is ours, with the update fused.

    Only FBGEMM has tables of its own: a GPU has no room for a third copy.
    """
    found = our_contenders(workload, case)
    # Or small tensors would be put in the memory that the deferred module gave up, and hold it.
    torch.cuda.empty_cache()
    if "fbgemm" in case.peers and not why_no_fbgemm(workload.device):
        found.append(fbgemm_contender(workload, case))
        for table, source in zip(found[-1].tables, found[0].tables, strict=True):
            table.copy_(source)
    if "torch" in case.peers:
        found.append(_torch(workload, case, found[0].tables))
    return found
