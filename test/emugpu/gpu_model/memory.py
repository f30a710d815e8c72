"""Makes and fills huge tables on the emulated GPU at the cost of only the rows in use."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_RUNTIME = "libcudart.so.13"


class ZerosWithoutKernels(TorchDispatchMode):  # type: ignore[no-untyped-call]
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
        if not tensor.is_cuda or tensor.is_sparse or not tensor.is_contiguous():
            return tensor.zero_()
        address, size = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes)
        ctypes.CDLL(_RUNTIME).cudaMemset(address, 0, size)
        return tensor


def host_view(table: Tensor) -> Tensor:
    """The emulator's own bytes of a table, so that only the rows in use are ever touched."""
    view = ctypes.CDLL(_RUNTIME).emugpu_host_view
    view.restype = ctypes.c_void_p
    data = (ctypes.c_char * table.nbytes).from_address(view(ctypes.c_void_p(table.data_ptr())))
    return torch.frombuffer(data, dtype=table.dtype).view(table.shape)
