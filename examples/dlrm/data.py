"""Click logs in Criteo's format, read from a file or generated."""

import itertools
import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from .criteo import CATEGORIES, COUNTS, read_fields
from .records import DataError


@dataclass(frozen=True)
class Examples:
    """A batch or a whole log. Each example takes 160 bytes."""

    labels: Tensor  # [n]: 0 or 1
    counts: Tensor  # [n, COUNTS]: on a logarithmic scale
    categories: Tensor  # [n, CATEGORIES]: a row of each column's table, 0 if the field was empty

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, which: slice | Tensor) -> "Examples":
        return Examples(self.labels[which], self.counts[which], self.categories[which])

    def to(self, device: torch.device | str) -> "Examples":
        return Examples(self.labels.to(device), self.counts.to(device), self.categories.to(device))

    def bags(self) -> tuple[Tensor, Tensor]:
        """Ids and offsets for a table-batched module: by column, and one id in each bag."""
        ids = self.categories.t().flatten()
        return ids, torch.arange(len(ids) + 1, dtype=ids.dtype, device=ids.device)

    def batches(self, size: int, shuffler: torch.Generator | None = None) -> Iterator["Examples"]:
        order = None if shuffler is None else torch.randperm(len(self), generator=shuffler)
        for start in range(0, len(self), size):
            part = slice(start, start + size)
            yield self[part if order is None else order[part]]

    def split(self) -> tuple["Examples", "Examples"]:
        """Holds out the last tenth, which in a log is the latest."""
        cut = len(self) - math.ceil(len(self) / 10)
        return self[:cut], self[cut:]


def generate(count: int, rows: int, seed: int = 0) -> Examples:
    """Skewed ids, as in real logs. Each id and count has a hidden effect on the odds of a click."""
    generator = torch.Generator().manual_seed(seed)
    effects = 0.5 * torch.randn(CATEGORIES, rows, generator=generator)
    slopes = 0.3 * torch.randn(COUNTS, generator=generator)
    # The columns have from a few values up to `rows`.
    sizes = rows ** torch.linspace(0.2, 1, CATEGORIES)
    draws = torch.rand(count, CATEGORIES, generator=generator)
    categories = (sizes**draws).int().clamp(max=rows - 1)
    counts = 4 * torch.rand(count, COUNTS, generator=generator)
    logits = effects[torch.arange(CATEGORIES), categories].sum(1) + counts @ slopes
    labels = torch.bernoulli((logits - logits.mean() - 1).sigmoid(), generator=generator)
    return Examples(labels, counts, categories)


def read_criteo(path: Path, rows: int, limit: int | None = None) -> Examples:
    """Reads up to `limit` examples, a line at a time, and folds the categories into `rows`."""
    labels, counts, categories = array("f"), array("f"), array("i")
    for fields in itertools.islice(read_fields(path), limit):
        labels.append(int(fields[0]))
        counts.extend([_scaled(int(text)) if text else 0 for text in fields[1 : 1 + COUNTS]])
        categories.extend(
            [1 + int(text, 16) % (rows - 1) if text else 0 for text in fields[1 + COUNTS :]]
        )
    if not labels:
        raise DataError(f"{path} has no examples")
    return Examples(
        torch.frombuffer(labels, dtype=torch.float32),
        torch.frombuffer(counts, dtype=torch.float32).view(-1, COUNTS),
        torch.frombuffer(categories, dtype=torch.int32).view(-1, CATEGORIES),
    )


def _scaled(count: int) -> float:
    return math.copysign(math.log1p(abs(count)), count)
