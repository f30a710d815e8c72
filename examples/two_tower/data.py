"""Each user's items in order, and the examples that training makes of them."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from .readers import Pair
from .serve import HISTORY, PADDING, Catalogue


def catalogue_of(pairs: Iterable[Pair]) -> Catalogue:
    """Numbers the users and items. Only a user's first meeting with an item counts."""
    ids: dict[str, int] = {}
    histories: dict[str, list[int]] = {}
    for user, item in dict.fromkeys(pairs):
        histories.setdefault(user, []).append(ids.setdefault(item, PADDING + 1 + len(ids)))
    return Catalogue([*histories], ["", *ids], [*histories.values()])


def hold_out(catalogue: Catalogue) -> tuple[list[list[int]], dict[int, int]]:
    """The histories to train on, and the last item of each user who has several."""
    last = {user: items[-1] for user, items in enumerate(catalogue.histories) if len(items) > 1}
    return [items[:-1] or items for items in catalogue.histories], last


class Batch(NamedTuple):
    user: Tensor  # [B]
    history: Tensor  # [B, HISTORY]: the items before, with padding on the left
    item: Tensor  # [B]: the one that came next
    share: Tensor  # [B]: that item's share of all the interactions


class Examples(Dataset[Batch]):
    """Has an example for each interaction. Indexing it with a tensor gives a whole batch."""

    def __init__(self, histories: list[list[int]], items: int) -> None:
        lengths = torch.tensor([len(each) for each in histories])
        self._users = torch.repeat_interleave(lengths)
        self._starts = lengths.cumsum(0) - lengths
        self._items = torch.tensor([item for each in histories for item in each])
        self.shares = self._items.bincount(minlength=items) / len(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, numbers: Tensor) -> Batch:
        users, items = self._users[numbers], self._items[numbers]
        before = numbers[:, None] + torch.arange(-HISTORY, 0)
        is_own = before >= self._starts[users, None]
        history = self._items[before.clamp(min=0)].where(is_own, PADDING)
        return Batch(users, history, items, self.shares[items])

    def batches(self, size: int, seed: int) -> DataLoader[Batch]:
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))
        return DataLoader(self, batch_size=None, sampler=torch.split(order, size))
