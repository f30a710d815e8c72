"""The workloads of workloads.ini, and batches drawn from them."""

import configparser
import itertools
import math
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .draw import TableShape, draw_ranks, ids_of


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
        """The first `count` batches, with the ids that the C++ benchmarks have in theirs."""
        return [self._draw(number) for number in range(count)]

    def _draw(self, number: int) -> Batch:
        ids, offsets = draw_ranks(self.tables, self.batch_size, self.distribution, number)
        starts = offsets[:: self.batch_size]
        for index, table in enumerate(self.tables):
            own = ids[starts[index] : starts[index + 1]]
            own[:] = ids_of(own, self.distribution, index, table.rows)
        # These are copies, so they lie in torch's memory as a user's tensors would.
        return Batch(*(torch.tensor(each, device=self.device) for each in (ids, offsets)))


def standard_workloads(scale: float = 1, device: str = "cpu") -> list[Workload]:
    """`scale` is the fraction of the rows and of the batch to keep."""
    parser = configparser.ConfigParser()
    parser.read(Path(__file__).with_name("workloads.ini"))
    return workloads_of(parser, scale, device)


def workloads_of(parser: configparser.ConfigParser, scale: float, device: str) -> list[Workload]:
    workloads = []
    for name in parser.sections():
        section = dict(parser[name])
        if device != "cpu":
            section |= {each[4:]: section[each] for each in section if each.startswith("gpu_")}
        lists = (itertools.cycle(section[each].split()) for each in ("rows", "widths", "bags"))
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
