"""Turns the times into ratios, a table and a chart."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .contenders import CASES
from .duel import Duel
from .measure import Result


class Measure(NamedTuple):
    title: str
    cases: tuple[str, ...]
    part: str  # a list of times in Result
    peers: tuple[str, ...]  # the fastest of these counts


_PEERS = ("fbgemm", "torch")
MEASURES = [
    Measure("Backward, row-wise Adagrad, FBGEMM", ("rowwise_fp32",), "backward", ("fbgemm",)),
    Measure("The same, fp16", ("rowwise_fp16",), "backward", ("fbgemm",)),
    Measure("Backward, SGD, FBGEMM", ("sgd_fp32",), "backward", ("fbgemm",)),
    Measure("Backward, SGD, torch", ("sgd_fp32",), "backward", ("torch",)),
    Measure("Forward, the faster peer", ("sgd_fp32",), "forward", _PEERS),
]
_OTHER_CASES = ("sgd_fp32", "sgd_bf16", "adam_fp32")
VARIANT_MEASURES = [
    MEASURES[0],
    Measure("Backward, SGD or Adam, the faster peer", _OTHER_CASES, "backward", _PEERS),
    Measure("Forward, the faster peer", _OTHER_CASES, "forward", _PEERS),
]
COMMIT_MEASURES = [
    Measure(f"{part.capitalize()}, {case}", (case,), part, ("commit",))
    for case in CASES
    for part in ("backward", "forward")
]

# For each measure's title and each workload, their time over ours in each round.
Ratios = dict[str, dict[str, list[float]]]


def ratios_of(results: Sequence[Result], measures: Sequence[Measure]) -> Ratios:
    found = {(each.case, each.workload, each.contender): each for each in results}
    ratios: Ratios = {}
    for title, cases, part, peers in measures:
        for ours in results:
            if ours.case not in cases or ours.contender != "fused":
                continue
            keys = [(ours.case, ours.workload, peer) for peer in peers]
            times = [getattr(found[key], part) for key in keys if key in found]
            if not times:
                continue
            pairs = zip(min(times, key=statistics.median), getattr(ours, part), strict=True)
            ratios.setdefault(title, {})[ours.workload] = [theirs / own for theirs, own in pairs]
    return ratios


def ratios_of_duels(duels: Sequence[Duel]) -> Ratios:
    ratios: Ratios = {}
    for duel in duels:
        ratios.setdefault(duel.column, {})[duel.name] = duel.ratios
    return ratios


def summary(values: Sequence[float]) -> str:
    median = statistics.median(values)
    return f"{median:.2f} ± {(max(values) - min(values)) / 2 / median:.0%}"


def _mean(by_workload: dict[str, list[float]]) -> float:
    return statistics.geometric_mean(map(statistics.median, by_workload.values()))


def times_line(result: Result) -> str:
    times = "".join(
        f"{summary(each):>16}" for each in (result.forward, result.backward, result.step)
    )
    label = f"{result.workload:16}{result.case:14}{result.contender:10}"
    return label + times + (f"{result.peak_megabytes:9.0f}" if result.peak_megabytes else "")


TIMES_HEADER = f"{'ms a call':40}{'forward':>16}{'backward':>16}{'step':>16}{'peak MB':>9}"


def duel_line(duel: Duel) -> str:
    times = "".join(f"{summary(each):>20}" for each in (duel.ours, duel.theirs))
    return f"{duel.name:20}{duel.column:20}{times}"


DUELS_HEADER = f"{'microseconds a call':40}{'rowgrad':>20}{'torch':>20}"


def steps_line(steps: dict[str, list[float]]) -> str:
    times = ", ".join(f"{name} {summary(own)}" for name, own in steps.items())
    if len(steps) > 1:
        ratios = [theirs / ours for ours, theirs in zip(*steps.values(), strict=True)]
        times += f"; theirs over ours {summary(ratios)}"
    return f"A whole step of the DLRM example, in ms: {times}"


def _workloads(ratios: Ratios) -> list[str]:
    """The workloads of all measures. One measure may lack some, which failed or did not fit."""
    return list(dict.fromkeys(workload for own in ratios.values() for workload in own))


def ratio_table(ratios: Ratios) -> str:
    rows = [["Workload", *ratios], ["---"] * (len(ratios) + 1)]
    for workload in _workloads(ratios):
        cells = (summary(own[workload]) if workload in own else "" for own in ratios.values())
        rows.append([f"`{workload}`", *cells])
    rows.append(["Geometric mean", *(f"{_mean(own):.2f}" for own in ratios.values())])
    least = (min(map(statistics.median, own.values())) for own in ratios.values())
    rows.append(["Least", *(f"{each:.2f}" for each in least)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def draw_chart(ratios: Ratios, path: Path) -> None:
    from matplotlib.figure import Figure  # only the chart needs it

    names = _workloads(ratios)
    figure = Figure(figsize=(2.8 * len(ratios), 3.2), layout="constrained")
    for index, (title, own) in enumerate(ratios.items()):
        axes = figure.add_subplot(1, len(ratios), index + 1)
        bars = axes.barh(names, [statistics.median(own.get(name, [0])) for name in names])
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(title, fontsize=9)
        axes.margins(x=0.18)
        axes.invert_yaxis()
        axes.tick_params(labelleft=index == 0, labelsize=8)
    figure.supxlabel("their time over rowgrad's", fontsize=9)
    figure.savefig(path)
