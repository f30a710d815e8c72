"""From a torch device to a back end, its stream and its memory. The binding calls in here too."""

import contextlib
import ctypes
import functools
import importlib
import os
from collections.abc import Sequence

import torch

from . import _core, _torch_private
from ._errors import ArgumentError, Error

_HUGE_PAGE = 2 << 20
# A captured graph points into these for as long as it lives, which nothing tells us.
_in_graphs: dict[int, object] = {}


def _use_torch_threads() -> None:
    library = ctypes.CDLL(_torch_private.LIBRARY)
    functions = (library.torch_parallel_for, library.torch_get_num_threads)
    _core.use_threads(*(ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions))


_use_torch_threads()
# A forked child would wait for ever for the threads that its parent had started.
os.register_at_fork(after_in_child=lambda: _core.use_threads(0, 0))


@functools.cache
def backend_for(device_type: str) -> str:
    """Returns the back end's name for the binding, where "" means the library's own choice.

    ROWGRAD_BACKEND counts only if the back end that it names runs on this kind of device.
    """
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


def is_capturing() -> bool:
    return torch.cuda.is_current_stream_capturing()


def keep_for_graphs(thing: object) -> None:
    """Keeps an object alive for good if a CUDA graph that may point into it is being captured."""
    if is_capturing():
        _in_graphs[id(thing)] = thing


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
        _core.ask_for_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


def allocate_zeros(
    shape: Sequence[int], dtype: torch.dtype | None, device: torch.device | str | None
) -> torch.Tensor:
    return allocate(shape, dtype, device).zero_()


def upload(data: bytes, device: torch.device) -> torch.Tensor:
    """Copies bytes to a device without waiting for it, through memory from torch's caches."""
    host = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    if device.type == "cpu":
        return host.clone()
    keep_for_graphs(pinned := host.pin_memory())
    return pinned.to(device, non_blocking=True)


def readable(gradient: torch.Tensor) -> torch.Tensor:
    """Returns a gradient as a strided tensor. Autograd's may be sparse, or have no memory."""
    if _torch_private.is_zero_tensor(gradient):
        return torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
    return gradient if gradient.layout is torch.strided else gradient.to_dense()


def plain_copy(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns a contiguous and aligned copy."""
    return torch.empty(tensor.shape, dtype=dtype, device=tensor.device).copy_(tensor.detach())


class LazyCopy:
    """A copy that shares the original's memory until either is written."""

    def __init__(self, original: torch.Tensor) -> None:
        self.tensor, self._original = (
            _torch_private.lazy_clone(original),
            original.untyped_storage(),
        )

    def __del__(self) -> None:
        if _torch_private.count_dispatch_modes():  # the collector may come while torch is tracing
            with _torch_private.without_dispatch_modes():
                self._stop_sharing()
        else:
            self._stop_sharing()

    def _stop_sharing(self) -> None:
        # Torch cannot resize what is marked as shared. Asking for the address ends that.
        if hasattr(self, "tensor"):
            self.tensor.data = self.tensor.new_empty(0)
            self._original.data_ptr()

    @staticmethod
    def of(tensor: torch.Tensor) -> "LazyCopy | None":
        """Returns a lazy copy, or None where one would be unsafe.

        A write moves the original, which a GPU's graphs could not follow. And torch does not see
        the writes of another process, or of NumPy, whose tensors it marks as not resizable.
        """
        if tensor.is_cpu and (storage := tensor.untyped_storage()).resizable():
            if not storage.is_shared() and not tensor.is_neg():
                with contextlib.suppress(RuntimeError):  # memory from another allocator
                    return LazyCopy(tensor)
        return None
