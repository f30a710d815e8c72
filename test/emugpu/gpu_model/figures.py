"""Reads the emulator's profile, and prints what it says."""

import csv
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

PASSES = ("forward", "backward")

Launch = dict[str, str]  # a line of the profile


class Cost(NamedTuple):
    instructions: float  # in millions
    dram: float  # in MB
    microseconds: float


def read_regions(profile: Iterable[str]) -> dict[int, list[Launch]]:
    """The first region is number 0."""
    regions = defaultdict(list)
    for launch in csv.DictReader(profile, delimiter="\t"):
        regions[int(launch["region"]) - 1].append(launch)
    return regions


def cost_of(launches: Sequence[Launch], parts: int) -> Cost:
    """At the full size, of what ran on one of the chip's `parts`."""

    def total(*columns: str) -> float:
        return sum(float(launch[column]) for launch in launches for column in columns)

    dram = total("dram_read", "dram_written")
    return Cost(total("instructions") * parts / 1e6, dram * parts / 1e6, total("model_us"))


def print_heading() -> None:
    print(f"  {'':20}{'M instr.':>10}{'DRAM MB':>10}{'model us':>10}")


def print_cost(label: str, cost: Cost, note: str = "") -> None:
    print(f"  {label:20}{''.join(f'{figure:10.1f}' for figure in cost)}  {note}".rstrip())


def describe(launch: Launch) -> str:
    name = re.sub(r"^void |\w+::|\(anonymous namespace\)::", "", launch["name"])
    name = re.sub(r"^entry<(.*?) ?>\(.*", r"\1", name).split("(")[0][:70]
    shape = "{registers} registers, {resident_warps} warps, {round_trips} trips".format_map(launch)
    bounds = ("issue", "latency", "longest_block", "l2", "dram")
    times = " ".join(f"{bound} {float(launch[f'model_{bound}_us']):.0f}" for bound in bounds)
    return f"{name} [{shape}; {times}]"


def print_ratios(costs: dict[str, list[Cost]]) -> None:
    """Each workload has our cost and then FBGEMM's, for each pass."""
    rows = {
        name: [
            ratio
            for ours, theirs in zip(each[::2], each[1::2], strict=True)
            for ratio in (
                theirs.instructions / ours.instructions,
                theirs.microseconds / ours.microseconds,
            )
        ]
        for name, each in costs.items()
    }
    columns = zip(*rows.values(), strict=True)
    rows["geometric mean"] = [statistics.geometric_mean(column) for column in columns]
    print("FBGEMM's over rowgrad's, so above 1 rowgrad is ahead. Times are modelled, not measured.")
    print(f"{'':16}" + "".join(f"{title:>24}" for title in PASSES))
    print(f"{'':16}" + f"{'instructions':>16}{'time':>8}" * len(PASSES))
    for name, ratios in rows.items():
        print(f"{name:16}" + ("{:16.2f}{:8.2f}" * len(PASSES)).format(*ratios))
