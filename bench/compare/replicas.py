"""A step of SGD under DistributedDataParallel: fused tables beside torch's sparse gradients.

Two ranks share this machine's threads and talk over gloo. Each has a whole batch of its own.
"""

import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import rowgrad
from kit.workloads import Workload, standard_workloads

from .contenders import RATE, torch_inputs
from .duel import Duel
from .measure import require_agreement

TITLE = "Under DistributedDataParallel, on two ranks"
NAMES = ["ddp_zipf", "ddp_fbgemm_default", "ddp_kaggle", "ddp_mixed", "ddp_tokens"]
RANKS, BATCHES = 2, 3

Step = Callable[[Tensor], None]  # from the output's gradient


class _SparseTables(torch.nn.ModuleList):
    def __init__(self, tables: Sequence[Tensor], pooling: str) -> None:
        make: Callable[..., torch.nn.Module] = torch.nn.EmbeddingBag.from_pretrained
        self.is_pooled, options = pooling != "none", {"mode": pooling}
        if not self.is_pooled:
            make, options = torch.nn.Embedding.from_pretrained, {}
        super().__init__(make(each.clone(), False, sparse=True, **options) for each in tables)

    def forward(self, *inputs: Sequence[Tensor]) -> Tensor:
        outputs = [
            table(ids, offsets) if self.is_pooled else table(ids)
            for table, (offsets, ids) in zip(self, inputs, strict=True)
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)


def _steps(
    module: torch.nn.Module, optimizer: torch.optim.Optimizer, inputs: Sequence[Sequence[object]]
) -> Step:
    parallel, batches = DistributedDataParallel(module), itertools.cycle(inputs)

    def step(gradient: Tensor) -> None:
        parallel(*next(batches)).backward(gradient)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _microseconds(step: Step, gradient: Tensor) -> float:
    times = []
    for _ in range(BATCHES):
        copy = gradient.clone()  # a sparse gradient may be a view of it, which DDP divides in place
        dist.barrier()
        start = time.perf_counter()
        step(copy)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def _time(workload: Workload, rounds: int) -> list[list[float]]:
    torch.manual_seed(0)
    shapes = {str(index): (table.rows, table.width) for index, table in enumerate(workload.tables)}
    ours = rowgrad.nn.TableBatchedEmbedding(shapes, pooling=workload.pooling)
    tables = [ours.table(name).zero_() for name in shapes]  # so that they hold only the steps
    theirs = _SparseTables(tables, workload.pooling)
    # Every rank draws the same list, and takes other batches from it.
    batches = workload.draw(RANKS * BATCHES)[dist.get_rank() :: RANKS]
    with torch.no_grad():
        gradient = torch.randn_like(ours(*batches[0]))
    their_batches = [torch_inputs(workload, each) for each in batches]
    sides = [
        _steps(ours, rowgrad.optim.SGD(ours.parameters(), RATE), batches),
        _steps(theirs, torch.optim.SGD(theirs.parameters(), RATE), their_batches),
    ]
    for side in sides:
        _microseconds(side, gradient)
    require_agreement([each.detach() for each in theirs.parameters()], tables, "the step of torch")
    times = [[_microseconds(side, gradient) for side in sides] for _ in range(rounds)]
    return [[*each] for each in zip(*times, strict=True)]


def _rank(
    rank: int, store: str, threads: int, workload: Workload, rounds: int
) -> list[list[float]]:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(threads)
    dist.init_process_group("gloo", store, rank=rank, world_size=RANKS)
    try:
        return _time(workload, rounds)
    finally:
        dist.destroy_process_group()


def measure(name: str, rounds: int, scale: float) -> Iterator[Duel]:
    (workload,) = (each for each in standard_workloads(scale) if f"ddp_{each.name}" == name)
    threads = max(torch.get_num_threads() // RANKS, 1)
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(RANKS, multiprocessing.get_context("spawn")) as pool,
    ):
        arguments = (f"file://{folder}/store", threads, workload, rounds)
        jobs = [pool.submit(_rank, rank, *arguments) for rank in range(RANKS)]
        times = [job.result() for job in jobs]
    yield Duel(name, "Whole step", *times[0])
