"""Reads each feature's ids, in whatever form they come, with plain torch operators.

It checks what shapes and dtypes tell. The values of lengths and offsets are for _packing.py.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch_private
from .._errors import ArgumentError
from .._kernels import INDEX_DTYPES
from .._layout import SEQUENCE_POOLINGS


class Bags(NamedTuple):
    """One feature's input to a call by name, for bags that differ in length or have weights.

    Give ``lengths`` or ``offsets``, and not both. With neither, the shape of ``ids`` defines the
    bags, as it does for a plain tensor.

    Attributes:
        ids: The ids, as int32 or int64. With lengths or offsets they must be 1-D.
        weights: A floating-point factor for each id, in the shape of ``ids``. Max pooling takes
            none.
        lengths: The number of ids in each sample's bag.
        offsets: The position in ``ids`` at which each sample's bag starts.
        include_last_offset: Whether the offsets end with the number of ids, as for torch's
            ``EmbeddingBag``. It may be left out if another pooled feature tells the batch size.
    """

    ids: Tensor
    # Before the bounds, so that lengths and offsets, which look alike, are given by keyword.
    weights: Tensor | None = None
    lengths: Tensor | None = None
    offsets: Tensor | None = None
    include_last_offset: bool | None = None


Bags.__module__ = "rowgrad.nn"
_torch_private.register_named_tuple(Bags, serialized_type_name="rowgrad.nn.Bags")
torch.serialization.add_safe_globals([Bags])  # a saved program holds its example inputs


class Feature(NamedTuple):
    """One feature's input. It has a shape, lengths or offsets."""

    name: str
    ids: Tensor  # flat
    weights: Tensor | None  # flat
    bags: int  # the number of samples
    shape: Sequence[int] | None = None
    lengths: Tensor | None = None
    offsets: Tensor | None = None  # with the closing one
    jagged: Tensor | None = None  # the ids, if they came as a nested tensor

    def closed_offsets(self) -> Tensor:
        if self.offsets is not None:
            return self.offsets
        if self.lengths is not None:
            return torch.nn.functional.pad(self.lengths.cumsum(0), (1, 0))
        return torch.arange(self.bags + 1, device=self.ids.device) * self.bag_length()

    def bag_length(self) -> int:
        """Returns the length of every bag of a pooled feature that has a shape."""
        assert self.shape is not None
        return self.shape[1] if len(self.shape) == 2 else 1


def refuse(name: str, problem: str) -> ArgumentError:
    return ArgumentError(f"feature '{name}': {problem}")


def read_features(names: Sequence[str], poolings: Sequence[str], given: Any) -> list[Feature]:
    """Reads a mapping or a KeyedJaggedTensor, and returns the features in the order of `names`."""
    if _is_keyed_jagged(given):
        given = _split_by_key(given)
    elif not isinstance(given, Mapping):
        raise TypeError(
            f"got a {type(given).__name__} and no offsets; pass a mapping from each feature's name "
            "to its ids, a KeyedJaggedTensor, or packed ids with their offsets"
        )
    _require_names(names, [*given.keys()])
    features: list[Any] = []
    waiting = []  # the features whose offsets can be read only once the batch size is known
    pooled = None  # the first pooled feature, which tells that size
    for name, pooling in zip(names, poolings, strict=True):
        value = given[name]
        if isinstance(value, Bags) and value.offsets is not None:
            if value.include_last_offset is None:
                waiting.append(len(features))
                features.append(None)
                continue
        features.append(feature := _read(name, pooling, value))
        if pooling in SEQUENCE_POOLINGS:
            continue
        if pooled is None:
            pooled = feature
        elif feature.bags != pooled.bags:
            raise refuse(name, f"it has {feature.bags} samples, but {_samples_of(pooled)}")
    for index in waiting:
        name = names[index]
        features[index] = _read(name, poolings[index], _with_convention(name, given[name], pooled))
    return features


def read_packed(names: Sequence[str], poolings: Sequence[str], given: Any) -> Feature | None:
    """Reads a KeyedJaggedTensor as one Feature if it is a packed batch, or returns None."""
    if not _is_keyed_jagged(given) or [*given.keys()] != [*names] or _has_own_sizes(given):
        return None
    weights = _weights_of(given)
    if any(
        each in SEQUENCE_POOLINGS or (each == "max" and weights is not None) for each in poolings
    ):
        return None
    _keyed_sizes(given)  # for its checks
    bags = Bags(given.values(), weights, given.lengths())
    return _read("', '".join(names), "sum", bags)  # an error then names all the features


