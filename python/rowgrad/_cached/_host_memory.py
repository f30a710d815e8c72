"""Host memory that a GPU can reach, and tensors that tell when nobody holds them any more."""

import ctypes
import mmap
import os
from typing import Any

import torch
from torch import Tensor

from .._devices import allocate
from .._errors import Error

_PORTABLE_AND_MAPPED = 3  # cudaHostRegister's flags


class _Registered(mmap.mmap):
    """Memory that we pin ourselves.

    Torch would round it up to a power of two, and never free it.
    """

    registration: tuple[int, torch.device, int] | None = None  # address, device and process

    def __del__(self) -> None:
        if self.registration is not None and torch is not None:
            address, device, process = self.registration
            if process == os.getpid():
                torch.cuda.synchronize(device)
                _runtime().cudaHostUnregister(address)


def _runtime() -> Any:
    return torch.cuda.cudart()  # type: ignore[no-untyped-call]


def allocate_for(device: torch.device, size: int, dtype: torch.dtype) -> Tensor:
    """A vector of zeros on the CPU, which the device's kernels can read and write."""
    if device.type != "cuda" or size == 0:
        return allocate([size], dtype, "meta" if device.type == "meta" else "cpu").zero_()
    memory = _Registered(-1, size * dtype.itemsize)
    tensor = torch.frombuffer(memory, dtype=dtype)
    with torch.cuda.device(device):
        status = _runtime().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, _PORTABLE_AND_MAPPED)
    if int(status) != 0:
        raise Error(
            f"{tensor.nbytes} bytes of host memory cannot be pinned for {device}: "
            + _runtime().cudaGetErrorString(status)
        )
    memory.registration = tensor.data_ptr(), device, os.getpid()
    return tensor


class _DeviceArray:
    def __init__(self, host: Tensor) -> None:
        self.host = host
        self.__cuda_array_interface__ = {
            "shape": (host.nbytes,),
            "typestr": "|u1",
            "data": (host.data_ptr(), False),
            "version": 2,
        }


def alias(host: Tensor, device: torch.device) -> tuple[Tensor, object]:
    """Returns contiguous memory from `allocate_for` as a tensor of the CPU or of the device.

    The second result lives for as long as that tensor or any view of it does.
    """
    if host.is_meta or host.numel() == 0:
        return torch.empty_like(host, device="meta" if host.is_meta else device), host
    keeper: Any
    with torch.inference_mode(False):
        if device.type == "cuda":
            keeper = _DeviceArray(host)
            flat = torch.as_tensor(keeper, device=device)
            if flat.data_ptr() != host.data_ptr():
                raise Error(f"{device} cannot address the host's pinned memory")
        else:
            keeper = (ctypes.c_byte * host.nbytes).from_address(host.data_ptr())
            keeper.host = host
            flat = torch.frombuffer(keeper, dtype=torch.uint8)
        return flat.view(host.dtype).view(host.shape).data, keeper
