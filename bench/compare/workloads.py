"""The shapes of kit/workloads.ini, and batches drawn from them."""

import configparser
import itertools
import math
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor


class TableShape(NamedTuple):
    rows: int
    width: int
    shortest_bag: int
    longest_bag: int


class Batch(NamedTuple):
    ids: Tensor
    offsets: Tensor


class Workload(NamedTuple):
    name: str
    tables: list[TableShape]
    batch_size: int
    distribution: str  # "uniform", "same" or "zipf A"
    pooling: str
    device: str
    is_weighted: bool = False

    def draw(self, count: int) -> list[Batch]:
        size = (count, self.batch_size)
        lengths = [torch.randint(t.shortest_bag, t.longest_bag + 1, size) for t in self.tables]
        ids = [
            self._draw_ids(table.rows, int(own.sum())).split_with_sizes(own.sum(1).tolist())
            for table, own in zip(self.tables, lengths, strict=True)
        ]
        ends = torch.cat(lengths, 1).cumsum(1)
        return [
            Batch(
                torch.cat(parts).to(self.device), torch.constant_pad_nd(own, (1, 0)).to(self.device)
            )
            for own, *parts in zip(ends, *ids, strict=True)
        ]

    def _draw_ids(self, rows: int, count: int) -> Tensor:
        if self.distribution == "uniform":
            return torch.randint(rows, (count,))
        if self.distribution == "same":
            return torch.randint(rows, (1,)).repeat(count)
        exponent = float(self.distribution.removeprefix("zipf"))
        bounds = torch.arange(1, rows + 1, dtype=torch.float64).pow(-exponent).cumsum(0)
        ranks = torch.searchsorted(bounds, torch.rand(count, dtype=torch.float64) * bounds[-1])
        return torch.randperm(rows)[ranks]


def standard_workloads(scale: float = 1, device: str = "cpu") -> list[Workload]:
    """`scale` is the fraction of the rows and of the batch to keep."""
    parser = configparser.ConfigParser()
    parser.read(Path(__file__).parents[2] / "kit" / "workloads.ini")
    return workloads_of(parser, scale, device)


def variants(scale: float = 1) -> list[tuple[Workload, list[str]]]:
    """Each with the names of its cases."""
    parser = configparser.ConfigParser()
    parser.read(Path(__file__).with_name("variants.ini"))
    found = []
    for workload in workloads_of(parser, scale, "cpu"):
        keys = parser[workload.name]
        weighted = workload._replace(is_weighted=keys.getboolean("weighted", False))
        found.append((weighted, keys["cases"].split()))
    return found


def workloads_of(parser: configparser.ConfigParser, scale: float, device: str) -> list[Workload]:
    workloads = []
    for name in parser.sections():
        section = dict(parser[name])
        if device != "cpu":
            section |= {key[4:]: value for key, value in section.items() if key.startswith("gpu_")}
        lists = (itertools.cycle(section[key].split()) for key in ("rows", "widths", "bags"))
        tables = []
        for rows, width, bags in itertools.islice(
            zip(*lists, strict=False), int(section["tables"])
        ):
            kept = math.ceil(min(int(rows), int(section.get("max_rows", rows))) * scale)
            least, _, most = bags.partition("-")
            tables.append(TableShape(kept, int(width), int(least), int(most or least)))
        size = math.ceil(int(section["batch"]) * scale)
        workloads.append(
            Workload(name, tables, size, section["ids"], section.get("pooling", "sum"), device)
        )
    return workloads
