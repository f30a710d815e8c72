"""Checks that the contenders agree on a workload, then times them in turn."""

import ctypes
import gc
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rowgrad import _kernels

from .contenders import Case, Contender, contenders
from .workloads import Workload

BATCHES = 8


class Result(NamedTuple):
    workload: str
    case: str
    contender: str
    forward: list[float]  # milliseconds a call, for each round
    backward: list[float]
    peak_megabytes: float  # of one step, beyond tables, state and inputs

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


def _run(contender: Contender, inputs: Sequence[Any], gradient: Tensor) -> tuple[float, float]:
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
        _run(contender, inputs, gradient)
        return (torch.cuda.max_memory_allocated() - held) / 1e6
    # Memory that is kept for reuse would hide what the step needs.
    _kernels._spare_workspaces.clear()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident_megabytes("VmRSS")
    _run(contender, inputs, gradient)
    return _resident_megabytes("VmHWM") - before


def _require_agreement(actual: Tensor, expected: Tensor, scale: float, what: str) -> None:
    """`scale` is the size of what was computed. Sums differ in order, and so in rounding."""
    error = float(torch.dist(actual.float(), expected.float()))
    if not error <= 0.01 * scale:
        raise ArithmeticError(f"{what} is {error:.3g} away from ours, whose size is {scale:.3g}")


def _check(workload: Workload, found: list[Contender], batch: Any, gradient: Tensor) -> None:
    starts = batch.offsets[workload.batch_size : -1 : workload.batch_size]
    touched = [own.unique() for own in batch.ids.tensor_split(starts.tolist())]
    results = []
    for contender in found:
        inputs = contender.prepare(batch)
        saved = [table[own] for table, own in zip(contender.tables, touched, strict=True)]
        output = contender.forward(*inputs).detach()
        _run(contender, inputs, gradient)
        changes = []
        for table, own, before in zip(contender.tables, touched, saved, strict=True):
            changes.append((table[own].float() - before).flatten())
            table[own] = before
        results.append((output, torch.cat(changes)))
        for what, actual, ours in zip(("output", "step"), results[-1], results[0], strict=True):
            label = f"{workload.name}: the {what} of {contender.name}"
            _require_agreement(actual, ours, float(torch.linalg.vector_norm(ours)), label)


def measure(workload: Workload, case: Case, rounds: int) -> list[Result]:
    gc.collect()  # the last workload's modules, which hold gigabytes
    ctypes.CDLL(None).malloc_trim(0)
    torch.manual_seed(0)
    found, batches = contenders(workload, case), workload.draw(BATCHES)
    gradient = torch.randn_like(found[0].forward(*batches[0]))
    _check(workload, found, batches[0], gradient)

    inputs = [[contender.prepare(batch) for batch in batches] for contender in found]
    results = [
        Result(workload.name, case.name, each.name, [], [], _peak_megabytes(each, own[1], gradient))
        for each, own in zip(found, inputs, strict=True)
    ]
    for _ in range(rounds):
        for contender, own, result in zip(found, inputs, results, strict=True):
            _run(contender, own[-1], gradient)  # warms the caches that the others have taken
            times = [_run(contender, each, gradient) for each in own]
            result.forward.append(sum(each[0] for each in times) / BATCHES * 1e3)
            result.backward.append(sum(each[1] for each in times) / BATCHES * 1e3)
    return results
