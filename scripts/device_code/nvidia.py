"""Reads what nvcc leaves. PTX decides the arithmetic; the machine code decides the rest."""

import re
from pathlib import Path

from .kernel import Fault, Kernel, Library, Module, is_ours, number, output_of, search, with_callees

# ptxas may fuse an addition or multiplication that names no rounding.
PTX_FAULTS = {
    Fault.CONTRACTION: r"\b(fma|mad)\.[\w.]*f32|\s(add|sub|mul)(\.ftz)?\.f32",
    Fault.DIVISION: r"\b(div|rcp)\.(approx|full)",
    Fault.ROOT: r"\br?sqrt\.approx",
    Fault.FLUSH: r"\.ftz\b",
    Fault.NARROWING: r"\bcvt\.r[zmp]\.b?f16",
    Fault.ATOMIC: r"\b(atom|red)\.[\w.]*f(16|32|64)",
}
WIDE_ROW_LOAD = r"@on ld\.global(\.cs)?\.v4\.u32"  # load_if<16>

# The waves, and the KiB of shared memory, of a multiprocessor.
LIMITS = {
    "sm_75": (32, 64),
    "sm_80": (64, 164),
    "sm_90": (64, 228),
    "sm_100": (64, 228),
}
OTHER_LIMITS = (48, 100)


def occupancy(target: str, threads: int, registers: int, shared_bytes: int) -> float:
    most_waves, shared_kib = LIMITS.get(target, OTHER_LIMITS)
    # Each of four partitions has 512 registers a lane, and hands them out in eights.
    by_registers = 4 * (512 // (-(-registers // 8) * 8))
    waves = threads // 32
    by_shared = shared_kib * 1024 // (shared_bytes + 1024)
    blocks = min(min(most_waves, by_registers) // waves, by_shared, 32)
    return blocks * waves / most_waves


def wide_loads_in_loops(instructions: list[str]) -> int:
    """Counts the 16-byte loads from which control can come back to them."""
    jumps: dict[int, list[int]] = {}
    for index, text in enumerate(instructions):
        if branch := re.search(r"\bBRA\b.*0x([0-9a-f]+)", text):
            jumps[index] = [int(branch[1], 16) // 16]
            if not re.match(r"BRA 0x", text):
                jumps[index].append(index + 1)
        elif re.match(r"EXIT|RET", text):
            jumps[index] = []

    def returns_to(start: int) -> bool:
        seen, pending = set(), [start + 1]
        while pending:
            index = pending.pop()
            if index == start:
                return True
            if index not in seen and index < len(instructions):
                seen.add(index)
                pending += jumps.get(index, [index + 1])
        return False

    wide = re.compile(r"\bLDG\.[\w.]*128")
    return sum(returns_to(index) for index, text in enumerate(instructions) if wide.search(text))


def kept_file(library: Library, source: str, target: str, suffix: str) -> Path:
    """nvcc names its files in several ways, by how many targets it has."""
    capability = target.removeprefix("sm_")
    tags = [
        "",
        f".{target}",
        f".compute_{capability}",
        f".compute_{capability}.{target}",
    ]
    for tag in reversed(tags):
        if (path := library.folder / f"{source}{tag}.{suffix}").exists():
            return path
    raise FileNotFoundError(f"no {suffix} of {source} for {target} in {library.folder}")


def read(library: Library, source: Path, target: str) -> Module:
    stem = source.name.split(".")[0]
    cubin = kept_file(library, stem, target, "cubin")
    ptx = re.sub("//.*", "", kept_file(library, stem, target, "ptx").read_text())
    heading = r"^(?=(?:\.\w+ )*\.(?:entry|func)\b)"
    bodies = {
        match[0]: part
        for part in re.split(heading, ptx, flags=re.M)[1:]
        if (match := re.search(r"\b_\w+", part))
    }
    usages = re.findall(
        r"Function (\w+):\s+(.*)", output_of(library.cuobjdump, "-res-usage", cubin)
    )
    code = {}
    if any(is_ours(symbol) for symbol, _ in usages):
        for part in output_of(library.cuobjdump, "-sass", cubin).split("Function : ")[1:]:
            code[part.split()[0]] = re.findall(r"/\*[0-9a-f]{4,}\*/\s+([^;]*);", part)

    kernels = []
    for symbol, usage in usages:
        text = with_callees(symbol, bodies)
        instructions = code.get(symbol, [])
        registers, shared = number(r"REG:(\d+)", usage), number(r"SHARED:(\d+)", usage)
        threads = number(r"\.maxntid (\d+)", text) if is_ours(symbol) else 256
        kernels.append(
            Kernel(
                symbol=symbol,
                registers=registers,
                scalar_spills=0,
                stack_bytes=number(r"STACK:(\d+)", usage) + number(r"LOCAL:(\d+)", usage),
                shared_bytes=shared,
                code_bytes=16 * len(instructions),
                occupancy=occupancy(target, threads, registers, shared),
                wide_loads=wide_loads_in_loops(instructions)
                if re.search(WIDE_ROW_LOAD, text)
                else 0,
                evidence=search(PTX_FAULTS, text),
            )
        )
    return Module(kernels, cubin.stat().st_size)
