"""Keyed tables: evicting beside TorchRec's managed collisions, and warm beside plain tables."""

import functools
import importlib.util
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import rowgrad
from kit.workloads import Batch, Workload, standard_workloads

from . import report
from .contenders import CASES, EPS, RATE, fbgemm_contender, why_no_fbgemm
from .measure import BATCHES

TITLE = "Keyed tables"
NAMES = [f"{k}_{name}" for k in ("evicting", "warm") for name in ("zipf", "dlrm_v2", "kaggle")]
HEADER = f"{'':42}{'ms a step':>16}{'hit rate':>10}{'evictions a step':>18}"

INTERVALS = (1, 10)  # steps between the peer's evictions
ROUND = max(INTERVALS)  # steps, so that the peer evicts in every round
FILLING = 2 * ROUND  # steps before the timed ones. A table just holds their keys.
_BOUND = 0.05  # of a new row


class Timing(NamedTuple):
    workload: str
    contender: str
    milliseconds: list[float]  # of a step, for each round
    hit_rate: float  # the fraction of lookups whose key had a row before the step
    evictions: float  # in a step

    def line(self) -> str:
        figures = f"{self.hit_rate:10.1%}{self.evictions:18.0f}"
        times = report.summary(self.milliseconds)
        return f"{self.workload:18}{self.contender:24}{times:>16}{figures}"


def ratios_of(timings: Sequence[Timing]) -> report.Ratios:
    found = {(each.workload, each.contender): each.milliseconds for each in timings}
    columns = {
        f"{policy}, managed every {interval}": (f"{policy} managed/{interval}", f"{policy} keyed")
        for policy in ("LRU", "LFU")
        for interval in INTERVALS
    } | {"Warm, keyed over plain": ("keyed", "plain")}
    ratios: report.Ratios = {}
    for (column, (over, under)), name in itertools.product(columns.items(), NAMES):
        if (name, over) in found:
            pairs = zip(found[name, over], found[name, under], strict=True)
            ratios.setdefault(column, {})[name] = [a / b for a, b in pairs]
    return ratios


def _keys_of(ids: Tensor) -> Tensor:
    """Distinct keys of 62 bits. They cannot have more: the peer reserves the greatest int64."""
    return ids * 0x2545F4914F6CDD1D & (1 << 62) - 1


def _by_table(workload: Workload, batch: Batch) -> Sequence[Tensor]:
    return batch.ids.split_with_sizes(batch.offsets[:: workload.batch_size].diff().tolist())


class _Ours:
    def __init__(self, workload: Workload, tables: Sequence[Any]) -> None:
        self.module = rowgrad.nn.TableBatchedEmbedding(
            {str(index): table for index, table in enumerate(tables)},
            pooling=workload.pooling,
            optimizer=functools.partial(rowgrad.optim.RowwiseAdagrad, lr=RATE, eps=EPS),
        )
        self.keyed = [str(k) for k, t in enumerate(tables) if isinstance(t, rowgrad.nn.KeyedTable)]

    def prepare(self, batch: Batch) -> Sequence[Any]:
        return batch

    def forward(self, *inputs: Any) -> Tensor:
        output: Tensor = self.module(*inputs)
        return output

    def totals(self) -> tuple[int, int]:
        """The misses and the evictions so far."""
        counts = [self.module.statistics(name) for name in self.keyed]
        return sum(each["misses"] for each in counts), sum(each["evictions"] for each in counts)


class _Managed:
    """What TorchRec's sharded module does on one rank, without its KeyedJaggedTensors and
    exchanges: it renumbers each table's keys, resets the evicted rows, and calls FBGEMM."""

    def __init__(
        self, workload: Workload, capacities: Sequence[int], policy: str, interval: int
    ) -> None:
        home = importlib.import_module("torchrec.modules.mc_modules")
        self.workload, self.misses, self.evictions = workload, 0, 0
        # The last row is shared by all keys that have none.
        pairs = zip(workload.tables, capacities, strict=True)
        shapes = [table._replace(rows=capacity + 1) for table, capacity in pairs]
        self.remaps = [
            home.MCHManagedCollisionModule(
                shape.rows, torch.device("cpu"), vars(home)[f"{policy}_EvictionPolicy"](), interval
            )
            for shape in shapes
        ]
        kernel = fbgemm_contender(workload._replace(tables=shapes), CASES["rowwise_fp32"])
        module: Any = kernel.forward
        self.kernel, self.tables = module, kernel.tables
        self.states = module.split_optimizer_states()
        self.jagged = importlib.import_module("torchrec").JaggedTensor

    def prepare(self, batch: Batch) -> Sequence[Any]:
        """It counts the misses too, so it must come just before the step."""
        lengths = batch.offsets.diff().view(len(self.remaps), -1)
        pairs = zip(_by_table(self.workload, batch), lengths, strict=True)
        features = [{"": self.jagged(keys, lengths=own)} for keys, own in pairs]
        for remap, feature in zip(self.remaps, features, strict=True):
            self.misses += int((remap.remap(feature)[""].values() == remap.output_size() - 1).sum())
        return features, batch.offsets

    def forward(self, features: Sequence[Any], offsets: Tensor) -> Tensor:
        ids = []
        for remap, feature, table, (state,) in zip(
            self.remaps, features, self.tables, self.states, strict=True
        ):
            ids.append(remap(feature)[""].values())
            if (rows := remap.evict()) is not None:
                table[rows] = table.new_empty(len(rows), table.shape[1]).uniform_(-_BOUND, _BOUND)
                state[rows] = 0
                self.evictions += len(rows)
        output: Tensor = self.kernel(torch.cat(ids), offsets)
        return output

    def totals(self) -> tuple[int, int]:
        return self.misses, self.evictions


