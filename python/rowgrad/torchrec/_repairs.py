"""Ways round batches on which TorchRec itself fails, or trains wrongly."""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor

Output: TypeAlias = KeyedTensor | dict[str, JaggedTensor]


def is_empty(features: KeyedJaggedTensor) -> bool:
    return not any(features.stride_per_key())


def padded(features: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """Several of TorchRec's reshapes need a sample. One of empty bags trains nothing."""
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


def _bags_of_samples(features: KeyedJaggedTensor, keys: Sequence[str]) -> Tensor:
    """By key and sample, the bag's index, where each feature has a batch size of its own."""
    names, inverse = features.inverse_indices()
    firsts, first = {}, 0
    for key, size in zip(features.keys(), features.stride_per_key(), strict=True):
        firsts[key], first = first, first + size
    return torch.stack([inverse[names.index(key)] + firsts[key] for key in keys])


def expanded(features: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """With a bag for every sample. On the CPU, TorchRec's backward pass for a sequence that serves
    several samples takes their indices for a permutation, and loses gradients."""
    bags = _bags_of_samples(features, features.keys()).flatten().int()
    lengths, ids, _ = torch.ops.fbgemm.permute_1D_sparse_data(
        bags, features.lengths(), features.values()
    )
    return KeyedJaggedTensor(features.keys(), ids, lengths=lengths)


def divisor(
    features: KeyedJaggedTensor, means: Sequence[str | None], widths: Tensor, total: int
) -> Tensor:
    """Of each output. `means` has its feature if it is a mean that was summed over ranks.

    TorchRec's own also divides the outputs of tables that are sharded in other ways.
    """
    keys = [key for key in means if key is not None]
    if features.variable_stride_per_key():
        counts = features.lengths()[_bags_of_samples(features, keys)].unbind()
    else:
        by_key = features.lengths().view(len(features.keys()), features.stride())
        counts = tuple(by_key[features.keys().index(key)] for key in keys)
    found, ones = dict(zip(keys, counts, strict=True)), torch.ones_like(counts[0])
    columns = torch.stack([ones if key is None else found[key] for key in means], dim=1)
    return columns.clamp(min=1).repeat_interleave(widths, dim=1, output_size=total)
