"""One N-th of a case's batch, which stands for all of it on one N-th of the chip."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kit.draw import TableShape, draw_ranks, ids_of

from .cases import Case

Integers = NDArray[np.int64]
Floats = NDArray[np.float32]

_TOGETHER = 8  # rows that lie side by side, and so touch fewer pages


class Batch(NamedTuple):
    """Each list has an array for each table."""

    ids: list[Integers]
    lengths: list[Integers]
    weights: list[Floats] | None


def offsets_of(lengths: list[Integers]) -> Integers:
    return np.concatenate([[0], np.cumsum(np.concatenate(lengths))])


def close_up(ids: Integers, parts: int) -> Integers:
    """The same rows in a table without the gaps that a slice leaves."""
    return ids // (_TOGETHER * parts) * _TOGETHER + ids % _TOGETHER


def _ranks_and_lengths(case: Case, bags: int) -> list[tuple[Integers, Integers]]:
    """For each table, the first `bags` bags of the benchmarks' first batch."""
    workload = case.workload
    tables, samples = workload.tables, workload.batch_size
    ranks, offsets = draw_ranks(tables, samples, workload.distribution)
    bounds = [offsets[index * samples :][: bags + 1] for index in range(len(tables))]
    return [(ranks[own[0] : own[-1]], np.diff(own)) for own in bounds]


def _with_skewed_lengths(case: Case, bags: int) -> list[tuple[Integers, Integers]]:
    """The benchmarks have no such bags, so their lengths are drawn as if they were ranks."""

    def ranks(end: int, count: int, distribution: str, number: int) -> Integers:
        return draw_ranks([TableShape(end, 1, 1, 1)], count, distribution, number)[0]

    drawn = []
    for index, (rows, _, least, most) in enumerate(case.workload.tables):
        lengths = least + ranks(most - least + 1, bags, case.lengths, 2 * index)
        total = int(lengths.sum())
        drawn.append((ranks(rows, total, case.workload.distribution, 2 * index + 1), lengths))
    return drawn


def make_batch(case: Case) -> Batch:
    """On the whole chip, this is the C++ benchmarks' first batch.

    On one N-th of it, this is the first N-th of that batch's bags, and N rows of neighbouring ranks
    become one, so that a row is met as often as at full size.
    """
    workload, parts = case.workload, case.parts
    draw = _ranks_and_lengths if case.lengths == "uniform" else _with_skewed_lengths
    ids, lengths = [], []
    for index, (ranks, own) in enumerate(draw(case, max(workload.batch_size // parts, 1))):
        kept_rows = math.ceil(workload.tables[index].rows / parts)
        rows = ids_of(ranks // parts, workload.distribution, index, kept_rows)
        ids.append(rows // _TOGETHER * _TOGETHER * parts + rows % _TOGETHER)
        lengths.append(own)
    if not case.is_weighted:
        return Batch(ids, lengths, None)
    random = np.random.default_rng(1)
    return Batch(ids, lengths, [random.uniform(0.5, 1.5, len(i)).astype(np.float32) for i in ids])
