"""Counts the ids that lookups have left out, and warns of them."""

import warnings
import weakref

import torch
from torch import Tensor

from .. import _kernels, _ops
from .._layout import Layout, find_layout

# Reading a GPU's count waits for it. The count only grows in between, so none is lost.
GPU_CALLS_BETWEEN_READS = 256
_gpu_calls: "weakref.WeakKeyDictionary[_kernels.Bound, int]" = weakref.WeakKeyDictionary()


def collect(bound: _kernels.Bound, total: Tensor, warns: bool) -> None:
    if count := bound.check():
        total.add_(count)
        if warns:
            warnings.warn(
                f"{bound.label}: left out {count} id{'s' if count > 1 else ''} outside the table; "
                "BoundsCheckMode.FATAL names the first, and IGNORE silences this",
                RuntimeWarning,
                stacklevel=2,
            )


def _is_due(bound: _kernels.Bound) -> bool:
    if bound.is_cpu:
        return True
    if torch.cuda.is_current_stream_capturing():
        return False
    calls = _gpu_calls[bound] = _gpu_calls.get(bound, -1) + 1
    return calls % GPU_CALLS_BETWEEN_READS == 0


def _count(layout: str, output: Tensor, dtype: torch.dtype, total: Tensor, warns: bool) -> None:
    bound = _kernels.bind(find_layout(layout), output.device, dtype)
    if _is_due(bound):
        collect(bound, total, warns)


# Taking the output puts it after the lookup, and writing the total keeps it in a compiled graph.
count_skipped_op = _ops.define(
    "count_skipped(str layout, Tensor output, ScalarType dtype, Tensor(a!) total, bool warns)"
    " -> ()",
    _count,
    lambda *_: None,
)


def after_lookup(
    layout: Layout, output: Tensor, dtype: torch.dtype, total: Tensor, warns: bool
) -> None:
    if torch.compiler.is_compiling() or type(output) is not Tensor or output.is_meta:
        count_skipped_op(layout.key, output.detach(), dtype, total, warns)
    else:
        _count(layout.key, output, dtype, total, warns)
