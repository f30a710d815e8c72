"""Reads the emulator's profile, and tells its launches apart."""

import csv
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# Our kernels, by a part of their names.
PLAN_KERNELS = ("MakeSortKeys", "CountRows", "AddCounts", "ListRows")
LONG_ROW_KERNELS = ("SumRuns",)
UPDATE_KERNELS = ("Update",)

Launch = dict[str, str]  # a line of the profile
Passes = dict[str, list[Launch]]  # "forward", "backward", and perhaps "early plan"


class Cost(NamedTuple):
    instructions: float  # in millions
    dram: float  # in MB
    microseconds: float


def read_passes(profile: Iterable[str]) -> Passes:
    launches = list(csv.DictReader(profile, delimiter="\t"))
    regions = {"forward": "1", "backward": "2"}
    return {title: [x for x in launches if x["region"] == n] for title, n in regions.items()}


def total(launches: Iterable[Launch], *columns: str) -> float:
    return sum(float(launch[column]) for launch in launches for column in columns)


def cost_of(launches: Sequence[Launch], parts: int) -> Cost:
    """The cost at full size of launches that ran on one of the chip's `parts`."""
    instructions, dram = (
        total(launches, "instructions"),
        total(launches, "dram_read", "dram_written"),
    )
    return Cost(instructions * parts / 1e6, dram * parts / 1e6, total(launches, "model_us"))


def short_name(launch: Launch) -> str:
    """A kernel's name without its namespaces and parameters."""
    name = re.sub(r"^void |\w+::|\(anonymous namespace\)::", "", launch["name"])
    return re.sub(r"^entry<(.*?) ?>\(.*", r"\1", name).split("(")[0]


def named(launches: Iterable[Launch], kernels: Sequence[str]) -> list[Launch]:
    ours = (launch for launch in launches if "rowgrad::" in launch["name"])
    return [launch for launch in ours if any(kernel in short_name(launch) for kernel in kernels)]


def plan_span(launches: Sequence[Launch]) -> slice:
    """Spans our plan's and CUB's kernels, from the first to the last, and the fills just before."""
    found = [i for i, x in enumerate(launches) if "cub::" in x["name"] or named([x], PLAN_KERNELS)]
    if not found:
        return slice(0, 0)
    start = found[0]
    while start > 0 and launches[start - 1]["name"].startswith("fill of"):
        start -= 1
    return slice(start, found[-1] + 1)


def with_early_plan_apart(passes: Passes) -> Passes:
    """The profile names no streams, so the plan is known by its kernels."""
    forward = passes["forward"]
    span = plan_span(forward)
    rest = forward[: span.start] + forward[span.stop :]
    return {"forward": rest, "early plan": forward[span], "backward": passes["backward"]}
