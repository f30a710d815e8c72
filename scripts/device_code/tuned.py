"""Judges the tuned HIP kernel, and sets it beside the shared one. docs/gate.md has the measures."""

import re

from .kernel import Kernel
from .task_loops import TaskLoop, task_loops

TUNED = "TunedRows<"
SHARED = "ReduceRows<Update<"
WIDTHS = (64, 128, 160, 192, 256)
DTYPES = {"fp32": "float", "fp16": "Half"}
TILE = 1024  # elements that a wave holds
LEAST_TUNED_SPAN = 128  # rows up to this wide take the loop of 2 elements a lane
HEADING = (
    "  dtype    D  kernel       rows  instructions  a row  loads in flight  a row  LDS"
    "  registers  occupancy"
)


def loops_of(kernel: Kernel, count: int) -> list[TaskLoop]:
    loops = task_loops(kernel.assembly)
    if len(loops) != count:
        raise ValueError(f"{kernel.name} has {len(loops)} loops over tasks, not {count}")
    return loops


def own_faults(kernel: Kernel) -> list[str]:
    faults = []
    if kernel.scalar_spills > 0:
        faults.append(f"spills {kernel.scalar_spills} scalar registers")
    if lds := re.search(r"^\t(ds_\w+)", kernel.assembly, flags=re.M):
        faults.append(f"uses the LDS: {lds[1]}")
    # The lists are read 16 bytes a lane too, but with fewer loads than the weights.
    element_bytes = 4 if kernel.name.endswith(" float>") else 2
    for elements, loop in zip((2, 4), loops_of(kernel, 2), strict=True):
        size, slots = elements * element_bytes, 16 // elements
        if any(loads.count(size) < slots for loads in loop.first_loads):
            faults.append(f"waits before it has asked for {slots} rows, {size} bytes a lane")
    return [f"{kernel.name} {fault}" for fault in faults]


def worse(tuned: TaskLoop, shared: TaskLoop) -> list[str]:
    faults = []
    if tuned.instructions > shared.instructions:
        faults.append(f"has {tuned.instructions} instructions against {shared.instructions}")
    fewest, most = tuned.loads_in_flight()[0], shared.loads_in_flight()[1]
    if fewest < most:
        faults.append(f"has {fewest} loads in flight against {most}")
    return faults


def columns(kernel: Kernel, loop: TaskLoop, rows: int) -> str:
    fewest, most = loop.loads_in_flight()
    loads = f"{fewest}" if fewest == most else f"{fewest}-{most}"
    return (
        f"{rows:4}  {loop.instructions:12}  {loop.instructions / rows:5.0f}  {loads:>15}"
        f"  {fewest / rows:5.2f}  {loop.lds_operations:3}  {kernel.registers:9}"
        f"  {kernel.occupancy:9.0%}"
    )


def compare(kernels: list[Kernel]) -> list[str]:
    """Prints the table, and returns the faults."""
    named = {kernel.name: kernel for kernel in kernels}
    instances = [kernel for kernel in kernels if kernel.name.startswith(TUNED)]
    updates = sum(name.startswith(SHARED) and "Accumulate" not in name for name in named)
    if len(instances) != updates or not instances:
        return [f"the tuned kernel has {len(instances)} instances, and the shared one {updates}"]
    faults = [fault for kernel in instances for fault in own_faults(kernel)]

    print("  Row-wise Adagrad: one turn of the loop over tasks, with its rare paths")
    print(HEADING)
    for dtype, element in DTYPES.items():
        tuned = named[f"{TUNED}RowwiseAdagrad, {element}>"]
        shared = named[f"{SHARED}RowwiseAdagrad, {element}>>"]
        (shared_loop,) = loops_of(shared, 1)
        narrow_loop, wide_loop = loops_of(tuned, 2)
        for width in WIDTHS:
            span = 1 << (width - 1).bit_length()
            loop = narrow_loop if width <= LEAST_TUNED_SPAN else wide_loop
            rows = TILE // max(span, LEAST_TUNED_SPAN)
            print(f"  {dtype:5}  {width:3}  hip_tuned    {columns(tuned, loop, rows)}")
            print(f"  {'':10}  gpu_generic  {columns(shared, shared_loop, TILE // span)}")
            faults += [f"{tuned.name} at D = {width} {text}" for text in worse(loop, shared_loop)]
    print()
    return faults
