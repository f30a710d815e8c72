"""Builds and trains the small FBGEMM-style module that several tests use."""

import torch

from rowgrad.fbgemm import (
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)

HOST = (EmbeddingLocation.HOST, ComputeDevice.CPU)
DEVICE = (EmbeddingLocation.DEVICE, ComputeDevice.CUDA)
IDS, BAD_IDS = [1, 2, 1, 0, 2, 2], [1, 5, 1, -1, 2, 2]


def batch(ids=IDS):
    """Two bags for each of two features."""
    return torch.tensor(ids), torch.tensor([0, 2, 3, 4, 6])


def build(shapes=((5, 3), (4, 2)), place=None, **options):
    """On the default device. Row r holds 10r, 10r + 1 and so on."""
    place = place or (DEVICE if torch.get_default_device().type == "cuda" else HOST)
    module = SplitTableBatchedEmbeddingBagsCodegen([(*each, *place) for each in shapes], **options)
    for table in module.split_embedding_weights():
        table.copy_(10 * torch.arange(len(table))[:, None] + torch.arange(table.shape[1]))
    return module


def train(module, steps):
    for _ in range(steps):
        module(*batch()).sin().sum().backward()
    return module
