"""A keyed step beside a plain one."""

import numpy as np

from . import figures
from .cases import Case
from .launches import Cost, cost_of
from .runs import Run, fastest

WORKLOADS = ("zipf", "dlrm_v2", "kaggle")
MANNERS = ("none", "lru", "lfu", "lru+misses", "lfu+misses")


def _whole_step(run: Run, case: Case) -> Cost:
    return cost_of([launch for each in run.passes.values() for launch in each], case.parts)


def compare(case: Case, manners: list[str], with_kernels: bool) -> bool:
    """Returns whether all ran, and just those with no new keys gave the plain step's bits."""
    print(case.describe())
    runs = {each: run for each in ("plain", *manners) if (run := fastest(case, [f"keyed:{each}"]))}
    figures.print_costs({each: run.passes for each, run in runs.items()}, case.parts, with_kernels)
    if len(runs) <= len(manners):
        return False
    plain, is_sound = runs.pop("plain"), True
    for manner, run in runs.items():
        ours, base = _whole_step(run, case), _whole_step(plain, case)
        print(
            f"  {manner} over plain: {ours.microseconds / base.microseconds:.2f} in modelled time, "
            f"{ours.instructions / base.instructions:.2f} in instructions"
        )
        agrees = np.array_equal(run.output, plain.output) and np.array_equal(run.rows, plain.rows)
        has_new_keys = manner.endswith("+misses")
        if agrees == has_new_keys:
            print(f"  {manner} {'agrees with' if agrees else 'DIFFERS from'} plain")
            is_sound = False
    print()
    return is_sound