def _require_names(names: Sequence[str], given: Sequence[Any]) -> None:
    if len(given) == len(names) and set(given) == set(names):
        return
    missing = [f"'{name}' is missing" for name in names if name not in given]
    unknown = [f"{name!r} is unknown" for name in given if name not in names]
    raise ArgumentError(
        f"feature {', and '.join(missing + unknown)}; the features are {', '.join(names)}"
    )


def _samples_of(feature: Feature) -> str:
    return f"feature '{feature.name}' has {feature.bags} samples"


def _with_convention(name: str, given: Bags, pooled: Feature | None) -> Bags:
    """Works out from the batch size whether the offsets have the closing one.

    Their values cannot tell, since a closing offset looks like the start of an empty last bag.
    """
    if pooled is None:
        raise refuse(
            name,
            "its offsets may or may not end with the closing one, and no pooled feature tells the "
            "batch size; give Bags include_last_offset=True or False, or give it lengths",
        )
    count = _indices(name, "offsets", given.offsets).numel()
    if count != pooled.bags and count != pooled.bags + 1:
        raise refuse(name, f"it has {count} offsets, but {_samples_of(pooled)}")
    is_closed = False if count == pooled.bags else True  # a compiler's symbol becomes a bool
    return Bags(given.ids, given.weights, given.lengths, given.offsets, is_closed)


def _read(name: str, pooling: str, given: Any) -> Feature:
    ids, weights = given, None
    if not isinstance(given, Tensor):
        if not isinstance(given, Bags) and hasattr(given, "lengths") and hasattr(given, "values"):
            given = Bags(given.values(), _weights_of(given), given.lengths())  # a JaggedTensor
        if not isinstance(given, Bags):
            raise refuse(
                name, f"got a {type(given).__name__}, but needs a tensor or rowgrad.nn.Bags"
            )
        ids, weights = given.ids, given.weights
        if weights is not None:
            _require_weights(name, pooling, weights)
        if given.lengths is not None or given.offsets is not None:
            return _read_bounded(name, given)
    if _torch_private.is_jagged(ids):
        return _read_jagged(name, ids, weights)
    if _indices(name, "ids", ids).is_nested:
        raise refuse(name, "a nested tensor must have layout=torch.jagged")
    shape = ids.shape
    if not 1 <= len(shape) <= 2 and pooling not in SEQUENCE_POOLINGS:
        raise refuse(name, f"its ids have the shape {tuple(shape)}, but must be 1-D or 2-D")
    if weights is not None:
        weights = _shaped_like(name, weights, ids).flatten()
    flat = ids if len(shape) == 1 else ids.flatten()
    return Feature(name, flat, weights, shape[0] if shape else 1, shape)


def _read_bounded(name: str, given: Bags) -> Feature:
    ids, weights, lengths, offsets, is_closed = given
    ids = _vector(name, "ids", ids)
    if weights is not None:
        weights = _shaped_like(name, weights, ids)
    if offsets is None:
        lengths = _vector(name, "lengths", lengths)
        return Feature(name, ids, weights, lengths.numel(), None, lengths)
    if lengths is not None:
        raise refuse(name, "it has both lengths and offsets; give one of them")
    offsets = _vector(name, "offsets", offsets)
    if not is_closed:
        offsets = torch.cat([offsets, offsets.new_full((1,), ids.numel())])
    elif offsets.numel() == 0:
        raise refuse(name, "it has no offsets, but needs one more than there are bags")
    return Feature(name, ids, weights, offsets.numel() - 1, None, None, offsets)


def _read_jagged(name: str, ids: Any, weights: Any) -> Feature:
    if ids.lengths() is not None:  # there are gaps between its samples
        ids = ids.contiguous()
    values, offsets = _torch_private.jagged_parts(ids)
    if _indices(name, "ids", values).dim() != 1:
        raise refuse(name, f"its jagged ids have {values.dim() + 1} dimensions, but must have 2")
    if weights is not None:
        if _torch_private.is_jagged(weights):
            weights = weights if weights.lengths() is None else weights.contiguous()
            if not _are_bounded_alike(weights, ids):
                raise refuse(name, "its jagged weights must share the offsets of its ids")
            weights = weights.values()
        weights = _shaped_like(name, weights, values)
    return Feature(name, values, weights, offsets.numel() - 1, None, None, offsets, ids)


