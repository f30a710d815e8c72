"""The training loop, and the scores on held-out examples."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from .data import Examples
from .progress import Progress


def step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Examples) -> Tensor:
    """`optimizer` is the dense network's. The tables are updated within backward."""
    optimizer.zero_grad()
    loss = binary_cross_entropy_with_logits(model(batch), batch.labels)
    torch.autograd.backward(loss)
    optimizer.step()
    return loss.detach()


def train(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    examples: Examples,
    epochs: int,
    batch_size: int,
    seed: int = 0,
) -> float:
    """Returns the mean loss over the last epoch."""
    device = next(model.parameters()).device
    shuffler = torch.Generator().manual_seed(seed)
    mean = math.nan
    with Progress("training", epochs * len(examples)) as progress:
        for epoch in range(epochs):
            total, seen = 0.0, 0
            for batch in examples.batches(batch_size, shuffler):
                total += step(model, optimizer, batch.to(device)).item() * len(batch)
                seen += len(batch)
                mean = total / seen
                progress.show(epoch * len(examples) + seen, f"epoch {epoch + 1}, loss {mean:.4f}")
    return mean


def evaluate(model: nn.Module, examples: Examples, batch_size: int) -> tuple[float, float]:
    """Returns the mean loss and the AUC."""
    device = next(model.parameters()).device
    with torch.no_grad():
        logits = torch.cat([model(each.to(device)).cpu() for each in examples.batches(batch_size)])
    loss = binary_cross_entropy_with_logits(logits, examples.labels)
    return loss.item(), auc(logits, examples.labels)


def auc(scores: Tensor, labels: Tensor) -> float:
    """The chance that a positive scores above a negative, a tie being half. NaN without both."""
    negatives, positives = scores[labels == 0].sort().values, scores[labels == 1]
    if len(negatives) == 0 or len(positives) == 0 or scores.isnan().any():
        return math.nan
    below = torch.searchsorted(negatives, positives)
    not_above = torch.searchsorted(negatives, positives, right=True)
    return int((below + not_above).sum()) / (2 * len(negatives) * len(positives))
