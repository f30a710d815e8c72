"""Times rowgrad beside FBGEMM and torch on the CPU, and writes a table, JSON and a chart."""

import argparse
import importlib.metadata
import json
from pathlib import Path

import torch

from . import report
from .contenders import CASES, fbgemm_uses_its_jit
from .measure import Result, measure
from .workloads import standard_workloads


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run compare", description=__doc__)
    names = [workload.name for workload in standard_workloads()]
    cases = [case.name for case in CASES]
    parser.add_argument("--workloads", nargs="+", choices=names, default=names, metavar="NAME")
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="of rows and batch, up to 1")
    parser.add_argument("--output", type=Path, default=Path("build/compare"))
    parser.add_argument("--no-chart", action="store_true")
    arguments = parser.parse_args()
    for name in ("threads", "rounds", "scale"):
        if not getattr(arguments, name) > 0:
            parser.error(f"--{name} is {getattr(arguments, name)}, but must be above 0")

    torch.set_num_threads(arguments.threads)
    print(report.TIMES_HEADER)
    results: list[Result] = []
    for workload in standard_workloads(arguments.scale):
        for case in CASES:
            if workload.name in arguments.workloads and case.name in arguments.cases:
                results += (latest := measure(workload, case, arguments.rounds))
                print(*map(report.times_line, latest), sep="\n", flush=True)

    ratios = report.ratios_of(results)
    print("\nTheir time over ours: the median of the rounds ± half their range\n")
    print(report.ratio_table(ratios))
    if not fbgemm_uses_its_jit():
        print("\nFBGEMM did not use its JIT kernels, so these ratios flatter rowgrad.")
    record = {
        "fbgemm_jit": fbgemm_uses_its_jit(),
        "versions": {
            name: importlib.metadata.version(name) for name in ("torch", "fbgemm-gpu-cpu")
        },
        "threads": arguments.threads,
        "scale": arguments.scale,
        "results": [result._asdict() for result in results],
        "ratios": ratios,
    }
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "results.json").write_text(json.dumps(record, indent=1))
    if not arguments.no_chart:
        report.draw_chart(ratios, arguments.output / "chart.png")
    print(f"\nwritten to {arguments.output}")


if __name__ == "__main__":
    main()
