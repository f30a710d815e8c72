"""Ways round batches on which TorchRec itself fails, or trains wrongly."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor

Output: TypeAlias = KeyedTensor | dict[str, JaggedTensor]


class Mean(NamedTuple):
    """An output that the ranks have summed, and that must still be divided."""

    feature: str
    skips_from: int | None  # the table's rows, if ids outside it are left out


def is_empty(features: KeyedJaggedTensor) -> bool:
    return not any(features.stride_per_key())


def padded(features: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """Gives an empty batch one sample of empty bags, since TorchRec's reshapes need one."""
    keys = features.keys()
    lengths = features.lengths().new_zeros(len(keys))
    is_variable = features.variable_stride_per_key()
    return KeyedJaggedTensor(
        keys,
        features.values(),
        features.weights_or_none(),
        lengths,
        stride_per_key_per_rank=[[1] for _ in keys] if is_variable else None,
        inverse_indices=(keys, lengths.long()[:, None]) if is_variable else None,
    )


def unpadded(output: Output) -> Output:
    if isinstance(output, KeyedTensor):
        return KeyedTensor(output.keys(), output.length_per_key(), output.values()[:0])
    return {
        key: JaggedTensor(each.values(), each.weights_or_none(), each.lengths()[:0])
        for key, each in output.items()
    }


def _inverse_by_key(features: KeyedJaggedTensor) -> dict[str, Tensor]:
    """Returns each sample's bag within each feature, or {} if the batch sizes do not vary."""
    if not features.variable_stride_per_key():
        return {}
    return dict(zip(*features.inverse_indices(), strict=True))


def _bags_of_samples(features: KeyedJaggedTensor) -> Tensor:
    """Returns the index of each feature's bag for each sample, in a batch of variable sizes."""
    inverse = _inverse_by_key(features)
    firsts = itertools.accumulate(features.stride_per_key(), initial=0)
    pairs = zip(features.keys(), firsts, strict=False)
    return torch.stack([inverse[key] + first for key, first in pairs])


def expanded(features: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """Gives every sample a bag of its own, where a variable batch lets samples share one.

    On the CPU, TorchRec's backward pass for a shared sequence takes the samples' indices for a
    permutation, and loses gradients.
    """
    bags = _bags_of_samples(features).flatten().int()
    lengths, ids, _ = torch.ops.fbgemm.permute_1D_sparse_data(
        bags, features.lengths(), features.values()
    )
    return KeyedJaggedTensor(features.keys(), ids, lengths=lengths)


def _counts(features: KeyedJaggedTensor, mean: Mean, inverse: dict[str, Tensor]) -> Tensor:
    """Returns for each sample the number of ids that its mean is taken over."""
    bags = features[mean.feature]
    counts: Tensor = bags.lengths()
    if mean.skips_from is not None:
        is_inside = (bags.values() >= 0) & (bags.values() < mean.skips_from)
        inside = torch.constant_pad_nd(is_inside.cumsum(0, dtype=counts.dtype), (1, 0))
        counts = inside[bags.offsets()].diff()
    return counts[inverse[mean.feature]] if inverse else counts


def divisor(
    features: KeyedJaggedTensor, means: Sequence[Mean | None], widths: Tensor, total: int
) -> Tensor:
    """Returns what to divide each output by. `means` has None for those that need no division.

    TorchRec's own divisor also divides the outputs of tables that are sharded in other ways.
    """
    inverse = _inverse_by_key(features)
    found = {mean: _counts(features, mean, inverse) for mean in means if mean is not None}
    ones = torch.ones_like(next(iter(found.values())))
    columns = torch.stack([ones if mean is None else found[mean] for mean in means], dim=1)
    return columns.clamp(min=1).repeat_interleave(widths, dim=1, output_size=total)
