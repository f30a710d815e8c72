"""What our kernels spend on a row or a lookup, from the profile and the batch."""

import numpy as np

from .batch import Batch, Integers
from .cases import DTYPE_BYTES, Case
from .launches import (
    LONG_ROW_KERNELS,
    PLAN_KERNELS,
    UPDATE_KERNELS,
    Launch,
    Passes,
    named,
    plan_span,
    total,
)

_LONG_LENGTH = 32  # the fewest lookups of a long row: long_length in src/gpu/workspace.hpp
_SECTOR = 32


def sector_bytes(rows: Integers, row_bytes: int) -> int:
    """The bytes of the sectors that these ascending rows lie in. Neighbours may share one."""
    first, last = rows * row_bytes // _SECTOR, ((rows + 1) * row_bytes - 1) // _SECTOR
    return _SECTOR * int((last - first + 1).sum() - (first[1:] == last[:-1]).sum())


def least_update_bytes(case: Case, batch: Batch) -> int:
    """Each distinct row and its state read and written once, and the gradient read once."""
    least = 0
    for table, ids, lengths in zip(case.workload.tables, batch.ids, batch.lengths, strict=True):
        states = {"sgd": [], "rowwise_adagrad": [4], "adam": [4 * table.width] * 2}[case.optimizer]
        rows, sizes = np.unique(ids), [table.width * DTYPE_BYTES[case.dtype], *states]
        least += 2 * sum(sector_bytes(rows, size) for size in sizes)
        gradients = len(ids) if case.workload.pooling == "none" else np.count_nonzero(lengths)
        # Narrow tables lie side by side in the gradient, and share its sectors.
        least += int(gradients) * table.width * DTYPE_BYTES[case.output_dtype]
    return least


def counts_of(case: Case, batch: Batch, passes: Passes) -> dict[str, float | None]:
    """A figure is None if there is no such launch, or nothing to divide by."""

    def ratio(launches: list[Launch], units: float) -> float | None:
        return total(launches, "instructions") / units if launches and units else None

    repeats = np.concatenate([np.unique(ids, return_counts=True)[1] for ids in batch.ids])
    lookups, long_lookups = int(repeats.sum()), int(repeats[repeats >= _LONG_LENGTH].sum())
    backward = passes["backward"]
    plan = named(passes.get("early plan", []) + backward, PLAN_KERNELS)
    dram = total(backward[plan_span(backward).stop :], "dram_read", "dram_written")
    return {
        "update": ratio(named(backward, UPDATE_KERNELS), len(repeats)),
        "long row": ratio(named(backward, LONG_ROW_KERNELS), long_lookups),
        "forward": ratio(passes["forward"], lookups),
        "plan": ratio(plan, lookups / 32),
        "DRAM": dram / least_update_bytes(case, batch),
    }
