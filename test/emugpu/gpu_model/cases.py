"""What is compared: the standard workloads, and the variants of variants.ini."""

import configparser
from pathlib import Path
from typing import NamedTuple

from kit.workloads import Workload, standard_workloads, workloads_of

DTYPE_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2}


class Case(NamedTuple):
    workload: Workload
    parts: int  # it runs on one of this many parts of the chip
    optimizer: str = "rowwise_adagrad"
    dtype: str = "fp32"
    is_weighted: bool = False
    lengths: str = "uniform"  # their distribution, spelled as that of ids

    @property
    def name(self) -> str:
        return self.workload.name

    @property
    def output_dtype(self) -> str:
        """Only torch runs bf16 tables beside us, and its outputs have its tables' dtype."""
        return "bf16" if self.dtype == "bf16" else "fp32"

    def describe(self) -> str:
        pooling = "weighted " * self.is_weighted + self.workload.pooling
        settings = f"{self.dtype}, {self.optimizer}, pooling {pooling}"
        return f"{self.name}, {settings}, on 1/{self.parts} of the chip"


def mean_lookups(workload: Workload) -> float:
    """How many lookups a batch has, if its bags' lengths are uniform."""
    return workload.batch_size * sum(t.shortest_bag + t.longest_bag for t in workload.tables) / 2


def _default_slice(workload: Workload) -> int:
    """Into how many parts to cut the chip and the batch, to leave about a million ids."""
    ids = mean_lookups(workload)
    return 12 if ids > 8e6 else 6 if ids > 2e6 else 1


def standard_cases() -> dict[str, Case]:
    return {w.name: Case(w, _default_slice(w)) for w in standard_workloads(device="cuda")}


def variants() -> dict[str, Case]:
    parser = configparser.ConfigParser()
    parser.read(Path(__file__).with_name("variants.ini"))
    cases = {}
    for workload in workloads_of(parser, 1, "cuda"):
        section = parser[workload.name]
        cases[workload.name] = Case(
            workload,
            int(section["slice"]),
            section.get("optimizer", "rowwise_adagrad"),
            section.get("dtype", "fp32"),
            section.getboolean("weighted", False),
            section.get("lengths", "uniform"),
        )
    return cases
