"""The time of a training step, beside that of the same model in plain torch."""

import copy
import statistics
import time
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

import rowgrad

from .data import Batch
from .model import DENSE_RATE, TABLE_RATE, TwoTower, loss_of, optimizer_for
from .serve import PADDING

_ROUNDS = 7


class TorchTables(nn.Module):
    """The same rows and call, from torch's modules with sparse gradients."""

    def __init__(self, tables: rowgrad.nn.TableBatchedEmbedding) -> None:
        super().__init__()
        user, item = (tables.table(name).clone() for name in ("user", "item"))
        self.user = nn.Embedding(len(user), user.shape[1], sparse=True, _weight=user)
        self.item = nn.Embedding(len(item), item.shape[1], PADDING, sparse=True, _weight=item)

    def forward(self, ids: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: (self.user if name == "user" else self.item)(ids[name]) for name in ids}


def step_times(model: TwoTower, batches: Sequence[Batch]) -> dict[str, float]:
    """The median milliseconds of each library, which take turns. `model` stays as it is."""
    assert isinstance(model.tables, rowgrad.nn.TableBatchedEmbedding)
    ours, plain = copy.deepcopy(model), copy.deepcopy(model)
    plain.tables = TorchTables(model.tables)
    rest = [each for name, each in plain.named_parameters() if not name.startswith("tables.")]
    trainers: dict[str, tuple[TwoTower, list[torch.optim.Optimizer]]] = {
        "rowgrad": (ours, [optimizer_for(ours)]),
        "plain torch": (
            plain,
            [
                torch.optim.Adagrad(plain.tables.parameters(), lr=TABLE_RATE),
                torch.optim.Adam(rest, lr=DENSE_RATE),
            ],
        ),
    }

    def train(name: str) -> list[float]:
        towers, optimizers = trainers[name]
        losses = []
        for batch in batches:
            torch.autograd.backward(loss := loss_of(towers, batch))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    # These checks are off by default too, but torch warns unless it is told so.
    with torch.sparse.check_sparse_tensor_invariants(False):  # type: ignore[no-untyped-call]
        # This warms both up, and shows that they do the same work.
        torch.testing.assert_close(*map(train, trainers), rtol=1e-2, atol=1e-2)
        times: dict[str, list[float]] = {name: [] for name in trainers}
        for _ in range(_ROUNDS):
            for name, own in times.items():
                start = time.perf_counter()
                train(name)
                own.append((time.perf_counter() - start) / len(batches) * 1e3)
    return {name: statistics.median(own) for name, own in times.items()}
