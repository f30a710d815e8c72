"""The parameter of a table in host memory, which is brought up to date whenever it is used."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torchrec.distributed.composable.table_batched_embedding_slice import TableBatchedEmbeddingSlice

from ._tables import ShardTables

# These read no values, and a training loop may call them in every step. `__get__` stands for every
# attribute, of which only those in _VIEWS give values.
_WITHOUT_VALUES = frozenset(
    "__get__ __set__ __len__ dim element_size get_device is_complex is_contiguous "
    "is_floating_point ndimension nelement numel requires_grad_ size stride".split()
)
_VIEWS = tuple(getattr(Tensor, name).__get__ for name in ("T", "mT", "H", "mH", "real"))


class CachedParameter(TableBatchedEmbeddingSlice):
    _tables: ShardTables | None = None

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", "") not in _WITHOUT_VALUES or function in _VIEWS:
            for parameter in _parameters_in([args, *(kwargs or {}).values()]):
                parameter._refresh()
        plainly: Any = nn.Parameter.__torch_function__
        return plainly(function, types, args, kwargs or {})

    def _refresh(self) -> None:
        if self._tables is not None:
            self._tables.reset_cache_states()

    @property
    def data(self) -> Tensor:
        """A view that every step keeps up to date, since a write through `.data` goes unnoticed."""
        assert self._tables is not None and self._tables._homes is not None
        whole = self._tables._homes.view(None, "weight", None, "live", on_device=True)
        return whole[self._start_offset : self._end_offset].view(self.shape)

    @data.setter
    def data(self, value: Tensor) -> None:
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]

    def __deepcopy__(self, memo: Any) -> Any:
        self._refresh()
        return super().__deepcopy__(memo)


def _parameters_in(arguments: Any) -> Iterator[CachedParameter]:
    if isinstance(arguments, CachedParameter):
        yield arguments
    elif isinstance(arguments, (list, tuple)):
        for each in arguments:
            yield from _parameters_in(each)
