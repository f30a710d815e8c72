"""Times rowgrad beside FBGEMM and torch, and writes a table, JSON and a chart."""

import argparse
import importlib.util
import json
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import rowgrad

from . import report
from .contenders import CASES, fbgemm_uses_its_jit, why_no_fbgemm
from .dlrm_step import time_steps
from .measure import Result, measure
from .workloads import standard_workloads


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./run compare", description=__doc__, allow_abbrev=False)
    names = [workload.name for workload in standard_workloads()] + ["dlrm_step"]
    cases = [case.name for case in CASES]
    parser.add_argument("--workloads", nargs="+", choices=names, default=names, metavar="NAME")
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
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
    return arguments


def _measure_each(arguments: argparse.Namespace, failures: list[str]) -> Iterator[list[Result]]:
    """A case that fails stops no other."""
    for workload in standard_workloads(arguments.scale, arguments.device):
        for case in CASES:
            if workload.name not in arguments.workloads or case.name not in arguments.cases:
                continue
            try:
                yield measure(workload, case, arguments.rounds)
            except torch.OutOfMemoryError:
                print(f"{workload.name}, {case.name} does not fit in the GPU's memory; try --scale")
            except (ArithmeticError, RuntimeError) as error:
                failures.append(f"{workload.name}, {case.name}: {error}")
                print(f"FAILED: {failures[-1]}")


def _hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return platform.machine() if found is None else found[1]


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
        "hardware": _hardware(arguments.device),
        "versions": {each.__name__: each.__version__ for each in libraries},
        "backend": os.environ.get("ROWGRAD_BACKEND", arguments.device),
        "fbgemm_jit": has_jit,
        **{name: getattr(arguments, name) for name in ("defaults", "threads", "scale")},
    }


def main() -> None:
    arguments = _parse()
    torch.set_num_threads(arguments.threads)
    arguments.output.mkdir(parents=True, exist_ok=True)
    description = _describe(arguments)
    results: list[Result] = []
    failures: list[str] = []
    steps: dict[str, list[float]] = {}

    def save() -> None:
        record = description | {
            "results": [result._asdict() for result in results],
            "ratios": report.ratios_of(results),
            "dlrm_step": steps,
            "failures": failures,
        }
        (arguments.output / "results.json").write_text(json.dumps(record, indent=1))

    print(report.TIMES_HEADER)
    for latest in _measure_each(arguments, failures):
        print(*map(report.times_line, latest), sep="\n", flush=True)
        results += latest
        save()
    if ratios := report.ratios_of(results):
        print("\nTheir time over ours: the median of the rounds ± half their range\n")
        print(report.ratio_table(ratios))
    if "dlrm_step" in arguments.workloads:
        steps |= time_steps(arguments.rounds, arguments.scale, arguments.device)
        print(f"\n{report.steps_line(steps)}")
    save()
    if ratios and not arguments.no_chart:
        if importlib.util.find_spec("matplotlib"):
            report.draw_chart(ratios, arguments.output / "chart.png")
        else:
            print("\nThere is no chart, as matplotlib is not installed.")
    print(f"\nwritten to {arguments.output}")
    if failures:
        sys.exit("\n".join(f"FAILED: {failure}" for failure in failures))


if __name__ == "__main__":
    main()
