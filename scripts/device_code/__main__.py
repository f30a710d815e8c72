"""Prints each kernel's resources, and fails if one has a fault (see kernel.py)."""

import argparse
import json
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from . import amd, nvidia, tuned
from .kernel import Finding, Kernel, Library, Module, give_names, is_tried, output_of


def load_library(description: Path) -> Library:
    fields = json.loads(description.read_text())
    objects = [Path(name) for name in fields["objects"]]
    return Library(
        fields["language"],
        fields["compiler"],
        fields["cuobjdump"],
        fields["targets"].split(","),
        Path(fields["folder"]),
        [path for path in objects if path.name != "calls.cpp.o"],  # host code
    )


def compile_seconds(build: Path, library: Library) -> float:
    """What Ninja logged for the last compilation of each object, shared among the targets."""
    seconds = {}
    for line in (build / ".ninja_log").read_text().splitlines()[1:]:
        start, end, _, output, _ = line.split("\t")
        seconds[(build / output).resolve()] = (int(end) - int(start)) / 1000
    total = sum(seconds.get(path.resolve(), 0) for path in library.objects)
    return total / len(library.targets)


def print_table(kernels: list[Kernel]) -> None:
    ours = sorted((kernel for kernel in kernels if kernel.is_ours), key=lambda k: k.name)
    width = max(len(kernel.name) for kernel in ours)
    print(
        f"  {'kernel':{width}}  registers  scratch  shared  occupancy  scalar spills"
        "  16-byte loads  code KiB"
    )
    for k in ours:
        print(
            f"  {k.name:{width}}  {k.registers:9}  {k.stack_bytes:7}  {k.shared_bytes:6}"
            f"  {k.occupancy:9.0%}  {k.scalar_spills:13}  {k.wide_loads:13}"
            f"  {k.code_bytes / 1024:8.1f}"
        )
    if others := [kernel for kernel in kernels if not kernel.is_ours]:
        print(
            f"  and {len(others)} of the vendor's, for the sort, which are not judged: at most"
            f" {max(k.registers for k in others)} registers and"
            f" {max(k.stack_bytes for k in others)} bytes of scratch"
        )


def judge(target: str, modules: list[Module], seconds: float, megabytes: float) -> list[Finding]:
    kernels = [kernel for module in modules for kernel in module.kernels]
    if not any(kernel.is_ours for kernel in kernels):
        return [Finding("no kernel was found")]
    give_names(kernels)
    size = sum(module.size for module in modules) / 1e6
    print(f"{target}: {size:.1f} MB of device code; {seconds:.0f} s of compiler time")
    print_table(kernels)
    print()
    faults = [
        Finding.of(fault, kernel.name, evidence)
        for kernel in kernels
        if kernel.is_ours
        for fault, evidence in kernel.faults().items()
    ]
    if size > megabytes:
        faults.append(Finding(f"{size:.2f} MB of device code is over the budget of {megabytes}"))
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(prog="device_code", description=__doc__)
    parser.add_argument("build", type=Path, help="made with Ninja and ROWGRAD_KEEP_DEVICE_CODE")
    parser.add_argument("libraries", nargs="+", help="object libraries: rowgrad_hip_objects")
    parser.add_argument("--megabytes", type=float, default=10, help="the budget of each target")
    parser.add_argument("--counter", type=Path, help="cdna_counts, to run CDNA's assembly")
    arguments = parser.parse_args()

    modules: dict[str, list[Module]] = defaultdict(list)
    seconds: dict[str, float] = defaultdict(float)
    tried: dict[str, bool] = {}
    with ProcessPoolExecutor() as pool:
        for name in arguments.libraries:
            library = load_library(arguments.build / "device_code" / f"{name}.json")
            read = nvidia.read if library.language == "CUDA" else amd.read
            for target in library.targets:
                jobs = [pool.submit(read, library, path, target) for path in library.objects]
                modules[target] += [job.result() for job in jobs]
                seconds[target] += compile_seconds(arguments.build, library)
                tried[target] = is_tried(output_of(library.compiler, "--version"))
        comparisons = {
            target: pool.submit(
                tuned.compare,
                arguments.counter,
                target,
                [module.assembly for module in own if module.assembly is not None],
            )
            for target, own in modules.items()
            if arguments.counter is not None and amd.has_64_lanes(target)
        }
    lines = []
    for target in modules:
        faults = judge(target, modules[target], seconds[target], arguments.megabytes)
        if target in comparisons:
            table, found = comparisons[target].result()
            print(table)
            faults += found
        for fault in faults:
            if fault.needs_tried_compiler and not tried[target]:
                lines.append(f"warning: {target}, with an untried compiler: {fault.text}")
            else:
                lines.append(f"FAULT {target}: {fault.text}")
    for line in lines:
        print(line)
    return 1 if any(line.startswith("FAULT") for line in lines) else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, ValueError) as error:
        print(f"device_code: {error}", file=sys.stderr)
        sys.exit(2)
