"""Many tables, with the two calls of TableBatchedEmbedding."""

import collections
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import ArgumentError
from .._features._named_inputs import Feature, read_features
from .._features._named_outputs import NamedOutputs, shaped_like_ids
from .._layout import SEQUENCE_POOLINGS, Layout
from . import checks
from .batched import Tables
from .table import Table


class _EitherCall(Tables):
    """TorchScript has one signature for a forward, so a subclass gives it one of the calls."""

    def __init__(
        self,
        layout: Layout,
        tables: Sequence[Table],
        output_dtype: torch.dtype | None,
        names: Sequence[str] | None,
    ) -> None:
        super().__init__(layout, tables, output_dtype)
        self.names = None if names is None else [*names]

    @torch.jit.export
    def trainable_table(self, name: str) -> Tensor:
        """Returns a table without a gradient, so that a forward written for training runs."""
        return self.table(name)

    def _call(self, ids: Any, offsets: Tensor | None, weights: Tensor | None, sizes: Any) -> Any:
        if offsets is not None:
            return self._look_up(ids, offsets, weights, sizes)
        if weights is not None or sizes is not None:
            raise TypeError("per_sample_weights and batch_sizes go with packed ids and offsets")
        return self.look_up_by_name(ids)

    def look_up_by_name(self, given: Any) -> Any:
        if self.names is None:
            raise ArgumentError(f"{self.label}: features that share a table have no names")
        features = read_features(self.names, self.poolings, given)
        found, pooled = {}, {}
        for feature, index, pooling in zip(
            features, self.feature_tables, self.poolings, strict=True
        ):
            table = self.tables[index]
            rows = _rows_of(table, feature, pooling).to(self._dtype())
            if pooling in SEQUENCE_POOLINGS:
                found[feature.name] = shaped_like_ids(feature, rows, table.width)
            else:
                found[feature.name] = pooled[feature.name] = rows
        side_by_side = torch.cat([*pooled.values()], 1) if pooled else None
        # A program that returned a class of ours could not be loaded without it. Dynamo cannot give
        # an OrderedDict an attribute.
        if checks.is_recorded() and not torch.compiler.is_dynamo_compiling():
            outputs: Any = collections.OrderedDict(found)
            if side_by_side is not None:
                outputs.pooled = side_by_side
            return outputs
        if side_by_side is not None:
            views = side_by_side.split_with_sizes([each.size(1) for each in pooled.values()], 1)
            found.update(zip(pooled, views, strict=True))
        return NamedOutputs(found, side_by_side)


def _rows_of(table: Table, feature: Feature, pooling: str) -> Tensor:
    label, ids, weights = f"feature '{feature.name}'", feature.ids.long(), feature.weights
    if weights is not None:
        ids, weights = checks.shaped_alike(label, weights, ids), weights.float()
    is_sequence = pooling in SEQUENCE_POOLINGS
    if feature.shape is None:
        offsets = checks.ordered(label, feature.closed_offsets().long(), ids.size(0))
        misses = (offsets[:1] != 0) | (offsets[-1:] != ids.size(0))
        problem = "its bags must start at its first id and end at its last"
        if not is_sequence:
            return table.pool(
                ids, checks.without(label, problem, misses, offsets), weights, pooling
            )
        ids = checks.without(label, problem, misses, ids)
    if is_sequence:
        rows = table.forward(ids)
        return rows if weights is None else rows * weights.unsqueeze(1)
    shape = [feature.bags, feature.bag_length()]
    return table.pool_even(
        ids.view(shape), None if weights is None else weights.view(shape), pooling
    )


class PackedTables(_EitherCall):
    def forward(
        self,
        ids: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        batch_sizes: list[int] | None = None,
    ) -> Tensor:
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            assert offsets is not None, "packed ids need their offsets"
            return self._look_up(ids, offsets, per_sample_weights, batch_sizes)
        else:  # TorchScript skips this branch, but not code after the `if`
            output: Tensor = self._call(ids, offsets, per_sample_weights, batch_sizes)
            return output


class NamedTables(_EitherCall):
    def forward(
        self,
        ids: dict[str, Tensor],
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        batch_sizes: list[int] | None = None,
    ) -> dict[str, Tensor]:
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            is_by_name = offsets is None and per_sample_weights is None and batch_sizes is None
            assert is_by_name, "a scripted module with named features takes only their ids"
            return self._look_up_tensors(ids)
        else:
            outputs: dict[str, Tensor] = self._call(ids, offsets, per_sample_weights, batch_sizes)
            return outputs

    def _look_up_tensors(self, given: dict[str, Tensor]) -> dict[str, Tensor]:
        """Serves as much of the call by name as TorchScript has types for."""
        names = self.names
        assert names is not None
        if sorted(given.keys()) != sorted(names):
            raise ArgumentError(f"got the features {given.keys()}, but needs {names}")
        outputs = {name: given[name] for name in names}  # each is replaced
        for index, table in enumerate(self.tables):
            for feature, name in enumerate(names):
                if self.feature_tables[feature] == index:
                    label, pooling = f"feature '{name}'", self.poolings[feature]
                    ids = checks.as_indices(label, "ids", given[name])
                    if pooling in ("none", "sequence"):
                        rows = table.rows_like(ids)
                    elif ids.dim() in (1, 2):
                        bags = ids.unsqueeze(1) if ids.dim() == 1 else ids
                        rows = table.pool_even(bags, None, pooling)
                    else:
                        raise ArgumentError(f"{label}: its ids are {ids.shape}, not 1-D or 2-D")
                    outputs[name] = rows.to(self._dtype())
        return outputs
