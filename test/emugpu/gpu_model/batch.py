"""One N-th of a case's batch, which stands for all of it on one N-th of the chip."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .cases import Case

Integers = NDArray[np.int64]
Floats = NDArray[np.float32]

_TOGETHER = 8  # rows that lie side by side, and so touch fewer pages


class Batch(NamedTuple):
    """Each list has an entry for each table."""

    ids: list[Integers]
    lengths: list[Integers]
    weights: list[Floats] | None


def offsets_of(lengths: list[Integers]) -> Integers:
    return np.concatenate([[0], np.cumsum(np.concatenate(lengths))])


def close_up(ids: Integers, parts: int) -> Integers:
    """The same rows in a table without the gaps that a slice leaves."""
    return ids // (_TOGETHER * parts) * _TOGETHER + ids % _TOGETHER


def _exponent(distribution: str) -> float:
    if distribution.startswith("zipf"):
        return float(distribution.removeprefix("zipf"))
    return {"uniform": 0, "same": math.inf}[distribution]


def _draw_ranks(random: np.random.Generator, distribution: str, ranks: int, count: int) -> Integers:
    weights = np.cumsum(np.arange(1.0, ranks + 1) ** -_exponent(distribution))
    return np.asarray(np.searchsorted(weights, random.random(count) * weights[-1]))


def make_batch(case: Case) -> Batch:
    """N rows of neighbouring ranks become one, so that a row is met as often as at full size."""
    workload, parts = case.workload, case.parts
    random, bags = np.random.default_rng(1), max(workload.batch_size // parts, 1)
    ids, lengths = [], []
    for table in workload.tables:
        least, end = table.shortest_bag, table.longest_bag + 1
        if case.lengths == "uniform":
            lengths.append(random.integers(least, end, bags))
        else:
            lengths.append(least + _draw_ranks(random, case.lengths, end - least, bags))
        ranks = _draw_ranks(random, workload.distribution, table.rows, int(lengths[-1].sum()))
        rows = random.permutation(math.ceil(table.rows / parts))[ranks // parts]
        ids.append(rows // _TOGETHER * _TOGETHER * parts + rows % _TOGETHER)
    if not case.is_weighted:
        return Batch(ids, lengths, None)
    return Batch(ids, lengths, [random.uniform(0.5, 1.5, len(i)).astype(np.float32) for i in ids])
