"""A copy of a model that needs none of our kernels."""

import collections
import copy
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from .._distributed import is_dtensor
from .._errors import ArgumentError
from .._layout import TableSpec
from .._plain import fbgemm, keyed, named, single
from .._plain.quantized import QuantizedTable, quantize
from .._plain.table import FloatTable, Table
from .._torch_private import FORWARD_HOOKS
from . import _keyed_contents
from ._convert import class_before
from ._drop_in import DropIn, Embedding, EmbeddingBag
from ._single_table import TorchModule
from ._table_batched import TableBatchedEmbedding

Module = torch.nn.Module

_SINGLE_FORWARDS = {
    kind.forward for kind in (Embedding, EmbeddingBag, torch.nn.Embedding, torch.nn.EmbeddingBag)
}
_DROP_IN_ATTRIBUTES = ("_table_name", "_kept_spelling", "_route")


def to_torch(model: Module, bits: int | None = None) -> Module:
    """Returns a copy of a model that is made of torch's own operators, for serving.

    :class:`Embedding` and :class:`EmbeddingBag` become torch's again, with their hooks and ties. A
    table-batched module becomes one for inference, with the same call and no optimizer state. The
    copy exports to ONNX, TorchScript and ``torch.export``, and what is exported runs without
    rowgrad.

    Args:
        model: The model, which does not change.
        bits: 8 or 4 quantises each table row by row, in torch's format. That includes torch's own
            ``Embedding`` and ``EmbeddingBag``, unless another kind of module shares the weight.

    Raises:
        ArgumentError: A table-batched module has a ``forward`` of its own, or its tables are
            sharded or on the meta device.
    """
    if bits not in (None, 4, 8):
        raise ArgumentError(f"bits is {bits!r}, but must be 8, 4 or None")
    return _Copier(model, bits).copy()


