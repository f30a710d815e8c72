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
        """The output of `forward`, in FBGEMM's layout."""

    def set_gradient(self, gradient: Tensor) -> None: ...

    def backward(self) -> None:
        """The backward pass and the optimizer's step."""


class ModuleTrainer:
    """The passes of a Trainer whose module takes its own step in backward."""

    _module: torch.nn.Module
    _inputs: list[Tensor]

    def forward(self) -> None:
        self._output: Tensor = self._module(*self._inputs)

    def output(self) -> Tensor:
        return self._output.detach().cpu()

    def set_gradient(self, gradient: Tensor) -> None:
        self._gradient = gradient.to(self._output.dtype).cuda()

    def backward(self) -> None:
        torch.autograd.backward(self._output, self._gradient)
