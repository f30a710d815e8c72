"""Reads what clang leaves.

Correctly rounded division and square root expand to fused and approximate instructions, so the
arithmetic is judged in the IR, before that. The assembly shows what the back end then did.
"""

import re
from pathlib import Path

from .kernel import Fault, Kernel, Library, Module, is_ours, number, output_of, search, with_callees

IR_FAULTS = {
    Fault.CONTRACTION: r"@llvm\.(fma|fmuladd)\.|\bf(add|sub|mul) [a-z ]*\b(contract|reassoc|fast) ",
    Fault.DIVISION: r"@llvm\.amdgcn\.rcp\.|\bfdiv ([a-z ]*\b(arcp|afn|fast) |.*!fpmath)",
    Fault.ROOT: r"@llvm\.amdgcn\.(sqrt|rsq)\.|\b(afn|fast) .*@llvm\.sqrt|@llvm\.sqrt.*!fpmath",
    Fault.ATOMIC: r"\batomicrmw f",
}
ASSEMBLY_FAULTS = {
    Fault.FLUSH: r"\.amdhsa_float_denorm_mode_(32|16_64) [012]",
    Fault.NARROWING: r"\bv_(fma|mad)_mix(lo|hi)_|\bv_cvt_pk_?rtz_",
    Fault.STACK: r"\.amdhsa_uses_dynamic_stack 1|\bs_swappc_b64|; \d+-byte Folded Spill",
}
WIDE_ROW_LOAD = r"(7load_if|11buffer_load)ILi16E"  # load_if<16> or buffer_load<16>, mangled


def ir_bodies(library: Library, bitcode: Path) -> dict[str, str]:
    as_text = "-S -emit-llvm -o - -w -nogpulib --target=amdgcn-amd-amdhsa"
    as_text += " -Xclang -disable-llvm-passes"
    ir = output_of(library.compiler, *as_text.split(), bitcode)
    functions = re.finditer(r"^define [^@]*@(\w+).*?^}", ir, flags=re.M | re.S)
    # The device library's correctly rounded root refines an approximate one.
    return {match[1]: match[0] for match in functions if match[1] != "__ocml_sqrt_f32"}


def unrefined_root(code: str) -> dict[Fault, str]:
    """Before version 18, clang took the hardware's root as exact. A refined one tests for zero."""
    if "v_sqrt_f32" in code and "v_cmp_class_f32" not in code:
        return {Fault.ROOT: "v_sqrt_f32 with no correction"}
    return {}


def wide_loads_in_loops(code: str) -> int:
    blocks = re.split(r"^(?=\.LBB\w+:|; %bb\.\d+:)", code, flags=re.M)
    return sum(
        len(re.findall(r"\b(?:global|buffer)_load_(?:dwordx4|b128)", block))
        for block in blocks
        if re.search(r"in Loop: Header|Loop Header", block)
    )


def has_64_lanes(target: str) -> bool:
    return target.startswith("gfx9")


def most_waves(target: str) -> int:
    """The most waves that a SIMD can hold."""
    if has_64_lanes(target):
        return 10 if target in ("gfx900", "gfx906", "gfx908") else 8
    return 16


def read(library: Library, source: Path, target: str) -> Module:
    stem = f"{source.name.split('.')[0]}-hip-amdgcn-amd-amdhsa-{target}"
    listing = source.with_name(f"{stem}.s")
    assembly = listing.read_text()
    symbols = re.findall(r"^\s*\.amdhsa_kernel (\S+)", assembly, flags=re.M)
    if not has_64_lanes(target):
        symbols = [symbol for symbol in symbols if "9Tuned" not in symbol]  # empty there
    bodies = {}
    if any(map(is_ours, symbols)):
        bodies = ir_bodies(library, source.with_name(f"{stem}.bc"))

    kernels = []
    for symbol in symbols:
        start = assembly.index(f"\n{symbol}:")
        code = assembly[start : assembly.index("; WaveLimiterHint", start)]
        notes = assembly[assembly.index(f" {symbol}\n", assembly.index("amdhsa.kernels:")) :]
        ir = with_callees(symbol, bodies) if is_ours(symbol) else ""
        evidence = unrefined_root(code) | search(ASSEMBLY_FAULTS, code) | search(IR_FAULTS, ir)
        if spills := number(r"\.vgpr_spill_count: +(\d+)", notes):
            evidence[Fault.STACK] = f"{spills} vector registers"
        kernels.append(
            Kernel(
                symbol=symbol,
                registers=number(r"\.vgpr_count: +(\d+)", notes),
                scalar_spills=number(r"\.sgpr_spill_count: +(\d+)", notes),
                stack_bytes=number(r"; ScratchSize: (\d+)", code),
                shared_bytes=number(r"; LDSByteSize: (\d+)", code),
                code_bytes=number(r"; codeLenInByte = (\d+)", code),
                occupancy=number(r"; Occupancy: (\d+)", code) / most_waves(target),
                wide_loads=wide_loads_in_loops(code) if re.search(WIDE_ROW_LOAD, ir) else 0,
                evidence=evidence,
            )
        )
    return Module(kernels, source.with_name(f"{stem}.out").stat().st_size, listing)
