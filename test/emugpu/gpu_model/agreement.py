"""Holds our results to a peer's."""

import numpy as np

from .batch import Floats
from .cases import Case
from .runs import Run, sampled
from .sides import other_step

# For values up to 1, and relative to the largest beyond. A step moves a weight by about 0.01, and
# the sides add in different orders. torch also rounds its outputs, and each addition to a row, to
# the table's dtype.
_OUTPUTS = {"fp32": 1e-5, "fp16": 1e-3, "bf16": 8e-3}
_ROWS = {"fp32": 1e-5, "fp16": 3e-4, "bf16": 3e-3}


def _gap(ours: Floats, theirs: Floats) -> float:
    if ours.shape != theirs.shape:
        return np.inf
    return float(np.abs(ours - theirs).max() / max(1, np.abs(theirs).max()))


def check(case: Case, ours: Run, side: str, theirs: Run) -> bool:
    """Prints what was compared, and how it came out."""
    if theirs.is_sample:
        ours = sampled(ours)
    gap = _gap(ours.output, theirs.output)
    # The peers add a bag's rows one by one, so their error grows with its length.
    drift = max(table.longest_bag for table in case.workload.tables) * 2**-25
    agree = gap <= max(drift, _OUTPUTS[case.dtype if side == "torch" else case.output_dtype])
    found = f"outputs within {gap:.1e}, new rows "
    if other_step(side, case):
        found += "NOT CHECKED"
    else:
        gap = _gap(ours.rows, theirs.rows)
        # Adam magnifies the error of a sum that nearly cancels.
        agree &= gap <= max(_ROWS[case.dtype], 1e-4 if case.optimizer == "adam" else 0)
        found += f"within {gap:.1e}"
    extent = f" in a cached sample of {len(ours.output):,} values each" if theirs.is_sample else ""
    print(f"  {side} {'agrees' if agree else 'DIFFERS'}{extent}: {found}")
    return agree
