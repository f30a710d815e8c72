"""From a torch device to a back end, its stream and its memory."""

import ctypes
import functools
import importlib
import os
from collections.abc import Sequence

import torch

from . import _core
from ._errors import ArgumentError, Error

_HUGE_PAGE = 2 << 20


def _use_torch_threads() -> None:
    library = ctypes.CDLL(torch._C.__file__)
    functions = (library.torch_parallel_for, library.torch_get_num_threads)
    _core.use_threads(*(ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions))


_use_torch_threads()
# A forked child would wait for ever for the threads that its parent had started.
os.register_at_fork(after_in_child=lambda: _core.use_threads(0, 0))


@functools.cache
def backend_for(device_type: str) -> str:
    """The name for a Context. ROWGRAD_BACKEND counts only if it runs on this kind of device."""
    named = os.environ.get("ROWGRAD_BACKEND", "").removeprefix("checked").removeprefix(":")
    names_a_gpu = named.startswith(("cuda", "hip", "gpu"))
    if device_type == "cpu":
        return _core.host_backend if names_a_gpu else ""
    if device_type != "cuda":
        raise ArgumentError(f"rowgrad has no kernels for the device '{device_type}'")
    vendor = "hip" if torch.version.hip else "cuda"
    try:
        importlib.import_module(f"rowgrad._{vendor}")
    except ImportError as error:
        raise Error(
            f"rowgrad's {vendor} back end cannot be loaded ({error}); install rowgrad again with "
            f"the environment variable ROWGRAD_{vendor.upper()}=ON"
        ) from error
    return "" if named.startswith((vendor, "gpu")) else vendor


def stream_of(device: torch.device) -> int:
    return 0 if device.type == "cpu" else torch.cuda.current_stream(device).cuda_stream


def take_over(tensors: Sequence[torch.Tensor], stream: torch.Stream) -> None:
    """Lets the current stream use what another has made. Autograd does this only for its leaves."""
    current = torch.accelerator.current_stream(stream.device)
    if current != stream:
        current.wait_stream(stream)
        for tensor in tensors:
            tensor.record_stream(current)


def allocate(
    shape: Sequence[int], dtype: torch.dtype | None, device: torch.device | str | None
) -> torch.Tensor:
    """Like torch.empty, with huge pages for what is large: rows are read at random."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if type(tensor) is torch.Tensor and tensor.is_cpu and tensor.nbytes >= 2 * _HUGE_PAGE:
        _core.ask_for_huge_pages((tensor.data_ptr(), tensor.nbytes))
    return tensor


class FaultWatch:
    """Tells whether a GPU has met bad data, without waiting for it."""

    def __init__(self, address: int, device: torch.device) -> None:
        storage = torch._C._construct_storage_from_data_pointer(address, device, 4)
        with torch.inference_mode(False):
            self._on_device = torch.empty(0, dtype=torch.int32, device=device).set_(storage)
            self._on_host = torch.zeros(
                1, dtype=torch.int32, device="cpu", pin_memory=device.type != "cpu"
            )

    def request(self) -> None:
        self._on_host.copy_(self._on_device, non_blocking=True)

    def has_seen_fault(self) -> bool:
        return bool(self._on_host.item())

    def clear(self) -> None:
        """Call it once the stream has been waited for."""
        self._on_host.zero_()