def _are_bounded_alike(first: Any, second: Any) -> bool:
    if first.shape == second.shape:
        return True
    return not torch.compiler.is_compiling() and torch.equal(first.offsets(), second.offsets())


def _indices(name: str, what: str, given: Any) -> Tensor:
    if isinstance(given, Tensor) and given.dtype in INDEX_DTYPES:
        return given
    raise refuse(name, f"its {what} are {_kind_of(given)}, but must be int32 or int64 tensors")


def _vector(name: str, what: str, given: Any) -> Tensor:
    tensor = _indices(name, what, given)
    if tensor.dim() != 1:
        raise refuse(name, f"the {what} of its Bags have the shape {tuple(tensor.shape)}, not 1-D")
    return tensor


def _require_weights(name: str, pooling: str, weights: Any) -> None:
    if not (isinstance(weights, Tensor) and weights.is_floating_point()):
        raise refuse(
            name,
            f"its weights are {_kind_of(weights)}, but must be floating point; Bags takes lengths "
            "and offsets by keyword",
        )
    if pooling == "max":
        raise refuse(name, "it has weights, which do not go with the pooling 'max'")


def _shaped_like(name: str, weights: Tensor, ids: Tensor) -> Tensor:
    if weights.is_nested or weights.shape != ids.shape:
        found = "are nested" if weights.is_nested else f"have the shape {tuple(weights.shape)}"
        raise refuse(name, f"its weights {found}, but its ids have the shape {tuple(ids.shape)}")
    return weights


def _kind_of(given: Any) -> str:
    return str(given.dtype) if isinstance(given, Tensor) else f"a {type(given).__name__}"


# TorchRec's KeyedJaggedTensor is known by its methods, so that TorchRec need not be installed.


def _is_keyed_jagged(given: Any) -> bool:
    return not isinstance(given, dict) and hasattr(given, "keys") and hasattr(given, "lengths")


def _weights_of(given: Any) -> Any:
    return given.weights_or_none() if hasattr(given, "weights_or_none") else None


def _has_own_sizes(given: Any) -> bool:
    return hasattr(given, "variable_stride_per_key") and given.variable_stride_per_key()


def _keyed_sizes(given: Any) -> list[int]:
    """The number of samples of each key."""
    if hasattr(given, "inverse_indices_or_none") and given.inverse_indices_or_none() is not None:
        raise ArgumentError(
            "the KeyedJaggedTensor has inverse_indices; give each feature a bag for every sample"
        )
    if _has_own_sizes(given):
        return [*given.stride_per_key()]
    keys, bags = len(given.keys()), given.lengths().numel()
    if keys and bags % keys:
        raise ArgumentError(f"the KeyedJaggedTensor has {bags} lengths for its {keys} keys")
    return [bags // keys for _ in range(keys)]


def _split_by_key(given: Any) -> dict[str, Bags]:
    """Splits a KeyedJaggedTensor. That waits for a GPU unless it knows each key's number of ids."""
    keys, ids, weights = [*given.keys()], given.values(), _weights_of(given)
    if len(set(keys)) < len(keys):
        raise ArgumentError(f"the KeyedJaggedTensor repeats a key: {', '.join(keys)}")
    if not keys:
        return {}
    lengths = given.lengths().flatten().split_with_sizes(_keyed_sizes(given))
    counts = given.length_per_key_or_none() if hasattr(given, "length_per_key_or_none") else None
    if counts is None:
        counts = torch.stack([each.sum() for each in lengths]).tolist()
    if not torch.compiler.is_compiling() and (sum(counts) != ids.numel() or min(counts) < 0):
        raise ArgumentError(
            f"the KeyedJaggedTensor has {ids.numel()} values, but the lengths of its keys add up "
            f"to {dict(zip(keys, counts, strict=True))}"
        )
    weights_by_key = [None] * len(keys) if weights is None else weights.split_with_sizes(counts)
    parts = zip(keys, ids.split_with_sizes(counts), weights_by_key, lengths, strict=True)
    return {key: Bags(*fields) for key, *fields in parts}
