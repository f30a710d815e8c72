"""A step through torch's own embedding_bag or embedding, with every doubt settled in its favour.

Tables of one width share a weight and a call. Shifting their ids, dividing the weights of a mean
by its length, and joining the outputs are left to the host, and not counted.
"""

import itertools
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .batch import Batch, Integers, close_up, offsets_of
from .cases import Case
from .memory import host_view
from .trainer import DTYPES, EPS, RATE


class TorchTrainer:
    def __init__(self, case: Case, is_sparse: bool) -> None:
        self._case, self._is_sparse = case, is_sparse
        self._widths = [table.width for table in case.workload.tables]
        self._groups: dict[int, list[int]] = defaultdict(list)  # the tables of each width
        self._first_rows: list[int] = []
        rows: dict[int, int] = defaultdict(int)
        for index, table in enumerate(case.workload.tables):
            self._groups[table.width].append(index)
            self._first_rows.append(rows[table.width])
            # A dense gradient costs by the table's size, so that must be sliced too.
            rows[table.width] += -(-table.rows // case.parts)
        self._weights = {
            width: torch.zeros(count, width, dtype=DTYPES[case.dtype], device="cuda")
            for width, count in rows.items()
        }
        weights = [weight.requires_grad_() for weight in self._weights.values()]
        self._optimizer: torch.optim.Optimizer = (
            torch.optim.SparseAdam(weights, RATE, eps=EPS)
            if case.optimizer == "adam"
            else torch.optim.SGD(weights, RATE)
        )
        if case.optimizer == "adam":  # its first step would fill these by a kernel, slowly
            for weight in weights:
                moments = {key: torch.zeros_like(weight) for key in ("exp_avg", "exp_avg_sq")}
                self._optimizer.state[weight] = {"step": 0, **moments}

    def _rows(self, table: int, ids: Integers) -> Tensor:
        return torch.from_numpy(close_up(ids, self._case.parts) + self._first_rows[table])

    def locate(self, table: int, ids: Integers) -> tuple[Tensor, Tensor]:
        return host_view(self._weights[self._widths[table]]), self._rows(table, ids)

    def _sample_weights(self, batch: Batch, tables: list[int]) -> Tensor | None:
        if not batch.weights:
            return None
        weights = torch.from_numpy(np.concatenate([batch.weights[table] for table in tables]))
        if self._case.workload.pooling == "mean":  # torch weights only sums
            lengths = np.concatenate([batch.lengths[table] for table in tables])
            weights = weights / torch.from_numpy(np.repeat(lengths, lengths))
        return weights.to(DTYPES[self._case.dtype]).cuda()

    def set_batch(self, batch: Batch) -> None:
        self._inputs = {
            width: (
                torch.cat([self._rows(table, batch.ids[table]) for table in tables]).cuda(),
                torch.from_numpy(offsets_of([batch.lengths[t] for t in tables])[:-1]).cuda(),
                self._sample_weights(batch, tables),
            )
            for width, tables in self._groups.items()
        }

    def _look_up(self, width: int) -> Tensor:
        (ids, offsets, factors), weight = self._inputs[width], self._weights[width]
        if self._case.workload.pooling == "none":
            return functional.embedding(ids, weight, sparse=self._is_sparse)
        mode = self._case.workload.pooling if factors is None else "sum"
        return functional.embedding_bag(
            ids, weight, offsets, mode=mode, sparse=self._is_sparse, per_sample_weights=factors
        )

    def forward(self) -> None:
        self._outputs = [self._look_up(width) for width in self._groups]

    def output(self) -> Tensor:
        outputs = [output.detach().cpu() for output in self._outputs]
        if self._case.workload.pooling == "none":
            return outputs[0]
        pieces = (o.chunk(len(t)) for o, t in zip(outputs, self._groups.values(), strict=True))
        order = itertools.chain(*self._groups.values())
        by_table = dict(zip(order, itertools.chain(*pieces), strict=True))
        return torch.cat([by_table[table] for table in sorted(by_table)], 1)

    def set_gradient(self, gradient: Tensor) -> None:
        gradients = [gradient]
        if self._case.workload.pooling != "none":
            pieces = gradient.split_with_sizes(self._widths, 1)
            gradients = [torch.cat([pieces[t] for t in tables]) for tables in self._groups.values()]
        self._gradients = [each.to(DTYPES[self._case.dtype]).cuda() for each in gradients]

    def backward(self) -> None:
        torch.autograd.backward(self._outputs, self._gradients)
        self._optimizer.step()
        self._optimizer.zero_grad()
