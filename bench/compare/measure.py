"""Checks that the contenders agree on a workload, then times them in turn."""

import ctypes
import gc
import math
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kit.workloads import Batch, Workload
from rowgrad import _core

from .contenders import Case, Contender, contenders

BATCHES = 8


class Result(NamedTuple):
    workload: str
    case: str
    contender: str
    forward: list[float]  # milliseconds a call, for each round
    backward: list[float]
    peak_megabytes: float  # of one step, beyond tables, state and inputs; 0 if it was not measured

    def add(self, forward: float, backward: float) -> None:
        self.forward.append(forward)
        self.backward.append(backward)

    @property
    def step(self) -> list[float]:
        return [sum(pair) for pair in zip(self.forward, self.backward, strict=True)]


def _resident_megabytes(field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024 / 1e6


def _now(tensor: Tensor) -> float:
    if tensor.is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter()


def run(contender: Contender, inputs: Sequence[Any], gradient: Tensor) -> tuple[float, float]:
    start = _now(gradient)
    output = contender.forward(*inputs)
    middle = _now(gradient)
    torch.autograd.backward(output, gradient)
    contender.step()
    return middle - start, _now(gradient) - middle


def _peak_megabytes(contender: Contender, inputs: Sequence[Any], gradient: Tensor) -> float:
    if gradient.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        run(contender, inputs, gradient)
        return (torch.cuda.max_memory_allocated() - held) / 1e6
    # Memory that is kept for reuse would hide what the step needs.
    _core.drop_spare_workspaces()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident_megabytes("VmRSS")
    run(contender, inputs, gradient)
    return _resident_megabytes("VmHWM") - before


def require_agreement(actual: Sequence[Tensor], ours: Sequence[Tensor], what: str) -> None:
    """Allows an error of 1%, since the contenders add in different orders and so round apart."""
    error = math.hypot(*(float(torch.dist(*pair)) for pair in zip(actual, ours, strict=True)))
    size = math.hypot(*(float(torch.linalg.vector_norm(each)) for each in ours))
    if not error <= 0.01 * size < math.inf:
        raise ArithmeticError(f"{what} is {error:.3g} away from ours, whose size is {size:.3g}")


def _trial(
    contender: Contender, batch: Batch, touched: Sequence[Tensor], gradient: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """The output, and what a step adds to each table's touched rows. The step is then undone."""
    inputs = contender.prepare(batch)
    saved = [table[own] for table, own in zip(contender.tables, touched, strict=True)]
    output = contender.forward(*inputs).detach().float()
    run(contender, inputs, gradient)
    changes = []
    for table, own in zip(contender.tables, touched, strict=True):
        before = saved.pop(0)  # so that each is freed in turn
        changes.append(table[own].float().sub_(before))
        table[own] = before
    return output, changes


def _check(workload: Workload, found: list[Contender], batch: Batch, gradient: Tensor) -> None:
    starts = batch.offsets[workload.batch_size : -1 : workload.batch_size]
    touched = [torch.unique(own) for own in batch.ids.tensor_split(starts.tolist())]
    our_output, our_changes = _trial(found[0], batch, touched, gradient)
    for other in found[1:]:
        output, changes = _trial(other, batch, touched, gradient)
        require_agreement([output], [our_output], f"the output of {other.name}")
        require_agreement(changes, our_changes, f"the step of {other.name}")
        del output, changes  # gigabytes, which the next trial needs


def time_round(
    contender: Contender, inputs: Sequence[Sequence[Any]], gradient: Tensor
) -> tuple[float, float]:
    """Milliseconds a call, forward and backward."""
    run(contender, inputs[-1], gradient)  # warms the caches that the others have taken
    forward, backward = zip(*(run(contender, each, gradient) for each in inputs), strict=True)
    return sum(forward) / len(inputs) * 1e3, sum(backward) / len(inputs) * 1e3


def free_memory() -> None:
    gc.collect()  # the last workload's modules, which hold gigabytes
    ctypes.CDLL(None).malloc_trim(0)
    torch.cuda.empty_cache()


def measure(workload: Workload, case: Case, rounds: int) -> list[Result]:
    free_memory()
    torch.manual_seed(0)
    found, batches = contenders(workload, case), workload.draw(BATCHES)
    gradient = torch.randn_like(found[0].forward(*found[0].prepare(batches[0])))
    _check(workload, found, batches[0], gradient)

    inputs = [[contender.prepare(batch) for batch in batches] for contender in found]
    results = [
        Result(workload.name, case.name, each.name, [], [], _peak_megabytes(each, own[1], gradient))
        for each, own in zip(found, inputs, strict=True)
    ]
    for _ in range(rounds):
        for contender, own, result in zip(found, inputs, results, strict=True):
            result.add(*time_round(contender, own, gradient))
    return results
