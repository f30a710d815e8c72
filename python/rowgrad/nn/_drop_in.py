"""Torch's Embedding and EmbeddingBag on our kernels.

A call that the kernels do not serve goes to torch, and so does one with a wrong type, dtype or
shape, for torch to raise its own exception.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import _opacus, _torch_private
from .._devices import allocate
from .._distributed import is_dtensor
from .._plain import single
from .._plain.checks import is_for_onnx
from . import _direct, _torch_calls
from ._single_table import keep_gradients_coalesced, table_name


class Embedding(torch.nn.Embedding):
    """A replacement for :class:`torch.nn.Embedding` that runs on rowgrad's kernels.

    It takes torch's arguments and has torch's state dict. Gradients are summed in float32 and in a
    fixed order, so they repeat exactly but may differ from torch's in the last bits. With
    ``sparse=True`` the gradient is already coalesced. A call that the kernels do not serve, such as
    one on a float64 table, goes to torch.
    """

    _table_name = ""  # for errors; `convert` sets it
    _kept_spelling: tuple[Any, str | None] = (None, None)  # see _torch_calls.py
    _route = ()  # see _direct.py; with an annotation, TorchScript would insist on it

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        shape = (num_embeddings, embedding_dim)
        weight = allocate(shape, dtype, device) if _weight is None else _weight
        super().__init__(
            *shape, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, weight, _freeze
        )
        if _weight is None:
            self.reset_parameters()
        keep_gradients_coalesced(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        keep_gradients_coalesced(self)

    def _fill_padding_idx_with_zero(self) -> None:
        _zero_padding(self)

    def parameters(self, recurse: bool = True) -> Iterator[torch.nn.Parameter]:
        """Iterates over the parameters, as any module does."""
        _introduce_to_opacus()
        return super().parameters(recurse)

    def forward(self, input: Tensor) -> Tensor:
        """Looks up a row for each id.

        Args:
            input: The ids, as an int32 or int64 tensor of any shape.

        Returns:
            The rows, in the shape ``(*input.shape, embedding_dim)``.

        Raises:
            IdError: An id lies outside the table. A GPU raises it later: see :func:`rowgrad.check`.
        """
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return self._torch_forward(self.weight, self.max_norm, input)
        else:  # TorchScript skips this branch, but not code after the `if`
            output = _direct.look_up(self, self._parameters.get("weight"), input)
            return self._own_forward(input) if output is None else output

    def _torch_forward(self, weight: Tensor, max_norm: float | None, input: Tensor) -> Tensor:
        return functional.embedding(
            input,
            weight,
            self.padding_idx,
            max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.sparse,
        )

    def _own_forward(self, input: Tensor) -> Tensor:
        weight = _weight_of(self)
        output = _torch_calls.look_up_rows(self, weight, input)
        return _look_up_otherwise(self, weight, "none", input) if output is None else output


class EmbeddingBag(torch.nn.EmbeddingBag):
    """A replacement for :class:`torch.nn.EmbeddingBag` that runs on rowgrad's kernels.

    It takes torch's arguments and has torch's state dict. It differs from torch's as
    :class:`Embedding` does, and a 16-bit table also takes float32 sample weights.
    """

    _table_name = ""  # for errors; `convert` sets it
    _kept_spelling: tuple[Any, str | None] = (None, None)  # see _torch_calls.py

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        shape = (num_embeddings, embedding_dim)
        weight = allocate(shape, dtype, device) if _weight is None else _weight
        options = (*shape, max_norm, norm_type, scale_grad_by_freq, mode, sparse)
        super().__init__(*options, weight, include_last_offset, padding_idx)
        if _weight is None:
            self.reset_parameters()
        keep_gradients_coalesced(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        keep_gradients_coalesced(self)

    def _fill_padding_idx_with_zero(self) -> None:
        _zero_padding(self)

    def parameters(self, recurse: bool = True) -> Iterator[torch.nn.Parameter]:
        """Iterates over the parameters, as any module does."""
        _introduce_to_opacus()
        return super().parameters(recurse)

    def __setattr__(self, name: str, value: Any) -> None:
        # Opacus refuses torch's class its functorch mode, which passes on only the first input.
        if name == "ft_compute_sample_grad" and type(self) is EmbeddingBag:
            raise NotImplementedError("Opacus's functorch mode does not support EmbeddingBag")
        super().__setattr__(name, value)

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Pools the rows of each bag of ids.

        Args:
            input: The ids, as int32 or int64. They are 2-D with a bag in each row, a jagged nested
                tensor, or 1-D with ``offsets``.
            offsets: The position at which each bag starts in 1-D ids. With ``include_last_offset``
                they end with the number of ids.
            per_sample_weights: A factor for each id, in the shape of ``input``. It needs
                ``mode="sum"``.

        Returns:
            A row of ``embedding_dim`` elements for each bag. An empty bag gives zeros.

        Raises:
            IdError: An id lies outside the table. A GPU raises it later: see :func:`rowgrad.check`.
            ArgumentError: The offsets decrease, or point past the ids.
        """
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return self._torch_forward(
                self.weight, self.max_norm, input, offsets, per_sample_weights
            )
        else:  # TorchScript skips this branch, but not code after the `if`
            return self._own_forward(input, offsets, per_sample_weights)

    def _torch_forward(
        self,
        weight: Tensor,
        max_norm: float | None,
        input: Tensor,
        offsets: Tensor | None,
        per_sample_weights: Tensor | None,
    ) -> Tensor:
        if per_sample_weights is not None and per_sample_weights.dtype == torch.float32:
            if weight.dtype == torch.float16 or weight.dtype == torch.bfloat16:
                per_sample_weights = per_sample_weights.to(weight.dtype)
        return functional.embedding_bag(
            input,
            weight,
            offsets,
            max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.mode,
            self.sparse,
            per_sample_weights,
            self.include_last_offset,
            self.padding_idx,
        )

    def _own_forward(self, input: Tensor, offsets: Tensor | None, weights: Tensor | None) -> Tensor:
        weight = _weight_of(self)
        output = _torch_calls.look_up_bags(self, weight, input, offsets, weights)
        if output is None:
            input, weights = single.without_gaps(input, weights)
            pooling = _torch_calls.pooling_of(self, weights)
            return _look_up_otherwise(self, weight, pooling, input, offsets, weights)
        return output


