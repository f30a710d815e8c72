"""Gathers plain values from every rank, with tensors of any size among them."""

import functools
import json
import operator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_ALIGNMENT = 64  # of each tensor, in bytes


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _view(body: Tensor, start: int, dtype: str, shape: list[int]) -> Tensor:
    element: torch.dtype = getattr(torch, dtype)
    size = torch.Size(shape).numel() * element.itemsize
    return body[start : start + size].view(element).view(shape)


class Message:
    """One rank's part, which travels as one buffer: the tensors, and then JSON that places them."""

    def __init__(self) -> None:
        self._parts: list[tuple[dict[str, Any], Tensor, int]] = []
        self._size = 0

    def add(self, tensor: Tensor | None, divisor: int = 1) -> dict[str, Any] | None:
        """Adds a tensor, and returns a placeholder for it to put among the values."""
        if tensor is None:
            return None
        dtype = str(tensor.dtype).removeprefix("torch.")
        place = {"start": self._size, "dtype": dtype, "shape": [*tensor.shape]}
        self._parts.append((place, tensor, divisor))
        self._size += _aligned(tensor.numel() * tensor.element_size())
        return place

    def all_gather(
        self, values: list[Any], group: dist.ProcessGroup, device: torch.device
    ) -> list[Any]:
        """Returns each rank's values, in which the tensors are views of one new buffer."""
        as_json = json.dumps(values, default=operator.index)  # batch sizes may be NumPy's
        text, ranks = bytearray(as_json.encode()), group.size()
        # The ranks first tell one another where their JSON starts and ends.
        own = torch.tensor([self._size, self._size + len(text)], device=device)
        gathered = own.new_empty(ranks, 2)
        dist.all_gather([*gathered], own, group)
        spans = gathered.tolist()

        longest = _aligned(max(end for _, end in spans))
        bodies = torch.empty(ranks, longest, dtype=torch.uint8, device=device).unbind()
        body = bodies[group.rank()]
        for place, tensor, divisor in self._parts:
            view = _view(body, **place)
            view.copy_(tensor) if divisor == 1 else torch.div(tensor, divisor, out=view)
        body[self._size : self._size + len(text)] = torch.frombuffer(text, dtype=torch.uint8)
        if device.type == "cpu":  # gloo's all_gather copies every body twice more
            parts = [each[:end] for each, (_, end) in zip(bodies, spans, strict=True)]
            send: Any = functools.partial(dist.broadcast, group=group, async_op=True)
            for work in [send(part, group_src=rank) for rank, part in enumerate(parts)]:
                work.wait()
        else:
            dist.all_gather([*bodies], body, group)
        return [_read(each, *span) for each, span in zip(bodies, spans, strict=True)]


def _read(body: Tensor, start: int, end: int) -> Any:
    text = bytes(body[start:end].tolist())
    return json.loads(text, object_hook=lambda place: _view(body, **place))
