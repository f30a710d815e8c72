"""Times rowgrad beside FBGEMM and torch, and writes a table, JSON and a chart."""

import argparse
import contextlib
import functools
import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

import rowgrad
from kit.workloads import Workload, standard_workloads

from . import commit, dense, drop_in, keyed, machine, replicas, report
from .contenders import CASES, STANDARD_CASES, Case, fbgemm_uses_its_jit, why_no_fbgemm
from .dlrm_step import time_steps
from .duel import Duel
from .measure import Result, free_memory, measure
from .variants import variants

# The parts of the comparison, each with the names of its workloads.
PARTS = {
    "standard": [workload.name for workload in standard_workloads()],
    "dlrm_step": ["dlrm_step"],
    "variants": [workload.name for workload, _ in variants()],
    "drop_in": drop_in.NAMES,
    "dense": dense.NAMES,
    "replicas": replicas.NAMES,
    "keyed": keyed.NAMES,
}
CPU_PARTS = ("variants", "drop_in", "dense", "replicas", "keyed")
STANDARD_TITLE = "The standard workloads"


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="./run compare",
        description=__doc__,
        epilog="With --instructions alone, it counts instructions under callgrind instead.",
        allow_abbrev=False,
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="by default all")
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=[name for names in PARTS.values() for name in names],
        metavar="NAME",
        help="; ".join(f"{part}: {' '.join(names)}" for part, names in PARTS.items()),
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, help="of standard and variants")
    parser.add_argument(
        "--against",
        metavar="COMMIT",
        help="time that commit of rowgrad in the peers' place; by default standard, rowwise_fp32",
    )
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cpu", help="cuda if there is one"
    )
    parser.add_argument("--defaults", action="store_true", help="leave the environment untuned")
    parser.add_argument(
        "--offline",
        action="store_true",
        help="use python3's own packages and download nothing, as when pip reaches no index",
    )
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="of rows and batch, up to 1")
    parser.add_argument("--output", type=Path, default=Path("build/compare"))
    parser.add_argument("--no-chart", action="store_true")
    arguments = parser.parse_args()
    for name in ("threads", "rounds", "scale"):
        if not getattr(arguments, name) > 0:
            parser.error(f"--{name} is {getattr(arguments, name)}, but must be above 0")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but torch finds no GPU")
    if arguments.parts is None and arguments.workloads is None:
        usual = [part for part in PARTS if arguments.device == "cpu" or part not in CPU_PARTS]
        arguments.parts = ["standard"] if arguments.against else usual
    named = arguments.workloads
    arguments.chosen = {
        part: [name for name in PARTS[part] if named is None or name in named]
        for part in arguments.parts or PARTS
    }
    for part in (part for part, names in arguments.chosen.items() if names):
        if arguments.device != "cpu" and part in CPU_PARTS:
            parser.error(f"{part} is only for --device cpu")
        if arguments.against and part not in ("standard", "variants"):
            parser.error(f"--against does not go with {part}")
    if not any(arguments.chosen.values()):
        parser.error("none of --workloads is in --parts")
    return arguments


def _describe(arguments: argparse.Namespace) -> dict[str, Any]:
    libraries, has_jit = [rowgrad, torch], False
    if reason := why_no_fbgemm(arguments.device):
        print(f"FBGEMM is left out: {reason}\n")
    else:
        libraries.append(importlib.import_module("fbgemm_gpu"))
        has_jit = fbgemm_uses_its_jit()
        if arguments.device == "cpu" and not has_jit:
            print("FBGEMM does not use its JIT kernels, so the ratios flatter rowgrad.\n")
    return {
        "hardware": machine.hardware(arguments.device),
        "instructions": machine.instructions(arguments.device, has_jit),
        "versions": {each.__name__: each.__version__ for each in libraries},
        "backend": os.environ.get("ROWGRAD_BACKEND", arguments.device),
        "fbgemm_jit": has_jit,
        **{name: getattr(arguments, name) for name in ("defaults", "threads", "scale", "against")},
    }


