"""A step through TableBatchedEmbedding, with plain tables or with keyed ones that are full."""

import numpy as np
import torch
from torch import Tensor

import rowgrad
from kit.draw import hashed
from rowgrad._mapped._slots import Counts, maps_of

from .batch import Batch, Integers, offsets_of
from .cases import Case
from .memory import host_view
from .trainer import DTYPES, EPS, RATE, ModuleTrainer

_NEW_KEYS = 10  # with misses, one in so many of the batch's distinct keys is new


class KeyedTrainer(ModuleTrainer):
    """`manner` is "plain" or an eviction, perhaps followed by "+misses"."""

    _module: rowgrad.nn.TableBatchedEmbedding

    def __init__(self, case: Case, manner: str) -> None:
        kind, _, misses = manner.partition("+")
        self._is_keyed, self._has_misses = kind != "plain", bool(misses)
        self._shapes, self._generation = case.workload.tables, 0
        eviction = None if kind == "none" else kind
        self._module = rowgrad.nn.TableBatchedEmbedding(
            {
                str(index): rowgrad.nn.KeyedTable(table.rows, table.width, eviction)
                if self._is_keyed
                else (table.rows, table.width)
                for index, table in enumerate(self._shapes)
            },
            pooling=case.workload.pooling,
            optimizer=rowgrad.optim.RowwiseAdagrad,
            output_dtype=DTYPES[case.output_dtype],
            device="cuda",
            dtype=DTYPES[case.dtype],
            lr=RATE,
            eps=EPS,
        )
        if self._is_keyed:
            self._fill()

    def _fill(self) -> None:
        """Id k gets slot k + 1, so the rows lie as far apart as a plain table's."""
        slots = self._module._slots
        assert slots is not None
        maps = maps_of(slots.owner.tables, slots.map)
        for index, table in enumerate(self._shapes):
            entries = np.ones((3, table.rows), np.int64)
            entries[0] = hashed(np.arange(table.rows))
            counts = Counts(1, table.rows, *[0] * 7)
            nothing = torch.empty(3, 0, dtype=torch.int64)
            maps.write(slots.map, index, torch.from_numpy(entries), nothing, counts)

    def locate(self, table: int, ids: Integers) -> tuple[Tensor, Tensor]:
        rows = self._module._layout.weights.view(self._module.weight.detach(), table)
        return host_view(rows), torch.from_numpy(ids + self._is_keyed)

    def _keys(self, batch: Batch) -> Integers:
        self._generation += 1
        keys = []
        for ids, table in zip(batch.ids, self._shapes, strict=True):
            is_new = self._has_misses & (hashed(ids) % _NEW_KEYS == 0)
            keys.append(hashed(ids + is_new * self._generation * table.rows))
        return np.concatenate(keys)

    def set_batch(self, batch: Batch) -> None:
        offsets = torch.from_numpy(offsets_of(batch.lengths)).cuda()
        if self._has_misses:  # the first eviction scans the whole table, and later ones do not
            slots = self._module._slots
            assert slots is not None
            keys = torch.from_numpy(self._keys(batch)).cuda()
            slots.map_keys(rowgrad._kernels.Batch(keys, offsets), True, False)
        ids = self._keys(batch) if self._is_keyed else np.concatenate(batch.ids)
        self._inputs = [torch.from_numpy(ids).cuda(), offsets]
