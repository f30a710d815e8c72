"""Runs a step of row-wise Adagrad through rowgrad's module and FBGEMM's on the emulated GPU.

Instructions are counted. DRAM bytes and times come from a MODEL, and are not measurements.

A large workload runs on one N-th of the chip with one N-th of its batch, to save time.
Its time then stands for the full workload's as it is, and its counts are printed times N. Only the
L1 is not scaled, which flatters lookups of skewed ids. `--slice 1` runs the real thing.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Collection
from pathlib import Path

from compare.workloads import Workload, standard_workloads

from . import figures
from .batch import default_slice
from .step import SIDES

_EMULATOR = Path(__file__).resolve().parents[1] / "emugpu"


def _parse(names: Collection[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="./run gpu-model",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(names)} (default: all)")
    add("--kernels", action="store_true", help="list launches of 5 us or more, with their bounds")
    add("--only", choices=SIDES, help="run one side, and check nothing")
    divisors = [n for n in range(1, 133) if 132 % n == 0]
    add("--slice", type=int, choices=divisors, metavar="N", help="a divisor of 132")
    add("--dtype", choices=("fp32", "fp16"), default="fp32", help="of the tables (%(default)s)")
    options = parser.parse_args()
    if unknown := [name for name in options.workloads if name not in names]:
        parser.error(f"no such workload: {', '.join(unknown)}")
    return options


def _model(workload: Workload, options: argparse.Namespace) -> list[figures.Cost]:
    """Prints and returns each pass's cost on each side. There are none if the step failed."""
    parts = options.slice or default_slice(workload)
    sides = [options.only] if options.only else list(SIDES)
    print(f"{workload.name}, {options.dtype}, on 1/{parts} of the chip", flush=True)
    with tempfile.NamedTemporaryFile("r") as profile:
        emulator = [str(_EMULATOR), "--profile", profile.name, "--marked", "--slice", str(parts)]
        step = ["-B", "-m", f"{__package__}.step", workload.name, str(parts), options.dtype]
        if subprocess.call([*emulator, sys.executable, *step, *sides]) != 0:
            return []
        regions = figures.read_regions(profile)
    figures.print_heading()
    costs = []
    for number, title in enumerate(figures.PASSES):
        for index, side in enumerate(sides):
            launches = regions[len(figures.PASSES) * index + number]
            costs.append(figures.cost_of(launches, parts))
            figures.print_cost(f"{title} {side}", costs[-1])
            for launch in launches if options.kernels else []:
                if (cost := figures.cost_of([launch], parts)).microseconds >= 5:
                    figures.print_cost("", cost, figures.describe(launch))
    print()
    return costs


def main() -> None:
    workloads = {workload.name: workload for workload in standard_workloads(device="cuda")}
    options = _parse(workloads)
    costs = {name: _model(workloads[name], options) for name in options.workloads or workloads}
    passed = {name: each for name, each in costs.items() if each}
    if passed and not options.only:
        figures.print_ratios(passed)
    if failed := [name for name in costs if name not in passed]:
        sys.exit(f"gpu-model: these failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
