"""Splits a lookup's output into views, one for each feature, with plain torch operators."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch_private
from .._layout import Layout
from ._named_inputs import Feature


class NamedOutputs(dict[str, Tensor]):
    """The result of a call by name: a dict from each feature's name to its output.

    The features are in the module's order. A pooled feature's output has a row for each sample. A
    sequence's has the shape of its ids followed by the table's width, and is a jagged nested tensor
    if its samples may differ in length.

    Args:
        features: The outputs by name, in any form that ``dict`` takes.
        pooled: The value of :attr:`pooled`.
    """

    def __init__(
        self,
        features: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]],
        pooled: Tensor | None = None,
    ) -> None:
        super().__init__(features)
        self._pooled = pooled

    @property
    def pooled(self) -> Tensor:
        """All the pooled features side by side, with a row for each sample.

        It costs no copy, since the features' own outputs are views of it. It raises
        ``AttributeError`` if no feature is pooled.
        """
        if self._pooled is None:
            raise AttributeError(
                "no feature is pooled, or these outputs were rebuilt from their entries"
            )
        return self._pooled


def _flatten(outputs: NamedOutputs) -> tuple[list[Any], list[str]]:
    pooled = [] if outputs._pooled is None else [outputs._pooled]
    return [*outputs.values(), *pooled], [*outputs.keys()]


def _flatten_with_keys(outputs: NamedOutputs) -> tuple[list[tuple[Any, Any]], list[str]]:
    leaves, names = _flatten(outputs)
    keys = [*map(_torch_private.ItemKey, names), _torch_private.AttributeKey("pooled")]
    return [*zip(keys, leaves, strict=False)], names


def _unflatten(children: Iterable[Any], names: list[str]) -> NamedOutputs:
    leaves = [*children]
    return NamedOutputs(dict(zip(names, leaves, strict=False)), *leaves[len(names) :])


NamedOutputs.__module__ = "rowgrad.nn"
_torch_private.register_container(
    NamedOutputs,
    _flatten,
    _unflatten,
    serialized_type_name="rowgrad.nn.NamedOutputs",
    flatten_with_keys_fn=_flatten_with_keys,
)
torch.serialization.add_safe_globals([NamedOutputs])


def split_output(
    layout: Layout, names: Sequence[str], features: Sequence[Feature], output: Tensor
) -> NamedOutputs:
    """Gives each feature its part of a packed call's output. Only sequences need `features`."""
    if layout.unpooled:
        return _split_rows(layout, features, output)
    if not layout.has_sequences:
        columns = _split(output, layout.feature_widths, 1)
        return NamedOutputs(dict(zip(names, columns, strict=True)), output)
    found: dict[str, Tensor] = {}
    triples = [*zip(features, layout.feature_widths, layout.is_sequence, strict=True)]
    sequences = [(feature, width) for feature, width, is_sequence in triples if is_sequence]
    others = [(feature, width) for feature, width, is_sequence in triples if not is_sequence]
    sizes = [others[0][0].bags * layout.output_width] if others else []
    parts = _split(output, sizes + [each.ids.numel() * width for each, width in sequences], 0)
    for (feature, width), part in zip(sequences, parts[len(sizes) :], strict=True):
        found[feature.name] = shaped_like_ids(feature, part, width)
    pooled = None
    if others:
        pooled = parts[0].view(others[0][0].bags, layout.output_width)
        columns = _split(pooled, [width for _, width in others], 1)
        for (feature, _), own in zip(others, columns, strict=True):
            found[feature.name] = own
    return NamedOutputs({name: found[name] for name in names}, pooled)


def _split_rows(layout: Layout, features: Sequence[Feature], output: Tensor) -> NamedOutputs:
    """Splits the output where no feature is pooled.

    The kernels then take no weights and give rows of one width, so this applies the weights and
    cuts narrower tables' rows to size.
    """
    found = {}
    parts = _split(output, [feature.ids.numel() for feature in features], 0)
    for feature, width, rows in zip(features, layout.feature_widths, parts, strict=True):
        if width != layout.output_width:
            rows = rows[:, :width].contiguous()
        if feature.weights is not None:
            rows = (rows * feature.weights.float()[:, None]).to(rows.dtype)
        found[feature.name] = shaped_like_ids(feature, rows, width)
    return NamedOutputs(found)


def _split(whole: Tensor, sizes: Sequence[int], dim: int) -> Sequence[Tensor]:
    """Splits with one operator, since the backward of every slice would fill a whole tensor."""
    return [whole] if len(sizes) == 1 else whole.split_with_sizes(sizes, dim)


def shaped_like_ids(feature: Feature, rows: Tensor, width: int) -> Tensor:
    """Gives a sequence's rows the shape of its ids, or their jagged structure."""
    if feature.shape is not None:
        return rows.view(*feature.shape, width)
    least, most = (None, None)
    if feature.jagged is not None:
        least, most = _torch_private.known_lengths(feature.jagged)
    return torch.nested.nested_tensor_from_jagged(
        rows.view(feature.ids.numel(), width),
        feature.closed_offsets(),
        min_seqlen=least,
        max_seqlen=most,
    )
