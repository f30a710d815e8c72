"""Packs the features of a call by name into one batch for the kernels.

Packed, a length or an offset that does not fit its own feature's ids would take some of the next
feature's. So each is checked first: the CPU raises at once, and a GPU, which must not wait, puts a
negative offset in its place for the kernel to report.
"""

import array
import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch_private
from .._autograd import _ops
from .._devices import upload
from .._errors import ArgumentError
from .._kernels import Batch
from .._layout import Layout
from ._named_inputs import Feature, refuse


def pack(layout: Layout, features: Sequence[Feature], device: torch.device) -> Batch:
    names, lengths, offsets, counts, sizes, are_sequences = [], [], [], [], [], []
    is_weighted = False
    for index, feature in enumerate(features):
        _require_device(feature, device)
        count, is_sequence = feature.ids.numel(), layout.unpooled or layout.is_sequence[index]
        names.append(feature.name)
        lengths.append(feature.lengths)
        # A jagged sequence's offsets only pass through to its output.
        offsets.append(None if is_sequence and feature.jagged is not None else feature.offsets)
        counts.append(count)
        sizes.append(1 if layout.unpooled else count if is_sequence else feature.bags)
        are_sequences.append(is_sequence)
        is_weighted = is_weighted or feature.weights is not None

    ids, weights = _joined([feature.ids for feature in features]), None
    if is_weighted and not layout.unpooled:
        weights = _joined([_weights_or_ones(feature) for feature in features])
    join = join_offsets_op if _torch_private.is_watched() or ids.is_meta else _join_offsets
    joined = join(ids, names, lengths, offsets, counts, sizes, are_sequences)
    return Batch(ids, joined, weights, None, sizes if layout.has_sequences else None)


def with_feature_named(message: str, names: Sequence[str], features: Sequence[Feature]) -> str:
    """Rewrites a kernel's error to name the feature, and to count positions within it."""

    def named(found: re.Match[str]) -> str:
        position, index = int(found[1]), int(found[2])
        if len(features) == len(names):
            position -= sum(feature.ids.numel() for feature in features[:index])
        return f"position {position} (feature '{names[index]}')"

    return re.sub(r"position (\d+) \(feature (\d+)\)", named, message)


def _require_device(feature: Feature, device: torch.device) -> None:
    for tensor in (feature.ids, feature.weights, feature.lengths, feature.offsets):
        if tensor is not None and tensor.device != device:
            raise refuse(feature.name, f"an input is on {tensor.device}, but the table on {device}")


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _weights_or_ones(feature: Feature) -> Tensor:
    if feature.weights is None:
        return torch.ones_like(feature.ids, dtype=torch.float32)
    return feature.weights.float()


class _Span(NamedTuple):
    """A feature's place in the batch."""

    name: str
    lengths: Tensor | None
    offsets: Tensor | None
    id_count: int
    size: int  # its number of bags for the kernels
    is_sequence: bool
    start: int  # of its ids

    def bag_length(self) -> int | None:
        """The length of every bag, unless its bounds decide that."""
        if self.is_sequence or (self.lengths is None and self.offsets is None):
            return self.id_count // self.size if self.size else 1
        return None


def _join_offsets(ids: Tensor, *columns: Any) -> Tensor:
    """Returns the whole batch's offsets. `columns` are the lists that join_offsets_op takes.

    Features of one form are handled together, so that few operators run however many there are.
    """
    _names, _lengths, _offsets, counts, *_ = columns
    starts = itertools.accumulate(counts, initial=0)
    spans = [*map(_Span, *columns, starts)]
    bag_lengths, device = [span.bag_length() for span in spans], ids.device
    for span in spans:
        # Even a GPU raises for this now, since there is no offset to make negative.
        if span.size == 0 and span.id_count:
            raise refuse(span.name, f"it has {span.id_count} ids, but no bag")

    ends: dict[str, Tensor] = {}
    ragged = [
        span
        for span, bag_length in zip(spans, bag_lengths, strict=True)
        if bag_length is None and span.size
    ]
    for has_lengths in (True, False):
        if alike := [span for span in ragged if (span.lengths is not None) == has_lengths]:
            rows = _ends_of(alike)[0].unbind()
            ends.update(zip((span.name for span in alike), rows, strict=True))

    # Neighbours whose bags have one length share a part. The first part has the leading 0 too.
    parts: list[Tensor] = []
    for bag_length, pairs in itertools.groupby(
        zip(bag_lengths, spans, strict=True), lambda pair: pair[0]
    ):
        neighbours = [span for _, span in pairs]
        start, end = neighbours[0].start, neighbours[-1].start + neighbours[-1].id_count
        if bag_length:
            parts.append(
                torch.arange(start + bag_length * bool(parts), end + 1, bag_length, device=device)
            )
            continue
        if not parts:
            parts.append(torch.zeros(1, dtype=torch.int64, device=device))
        if bag_length is None:
            parts += [ends[span.name] for span in neighbours if span.size]
        else:
            parts.append(torch.full((sum(span.size for span in neighbours),), start, device=device))
    joined = _joined(parts)

    first_bag = 0
    for span in spans:
        if span.is_sequence and (span.lengths is not None or span.offsets is not None):
            _check_sequence(span, joined, first_bag + min(span.size, 1))
        first_bag += span.size
    return joined