def _milliseconds(side: _Ours | _Managed, batches: Sequence[Batch], gradient: Tensor) -> float:
    seconds = 0.0
    for batch in batches:
        inputs = side.prepare(batch)
        start = time.perf_counter()
        torch.autograd.backward(side.forward(*inputs), gradient)
        seconds += time.perf_counter() - start
    return seconds / len(batches) * 1e3


def _time_in_turns(
    name: str,
    workload: Workload,
    sides: dict[str, tuple[_Ours | _Managed, Sequence[Sequence[Batch]]]],
) -> list[Timing]:
    """Each side comes with its batches for each round. The first round is not timed."""
    gradient = torch.randn(workload.batch_size, sum(table.width for table in workload.tables))
    _, rounds = next(iter(sides.values()))  # every side's batches have the same sizes
    for side, own in sides.values():
        _milliseconds(side, own[0], gradient)
    before = {label: side.totals() for label, (side, _) in sides.items()}
    times: dict[str, list[float]] = {label: [] for label in sides}
    for index in range(1, len(rounds)):
        for label, (side, own) in sides.items():
            times[label].append(_milliseconds(side, own[index], gradient))
    sizes = [len(batch.ids) for batches in rounds[1:] for batch in batches]
    timings = []
    for label, (side, _) in sides.items():
        misses, evictions = (a - b for a, b in zip(side.totals(), before[label], strict=True))
        figures = 1 - misses / sum(sizes), evictions / len(sizes)
        timings.append(Timing(name, label, times[label], *figures))
    return timings


def _evicting(name: str, workload: Workload, rounds: int) -> Iterator[Timing]:
    drawn = [Batch(_keys_of(ids), more) for ids, more in workload.draw(FILLING + rounds * ROUND)]
    by_round = [drawn[:FILLING], *(drawn[k : k + ROUND] for k in range(FILLING, len(drawn), ROUND))]
    by_table = zip(*(_by_table(workload, batch) for batch in by_round[0]), strict=True)
    capacities = [len(torch.unique(torch.cat(keys))) for keys in by_table]
    has_peer = not why_no_fbgemm("cpu") and importlib.util.find_spec("torchrec")
    if not has_peer:
        print("Managed collisions are left out: they need TorchRec and FBGEMM")
    for policy in ("LRU", "LFU"):
        tables = [
            rowgrad.nn.KeyedTable(capacity, table.width, policy.lower())
            for capacity, table in zip(capacities, workload.tables, strict=True)
        ]
        sides: dict[str, _Ours | _Managed] = {f"{policy} keyed": _Ours(workload, tables)}
        for interval in INTERVALS if has_peer else ():
            sides[f"{policy} managed/{interval}"] = _Managed(workload, capacities, policy, interval)
        timings = _time_in_turns(name, workload, {k: (v, by_round) for k, v in sides.items()})
        for timing in timings:
            if not timing.evictions:
                raise ArithmeticError(f"{timing.contender} evicted nothing in the timed steps")
        yield from timings


def _warm(name: str, workload: Workload, rounds: int) -> Iterator[Timing]:
    shapes = [(table.rows, table.width) for table in workload.tables]
    plain = _Ours(workload, shapes)
    keyed = _Ours(workload, [rowgrad.nn.KeyedTable(*shape, "lru") for shape in shapes])
    # Every id gets a row. Those of the batches alone would lie closer than in the plain tables.
    at_once = 1 << 17
    for first in range(0, max(rows for rows, _ in shapes), at_once):
        parts = [torch.arange(min(first, rows), min(first + at_once, rows)) for rows, _ in shapes]
        offsets = torch.tensor([0, *itertools.accumulate(map(len, parts))])
        keyed.forward(_keys_of(torch.cat(parts)), offsets)
    batches = workload.draw(BATCHES)
    with_keys = [Batch(_keys_of(ids), offsets) for ids, offsets in batches]
    sides = {"plain": (plain, batches), "keyed": (keyed, with_keys)}
    yield from _time_in_turns(
        name, workload, {k: (side, [own] * (rounds + 1)) for k, (side, own) in sides.items()}
    )


def measure(name: str, rounds: int, scale: float) -> Iterator[Timing]:
    torch.manual_seed(0)
    kind, _, shape = name.partition("_")
    (workload,) = (each for each in standard_workloads(scale) if each.name == shape)
    return (_evicting if kind == "evicting" else _warm)(name, workload, rounds)
