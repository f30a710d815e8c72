"""Times rowgrad beside FBGEMM and torch, and writes a table, JSON and a chart."""

import argparse
import importlib
import json
import os
import platform
import re
from pathlib import Path

import torch

import rowgrad

from . import report
from .contenders import CASES, fbgemm_uses_its_jit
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


def _measure_all(arguments: argparse.Namespace) -> list[Result]:
    print(report.TIMES_HEADER)
    results: list[Result] = []
    for workload in standard_workloads(arguments.scale, arguments.device):
        if workload.name not in arguments.workloads:
            continue
        cases = [case for case in CASES if case.name in arguments.cases]
        try:
            latest = [each for case in cases for each in measure(workload, case, arguments.rounds)]
        except torch.OutOfMemoryError:
            print(f"{workload.name} is left out: it does not fit in the GPU's memory; try --scale")
            continue
        print(*map(report.times_line, latest), sep="\n", flush=True)
        results += latest
    return results


def _hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return platform.machine() if found is None else found[1]


def main() -> None:
    arguments = _parse()
    torch.set_num_threads(arguments.threads)
    results = _measure_all(arguments)
    if ratios := report.ratios_of(results):
        print("\nTheir time over ours: the median of the rounds ± half their range\n")
        print(report.ratio_table(ratios))
    steps = {}
    if "dlrm_step" in arguments.workloads:
        steps = time_steps(arguments.rounds, arguments.scale, arguments.device)
        print(f"\n{report.steps_line(steps)}")
    if arguments.device == "cpu" and not fbgemm_uses_its_jit():
        print("\nFBGEMM did not use its JIT kernels, so these ratios flatter rowgrad.")
    fbgemm = importlib.import_module("fbgemm_gpu")
    record = {
        "hardware": _hardware(arguments.device),
        "versions": {each.__name__: each.__version__ for each in (rowgrad, torch, fbgemm)},
        "backend": os.environ.get("ROWGRAD_BACKEND", arguments.device),
        "fbgemm_jit": fbgemm_uses_its_jit(),
        **{name: getattr(arguments, name) for name in ("defaults", "threads", "scale")},
        "results": [result._asdict() for result in results],
        "ratios": ratios,
        "dlrm_step": steps,
    }
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "results.json").write_text(json.dumps(record, indent=1))
    if ratios and not arguments.no_chart:
        report.draw_chart(ratios, arguments.output / "chart.png")
    print(f"\nwritten to {arguments.output}")


if __name__ == "__main__":
    main()