class _Run:
    """Prints and saves each case as it ends. One that fails stops no other."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.failures: list[str] = []
        self.record = _describe(arguments) | {"failures": self.failures}
        self.ratios: dict[str, report.Ratios] = {}  # by title

    def save(self, **entries: object) -> None:
        self.record |= entries
        (self.arguments.output / "results.json").write_text(json.dumps(self.record, indent=1))

    @contextlib.contextmanager
    def attempt(self, label: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            print(f"{label} does not fit in the GPU's memory; try --scale")
        except (ArithmeticError, AssertionError, RuntimeError) as error:
            self.failures.append(f"{label}: {error}")
            print(f"FAILED: {self.failures[-1]}")

    def cases_of(self, part: str) -> Iterator[tuple[Workload, Case]]:
        arguments = self.arguments
        if part == "variants":
            found = variants(arguments.scale)
        else:
            usual = STANDARD_CASES[:1] if arguments.against else STANDARD_CASES
            workloads = standard_workloads(arguments.scale, arguments.device)
            found = [(workload, arguments.cases or usual) for workload in workloads]
        for workload, names in found:
            if workload.name in arguments.chosen.get(part, ()):
                kept = (name for name in names if name in (arguments.cases or CASES))
                yield from ((workload, CASES[name]) for name in kept)

    def time_tables(
        self,
        part: str,
        title: str,
        measures: Sequence[report.Measure],
        measure_one: Callable[[Workload, Case, int], list[Result]],
    ) -> None:
        results: list[Result] = []
        for index, (workload, case) in enumerate(self.cases_of(part)):
            if index == 0:
                print(f"\n{report.TIMES_HEADER}")
            with self.attempt(f"{workload.name}, {case.name}"):
                latest = measure_one(workload, case, self.arguments.rounds)
                print(*map(report.times_line, latest), sep="\n")
                results += latest
                self.keep(part, title, results, report.ratios_of(results, measures))

    def time_duels(
        self, part: str, title: str, measure_one: Callable[[str, int, float], Iterable[Duel]]
    ) -> None:
        duels: list[Duel] = []
        for index, name in enumerate(self.arguments.chosen.get(part, ())):
            if index == 0:
                print(f"\n{report.DUELS_HEADER}")
            free_memory()
            with self.attempt(name):
                for duel in measure_one(name, self.arguments.rounds, self.arguments.scale):
                    print(report.duel_line(duel))
                    duels.append(duel)
                    self.keep(part, title, duels, report.ratios_of_duels(duels))

    def time_keyed(self) -> None:
        timings: list[keyed.Timing] = []
        for index, name in enumerate(self.arguments.chosen.get("keyed", ())):
            if index == 0:
                print(f"\n{keyed.HEADER}")
            free_memory()
            with self.attempt(name):
                for timing in keyed.measure(name, self.arguments.rounds, self.arguments.scale):
                    print(timing.line())
                    timings.append(timing)
                self.keep("keyed", keyed.TITLE, timings, keyed.ratios_of(timings))

    def keep(
        self,
        part: str,
        title: str,
        results: Sequence[Result | Duel | keyed.Timing],
        ratios: report.Ratios,
    ) -> None:
        self.ratios[title] = ratios
        self.save(**{part: {"results": [each._asdict() for each in results], "ratios": ratios}})

    def against_peers(self) -> None:
        arguments = self.arguments
        self.time_tables("standard", STANDARD_TITLE, report.MEASURES, measure)
        self.time_tables("variants", "The variants", report.VARIANT_MEASURES, measure)
        self.time_duels("drop_in", drop_in.TITLE, drop_in.measure)
        self.time_duels("dense", dense.TITLE, dense.measure)
        self.time_duels("replicas", replicas.TITLE, replicas.measure)
        self.time_keyed()
        if arguments.chosen.get("dlrm_step"):
            with self.attempt("dlrm_step"):
                steps = time_steps(arguments.rounds, arguments.scale, arguments.device)
                print(f"\n{report.steps_line(steps)}")
                self.save(dlrm_step=steps)

    def against_commit(self, name: str) -> None:
        try:
            site = commit.package_of(name)
        except subprocess.CalledProcessError as error:
            sys.exit(f"cannot build {name}: {error}")
        with commit.trainers(site, self.arguments.threads) as both:
            measure_one = functools.partial(commit.measure, both)
            for part in ("standard", "variants"):
                self.time_tables(part, f"{name}, {part}", report.COMMIT_MEASURES, measure_one)


def main() -> None:
    arguments = _parse()
    torch.set_num_threads(arguments.threads)
    arguments.output.mkdir(parents=True, exist_ok=True)
    run = _Run(arguments)
    print(setting := "{hardware}; {instructions}; threads: {threads}".format(**run.record))
    if arguments.against:
        run.against_commit(arguments.against)
    else:
        run.against_peers()
    run.save()

    print(f"\nTheir time over ours: the median of the rounds ± half their range\n{setting}")
    for title, ratios in run.ratios.items():
        if ratios:
            print(f"\n{title}\n\n{report.ratio_table(ratios)}")
    if run.ratios.get(STANDARD_TITLE) and not arguments.no_chart:
        if importlib.util.find_spec("matplotlib"):
            report.draw_chart(run.ratios[STANDARD_TITLE], arguments.output / "chart.png")
        else:
            print("\nThere is no chart, as matplotlib is not installed.")
    print(f"\nwritten to {arguments.output}")
    if run.failures:
        sys.exit("\n".join(f"FAILED: {failure}" for failure in run.failures))


if __name__ == "__main__":
    main()