DropIn = Embedding | EmbeddingBag


def _introduce_to_opacus() -> None:
    _opacus.introduce(Embedding, torch.nn.Embedding)
    _opacus.introduce(EmbeddingBag, torch.nn.EmbeddingBag)


_introduce_to_opacus()


def _zero_padding(module: DropIn) -> None:
    if module.padding_idx is None:
        return
    with torch.no_grad():
        if is_dtensor(module.weight):
            from .._optim._sharded_parameter import zero_row

            zero_row(module.weight, module.padding_idx)
        else:
            module.weight[module.padding_idx].fill_(0)


def _weight_of(module: DropIn) -> Tensor:
    """Returns the weight without Module.__getattr__'s microsecond, unless it is parametrized."""
    found = module._parameters.get("weight")
    return module.weight if found is None else found


def _is_jit_tracing() -> bool:
    return not torch.compiler.is_compiling() and _torch_private.is_jit_tracing()


def _look_up_otherwise(
    module: DropIn, weight: Tensor, pooling: str | None, *inputs: Tensor | None
) -> Tensor:
    if (
        pooling is not None
        and is_dtensor(weight)
        and _torch_calls.spelling_of(module, weight, pooling)
    ):
        from . import _sharded  # DTensor is slow to import, and some builds lack it.

        return _sharded.look_up(module, weight, *inputs)
    if pooling not in (None, "none") and module.max_norm is None and is_for_onnx():
        return single.pool_for_onnx(table_name(module), module, weight, *inputs)
    return _through_torch(module, weight, *inputs)


def _through_torch(module: DropIn, weight: Tensor, *inputs: Tensor | None) -> Tensor:
    call: Callable[..., Tensor] = module._torch_forward
    if torch.compiler.is_compiling() or _is_jit_tracing() or not isinstance(weight, Tensor):
        return call(weight, module.max_norm, *inputs)
    keep_gradients_coalesced(module)
    try:
        if module.max_norm is not None:
            # Torch rescales rows before it has checked its input.
            with torch.no_grad():
                call(weight, None, *inputs)
        return call(weight, module.max_norm, *inputs)
    except (RuntimeError, ValueError, IndexError, TypeError, AssertionError) as error:
        error.args = (f"table '{table_name(module)}': {error}",)
        raise