class _Copier:
    """Tells deepcopy what stands for each of our modules, so that it never copies one."""

    def __init__(self, model: Module, bits: int | None) -> None:
        self.model, self.bits = model, bits
        self.copies: dict[int, Any] = {}  # deepcopy's memo
        # Tied modules share these. The view keeps its address from being used again.
        self.stored: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}
        self.holders: dict[int, list[Module]] = collections.defaultdict(list)
        for module in model.modules():
            for parameter in module.parameters(recurse=False):
                self.holders[id(parameter)].append(module)

    def copy(self) -> Module:
        unfilled = []
        for path, module in self.model.named_modules():
            self._stand_in_for_attributes(module)
            if (found := self._replacement(path, module)) is not None:
                self.copies[id(module)], attributes = found
                unfilled.append((found[0], attributes))
        # Only now, since an attribute or a hook may refer to any of the modules.
        for new, attributes in unfilled:
            vars(new).update(copy.deepcopy(attributes, self.copies))
        return copy.deepcopy(self.model, self.copies)

    def _stand_in_for_attributes(self, module: Module) -> None:
        for attribute in vars(module).values():
            if isinstance(attribute, torch.optim.Optimizer):
                self.copies[id(attribute)] = None
            elif isinstance(attribute, Tensor) and not attribute.is_leaf:  # which deepcopy refuses
                self.copies[id(attribute)] = attribute.detach().clone()

    def _replacement(self, path: str, module: Module) -> tuple[Module, dict[str, Any]] | None:
        """A new module, and the attributes that it is to have copies of."""
        new: Module | None = self._batched(path, module)
        if new is None and isinstance(module, TorchModule) and self._quantizes(path, module):
            new = self._single(path, module)
        if new is not None:
            new.train(module.training)
            return new, {name: vars(module)[name] for name in FORWARD_HOOKS}
        if isinstance(module, DropIn) and (kind := class_before(module)) is not None:
            attributes = Module.__getstate__(module)  # type: ignore[no-untyped-call]
            kept = {
                name: each for name, each in attributes.items() if name not in _DROP_IN_ATTRIBUTES
            }
            return object.__new__(kind), kept
        return None

    def _batched(self, path: str, module: Any) -> Module | None:
        from ..fbgemm import _dense, _split_tables  # which import this package

        kinds = (
            TableBatchedEmbedding,
            _split_tables.SplitTables,
            _dense.DenseTableBatchedEmbeddingBagsCodegen,
        )
        if not isinstance(module, kinds):
            return None
        if all(_forward_of(module) is not kind.forward for kind in kinds):
            raise ArgumentError(
                f"{_called(path)} has a forward of its own, which to_torch would lose; let a "
                "module with that forward hold the tables as an attribute"
            )
        layout, dtype = module._layout.without_caches, module.output_dtype
        tables = [
            self._keyed_table(module, index)
            if spec.is_keyed
            else self._table(spec, layout.bad_ids != "fail", module._table_view(index))
            for index, spec in enumerate(layout.tables)
        ]
        if not isinstance(module, TableBatchedEmbedding):
            return fbgemm.SplitTables(layout, tables, dtype)
        kind = named.PackedTables if module._given_names is None else named.NamedTables
        return kind(layout, tables, dtype, module._feature_names)

    def _quantizes(self, path: str, module: TorchModule) -> bool:
        if self.bits is None:
            return False
        weight = module._parameters.get("weight")
        if _forward_of(module) not in _SINGLE_FORWARDS:
            reason = "has a forward of its own"
        elif weight is None and not parametrize.is_parametrized(module, "weight"):
            reason = "computes its weight in a hook"
        elif any(_forward_of(each) not in _SINGLE_FORWARDS for each in self.holders[id(weight)]):
            reason = "shares its weight with a module that needs it whole"
        elif module.embedding_dim == 0:
            reason = "has no columns"
        else:
            return True
        warnings.warn(f"{_called(path)} {reason}, so it is not quantised", stacklevel=5)
        return False

    def _single(self, path: str, module: TorchModule) -> Module:
        weight = module.weight.detach()
        if is_dtensor(weight):
            raise ArgumentError(f"{_called(path)} is sharded; gather it before it is quantised")
        if module.max_norm is not None:  # a lookup would do this to the rows that it reads
            every_row = torch.arange(len(weight), device=weight.device)
            weight = torch.embedding_renorm_(
                weight.clone(), every_row, module.max_norm, module.norm_type
            )
        table = self._table(
            single.spec_of(path or "weight", weight, module.padding_idx), False, weight
        )
        if isinstance(module, torch.nn.Embedding):
            return single.Embedding(table)
        return single.EmbeddingBag(table, module.mode, module.include_last_offset)

    def _keyed_table(self, module: Any, index: int) -> Table:
        keys, rows = _keyed_contents.keys_and_rows(module, index)
        spec, rows = module._layout.tables[index], torch.constant_pad_nd(rows, (0, 0, 1, 0))
        stored = self._table(spec._replace(rows=len(rows)), False, rows)
        return keyed.KeyedTable(spec, keys.to(rows.device), stored)

    def _table(self, spec: TableSpec, skips_bad_ids: bool, view: Tensor) -> Table:
        if view.is_meta:
            raise ArgumentError(f"table '{spec.name}' is on the meta device, and has no values")
        place = (view.device, view.data_ptr(), view.shape, view.stride(), view.dtype)
        if place not in self.stored:
            if self.bits is None:
                self.stored[place] = view, torch.nn.Parameter(view.clone(), requires_grad=False)
            else:
                self.stored[place] = view, quantize(spec.name, view, self.bits)
        stored = self.stored[place][1]
        if self.bits is None:
            return FloatTable(spec, skips_bad_ids, stored)
        return QuantizedTable(spec, skips_bad_ids, stored, self.bits, view.dtype)


def _forward_of(module: Module) -> Any:
    return vars(module).get("forward", type(module).forward)


def _called(path: str) -> str:
    return f"the module '{path}'" if path else "the module"
