"""What a side must do to take a step."""

from typing import Protocol

import torch
from torch import Tensor

from .batch import Batch, Integers

RATE = 0.01
EPS = 1e-3
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Trainer(Protocol):
    """Only `forward` and `backward` are profiled. The others take and give tensors of the host."""

    def locate(self, table: int, ids: Integers) -> tuple[Tensor, Tensor]:
        """A writable view, and the indices in it of these rows of a table."""

    def set_batch(self, batch: Batch) -> None: ...

    def forward(self) -> None: ...

    def output(self) -> Tensor:
        """In FBGEMM's layout."""

    def set_gradient(self, gradient: Tensor) -> None: ...

    def backward(self) -> None:
        """With the optimizer's step."""
