"""One N-th of a workload's batch, which stands for all of it on one N-th of the chip."""

import math

import numpy as np
from compare.workloads import Workload
from numpy.typing import NDArray

Integers = NDArray[np.int64]


def default_slice(workload: Workload) -> int:
    """It leaves about a million ids."""
    ids = workload.batch_size * sum(t.shortest_bag + t.longest_bag for t in workload.tables) / 2
    return 12 if ids > 8e6 else 6 if ids > 2e6 else 1


def _exponent(distribution: str) -> float:
    if distribution.startswith("zipf"):
        return float(distribution.removeprefix("zipf"))
    return {"uniform": 0, "same": math.inf}[distribution]


def make_batch(workload: Workload, parts: int) -> tuple[list[Integers], Integers]:
    """Each table's ids, and the offsets of all bags.

    `parts` rows of neighbouring ranks become one, so that a row is met as often as at full size.
    """
    random, bags = np.random.default_rng(1), workload.batch_size // parts
    ids, lengths = [], []
    for table in workload.tables:
        lengths.append(random.integers(table.shortest_bag, table.longest_bag + 1, bags))
        weights = np.cumsum(np.arange(1.0, table.rows + 1) ** -_exponent(workload.distribution))
        ranks = np.searchsorted(weights, random.random(int(lengths[-1].sum())) * weights[-1])
        rows = random.permutation(math.ceil(table.rows / parts))[ranks // parts]
        ids.append(rows // 8 * 8 * parts + rows % 8)  # eight rows together touch fewer pages
    return ids, np.concatenate([[0], np.cumsum(np.concatenate(lengths))])
