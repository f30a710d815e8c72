"""FBGEMM's variable batch sizes and its mask on the sample weights' gradient.

With variable sizes the bags go by feature, rank and sample. So one lookup serves all ranks, and
only its output has to be put in another order.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from .._errors import ArgumentError
from .._layout import Layout

RankSizes = Sequence[Sequence[int]]  # by feature, then rank


def feature_sizes(layout: Layout, sizes: RankSizes, offsets: Tensor) -> list[int]:
    """Checks the sizes, and returns each feature's number of bags over all the ranks."""
    what = f"{layout.label}: batch_size_per_feature_per_rank"
    if layout.unpooled:
        raise ArgumentError(f"{what} needs pooling, but the mode is NONE")
    if len(sizes) != len(layout.features):
        raise ArgumentError(f"{what} has {len(sizes)} lists for {len(layout.features)} features")
    for each in sizes:
        if len(each) == 0 or len(each) != len(sizes[0]):
            raise ArgumentError(f"{what} is {sizes}, but needs every rank for every feature")
        if not torch.compiler.is_compiling() and min(each) < 0:
            raise ArgumentError(f"{what} has the negative size {min(each)}")
    totals = [sum(each) for each in sizes]
    if sum(totals) + 1 != offsets.numel():
        raise ArgumentError(
            f"{what} adds up to {sum(totals)} bags, but there are {offsets.numel()} offsets"
        )
    return totals


def _part_lengths(layout: Layout, sizes: RankSizes) -> list[int]:
    pairs = zip(sizes, layout.feature_widths, strict=True)
    return [size * width for each, width in pairs for size in each]


def by_rank(layout: Layout, output: Tensor, sizes: RankSizes) -> Tensor:
    """Reorders an output that goes by feature and then rank, to go by rank and then feature."""
    ranks = len(sizes[0])
    if ranks == 1 or len(sizes) == 1:
        return output
    parts = output.split_with_sizes(_part_lengths(layout, sizes))
    return torch.cat([part for rank in range(ranks) for part in parts[rank::ranks]])


def write_into(
    layout: Layout, output: Tensor, sizes: RankSizes, target: Tensor, starts: Tensor
) -> Tensor:
    """Writes the output into `target`. Autograd sees that, so modules can fill one in turn."""
    if (target.dtype, target.device) != (output.dtype, output.device):
        raise ArgumentError(
            f"{layout.label}: vbe_output is {target.dtype} on {target.device}, but must be "
            f"{output.dtype} on {output.device}"
        )
    if not target.is_contiguous():
        raise ArgumentError(f"{layout.label}: vbe_output has the strides {target.stride()}")
    if starts.shape != (shape := (len(sizes[0]), len(sizes))) or starts.is_floating_point():
        raise ArgumentError(
            f"{layout.label}: vbe_output_offsets is {starts.dtype} of shape {tuple(starts.shape)}, "
            f"but must be integers of shape {shape}"
        )
    starts, lengths = starts.t().flatten(), _part_lengths(layout, sizes)
    if starts.is_cpu and not torch.compiler.is_compiling():
        _require_apart(layout, starts.tolist(), lengths, target.numel())
    counts = torch.tensor(lengths, device=output.device)
    shifts = starts.to(output.device) - (counts.cumsum(0) - counts)
    places = shifts.repeat_interleave(counts, output_size=output.numel())
    places += torch.arange(output.numel(), device=output.device)
    target.view(-1).index_copy_(0, places, output)
    return target


def _require_apart(layout: Layout, starts: list[int], lengths: list[int], room: int) -> None:
    end = 0
    for start, length in sorted(pair for pair in zip(starts, lengths, strict=True) if pair[1]):
        if start < end or start + length > room:
            raise ArgumentError(
                f"{layout.label}: vbe_output_offsets puts {length} values at {start}, which "
                f"overlaps another part or leaves the {room} values of vbe_output"
            )
        end = start + length


def mask_gradient(
    layout: Layout, weights: Tensor, wanted: Tensor, offsets: Tensor, sizes: Sequence[int] | None
) -> Tensor:
    """Returns the sample weights, with no gradient in the features that are not `wanted`."""
    features = len(layout.features)
    if wanted.shape != (features,):
        raise ArgumentError(
            f"{layout.label}: feature_requires_grad has the shape {tuple(wanted.shape)}, but there "
            f"are {features} features"
        )
    # The lookup names what is wrong with such inputs.
    is_malformed = offsets.dim() != 1 or offsets.numel() == 0 or weights.dim() != 1
    if is_malformed or offsets.device != weights.device or not weights.requires_grad:
        return weights
    # `bags` gets the first bag of each feature after the first.
    if sizes is None:
        bags = torch.arange(1, features, device=offsets.device) * ((len(offsets) - 1) // features)
    else:
        bags = torch.tensor([*itertools.accumulate(sizes)], device=offsets.device)[:-1]
    positions = torch.arange(len(weights), device=offsets.device)
    feature_of_id = torch.bucketize(positions, offsets[bags].long(), right=True)
    return torch.where(wanted.to(weights.device)[feature_of_id] != 0, weights, weights.detach())
