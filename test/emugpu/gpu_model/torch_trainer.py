"""A step through torch's own embedding_bag or embedding, with every doubt decided in its favour.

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

_SLOW_SIZE = 2**31  # from this many elements, torch's kernels take 64-bit indices

_Group = tuple[int, int]  # a width, and a number among the weights of that width


class TorchTrainer:
    def __init__(self, case: Case, is_sparse: bool) -> None:
        self._case, self._is_sparse = case, is_sparse
        self._widths = [table.width for table in case.workload.tables]
        self._groups: dict[_Group, list[int]] = defaultdict(list)  # their tables
        self._places: list[tuple[_Group, int]] = []  # each table's group and first row
        rows: dict[_Group, int] = defaultdict(int)
        for index, table in enumerate(case.workload.tables):
            # A dense gradient costs by the table's size, so that must be sliced too.
            own, group = -(-table.rows // case.parts), (table.width, 0)
            while rows[group] and (rows[group] + own) * table.width >= _SLOW_SIZE:
                group = (table.width, group[1] + 1)
            self._groups[group].append(index)
            self._places.append((group, rows[group]))
            rows[group] += own
        self._weights = {
            group: torch.zeros(count, group[0], dtype=DTYPES[case.dtype], device="cuda")
            for group, count in rows.items()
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
        return torch.from_numpy(close_up(ids, self._case.parts) + self._places[table][1])

    def locate(self, table: int, ids: Integers) -> tuple[Tensor, Tensor]:
        return host_view(self._weights[self._places[table][0]]), self._rows(table, ids)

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
            group: (
                torch.cat([self._rows(table, batch.ids[table]) for table in tables]).cuda(),
                torch.from_numpy(offsets_of([batch.lengths[t] for t in tables])[:-1]).cuda(),
                self._sample_weights(batch, tables),
            )
            for group, tables in self._groups.items()
        }

    def _look_up(self, group: _Group) -> Tensor:
        (ids, offsets, factors), weight = self._inputs[group], self._weights[group]
        if self._case.workload.pooling == "none":
            return functional.embedding(ids, weight, sparse=self._is_sparse)
        mode = self._case.workload.pooling if factors is None else "sum"
        return functional.embedding_bag(
            ids, weight, offsets, mode=mode, sparse=self._is_sparse, per_sample_weights=factors
        )

    def forward(self) -> None:
        self._outputs = [self._look_up(group) for group in self._groups]

    def output(self) -> Tensor:
        outputs = [output.detach().cpu() for output in self._outputs]
        if self._case.workload.pooling == "none":
            (output,) = outputs
            return output
        parts = (o.chunk(len(t)) for o, t in zip(outputs, self._groups.values(), strict=True))
        order = itertools.chain(*self._groups.values())
        by_table = dict(zip(order, itertools.chain(*parts), strict=True))
        return torch.cat([by_table[table] for table in sorted(by_table)], 1)

    def set_gradient(self, gradient: Tensor) -> None:
        gradients = [gradient]
        if self._case.workload.pooling != "none":
            parts = gradient.split_with_sizes(self._widths, 1)
            gradients = [torch.cat([parts[t] for t in tables]) for tables in self._groups.values()]
        self._gradients = [each.to(DTYPES[self._case.dtype]).cuda() for each in gradients]

    def backward(self) -> None:
        torch.autograd.backward(self._outputs, self._gradients)
        self._optimizer.step()
        self._optimizer.zero_grad()
