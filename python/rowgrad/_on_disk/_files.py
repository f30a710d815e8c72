"""Tensors that lie in files, and how to go through one without holding it in memory."""

import ctypes
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .. import _core
from .._errors import ArgumentError

if TYPE_CHECKING:
    from ._folder import Folder

CHUNK_BYTES = 16 << 20

_by_address: "weakref.WeakValueDictionary[int, File]" = weakref.WeakValueDictionary()


class File:
    """One array in a memory-mapped file, which stays mapped while any of its tensors lives."""

    def __init__(
        self, folder: "Folder", path: Path, shape: Sequence[int], dtype: torch.dtype, creates: bool
    ) -> None:
        self.folder: Callable[[], Folder | None] = weakref.ref(folder)
        self.path, self.shape, self.dtype = path, tuple(shape), dtype
        self.size = max(math.prod(shape), 1) * dtype.itemsize  # an empty file cannot be mapped
        self.native = _core.MappedFile(str(path), self.size, creates)
        self.is_blank = creates  # while it holds only the zeros of a new file
        self.is_open = True
        _by_address[self.native.address] = self

    def tensor(self) -> Tensor:
        memory = (ctypes.c_char * self.size).from_address(self.native.address)
        vars(memory)["file"] = self  # so that the tensor keeps the mapping alive
        with torch.inference_mode(False):
            flat = torch.frombuffer(memory, dtype=self.dtype)
            return flat[: math.prod(self.shape)].view(self.shape).detach()

    def disconnect(self) -> None:
        self.is_open = False
        self.native.disconnect()


def file_of(tensor: Tensor) -> File | None:
    if not _by_address:
        return None
    is_plain = type(tensor) is Tensor or issubclass(type(tensor), torch.nn.Parameter)
    if not (is_plain and tensor.is_cpu and tensor.layout is torch.strided):
        return None
    return _by_address.get(tensor.untyped_storage().data_ptr())


def folder_drafting(weight: Tensor) -> "Folder | None":
    """The folder whose weight this is about to be, and where its state must therefore go."""
    folder = None if (file := file_of(weight)) is None else file.folder()
    return folder if folder is not None and folder.drafts.get("weight") is file else None


def _open_file_of(tensor: Tensor) -> File | None:
    if (file := file_of(tensor)) is not None and not file.is_open:
        raise closed(file.path.parent)
    return file


def closed(folder: Path) -> ArgumentError:
    return ArgumentError(
        f"the tables in '{folder}' have been closed, or their module is gone; build it again"
    )


def chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Yields a tensor's rows a chunk at a time, for writing. One in memory is a single chunk."""
    if (file := _open_file_of(tensor)) is None:
        yield tensor
    else:
        file.is_blank = False
        yield from _paged_chunks(tensor, _rows_in_a_chunk(tensor))


def fill(tensor: Tensor, value: float) -> None:
    # A new file's zeros cost no writes.
    if value != 0 or (file := file_of(tensor)) is None or not file.is_blank:
        for chunk in chunks(tensor):
            chunk.fill_(value)


def copy(target: Tensor, source: Tensor) -> None:
    """Copies between tensors of one shape, a chunk at a time if the target is in a file."""
    if file_of(target) is None:
        target.copy_(source)
        return
    sources = _paged_chunks(source.detach(), _rows_in_a_chunk(target))
    for chunk, part in zip(chunks(target), sources, strict=True):
        chunk.copy_(part)


def _rows_in_a_chunk(tensor: Tensor) -> int:
    return max(CHUNK_BYTES // max(tensor.shape[1:].numel() * tensor.itemsize, 1), 1)


def _paged_chunks(tensor: Tensor, rows: int) -> Iterator[Tensor]:
    """Yields chunks, reading each one's pages ahead of it and releasing them after it."""
    file = file_of(tensor) if tensor.is_contiguous() and tensor.numel() else None
    for chunk in torch.atleast_1d(tensor).split(rows):  # type: ignore[no-untyped-call]
        if file is not None:
            _core.ask_for_pages(chunk.data_ptr(), chunk.nbytes)
        yield chunk
        if file is not None:
            file.native.let_go(chunk.data_ptr() - file.native.address, chunk.nbytes)
