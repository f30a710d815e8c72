"""Reads and replaces a weight's values and gradient, beneath any subclass of Parameter."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._errors import ArgumentError
from ._torch_private import increment_versions

# The attribute by which a weight holds its Owner. On the norm it is a weak reference.
OWNER = "_rowgrad_owner"

# What autograd has stored, whatever a subclass shows.
own_gradient: Callable[[Tensor], Tensor | None] = Tensor.grad.__get__  # type: ignore[union-attr]

# `.data` as torch has it, whose writes autograd does not count.
values_of: Callable[[Tensor], Tensor] = Tensor.data.__get__  # type: ignore[attr-defined]
set_values: Callable[[Tensor, Tensor], None] = Tensor.data.__set__  # type: ignore[attr-defined]


class CountsDataWrites(Tensor):
    """Makes a tensor's version count the writes through `.data` too, so that a guard sees them."""

    @property
    def data(self) -> Tensor:
        return Tensor.detach(self)

    @data.setter
    def data(self, values: Tensor) -> None:
        earlier = values_of(self)
        set_values(self, values)
        # A move or a cast assigns it too, but writes no new values.
        if values.device == earlier.device and not (values.is_meta or self.is_inference()):
            if not (values.is_set_to(earlier) or torch.equal(values, earlier.to(values.dtype))):
                increment_versions([self])


def set_own_gradient(tensor: Tensor, value: Tensor | None) -> None:
    # Torch frees the old one without the GIL, while another thread could still read it.
    old = own_gradient(tensor)
    Tensor.grad.__set__(tensor, value)  # type: ignore[union-attr]
    del old


def replace_values(label: str, weight: Tensor, values: Tensor) -> None:
    """Gives a weight values of another shape. It loses its gradient, and earlier graphs raise."""
    if weight.requires_grad and not weight.is_inference():
        accumulator = torch.autograd.graph.get_gradient_edge(weight).node
        accumulator.register_prehook(functools.partial(_refuse_old_graph, label))
    set_own_gradient(weight, None)
    # While a graph is alive, autograd keeps the weight's old shape unless its dtype changes.
    other = torch.float32 if values.dtype is torch.float64 else torch.float64
    set_values(weight, values.new_empty(0, dtype=other))
    set_values(weight, values)


def renew_accumulator(label: str, weight: Tensor) -> None:
    """Makes autograd see the shape that the weight has now."""
    with torch.inference_mode(weight.is_inference()):
        gradient = own_gradient(weight)
        replace_values(label, weight, values_of(weight))
        set_own_gradient(weight, gradient)


def _refuse_old_graph(label: str, _gradients: Any) -> None:
    raise ArgumentError(f"{label}: the weight has grown since this lookup; look the ids up again")


def traceable(parameter: Tensor) -> Tensor:
    """Returns the parameter in a form whose attributes torch.compile can read.

    Under a default device, it can read none of a subclass of Parameter.
    """
    return torch.ops.aten.alias(parameter) if torch.compiler.is_compiling() else parameter
