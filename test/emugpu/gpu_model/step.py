"""The profiled process: a training step on each side, whose results must agree.

python -m gpu_model.step WORKLOAD SLICE DTYPE SIDE...
"""

import ctypes
import gc
import importlib
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from compare.workloads import Workload, standard_workloads
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .batch import Integers, make_batch

SIDES = {
    "rowgrad": "rowgrad.fbgemm",
    "fbgemm": "fbgemm_gpu.split_table_batched_embeddings_ops_training",
}
_RUNTIME = "libcudart.so.13"

_region: Callable[[], AbstractContextManager[None]] = torch.cuda.profiler.profile


class _ZerosWithoutKernels(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Makes a new table's zeros and random values by cudaMemset, which touches no page."""

    def __torch_dispatch__(
        self,
        func: Any,
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name in ("zeros", "zeros_like", "new_zeros"):
            tensor = getattr(torch.ops.aten, name.replace("zeros", "empty"))(*args, **kwargs)
        elif name in ("zero_", "uniform_", "normal_"):
            tensor = args[0]
        else:
            return func(*args, **kwargs)
        if not tensor.is_cuda or not tensor.is_contiguous():
            return tensor.zero_()
        address, size = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes)
        ctypes.CDLL(_RUNTIME).cudaMemset(address, 0, size)
        return tensor


def _host_view(table: Tensor) -> Tensor:
    """The emulator's own bytes of a table, so that only the rows in use are ever touched."""
    view = ctypes.CDLL(_RUNTIME).emugpu_host_view
    view.restype = ctypes.c_void_p
    data = (ctypes.c_char * table.nbytes).from_address(view(ctypes.c_void_p(table.data_ptr())))
    return torch.frombuffer(data, dtype=table.dtype).view(table.shape)


def _make_module(side: str, workload: Workload, dtype: str) -> Any:
    library = importlib.import_module(SIDES[side])
    place = (library.EmbeddingLocation.DEVICE, library.ComputeDevice.CUDA)
    with _ZerosWithoutKernels():  # type: ignore[no-untyped-call]
        module = library.SplitTableBatchedEmbeddingBagsCodegen(
            [(table.rows, table.width, *place) for table in workload.tables],
            optimizer=library.OptimType.EXACT_ROWWISE_ADAGRAD,
            learning_rate=0.01,
            eps=1e-3,
            weights_precision=library.SparseType[dtype.upper()],
            pooling_mode=library.PoolingMode[workload.pooling.upper()],
            stochastic_rounding=False,
            bounds_check_mode=library.BoundsCheckMode.NONE,
        )
    # A first call may set things up, which is not to be counted. Its gradient is zero.
    count = len(workload.tables)
    output = module(torch.zeros(count, dtype=torch.int64).cuda(), torch.arange(count + 1).cuda())
    output.backward(torch.zeros(output.shape).cuda())
    torch.cuda.synchronize()
    return module


def _train(module: Any, ids: list[Integers], offsets: Integers) -> tuple[Tensor, Tensor]:
    """One step, as two profiled regions. Returns the output and the new rows."""
    random = torch.Generator().manual_seed(1)
    touched = [torch.from_numpy(np.unique(own)) for own in ids]
    tables = list(zip(map(_host_view, module.split_embedding_weights()), touched, strict=True))
    for table, rows in tables:
        table[rows] = (torch.rand(len(rows), table.shape[1], generator=random) / 8).to(table.dtype)
    batch = torch.from_numpy(np.concatenate(ids)).cuda(), torch.from_numpy(offsets).cuda()
    with _region():
        output = module(*batch)
    gradient = torch.randn(output.shape, generator=random).cuda()
    with _region():
        output.backward(gradient)
    return output.detach().cpu(), torch.cat([table[rows].flatten() for table, rows in tables])


def main(name: str, parts: str, dtype: str, *sides: str) -> bool:
    warnings.filterwarnings("ignore", "TBE")  # FBGEMM reports its settings
    (workload,) = (each for each in standard_workloads(device="cuda") if each.name == name)
    ids, offsets = make_batch(workload, int(parts))
    results = []
    for side in sides:
        results.append(_train(_make_module(side, workload, dtype), ids, offsets))
        gc.collect()
        torch.cuda.empty_cache()
    if len(results) == 1:
        return True
    # A step moves a weight by about 0.01, and the two sides add in different orders.
    outputs, rows = (float((a - b).abs().max()) for a, b in zip(*results, strict=True))
    agree = outputs <= 1e-4 and rows <= (1e-5 if dtype == "fp32" else 3e-4)
    verdict = "They agree" if agree else "THEY DIFFER"
    print(f"  {verdict}: outputs within {outputs:.1e}, new rows within {rows:.1e}")
    return agree


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
