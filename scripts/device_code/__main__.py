"""Prints each kernel's resources, and fails if one has a fault (see kernel.py)."""

import argparse
import json
import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from . import amd, nvidia, tuned
from .kernel import Kernel, Library, Module, give_names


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
            f"  and {len(others)} of the vendor's, for sort and scan, which are not judged: at most"
            f" {max(k.registers for k in others)} registers and"
            f" {max(k.stack_bytes for k in others)} bytes of scratch"
        )


def judge(target: str, modules: list[Module], seconds: float, megabytes: float) -> list[str]:
    kernels = [kernel for module in modules for kernel in module.kernels]
    if not any(kernel.is_ours for kernel in kernels):
        return [f"{target}: no kernel was found"]
    give_names(kernels)
    size = sum(module.size for module in modules) / 1e6
    print(f"{target}: {size:.1f} MB of device code; {seconds:.0f} s of compiler time")
    print_table(kernels)
    print()
    faults = [
        f"{target}: {kernel.name} {fault.value}: {evidence}"
        for kernel in kernels
        if kernel.is_ours
        for fault, evidence in kernel.faults().items()
    ]
    if any(kernel.name.startswith(tuned.TUNED) for kernel in kernels):
        faults += [f"{target}: {fault}" for fault in tuned.compare(kernels)]
    if size > megabytes:
        faults.append(f"{target}: {size:.2f} MB of device code is over the budget of {megabytes}")
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(prog="device_code", description=__doc__)
    parser.add_argument("build", type=Path, help="made with Ninja and ROWGRAD_KEEP_DEVICE_CODE")
    parser.add_argument("libraries", nargs="+", help="object libraries: rowgrad_hip_objects")
    parser.add_argument("--megabytes", type=float, default=10, help="the budget of each target")
    arguments = parser.parse_args()

    modules: dict[str, list[Module]] = defaultdict(list)
    seconds: dict[str, float] = defaultdict(float)
    with ProcessPoolExecutor() as pool:
        for name in arguments.libraries:
            library = load_library(arguments.build / "device_code" / f"{name}.json")
            read = nvidia.read if library.language == "CUDA" else amd.read
            for target in library.targets:
                jobs = [pool.submit(read, library, path, target) for path in library.objects]
                modules[target] += [job.result() for job in jobs]
                seconds[target] += compile_seconds(arguments.build, library)
    faults = []
    for target in modules:
        faults += judge(target, modules[target], seconds[target], arguments.megabytes)
    for fault in faults:
        print(f"FAULT {fault}")
    return 1 if faults else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, ValueError) as error:
        print(f"device_code: {error}", file=sys.stderr)
        sys.exit(2)
