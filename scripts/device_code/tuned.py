"""Judges the tuned HIP kernel, and sets it beside the shared one. docs/gate.md has the measures."""

import re

from .kernel import Kernel
from .step_loop import StepLoop, step_loop

TUNED = "TunedRows<"
SHARED = "ReduceRows<Update<{}>, RowTask<true, GroupLanes>>"
SLOTS = 4
HEADING = f"  {'':36}instructions  vector  loads in flight  LDS  registers  occupancy"


def own_faults(kernel: Kernel) -> list[str]:
    faults = []
    loop = step_loop(kernel.assembly)
    if loop.scalar_spills > 0:
        faults.append(f"spills {loop.scalar_spills} scalar registers in a step")
    if lds := re.search(r"^\t(ds_\w+)", kernel.assembly, flags=re.M):
        faults.append(f"uses the LDS: {lds[1]}")
    if loop.loads_in_flight()[0] < SLOTS:
        faults.append(f"waits before it has asked for {SLOTS} rows")
    return [f"{kernel.name} {fault}" for fault in faults]


def worse(tuned: StepLoop, shared: StepLoop) -> list[str]:
    faults = []
    if (own := tuned.vector_instructions) > shared.vector_instructions:
        faults.append(f"has {own} vector instructions against {shared.vector_instructions}")
    if (own := tuned.loads_in_flight()[0]) < (other := shared.loads_in_flight()[0]):
        faults.append(f"has {own} loads in flight against {other}")
    return faults


def columns(kernel: Kernel, loop: StepLoop) -> str:
    fewest, most = loop.loads_in_flight()
    loads = f"{fewest}" if fewest == most else f"{fewest}-{most}"
    return (
        f"{loop.instructions:12}  {loop.vector_instructions:6}  {loads:>15}"
        f"  {loop.lds_operations:3}  {kernel.registers:9}  {kernel.occupancy:9.0%}"
    )


def compare(kernels: list[Kernel]) -> list[str]:
    """Prints the table, and returns the faults."""
    named = {kernel.name: kernel for kernel in kernels}
    instances = [kernel for kernel in kernels if kernel.name.startswith(TUNED)]
    pattern = SHARED.format("(?!Accumulate).*")
    updates = sum(re.fullmatch(pattern, name) is not None for name in named)
    if len(instances) != updates or not instances:
        return [f"the tuned kernel has {len(instances)} instances, and the shared one {updates}"]

    print("  The loop over steps, with its rare paths")
    print(HEADING)
    faults = []
    for tuned in sorted(instances, key=lambda kernel: kernel.name):
        method = tuned.name.removeprefix(TUNED).removesuffix(">")
        shared = named[SHARED.format(method)]
        loop, shared_loop = step_loop(tuned.assembly), step_loop(shared.assembly)
        print(f"  {method.replace('(StateShape)', ''):23}hip_tuned    {columns(tuned, loop)}")
        print(f"  {'':23}gpu_generic  {columns(shared, shared_loop)}")
        faults += own_faults(tuned) + [f"{tuned.name} {text}" for text in worse(loop, shared_loop)]
    print()
    return faults