def _check_sequence(span: _Span, joined: Tensor, position: int) -> None:
    """Checks a sequence's bounds, which go straight to its output and never reach the kernels."""
    bags = len(span.lengths) if span.lengths is not None else len(span.offsets) - 1  # type: ignore[arg-type]
    if bags == 0:
        if span.id_count:
            raise refuse(span.name, f"it has {span.id_count} ids, but no bag")
    elif (misfits := _ends_of([span])[1]) is not None:
        joined[position].masked_fill_(misfits[0, 0], -1)


def _ends_of(spans: Sequence[_Span]) -> tuple[Tensor, Tensor | None]:
    """Returns where each bag ends in the batch, with a row for each feature.

    The features have the same form and number of bags, which is not 0. If a feature's bounds do not
    fit its ids, the CPU raises. A GPU sets its row to -1, and also returns a flag for each feature.
    """
    has_lengths = spans[0].lengths is not None
    bounds = torch.stack([span.lengths if has_lengths else span.offsets for span in spans])  # type: ignore[misc]
    if has_lengths:
        ends = bounds.cumsum(1)
        misfits = bounds.amin(1, keepdim=True) < 0
    else:
        ends = bounds[:, 1:]
        misfits = (ends < bounds[:, :-1]).any(1, keepdim=True) | (bounds[:, :1] != 0)
    numbers = array.array("q", [each for span in spans for each in (span.id_count, span.start)])
    counts, starts = (
        upload(numbers.tobytes(), ends.device).view(torch.int64).view(-1, 2, 1).unbind(1)
    )
    misfits |= ends[:, -1:] != counts
    ends = ends + starts
    if not _can_raise_now(ends):
        return ends.masked_fill_(misfits, -1), misfits
    for span, (is_misfit,) in zip(spans, misfits.tolist(), strict=True):
        if is_misfit:
            raise _misfit_error(span)
    return ends, None


def _can_raise_now(tensor: Tensor) -> bool:
    return tensor.is_cpu


def _misfit_error(span: _Span) -> ArgumentError:
    if span.lengths is not None:
        lengths = span.lengths.tolist()
        if (least := min(lengths)) < 0:
            problem = f"lengths[{lengths.index(least)}] is {least}, but must not be negative"
        else:
            problem = f"its lengths add up to {sum(lengths)}, but it has {span.id_count} ids"
        return refuse(span.name, problem)
    assert span.offsets is not None
    offsets = span.offsets.tolist()
    if offsets[0] != 0:
        return refuse(span.name, f"offsets[0] is {offsets[0]}, but must be 0")
    for index, (before, offset) in enumerate(itertools.pairwise(offsets), 1):
        if not before <= offset <= span.id_count:
            limits = f"from {before}, the one before, to {span.id_count}, the number of ids"
            return refuse(span.name, f"offsets[{index}] is {offset}, but must be {limits}")
    return refuse(
        span.name,
        f"its last offset is {offsets[-1]}, but it has {span.id_count} ids; for offsets without "
        "the closing one, give Bags include_last_offset=False",
    )


# The offsets of the packed `ids`. Each list has an element for each feature, as in _Span.
join_offsets_op = _ops.define(
    "join_offsets(Tensor ids, str[] names, Tensor?[] lengths, Tensor?[] offsets, SymInt[] counts, "
    "SymInt[] sizes, bool[] are_sequences) -> Tensor",
    _join_offsets,
    lambda ids, *columns: ids.new_empty(sum(columns[4]) + 1, dtype=torch.int64),
)
