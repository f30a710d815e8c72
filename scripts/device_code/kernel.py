"""What is known of a compiled kernel, whoever compiled it, and what counts as a fault."""

import re
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from pathlib import Path


class Fault(Enum):
    STACK = "spills or uses the stack"
    NARROW = "has no loop that loads rows 16 bytes at a time"
    CONTRACTION = "may fuse a multiply and an add"
    DIVISION = "divides approximately"
    ROOT = "takes an approximate square root"
    FLUSH = "flushes subnormals"
    NARROWING = "does not round to fp32 and then to nearest fp16"
    ATOMIC = "adds floats atomically"


@dataclass(frozen=True)
class Finding:
    text: str
    # It changes no result, and is only a warning where we could not have foreseen it.
    needs_tried_compiler: bool = False

    @staticmethod
    def of(fault: Fault, kernel: str, evidence: str) -> "Finding":
        return Finding(f"{kernel} {fault.value}: {evidence}", fault in (Fault.STACK, Fault.NARROW))


def is_tried(version: str) -> bool:
    """Takes what a compiler prints for --version."""
    return re.search(r"Debian clang version (19|22)\.|release 13\.0,", version) is not None


# Every other kernel of ours must load rows 16 bytes at a time.
MOVES_NO_ROWS = {"AddCounts", "AddRuns", "CountRows", "FinishRuns", "ListRows", "MakeSortKeys"}
MOVES_NO_ROWS |= {"ChooseSlots", "FindKeys", "KeyRanks", "TableRanks"}


@dataclass
class Library:
    """An object library, as rowgrad_keep_device_code in cmake/Gpu.cmake describes it."""

    language: str
    compiler: str
    cuobjdump: str
    targets: list[str]
    folder: Path
    objects: list[Path]


@dataclass
class Kernel:
    symbol: str
    registers: int
    scalar_spills: int  # AMD's go to lanes of a vector register, not to memory
    stack_bytes: int
    shared_bytes: int
    code_bytes: int
    occupancy: float  # the waves that fit a multiprocessor, over the most that it can hold
    wide_loads: int  # in loops; 0 if none of them is of a row
    evidence: dict[Fault, str]
    name: str = ""

    @property
    def is_ours(self) -> bool:
        return is_ours(self.symbol)

    def faults(self) -> dict[Fault, str]:
        found = dict(self.evidence)
        if self.stack_bytes > 0:
            found[Fault.STACK] = f"{self.stack_bytes} bytes a thread"
        if self.wide_loads == 0 and self.name.split("<")[0] not in MOVES_NO_ROWS:
            found[Fault.NARROW] = "see MOVES_NO_ROWS if it needs none"
        return found


@dataclass
class Module:
    """One source, compiled for one target."""

    kernels: list[Kernel]
    size: int
    assembly: Path | None = None  # only AMD's


def is_ours(symbol: str) -> bool:
    return symbol.startswith("_ZN7rowgrad")


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def number(pattern: str, text: str) -> int:
    match = re.search(pattern, text)
    if match is None:
        raise ValueError(f"the compiler's output has no match for '{pattern}'")
    return int(match[1])


def with_callees(symbol: str, bodies: Mapping[str, str]) -> str:
    """The text of a function, and of all that it can call."""
    seen = [symbol]
    for caller in seen:
        for callee in sorted(set(re.findall(r"\b_\w+", bodies[caller]))):
            if callee in bodies and callee not in seen:
                seen.append(callee)
    return "\n".join(bodies[name] for name in seen)


def search(patterns: Mapping[Fault, str], text: str) -> dict[Fault, str]:
    """The first line that shows each fault."""
    found = {}
    for fault, pattern in patterns.items():
        if match := re.search(pattern, text):
            start = text.rfind("\n", 0, match.start()) + 1
            found[fault] = " ".join(text[start:].partition("\n")[0].split())[:100]
    return found


def give_names(kernels: Iterable[Kernel]) -> None:
    """Names each of ours after its struct, and a vendor's after its function."""
    listed = list(kernels)
    if not listed:
        return
    names = output_of("c++filt", *(kernel.symbol for kernel in listed)).splitlines()
    for kernel, name in zip(listed, names, strict=True):
        name = re.sub(r"\(anonymous namespace\)::|\w+::|^void ", "", name)
        if match := re.match(r"entry<(.*)>\(", name):
            kernel.name = match[1].strip().replace(" >", ">")
        else:
            kernel.name = re.split(r"[<(]", name)[0][:60]
