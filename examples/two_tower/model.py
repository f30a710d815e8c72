"""The towers, which share one module of tables, and their training under Lightning."""

from functools import partial
from typing import Any

import lightning
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import rowgrad

from ..dlrm.records import DataError
from .data import Batch, Examples
from .serve import HISTORY, PADDING

TABLE_RATE = 0.1
DENSE_RATE = 0.003


class TwoTower(nn.Module):
    """Gives a vector for each user and each item. Their dot product is the item's score."""

    def __init__(self, users: int, items: int, width: int) -> None:
        super().__init__()
        self.tables: nn.Module = rowgrad.nn.TableBatchedEmbedding(
            {"user": (users, width), "item": rowgrad.nn.Table(items, width, padding_idx=PADDING)},
            # Two features read the items, and a step updates each of their rows once.
            features={
                "user": ("user", "sum"),
                "history": ("item", "none"),
                "items": ("item", "none"),
            },
        )
        self.recency = nn.Parameter(torch.zeros(HISTORY))
        self.user_tower = nn.Linear(2 * width, width)
        self.item_tower = nn.Linear(width, width)

    def forward(self, user: Tensor, history: Tensor, items: Tensor) -> tuple[Tensor, Tensor]:
        """[B], [B, HISTORY] and [N] ids give [B, width] and [N, width]."""
        rows = self.tables({"user": user, "history": history, "items": items})
        # The weight of a past item depends on its place, which is why the history is not pooled.
        weights = self.recency.masked_fill(history == PADDING, -1e4).softmax(1)
        past = (weights[:, None] @ rows["history"]).squeeze(1)
        queries = past + self.user_tower(torch.cat([rows["user"], past], dim=1))
        return queries, rows["items"] + self.item_tower(rows["items"])


def loss_of(model: TwoTower, batch: Batch) -> Tensor:
    """A softmax over the batch's items, corrected for how often each is drawn."""
    queries, vectors = model(batch.user, batch.history, batch.item)
    logits = torch.addmm(-batch.share.log(), queries, vectors.T)
    return nn.functional.cross_entropy(logits, torch.arange(len(logits), device=logits.device))


def optimizer_for(model: TwoTower) -> torch.optim.Optimizer:
    """Lightning wants one optimizer. This one updates the tables without building a gradient."""
    return rowgrad.optim.Combined(
        model,
        tables=partial(rowgrad.optim.Adagrad, lr=TABLE_RATE),
        rest=partial(torch.optim.Adam, lr=DENSE_RATE),
    )


class Training(lightning.LightningModule):
    """`settings` are all that a resumed run must share with the first."""

    def __init__(self, model: TwoTower, examples: Examples, settings: dict[str, Any]) -> None:
        super().__init__()
        self.model, self.examples, self.settings = model, examples, settings

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return optimizer_for(self.model)

    def train_dataloader(self) -> DataLoader[Batch]:
        # The order depends on the epoch alone, so a resumed run sees the same batches.
        seed = self.settings["seed"] + self.current_epoch
        return self.examples.batches(self.settings["batch size"], seed)

    def training_step(self, batch: Batch) -> Tensor:
        loss = loss_of(self.model, batch)
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=len(batch.user))
        return loss

    def on_train_epoch_end(self) -> None:
        loss = self.trainer.callback_metrics["loss"]
        self.print(f"epoch {self.current_epoch + 1}/{self.trainer.max_epochs}  loss {loss:.4f}")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["settings"] = self.settings

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for name, own in self.settings.items():
            if (saved := checkpoint["settings"][name]) != own:
                raise DataError(f"the checkpoint's {name} is {saved}, but this run's is {own}")
